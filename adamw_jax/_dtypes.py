"""Which dtypes are trained, and in which the arithmetic is done."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def dtype_of(x: Any) -> Any:
    """The dtype that JAX gives `x`, or None if it is no array or number."""
    if hasattr(x, "dtype"):
        return jax.dtypes.canonicalize_dtype(x.dtype, allow_extended_dtype=True)
    return jnp.result_type(x) if isinstance(x, int | float | complex) else None


@functools.cache
def is_inexact(dtype: Any) -> bool:
    return dtype is not None and jnp.issubdtype(dtype, jnp.inexact)


def is_16_bit(dtype: Any) -> bool:
    return dtype in (jnp.bfloat16, jnp.float16)


@functools.cache
def working_dtype(dtype: Any) -> np.dtype:
    """The one dtype policy: arithmetic is in float32, or in the leaf's dtype if that is wider."""
    return np.dtype(dtype if dtype.itemsize > 4 else np.float32)


def real_dtype(dtype: Any) -> np.dtype:
    return np.finfo(working_dtype(dtype)).dtype


def wider(a: np.dtype, b: Any) -> np.dtype:
    """A dtype that holds the values of both, or `a` if `b` is no float."""
    if a == b or not is_inexact(b) or b.itemsize < 2:
        return a
    return np.promote_types(working_dtype(a), working_dtype(b))


def storage_dtype(asked: Any, leaf_dtype: np.dtype) -> np.dtype:
    """For a copy of a leaf. float32 means full precision, and 16 bits hold no complex number."""
    narrow = is_16_bit(jnp.dtype(asked)) and leaf_dtype.kind != "c"
    return jnp.dtype(asked) if narrow else working_dtype(leaf_dtype)
