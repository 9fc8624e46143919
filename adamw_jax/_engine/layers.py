"""Values for each layer of each leaf: an array a leaf, or one vector for the scalar work."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from adamw_jax._backends import take_layer
from adamw_jax._dtypes import wider
from adamw_jax._leaves.tree import Tree

ByLeaf = dict[int, Any]


@dataclasses.dataclass(frozen=True)
class Layers:
    """With an `index`, the step is of that layer of a stack alone, which has no leading axis."""

    tree: Tree
    index: jax.Array | None = None

    def shape(self, i: int, layer_axes: Sequence[int]) -> tuple[int, ...]:
        return self.tree.shapes[i][self.index is not None : layer_axes[i]]

    def select(self, values: Any) -> jax.Array:
        """Of an array along the stack's layers, the part that this step is about."""
        if self.index is None:
            return values
        return take_layer(jnp.asarray(values), self.index)

    def split(self, vector: jax.Array, members: Sequence[int], layer_axes: Sequence[int]) -> ByLeaf:
        shapes = [self.shape(i, layer_axes) for i in members]
        parts = jax.lax.split(vector, [math.prod(shape) for shape in shapes]) if members else []
        return {i: x.reshape(shape) for i, x, shape in zip(members, parts, shapes, strict=True)}

    def join(self, values: Any, members: Sequence[int], layer_axes: Sequence[int]) -> jax.Array:
        """Sums that are finer than `layer_axes` are added up."""
        parts, dtype = [], np.dtype(np.float32) if not members else values[members[0]].dtype
        for i in members:
            finer = tuple(range(len(self.shape(i, layer_axes)), values[i].ndim))
            parts.append(jnp.ravel(values[i].sum(finer) if finer else values[i]))
            dtype = wider(dtype, values[i].dtype)
        return jnp.concatenate([x.astype(dtype) for x in parts] or [jnp.zeros(0, dtype)])


def leading(x: Any, shape: tuple[int, ...]) -> jax.Array:
    """Broadcasts `x` to `shape`, whose leading axes it matches."""
    if np.shape(x) == shape:
        return x
    return jnp.broadcast_to(jnp.reshape(x, (np.shape(x) + (1,) * len(shape))[: len(shape)]), shape)
