"""`step`: an update and its application, as one compiled program."""

from collections.abc import Mapping
from typing import Any

import jax
import optax

from adamw_jax._engine import foreign, inputs, memory
from adamw_jax._engine.chain import Chain
from adamw_jax._leaves.tree import PyTree, Tree, is_hole
from adamw_jax._training import programs
from adamw_jax._training.accumulate import Accumulator
from adamw_jax._training.programs import Mixed


def step(
    tx: optax.GradientTransformation,
    grads: PyTree,
    state: PyTree,
    params: PyTree,
    *,
    donate: bool = False,
    **extra: Any,
) -> tuple[PyTree, PyTree]:
    """Returns the new `(params, state)`: `tx.update` and `optax.apply_updates` in one.

    For this package's optimizers that is one pass over memory, with no tree of updates. For any
    transformation, 16-bit weights are rounded last, so that small steps add up.

    Args:
        tx: Any Optax transformation. Build it once: its compiled step is kept while it lives.
        donate: Outside `jit`, overwrite `params` and `state`, which are then unusable.
            Inside `jit` it does nothing: donate the arguments of that function.
        **extra: Passed on to `tx.update`.
    """
    if params is None:
        raise ValueError("params is None: call step(tx, grads, state, params).")
    arrays, static = _split_off_static(params, grads)
    new, state = programs.call(
        _step, tx, arrays, state, grads, Mixed(extra, programs.is_number), donate=donate
    )
    return Tree(new).with_leaves(static) if static else new, state


def _split_off_static(params: PyTree, grads: PyTree) -> tuple[PyTree, dict[int, Any]]:
    """An Equinox model also holds functions and Python numbers. Those have no gradient."""
    if all(isinstance(x, jax.Array) for x in jax.tree.leaves(params)):
        return params, {}
    tree = Tree(params)
    given = inputs.aligned_gradients(tree, grads)
    static = {
        i: x for i, x in enumerate(tree.leaves) if not hasattr(x, "dtype") and is_hole(given[i])
    }
    return tree.with_leaves(dict.fromkeys(static)), static


def _step(tx: Any, params: PyTree, state: Any, grads: PyTree, extra: Mixed) -> tuple[PyTree, Any]:
    return advance(tx, grads, state, params, extra.tree)


def advance(
    tx: Any, grads: PyTree, state: Any, params: PyTree, extra: Mapping[str, Any]
) -> tuple[PyTree, Any]:
    """`step`, while tracing."""
    if ours := optimizer_behind(tx):
        return ours.advance(grads, state, params, extra, apply=True)
    homes = params, state
    grads, state, params = memory.brought_in((grads, state, params))
    return memory.sent_home(foreign.step(tx, grads, state, params, extra), homes)


def optimizer_behind(tx: Any) -> Chain | Accumulator | None:
    """What runs `tx.update`, if that is ours and nothing wraps it."""
    owner = getattr(tx.update, "__self__", None)
    return owner if isinstance(owner, Chain | Accumulator) else None
