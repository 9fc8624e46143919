"""The names by which pickles of state format version 1 find their types."""

from adamw_jax._engine.state import NotStored, make_state

__all__ = ["NotStored", "make_state"]
