"""Runs a transformation from another package. It sees float32 in place of 16-bit floats."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from adamw_jax._dtypes import dtype_of, is_inexact
from adamw_jax._engine import inputs, outputs
from adamw_jax._engine.passes import Operands
from adamw_jax._engine.state import find_states
from adamw_jax._leaves.tree import PyTree, Tree, is_hole


def init(tx: optax.GradientTransformation, params: PyTree) -> PyTree:
    return tx.init(params)


def run(
    tx: optax.GradientTransformationExtraArgs,
    x: Operands,
    grads: Sequence[Any],
    state: PyTree,
    params: PyTree,
    extra: Mapping[str, Any],
) -> PyTree:
    """Replaces the operands' updates with what `tx` makes of them, and returns its new state."""
    tree = x.plan.tree
    updates = outputs.updates(x, grads, keep_none=bool(find_states(state)))
    updates, new = tx.update(updates, state, params, **extra)
    leaves = tree.align(Tree(updates), "a chained transformation's updates", "")
    x.updates = {i: leaves[i] for i in x.updates if not is_hole(leaves[i])}
    inputs.check_gradients(tree, x.updates, per_example=False)
    if Tree(new).treedef != Tree(state).treedef:
        return new
    return jax.tree.map(_keep_float_dtype, new, state)


def _keep_float_dtype(new: Any, old: Any) -> Any:
    both_float = is_inexact(dtype_of(new)) and is_inexact(dtype_of(old))
    return jnp.astype(new, dtype_of(old)) if both_float and dtype_of(new) != dtype_of(old) else new
