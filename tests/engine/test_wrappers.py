import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import adamw_jax as aj
from tests.helpers import (
    assert_same_bits,
    assert_same_run,
    at,
    each_way,
    random_tree,
    repeat,
    run,
    stock,
    wide,
)

PARAMS, GRADS = random_tree(0), random_tree(1, steps=8)


@each_way
def test_selectors_and_static_functions_survive_inject_hyperparams(way):
    expected = run(aj.adamw(0.1), PARAMS, GRADS)[0]
    for static, mask in [((), aj.matrices), ((), ~aj.select("*bias")), ("mask", aj.matrices.tree)]:
        tx = optax.inject_hyperparams(aj.adamw, static)(0.1, mask=mask)
        assert_same_run(run(tx, PARAMS, GRADS, way)[0], expected)


def test_a_function_taken_for_a_schedule_is_an_error():
    tx = optax.inject_hyperparams(aj.adamw)(
        0.1, mask=lambda p: jax.tree.map(lambda x: x.ndim > 1, p)
    )
    with pytest.raises(TypeError, match="static_args"):
        tx.init(PARAMS)


def test_sixteen_bit_betas_are_refused():
    params, grads = random_tree(0, "bfloat16"), random_tree(1, "bfloat16", steps=3)
    with pytest.raises(ValueError, match=r"hyperparam_dtype=jnp\.float32"):
        optax.inject_hyperparams(aj.adamw)(0.1, b2=0.999).init(params)
    tx = optax.inject_hyperparams(aj.adamw, hyperparam_dtype=jnp.float32)(0.1, b2=0.999)
    assert_same_run(
        run(tx, params, grads)[0], run(aj.adamw(0.1, b2=0.999), params, grads, stock)[0]
    )


def test_an_injected_rate_can_be_read_and_set():
    tx = optax.inject_hyperparams(aj.adamw)(0.1)
    state = optax.tree.set(tx.init(PARAMS), learning_rate=jnp.float32(0.5))
    assert optax.tree.get(state, "learning_rate") == 0.5
    assert aj.metrics(aj.step(tx, PARAMS, state, PARAMS)[1])["learning_rate"] == 0.5


def test_under_accumulation_a_schedule_counts_whole_steps():
    tx = aj.adamw(aj.warmup_cosine(0.1, 4, warmup_steps=2), clip_norm=1.0)
    means = jax.tree.map(lambda g: g.reshape(4, 2, *g.shape[1:]).mean(1), GRADS)
    assert_same_run(
        run(optax.MultiSteps(tx, 2), PARAMS, GRADS, stock)[0], run(tx, PARAMS, means)[0]
    )


def test_a_nan_micro_batch_is_survived_with_the_recipe_and_visible_without():
    grads = jax.tree.map(lambda g: g.at[2].set(np.nan), random_tree(1, steps=220))
    inner = aj.adamw(0.01, clip_norm=1.0)
    guarded = optax.MultiSteps(inner, 2, should_skip_update_fn=optax.skip_not_finite)
    params, state = run(guarded, PARAMS, grads)
    chex.assert_tree_all_finite(params)
    assert aj.metrics(state)["step"] == 109
    assert np.isnan(run(optax.MultiSteps(inner, 2), PARAMS, grads)[0]["dense"]["kernel"]).all()


def test_partition_may_hide_what_a_pattern_matches():
    tx = aj.adamw(0.1, mask=aj.select("*kernel", "*embedding"))
    split = optax.partition({"a": tx, "b": tx}, {"embed": "a", "dense": "b"})
    (ours, state), (whole, whole_state) = run(split, PARAMS, GRADS), run(tx, PARAMS, GRADS)
    assert_same_run((ours, aj.get_moments(state)), (whole, aj.get_moments(whole_state)))


