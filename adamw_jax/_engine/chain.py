"""A chain: stages of this package and any Optax transformations, with one count and one state."""

import functools
from collections.abc import Sequence
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np
import optax

from adamw_jax._engine import inputs
from adamw_jax._engine.plan import Plan
from adamw_jax._engine.stage import Stage
from adamw_jax._engine.state import (
    MARKER,
    NOT_MEASURED,
    NotStored,
    State,
    make_state,
    zeros_like,
)
from adamw_jax._engine.sweep import Sweep
from adamw_jax._leaves.tree import PyTree, Tree, is_hole
from adamw_jax._transforms.adam import Adam
from adamw_jax._transforms.clip import Clip
from adamw_jax._transforms.lr import LearningRate
from adamw_jax._transforms.rounding import Rounding

Member: TypeAlias = Stage | optax.GradientTransformationExtraArgs


class Chain:
    """`whole` is False for a lone transform, which cannot hold back the stages around it."""

    def __init__(self, members: Sequence[Member], *, whole: bool) -> None:
        # Rounding goes last: any later scaling would round a one-ulp update away again.
        roundings = [m for m in members if isinstance(m, Rounding)]
        self.members = [m for m in members if not isinstance(m, Rounding)] + roundings[-1:]
        self.stages = [m for m in self.members if isinstance(m, Stage)]
        self.others = [m for m in self.members if not isinstance(m, Stage)]
        self.whole = whole
        self.columns = tuple(field for stage in self.stages for field in stage.fields())
        formats = [s.format(None).name for s in self.stages if isinstance(s, Adam)]
        self.marker = "_".join([MARKER, *formats])

    def has(self, kind: type[Stage]) -> bool:
        return any(isinstance(stage, kind) for stage in self.stages)

    def transformation(self) -> optax.GradientTransformationExtraArgs:
        return optax.GradientTransformationExtraArgs(self.init, self.update)

    @staticmethod
    def of(tx: Any) -> "Chain | None":
        """The chain behind `tx`, if `tx` is one of this package's and nothing wraps it."""
        owner = getattr(tx.update, "__self__", None)
        return owner if isinstance(owner, Chain) and tx.init == owner.init else None

    @functools.cached_property
    def _scalars(self) -> dict[str, np.generic]:
        """The scalar fields after `count`, with their first values."""
        scalars: dict[str, np.generic] = {}
        if self.has(LearningRate):
            scalars["last_lr"] = np.float32(0)
        if self.whole or self.has(Clip):
            scalars["grad_norm"] = np.float32(0 if self.has(Clip) else NOT_MEASURED)
        if self.whole:
            scalars |= {"skipped": np.int32(0), "skipped_in_a_row": np.int32(0)}
        return scalars

    def init(self, params: PyTree) -> State:
        tree = Tree(params)
        plan = Plan(self.stages, tree)
        columns = {
            field: [leaf if is_hole(leaf) else NotStored() for leaf in tree.leaves]
            for field in self.columns
        }
        for i in plan.trained:
            for field, dtype in plan.slots(i).values():
                columns[field][i] = zeros_like(tree.leaves[i], dtype)
        fields = {"count": jnp.asarray(np.int32(0))}
        fields |= {field: tree.build(leaves) for field, leaves in columns.items()}
        fields |= {field: jnp.asarray(first) for field, first in self._scalars.items()}
        # Its width tells an `update` without params that there are 16-bit weights to round.
        fields[self.marker] = jnp.asarray(np.int16(1) if plan.has_16_bit_weights else np.int32(1))
        others = {"others": tuple(tx.init(params) for tx in self.others)} if self.others else {}
        return make_state(fields | others)

    def update(
        self, updates: PyTree, state: Any, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, State]:
        return self.advance(updates, state, params, extra, apply=False)

    def advance(
        self, grads: PyTree, state: State, params: PyTree, extra: dict[str, Any], *, apply: bool
    ) -> tuple[PyTree, State]:
        """One step. Returns the updates, or with `apply` the new parameters, and the new state."""
        others = ("others",) if self.others else ()
        inputs.check_fields(state, ("count", *self.columns, *self._scalars, self.marker, *others))
        plan = Plan(self.stages, Tree(grads if params is None else params))
        if params is None:
            self._check_needs_no_params(plan, state)
        sweep = Sweep(plan, self.columns, grads, state, params, whole=self.whole)
        return sweep.run(self.members, extra, apply=apply)

    def _check_needs_no_params(self, plan: Plan, state: State) -> None:
        readers = [
            i
            for stage, choices in plan.choices.items()
            for i in plan.trained
            if choices[i] is not None and stage.reads_weight(choices[i])
        ]
        if readers or (self.has(Rounding) and getattr(state, self.marker).dtype == jnp.int16):
            which = plan.tree.label(readers[0]) if readers else "the 16-bit weights"
            raise ValueError(
                f"update was called without params, which it needs to decay or round {which}. "
                "Call tx.update(grads, state, params)."
            )
