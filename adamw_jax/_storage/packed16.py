"""Both of Adam's moments in one uint16. Saved states depend on every constant here.

    bit 15      sign of m
    bits 14-10  ratio |m| / root: a float with 3 exponent and 2 mantissa bits, from 0 to 14
    bits 9-0    root, sqrt(v):    a float with 6 exponent and 4 mantissa bits; 0 is 0, 1023 is NaN

A high b1 moves m by much less than the ratio's spacing. The optimizer then *borrows* the root's
lowest bits, and keeps in them the ratio's remainder. A reader that does not know of this still
gets both moments, with more noise in the root.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from adamw_jax._storage import floats
from adamw_jax._storage.floats import at_least, from_bits, pattern, to_bits
from adamw_jax._storage.noise import Noise, Quantity

_ROOT_SHIFT, _RATIO_SHIFT = 23 - 4, 23 - 2
_ROOT_BASE = pattern(2.0**-40)
_ROOT_NAN = 1023
_RATIO_NORMAL = 1 / 8  # Below it the ratio's values are evenly spaced.
_RATIO_BASE = pattern(_RATIO_NORMAL / 2)
_ONE = np.uint32(1)

MAX_RATIO = 14.0
NONE_BORROWED = np.uint32(0)


def bits_to_borrow(b1: Any, b2: Any) -> Any:
    """Each bit halves the ratio's spacing, and doubles the root's.

    A low b2 moves the root by much more than its spacing, so it too can spare a bit.
    """
    reasons = (b1 > 0.92) | (b2 < 0.94), b1 > 0.96, b1 > 0.985
    return sum(jnp.uint32(x) if isinstance(x, jax.Array) else np.uint32(x) for x in reasons)


def largest_gradient(borrowed: Any) -> jax.Array:
    """Larger ones are cut to it, so that no root is rounded up to the code of NaN."""
    return _root((_ROOT_NAN - 2 * (_ONE << borrowed)) >> borrowed << borrowed, borrowed)


def unpack(packed: jax.Array, borrowed: Any) -> tuple[jax.Array, jax.Array]:
    """`m` and `v`. Code 0 gives the smallest root, which no step can tell from 0."""
    code = packed.astype(np.uint32)
    root_code, mask, half = code & 0x3FF, (_ONE << borrowed) - 1, _ONE << borrowed >> 1
    root = jnp.where(root_code == _ROOT_NAN, np.float32("nan"), _root(root_code & ~mask, borrowed))
    remainder = ((code + half & mask) - half) << _RATIO_SHIFT - borrowed  # In two's complement.
    ratio_bits = ((code & 0x7C00) << _RATIO_SHIFT - 10) + _RATIO_BASE + remainder
    ratio = floats.from_grid(ratio_bits, _RATIO_NORMAL)
    return from_bits(to_bits(ratio * root) ^ code << 16 & floats.SIGN), root * root


def split(m: jax.Array, v: jax.Array, borrowed: Any) -> tuple[jax.Array, jax.Array]:
    """The signed ratio and the root. A tiny root is raised, as a lost v would lengthen steps."""
    smallest = _root(np.uint32(0), borrowed)
    v = at_least(v, smallest * smallest)
    inverse = lax.rsqrt(v)
    return m * inverse, at_least(v * inverse, smallest)


def pack(ratio: jax.Array, root: jax.Array, noise: Noise, borrowed: Any, eps: Any = 0) -> jax.Array:
    """Rounds each with bits of its own, so that neither they nor their product has a bias."""
    shift, middle = _ROOT_SHIFT + borrowed, _middle(borrowed)
    steps = (to_bits(root) - middle + (noise(Quantity.NU) >> 32 - shift)) >> shift << borrowed
    # NaN has the largest pattern.
    root_code = jnp.minimum(steps - (_ROOT_BASE >> _ROOT_SHIFT), _ROOT_NAN)

    if isinstance(borrowed, jax.Array) or borrowed > 1:
        # Rounding so coarse a root must not change m / (root + eps), which is the step.
        rescaled = ratio * (1 + eps / _root(root_code, borrowed)) / (1 + eps / root)
        ratio = jnp.where(borrowed > 1, rescaled, ratio)
    shift = _RATIO_SHIFT - borrowed
    steps = floats.to_grid(jnp.abs(ratio), _RATIO_NORMAL) + (noise(Quantity.MU) >> 32 - shift)
    fine = jnp.minimum((steps >> shift) - (_RATIO_BASE >> shift), np.uint32(31) << borrowed)
    ratio_code = (fine + (_ONE << borrowed >> 1)) >> borrowed
    remainder = fine & (_ONE << borrowed) - 1
    code = to_bits(ratio) >> 16 & 0x8000 | ratio_code << 10 | root_code | remainder
    return code.astype(np.uint16)


def _root(code: Any, borrowed: Any) -> jax.Array:
    return from_bits(jnp.asarray((code << _ROOT_SHIFT) + (_ROOT_BASE + _middle(borrowed))))


def _middle(borrowed: Any) -> Any:
    """A root lies in the middle of those that its borrowed bits could have stood for."""
    return (_ONE << borrowed) - 1 << _ROOT_SHIFT - 1


def decode(packed: jax.Array) -> tuple[jax.Array, jax.Array]:
    m, v = unpack(packed, NONE_BORROWED)
    is_zero = packed & 0x3FF == 0
    return jnp.where(is_zero, 0, m), jnp.where(is_zero, 0, v)


def encode(m: jax.Array, v: jax.Array, noise: Noise) -> jax.Array:
    """For moments from elsewhere, which may lie outside the range."""
    root = jnp.sqrt(v).astype(np.float32)
    root = jnp.clip(
        root, _root(_ONE, NONE_BORROWED), _root(np.uint32(_ROOT_NAN - 1), NONE_BORROWED)
    )
    # The ratio is taken against the rounded root, which keeps m as close as can be.
    rounded = jnp.sqrt(decode(pack(jnp.zeros_like(root), root, noise, NONE_BORROWED))[1])
    packed = pack(m.astype(np.float32) / rounded, root, noise, NONE_BORROWED)
    return jnp.where(v == 0, np.uint16(0), packed)


def largest_ratio(b1: float, b2: float) -> float:
    """The bound on `|m| / sqrt(v)`, over all sequences of gradients."""
    return (1 - b1) / math.sqrt((1 - b2) * (1 - b1**2 / b2)) if b1**2 < b2 else math.inf


def check(b1: float | None, b2: float | None, eps: float | None) -> None:
    """Refuses the known values under which its steps would not follow float32's."""
    if b1 is not None and b2 is not None:
        if b1**2 >= b2:
            raise ValueError(
                f"moments='packed16' stores m / sqrt(v), which has no bound with b1={b1:.6g} and "
                f"b2={b2:.6g}. Choose b1**2 < b2, or use moments='bfloat16'."
            )
        # One step moves at once what the ratio cannot hold, and that must not be much.
        after_one_gradient = (1 - b1) / math.sqrt(1 - b2)
        if b1 / (1 - b1) * (after_one_gradient - MAX_RATIO) > after_one_gradient / 2:
            raise ValueError(
                f"moments='packed16' stores m / sqrt(v) up to {MAX_RATIO:g}, but with b1={b1:.6g} "
                f"and b2={b2:.6g} one gradient takes it to {after_one_gradient:.0f}. Lower b2, or "
                "use moments='bfloat16'."
            )
    if b1 is not None and b1 > 0.99 + 1e-6:
        raise ValueError(
            f"moments='packed16' is too coarse for a b1 above 0.99, and it is {b1:.6g}. "
            "Use moments='bfloat16'."
        )
    if eps is not None and eps < 0.999e-11:
        raise ValueError(
            f"moments='packed16' holds no sqrt(v) below 1e-12, so it needs an eps of 1e-11 or "
            f"more, and it is {eps:.6g}. Raise eps, or use moments='bfloat16'."
        )
