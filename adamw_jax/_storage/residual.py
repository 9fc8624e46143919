"""A float32 master weight as a 16-bit weight and an int16 residual: its distance from that."""

import jax
import jax.numpy as jnp
import numpy as np

from adamw_jax._storage import floats


def _ordinal(x: jax.Array, dtype: np.dtype) -> jax.Array:
    """Numbers magnitudes in order, with at most 2^16 steps between neighbours in `dtype`."""
    magnitude = jnp.abs(x.astype(np.float32))
    if dtype == jnp.bfloat16:
        return floats.to_bits(magnitude).astype(np.int32)
    return floats.to_grid(magnitude, float(jnp.finfo(dtype).smallest_normal)).astype(np.int32)


def remainder(master: jax.Array, p: jax.Array) -> jax.Array:
    steps = _ordinal(master, p.dtype) - _ordinal(p, p.dtype)
    same_sign = (floats.to_bits(master) ^ floats.to_bits(p.astype(np.float32))) < floats.SIGN
    steps = jnp.where(same_sign & (jnp.abs(master) < np.inf), steps, 0)
    return jnp.minimum(jnp.maximum(steps, -(2**15)), 2**15 - 1).astype(np.int16)


def join(p: jax.Array, residual: jax.Array) -> jax.Array:
    wide = p.astype(np.float32)
    ordinal = _ordinal(p, p.dtype) + residual.astype(np.int32)
    bits = jnp.maximum(ordinal, _ordinal(jnp.float32(0), p.dtype)).astype(np.uint32)
    if p.dtype != jnp.bfloat16:
        bits = floats.to_bits(floats.from_grid(bits, float(jnp.finfo(p.dtype).smallest_normal)))
    master = floats.from_bits(bits | floats.to_bits(wide) & floats.SIGN)
    # Through `wide`, so that derivatives flow. Both subtractions are exact.
    return jnp.where(jnp.abs(wide) < np.inf, wide - jax.lax.stop_gradient(wide - master), wide)


def first(weight: jax.Array, master: jax.Array) -> jax.Array:
    return remainder(jnp.asarray(master, np.float32), weight)
