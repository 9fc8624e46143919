"""How numbers are stored in fewer bits: small floats, moment formats and random bits."""
