"""The Euclidean norm as a reduction, right for every finite input whose norm is finite."""

import jax
import jax.numpy as jnp
import numpy as np

from adamw_jax._backends import Arrays

NOT_MEASURED = -1.0
"""`grad_norm` where nothing measures it. The field is there so that clipping keeps the layout."""
NOT_FINITE = -2.0
"""Stored for a norm that is not finite, so that a skipped step leaves no NaN in the state."""
_SHRINK = 2.0**-80
_MOST_DEVICES = 1 << 16


def squares(x: jax.Array) -> Arrays:
    """A second sum, of shrunken values, serves where a finite number's square overflows."""
    plain = shrunk = None
    for part in (x.real, x.imag) if jnp.iscomplexobj(x) else (x,):
        square = part * part
        small = part * _SHRINK
        # Where a device holds one element, XLA would square it first and shrink it second. A
        # selection prevents that, but on a large array it keeps XLA's CPU back end from fusing.
        if not isinstance(x.size, int) or x.size <= _MOST_DEVICES:
            small = jnp.where(square > 2.0**64, small, 0)
        plain = square if plain is None else plain + square
        shrunk = small * small if shrunk is None else shrunk + small * small
    assert plain is not None and shrunk is not None
    return {"plain": plain, "shrunk": shrunk}


@jax.jit  # Outside `jit`, each small operation would be a call of its own.
def norm(sums: Arrays) -> jax.Array:
    """From the totals of `squares`."""
    overflowed = sums["plain"] == np.inf
    squared = jnp.where(overflowed, sums["shrunk"], sums["plain"])
    zero = squared == 0  # Where the root's slope would be infinite.
    root = jnp.where(zero, 0, jnp.sqrt(jnp.where(zero, 1, squared)))
    # The division goes last: XLA would copy a cheaper tail, sums and all, into each leaf's pass.
    return root / jnp.where(overflowed, jnp.asarray(_SHRINK, root.dtype), 1)


@jax.jit
def to_stored(norm: jax.Array) -> jax.Array:
    narrow = norm.astype(np.float32)
    return jnp.where(jnp.isfinite(narrow), narrow, NOT_FINITE)


def from_stored(stored: jax.Array) -> jax.Array:
    """NaN for either mark."""
    with jax.debug_nans(False):  # It would stop at the constant, chosen or not.
        return jnp.where(stored < 0, np.nan, stored)
