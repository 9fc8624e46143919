"""A run that moves to other betas keeps the size of its steps, or is refused."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import adamw_jax as aj
from tests.helpers import repeat

PARAMS = {"kernel": jnp.zeros((6, 5)), "bias": jnp.zeros(5)}
GRADS = jax.tree.map(lambda p: p + 0.01, PARAMS)
LR = 1e-3
LABELS = {"kernel": "a", "bias": "b"}


def assert_steps_are_the_rate(tx, state, rtol=1e-3):
    """Under a constant gradient, each of Adam's steps is the learning rate, whatever the betas."""
    for leaf in jax.tree.leaves(aj.step(tx, GRADS, state, PARAMS)[0]):
        np.testing.assert_allclose(leaf, -LR, rtol=rtol)


def state_of(tx, steps=12):
    return repeat(tx, PARAMS, GRADS, steps, way=lambda *a: aj.step(*a, value=1.0))[1]


OLD = {
    "defaults": optax.adamw(LR),
    "both betas": optax.nadam(LR, 0.99, 0.9999),
    "no momentum": optax.adam(LR, 0.0),
    "clipped, warming up": optax.chain(
        optax.clip_by_global_norm(1.0), optax.adamw(optax.linear_schedule(0, LR, 100))
    ),
    "accumulated": optax.MultiSteps(optax.adamw(LR), 3),
    "partitioned": optax.partition({"a": optax.adam(LR), "b": optax.adam(LR, 0.5, 0.9)}, LABELS),
    "needs a value": optax.chain(optax.adam(LR), optax.contrib.reduce_on_plateau()),
    "ours": aj.adamw(LR, b2=0.999, groups=[aj.Group("bias", b1=0.5)]),
}


@pytest.mark.parametrize("old", OLD.values(), ids=OLD)
def test_given_the_old_optimizer_the_steps_keep_their_size(old):
    tx = aj.adamw(LR, groups=[aj.Group("bias", b2=0.99)])
    assert_steps_are_the_rate(tx, aj.from_optax(tx, state_of(old), PARAMS, old))


def test_betas_are_read_exactly_from_a_16_bit_first_moment():
    old, tx = optax.adam(LR, mu_dtype=jnp.bfloat16), aj.adam(LR, b2=0.999)
    saved = state_of(old, 2)
    state = aj.from_optax(tx, saved, PARAMS, old)
    np.testing.assert_array_equal(state.mu["bias"], saved[0].mu["bias"].astype(np.float32))


def test_the_steps_keep_their_size_on_the_way_to_optax():
    old, tx = aj.adamw(LR), optax.adamw(LR)
    assert_steps_are_the_rate(tx, aj.to_optax(tx, state_of(old), PARAMS, old))


def test_injected_betas_need_no_old_optimizer():
    tx = aj.adamw(LR)
    saved = state_of(optax.inject_hyperparams(optax.adam)(LR))
    assert_steps_are_the_rate(tx, aj.from_optax(tx, saved, PARAMS))


@pytest.mark.parametrize(
    "tx",
    [aj.adamw(LR), aj.scale_by_adam(), optax.inject_hyperparams(aj.adam)(LR)],
    ids=["adamw", "a lone transform", "injected"],
)
def test_a_young_run_is_not_moved_to_the_default_b2_unasked(tx):
    with pytest.raises(ValueError, match=r"b2=0.999.* 3.23 times too long.*old_tx"):
        aj.from_optax(tx, state_of(OLD["defaults"], 100), PARAMS)


@pytest.mark.parametrize(
    ("old_b2", "options", "steps"),
    [(0.95, {"b2": 0.95}, 100), (0.999, {}, 4000), (0.999, {}, 0)],
    ids=["b2 is given", "an old run", "no step yet"],
)
def test_the_old_optimizer_is_needed_only_where_b2_is_in_doubt(old_b2, options, steps):
    tx = aj.adamw(LR, **options)
    state = aj.from_optax(tx, state_of(optax.adam(LR, b2=old_b2), steps), PARAMS)
    assert_steps_are_the_rate(tx, state, rtol=0.02)


@pytest.mark.parametrize("name", ["adamax", "yogi", "radam", "adopt"])
def test_a_relative_with_adams_state_is_refused_in_both_directions(name):
    other = getattr(optax, name, None) or getattr(optax.contrib, name)
    other, tx = other(LR), aj.adamw(LR)
    with pytest.raises(ValueError, match="does not step as Adam does"):
        aj.from_optax(tx, other.init(PARAMS), PARAMS, other)
    with pytest.raises(ValueError, match="does not step as Adam does"):
        aj.to_optax(other, tx.init(PARAMS), PARAMS)


def test_an_old_optimizer_that_needs_the_real_shapes_can_have_a_stand_in():
    ones = optax.stateless(lambda updates, _: jax.tree.map(lambda u: u * jnp.ones(5), updates))
    old, tx = optax.chain(optax.adam(LR), ones), aj.adamw(LR)
    saved = state_of(old)
    with pytest.raises(ValueError, match=r"plain optax\.adam"):
        aj.from_optax(tx, saved, PARAMS, old)
    assert_steps_are_the_rate(tx, aj.from_optax(tx, saved, PARAMS, optax.adam(0.1)))


def test_optaxs_float16_moments_are_refused_where_they_would_underflow():
    params = optax.tree.cast(PARAMS, jnp.float16)
    tx = aj.adamw(LR)
    state = aj.step(tx, jax.tree.map(lambda g: g / 100, GRADS), tx.init(params), params)[1]
    with pytest.raises(ValueError, match="would be lost"):
        aj.to_optax(optax.adamw(LR, b2=0.95), state, params)
