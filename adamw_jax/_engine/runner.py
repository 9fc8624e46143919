"""One step of a chain: the gradients' way through its members, and the state that results."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from adamw_jax._engine import norms, passes
from adamw_jax._engine.layers import ByLeaf, leading
from adamw_jax._engine.passes import Operands
from adamw_jax._engine.stage import Field, Phase, Reduction, Scope, Stage, Step
from adamw_jax._engine.state import State
from adamw_jax._leaves.tree import is_hole

MAX_SKIPS_IN_A_ROW = 100
"""After these a NaN is let through, so that a dead run shows in its loss instead of idling."""
_next_count = jax.jit(optax.safe_increment)


class Runner:
    """Stages queue up, and run as one pass when a reduction or a foreign member needs them."""

    def __init__(
        self, x: Operands, state: State, extra: Mapping[str, Any], *, in_our_chain: bool
    ) -> None:
        self.x, self.state, self.extra, self.in_our_chain = x, state, extra, in_our_chain
        self._old = {field: list(leaves) for field, leaves in x.stored.items()}
        self._queue: dict[Stage, Step] = {}
        self._steps: dict[Stage, Step] = {}
        self._changed = False  # Whether the update is no longer the gradient.
        self._totals: dict[Any, dict[str, Any]] = {}
        self._written: dict[Field, jax.Array] = {}
        self._vetoed: jax.Array | None = None
        self._grad_norm: jax.Array | None = None

    def add(self, stage: Stage) -> None:
        """Does the stage's reductions and scalar work, and queues its rules."""
        sums = [self._reduce(stage, reduction) for reduction in stage.reductions()]
        read = functools.partial(self._read, stage)
        step = Step(self.x.count, self.extra, self.in_our_chain, self.x.some_rest, read, sums)
        prepared = stage.prepare(step)
        step.scalars = {
            name: self._split(stage, value) if np.ndim(value) else value
            for name, value in prepared.scalars.items()
        }
        self._steps[stage] = step
        if prepared.veto is not None:
            self.veto(prepared.veto)
        if prepared.hold is not None:
            self.hold(self._split(stage, prepared.hold))
        self._write(stage, prepared.state)
        if type(stage).rules is not Stage.rules:
            self._queue[stage] = step

    def flush(self, *, last: bool = False, apply: bool = False) -> None:
        if self._queue or last:
            passes.run(self.x, self._queue, apply=apply, last=last, in_our_chain=self.in_our_chain)
        self._queue, self._changed = {}, True

    def veto(self, flag: jax.Array) -> None:
        self._vetoed = flag if self._vetoed is None else self._vetoed | flag
        in_a_row = getattr(self.state, "skipped_in_a_row", 0)
        self.x.skip = self._vetoed & (in_a_row < MAX_SKIPS_IN_A_ROW)
        self._undo(dict.fromkeys(self.x.updates, self.x.skip))

    def hold(self, flags: ByLeaf) -> None:
        for i, flag in flags.items():
            shape = self.x.layers.shape(i, self.x.plan.finest_layer_axes)
            before = self.x.hold.get(i)
            self.x.hold[i] = (
                flag if before is None else leading(flag, shape) | leading(before, shape)
            )
        self._undo(flags)

    def unless_skipped(self, new: Any, old: Any) -> Any:
        skip = self.x.skip
        return new if skip is None else jax.tree.map(lambda n, o: jnp.where(skip, o, n), new, old)

    def finish(self) -> dict[str, Any]:
        """Records the rules' sums. Returns the new value of each field for the whole tree."""
        x, state = self.x, self.state
        for stage, sums in x.sums.items():
            members, axes = self._members(stage), x.plan.layer_axes[stage]
            joined = {name: x.layers.join(values, members, axes) for name, values in sums.items()}
            self._write(stage, stage.record(self._steps[stage], joined))
        resting = set(x.plan.trained) - set(x.updates)
        for field in (field for stage in x.plan.stages for field in stage.fields()):
            for i in resting:
                if field.at_rest is not None and not is_hole(old := x.stored[field.name][i]):
                    x.stored[field.name][i] = jnp.full_like(old, field.at_rest)
        new = {"count": self.unless_skipped(_next_count(x.count), x.count)}
        for field, value in self._written.items():
            old = getattr(state, field.name)
            new[field.name] = (
                value if field.written_when_skipped else self.unless_skipped(value, old)
            )
        if self._grad_norm is not None:
            new["grad_norm"] = norms.to_stored(self._grad_norm)
        elif "grad_norm" in state._fields:
            new["grad_norm"] = jnp.full_like(state.grad_norm, norms.NOT_MEASURED)
        if self.in_our_chain and x.skip is not None and self._vetoed is not None:
            skipped = x.skip.astype(np.int32)
            new["skipped"] = state.skipped + skipped
            new["skipped_in_a_row"] = jnp.where(self._vetoed, state.skipped_in_a_row + skipped, 0)
        return new

    def _reduce(self, stage: Stage, reduction: Reduction) -> dict[str, jax.Array]:
        x, stages = self.x, self.x.plan.stages
        # Stages that want the same terms share one pass, at the finest scope that any wants.
        scopes = {r.scope for s in stages for r in s.reductions() if r.terms is reduction.terms}
        shared = Reduction(reduction.terms, Scope.LAYER if Scope.LAYER in scopes else Scope.TREE)
        if reduction.of == "gradient" or not (self._changed or self._queue):
            if shared not in self._totals:
                self._totals[shared] = passes.total(self._at_the_start(), {}, shared)
            totals = self._totals[shared]
        else:
            if any(f.scope is Scope.ELEMENT for s in self._queue for f in s.fields()):
                self.flush()
            queue = {s: step for s, step in self._queue.items() if s.phase is Phase.UPDATE}
            totals = passes.total(x, queue, shared)
        if reduction.scope is Scope.LAYER:
            members, axes = self._members(stage), x.plan.layer_axes[stage]
            return {name: x.layers.join(values, members, axes) for name, values in totals.items()}
        if shared.scope is Scope.LAYER:
            axes = x.plan.finest_layer_axes
            totals = {name: x.layers.join(v, list(v), axes).sum() for name, v in totals.items()}
        if reduction.terms is norms.squares and self._grad_norm is None:
            self._grad_norm = norms.norm(totals)
        return totals

    def _at_the_start(self) -> Operands:
        return dataclasses.replace(self.x, updates=self.x.gradients, skip=None, hold={})

    def _members(self, stage: Stage) -> Sequence[int]:
        return sorted(i for i in self.x.updates if self.x.plan.settings[stage][i] is not None)

    def _split(self, stage: Stage, vector: jax.Array) -> ByLeaf:
        return self.x.layers.split(vector, self._members(stage), self.x.plan.layer_axes[stage])

    def _read(self, stage: Stage, field: Field) -> jax.Array:
        if field.scope is Scope.TREE:
            return getattr(self.state, field.name)
        axes = self.x.plan.layer_axes[stage]
        return self.x.layers.join(self._old[field.name], self._members(stage), axes)

    def _write(self, stage: Stage, values: Mapping[str, Any]) -> None:
        for field in (field for field in stage.fields() if field.name in values):
            value = jnp.asarray(values[field.name], field.dtype)
            if field.scope is Scope.TREE:
                merge = field.combine if field in self._written else None
                self._written[field] = merge(self._written[field], value) if merge else value
                continue
            if self.x.skip is not None and not field.written_when_skipped:
                value = self.unless_skipped(value, self._read(stage, field))
            for i, part in self._split(stage, value).items():
                self.x.stored[field.name][i] = part

    def _undo(self, flags: ByLeaf) -> None:
        """Takes back what was stored before a verdict was known."""
        for stage, field in ((s, field) for s in self._steps for field in s.fields()):
            if field.scope is not Scope.TREE and not field.written_when_skipped:
                new, old = self.x.stored[field.name], self._old[field.name]
                for i, flag in flags.items():
                    if new[i] is not old[i] and flag.ndim <= new[i].ndim:
                        kept = old[i]
                        if field.when_held:
                            held = field.when_held(kept, self._steps[stage].scalars)
                            kept = self.unless_skipped(held, kept)
                        new[i] = jnp.where(leading(flag, new[i].shape), kept, new[i])
