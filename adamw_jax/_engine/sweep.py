"""One step of a chain: the gradients' way through its members, and the state that results."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from adamw_jax._dtypes import dtype_of, is_inexact
from adamw_jax._engine import inputs
from adamw_jax._engine.fuse import run_stages
from adamw_jax._engine.plan import Plan, recording_plans
from adamw_jax._engine.stage import Stage, Step
from adamw_jax._engine.state import NOT_FINITE, NOT_MEASURED, State, find_states
from adamw_jax._leaves.shard_axes import shard_axes
from adamw_jax._leaves.tree import PyTree, Tree, is_hole
from adamw_jax._transforms.clip import MAX_SKIPS_IN_A_ROW, Clip, global_norm
from adamw_jax._transforms.lr import LearningRate
from adamw_jax._transforms.rounding import Rounding

_SECOND_ROUNDING = Rounding(rounding="stochastic", seed=0x5EC0ED)


class Sweep:
    """Stages queue up, and run as one rule when a norm or a foreign member needs their result."""

    def __init__(
        self,
        plan: Plan,
        columns: Sequence[str],
        grads: PyTree,
        state: State,
        params: PyTree,
        *,
        whole: bool,
    ) -> None:
        self.plan, self.tree, self.state, self.params = plan, plan.tree, state, params
        self.whole = whole
        self.step = Step(jnp.asarray(state.count, np.int32))
        self.grads, self.moving = inputs.gradients(plan, grads)
        self.columns = {f: inputs.Column(self.tree, f, getattr(state, f)) for f in columns}
        self.stored = {field: column.leaves for field, column in self.columns.items()}
        for i in self.moving:
            inputs.check_slots(plan, i, self.stored)
        specs = next((stage.specs for stage in plan.stages if stage.specs is not None), None)
        self.axes = shard_axes(self.tree, specs)
        self.queue: list[Stage] = []
        self.norms: list[jax.Array] = []
        self.nonfinite: jax.Array | None = None
        self.skip: jax.Array | None = None

    def run(
        self, members: Sequence[Any], extra: dict[str, Any], *, apply: bool
    ) -> tuple[PyTree, State]:
        others: list[Any] = []
        rounded_early = False
        for member in members:
            if not self.queue:
                per_example = not isinstance(member, Stage)
                inputs.check_gradients(self.tree, self.moving, per_example=per_example)
            if isinstance(member, Clip):
                self._flush()
                self._measure(member)
            if isinstance(member, Stage):
                self.queue.append(member)
            else:
                self._flush()
                with recording_plans() as wrapped:
                    others.append(self._call(member, self.state.others[len(others)], extra))
                rounded_early |= member is not members[-1] and any(map(_rounds, wrapped))
        if not self.queue:
            inputs.check_gradients(self.tree, self.moving, per_example=False)
        if rounded_early and not isinstance(members[-1], Rounding):
            # A wrapper hid a rounding, so it was not put off. Rounding again keeps it unbiased.
            self.queue.append(_SECOND_ROUNDING)
            self.plan.choices[_SECOND_ROUNDING] = _SECOND_ROUNDING.choose(self.tree, ())
        self._flush(last=True, apply=apply)

        new = {field: column.build() for field, column in self.columns.items()}
        new |= self._scalars()
        if others:
            new["others"] = self._unless_skipped(tuple(others), self.state.others)
        ends = bool(others) or any(isinstance(m, LearningRate) for m in members)
        result = self._weights() if apply else self._updates(keep_none=not ends)
        return result, self.state._replace(**new)

    def _flush(self, *, last: bool = False, apply: bool = False) -> None:
        if self.queue or apply or (last and self.skip is not None):
            self.moving = run_stages(
                self.queue,
                self.plan,
                self.step,
                self.moving,
                self.stored,
                self.axes,
                skip=self.skip,
                apply=apply,
                whole=self.whole,
            )
            self.queue = []

    def _measure(self, clip: Clip) -> None:
        norm = global_norm(list(self.moving.values()), [self.axes[i] for i in self.moving])
        clip.measure(norm, self.step)
        self.norms.append(norm.astype(np.float32))
        if not (self.whole and clip.skip_nonfinite):
            return
        bad = ~jnp.isfinite(norm)
        self.nonfinite = bad if self.nonfinite is None else self.nonfinite | bad
        self.skip = self.nonfinite & (self.state.skipped_in_a_row < MAX_SKIPS_IN_A_ROW)
        for field, leaves in self.stored.items():  # Undo the stages that ran before this verdict.
            before = inputs.Column(self.tree, field, getattr(self.state, field)).leaves
            for i in self.moving:
                if leaves[i] is not before[i]:
                    leaves[i] = self._unless_skipped(leaves[i], before[i])

    def _call(self, tx: optax.GradientTransformationExtraArgs, state: Any, extra: Any) -> Any:
        updates = self._updates(keep_none=bool(find_states(state)))
        updates, new = tx.update(updates, state, self.params, **extra)
        leaves = self.tree.align(Tree(updates), "a chained transformation's updates", "")
        self.moving = {i: leaves[i] for i in self.moving if not is_hole(leaves[i])}
        if Tree(new).treedef != Tree(state).treedef:
            return new
        # It may be handed float32 updates for 16-bit weights, and `scan` needs stable dtypes.
        return jax.tree.map(_keep_float_dtype, new, state)

    def _unless_skipped(self, new: PyTree, old: PyTree) -> PyTree:
        skip = self.skip
        return new if skip is None else jax.tree.map(lambda n, o: jnp.where(skip, o, n), new, old)

    def _scalars(self) -> dict[str, Any]:
        state, float32 = self.state, np.dtype(np.float32)
        new = {"count": optax.safe_increment(self.step.count)}
        rates = [s.learning_rate for s in self.plan.stages if isinstance(s, LearningRate)]
        if rates:
            new["last_lr"] = jnp.asarray(math.prod(self.step.rate(r, float32) for r in rates))
        new = self._unless_skipped(new, {field: getattr(state, field) for field in new})
        if self.norms:
            new["grad_norm"] = jnp.where(jnp.isfinite(self.norms[0]), self.norms[0], NOT_FINITE)
        elif self.whole:
            new["grad_norm"] = jnp.full_like(state.grad_norm, NOT_MEASURED)
        if self.skip is not None and self.nonfinite is not None:
            skipped = self.skip.astype(np.int32)
            new["skipped"] = state.skipped + skipped
            new["skipped_in_a_row"] = jnp.where(self.nonfinite, state.skipped_in_a_row + skipped, 0)
        return new

    def _weights(self) -> PyTree:
        return self.tree.build(self.moving.get(i, p) for i, p in enumerate(self.tree.leaves))

    def _updates(self, *, keep_none: bool) -> PyTree:
        """`keep_none` is for our own later stages, which would take zeros for a gradient."""
        indices = range(len(self.grads))
        return self.tree.build(
            self.moving[i] if i in self.moving else self._rest(i, keep_none) for i in indices
        )

    def _rest(self, i: int, keep_none: bool) -> Any:
        """The update of a leaf that does not move."""
        leaf, dtype = self.tree.leaves[i], self.tree.dtypes[i]
        if is_hole(leaf):
            return leaf
        # Such as the rate of an Equinox dropout, which must not become an array.
        is_setting = not hasattr(leaf, "dtype") and all(c[i] is None for c in self.stored.values())
        if self.grads[i] is None and (keep_none or is_setting):
            return None
        if is_inexact(dtype):
            return jnp.full_like(leaf, -0.0, dtype)  # Adding -0 changes nothing, not even a -0.
        if dtype is None or jnp.issubdtype(dtype, jax.dtypes.extended):
            return self.grads[i]
        return jnp.zeros(self.tree.shapes[i], bool if dtype == jax.dtypes.float0 else dtype)


def _rounds(plan: Plan) -> bool:
    stages = [stage for stage in plan.stages if isinstance(stage, Rounding)]
    return plan.has_16_bit_weights and any(stage.rounding != "nearest" for stage in stages)


def _keep_float_dtype(new: Any, old: Any) -> Any:
    both_float = is_inexact(dtype_of(new)) and is_inexact(dtype_of(old))
    return jnp.astype(new, dtype_of(old)) if both_float and dtype_of(new) != dtype_of(old) else new
