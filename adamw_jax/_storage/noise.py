"""The random bits of stochastic rounding: a hash of (seed, step, leaf, element index).

No key is stored, so every replica, back end, mesh and resumed run draws the same bits.
"""

import enum
import zlib
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from adamw_jax._backends import Position
from adamw_jax._checks import Number
from adamw_jax._storage.floats import to_bits

Key = tuple[jax.Array, jax.Array]
_GOLDEN, _MIX_1, _MIX_2 = np.uint32(0x9E3779B1), np.uint32(0x85EBCA6B), np.uint32(0xC2B2AE35)


class Quantity(enum.IntEnum):
    """What is rounded. Each value is an odd multiplier that makes its own bits from the hash."""

    WEIGHT = 0x99E3779B  # Spreads neighbouring bfloat16 values of `stir` by the golden ratio.
    MU = 0x846CA68B
    NU = 0x2C1B3C6D
    NU_MAX = 0x297A2D39
    AVERAGE = 0x21F0AAAD
    MEAN = 0x735A2D97


Noise = Callable[..., jax.Array]
"""`draw` for one element: it takes the quantity, and may take `stir`."""


def leaf_tag(name: str) -> int:
    """By path, not by order, so that freezing one leaf leaves the others' bits alone."""
    return zlib.crc32(name.encode()) * int(_GOLDEN) % 2**32


def step_key(seed: Number, count: jax.Array, shard_axes: Sequence[str] = ()) -> Key:
    """Local pieces of one leaf have the same indices, so their place on the mesh goes in too."""
    if isinstance(seed, int):
        seed = np.uint32(seed % 2**32)
    first = _mix(_mix(jnp.asarray(seed).astype(np.uint32) + _GOLDEN) + count.astype(np.uint32))
    for axis in shard_axes:
        first = _mix(first + _GOLDEN * (jax.lax.axis_index(axis).astype(np.uint32) + 1))
    return first, _mix(first + _GOLDEN)


def draw(key: Key, at: Position, quantity: Quantity, stir: jax.Array | None = None) -> jax.Array:
    """Uniform uint32s, of which the high bits are the best. Compilers share the hash itself.

    A float32 `stir` shifts them by an amount that depends on it, which leaves them uniform. Its low
    bits, in which back ends differ, are left out.
    """
    stream = at.tag + at.high * _MIX_2
    x = at.low * _GOLDEN + (key[0] + stream * _MIX_1)
    x = (x ^ x >> 16 ^ key[1] + stream) * _MIX_1
    x ^= x >> 15
    if stir is not None:
        x += to_bits(jax.lax.stop_gradient(stir)) >> 12
    return x * np.uint32(quantity)


def evenly_spread(counter: jax.Array, name: str) -> jax.Array:
    """Bits for one number. Over any run of steps they cover their range as evenly as can be."""
    return counter.astype(np.uint32) * _GOLDEN + np.uint32(leaf_tag(name))


def _mix(x: jax.Array) -> jax.Array:
    """MurmurHash3's finaliser."""
    x = (x ^ x >> 16) * _MIX_1
    x = (x ^ x >> 13) * _MIX_2
    return x ^ x >> 16
