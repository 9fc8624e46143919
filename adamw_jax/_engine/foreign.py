"""Runs a transformation from another package so that 16-bit floats do it no harm.

It sees float32 in their place, and what must be stored in 16 bits is rounded stochastically.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from adamw_jax._backends import typed_like
from adamw_jax._dtypes import dtype_of, is_16_bit, is_inexact
from adamw_jax._engine import inputs, outputs
from adamw_jax._engine.grid import ON_THE_GRID, Kind, classifier
from adamw_jax._engine.passes import Operands
from adamw_jax._engine.state import State, find_states, rounds_weights
from adamw_jax._leaves.tree import PyTree, Tree, is_hole
from adamw_jax._storage.floats import add_update
from adamw_jax._storage.narrowing import narrowed, narrowed_scalar

Extra = Mapping[str, Any]


def init(tx: optax.GradientTransformation, params: PyTree) -> PyTree:
    """The state of a chain's member, as it would be for float32 weights."""
    if not any(map(is_16_bit, Tree(params).dtypes)):
        return tx.init(params)
    narrow = jax.tree.leaves(jax.eval_shape(lambda: tx.init(params)))
    wide = jax.tree.leaves(jax.eval_shape(lambda: tx.init(_widened(params))))
    # More arrays mean a wrapped optimizer of ours that keeps the low bits itself. And where
    # the dtypes are the same, a float32 copy of the weights would be a waste.
    as_they_are = len(narrow) != len(wide) or narrow == wide
    return tx.init(params if as_they_are else _widened(params))


def run_member(
    tx: Any, x: Operands, grads: Sequence[Any], state: PyTree, params: PyTree, extra: Extra
) -> PyTree:
    """Replaces the operands' updates with what `tx` makes of them, and returns its new state."""
    tree, nested = x.plan.tree, find_states(state)
    updates = _widened(outputs.updates(x, grads, keep_none=bool(nested)))
    # `optax.lookahead` takes the updates of the fast weights, and returns those of the slow too.
    half = len(tree.leaves) // 2
    fast_only = isinstance(params, optax.LookaheadParams) and all(i < half for i in x.updates)
    seen = params if any(map(rounds_weights, nested)) else _widened(params)
    updates, new = tx.update(
        updates.fast if fast_only else updates, _widened_state(tx, state, params), seen, **extra
    )
    moving = list(x.updates)
    if fast_only and isinstance(updates, optax.LookaheadParams):
        moving += [i + half for i in moving]
    elif fast_only:
        updates = optax.LookaheadParams(updates, None)
    leaves = tree.align(Tree(updates), "a chained transformation's updates", "")
    x.updates = {i: leaves[i] for i in moving if not is_hole(leaves[i])}
    inputs.check_gradients(tree, x.updates, per_example=False)
    return _stored_like(new, state, x.count)


def step(
    tx: Any, grads: PyTree, state: PyTree, params: PyTree, extra: Extra
) -> tuple[PyTree, PyTree]:
    """The new parameters and state. It leaves alone integers, keys and None updates."""
    tree = Tree(params)
    to_round = {i for i in tree.floats if is_16_bit(tree.dtypes[i])}
    counter = _counter(state) if to_round else None
    if not to_round:
        updates, new = tx.update(grads, state, params, **extra)
    else:
        wide_grads, wide_state = _widened(grads), _widened_state(tx, state, params)
        if find_states(state):
            to_round -= _rounded_inside(tx, wide_grads, wide_state, params, extra)
        # bfloat16 has float32's range. Left as it is, it halves what a wrapper's `cond` must hold.
        if not to_round and wide_state is state and jnp.float16 not in Tree(grads).dtypes:
            wide_grads = grads
        updates, new = tx.update(wide_grads, wide_state, _widened(params, to_round), **extra)
        new = _stored_like(new, state, counter)
    aligned = _aligned(tree, updates)
    moving = [i for i in tree.floats if not is_hole(aligned[i])]
    sums = {
        i: add_update(
            jnp.asarray(tree.leaves[i], np.float32 if i in to_round else None), aligned[i]
        )
        for i in moving
    }
    pairs = {tree.names[i]: (sums[i], tree.leaves[i]) for i in moving if i in to_round}
    rounded = narrowed(pairs, counter) if pairs else {}
    weights = {i: rounded[tree.names[i]] if i in to_round else sums[i] for i in moving}
    return tree.with_leaves({i: typed_like(x, tree.leaves[i]) for i, x in weights.items()}), new


