"""Runs an elementwise rule over many leaves. It knows nothing of Adam."""

from adamw_jax._backends.kernel import Arrays, Leaf, Position, Use
from adamw_jax._backends.primitive import map_leaves
from adamw_jax._backends.stacked import put_layer, take_layer
from adamw_jax._backends.xla import typed_like, varying_axes

__all__ = [
    "Arrays",
    "Leaf",
    "Position",
    "Use",
    "map_leaves",
    "put_layer",
    "take_layer",
    "typed_like",
    "varying_axes",
]
