"""Finds out what Optax's wrappers around a chain will do with its updates.

The protocol gives a transformation no way to know. But while `update` is traced, the wrappers are
on the Python stack, and the frame of an `optax.chain` holds its later members. All that depends
on Optax's internals is in this file, and the tests run on each version that the package admits.
"""

import inspect
from collections.abc import Collection, Iterator
from types import FrameType
from typing import Any, NamedTuple

from adamw_jax._engine.grid import ON_THE_GRID, Kind, classifier
from adamw_jax._engine.state import find_states
from adamw_jax._leaves.tree import PyTree, Tree

_CHAINS = ("chain", "named_chain")
_PASS_THROUGH = {  # They return the inner updates, or zeros.
    *("MultiSteps", "apply_if_finite", "conditionally_mask", "conditionally_transform", "flatten"),
    *("inject_hyperparams", "inject_stateful_hyperparams", "masked", "partition"),
    *("split_real_and_imaginary", "with_extra_args_support"),
}
_OUR_CALLERS = ("adamw_jax._engine.foreign", __name__)


class Fate(NamedTuple):
    """`culprit` first changes the updates. If `called_by_us`, `step` or `chain` rounds last."""

    kind: Kind
    culprit: str | None
    called_by_us: bool


def fate(paths: Collection[str]) -> Fate:
    """What becomes of the updates of these leaves."""
    kind, culprit = Kind.ROUNDED, None
    for wrapper, frame in _wrappers():
        if wrapper is None:
            return Fate(kind, culprit, True)
        if wrapper in _CHAINS:
            kind, wrapper = (
                _after_later_members(frame, paths, kind),
                "a later member of optax.chain",
            )
        elif wrapper not in _PASS_THROUGH:
            kind, wrapper = Kind.CHANGED, f"Optax's {wrapper}"
        culprit = culprit or (None if kind in ON_THE_GRID else wrapper)
    return Fate(kind, culprit, False)


def in_optax_chain() -> bool:
    """Whether the caller has fellow members in an `optax.chain`."""
    return any(name in _CHAINS and len(f.f_locals["state"]) > 1 for name, f in _wrappers())


def gradient_was_widened() -> bool:
    """Whether an earlier member of an `optax.chain` is ours, and made a 16-bit gradient float32."""
    earlier = [frame.f_locals["new_state"] for name, frame in _wrappers() if name in _CHAINS]
    return any(state.widened for state in find_states(earlier))


def _wrappers() -> Iterator[tuple[str | None, FrameType]]:
    """From the inside out, as far as a call by this package, which comes with no name."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__") == __name__:
        frame = frame.f_back
    while frame is not None:
        module, code = frame.f_globals.get("__name__") or "", frame.f_code
        if module in _OUR_CALLERS:
            yield None, frame
            return
        is_method = "." in code.co_qualname and "update" in code.co_name
        if module.startswith("optax.") and is_method and not module.endswith("_test"):
            yield code.co_qualname.partition(".")[0], frame
        frame = frame.f_back


def _after_later_members(frame: FrameType, paths: Collection[str], kind: Kind) -> Kind:
    local = frame.f_locals
    if "update_fns" in local:
        members = list(zip(local["update_fns"], local["state"], strict=True))
    else:
        members = [(tx.update, local["state"][name]) for name, tx in local["transforms"]]
    later = members[len(local["new_state"]) + 1 :]
    if not later:
        return kind

    def run(updates: PyTree, states: list[Any], params: PyTree) -> tuple[PyTree, list[Any]]:
        new = []
        for (update, _), state in zip(later, states, strict=True):
            updates, state = update(updates, state, params, **local["extra_args"])
            new.append(state)
        return updates, new

    args = local["updates"], [state for _, state in later], local["params"]
    classify, (result, new_states) = classifier(run, *args)
    updates, states, params = map(Tree, args)
    # Behind `optax.flatten` the paths are other ones.
    ours = set(paths) if set(paths) <= set(updates.names) else set(updates.names)
    given = [kind if name in ours else Kind.UNRELATED for name in updates.names]
    # A state that only ever holds rounded updates, as that of `apply_every` does, counts as one.
    held = [Kind.ROUNDED if states.treedef == new_states.treedef else Kind.CHANGED] * len(
        states.leaves
    )
    while True:
        found, kept = classify(given, held, [Kind.WEIGHT] * len(params.leaves))
        spoilt = [i for i, k in enumerate(held) if k is Kind.ROUNDED and kept[i] not in ON_THE_GRID]
        if not spoilt:
            break
        for i in spoilt:
            held[i] = Kind.UNRELATED
    kinds = [k for name, k in zip(result.names, found, strict=True) if name in ours]
    worst = max(kinds, default=Kind.CHANGED, key=lambda k: (k not in ON_THE_GRID, k))
    return worst if worst is Kind.ZERO or worst >= Kind.ROUNDED else Kind.CHANGED
