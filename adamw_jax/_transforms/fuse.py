"""Composes the ops of neighbouring stages into one rule, and runs it on leaves that share it."""

import collections
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from adamw_jax._execution import Arrays, Position, map_leaves
from adamw_jax._transforms import noise
from adamw_jax._transforms.plan import Plan
from adamw_jax._transforms.rounding import add_update
from adamw_jax._transforms.stage import Op, Stage, Step
from adamw_jax._transforms.tree import dtype_of, real_dtype, working_dtype


@dataclasses.dataclass(frozen=True)
class FusedRule:
    ops: tuple[Op, ...]
    dtype: Any
    apply: bool

    def __call__(self, scalars: dict[str, Any], old: Arrays, at: Position) -> Arrays:
        new = old | {"update": old["update"].astype(self.dtype)}
        for op, op_scalars in zip(self.ops, scalars["ops"], strict=True):
            new |= op(new, self._with_key(op_scalars, scalars), at)
        if self.apply:
            new["weight"] = add_update(old["weight"], new.pop("update"))
        else:
            new.pop("weight", None)
        if scalars["skip"] is None:
            return new
        skip = scalars["skip"] != 0
        return {
            name: jnp.where(skip, jnp.asarray(-0.0, x.dtype) if name == "update" else old[name], x)
            for name, x in new.items()
        }

    @staticmethod
    def _with_key(op_scalars: dict[str, Any], scalars: dict[str, Any]) -> dict[str, Any]:
        return op_scalars if "key" in op_scalars else op_scalars | {"key": scalars["key"]}


def run_stages(
    stages: Sequence[Stage],
    plan: Plan,
    step: Step,
    updates: Mapping[int, Any],
    stored: Mapping[str, list[Any]],
    shard_axes: Sequence[tuple[str, ...]],
    *,
    skip: jax.Array | None,
    apply: bool,
) -> dict[int, Any]:
    """Returns each leaf's update, or with `apply` its new weight, and writes its state to `stored`.

    Where `skip` is true, the state and the weights stay as they are.
    """
    tree = plan.tree
    choices = [plan.choices[stage] for stage in stages]
    batches = collections.defaultdict(list)
    for i, update in updates.items():
        chosen = tuple(c[i] for c in choices)
        batches[chosen, tree.dtypes[i], dtype_of(update), shard_axes[i]].append(i)

    flag = None if skip is None else skip.astype(jnp.int32)
    results = {}
    for (chosen, dtype, _, axes), members in batches.items():
        active = [(s, c) for s, c in zip(stages, chosen, strict=True) if c is not None]
        bound = [stage.bind(choice, step, real_dtype(dtype), axes) for stage, choice in active]
        op_scalars = [dict(scalars) for _, scalars in bound]
        # Ops with one seed take one key, so that the compiler can share the hash between them.
        key = next((s["key"] for s in op_scalars if "key" in s), ())
        for scalars in op_scalars:
            if scalars.get("key") is key:
                del scalars["key"]

        sources: dict[str, Any] = {"update": updates}
        if apply or any(stage.reads_weight(choice) for stage, choice in active):
            sources["weight"] = tree.leaves
        slots = {name: stored[slot.field] for name, slot in plan.slots(members[0], stages).items()}
        sources |= slots
        outputs = map_leaves(
            FusedRule(tuple(op for op, _ in bound), working_dtype(dtype), apply),
            {"ops": op_scalars, "key": key, "skip": flag},
            [{name: source[i] for name, source in sources.items()} for i in members],
            [noise.leaf_tag(tree.names[i]) if key else 0 for i in members],
            # XLA fuses a light rule with the caller's `apply_updates`, and the loop cannot.
            loop=bool(key) or (bool(slots) and (apply or "residual" in slots)),
        )
        for i, output in zip(members, outputs, strict=True):
            results[i] = output["weight" if apply else "update"]
            for name, column in slots.items():
                column[i] = output[name]
    return results
