"""Adam's arithmetic, and the rule that runs it on each format of the moments."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from adamw_jax._backends import Arrays
from adamw_jax._checks import Number, is_zero, known
from adamw_jax._engine.stage import Result, Rule, scalar, times
from adamw_jax._storage import packed8, packed16
from adamw_jax._storage.floats import at_least, within
from adamw_jax._storage.formats import Format
from adamw_jax._storage.noise import Noise


class Hyperparams(NamedTuple):
    b1: Number
    b2: Number
    eps: Number
    eps_root: Number
    nesterov: bool


class Average(NamedTuple):
    """The weights of a moving average: `b` and `1 - b`. Without `old`, it is `1 - new`, exactly."""

    old: jax.Array | None
    new: jax.Array

    def __call__(self, average: jax.Array, x: jax.Array) -> jax.Array:
        # float32 holds 1 - 0.99999 well and 0.99999 badly. A rounded format cannot tell.
        kept = average - times(self.new, average) if self.old is None else self.old * average
        return kept + times(self.new, x)


class Corrections(NamedTuple):
    """Both bias corrections, folded into scalars, as in section 2 of Adam's paper.

    `m` and, under Nesterov, `g` are factors. `eps` and `eps_root` are at the uncorrected v's scale.
    """

    m: jax.Array
    g: jax.Array | None
    eps: jax.Array
    eps_root: jax.Array | None


Betas = tuple[Average, Average]


def moments(g: jax.Array, m: jax.Array, v: jax.Array, betas: Betas) -> tuple[jax.Array, jax.Array]:
    return betas[0](m, g), betas[1](v, (g * g.conj()).real)


def numerator(g: jax.Array, m: jax.Array, corrections: Corrections) -> jax.Array:
    m_hat = times(corrections.m, m)
    return m_hat if corrections.g is None else m_hat + times(corrections.g, g)


def denominator(v: jax.Array, corrections: Corrections, root: jax.Array | None = None) -> jax.Array:
    """`root` is `sqrt(v)`, if the caller has it."""
    if corrections.eps_root is not None:
        return jnp.sqrt(v + corrections.eps_root) + corrections.eps
    return (jnp.sqrt(v) if root is None else root) + corrections.eps


def rules_for(
    format_: Format, hyper: Hyperparams, count: jax.Array, dtype: np.dtype, seed: Number
) -> list[Rule]:
    """Whatever the format, a step uses the fresh moments, before they are rounded."""
    dtype = np.dtype(np.float32) if format_.packing else dtype
    t = count.astype(dtype) + 1
    betas = tuple(
        Average(None if format_.moments == "float32" else scalar(b, dtype), scalar(1 - b, dtype))
        for b in (hyper.b1, hyper.b2)
    )
    if not format_.is_rounded:
        # Two rules, so that `update` can store the moments and leave the direction to XLA.
        corrections = {"corrections": _corrections(hyper, t)}
        return [Rule(_store, {"betas": betas}), Rule(_direction, corrections)]

    scalars: dict[str, Any] = {"betas": betas, "corrections": _corrections(hyper, t)}
    if format_.name == "packed8":
        return [Rule(_packed8, _tuned_for_packed8(hyper, t, **scalars), {}, seed)]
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
    return _full_debt(hyper, t) * _filling(hyper.b1, t)


def _full_debt(hyper: Hyperparams, t: jax.Array) -> jax.Array:
    steps = hyper.b1 ** (2 if hyper.nesterov else 1) / (1 - hyper.b1)
    return scalar(steps, t.dtype) * jnp.sqrt(_filled(hyper.b2, t))


def _filling(b1: Number, t: jax.Array) -> jax.Array:
    """From 0 at the first step, whose bias correction already moves all of `m`, up to 1."""
    return jnp.where(t > 1, _filled(b1, jnp.maximum(t - 1, 1)), 0) / _filled(b1, t)


def _tuned_for_packed8(
    hyper: Hyperparams, t: jax.Array, betas: Betas, corrections: Corrections
) -> dict[str, Any]:
    b1, b2 = scalar(hyper.b1, t.dtype), scalar(hyper.b2, t.dtype)
    gain, pace, terms = packed8.tune(b1, b2, _full_debt(hyper, t), _filling(hyper.b1, t))
    corrections = corrections._replace(
        m=gain * corrections.m,
        g=None if corrections.g is None else gain * corrections.g,
        # The smallest root also stands for those below it, and so overstates them.
        eps=at_least(corrections.eps - packed8.SMALLEST_ROOT / 4, 0),
        eps_root=None,
    )
    rate = pace * betas[1].new
    betas = betas[0], Average(1 - rate, rate)
    return {"betas": betas, "corrections": corrections, "terms": terms}


def _corrections(hyper: Hyperparams, t: jax.Array) -> Corrections:
    b1, filled = hyper.b1, _filled(hyper.b2, t)
    scale = jnp.sqrt(filled)
    m, g = scale / _filled(b1, t), None
    if hyper.nesterov:
        m, g = scale * scalar(b1, t.dtype) / _filled(b1, t + 1), scalar(1 - b1, t.dtype) * m
    eps = scalar(hyper.eps, t.dtype)
    eps = jnp.maximum(eps * scale, jnp.minimum(eps, jnp.finfo(t.dtype).tiny))  # Not flushed to 0.
    eps_root = None if is_zero(hyper.eps_root) else scalar(hyper.eps_root, t.dtype) * filled
    return Corrections(m, g, eps, eps_root)


def _filled(beta: Number, t: jax.Array) -> jax.Array:
    """`1 - beta^t`, without the cancellation that costs three digits at beta=0.99999."""
    if isinstance(beta, int | float):
        return -jnp.expm1(t * (math.log(beta) if beta else -math.inf))
    # The logarithm has no derivative at 0, so a small beta must not reach it.
    beta = jnp.asarray(beta, t.dtype)
    small = beta < 0.5
    return jnp.where(small, 1 - beta**t, -jnp.expm1(t * jnp.log1p(jnp.where(small, 0, beta - 1))))


def _capped(g: jax.Array, limit: Any = None) -> jax.Array:
    """Cuts a finite gradient that is too large for v. To cap v alone would lengthen the steps."""
    if jnp.iscomplexobj(g):
        return jax.lax.complex(_capped(g.real), _capped(g.imag))
    limit = 2.0 ** (jnp.finfo(g.dtype).maxexp // 2 - 1) if limit is None else limit
    return jnp.where(jnp.abs(g) < np.inf, within(g, limit), g)


def _advance(update: jax.Array, old: Arrays, betas: Betas) -> Arrays:
    m, v = old["mu"].astype(update.dtype), old["nu"].astype(update.real.dtype)
    m, v = moments(_capped(update), m, v, betas)
    peak = {"nu_max": jnp.maximum(old["nu_max"].astype(v.dtype), v)} if "nu_max" in old else {}
    return {"mu": m, "nu": v} | peak


def _store(update: jax.Array, state: Arrays, betas: Betas) -> Result:
    return Result(state=_advance(update, state, betas))


def _direction(update: jax.Array, state: Arrays, corrections: Corrections) -> jax.Array:
    m, v = state["mu"], state.get("nu_max", state["nu"])
    return numerator(_capped(update), m, corrections) / denominator(v, corrections).astype(m.dtype)


def _small_floats(
    update: jax.Array,
    state: Arrays,
    noise: Noise,
    betas: Betas,
    corrections: Corrections,
    format_: Format,
) -> Result:
    fresh = _advance(update, format_.decode(state), betas)
    return Result(_direction(update, fresh, corrections), format_.encode(fresh, noise))


def _float16_mu(
    update: jax.Array,
    state: Arrays,
    noise: Noise,
    betas: Betas,
    corrections: Corrections,
    debt: jax.Array,
    format_: Format,
) -> Result:
    """float16 has nothing between 0 and 6e-8, and a tiny m rounded up would make huge steps.

    So beside a small root m is rounded towards 0, and this step moves what later ones would have.
    """
    fresh = _advance(update, format_.decode(state), betas)
    v = fresh.get("nu_max", fresh["nu"])
    coarse = v < (8 * float(jnp.finfo(np.float16).smallest_subnormal)) ** 2
    stored = format_.encode(fresh, lambda quantity: jnp.where(coarse, 0, noise(quantity)))
    step = _direction(update, fresh, corrections)
    lost = fresh["mu"] - stored["mu"].astype(step.dtype)
    longest = 1.9 * jnp.sqrt(v) / denominator(v, corrections)
    longest = at_least(longest, jnp.abs(step))
    settled = within(step + debt * lost / denominator(v, corrections), longest)
    return Result(jnp.where(coarse, settled, step), stored)


def _packed16(
    update: jax.Array,
    state: Arrays,
    noise: Noise,
    betas: Betas,
    corrections: Corrections,
    debt: jax.Array | None,
    borrowed: Any,
) -> Result:
    g = _capped(update.astype(np.float32), packed16.largest_gradient(borrowed))
    m, v = _no_derivative(
        "packed16", moments(g, *packed16.unpack(state["packed"], borrowed), betas)
    )
    ratio, root = packed16.split(m, v, borrowed)
    top = numerator(g, m, corrections)
    if debt is not None:  # This step moves what a ratio too large to store would have moved later.
        excess = ratio - within(ratio, packed16.MAX_RATIO)
        top += within(debt * root * excess, jnp.abs(top) / 2)
    step = top / denominator(v, corrections, root)
    return Result(
        step.astype(update.dtype),
        {"packed": packed16.pack(ratio, root, noise, borrowed, corrections.eps)},
    )


def _packed8(
    update: jax.Array,
    state: Arrays,
    noise: Noise,
    betas: Betas,
    corrections: Corrections,
    terms: packed8.Terms,
) -> Result:
    g = _capped(update.astype(np.float32), packed8.LARGEST_GRADIENT)
    m, v = _no_derivative("packed8", moments(g, *packed8.unpack(state["packed8"]), betas))
    root = at_least(jnp.sqrt(v), packed8.SMALLEST_ROOT)
    inverse = 1 / denominator(v, corrections, root)
    ratio = m * inverse
    step = numerator(g * inverse, ratio, corrections)
    step, code = packed8.settle(step, ratio, root, corrections.eps, noise, terms)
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
