"""Rounding float32 to smaller floats, in integer operations, as XLA may drop a pair of casts.

Within a power of two a float's bit pattern is linear in its value. So adding uniform low bits and
truncating rounds up with just the probability that makes the result unbiased.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from adamw_jax._dtypes import working_dtype

SIGN = np.uint32(0x80000000)


def to_bits(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x, np.uint32)


def from_bits(bits: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(bits, np.float32)


def pattern(value: float) -> np.uint32:
    return np.float32(value).view(np.uint32)


def at_most(x: jax.Array, limit: Any) -> jax.Array:
    """`minimum` that keeps a NaN in `x` alone, which makes it one instruction on x86."""
    return jnp.where(x > limit, limit, x)


def at_least(x: jax.Array, limit: Any) -> jax.Array:
    return jnp.where(x < limit, limit, x)


def within(x: jax.Array, limit: Any) -> jax.Array:
    return at_most(at_least(x, -limit), limit)


def larger(x: jax.Array, y: jax.Array) -> jax.Array:
    """`maximum` of two float32s, not both negative. As integers, it is one instruction."""
    return from_bits(jnp.maximum(to_bits(x).astype(np.int32), to_bits(y).astype(np.int32)))


def smaller(x: jax.Array, y: jax.Array) -> jax.Array:
    return from_bits(jnp.minimum(to_bits(x).astype(np.int32), to_bits(y).astype(np.int32)))


def with_sign(magnitude: jax.Array, x: jax.Array) -> jax.Array:
    return from_bits(to_bits(magnitude) | to_bits(x) & SIGN)


def to_grid(magnitude: jax.Array, smallest_normal: float) -> jax.Array:
    """A pattern whose high bits count a small float's values, its subnormal ones included.

    Those are evenly spaced below `smallest_normal`, so they are moved into the octave under it.
    """
    return to_bits(larger(magnitude + magnitude, magnitude + smallest_normal)) - 2**23


def from_grid(bits: jax.Array, smallest_normal: float) -> jax.Array:
    x = from_bits(bits)
    return smaller(x, x + x - smallest_normal)


def stochastic(x: jax.Array, dtype: Any, noise: jax.Array) -> jax.Array:
    """Rounds to bfloat16 or float16 without bias. `noise` is uniform uint32."""
    return _round(np.dtype(dtype), x.astype(np.float32), noise)


def nearest(x: jax.Array, dtype: Any) -> jax.Array:
    """Rounds to the nearest bfloat16 or float16, ties to even."""
    return _round(np.dtype(dtype), x.astype(np.float32), None)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _round(dtype: np.dtype, x: jax.Array, noise: jax.Array | None) -> jax.Array:
    """Keeps NaN, infinities and signed zero, and never makes a finite number infinite."""
    info = jnp.finfo(dtype)
    dropped, largest = 23 - info.nmant, float(info.max)

    def carry(bits: jax.Array) -> jax.Array:
        if noise is None:
            return bits + (2 ** (dropped - 1) - 1) + (bits >> dropped & 1)
        return bits + (noise >> 32 - dropped)

    if dtype == jnp.bfloat16:
        # The high half of a float32, which is all of a quiet NaN that counts.
        bits = jnp.where(jnp.abs(x) < largest, carry(to_bits(x)), to_bits(x))
        return lax.bitcast_convert_type((bits >> 16).astype(np.uint16), dtype)
    tiny = float(info.smallest_normal)
    bits = carry(to_grid(at_most(jnp.abs(x), largest), tiny)) >> dropped << dropped
    rounded = with_sign(from_grid(bits, tiny), x)
    return jnp.where(jnp.abs(x) < np.inf, rounded, x).astype(dtype)


@_round.defjvp
def _round_jvp(dtype: np.dtype, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    """The slope of a cast. That of the integer operations would silently be zero."""
    return _round(dtype, *primals), tangents[0].astype(dtype)


def add_update(weight: jax.Array, update: jax.Array) -> jax.Array:
    """What `optax.apply_updates` does to one leaf."""
    dtype = working_dtype(weight.dtype)
    return (weight.astype(dtype) + update.astype(dtype)).astype(weight.dtype)
