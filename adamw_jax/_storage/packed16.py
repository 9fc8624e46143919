"""Both of Adam's moments in one uint16. Saved states depend on every constant here.

    bit 15      sign of m
    bits 14-10  ratio |m| / root: a float with 3 exponent and 2 mantissa bits, from 0 to 14
    bits 9-0    root, sqrt(v):    a float with 6 exponent and 4 mantissa bits; 0 is 0, 1023 is NaN

The ratio is taken against the rounded root, so m is unbiased whichever way the root went.
"""

import jax
import jax.numpy as jnp
import numpy as np

from adamw_jax._storage import floats
from adamw_jax._storage.floats import at_least, at_most, from_bits, pattern, to_bits

_ROOT_SHIFT, _RATIO_SHIFT = 23 - 4, 23 - 2
_ROOT_BASE = pattern(2.0**-40)
_ROOT_NAN = 1023
_RATIO_NORMAL = 1 / 8  # Below it the ratio's values are evenly spaced.
_RATIO_BASE = pattern(_RATIO_NORMAL / 2)

MAX_RATIO = 14.0
MIN_ROOT = 2.0**-40 * 17 / 16
MAX_ROOT = 2.0**23 * 30 / 16


def encode(m: jax.Array, v: jax.Array, m_noise: jax.Array, v_noise: jax.Array) -> jax.Array:
    root = jnp.sqrt(v).astype(np.float32)
    # A small root is raised, never flushed to zero: a lost v would make the next steps too large.
    bits = to_bits(at_most(at_least(root, MIN_ROOT), MAX_ROOT)) + (v_noise >> 32 - _ROOT_SHIFT)
    bits &= np.uint32(2**32 - 2**_ROOT_SHIFT)
    m = m.astype(np.float32)
    ratio = at_most(jnp.abs(m) / from_bits(bits), MAX_RATIO)
    ratio_bits = floats.to_grid(ratio, _RATIO_NORMAL) + (m_noise >> 32 - _RATIO_SHIFT)
    code = (
        to_bits(m) >> 16 & 0x8000
        | (ratio_bits - _RATIO_BASE) >> _RATIO_SHIFT << 10
        | (bits - _ROOT_BASE) >> _ROOT_SHIFT
    )
    blank = jnp.where(root == 0, np.uint32(0), np.uint32(_ROOT_NAN))
    return jnp.where(root > 0, code, blank).astype(np.uint16)


def decode(packed: jax.Array) -> tuple[jax.Array, jax.Array]:
    code = packed.astype(np.uint32)
    root_code = code & 0x3FF
    root = from_bits((root_code << _ROOT_SHIFT) + _ROOT_BASE)
    root = jnp.where(
        root_code == 0, 0.0, jnp.where(root_code == _ROOT_NAN, np.float32("nan"), root)
    )
    ratio = floats.from_grid(((code >> 10 & 31) << _RATIO_SHIFT) + _RATIO_BASE, _RATIO_NORMAL)
    return from_bits(to_bits(ratio * root) | code << 16 & floats.SIGN), root * root
