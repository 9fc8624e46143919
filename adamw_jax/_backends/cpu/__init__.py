"""The CPU back end: a rule as one vectorised, threaded, in-place loop behind XLA's FFI."""
