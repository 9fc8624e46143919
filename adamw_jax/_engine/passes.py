"""Passes over memory: sorts the leaves into batches that share their rules, and runs those."""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from adamw_jax._backends import Leaf, Use, map_leaves
from adamw_jax._dtypes import dtype_of, real_dtype, wider, working_dtype
from adamw_jax._engine.fused import FusedRule, Part, effects_of, parameters
from adamw_jax._engine.layers import ByLeaf, Layers, leading
from adamw_jax._engine.plan import Plan
from adamw_jax._engine.stage import Dtypes, Phase, Reduction, Result, Rule, Scope, Stage, Step
from adamw_jax._storage import noise


@dataclasses.dataclass
class Operands:
    """The arrays of a step, by leaf. Passes replace `updates`, `weights` and `stored`.

    Attributes:
        updates: Of the leaves that take this step.
        weights: None if `update` was given none.
        stored: Each field of the state that is a tree.
        shard_axes: The mesh axes along which each leaf is a local piece.
        some_rest: Whether some trained leaf has no gradient.
        skip: Whether to skip the step.
        hold: For some leaves, whether to leave each layer as it is.
        gradients_are_raw: False if their dtypes are no longer those that the caller gave.
        sums: What the rules have summed, for each stage and name.
    """

    plan: Plan
    layers: Layers
    count: jax.Array
    gradients: ByLeaf
    updates: ByLeaf
    weights: list[Any] | None
    stored: dict[str, list[Any]]
    shard_axes: Sequence[tuple[str, ...]]
    some_rest: bool
    skip: jax.Array | None = None
    hold: ByLeaf = dataclasses.field(default_factory=dict)
    sums: dict[Stage, dict[str, ByLeaf]] = dataclasses.field(default_factory=dict)
    gradients_are_raw: bool = True

    def update_dtype(self, i: int, gradient: Any) -> np.dtype:
        """That of the gradient, if wider than the weight's: a `cond` may want zeros like it."""
        dtype = self.plan.tree.dtypes[i]
        return wider(dtype, dtype_of(gradient)) if self.gradients_are_raw else dtype


class _Bound(NamedTuple):
    stage: Stage | None
    rule: Rule


def run(
    x: Operands, queue: Mapping[Stage, Step], *, apply: bool, last: bool, in_our_chain: bool
) -> None:
    """Runs the queued stages. With `apply`, the result is the new weights, not the updates."""
    for batch, rules in _batches(x, queue, apply=apply):
        if apply:
            batch.run(rules, "weight", Use.IN_PLACE)
            continue
        effects = batch.effects(rules)
        changes = any(e.update is not None or e.new_weight is not None for e in effects)
        result = "update" if changes or (last and (x.skip is not None or x.hold)) else None
        stores = [k for k, e in enumerate(effects) if e.state]
        if result and _follows_from_the_state(rules, effects):
            # The update is left to XLA, which fuses it with the caller's `apply_updates`, so that
            # no tree of updates is ever written. Only the state is stored by a pass of its own.
            for k in stores:
                # A lone transform's input may be the last one's result, which XLA would fuse too.
                batch.run(rules[: k + 1], None, Use.MAYBE_DISCARDED if in_our_chain else Use.FUSED)
            batch.run([r for k, r in enumerate(rules) if k not in stores], result, Use.FUSED)
        elif result or rules:
            batch.run(rules, result, Use.MAYBE_DISCARDED)


def _follows_from_the_state(rules: Sequence[_Bound], effects: Sequence[Result]) -> bool:
    """Whether the update can be computed cheaply, and apart, after at most one rule has stored."""
    storing = [effect for effect in effects if effect.state]
    is_random = any("noise" in parameters(bound.rule.function) for bound in rules)
    is_separate = len(storing) <= 1 and all(effect.update is None for effect in storing)
    return is_separate and not is_random and not any(effect.sums for effect in effects)


def total(x: Operands, queue: Mapping[Stage, Step], reduction: Reduction) -> dict[str, Any]:
    """The sums of `reduction` after the queued stages, which have no state, and stay queued.

    Each is a scalar, or for the scope `LAYER` an array for each leaf.
    """
    rule = _Bound(None, Rule(_sum_terms, options={"terms": reduction.terms}))
    by_layer = reduction.scope is Scope.LAYER
    names = _names(reduction.terms)
    totals: dict[str, Any] = {name: {} if by_layer else jnp.float32(0) for name in names}
    for batch, rules in _batches(x, queue, apply=False):
        for name, value in batch.run([*rules, rule], None, Use.IN_PLACE, by_layer).items():
            if by_layer:
                totals[name] |= value
            else:
                dtype = wider(value.dtype, totals[name].dtype)
                totals[name] = totals[name].astype(dtype) + value.astype(dtype)
    return totals


