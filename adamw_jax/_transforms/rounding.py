"""The last stage: the step as an update of the weight's own dtype, and its addition."""

import dataclasses
from collections.abc import Sequence
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np

from adamw_jax import _checks as checks
from adamw_jax._backends import Arrays, Position
from adamw_jax._checks import Number
from adamw_jax._dtypes import is_16_bit, working_dtype
from adamw_jax._engine.stage import Bound, Scalars, Slot, Stage, Step
from adamw_jax._leaves.groups import Group
from adamw_jax._leaves.tree import Tree
from adamw_jax._storage import floats, noise

RoundingName = Literal["stochastic", "compensated", "nearest"]


def _nearest(x: Arrays, s: Scalars, at: Position) -> Arrays:
    return {"update": floats.nearest(x["update"], x["weight"].dtype)}


def _stochastic(x: Arrays, s: Scalars, at: Position) -> Arrays:
    p = x["weight"]
    bits = noise.draw(s["key"], at, noise.Quantity.WEIGHT)
    new = floats.stochastic(p.astype(np.float32) + x["update"], p.dtype, bits)
    return {"update": _difference(new, p)}


def _compensated(x: Arrays, s: Scalars, at: Position) -> Arrays:
    p = x["weight"]
    master = _join(p, x["residual"]) + x["update"]
    update = _difference(floats.nearest(master, p.dtype), p)
    # Against the weight as `apply_updates` will leave it, since a large update is itself rounded.
    landed = floats.nearest(p.astype(np.float32) + update.astype(np.float32), p.dtype)
    return {"update": update, "residual": _remainder(master, landed)}


def _difference(new: jax.Array, p: jax.Array) -> jax.Array:
    """The update that takes `p` to `new`: exactly, unless the step is large beside the weight."""
    a, b = new.astype(np.float32), p.astype(np.float32)
    difference = -(b - a)  # So that no change is -0, whose addition keeps even a weight of -0.
    # An infinite weight stays so. And a tie, rounded up, would land past the largest finite one.
    at_the_edge = jnp.where(a == b, -0.0, difference * (1 - 2**-20))
    difference = jnp.where(jnp.abs(a) >= float(jnp.finfo(p.dtype).max), at_the_edge, difference)
    if p.dtype == jnp.bfloat16:  # Cheaper than `nearest`, and XLA does not drop this either.
        return jax.lax.reduce_precision(difference, 8, 7).astype(p.dtype)
    return floats.nearest(difference, p.dtype)


def _ordinal(x: jax.Array, dtype: np.dtype) -> jax.Array:
    """Numbers magnitudes in order, with at most 2^16 steps between neighbours in `dtype`."""
    magnitude = jnp.abs(x.astype(np.float32))
    if dtype == jnp.bfloat16:
        return floats.to_bits(magnitude).astype(np.int32)
    return floats.to_grid(magnitude, float(jnp.finfo(dtype).smallest_normal)).astype(np.int32)


def _remainder(master: jax.Array, p: jax.Array) -> jax.Array:
    steps = _ordinal(master, p.dtype) - _ordinal(p, p.dtype)
    same_sign = (floats.to_bits(master) ^ floats.to_bits(p.astype(np.float32))) < floats.SIGN
    steps = jnp.where(same_sign & (jnp.abs(master) < np.inf), steps, 0)
    return jnp.minimum(jnp.maximum(steps, -(2**15)), 2**15 - 1).astype(np.int16)


def _join(p: jax.Array, residual: jax.Array) -> jax.Array:
    wide = p.astype(np.float32)
    ordinal = _ordinal(p, p.dtype) + residual.astype(np.int32)
    bits = jnp.maximum(ordinal, _ordinal(jnp.float32(0), p.dtype)).astype(np.uint32)
    if p.dtype != jnp.bfloat16:
        bits = floats.to_bits(floats.from_grid(bits, float(jnp.finfo(p.dtype).smallest_normal)))
    master = floats.from_bits(bits | floats.to_bits(wide) & floats.SIGN)
    # Through `wide`, so that derivatives flow. Both subtractions are exact.
    return jnp.where(jnp.abs(wide) < np.inf, wide - jax.lax.stop_gradient(wide - master), wide)


_OPS = {"stochastic": _stochastic, "compensated": _compensated, "nearest": _nearest}


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Rounding(Stage):
    rounding: str
    seed: Number

    def __post_init__(self) -> None:
        checks.check_choice("rounding", self.rounding, _OPS)
        checks.check_seed(self.seed)

    def fields(self) -> tuple[str, ...]:
        return ("residual",) if self.rounding == "compensated" else ()

    def choose(self, tree: Tree, groups: Sequence[Group | None]) -> list[bool | None]:
        return [True if is_16_bit(dtype) else None for dtype in tree.dtypes]

    def slots(self, choice: bool, dtype: np.dtype) -> dict[str, Slot]:
        return {field: Slot(field, np.dtype(np.int16)) for field in self.fields()}

    def reads_weight(self, choice: bool) -> bool:
        return True

    def bind(
        self, choice: bool, step: Step, dtype: np.dtype, shard_axes: tuple[str, ...]
    ) -> list[Bound]:
        random = self.rounding == "stochastic"
        return [(_OPS[self.rounding], {"key": step.key(self.seed, shard_axes)} if random else {})]


def add_update(weight: jax.Array, update: jax.Array) -> jax.Array:
    """What `optax.apply_updates` does to one leaf."""
    dtype = working_dtype(weight.dtype)
    return (weight.astype(dtype) + update.astype(dtype)).astype(weight.dtype)
