import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import adamw_jax as aj
from tests import helpers
from tests.helpers import assert_same_bits, assert_same_run, at, each_way, random_tree, run, wide

PARAMS, GRADS = random_tree(0), random_tree(1, steps=12)


def weighted(way):
    return lambda tx, inputs, state, params: way(tx, inputs[0], state, params, weight=inputs[1])


@each_way
def test_micro_batches_of_unequal_sizes_are_one_step_on_the_whole_batch(way):
    rng, sizes = np.random.default_rng(0), np.array([5, 0, 1, 9, 2, 2, 7, 1])
    tokens = [rng.standard_normal((n, 4, 4)) for n in sizes]  # A gradient for each token.
    means = np.float32([t.mean(0) if len(t) else np.full((4, 4), np.nan) for t in tokens])
    wholes = np.stack([np.concatenate(tokens[k : k + 4]).mean(0) for k in (0, 4)])
    tx, params = aj.adamw(lambda t: 0.1 * (t + 1), eps=0.1, clip_norm=1.0), jnp.ones((4, 4))
    found, state = run(aj.accumulate(tx, 4), params, (means, sizes), weighted(way))
    exact = helpers.reference(params, wholes, lambda t: 0.1 * (t + 1), 0.1, eps=0.1, clip=1.0)
    assert_same_run(found, exact)
    assert [aj.metrics(state)[key] for key in ("step", "micro_step")] == [2, 0]


def test_a_non_finite_micro_batch_costs_its_window_and_an_empty_window_is_no_step():
    tx, grads = aj.adamw(0.1, clip_norm=1.0), jax.tree.map(lambda g: g.at[4].set(np.nan), GRADS)
    weights = np.repeat([1, 1, 0, 1], 3)
    params, state = run(aj.accumulate(tx, 3), PARAMS, (grads, weights), weighted(aj.step))
    means = jax.tree.map(lambda g: g.reshape(4, 3, *g.shape[1:]).mean(1)[::3], GRADS)
    assert_same_run(params, run(tx, PARAMS, means)[0])
    assert aj.metrics(state)["skipped_steps"] == 1


def test_a_bfloat16_mean_is_unbiased():
    tx, zeros = aj.accumulate(aj.sgd(1.0), 1000, dtype="bfloat16"), jnp.zeros((64, 64))
    grads = jnp.linspace(1, 2, 1000)[:, None, None] + zeros
    assert wide(run(tx, zeros, grads)[0]).mean() == pytest.approx(-1.5, rel=0.005)


@each_way
def test_any_optimizer_steps_bfloat16_weights(way):
    tx, ones = aj.accumulate(optax.adam(1e-4), 2), jnp.ones((96, 96), "bfloat16")
    params, state = helpers.repeat(tx, ones, ones, 1000, way)
    assert wide(params).mean() == pytest.approx(0.95, abs=1e-3) and aj.metrics(state)["step"] == 500


def test_a_missing_gradient_counts_as_zero_unless_it_is_always_missing():
    tx = aj.accumulate(aj.sgd(1.0, 0.5, groups=[aj.Group("frozen", frozen=True)]), 2)
    params = dict.fromkeys(("early", "late", "never", "frozen"), jnp.ones((2, 2)))
    state, nothing = tx.init(params), dict.fromkeys(params)
    assert len(jax.tree.leaves(state.accumulated)) == 3
    for name in ("early", "late"):
        params, state = aj.step(tx, nothing | {name: jnp.ones((2, 2))}, state, params)
    assert jax.tree.map(jnp.mean, params) == {"early": 0, "late": 0, "never": 1, "frozen": 1}


def test_the_optimizer_gets_the_windows_mean_loss():
    tx = aj.accumulate(aj.chain(aj.skip_spikes(), aj.sgd(0.1)), 2)
    state = tx.init(PARAMS)
    for loss, weight in [(1.0, 3), (5.0, 1)]:
        _, state = aj.step(tx, PARAMS, state, PARAMS, loss=loss, weight=weight)
    assert state.others[0].recent_losses[0] == 2


def test_weights_rest_within_a_window():
    params, state = run(aj.accumulate(aj.adamw(0.1), 4), PARAMS, at(GRADS, slice(3)))
    assert_same_bits(params, PARAMS)
    assert aj.metrics(state)["micro_step"] == 3


def test_a_missing_gradient_needs_the_params():
    tx = aj.accumulate(aj.sgd(1.0), 2)
    with pytest.raises(ValueError, match=r"without params.*'b'"):
        tx.update({"a": 1.0, "b": None}, tx.init({"a": 1.0, "b": 1.0}))