@functools.lru_cache(maxsize=64)  # Outside `jit`, every `update` asks.
def _names(terms: Any) -> list[str]:
    return list(jax.eval_shape(terms, jax.ShapeDtypeStruct((), np.float32)))


def _sum_terms(update: jax.Array, terms: Any) -> Result:
    return Result(sums=terms(update))


def _batches(
    x: Operands, queue: Mapping[Stage, Step], *, apply: bool
) -> Iterator[tuple[_Batch, list[_Bound]]]:
    tree, columns = x.plan.tree, [x.plan.settings[stage] for stage in queue]
    alike = collections.defaultdict(list)
    for i, update in x.updates.items():
        types = tree.dtypes[i], dtype_of(update), dtype_of(x.gradients.get(i))
        alike[tuple(column[i] for column in columns), types, x.shard_axes[i]].append(i)
    rules_of = functools.cache(lambda stage, *args: stage.rules(args[0], queue[stage], args[1]))
    key_of = _Keys(x.count)
    for (settings, (dtype, _, _), _), members in alike.items():
        update_dtype = x.update_dtype(members[0], x.gradients.get(members[0]))
        dtypes = Dtypes(real_dtype(dtype), None if apply else update_dtype)
        rules = [
            _Bound(stage, rule)
            for stage, setting in zip(queue, settings, strict=True)
            if setting is not None
            for rule in rules_of(stage, setting, dtypes)
        ]
        yield _Batch(x, members, key_of), rules


class _Keys:
    """Rules with one seed get the very same key, so that the compiler shares the hash."""

    def __init__(self, count: jax.Array) -> None:
        self._count = count
        self._made: list[tuple[Any, tuple[str, ...], noise.Key]] = []

    def __call__(self, seed: Any, shard_axes: tuple[str, ...]) -> noise.Key:
        for other, axes, key in self._made:
            both_known = isinstance(seed, int) and isinstance(other, int)
            if axes == shard_axes and (seed == other if both_known else seed is other):
                return key
        self._made.append((seed, shard_axes, noise.step_key(seed, self._count, shard_axes)))
        return self._made[-1][2]


