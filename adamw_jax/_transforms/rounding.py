"""The stage that takes a step to the grid of a 16-bit weight."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from adamw_jax import _checks as checks
from adamw_jax._backends import Arrays
from adamw_jax._checks import Number
from adamw_jax._dtypes import is_16_bit
from adamw_jax._engine.stage import (
    Dtypes,
    Field,
    Phase,
    Result,
    Rule,
    Scope,
    Stage,
    Step,
)
from adamw_jax._leaves.groups import Group
from adamw_jax._leaves.tree import Tree
from adamw_jax._storage import floats, residual
from adamw_jax._storage.noise import Noise, Quantity

RoundingName = Literal["stochastic", "compensated", "nearest"]
RESIDUAL = Field("residual", Scope.ELEMENT, np.int16, start=residual.first)


def _nearest(update: jax.Array, weight: jax.Array, update_dtype: np.dtype | None) -> jax.Array:
    return floats.nearest(update, weight.dtype).astype(update_dtype or weight.dtype)


def _stochastic(
    update: jax.Array,
    weight: jax.Array,
    gradient: jax.Array,
    noise: Noise,
    update_dtype: np.dtype | None,
) -> Result:
    # A fresh state counts from 0 again, and the step alone would bring the same bits back.
    bits = noise(Quantity.WEIGHT, stir=gradient)
    new = floats.stochastic(weight.astype(np.float32) + update, weight.dtype, bits)
    if update_dtype is None:
        return Result(new_weight=new)
    return Result(_difference(new, weight, update_dtype))


def _compensated(
    update: jax.Array, weight: jax.Array, state: Arrays, update_dtype: np.dtype | None
) -> Result:
    master = residual.join(weight, state[RESIDUAL.name]) + update
    new = floats.nearest(master, weight.dtype)
    if update_dtype is None:
        return Result(state={RESIDUAL.name: residual.remainder(master, new)}, new_weight=new)
    update = _difference(new, weight, update_dtype)
    # Against the weight as `apply_updates` will leave it, since a large update is itself rounded.
    landed = floats.nearest(weight.astype(np.float32) + update.astype(np.float32), weight.dtype)
    return Result(update, {RESIDUAL.name: residual.remainder(master, landed)})


def _difference(new: jax.Array, p: jax.Array, dtype: np.dtype) -> jax.Array:
    """The update that takes `p` to `new`: exactly, unless the step is large beside the weight."""
    a, b = new.astype(np.float32), p.astype(np.float32)
    difference = -(b - a)  # So that no change is -0, whose addition keeps even a weight of -0.
    # An infinite weight stays so. And a tie, rounded up, would land past the largest finite one.
    at_the_edge = jnp.where(a == b, -0.0, difference * (1 - 2**-20))
    difference = jnp.where(jnp.abs(a) >= float(jnp.finfo(p.dtype).max), at_the_edge, difference)
    if dtype != p.dtype:
        return difference.astype(dtype)
    if p.dtype == jnp.bfloat16:  # Cheaper than `nearest`, and XLA does not drop this either.
        return jax.lax.reduce_precision(difference, 8, 7).astype(p.dtype)
    return floats.nearest(difference, p.dtype)


_RULES: dict[str, Callable[..., Any]] = {
    "stochastic": _stochastic,
    "compensated": _compensated,
    "nearest": _nearest,
}


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Rounding(Stage):
    phase = Phase.ROUNDING

    rounding: str = "stochastic"
    seed: Number = 0

    def __post_init__(self) -> None:
        checks.check_choice("rounding", self.rounding, _RULES)
        checks.check_seed(self.seed)

    def fields(self) -> list[Field]:
        return [RESIDUAL] if self.rounding == "compensated" else []

    def settings(self, tree: Tree, groups: Sequence[Group | None]) -> list[bool | None]:
        return [True if is_16_bit(dtype) else None for dtype in tree.dtypes]

    def lands_on_the_grid(self) -> bool:
        return self.rounding != "nearest"

    def rules(self, setting: bool, step: Step, dtypes: Dtypes) -> list[Rule]:
        return [Rule(_RULES[self.rounding], {}, {"update_dtype": dtypes.update}, self.seed)]
