"""The rules that run Adam's formula on each storage format of the moments."""

import functools
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from adamw_jax._backends import Arrays
from adamw_jax._checks import Number, known
from adamw_jax._engine.stage import Result, Rule, scalar
from adamw_jax._storage import packed8, packed16
from adamw_jax._storage.floats import at_least, within
from adamw_jax._storage.formats import Format
from adamw_jax._storage.noise import Noise
from adamw_jax._transforms import adam_packed8
from adamw_jax._transforms.moving_average import filled

if TYPE_CHECKING:
    from adamw_jax._transforms.adam import Formula


class Hyperparams(NamedTuple):
    b1: Number
    b2: Number
    eps: Number
    eps_root: Number
    nesterov: bool


def rules_for(
    format_: Format, adam: Formula, hyper: Hyperparams, t: jax.Array, seed: Number, grid: Arrays
) -> list[Rule]:
    """Whatever the format, a step uses the fresh moments, before they are rounded.

    `grid` is what `adam_packed8.move_grid` prepared, if any leaf needs it.
    """
    scalars: dict[str, Any] = {"adam": adam}
    if not format_.is_rounded:
        # Two rules, so that `update` can store the moments and leave the direction to XLA.
        return [Rule(_store, scalars), Rule(_direction, scalars)]
    if format_.name == "packed8":
        scalars = adam_packed8.on_the_grid(adam, _debt(hyper, t), _filling(hyper.b1, t), **grid)
        return [Rule(_packed8, scalars, {}, seed)]
    if format_.name == "packed16":
        b1, b2 = known(hyper.b1), known(hyper.b2)
        if b1 is None or b2 is None:
            scalars["borrowed"] = packed16.bits_to_borrow(hyper.b1, hyper.b2)
            return [Rule(_packed16, scalars | {"debt": _debt(hyper, t)}, {}, seed)]
        # Known betas compile away the work that they do not need.
        fits = packed16.largest_ratio(b1, b2) <= packed16.MAX_RATIO
        scalars["debt"] = None if fits else _debt(hyper, t)
        return [Rule(_packed16, scalars, {"borrowed": packed16.bits_to_borrow(b1, b2)}, seed)]
    if format_.mu_dtype == "float16":
        return [Rule(_float16_mu, scalars | {"debt": _debt(hyper, t)}, {"format_": format_}, seed)]
    return [Rule(_small_floats, scalars, {"format_": format_}, seed)]


def _debt(hyper: Hyperparams, t: jax.Array) -> jax.Array:
    """The distance that later steps will move, for each unit of `m / denominator`."""
    steps = hyper.b1 ** (2 if hyper.nesterov else 1) / (1 - hyper.b1)
    return scalar(steps, t.dtype) * jnp.sqrt(filled(hyper.b2, t)) * _filling(hyper.b1, t)


def _filling(b1: Number, t: jax.Array) -> jax.Array:
    """From 0 at the first step, whose bias correction already moves all of `m`, up to 1."""
    return jnp.where(t > 1, filled(b1, jnp.maximum(t - 1, 1)), 0) / filled(b1, t)


def _capped(g: jax.Array) -> jax.Array:
    """Cuts a finite gradient that is too large for v. To cap v alone would lengthen the steps."""
    if jnp.iscomplexobj(g):
        return jax.lax.complex(_capped(g.real), _capped(g.imag))
    limit = 2.0 ** (jnp.finfo(g.dtype).maxexp // 2 - 1)
    return jnp.where(jnp.abs(g) < np.inf, within(g, limit), g)


def _capped_or_nan(g: jax.Array, limit: Any) -> jax.Array:
    """The cheaper `_capped`, for a format that has no infinity."""
    return within(g, limit) + 0 * g


def _advance(update: jax.Array, old: Arrays, adam: Formula) -> Arrays:
    m, v = old["mu"].astype(update.dtype), old["nu"].astype(update.real.dtype)
    m, v = adam.moments(_capped(update), m, v)
    peak = {"nu_max": jnp.maximum(old["nu_max"].astype(v.dtype), v)} if "nu_max" in old else {}
    return {"mu": m, "nu": v} | peak


def _store(update: jax.Array, state: Arrays, adam: Formula) -> Result:
    return Result(state=_advance(update, state, adam))


def _direction(update: jax.Array, state: Arrays, adam: Formula) -> jax.Array:
    m, v = state["mu"], state.get("nu_max", state["nu"])
    return adam.numerator(_capped(update), m) / adam.denominator(v).astype(m.dtype)


def _small_floats(
    update: jax.Array,
    state: Arrays,
    noise: Noise,
    adam: Formula,
    format_: Format,
) -> Result:
    fresh = _advance(update, format_.decode(state), adam)
    return Result(_direction(update, fresh, adam), format_.encode(fresh, noise))


def _float16_mu(
    update: jax.Array,
    state: Arrays,
    noise: Noise,
    adam: Formula,
    debt: jax.Array,
    format_: Format,
) -> Result:
    """float16 has nothing between 0 and 6e-8, and a tiny m rounded up would make huge steps.

    So beside a small root m is rounded towards 0, and this step moves what later ones would have.
    """
    fresh = _advance(update, format_.decode(state), adam)
    v = fresh.get("nu_max", fresh["nu"])
    coarse = v < (8 * float(jnp.finfo(np.float16).smallest_subnormal)) ** 2
    stored = format_.encode(fresh, lambda quantity: jnp.where(coarse, 0, noise(quantity)))
    step = _direction(update, fresh, adam)
    lost = fresh["mu"] - stored["mu"].astype(step.dtype)
    longest = 1.9 * jnp.sqrt(v) / adam.denominator(v)
    longest = at_least(longest, jnp.abs(step))
    settled = within(step + debt * lost / adam.denominator(v), longest)
    return Result(jnp.where(coarse, settled, step), stored)


def _packed16(
    update: jax.Array,
    state: Arrays,
    noise: Noise,
    adam: Formula,
    debt: jax.Array | None,
    borrowed: Any,
) -> Result:
    g = _capped_or_nan(update.astype(np.float32), packed16.largest_gradient(borrowed))
    m, v = _no_derivative("packed16", adam.moments(g, *packed16.unpack(state["packed"], borrowed)))
    ratio, root = packed16.split(m, v, borrowed)
    top = adam.numerator(g, m)
    if debt is not None:  # This step moves what a ratio too large to store would have moved later.
        excess = ratio - within(ratio, packed16.MAX_RATIO)
        top += within(debt * root * excess, jnp.abs(top) / 2)
    step = top / adam.denominator(v, root)
    return Result(
        step.astype(update.dtype),
        {"packed": packed16.pack(ratio, root, noise, borrowed, adam.eps)},
    )


def _packed8(
    update: jax.Array,
    state: Arrays,
    noise: Noise,
    adam: Formula,
    terms: adam_packed8.Terms,
) -> Result:
    g = _capped_or_nan(update.astype(np.float32), adam_packed8.LARGEST_GRADIENT)
    m, v = _no_derivative("packed8", adam.moments(g, *packed8.unpack(state["packed8"])))
    step, code = adam_packed8.settle(g, m, v, noise, adam, terms)
    return Result(step.astype(update.dtype), {"packed8": code})


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _no_derivative(name: str, x: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
    return x


@_no_derivative.defjvp
def _refuse_derivative(name: str, primals: Any, tangents: Any) -> Any:
    raise TypeError(
        f"moments={name!r} keeps the moments in integers, which would silently drop their "
        "derivative. To differentiate with respect to the gradients or the betas, use "
        "moments='float32' or 'bfloat16'."
    )
