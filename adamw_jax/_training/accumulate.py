"""`accumulate`: steps an optimizer on the mean gradient of several micro-batches."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from adamw_jax import _checks as checks
from adamw_jax._backends import Arrays
from adamw_jax._checks import Number
from adamw_jax._dtypes import is_16_bit, storage_dtype
from adamw_jax._engine import memory, outputs
from adamw_jax._engine.chain import Chain
from adamw_jax._engine.inputs import aligned_gradients, check_fields, with_gradients
from adamw_jax._engine.layers import ByLeaf
from adamw_jax._engine.passes import needs_params
from adamw_jax._engine.plan import Plan
from adamw_jax._engine.stage import (
    Dtypes,
    Field,
    Prepared,
    Result,
    Rule,
    Scope,
    Stage,
    Step,
    times,
)
from adamw_jax._engine.state import State, make_state
from adamw_jax._leaves.groups import Group
from adamw_jax._leaves.shard_axes import replica_mean
from adamw_jax._leaves.tree import PyTree, Tree, is_hole
from adamw_jax._storage import floats
from adamw_jax._storage.noise import Noise, Quantity
from adamw_jax._transforms.chain import Transformation, chain
from adamw_jax._transforms.rounding import Rounding

MEAN = Field("accumulated", Scope.ELEMENT)
CALLS = Field("accumulated_calls", Scope.TREE, np.int32)
WEIGHT = Field("accumulated_weight", Scope.TREE)
LOSS = Field("accumulated_loss", Scope.TREE)


def accumulate(
    tx: optax.GradientTransformation, every: Number, *, dtype: jax.typing.DTypeLike = jnp.float32
) -> Transformation:
    """Steps `tx` at each `every`-th call, on `sum(weight * g) / sum(weight)`.

    `weight=` is an optional extra argument of each call, such as the micro-batch's count of tokens.
    A micro-batch of weight 0 is ignored. `tx` gets the same mean of `loss=` or `value=`,
    and the last call's other extra arguments. Its schedules count real steps.
    `metrics` gives the `micro_step`.

    Args:
        dtype: Of the running mean: float32, or bfloat16, which is rounded stochastically.
    """
    inner = Chain.of(chain(tx))
    assert inner is not None
    accumulator = Accumulator(inner, every, dtype)
    return optax.GradientTransformationExtraArgs(accumulator.init, accumulator.update)


def running_mean(mean: jax.Array, x: jax.Array, share: jax.Array, restart: jax.Array) -> jax.Array:
    """A window's first call overwrites the mean, so no pass has to clear it, and no NaN stays."""
    mean = jnp.where(restart != 0, 0, mean)
    return jnp.where(share > 0, mean + times(share, x - mean), mean)


def _add(
    update: jax.Array, state: Arrays, noise: Noise, share: jax.Array, restart: jax.Array
) -> Result:
    stored = state[MEAN.name]
    mean = running_mean(stored.astype(update.dtype), update, share, restart)
    if is_16_bit(stored.dtype):
        mean = floats.stochastic(mean, stored.dtype, noise(Quantity.MEAN))
    return Result(state={MEAN.name: mean})


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Mean(Stage):
    inner: Chain
    every: Number
    dtype: Any

    def __post_init__(self) -> None:
        checks.check_count("every", self.every, 1)
        checks.check_dtype("dtype", self.dtype, ("float32", "bfloat16"))

    def fields(self) -> list[Field]:
        return [MEAN, CALLS, WEIGHT, LOSS]

    def slots(self, setting: bool, dtype: np.dtype) -> dict[str, Field]:
        return {MEAN.name: MEAN._replace(dtype=storage_dtype(self.dtype, dtype))}

    def settings(self, tree: Tree, groups: Sequence[Group | None]) -> list[bool | None]:
        trained = set(with_gradients(tree, Plan(self.inner.stages, tree).trained))
        return [i in trained or None for i in range(len(groups))]

    def prepare(self, step: Step) -> Prepared:
        weight, calls = step.extra["weight"], step.read(CALLS)
        restart = calls == 0
        total = jnp.where(restart, 0, step.read(WEIGHT)) + weight
        share = weight / jnp.where(total > 0, total, 1)
        state = {
            CALLS.name: jnp.where(calls + 1 >= self.every, 0, calls + 1),
            WEIGHT.name: total,
            LOSS.name: running_mean(step.read(LOSS), step.extra["loss"], share, restart),
        }
        return Prepared({"share": share, "restart": restart.astype(np.int32)}, state)

    def rules(self, setting: bool, step: Step, dtypes: Dtypes) -> list[Rule]:
        return [Rule(_add, step.scalars)]

    def describe(self, setting: bool | None) -> dict[str, Any]:
        return {"note": f"accumulates in {jnp.dtype(self.dtype)}"}

    @staticmethod
    def metrics(values: Callable[[Field], list[Any]]) -> dict[str, Any]:
        return {"micro_step": values(CALLS)[0]} if values(CALLS) else {}


