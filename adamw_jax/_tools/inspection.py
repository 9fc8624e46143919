"""What any optimizer does with each leaf, found through its `init`, whatever wraps it."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any

from adamw_jax._engine.plan import Plan
from adamw_jax._leaves.groups import Group
from adamw_jax._leaves.tree import Tree


@dataclasses.dataclass
class Treatment:
    """`hyperparams` and `notes` are what the stages' `describe` gave, in the stages' order."""

    trained: bool = True
    group: Group | None = None
    hyperparams: dict[str, Any] = dataclasses.field(default_factory=dict)
    notes: list[str] = dataclasses.field(default_factory=list)

    @property
    def decoupled(self) -> bool:
        """A decay that comes before the moments is an L2 penalty."""
        order = [name for name in self.hyperparams if name in ("weight_decay", "moments")]
        return order != ["weight_decay", "moments"]


def treatments(plans: Sequence[Plan]) -> dict[str, Treatment]:
    """By path, from the plans that `recording_plans` collected."""
    found: dict[str, Treatment] = collections.defaultdict(Treatment)
    for plan in plans:
        trained = set(plan.trained)
        for i in plan.tree.floats:
            t = found[plan.tree.names[i]]
            t.trained &= i in trained
            for stage in plan.stages:
                t.group = t.group or plan.groups[stage][i]
                setting = plan.settings[stage][i]
                described = dict(stage.describe(setting))
                t.notes += filter(None, [described.pop("note", None)])
                # A stage that leaves the leaf alone does not overrule one that treats it.
                t.hyperparams |= described | (t.hyperparams if setting is None else {})
    return dict(found)


def owners(state: Tree, params: Tree) -> list[int | None]:
    """For each leaf of a state, the parameter that has its shape and with whose path it ends."""
    index = {
        (params.names[i], params.shapes[i]): i for i, d in enumerate(params.dtypes) if d is not None
    }

    candidates: list[dict[str, int]] = []
    for name, shape, dtype in zip(state.names, state.shapes, state.dtypes, strict=True):
        parts = name.split("/")
        splits = (("/".join(parts[:k]), "/".join(parts[k:])) for k in range(len(parts) + 1))
        candidates.append(
            {
                field: index[end, shape]
                for field, end in splits
                if dtype is not None and (end, shape) in index
            }
        )
    # Where a path splits in two ways, the true field is the one that holds the most parameters.
    size = collections.Counter(field for found in candidates for field in found)
    return [found[max(found, key=size.__getitem__)] if found else None for found in candidates]
