"""An exponential moving average, and how far it has filled up from zero."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from adamw_jax._checks import Number
from adamw_jax._engine.stage import times


class MovingAverage(NamedTuple):
    """The weights of a moving average: `b` and `1 - b`. Without `old`, it is `1 - new`, exactly."""

    old: jax.Array | None
    new: jax.Array

    def __call__(self, average: jax.Array, x: jax.Array) -> jax.Array:
        # float32 holds 1 - 0.99999 well and 0.99999 badly. A rounded format cannot tell.
        kept = average - times(self.new, average) if self.old is None else self.old * average
        return kept + times(self.new, x)


def filled(beta: Number, t: jax.Array) -> jax.Array:
    """`1 - beta^t`, without the cancellation that costs three digits at beta=0.99999."""
    if isinstance(beta, int | float):
        return -jnp.expm1(t * (math.log(beta) if beta else -math.inf))
    # The logarithm has no derivative at 0, so a small beta must not reach it.
    beta = jnp.asarray(beta, t.dtype)
    small = beta < 0.5
    return jnp.where(small, 1 - beta**t, -jnp.expm1(t * jnp.log1p(jnp.where(small, 0, beta - 1))))
