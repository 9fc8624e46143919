"""Parameter groups: hyperparameters that differ for some leaves."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import Any

from adamw_jax import _checks as checks
from adamw_jax._checks import Number, NumberOrSchedule
from adamw_jax._leaves.selectors import Pattern, Selector, select
from adamw_jax._leaves.tree import Tree
from adamw_jax._storage.formats import MOMENTS, MomentsName


@dataclasses.dataclass(frozen=True, eq=False)
class Group:
    """Settings for the leaves that `selector` matches. A leaf joins the first group that does.

    What is left as None comes from the optimizer.

    Attributes:
        selector: A selector, or one argument for `select`.
        lr_scale: Multiplies the learning rate, and with it the decay. It may be a schedule, or an
            array, which is aligned with each leaf's leading axes: shape `(layers,)` gives scanned
            layers a rate each.
        weight_decay: Replaces the optimizer's decay, on the leaves that `mask` lets decay.
        frozen: The leaves never change, have no state, and are left out of the gradient norm.
    """

    selector: Selector | Pattern
    _: dataclasses.KW_ONLY
    lr_scale: NumberOrSchedule = 1.0
    weight_decay: NumberOrSchedule | None = None
    b1: Number | None = None
    b2: Number | None = None
    eps: Number | None = None
    moments: MomentsName | None = None
    frozen: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.selector, Selector):
            object.__setattr__(self, "selector", select(self.selector))
        if not callable(self.lr_scale):
            checks.check_range("lr_scale", self.lr_scale, scalar=False)
        if self.weight_decay is not None:
            checks.check_rate("weight_decay", self.weight_decay)
        for name, below in (("b1", 1), ("b2", 1), ("eps", float("inf"))):
            if getattr(self, name) is not None:
                checks.check_precise(name, getattr(self, name), below)
        if self.moments is not None:
            checks.check_choice("moments", self.moments, MOMENTS)

    @property
    def is_optional(self) -> bool:
        return isinstance(self.selector, Selector) and self.selector.optional

    @functools.cached_property
    def overrides(self) -> set[str]:
        """The names of the settings that this group gives."""
        names = ("weight_decay", "b1", "b2", "eps", "moments")
        given = {name for name in names if getattr(self, name) is not None}
        return given if checks.known(self.lr_scale) == 1 else given | {"lr_scale"}


def as_groups(groups: Iterable[Group]) -> tuple[Group, ...]:
    found = tuple(groups) if isinstance(groups, Iterable) else None
    if found is None or not all(isinstance(group, Group) for group in found):
        raise TypeError(f"groups={groups!r}: pass a list of Group(selector, ...).")
    return found


def assign(groups: Sequence[Group], tree: Tree) -> list[Group | None]:
    """Each leaf's group."""
    chosen: list[Group | None] = [None] * len(tree.leaves)
    for group in reversed(groups if tree.floats else ()):
        assert isinstance(group.selector, Selector)
        flags = group.selector.resolve(tree)
        chosen = [group if flag else old for flag, old in zip(flags, chosen, strict=True)]
    return chosen


def hyperparam(owner: object, group: Group | None, name: str) -> Any:
    """The group's value of a hyperparameter if it has one, else its transform's."""
    value = getattr(group, name, None)
    return getattr(owner, name) if value is None else value
