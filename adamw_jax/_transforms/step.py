"""`step`: an update and its application, as one compiled program."""

import inspect
import weakref
from collections.abc import Callable
from typing import Any

import jax
import optax

from adamw_jax._transforms.chain import Chain
from adamw_jax._transforms.rounding import add_update
from adamw_jax._transforms.tree import PyTree, Tree, dtype_of, is_hole

# Weak, so that an optimizer's programs are freed with it.
_programs: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()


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
    if not callable(getattr(tx, "update", None)) or not hasattr(tx, "init"):
        raise TypeError(f"tx is a {type(tx).__name__}: call step(tx, grads, state, params).")
    if params is None:
        raise ValueError("params is None: call step(tx, grads, state, params).")
    # Functions and strings, such as a line search's `value_fn`, cannot be arguments of a program.
    static = tuple(
        (name, value)
        for name, value in extra.items()
        if any(dtype_of(leaf) is None for leaf in jax.tree.leaves(value))
    )
    arrays = {name: value for name, value in extra.items() if name not in dict(static)}
    return _program(tx.update, donate)(grads, state, params, arrays, static)


def _program(update: Callable[..., Any], donate: bool) -> Callable[..., Any]:
    is_method = inspect.ismethod(update)
    owner, function = (update.__self__, update.__func__) if is_method else (update, None)  # type: ignore[attr-defined]
    programs = _programs.setdefault(owner, {})
    if (function, donate) not in programs:
        reference: Any = weakref.WeakMethod(update) if is_method else weakref.ref(update)

        def adamw_jax_step(grads: Any, state: Any, params: Any, arrays: Any, static: Any) -> Any:
            return _step(reference(), grads, state, params, arrays | dict(static))

        programs[function, donate] = jax.jit(
            adamw_jax_step, static_argnums=4, donate_argnums=(1, 2) if donate else (), inline=True
        )
    return programs[function, donate]


def _step(
    update: Callable[..., Any], grads: PyTree, state: Any, params: PyTree, extra: dict[str, Any]
) -> tuple[PyTree, PyTree]:
    owner = getattr(update, "__self__", None)
    if isinstance(owner, Chain):
        return owner.advance(grads, state, params, extra, apply=True)
    updates, state = update(grads, state, params, **extra)
    tree = Tree(params)
    aligned = tree.align(
        Tree(updates), "the updates", "Give the gradients the structure of params."
    )
    leaves = list(tree.leaves)
    for i in tree.floats:
        if not is_hole(aligned[i]):
            leaves[i] = add_update(leaves[i], aligned[i])
    return tree.build(leaves), state
