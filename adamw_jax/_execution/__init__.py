"""Runs an elementwise rule over many leaves. It knows nothing of Adam."""

from adamw_jax._execution.kernel import Arrays, Position, Use
from adamw_jax._execution.primitive import map_leaves, sum_leaves
from adamw_jax._execution.xla import typed_like, varying_axes

__all__ = ["Arrays", "Position", "Use", "map_leaves", "sum_leaves", "typed_like", "varying_axes"]
