"""What a chain's stages do with each leaf of one tree. It needs only paths, shapes and dtypes."""

import contextlib
import contextvars
import functools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from adamw_jax._dtypes import is_16_bit
from adamw_jax._engine.stage import Slot, Stage
from adamw_jax._leaves.groups import Group, assign
from adamw_jax._leaves.tree import Tree

_recorded: contextvars.ContextVar[list["Plan"]] = contextvars.ContextVar("plans")


@contextlib.contextmanager
def recording_plans() -> Iterator[list["Plan"]]:
    """Collects the plan of each chain that runs. Optax's wrappers hide the chain itself."""
    outer, plans = _recorded.get([]), list[Plan]()
    token = _recorded.set(plans)
    try:
        yield plans
    finally:
        _recorded.reset(token)
        outer += plans


class Plan:
    def __init__(self, stages: Sequence[Stage], tree: Tree) -> None:
        _recorded.get([]).append(self)
        self.stages = stages
        self.tree = tree
        assigned = {groups: assign(groups, tree) for groups in {s.groups: None for s in stages}}
        self.groups: dict[Stage, list[Group | None]] = {s: assigned[s.groups] for s in stages}
        frozen = {i for found in assigned.values() for i, g in enumerate(found) if g and g.frozen}
        self.trained = [i for i in tree.floats if i not in frozen]
        self.choices: dict[Stage, Sequence[Hashable]] = {
            stage: stage.choose(tree, self.groups[stage]) for stage in stages
        }
        self._slots = functools.cache(lambda stage, choice, dtype: stage.slots(choice, dtype))
        for i in self.trained:
            if tree.dtypes[i].itemsize < 2:
                raise TypeError(
                    f"{tree.label(i)} has dtype {tree.dtypes[i]}, which is too coarse to train. "
                    "Cast it to bfloat16 or wider, or put it in a Group with frozen=True."
                )

    def slots(self, i: int, stages: Sequence[Stage] | None = None) -> dict[str, Slot]:
        """The state of the trained leaf `i`."""
        slots: dict[str, Any] = {}
        for stage in self.stages if stages is None else stages:
            if (choice := self.choices[stage][i]) is not None:
                slots |= self._slots(stage, choice, self.tree.dtypes[i])
        return slots

    @property
    def has_16_bit_weights(self) -> bool:
        return any(is_16_bit(self.tree.dtypes[i]) for i in self.trained)
