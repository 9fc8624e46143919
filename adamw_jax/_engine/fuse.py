"""Composes the ops of neighbouring stages into one rule, and runs it on leaves that share it."""

import collections
import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from adamw_jax._backends import Arrays, Position, Use, map_leaves
from adamw_jax._dtypes import dtype_of, real_dtype, working_dtype
from adamw_jax._engine.plan import Plan
from adamw_jax._engine.stage import Bound, Op, Stage, Step
from adamw_jax._leaves.tree import Tree
from adamw_jax._storage import noise
from adamw_jax._transforms.adam import Accumulate, Adam
from adamw_jax._transforms.rounding import add_update


@dataclasses.dataclass(frozen=True)
class FusedRule:
    ops: tuple[Op, ...]
    dtype: Any
    outputs: tuple[str, ...]

    def __call__(self, scalars: dict[str, Any], old: Arrays, at: Position) -> Arrays:
        def unless_skipped(new: jax.Array, old: Any) -> jax.Array:
            return new if scalars["skip"] is None else jnp.where(scalars["skip"] != 0, old, new)

        x = old | {"update": old["update"].astype(self.dtype)}
        for op, op_scalars in zip(self.ops, scalars["ops"], strict=True):
            # Later ops read the state as it is stored, or XLA would keep a copy of the old one.
            for name, value in op(x, {"key": scalars["key"]} | op_scalars, at).items():
                is_slot = name in old and name != "update"
                x[name] = unless_skipped(value, old[name]) if is_slot else value
        if "weight" in self.outputs:
            x["weight"] = unless_skipped(add_update(old["weight"], x["update"]), old["weight"])
        x["update"] = unless_skipped(x["update"], jnp.asarray(-0.0, x["update"].dtype))
        return {name: x[name] for name in self.outputs}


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
    whole: bool,
) -> dict[int, Any]:
    """Returns each leaf's update, or with `apply` its new weight, and writes its state to `stored`.

    Where `skip` is true, the state and the weights stay as they are.
    """
    tree = plan.tree
    choices = [plan.choices[stage] for stage in stages]
    alike = collections.defaultdict(list)
    for i, update in updates.items():
        chosen = tuple(c[i] for c in choices)
        alike[chosen, tree.dtypes[i], dtype_of(update), shard_axes[i]].append(i)

    flag = None if skip is None else skip.astype(jnp.int32)
    results: dict[int, Any] = {}
    for (chosen, dtype, _, axes), members in alike.items():
        active = [(s, c) for s, c in zip(stages, chosen, strict=True) if c is not None]
        ops = [op for s, c in active for op in s.bind(c, step, real_dtype(dtype), axes)]
        slots = {name: stored[slot.field] for name, slot in plan.slots(members[0], stages).items()}
        reads_weight = apply or any(stage.reads_weight(choice) for stage, choice in active)
        inputs = {"update": updates, **slots}
        weight = {"weight": tree.leaves} if reads_weight else {}
        batch = _Batch(tree, members, flag)
        if apply:
            batch.run(ops, inputs | weight, slots | {"weight": results}, Use.FINAL)
        elif "residual" in slots or any("key" in scalars for _, scalars in ops):
            batch.run(ops, inputs | weight, slots | {"update": results}, Use.PROVISIONAL)
        else:
            # The update follows cheaply from what is stored. So it is left to XLA, which fuses it
            # with the caller's `apply_updates`, and no tree of updates is ever written.
            for k, (op, _) in enumerate(ops):
                # A lone transform's input may be the last one's result, which XLA would fuse too.
                if isinstance(op, Accumulate):
                    before = itertools.takewhile(lambda pair: not isinstance(pair[0], Adam), active)
                    penalty = weight if any(s.reads_weight(c) for s, c in before) else {}
                    use = Use.PROVISIONAL if whole else Use.FUSED
                    batch.run(ops[: k + 1], inputs | penalty, slots, use)
            rest = [bound for bound in ops if not isinstance(bound[0], Accumulate)]
            batch.run(rest, inputs | weight, {"update": results}, Use.FUSED)
    return results


@dataclasses.dataclass
class _Batch:
    """Leaves that get the same treatment. Inputs and outputs are indexed by leaf."""

    tree: Tree
    members: Sequence[int]
    skip: jax.Array | None

    def run(
        self,
        ops: Sequence[Bound],
        inputs: Mapping[str, Any],
        outputs: Mapping[str, Any],
        use: Use,
    ) -> None:
        # Ops with one seed take one key, so that the compiler can share the hash between them.
        key = next((s["key"] for _, s in ops if "key" in s), ())
        scalars = [{name: x for name, x in s.items() if x is not key} for _, s in ops]
        dtype = working_dtype(self.tree.dtypes[self.members[0]])
        results = map_leaves(
            FusedRule(tuple(op for op, _ in ops), dtype, tuple(outputs)),
            {"ops": scalars, "key": key, "skip": self.skip},
            [{name: source[i] for name, source in inputs.items()} for i in self.members],
            [noise.leaf_tag(self.tree.names[i]) if key else 0 for i in self.members],
            use,
        )
        for i, result in zip(self.members, results, strict=True):
            for name, destination in outputs.items():
                destination[i] = result[name]
