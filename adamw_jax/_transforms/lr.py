"""The learning rate, with each group's scale."""

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from adamw_jax import _checks as checks
from adamw_jax._checks import NumberOrSchedule
from adamw_jax._engine.stage import Bound, Stage, Step, scalar, scale
from adamw_jax._leaves.groups import Group
from adamw_jax._leaves.tree import Tree

Choice = tuple[Group | None, tuple[int, ...]]
"""A leaf's group, and the shape in which that group's `lr_scale` broadcasts over the leaf."""


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class LearningRate(Stage):
    learning_rate: NumberOrSchedule

    def __post_init__(self) -> None:
        checks.check_rate("learning_rate", self.learning_rate)

    def choose(self, tree: Tree, groups: Sequence[Group | None]) -> list[Choice]:
        choices: list[Choice] = [(group, ()) for group in groups]
        for i in tree.floats:
            group = groups[i]
            if group is not None and not group.frozen and np.ndim(group.lr_scale):
                choices[i] = group, _aligned(np.shape(group.lr_scale), tree, i)
        return choices

    def bind(
        self, choice: Choice, step: Step, dtype: np.dtype, shard_axes: tuple[str, ...]
    ) -> list[Bound]:
        group, shape = choice
        factor = step.once((self, dtype), lambda: -step.rate(self.learning_rate, dtype))
        if group is not None:
            lr_scale = scalar(group.lr_scale, dtype)
            factor = factor * (jnp.reshape(lr_scale, shape) if lr_scale.ndim else lr_scale)
        return [(scale, {"factor": factor})]


def _aligned(shape: tuple[int, ...], tree: Tree, i: int) -> tuple[int, ...]:
    """Leading axes are matched: the leaves of a scanned layer share those, and not their rank."""
    leaf = tree.shapes[i]
    padded = shape + (1,) * len(leaf)
    if any(a not in (1, b) for a, b in zip(padded, leaf + (1,) * len(shape), strict=True)):
        raise ValueError(
            f"lr_scale has shape {shape}, which does not fit the leading axes of {tree.label(i)}, "
            f"of shape {leaf}. Reshape it, or narrow the group's selector."
        )
    return padded[: len(leaf)]
