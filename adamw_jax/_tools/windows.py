"""Half-filled windows of gradient accumulation, in `aj.accumulate` and in `optax.MultiSteps`."""

from typing import Any, NamedTuple

import optax

from adamw_jax._engine.state import State
from adamw_jax._leaves.tree import PyTree, unboxed
from adamw_jax._tools import nodes
from adamw_jax._tools.miniature import CannotRunError, Miniature
from adamw_jax._training.accumulate import CALLS, MEAN, WEIGHT


class _Fields(NamedTuple):
    calls: str
    weight: str
    mean: str


_OURS = _Fields(CALLS.name, WEIGHT.name, MEAN.name)
_OPTAXS = _Fields("mini_step", "mini_step", "acc_grads")  # Each micro-batch weighs 1.


def is_window(node: Any) -> bool:
    is_ours = isinstance(node, State) and CALLS.name in node._fields
    return is_ours or isinstance(node, optax.MultiStepsState)


def carried(node: Any, old: Any) -> dict[str, PyTree]:
    """The fields with which the fresh window `node` goes on from `old`, of the other package."""
    if not _calls(old):  # Between two windows, ours still holds the last one's mean.
        return {}
    source, target = _fields(old), _fields(node)
    pairs = {target.weight: source.weight, target.calls: source.calls, target.mean: source.mean}
    return {new: nodes.overlay(getattr(node, new), getattr(old, f)) for new, f in pairs.items()}


def check_none_is_dropped(old: PyTree, new: PyTree) -> None:
    for matches in (is_window, lambda node: isinstance(node, optax.ApplyEvery)):
        before, after = (list(filter(matches, nodes.walk(state))) for state in (old, new))
        calls = max(map(_calls, before), default=0)
        if calls and len(before) != len(after):
            raise ValueError(
                f"The saved state is {calls} micro-batches into a step, and they would be lost. "
                "Convert after a full step, or into an optimizer that accumulates in the same way."
            )


def check_each_will_close(tx: optax.GradientTransformation, state: PyTree, params: PyTree) -> None:
    """A `MultiSteps` that is already past its window's end starts the next one without a step."""

    def positions(state: PyTree) -> list[tuple[int, int]]:
        found = (node for node in nodes.walk(state) if isinstance(node, optax.MultiStepsState))
        return [(int(unboxed(node.gradient_step)), _calls(node)) for node in found]

    if not any(calls for _, calls in positions(state)):
        return
    try:
        miniature = Miniature(tx, state, params)
    except CannotRunError:
        return
    after = positions(miniature.step(miniature.state, 1.0)[1])
    for now, then in zip(positions(state), after, strict=True):
        if then < now:
            raise ValueError(
                f"The saved state is {now[1]} micro-batches into a step, which is past the end of "
                "the new MultiSteps' window, so they would be lost. Convert after a full step."
            )


def _fields(node: Any) -> _Fields:
    return _OURS if isinstance(node, State) else _OPTAXS


def _calls(node: Any) -> int:
    field = "count" if isinstance(node, optax.ApplyEvery) else _fields(node).calls
    return int(unboxed(getattr(node, field)))