class Accumulator:
    """A chain that keeps the mean, with the state of the `inner` optimizer as its only `others`."""

    def __init__(self, inner: Chain, every: Number, dtype: Any) -> None:
        self.inner = inner
        self.stages, self.specs = inner.stages, inner.specs
        mean = Mean(inner=inner, every=every, dtype=dtype, specs=inner.specs)
        self._own = Chain([mean], Rounding(), in_our_chain=False)

    def init(self, params: PyTree) -> State:
        return make_state(self._own.init(params)._asdict() | {"others": (self.inner.init(params),)})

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
    ) -> tuple[PyTree, State]:
        """As `Chain.advance`. A veto leaves out this micro-batch alone."""
        check_fields(state, (*self._own.fields, "others"))
        own = make_state({name: getattr(state, name) for name in self._own.fields})
        # Optax's own transformations know the loss as `value`.
        loss = extra.get("loss", extra.get("value"))
        numbers = {
            "weight": _number("weight", extra.get("weight"), 1),
            "loss": _number("loss", loss, 0),
        }
        if veto is not None:
            numbers["weight"] = jnp.where(veto, 0, numbers["weight"])

        tree = Tree(grads if params is None else params)
        given = aligned_gradients(tree, grads)
        # A leaf with no gradient in this micro-batch may have one in another of the window.
        missing = [i for i in _means(tree, own) if given[i] is None]
        if missing and params is None:
            raise needs_params(tree.label(missing[0]))
        zeros = {
            i: jnp.zeros_like(tree.leaves[i]) for i in missing if hasattr(tree.leaves[i], "dtype")
        }
        grads = tree.build(zeros.get(i, g) for i, g in enumerate(given))
        _, own = self._own.advance(grads, own, params, numbers, apply=False)
        window = memory.brought_in(own)
        means = {i: x for i, x in _means(tree, window).items() if i in zeros or i not in missing}
        passed = {
            k: window.accumulated_loss
            if k in ("loss", "value") and x is loss and x is not None
            else x
            for k, x in extra.items()
        }
        passed.pop("weight", None)

        def no_updates() -> PyTree:
            x, gradients, _ = self._own.open(grads, window, params)
            return outputs.updates(dataclasses.replace(x, updates={}), gradients, keep_none=False)

        def rest() -> tuple[PyTree, State]:
            return params if apply else no_updates(), state.others[0]

        def step() -> tuple[PyTree, State]:
            mean = tree.build(means.get(i, g) for i, g in enumerate(given))
            hold = {i: ~jnp.any(means[i]) for i in zeros}  # It had no gradient in the whole window.
            result, inner = self.inner.advance(
                mean, state.others[0], params, passed, apply=apply, hold=hold
            )
            return result if apply else optax.tree.cast_like(result, no_updates()), inner

        is_due = (window.accumulated_calls == 0) & (window.accumulated_weight > 0)
        result, inner = jax.lax.cond(is_due, step, rest)
        return result, make_state(own._asdict() | {"others": (inner,)})


def _means(params: Tree, state: State) -> ByLeaf:
    stored = params.align(Tree(state.accumulated), "the state's accumulated", "")
    return {i: x for i, x in enumerate(stored) if not is_hole(x)}


def _number(name: str, value: Any, default: float) -> jax.Array:
    if value is None:
        return jnp.float32(default)
    checks.check_scalar(name, value)
    return replica_mean(jnp.asarray(value, np.float32))