def test_metrics_are_those_that_the_chain_has():
    tx = aj.adamw(aj.warmup_cosine(1.0, 100, warmup_steps=10), clip_norm=1.0)
    norm = optax.tree.norm(at(GRADS, -1))
    expected = {"step": 8, "learning_rate": 0.8, "grad_norm": float(norm), "skipped_steps": 0}
    state = run(tx, PARAMS, GRADS)[1]
    for found in (aj.metrics(state), jax.jit(aj.metrics)(state)):
        assert jax.tree.map(float, found) == pytest.approx(expected)
    assert set(aj.metrics(run(aj.adamw(0.1), PARAMS, GRADS)[1])) == {"step", "learning_rate"}
    assert set(aj.metrics(aj.scale_by_adam().init(PARAMS))) == {"step"}


@pytest.mark.parametrize("factory", [aj.adam, aj.adam_l2, aj.sgd])
def test_the_whole_family_can_be_injected(factory):
    injected = optax.inject_hyperparams(factory)(0.1, clip_norm=1.0)
    assert_same_run(
        run(injected, PARAMS, GRADS)[0], run(factory(0.1, clip_norm=1.0), PARAMS, GRADS)[0]
    )


@each_way
def test_also_where_a_wrapper_hides_the_rounding(way):
    hidden = optax.inject_hyperparams(aj.adam, hyperparam_dtype=jnp.float32)(1e-3)
    ones = jnp.ones((128, 128), jnp.bfloat16)
    params, _ = repeat(aj.chain(hidden, optax.scale(0.1)), ones, ones, 200, way)
    assert 1 - wide(params).mean() == pytest.approx(0.02, rel=0.03)


def test_metrics_come_from_the_adam_inside_a_chain():
    tx = aj.chain(optax.inject_hyperparams(aj.adamw)(0.5, clip_norm=1.0), optax.scale(1.0))
    state = run(tx, PARAMS, jax.tree.map(lambda g: g.at[2].set(np.nan), GRADS))[1]
    norm = float(optax.tree.norm(at(GRADS, -1)))
    expected = {"step": 7, "learning_rate": 0.5, "grad_norm": norm, "skipped_steps": 1}
    for found in (aj.metrics(state), jax.jit(aj.metrics)(state)):
        assert jax.tree.map(float, found) == pytest.approx(expected)


@pytest.mark.parametrize(
    "tx",
    [
        aj.chain(optax.inject_hyperparams(aj.adamw)(0.1), optax.scale(1.0)),
        optax.chain(aj.chain(aj.scale_by_adam()), aj.add_decayed_weights(), aj.scale_by_lr(0.1)),
    ],
    ids=["a wrapper in a chain", "a chain in a chain"],
)
@each_way
def test_a_missing_gradient_stays_missing_through_nested_chains(tx, way):
    params, state = run(tx, PARAMS, GRADS)
    new, new_state = way(tx, PARAMS | {"dense": None}, state, params)
    assert_same_bits(new["dense"], params["dense"])
    assert_same_bits(aj.get_moments(new_state).mu["dense"], aj.get_moments(state).mu["dense"])


def test_a_leading_member_may_sum_per_example_gradients():
    members = optax.contrib.differentially_private_aggregate(1.0, 0.1, 0), aj.adamw(0.1)
    ours, theirs = (
        aj.step(tx, GRADS, tx.init(PARAMS), PARAMS)[0]
        for tx in (aj.chain(*members), optax.chain(*members))
    )
    assert_same_run(ours, theirs)
    for tx in (aj.chain(optax.scale(1.0), aj.adamw(0.1)), aj.chain(optax.scale(1.0))):
        with pytest.raises(ValueError, match="Average per-example"):
            aj.step(tx, GRADS, tx.init(PARAMS), PARAMS)


def test_the_count_can_be_set_to_a_python_number():
    tx = aj.adamw(optax.linear_schedule(0.0, 1.0, 10))
    state = tx.update(PARAMS, optax.tree.set(tx.init(PARAMS), count=5), PARAMS)[1]
    assert (state.count, state.last_lr) == (6, 0.5)


def test_a_member_may_branch_on_a_python_flag():
    def update(updates, state, params, *, double):
        return optax.tree.scale(2 if double else 1, updates), state

    tx = aj.chain(aj.sgd(1.0), optax.GradientTransformationExtraArgs(lambda _: (), update))
    assert aj.step(tx, 1.0, tx.init(5.0), 5.0, double=True)[0] == 3
