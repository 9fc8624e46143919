"""A step's updates as a tree, with something harmless for each leaf that does not move."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from adamw_jax._dtypes import is_inexact
from adamw_jax._engine.passes import Operands
from adamw_jax._leaves.tree import PyTree, is_hole


def updates(x: Operands, grads: Sequence[Any], *, keep_none: bool) -> PyTree:
    """`keep_none` is for our own later stages, which would take zeros for a gradient."""
    return x.plan.tree.build(
        x.updates[i] if i in x.updates else _at_rest(x, i, gradient, keep_none)
        for i, gradient in enumerate(grads)
    )


def _at_rest(x: Operands, i: int, gradient: Any, keep_none: bool) -> Any:
    tree = x.plan.tree
    leaf, dtype = tree.leaves[i], tree.dtypes[i]
    if is_hole(leaf):
        return leaf
    # Such as the rate of an Equinox dropout, which must not become an array.
    is_setting = not hasattr(leaf, "dtype") and all(c[i] is None for c in x.stored.values())
    if gradient is None and (keep_none or is_setting):
        return None
    if is_inexact(dtype):  # Adding -0 changes nothing, not even a -0.
        return jnp.full_like(leaf, -0.0, x.update_dtype(i, gradient))
    if dtype is None or jnp.issubdtype(dtype, jax.dtypes.extended):
        return gradient
    return jnp.zeros(tree.shapes[i], bool if dtype == jax.dtypes.float0 else dtype)
