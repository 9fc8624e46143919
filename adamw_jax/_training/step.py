"""`step`: an update and its application, as one compiled program."""

import types
import weakref
from collections.abc import Callable
from typing import Any

import jax
import optax
from jax.sharding import NamedSharding

from adamw_jax._backends import typed_like
from adamw_jax._engine.chain import Chain
from adamw_jax._leaves.tree import PyTree, Tree, is_hole
from adamw_jax._storage.floats import add_update

# While tracing, so that the loop sees the caller's own arguments. On newer JAX, True means later.
_INLINE: Any = jax.Inline.JAX_EARLY if hasattr(jax, "Inline") else True
_programs: dict[tuple[int, int, bool], Callable[..., Any]] = {}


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

    For this package's optimizers that is one pass over memory, with no tree of updates.

    Args:
        tx: Any Optax transformation. Build it once: its compiled step is kept while it lives.
        donate: Outside `jit`, overwrite `params` and `state`, which are then unusable.
            Inside `jit` it does nothing: donate the arguments of that function.
        **extra: Passed on to `tx.update`.
    """
    if not (hasattr(tx, "init") and hasattr(tx, "update")):
        raise TypeError(f"tx is a {type(tx).__name__}: call step(tx, grads, state, params).")
    if params is None:
        raise ValueError("params is None: call step(tx, grads, state, params).")
    # Functions and strings, such as a line search's `value_fn`, cannot be arguments of a program.
    # A Python bool is a flag to branch on.
    tree = Tree(extra, None)
    arrays = {
        i: x
        for i, x in enumerate(tree.leaves)
        if tree.dtypes[i] is not None and not isinstance(x, bool)
    }
    static = tree.treedef, tuple(None if i in arrays else x for i, x in enumerate(tree.leaves))
    return _program(tx.update, donate)(grads, params, state, arrays, static, _placement(params))


def _placement(params: PyTree) -> tuple[NamedSharding | None, ...]:
    """The shardings to keep. Left to itself, XLA would give the weights those of a ZeRO state."""
    if jax.device_count() == 1:
        return ()
    leaves = jax.tree.leaves(params, is_hole)
    found = (
        None if isinstance(x, jax.core.Tracer) else getattr(x, "sharding", None) for x in leaves
    )
    return tuple(
        s if isinstance(s, NamedSharding) and s.mesh.abstract_mesh.are_all_axes_auto else None
        for s in found
    )


def _program(update: Callable[..., Any], donate: bool) -> Callable[..., Any]:
    """Holds `update` weakly, so that an optimizer's programs are freed with it."""
    is_method = isinstance(update, types.MethodType)  # Those are made anew at each access.
    owner = getattr(update, "__self__", None) if is_method else update
    key = id(owner), id(getattr(update, "__func__", None)), donate
    if key not in _programs:
        reference: Any = weakref.WeakMethod(update) if is_method else weakref.ref(update)

        def adamw_jax_step(*args: Any) -> Any:
            return _step(reference(), *args)

        weakref.finalize(owner, _programs.pop, key, None)
        donated = (1, 2) if donate else ()
        _programs[key] = jax.jit(
            adamw_jax_step, static_argnums=(4, 5), donate_argnums=donated, inline=_INLINE
        )
    return _programs[key]


def _step(
    update: Callable[..., Any],
    grads: PyTree,
    params: PyTree,  # In the order of the results, which is how JAX pairs donated buffers.
    state: Any,
    arrays: dict[int, Any],
    static: tuple[Any, tuple[Any, ...]],
    placement: tuple[NamedSharding | None, ...],
) -> tuple[PyTree, PyTree]:
    extra = static[0].unflatten(arrays.get(i, x) for i, x in enumerate(static[1]))
    owner = getattr(update, "__self__", None)
    if isinstance(owner, Chain):
        params, state = owner.advance(grads, state, params, extra, apply=True)
    else:
        updates, state = update(grads, state, params, **extra)
        params = _apply_updates(params, updates)
    if any(placement):
        tree = Tree(params)
        pairs = zip(tree.leaves, placement, strict=True)
        params = tree.build(jax.lax.with_sharding_constraint(p, s) if s else p for p, s in pairs)
    return params, state


def _apply_updates(params: PyTree, updates: PyTree) -> PyTree:
    """Unlike Optax's, it leaves alone integers, keys and leaves whose update is None."""
    tree = Tree(params)
    aligned = tree.align(Tree(updates), "the updates", "Give the gradients the params' structure.")
    new = {
        i: typed_like(add_update(tree.leaves[i], aligned[i]), tree.leaves[i])
        for i in tree.floats
        if not is_hole(aligned[i])
    }
    return tree.build(new.get(i, p) for i, p in enumerate(tree.leaves))
