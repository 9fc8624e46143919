"""The values of a state that are worth logging."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from adamw_jax._engine import norms
from adamw_jax._engine.memory import brought_in
from adamw_jax._engine.stage import Field, Scope, Stage
from adamw_jax._engine.state import MARKER, State, find_states, make_state
from adamw_jax._leaves.tree import PyTree, Tree, unboxed


def metrics(state: PyTree) -> dict[str, Any]:
    """Returns `step`, `learning_rate`, `grad_norm` and `skipped_steps`, as far as `state` has them.

    `step` counts the steps taken, and `learning_rate` is that of the last one. `grad_norm` is from
    before clipping, and NaN after a non-finite gradient. Where nothing measures the norm, it is
    left out; under `jit`, where keys cannot depend on values, it is NaN.

    `accumulate` adds `micro_step`. `clip_per_leaf` adds `clipped_leaves` and `held_leaves`.
    `track_norms` adds `update_norm`, and `grad_norms`, `update_norms` and `weight_norms` by path.
    """
    state = _typed(state)
    states = find_states(state)
    if not states:
        raise TypeError(f"This {type(state).__name__} holds no state of an adamw_jax transform.")
    # A chain or an accumulator around an optimizer has a count of its own, which says less.
    states.sort(key=lambda node: (MARKER in node._fields, "skipped" not in node._fields))

    found = {"step": _scalars(states, "count")[0]}
    norm = _grad_norm(state)
    if norm is not None and _may_be(norm != norms.NOT_MEASURED):
        found["grad_norm"] = norms.from_stored(norm)
    if skips := _scalars(states, "skipped"):
        skipped = functools.reduce(jnp.maximum, skips)
        if "grad_norm" in found or _may_be(skipped > 0):
            found["skipped_steps"] = skipped
    of_stages: Any = _of_stages
    for _ in range(np.ndim(found["step"])):  # A state from pmap or vmap has one of each a replica.
        of_stages = jax.vmap(of_stages)
    return found | of_stages(states)


def _scalars(states: list[State], name: str) -> list[Any]:
    return brought_in([unboxed(getattr(node, name)) for node in states if name in node._fields])


def _of_stages(states: list[State]) -> dict[str, Any]:
    def values(field: Field) -> list[Any]:
        """A field for leaves comes as a dict by path."""
        if field.scope is Scope.TREE:
            return _scalars(states, field.name)
        trees = [Tree(getattr(node, field.name)) for node in states if field.name in node._fields]
        return brought_in([{t.names[i]: t.leaves[i] for i in t.floats} for t in trees])

    return {name: x for kind in Stage.kinds for name, x in kind.metrics(values).items()}


def _typed(tree: PyTree) -> PyTree:
    """Rebuilds the states in nested mappings, such as `nnx.state(optimizer)` makes of them."""
    if not isinstance(tree, Mapping):
        return tree
    is_state = any(str(key).startswith(MARKER) for key in tree)
    children = {key: _typed(value) for key, value in tree.items()}
    if "inner_state" in children and len(children) == 1:
        return optax.MaskedState(**children)
    return make_state(children) if is_state else children


def _may_be(condition: jax.Array) -> bool:
    return isinstance(condition, jax.core.Tracer) or bool(jnp.any(condition))


def _grad_norm(state: PyTree) -> jax.Array | None:
    """As it is stored. Of optimizers in a row, the first that measures the norm has it."""
    if isinstance(state, State):
        own = brought_in(unboxed(state.grad_norm)) if "grad_norm" in state._fields else None
        parts = [own, _grad_norm(getattr(state, "others", ()))]
    else:
        children = jax.tree.leaves(state, is_leaf=lambda node: node is not state)
        masked = [_grad_norm(c) for c in children if isinstance(c, optax.MaskedState)]
        rest = (c for c in children if c is not state and not isinstance(c, optax.MaskedState))
        shares = [norm for norm in masked if norm is not None]
        parts = [*map(_grad_norm, rest), functools.reduce(_together, shares) if shares else None]
    found = [part for part in parts if part is not None]
    if not found:
        return None
    return functools.reduce(lambda a, b: jnp.where(a == norms.NOT_MEASURED, b, a), found)


def _together(a: jax.Array, b: jax.Array) -> jax.Array:
    """The norm over the leaves of two masked optimizers, as under `optax.partition`."""
    low, high = jnp.minimum(a, b), jnp.maximum(a, b)
    return jnp.select([low == norms.NOT_FINITE, low < 0], [low, high], jnp.hypot(a, b))