@dataclasses.dataclass
class _Batch:
    """Leaves that have the same settings and dtypes."""

    x: Operands
    members: Sequence[int]
    key_of: _Keys

    def effects(self, rules: Sequence[_Bound]) -> list[Result]:
        """What each rule returns, as shapes."""
        fused, scalars, leaves = self._arguments(rules, None, self.members[:1])
        inputs = leaves[0].elements | dict(leaves[0].layer_scalars)
        values, structure = jax.tree.flatten((scalars, inputs))
        return effects_of(fused, structure, tuple(map(dtype_of, values)))

    def run(
        self, rules: Sequence[_Bound], result: str | None, use: Use, by_layer: bool = True
    ) -> dict[str, Any]:
        """Stores what the rules make. Returns the sums of those that belong to no stage."""
        x = self.x
        arguments = self._arguments(rules, result, self.members)
        outputs, sums = map_leaves(*arguments, use, sums_by_layer=by_layer)
        destinations: dict[str, Any] = {"update": x.updates, "weight": x.weights}
        destinations |= {f"state/{field}": leaves for field, leaves in x.stored.items()}
        for i, output in zip(self.members, outputs, strict=True):
            for name, value in output.items():
                destinations[name][i] = value
        if axes := x.shard_axes[self.members[0]]:  # Pieces are summed, and replicas count once.
            sums = jax.lax.psum(sums, axes)
        unowned: dict[str, Any] = {}
        for label, value in sums.items():
            k, _, name = label.partition("/")
            stage = rules[int(k)].stage
            parts = (
                x.layers.split(value, self.members, x.plan.finest_layer_axes) if by_layer else {}
            )
            if stage is None:
                unowned[name] = parts if by_layer else value
            else:
                x.sums.setdefault(stage, {}).setdefault(name, {}).update(parts)
        return unowned

    def _arguments(
        self, rules: Sequence[_Bound], result: str | None, members: Sequence[int]
    ) -> tuple[FusedRule, Any, list[Leaf]]:
        x, first = self.x, members[0]
        keys: list[noise.Key] = []
        parts = [self._part(stage, rule, keys) for stage, rule in rules]
        wanted = {name for part in parts for name in parameters(part.function)}

        elements: dict[str, Any] = {"update": x.updates}
        # Where no rule reads the weight, it still shows the back end how the caller's buffers lie.
        if x.weights is not None and any(part.slots for part in parts):
            elements["weight"] = x.weights
        if result == "weight" or wanted & {"weight", "new_weight"}:
            if x.weights is None:
                raise needs_params(x.plan.tree.label(first))
            elements["weight"] = x.weights
        if "gradient" in wanted and any(
            x.gradients.get(i) is not x.updates[i] for i in self.members
        ):
            elements["gradient"] = {i: _gradient(x, i) for i in members}
        for _, field in itertools.chain(*(part.slots for part in parts)):
            elements[f"state/{field.name}"] = x.stored[field.name]

        scalars: list[dict[str, Any]] = [{} for _ in rules]
        by_layer: dict[str, ByLeaf] = {}
        for k, (_, rule) in enumerate(rules):
            for name, value in rule.scalars.items():
                if isinstance(value, dict):
                    by_layer[f"{k}/{name}"] = value
                elif getattr(value, "ndim", 0):
                    by_layer[f"{k}/{name}"] = dict.fromkeys(members, x.layers.select(value))
                else:
                    scalars[k][name] = value
        if x.hold:
            by_layer["hold"] = {i: x.hold.get(i, np.False_).astype(np.int32) for i in members}
        if keys and x.layers.index is not None:
            by_layer |= self._offsets(members)

        def leaf(i: int) -> Leaf:
            shape = x.layers.shape(i, x.plan.finest_layer_axes)
            return Leaf(
                {name: source[i] for name, source in elements.items()},
                {name: leading(values[i], shape) for name, values in by_layer.items()},
                len(shape),
                noise.leaf_tag(x.plan.tree.names[i]) if keys else 0,
            )

        skip = None if x.skip is None else x.skip.astype(np.int32)
        fused = FusedRule(tuple(parts), working_dtype(x.plan.tree.dtypes[first]), result)
        return fused, {"parts": scalars, "keys": keys, "skip": skip}, [leaf(i) for i in members]

    def _part(self, stage: Stage | None, rule: Rule, keys: list[noise.Key]) -> Part:
        first, wanted, index = self.members[0], parameters(rule.function), None
        if "noise" in wanted:
            key = self.key_of(rule.seed, self.x.shard_axes[first])
            keys += [] if any(key is other for other in keys) else [key]
            index = [other is key for other in keys].index(True)
        slots = self.x.plan.slots(stage, first) if stage and "state" in wanted else {}
        return Part(
            rule.function,
            tuple(rule.options.items()),
            tuple((name, f) for name, f in slots.items() if f.scope is Scope.ELEMENT),
            stage.phase if stage else Phase.UPDATE,
            index,
        )

    def _offsets(self, members: Iterable[int]) -> dict[str, ByLeaf]:
        """The index in its stack of each leaf's first element, in two words."""
        shapes, select = self.x.plan.tree.shapes, self.x.layers.select
        starts = {i: np.arange(shapes[i][0]) * math.prod(shapes[i][1:]) for i in members}
        words = {"offset_low": {i: select(s.astype(np.uint32)) for i, s in starts.items()}}
        if any(math.prod(shapes[i]) > 2**32 for i in starts):
            words["offset_high"] = {
                i: select((s >> 32).astype(np.uint32)) for i, s in starts.items()
            }
        return words


def _gradient(x: Operands, i: int) -> Any:
    """A foreign member may have summed per-example gradients, or made up a leaf's update."""
    gradient = x.gradients.get(i)
    fits = gradient is not None and np.shape(gradient) == np.shape(x.updates[i])
    return gradient if fits else x.updates[i].astype(dtype_of(gradient) or x.updates[i].dtype)


def needs_params(which: str) -> ValueError:
    return ValueError(
        f"update was called without params, which it needs for {which}. "
        "Call tx.update(grads, state, params)."
    )
