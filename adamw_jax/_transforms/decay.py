"""`add_decayed_weights`: weight decay, on the leaves that a mask selects."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import jax

from adamw_jax import _checks as checks
from adamw_jax._checks import NumberOrSchedule, is_zero
from adamw_jax._engine.stage import (
    Dtypes,
    Rule,
    Stage,
    Step,
    times,
)
from adamw_jax._leaves.groups import Group, as_groups, hyperparam
from adamw_jax._leaves.masks import Mask, as_selector
from adamw_jax._leaves.selectors import Selector, matrices
from adamw_jax._leaves.tree import Tree
from adamw_jax._transforms.chain import Transformation, alone


def add_decayed_weights(
    weight_decay: NumberOrSchedule = 0.1, mask: Mask = matrices, *, groups: Iterable[Group] = ()
) -> Transformation:
    """Adds `weight_decay * p` to the update of each leaf that `mask` selects, in float32 or wider.

    After `scale_by_adam` that is AdamW's decoupled decay. Before it, it is an L2 penalty.
    """
    selector = as_selector(mask, injected=isinstance(weight_decay, jax.Array))
    return alone(Decay(weight_decay=weight_decay, mask=selector, groups=as_groups(groups)))


def add_decay(update: jax.Array, weight: jax.Array, weight_decay: jax.Array) -> jax.Array:
    return update + times(weight_decay, weight.astype(update.dtype))


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Decay(Stage):
    group_settings = ("weight_decay",)

    weight_decay: NumberOrSchedule
    mask: Selector

    def __post_init__(self) -> None:
        checks.check_rate("weight_decay", self.weight_decay)

    def settings(
        self, tree: Tree, groups: Sequence[Group | None]
    ) -> list[tuple[Group | None] | None]:
        if not tree.floats:
            return [None] * len(groups)
        allowed = self.mask.resolve(tree)
        may_be_empty = self.mask is matrices or self.mask.optional or tree.is_partial
        if not (any(allowed) or may_be_empty or is_zero(self.weight_decay)):
            raise ValueError(
                f"mask={self.mask} selects no leaf, so weight_decay={self.weight_decay} would do "
                "nothing. Widen it, pass weight_decay=0, or pass optional=True to select()."
            )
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
        decays = {g: not is_zero(hyperparam(self, g, "weight_decay")) for g in (None, *self.groups)}
        return [(g,) if ok and decays[g] else None for g, ok in zip(groups, allowed, strict=True)]

    def rules(self, setting: tuple[Group | None], step: Step, dtypes: Dtypes) -> list[Rule]:
        weight_decay = step.rate(hyperparam(self, setting[0], "weight_decay"), dtypes.scalar)
        return [Rule(add_decay, {"weight_decay": weight_decay})]

    def describe(self, setting: tuple[Group | None] | None) -> dict[str, Any]:
        return {"weight_decay": hyperparam(self, setting[0], "weight_decay") if setting else 0.0}
