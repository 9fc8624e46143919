"""Weight decay, on the leaves that a mask selects."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from adamw_jax import _checks as checks
from adamw_jax._backends import Arrays, Position
from adamw_jax._checks import NumberOrSchedule
from adamw_jax._engine.stage import Bound, Scalars, Stage, Step, is_zero, times
from adamw_jax._leaves.groups import Group, setting
from adamw_jax._leaves.selectors import Selector
from adamw_jax._leaves.tree import Tree


def _add_decay(x: Arrays, s: Scalars, at: Position) -> Arrays:
    return {"update": x["update"] + times(s["decay"], x["weight"].astype(x["update"].dtype))}


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Decay(Stage):
    weight_decay: NumberOrSchedule
    mask: Selector

    def __post_init__(self) -> None:
        checks.check_rate("weight_decay", self.weight_decay)

    def choose(
        self, tree: Tree, groups: Sequence[Group | None]
    ) -> list[tuple[Group | None] | None]:
        if not tree.floats:
            return [None] * len(groups)
        allowed = self.mask.resolve(tree)
        for group in self.groups:
            if group.weight_decay is None or is_zero(group.weight_decay) or group.frozen:
                continue
            members = [i for i in tree.floats if groups[i] is group]
            if members and not any(allowed[i] for i in members) and not tree.is_partial:
                raise ValueError(
                    f"Group({group.selector}, weight_decay={group.weight_decay}) would decay "
                    f"nothing: mask={self.mask} excludes all its leaves, such as "
                    f"{tree.label(members[0])}. Widen the mask to include them."
                )
        decays = {g: not is_zero(setting(self, g, "weight_decay")) for g in (None, *self.groups)}
        return [(g,) if ok and decays[g] else None for g, ok in zip(groups, allowed, strict=True)]

    def reads_weight(self, choice: object) -> bool:
        return True

    def bind(
        self, choice: tuple[Group | None], step: Step, dtype: np.dtype, shard_axes: tuple[str, ...]
    ) -> list[Bound]:
        return [(_add_decay, {"decay": step.rate(setting(self, choice[0], "weight_decay"), dtype)})]
