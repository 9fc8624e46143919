"""Both of Adam's moments in one uint8. Saved states depend on every constant here.

    code = 11 * k + q + 6, for k from 0 to 22 and q from -5 to 5. 0 is zero. From 254 on, it is NaN.
    root = 4^k / 2^30 * 2^root_shift, and v = root^2
    m = root * level / 5 * 2^ratio_shift, where the level is q, but -14 and 14 at the two ends

The two shifts are floats that all elements share. Only `decode` and `encode` apply them.
"""

import jax
import jax.numpy as jnp
import numpy as np

from adamw_jax._storage.floats import (
    at_least,
    at_most,
    from_bits,
    pattern,
    to_bits,
    with_sign,
    within,
)
from adamw_jax._storage.noise import Noise, Quantity

ROOT_SHIFT, RATIO_SHIFT = SHIFTS = ("packed8_root_shift", "packed8_ratio_shift")
"""The fields of the state that hold them."""

SMALLEST_ROOT, LARGEST_ROOT = 2.0**-30, 2.0**14
RATIO_PER_LEVEL = 0.2
FINE, TOP, TOP_LEVEL = 4, 5, 14
"""Up to `FINE`, q is the level. A q of `TOP` stands for `TOP_LEVEL`."""

_ROOT_BIT = 24  # From one root to the next, the exponent goes up by two.
_ROOT_MASK = np.uint32(0xFF << _ROOT_BIT)
_NAN = 254
_FIXED_POINT = 192.0  # Added to a small float, it leaves 16 bits of the fraction in the pattern.


def unpack(packed: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`level * root` and `root^2`, with no shifts."""
    code = packed.astype(np.uint32)
    # (code + 10) // 11, in the place of a float's exponent. So code 0 gives a root of 0.
    steps = (code + 10) * np.uint32(2**_ROOT_BIT // 11 + 1) & _ROOT_MASK
    root = from_bits(steps) * np.float32(SMALLEST_ROOT * 2**125)
    root = jnp.where(root > LARGEST_ROOT, np.float32("nan"), root)
    q = (code + TOP - 11 * (steps >> _ROOT_BIT)).astype(np.int32).astype(np.float32)
    stretch = TOP_LEVEL - FINE
    return (stretch * q - (stretch - 1) * within(q, FINE)) * root, root * root


def rounded_root(root: jax.Array, noise: Noise) -> tuple[jax.Array, jax.Array]:
    """k, and 1 over its root, for a `root` of at least the smallest.

    Rounding the bit pattern is about unbiased in the root's square root. In a moving average that
    leaves the mean of 1 / root right, and so the mean step.
    """
    steps = to_bits(at_most(root, LARGEST_ROOT)) - pattern(SMALLEST_ROOT)
    steps = steps + (noise(Quantity.NU) >> 32 - _ROOT_BIT) & _ROOT_MASK
    return steps >> _ROOT_BIT, from_bits(pattern(1 / SMALLEST_ROOT) - steps)


def rounded_q(size: jax.Array, sign: jax.Array, noise: Noise) -> jax.Array:
    """A q whose mean is `size`, or `TOP` if that is less."""
    fixed = to_bits(with_sign(at_most(size, TOP), sign) + _FIXED_POINT)
    whole = fixed + (noise(Quantity.MU) >> 16) >> 16
    return whole.astype(np.int32) - int(pattern(_FIXED_POINT) >> 16)


def fine_level(q: jax.Array) -> jax.Array:
    return within(q.astype(np.float32), FINE)


def pack(k: jax.Array, q: jax.Array) -> jax.Array:
    """The k of a NaN root is above all others."""
    return jnp.minimum(11 * k + (q + TOP + 1).astype(np.uint32), _NAN).astype(np.uint8)


def one_root_lower(packed: jax.Array) -> jax.Array:
    """Zero, NaN and the smallest root stay as they are."""
    return jnp.where((packed > 11) & (packed < _NAN), packed - 11, packed)


def decode(packed: jax.Array, *shifts: jax.Array) -> tuple[jax.Array, jax.Array]:
    m, v = unpack(packed)
    # Under `vmap` and `pmap`, the shifts have the codes' leading axes.
    root_scale, ratio_scale = (
        jnp.expand_dims(jnp.exp2(shift), range(shift.ndim, packed.ndim)) for shift in shifts
    )
    return m * (root_scale * ratio_scale * RATIO_PER_LEVEL), v * root_scale**2


def encode(m: jax.Array, v: jax.Array, noise: Noise, *shifts: jax.Array) -> jax.Array:
    """For moments from elsewhere. It keeps the means of `m / root` and `1 / root`: the steps."""
    root_scale, ratio_scale = map(jnp.exp2, shifts)
    root = at_least(jnp.sqrt(v).astype(np.float32) / root_scale, SMALLEST_ROOT)
    level = m.astype(np.float32) / (root * root_scale * ratio_scale * RATIO_PER_LEVEL)
    size = jnp.minimum(jnp.abs(level), FINE + (jnp.abs(level) - FINE) / (TOP_LEVEL - FINE))
    k, inverse_below = rounded_root(root, lambda _: jnp.uint32(0))
    chance_of_next = (1 - 1 / (at_most(root, LARGEST_ROOT) * inverse_below)) * (4 / 3)
    k += (noise(Quantity.NU).astype(np.float32) < chance_of_next * 2.0**32).astype(k.dtype)
    return jnp.where(v == 0, np.uint8(0), pack(k, rounded_q(size, level, noise)))


def check(b1: float | None, b2: float | None, eps: float | None) -> None:
    """Refuses the known values under which its steps would not follow float32's."""
    if b1 is not None and abs(b1 - 0.9) > 1e-6:
        raise ValueError(
            f"moments='packed8' is tuned for b1=0.9 alone, and b1 is {b1:.6g}. "
            "Use moments='packed16' or 'bfloat16'."
        )
    if b2 is not None and not 0.9 - 1e-6 < b2 < 0.999 + 1e-6:
        raise ValueError(
            f"moments='packed8' needs b2 from 0.9 to 0.999, and it is {b2:.6g}. "
            "Use moments='packed16' or 'bfloat16'."
        )
    if eps is not None and eps < 0.999e-8:
        raise ValueError(
            f"moments='packed8' holds no sqrt(v) below 1e-9, so it needs an eps of 1e-8 or more, "
            f"and it is {eps:.6g}. Raise eps, or use moments='packed16' or 'bfloat16'."
        )
