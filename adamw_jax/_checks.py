"""Checks of arguments. A traced number has no value yet, so only its dtype is checked."""

import annotationlib
import inspect
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from adamw_jax._dtypes import is_16_bit

type Number = jax.typing.ArrayLike
type NumberOrSchedule = Number | Callable[[jax.Array], Number]


def known(value: Any) -> float | None:
    """The value of a concrete scalar, and None for a traced one, an array or a schedule."""
    if value is None or callable(value) or isinstance(value, jax.core.Tracer) or np.ndim(value):
        return None
    return float(value)


def parameters_of(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    """Its annotations may name types that are imported only under `TYPE_CHECKING`."""
    return inspect.signature(function, annotation_format=annotationlib.Format.FORWARDREF).parameters


def check_range(
    name: str, value: Any, below: float | None = math.inf, *, scalar: bool = True
) -> None:
    """Requires `0 <= value < below`, or just `0 <= value` if `below` is None."""
    numeric = isinstance(value, int | float | np.number | np.ndarray | jax.Array)
    if not numeric or isinstance(value, bool) or jnp.iscomplexobj(value):
        raise TypeError(f"{name}={value!r}: it must be a real number.")
    if scalar:
        check_scalar(name, value)
    if isinstance(value, jax.core.Tracer):
        return
    array = np.asarray(value, np.float64)
    if not np.all((array >= 0) & (below is None or array < below)):
        limit = {None: "", math.inf: " and finite"}.get(below, f" and below {below}")
        raise ValueError(f"{name}={value}: it must be at least 0{limit}.")


def check_rate(name: str, value: Any) -> None:
    """A learning rate or a decay: a number or a schedule."""
    if not callable(value):
        check_range(name, value)


def check_precise(name: str, value: Any, below: float = math.inf) -> None:
    """A beta or an epsilon, which 16 bits cannot hold: in bfloat16, 0.999 is 1."""
    dtype = getattr(value, "dtype", None)
    if is_16_bit(dtype):
        raise ValueError(
            f"{name} has dtype {dtype}, which is too coarse for it. Pass a Python or float32 "
            "number; under optax.inject_hyperparams, pass hyperparam_dtype=jnp.float32."
        )
    check_range(name, value, below)


def check_choice(name: str, value: Any, choices: Collection[str]) -> None:
    if value not in choices:
        raise ValueError(f"{name}={value!r}: it must be one of {', '.join(map(repr, choices))}.")


def check_seed(seed: Any) -> None:
    integer = isinstance(seed, int) or jnp.issubdtype(getattr(seed, "dtype", float), jnp.integer)
    if not integer or np.ndim(seed):
        raise TypeError(f"seed={seed!r}: it must be an integer, not a float or a PRNG key.")


def is_zero(value: Any) -> bool:
    """Whether `value` is a zero that no later step can change, as an injected array's may."""
    return not isinstance(value, jax.Array) and known(value) == 0


def check_positive(name: str, value: Any) -> None:
    check_range(name, value)
    if known(value) == 0:
        raise ValueError(f"{name}={value}: it must be over 0.")


def check_count(name: str, value: Any, least: int, *, static: bool = False) -> None:
    """A `static` count decides the state's shape, so it cannot be traced."""
    kinds = int | np.integer if static else int | np.integer | np.ndarray | jax.Array
    is_integer = isinstance(value, kinds) and jnp.issubdtype(jnp.result_type(value), jnp.integer)
    if not is_integer or np.ndim(value):
        hint = f" Under optax.inject_hyperparams, pass static_args={name!r}." * static
        raise TypeError(f"{name}={value!r}: it must be an integer.{hint}")
    if (number := known(value)) is not None and number < least:
        raise ValueError(f"{name}={value}: it must be at least {least}.")


def check_dtype(name: str, value: Any, choices: Collection[str]) -> None:
    check_choice(name, "None" if value is None else jnp.dtype(value).name, choices)


def check_scalar(name: str, value: Any) -> None:
    if np.ndim(value):
        raise ValueError(f"{name} has shape {np.shape(value)}: it must be a scalar.")
