"""Both of Adam's moments in one uint8. Saved states depend on the constants of the layout.

    code = 11 * k + q, for k from 0 to 22 and q from 0 to 10. From 253 on, it is NaN.
    root = 4^k / 2^30, and v = root^2, or 0 if k is 0
    m = root * level / 5, where q numbers the levels 0, -1, 1, -2, 2, -4, 4, -8, 8, -16, 16

So coarse a grid works only because each step makes up for its own rounding. Momentum is a debt:
distance that later steps will move. What rounding takes off that debt, this step moves at once.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from adamw_jax._storage import floats
from adamw_jax._storage.floats import at_least, at_most, from_bits, larger, pattern, to_bits
from adamw_jax._storage.noise import Noise, Quantity

SMALLEST_ROOT, LARGEST_ROOT = 2.0**-30, 2.0**14
_ROOT_SHIFT = 24  # From one root to the next, the exponent goes up by two.
_LEVEL, _TOP_LEVEL = 0.2, 16.0
_NAN = 253

# The rest is tuning, against `benchmarks.formats`. No saved state depends on it.
LARGEST_GRADIENT = 0.9 * LARGEST_ROOT  # So that no root is rounded up to the code of NaN.
_LONGEST_STEP = 1.8  # Adam's first step is 1, or 0.9 at a gradient of 10 * eps.
_SETTLED_LEVEL = 2.0  # Up to here, a step can make up for the whole gap between two levels.
_TUNED_AT_B2 = (0.9, 0.95, 0.99, 0.999)
# Where the root has strayed too low, debt piles up, and would lengthen the mean step. So a part of
# the debt above the settled levels is written off. The longer v's memory, the further it strays.
_WRITE_OFF = (1.3, 1.25, 1.8, 1.7)
# A large debt comes of one large gradient, and is true. This gives back its write-off.
_KEPT = (1.04, 1.04, 1.06, 1.048)
# Rounding makes the root forget sooner, so 1 - b2 is scaled down.
_PACE = (0.72, 0.94, 0.67, 0.82)
# This restores the mean length of a step, of which the limit and the write-off cut a little.
_GAIN = (1.07, 1.08, 1.055, 1.015)


class Terms(NamedTuple):
    """The terms on which `settle` trades a step against the stored level.

    Attributes:
        debt: The distance that later steps will move, for each unit of `m / (root + eps)`.
        kept, paid: A level above the settled ones becomes `kept * level - paid`.
    """

    debt: jax.Array
    kept: jax.Array
    paid: jax.Array


def tune(b1: Any, b2: Any, debt: jax.Array, filling: jax.Array) -> tuple[jax.Array, Any, Terms]:
    """Factors for the step and for `1 - b2`, and the terms. `filling` is 0 at the first step."""
    write_off, kept, pace, gain = (_tuned(b2, x) for x in (_WRITE_OFF, _KEPT, _PACE, _GAIN))
    gain = jnp.sqrt(pace) + (gain - jnp.sqrt(pace)) * filling  # So the first step is exact.
    debt = gain * at_least(debt, 1e-6)  # A traced b1 may be 0.
    paid = write_off * _LONGEST_STEP / (debt * _LEVEL)
    return gain, pace, Terms(debt * filling, kept / at_least(b1, 1e-3), paid)


def _tuned(b2: Any, values: tuple[float, ...]) -> Any:
    xp = jnp if isinstance(b2, jax.Array) else np  # A Python number costs no operation.
    return xp.interp(b2, xp.asarray(_TUNED_AT_B2, "f"), xp.asarray(values, "f")).astype("f")


def unpack(packed: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`m` and `v`, which is not yet 0 at the smallest root."""
    code = packed.astype(np.uint32)
    k = code * 373 >> 12  # code // 11
    root = from_bits((k << _ROOT_SHIFT) + pattern(SMALLEST_ROOT))
    root = jnp.where(code >= _NAN, np.float32("nan"), root)
    # The lowest bit of q becomes a float's sign, and (q + 1) // 2 its exponent.
    q = code - 11 * k
    tiny_level = from_bits(q * np.uint32(2**31 + 2**22) + 2**22 & np.uint32(0x83800000))
    return tiny_level * np.float32(2.0**126 * _LEVEL) * root, root * root


def settle(
    step: jax.Array, ratio: jax.Array, root: jax.Array, eps: jax.Array, noise: Noise, terms: Terms
) -> tuple[jax.Array, jax.Array]:
    """The code for `ratio = m / (root + eps)` and `root`, and `step`, corrected for rounding."""
    root_steps = _rounded_root(root, noise)
    # The debt must stay the same when the root is rounded, so m follows the denominator.
    inverse_root = from_bits(pattern(1 / SMALLEST_ROOT) - root_steps)
    to_levels = 1 / _LEVEL + eps * (1 / _LEVEL) * inverse_root
    exact = ratio * to_levels
    size = jnp.abs(exact)
    # Above the settled levels, only what the longest step cannot move is stored.
    target = larger(at_most(size, _SETTLED_LEVEL), terms.kept * size - terms.paid)
    level_bits = _rounded_level(target, noise)

    stored = at_most(floats.from_grid(level_bits, 1.0), _SETTLED_LEVEL)
    step = step * to_levels + terms.debt * (exact - floats.with_sign(stored, exact))
    step = floats.within(step, _LONGEST_STEP / _LEVEL) / to_levels
    return step, _code(root_steps, level_bits, exact)


def _rounded_root(root: jax.Array, noise: Noise) -> jax.Array:
    """`k << 24`. Rounding the bit pattern is about unbiased in the root's square root."""
    steps = to_bits(root) - pattern(SMALLEST_ROOT) + (noise(Quantity.NU) >> 32 - _ROOT_SHIFT)
    return steps >> _ROOT_SHIFT << _ROOT_SHIFT


def _rounded_level(level: jax.Array, noise: Noise) -> jax.Array:
    bits = floats.to_grid(at_most(level, _TOP_LEVEL), 1.0) + (noise(Quantity.MU) >> 9)
    return bits >> 23 << 23


def _code(root_steps: jax.Array, level_bits: jax.Array, sign: jax.Array) -> jax.Array:
    twice = (level_bits - pattern(0.5)) >> 22
    q = jnp.maximum(twice.astype(np.int32) - (to_bits(sign) >> 31).astype(np.int32), 0)
    code = 11 * (root_steps >> _ROOT_SHIFT) + q.astype(np.uint32)
    return jnp.minimum(code, _NAN).astype(np.uint8)  # A NaN root has the largest pattern.


def decode(packed: jax.Array) -> tuple[jax.Array, jax.Array]:
    m, v = unpack(packed)
    return m, jnp.where(v == SMALLEST_ROOT**2, 0, v)


def encode(m: jax.Array, v: jax.Array, noise: Noise) -> jax.Array:
    """For moments from elsewhere. It keeps `m / sqrt(v)`, which sets the next steps' length."""
    root = at_least(jnp.sqrt(v).astype(np.float32), SMALLEST_ROOT)
    ratio = m.astype(np.float32) / root
    root_steps = _rounded_root(at_most(root, LARGEST_ROOT), noise)
    return _code(root_steps, _rounded_level(jnp.abs(ratio) / _LEVEL, noise), ratio)


def check(b1: float | None, b2: float | None, eps: float | None) -> None:
    """Refuses the known values under which its steps would not follow float32's."""
    if b1 is not None and abs(b1 - 0.9) > 1e-6:
        raise ValueError(
            f"moments='packed8' has levels that suit b1=0.9 alone, and b1 is {b1:.6g}. "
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