def _aligned(params: Tree, updates: PyTree) -> list[Any]:
    return params.align(Tree(updates), "the updates", "Give the gradients the params' structure.")


def _rounded_inside(
    tx: Any, grads: PyTree, state: PyTree, params: PyTree, extra: Extra
) -> set[int]:
    """The leaves that a wrapped optimizer of ours rounds, in the way that it was told to."""
    args = grads, state, params
    classify, (updates, _) = classifier(lambda *args: tx.update(*args, **extra), *args)
    kinds, _ = classify(*([Kind.UNRELATED] * len(Tree(arg).leaves) for arg in args))
    places = Tree(params).locate(updates, "the updates", "", prefix=False)
    return {i for i, j in enumerate(places) if j is None or kinds[j] in ON_THE_GRID}


def _widened(tree: PyTree, only: Collection[int] | None = None) -> PyTree:
    flat = Tree(tree)
    narrow = (i for i in flat.floats if is_16_bit(flat.dtypes[i]) and (only is None or i in only))
    return flat.with_leaves({i: jnp.astype(flat.leaves[i], np.float32) for i in narrow})


def _own_leaves(state: PyTree) -> Tree:
    """A wrapped optimizer of ours looks after its own state."""
    return Tree(state, lambda node: isinstance(node, State) or is_hole(node))


def _widened_state(tx: Any, state: PyTree, params: PyTree) -> PyTree:
    """Widens what has 16 bits because the weights do. What an option made so stays as it is."""
    own = _own_leaves(state)
    narrow = [i for i in own.floats if is_16_bit(own.dtypes[i])]
    if not narrow or params is None:
        return state
    wide = _own_leaves(jax.eval_shape(lambda: tx.init(_widened(params))))
    chosen = {wide.names[i] for i in wide.floats if is_16_bit(wide.dtypes[i])}
    new = {i: jnp.astype(own.leaves[i], np.float32) for i in narrow if own.names[i] not in chosen}
    return own.with_leaves(new) if new else state


def _stored_like(new: PyTree, old: PyTree, counter: jax.Array | None) -> PyTree:
    """`new` in the float dtypes of `old`, as `scan` needs."""
    fresh, stale = _own_leaves(new), _own_leaves(old)
    if fresh.treedef != stale.treedef:
        return new
    stored, arrays = {}, {}
    for i in fresh.floats:
        name, x, dtype = f"state/{fresh.names[i]}", fresh.leaves[i], stale.dtypes[i]
        if not is_inexact(dtype) or dtype == fresh.dtypes[i]:
            continue
        if not is_16_bit(dtype):
            stored[name] = jnp.astype(x, dtype)
        elif counter is not None and not np.ndim(x):
            stored[name] = narrowed_scalar(name, x, dtype, counter)
        else:
            arrays[name] = x, stale.leaves[i]
    stored |= narrowed(arrays, counter)
    pairs = zip(fresh.names, fresh.leaves, strict=True)
    return fresh.build(stored.get(f"state/{name}", x) for name, x in pairs)


def _counter(state: PyTree) -> jax.Array | None:
    """The sum of a state's integer scalars, which are mostly counts of steps, if it has any."""
    counts = [x for x in jax.tree.leaves(state) if dtype_of(x) == np.int32 and not np.ndim(x)]
    return sum(counts, jnp.int32(0)) if counts else None
