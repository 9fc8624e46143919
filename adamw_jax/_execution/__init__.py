"""Layer 3: runs an elementwise rule over many leaves. It knows nothing of Adam."""

from adamw_jax._execution.kernel import Arrays, Position
from adamw_jax._execution.primitive import map_leaves, sum_leaves
from adamw_jax._execution.xla import positions, varying_axes

__all__ = ["Arrays", "Position", "map_leaves", "positions", "sum_leaves", "varying_axes"]
