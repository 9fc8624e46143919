"""A chain: stages and any Optax transformations, with one count and one state."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from adamw_jax._backends import typed_like
from adamw_jax._dtypes import dtype_of, is_16_bit
from adamw_jax._engine import checks, enclosing, foreign, grid, inputs, memory, norms, outputs
from adamw_jax._engine.layers import ByLeaf, Layers
from adamw_jax._engine.passes import Operands, needs_params
from adamw_jax._engine.plan import Plan, recording_plans
from adamw_jax._engine.runner import Runner
from adamw_jax._engine.stage import Field, Phase, Scope, Stage
from adamw_jax._engine.state import (
    MARKER,
    NotStored,
    State,
    first_value,
    make_state,
    rounds_weights,
)
from adamw_jax._leaves.shard_axes import shard_axes
from adamw_jax._leaves.tree import PyTree, Tree, is_hole

type Member = Stage | optax.GradientTransformationExtraArgs


class Chain:
    """The `init` and `update` behind each of this package's transformations.

    Attributes:
        members: As they were given.
        order: The members as they run, with one rounding.
        in_our_chain: False for a lone transform, which cannot hold back the ones around it.
        ends: Whether its updates are meant to be added to the weights, and so are rounded.
    """

    def __init__(
        self, members: Sequence[Member], default_rounding: Stage, *, in_our_chain: bool
    ) -> None:
        self.members, self.in_our_chain = members, in_our_chain
        roundings = [m for m in members if _phase(m) is Phase.ROUNDING]
        self.ends = bool(roundings) or not all(isinstance(m, Stage) for m in members)
        # One rounding, after all that changes the update: a later scaling would undo it.
        self.rounding = roundings[-1] if roundings else default_rounding
        unrounded = (m for m in members if _phase(m) is not Phase.ROUNDING)
        self.order = sorted([*unrounded, self.rounding], key=_place)
        self.others = [m for m in self.order if not isinstance(m, Stage)]
        self.stages = [m for m in self.order if isinstance(m, Stage)]

        fields = {field.name: field for stage in self.stages for field in stage.fields()}.values()
        self.trees = [field.name for field in fields if field.scope is not Scope.TREE]
        self._scalars = [field for field in fields if field.scope is Scope.TREE]
        reductions = {(r.terms, r.scope) for stage in self.stages for r in stage.reductions()}
        if (measured := (norms.squares, Scope.TREE) in reductions) or in_our_chain:
            start = 0 if measured else norms.NOT_MEASURED
            self._scalars.append(Field("grad_norm", Scope.TREE, start=start))
        if in_our_chain:
            self._scalars += [
                Field(n, Scope.TREE, np.int32) for n in ("skipped", "skipped_in_a_row")
            ]
        self._marker = "_".join(filter(None, [MARKER, *(s.format_name() for s in self.stages)]))
        names = ["count", *self.trees, *(field.name for field in self._scalars), self._marker]
        self.fields = (*names, "others") if self.others else tuple(names)
        self.specs = next((stage.specs for stage in self.stages if stage.specs is not None), None)

    def transformation(self) -> optax.GradientTransformationExtraArgs:
        return optax.GradientTransformationExtraArgs(self.init, self.update)

    @classmethod
    def of(cls, tx: Any) -> Chain | None:
        """The chain behind `tx`, if `tx` is one of this package's and nothing wraps it."""
        owner = getattr(tx.update, "__self__", None)
        return owner if isinstance(owner, cls) and tx.init == owner.init else None

    def init(self, params: PyTree) -> State:
        tree = Tree(params)
        plan = Plan(self.stages, tree, ends=self.ends)
        checks.check_groups(plan, complete=self.in_our_chain and self.ends)
        trees = {f: [x if is_hole(x) else NotStored() for x in tree.leaves] for f in self.trees}
        for i in plan.trained:
            for field, shape in plan.arrays(i):
                trees[field.name][i] = first_value(field, shape, tree.leaves[i])
        fields = {"count": first_value(Field("count", Scope.TREE, np.int32), ())}
        fields |= {name: tree.build(leaves) for name, leaves in trees.items()}
        fields |= {field.name: first_value(field, field.shape) for field in self._scalars}
        # Its width tells an `update` without params that there are 16-bit weights to round.
        marker = Field(
            self._marker, Scope.TREE, np.int16 if plan.has_16_bit_weights else np.int32, start=1
        )
        fields[marker.name] = first_value(marker, ())
        others = tuple(self._init_member(tx, params) for tx in self.others)
        return make_state(fields | {"others": others} if others else fields)

    def _init_member(self, tx: Member, params: PyTree) -> PyTree:
        with recording_plans() as wrapped:
            state = foreign.init(tx, params)  # type: ignore[arg-type]
        later = self.order[[m is tx for m in self.order].index(True) + 1 :]
        checks.check_wrapped(wrapped, followed=(Phase.UPDATE, False) in map(_place, later))
        return state

    def update(
        self, updates: PyTree, state: Any, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, State]:
        return self.advance(updates, state, params, extra, apply=False)

    def advance(
        self,
        grads: PyTree,
        state: State,
        params: PyTree,
        extra: Mapping[str, Any],
        *,
        apply: bool,
        veto: jax.Array | None = None,
        hold: ByLeaf | None = None,
    ) -> tuple[PyTree, State]:
        """One step. Returns the updates, or with `apply` the new parameters, and the new state."""
        homes = params, state
        grads, state, params = memory.brought_in((grads, state, params))
        x, given, columns = self.open(grads, state, params)
        rounds = apply or self._rounds_updates(x.plan)
        if x.plan.has_16_bit_weights and not apply:
            x.gradients_are_raw = not enclosing.gradient_was_widened()
        runner = Runner(x, state, extra, in_our_chain=self.in_our_chain)
        if veto is not None:
            runner.veto(veto)
        runner.hold(hold or {})
        others: list[Any] = []
        for member in self.order:
            if not isinstance(member, Stage):
                runner.flush()
                old = state.others[len(others)]
                others.append(foreign.run_member(member, x, given, old, params, extra))
            elif rounds or member is not self.rounding:
                runner.add(member)
        runner.flush(last=True, apply=apply)
        new = runner.finish() | {
            name: column.build(x.stored[name]) for name, column in columns.items()
        }
        if others:
            new["others"] = runner.unless_skipped(tuple(others), state.others)
        tree, state = x.plan.tree, state._replace(**new)
        if apply:
            return memory.sent_home((tree.build(x.weights or ()), state), homes)
        for i, update in x.updates.items() if rounds else ():
            update = typed_like(jnp.astype(update, x.update_dtype(i, given[i])), tree.leaves[i])
            x.updates[i] = grid.mark_rounded(update) if is_16_bit(tree.dtypes[i]) else update
        state = memory.sent_home(state, homes[1])
        state.widened = not rounds and any(is_16_bit(dtype_of(g)) for g in x.gradients.values())
        return outputs.updates(x, given, keep_none=not self.ends), state

    def _rounds_updates(self, plan: Plan) -> bool:
        checks.check_place(plan)
        if not (self.ends and plan.has_16_bit_weights and self.rounding.lands_on_the_grid()):
            return self.ends
        return checks.may_round(plan, asked=any(m is self.rounding for m in self.members))

    def open(
        self, grads: PyTree, state: State, params: PyTree
    ) -> tuple[Operands, list[Any], dict[str, inputs.Column]]:
        """Checks a step's arguments. Returns its operands, all gradients, and the state's trees."""
        inputs.check_fields(state, self.fields)
        if params is None and self.ends and rounds_weights(state):
            raise needs_params("the 16-bit weights")
        tree = Tree(grads if params is None else params)
        plan = Plan(self.stages, tree, ends=self.ends)
        given, moving = inputs.gradients(plan, grads)
        inputs.check_gradients(tree, moving, per_example=not isinstance(self.order[0], Stage))
        columns = {name: inputs.Column(tree, name, getattr(state, name)) for name in self.trees}
        stored = {name: column.leaves for name, column in columns.items()}
        for i in moving:
            inputs.check_slots(plan, i, stored)
        x = Operands(
            plan,
            Layers(tree),
            jnp.asarray(state.count, np.int32),
            gradients=moving,
            updates=dict(moving),
            weights=None if params is None else list(tree.leaves),
            stored=stored,
            shard_axes=shard_axes(tree, self.specs),
            some_rest=len(moving) < len(plan.trained),
        )
        return x, given, columns


def _phase(member: Member) -> Phase:
    return member.phase if isinstance(member, Stage) else Phase.UPDATE


def _place(member: Member) -> tuple[Phase, bool]:
    """A second average has a state of its own, and reads the update just before it is rounded."""
    nested = None if isinstance(member, Stage) else Chain.of(member)
    only_reads = nested is not None and all(_phase(m) is Phase.NEW_WEIGHT for m in nested.members)
    return _phase(member), only_reads
