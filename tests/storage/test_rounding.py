"""Properties of the random bits and of each rounding."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import adamw_jax as aj
from adamw_jax._backends import Position
from adamw_jax._storage import floats, noise
from adamw_jax._storage.noise import Quantity
from tests.helpers import assert_same_bits, each_way, wide

each_dtype = pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])


def bits(seed=0, step=0, leaf="a", quantity=Quantity.WEIGHT, high=0):
    at = Position(
        jnp.arange(2**18, dtype="uint32"), jnp.uint32(high), jnp.uint32(noise.leaf_tag(leaf))
    )
    return np.asarray(noise.draw(noise.step_key(seed, jnp.int32(step)), at, quantity))


def assert_independent_and_uniform(a, b):
    """A chi-squared test of the top five bits of each, jointly, at five standard deviations."""
    counts = np.bincount((a >> 27) * 32 + (b >> 27), minlength=1024)
    assert abs(np.sum((counts - counts.mean()) ** 2) / counts.mean() - 1023) < 5 * (2 * 1023) ** 0.5


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("seed", [0, 1, 2, 2**31, -1]),
        ("step", [0, 1, 2, 3, 1024, 2**31 - 1]),
        ("leaf", ["h0/w", "h1/w", "h2/w", "h0/b"]),
        ("quantity", list(Quantity)),
        ("high", [0, 1, 2]),
    ],
)
def test_bits_are_independent_across(name, values):
    for a, b in itertools.combinations([bits(**{name: value}) for value in values], 2):
        assert_independent_and_uniform(a, b)


@pytest.mark.parametrize("quantity", Quantity)
def test_bits_are_independent_across_elements(quantity):
    x = bits(quantity=quantity)
    for lag in (1, 2, 3, 16, 768, 1024, 65536):
        assert_independent_and_uniform(x[:-lag], x[lag:])


@each_dtype
def test_stochastic_rounding_is_exactly_unbiased_over_all_noise(dtype):
    rng = np.random.default_rng(0)
    x = np.float32(rng.choice([-1, 1], (60, 1)) * 10 ** rng.uniform(-8, 4.5, (60, 1)))
    every = jnp.arange(2**16, dtype="uint32")[None] << 16
    rounded = wide(floats.stochastic(jnp.broadcast_to(x, (60, 2**16)), dtype, every))
    np.testing.assert_allclose(
        rounded.mean(1), x[:, 0], rtol=1e-7, atol=1e-11 * (dtype == jnp.float16)
    )
    assert all(len(np.unique(row)) <= 2 for row in rounded)


@each_dtype
def test_nearest_is_numpys_rounding(dtype):
    rng = np.random.default_rng(0)
    x = np.float32(rng.integers(-(2**13), 2**13, 50_000) * 2.0 ** rng.integers(-30, 2, 50_000))
    assert_same_bits(floats.nearest(jnp.asarray(x), dtype), x.astype(dtype))


@each_dtype
@pytest.mark.parametrize("draw", [None, 0, 2**32 - 1])
def test_special_values_survive_and_none_is_made(dtype, draw):
    top, big = float(jnp.finfo(dtype).max), np.finfo(np.float32).max
    x = jnp.array([0.0, -0.0, np.inf, -np.inf, top, big, -big, np.nan], jnp.float32)
    y = floats.nearest(x, dtype) if draw is None else floats.stochastic(x, dtype, jnp.uint32(draw))
    assert_same_bits(y[:-1], jnp.array([0.0, -0.0, np.inf, -np.inf, top, top, -top], dtype))
    assert np.isnan(y[-1])


@each_dtype
@each_way
@pytest.mark.parametrize("rounding", ["stochastic", "compensated"])
def test_a_step_keeps_special_weights_and_never_overflows(dtype, way, rounding, backend):
    tx, top = aj.sgd(1.0, rounding=rounding), float(jnp.finfo(dtype).max)
    special = jnp.array([0.0, -0.0, np.inf, -np.inf, top], dtype)
    assert_same_bits(way(tx, jnp.zeros(5), tx.init(special), special)[0], special)
    params = (jnp.linspace(0, 1, 4097) * top).astype(dtype)
    grads = np.float32(wide(params) - top * 1.003)
    assert np.isfinite(wide(way(tx, grads, tx.init(params), params)[0])).all()


@each_dtype
def test_steps_of_any_size_are_unbiased(dtype):
    sizes = jnp.logspace(-5, 0.5, 12)[:, None]
    tx, params = aj.sgd(1.0), jnp.full((12, 2**16), 0.7, dtype)
    new, _ = aj.step(tx, jnp.broadcast_to(sizes, params.shape), tx.init(params), params)
    moved, ulp = wide(params) - wide(new), float(jnp.finfo(dtype).eps)
    np.testing.assert_allclose(moved.mean(1), sizes[:, 0], rtol=ulp / 2, atol=ulp / 256)


@pytest.mark.parametrize("rounding", ["stochastic", "compensated", "nearest"])
def test_derivatives_pass_through_rounding(rounding):
    def total(lr):
        tx, params = aj.sgd(lr, rounding=rounding), jnp.ones(8, jnp.bfloat16)
        return aj.step(tx, params, tx.init(params), params)[0].astype("float32").sum()

    assert jax.grad(total)(0.25) == -8
    assert jax.grad(total)(1e-6) == -8
