"""What any optimizer does with each leaf, found through its `init`, whatever wraps it."""

import collections
from collections.abc import Sequence
from typing import Any, NamedTuple

from adamw_jax._engine.plan import Plan
from adamw_jax._leaves.groups import Group, setting
from adamw_jax._leaves.tree import Tree
from adamw_jax._transforms.adam import Adam
from adamw_jax._transforms.decay import Decay


class Treatment(NamedTuple):
    """`weight_decay` is None where no transform of this package decides it."""

    trained: bool = True
    group: Group | None = None
    adam: Adam | None = None
    adam_group: Group | None = None
    weight_decay: Any = None
    decoupled: bool = True


def treatments(plans: Sequence[Plan]) -> dict[str, Treatment]:
    """By path, from the plans that `recording_plans` collected."""
    found: dict[str, Treatment] = {}
    for plan in plans:
        trained = set(plan.trained)
        for i in plan.tree.floats:
            t = found.get(plan.tree.names[i], Treatment())
            t = t._replace(trained=t.trained and i in trained)
            for stage in plan.stages:
                group = plan.groups[stage][i]
                t = t._replace(group=t.group or group)
                if isinstance(stage, Adam):
                    t = t._replace(adam=stage, adam_group=group, decoupled=t.weight_decay is None)
                elif isinstance(stage, Decay) and plan.choices[stage][i] is not None:
                    t = t._replace(weight_decay=setting(stage, group, "weight_decay"))
                elif isinstance(stage, Decay) and t.weight_decay is None:
                    t = t._replace(weight_decay=0.0)
            found[plan.tree.names[i]] = t
    return found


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
