"""`scale_by_lr`: the learning rate, with each group's scale."""

import dataclasses
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from adamw_jax import _checks as checks
from adamw_jax._checks import Number, NumberOrSchedule
from adamw_jax._engine.stage import (
    Dtypes,
    Field,
    Prepared,
    Rule,
    Scope,
    Stage,
    Step,
    times,
)
from adamw_jax._leaves.groups import Group, as_groups
from adamw_jax._leaves.tree import PyTree, Tree
from adamw_jax._transforms.chain import Transformation, alone
from adamw_jax._transforms.rounding import Rounding, RoundingName

LAST_LR = Field("last_lr", Scope.TREE, combine=operator.mul)


def scale_by_lr(
    learning_rate: NumberOrSchedule,
    *,
    rounding: RoundingName = "stochastic",
    seed: Number = 0,
    groups: Iterable[Group] = (),
    specs: PyTree = None,
) -> Transformation:
    """Multiplies the update by `-learning_rate`, and rounds the step of a 16-bit weight.

    Under `step` or in `chain`, any transformation may follow it, because they round last. With
    16-bit weights and `optax.apply_updates`, an `optax.chain` that changes the update afterwards
    raises an error, unless `rounding="nearest"`. The arguments are those of `adamw`.
    """
    return alone(
        LearningRate(learning_rate=learning_rate, groups=as_groups(groups)),
        Rounding(rounding=rounding, seed=seed, specs=specs),
    )


def descend(update: jax.Array, learning_rate: jax.Array) -> jax.Array:
    return times(-learning_rate, update)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class LearningRate(Stage):
    group_settings = ("lr_scale",)

    learning_rate: NumberOrSchedule

    def __post_init__(self) -> None:
        checks.check_rate("learning_rate", self.learning_rate)

    def fields(self) -> list[Field]:
        return [LAST_LR]

    def settings(self, tree: Tree, groups: Sequence[Group | None]) -> list[tuple[Group | None]]:
        return [(group,) for group in groups]

    def layer_axes(self, tree: Tree, settings: Sequence[tuple[Group | None]]) -> list[int]:
        axes = [0] * len(settings)
        for i in tree.floats:
            (group,) = settings[i]
            if group is not None and not group.frozen and not callable(group.lr_scale):
                axes[i] = _layer_axes(np.shape(group.lr_scale), tree, i)
        return axes

    def prepare(self, step: Step) -> Prepared:
        rate = step.rate(self.learning_rate, jnp.result_type(float))
        return Prepared({"rate": rate}, {LAST_LR.name: rate})

    def rules(self, setting: tuple[Group | None], step: Step, dtypes: Dtypes) -> list[Rule]:
        rate, (group,) = step.scalars["rate"].astype(dtypes.scalar), setting
        if group is not None:
            lr_scale = step.rate(group.lr_scale, dtypes.scalar)
            rate = rate * (lr_scale.reshape(()) if lr_scale.size == 1 else lr_scale)
        return [Rule(descend, {"learning_rate": rate})]

    @staticmethod
    def metrics(values: Callable[[Field], list[Any]]) -> dict[str, Any]:
        return {"learning_rate": values(LAST_LR)[0]} if values(LAST_LR) else {}


def _layer_axes(shape: tuple[int, ...], tree: Tree, i: int) -> int:
    """Leading axes are matched: the leaves of a scanned layer share those, and not their rank."""
    leaf = tree.shapes[i]
    padded = shape + (1,) * len(leaf)
    if any(a not in (1, b) for a, b in zip(padded, leaf + (1,) * len(shape), strict=True)):
        raise ValueError(
            f"lr_scale has shape {shape}, which does not fit the leading axes of {tree.label(i)}, "
            f"of shape {leaf}. Reshape it, or narrow the group's selector."
        )
    return max((axis + 1 for axis, size in enumerate(shape) if size != 1), default=0)
