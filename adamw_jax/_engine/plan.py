"""What a chain's stages do with each leaf of one tree. It needs only paths, shapes and dtypes."""

import contextlib
import contextvars
import functools
from collections.abc import Iterator, Mapping, Sequence

from adamw_jax._dtypes import is_16_bit
from adamw_jax._engine.stage import Field, Scope, Stage
from adamw_jax._leaves.groups import assign
from adamw_jax._leaves.tree import Tree

_recorded: contextvars.ContextVar[list[Plan]] = contextvars.ContextVar("plans")


@contextlib.contextmanager
def recording_plans() -> Iterator[list[Plan]]:
    """Collects the plan of each chain that runs, to inspect it. Optax's wrappers hide the chain."""
    outer, plans = _recorded.get([]), list[Plan]()
    token = _recorded.set(plans)
    try:
        yield plans
    finally:
        _recorded.reset(token)
        outer += plans


class Plan:
    """`groups`, `settings` and `layer_axes` hold, for each stage, a list over the leaves.

    `ends` says that the chain's updates are meant to be added to the weights.
    """

    def __init__(self, stages: Sequence[Stage], tree: Tree, *, ends: bool = True) -> None:
        _recorded.get([]).append(self)
        self.stages = stages
        self.tree = tree
        self.ends = ends
        assigned = {groups: assign(groups, tree) for groups in {s.groups: None for s in stages}}
        self.groups = {stage: assigned[stage.groups] for stage in stages}
        frozen = {i for found in assigned.values() for i, g in enumerate(found) if g and g.frozen}
        self.trained = [i for i in tree.floats if i not in frozen]
        self.settings = {stage: stage.settings(tree, self.groups[stage]) for stage in stages}
        self.layer_axes = {stage: stage.layer_axes(tree, self.settings[stage]) for stage in stages}
        self.finest_layer_axes = [max(axes) for axes in zip(*self.layer_axes.values(), strict=True)]
        self._slots = functools.cache(lambda stage, setting, dtype: stage.slots(setting, dtype))
        for i in self.trained:
            if tree.dtypes[i].itemsize < 2:
                raise TypeError(
                    f"{tree.label(i)} has dtype {tree.dtypes[i]}, which is too coarse to train. "
                    "Cast it to bfloat16 or wider, or put it in a Group with frozen=True."
                )

    def slots(self, stage: Stage, i: int) -> Mapping[str, Field]:
        """The fields in which `stage` keeps something for the trained leaf `i`."""
        setting = self.settings[stage][i]
        return {} if setting is None else self._slots(stage, setting, self.tree.dtypes[i])

    def arrays(self, i: int) -> Iterator[tuple[Field, tuple[int, ...]]]:
        """The field and the shape of each array in the state of the trained leaf `i`."""
        for stage in self.stages:
            for field in self.slots(stage, i).values():
                axes = None if field.scope is Scope.ELEMENT else self.layer_axes[stage][i]
                yield field, self.tree.shapes[i][:axes]

    @property
    def has_16_bit_weights(self) -> bool:
        return any(is_16_bit(self.tree.dtypes[i]) for i in self.trained)
