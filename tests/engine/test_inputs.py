"""Awkward and bad input."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import adamw_jax as aj
from tests.helpers import (
    MOMENTS,
    assert_same_bits,
    each_format,
    each_way,
    random_tree,
    repeat,
    stock,
)

ONES = {"w": jnp.ones((4, 4))}


def scaled(tree, factor):
    return jax.tree.map(lambda x: x * factor, tree)


@pytest.mark.parametrize("b2", [0.99999, jnp.float32(0.99999)], ids=["python", "array"])
def test_bias_correction_is_precise(b2):
    tx = aj.scale_by_adam(b2=b2, eps=0.0)
    np.testing.assert_allclose(tx.update(ONES, tx.init(ONES))[0]["w"], 1, rtol=1e-6)


@pytest.mark.parametrize("chain", [aj.chain, optax.chain])
@each_way
def test_a_leaf_without_a_gradient_stays_as_it_is(chain, way):
    tx = chain(
        aj.clip_by_global_norm(1.0),
        aj.scale_by_adam(),
        aj.add_decayed_weights(),
        aj.scale_by_lr(0.1),
    )
    params, state = way(tx, random_tree(1), tx.init(random_tree()), random_tree())
    grads = random_tree(2) | {"dense": None}
    new, new_state = way(tx, grads, state, params)
    assert_same_bits(new["dense"], params["dense"])
    assert_same_bits(aj.get_moments(new_state).nu["dense"], aj.get_moments(state).nu["dense"])
    assert not np.any(tx.update(grads, state, params)[0]["dense"]["kernel"])
    assert np.all(new["embed"]["embedding"] != params["embed"]["embedding"])


@pytest.mark.parametrize("zero", [jnp.zeros((2, 2), int), np.zeros((2, 2), jax.dtypes.float0)])
@each_way
def test_integers_and_bools_have_no_state_and_never_change(zero, way):
    fixed = {"n": jnp.full((2, 2), 2**30 + 1), "flag": jnp.eye(2, dtype=bool)}
    tx, params = aj.adamw(0.1, mask=None, clip_norm=1.0), ONES | fixed
    state = tx.init(params)
    for _ in range(10):
        params, state = way(tx, ONES | {"n": zero, "flag": zero}, state, params)
    assert_same_bits({name: params[name] for name in fixed}, fixed)
    assert len(jax.tree.leaves(state.mu)) == 1


def test_step_leaves_keys_alone():
    tx, params = aj.adamw(0.1), ONES | {"key": jax.random.key(3)}
    grads = jax.grad(lambda p: p["w"].sum(), allow_int=True)(params)
    assert aj.step(tx, grads, tx.init(params), params)[0]["key"] == params["key"]


@pytest.mark.parametrize("size", [1e20, 3e38])
@pytest.mark.parametrize("moments", MOMENTS)
def test_a_huge_gradient_is_survived(size, moments, backend):
    tx = aj.adamw(1e-3, weight_decay=0.0, moments=moments)
    params, state = aj.step(tx, scaled(ONES, size), tx.init(ONES), ONES)
    np.testing.assert_allclose(params["w"], 0.999, rtol=1e-6)
    chex.assert_tree_all_finite(aj.get_moments(state))
    before, state = repeat(tx, params, ONES, 3000, state=state)
    after, _ = repeat(tx, before, ONES, 200, state=state)
    np.testing.assert_allclose(np.mean(before["w"] - after["w"]), 0.2, rtol=0.1)


def test_a_huge_gradient_is_clipped_and_not_skipped(backend):
    tx = aj.chain(aj.clip_by_global_norm(2.0))
    updates, state = tx.update(scaled(ONES, 1e30), tx.init(ONES), ONES)
    np.testing.assert_allclose(updates["w"], 0.5, rtol=1e-6)
    np.testing.assert_allclose(aj.metrics(state)["grad_norm"], 4e30, rtol=1e-6)


@each_format
@each_way
def test_a_non_finite_step_is_skipped_whole_and_counted(dtype, options, way):
    tx = aj.adamw(aj.warmup_cosine(0.1, 500), clip_norm=1.0, **options)
    grads = random_tree(1, dtype)
    params, state = way(tx, grads, tx.init(grads), random_tree(0, dtype))
    for bad in (np.nan, np.inf):
        grads["dense"]["bias"] = grads["dense"]["bias"].at[3].set(bad)
        new, new_state = way(tx, grads, state, params)
        assert_same_bits(new, params)
        counters = {f: getattr(state, f) for f in ("skipped", "skipped_in_a_row", "grad_norm")}
        assert_same_bits(new_state._replace(**counters), state)
        chex.assert_tree_all_finite(new_state)
        assert aj.metrics(new_state)["skipped_steps"] == 1
        assert np.isnan(aj.metrics(new_state)["grad_norm"])


def test_a_skip_holds_back_members_before_and_after_the_verdict():
    members = optax.ema(0.5), aj.scale_by_adam(), aj.clip_by_global_norm(1.0), aj.scale_by_lr(0.1)
    tx = aj.chain(*members, optax.trace(0.9))
    params, state = aj.step(tx, ONES, tx.init(ONES), ONES)
    for way in (aj.step, stock):
        new, after = way(tx, scaled(ONES, np.nan), state, params)
        assert_same_bits((new, after.mu, after.others), (params, state.mu, state.others))


def test_a_dead_run_shows_after_100_skips_and_a_good_step_resets_that():
    tx, nans = aj.adamw(0.1, skip_nonfinite=True), scaled(ONES, np.nan)
    params, state = repeat(tx, ONES, nans, 100)
    assert_same_bits(params, ONES)
    assert np.isnan(aj.step(tx, nans, state, params)[0]["w"]).all()
    params, state = aj.step(tx, ONES, state, params)
    chex.assert_tree_all_finite(aj.step(tx, nans, state, params)[0])


@pytest.mark.parametrize("options", [{}, {"clip_norm": 1.0, "skip_nonfinite": False}])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_without_skipping_a_non_finite_gradient_gives_nan(options, bad):
    tx = aj.adamw(0.1, **options)
    assert np.isnan(aj.step(tx, scaled(ONES, bad), tx.init(ONES), ONES)[0]["w"]).all()


@pytest.mark.parametrize(
    ("name", "value"),
    [("b2", 1), ("b1", 1.5), ("b1", -0.1), ("clip_norm", -1.0), ("clip_norm", 0), ("eps_root", -1)]
    + [(name, x) for name in ("learning_rate", "weight_decay", "eps") for x in (-0.1, np.nan)]
    + [("moments", "int8"), ("rounding", "up"), ("learning_rate", np.inf)],
)
def test_a_bad_hyperparameter_is_named_at_construction(name, value):
    with pytest.raises(ValueError, match=f"{name}.*{value}"):
        aj.adamw(**{"learning_rate": 0.1, name: value})


@pytest.mark.parametrize(
    "options", [{"eps": "1e-8"}, {"b1": lambda t: 0.9}, {"seed": 0.5}, {"groups": [{"lr": 1}]}]
)
def test_a_hyperparameter_of_the_wrong_type_is_named(options):
    with pytest.raises(TypeError, match=next(iter(options))):
        aj.adamw(0.1, **options)


@pytest.mark.parametrize(
    ("grads", "message"),
    [
        ({"w": jnp.ones(4)}, r"'w' has shape \(4,\).*\(4, 4\)"),
        ({"v": ONES["w"]}, "'w' is missing from the gradients"),
        (ONES | {"extra": ONES["w"]}, "'extra' is in the gradients"),
        ((1.0, ONES), "'w' is missing from the gradients"),
    ],
)
@each_way
def test_gradients_that_do_not_fit_are_named(grads, message, way):
    tx = aj.adamw(0.1)
    with pytest.raises(ValueError, match=message):
        way(tx, grads, tx.init(ONES), ONES)


def test_params_are_required_just_where_they_are_needed():
    half = {"w": ONES["w"].astype(jnp.bfloat16)}
    in_two = optax.chain(aj.scale_by_adam(), aj.scale_by_lr(0.1))
    for tx, params in [(aj.adamw(0.1), ONES), (aj.adam(0.1), half), (in_two, half)]:
        with pytest.raises(ValueError, match=r"without params.*update\(grads, state, params\)"):
            tx.update(ONES, tx.init(params))
    for tx in (aj.adam(0.1), in_two):
        np.testing.assert_allclose(tx.update(ONES, tx.init(ONES))[0]["w"], -0.1, rtol=1e-6)


def test_a_failed_step_does_not_consume_donated_arrays():
    tx, params = aj.adamw(0.1), random_tree()
    state = tx.init(params)
    with pytest.raises(ValueError, match="missing from the gradients"):
        aj.step(tx, ONES, state, params, donate=True)
    with pytest.raises(ValueError, match=r"order is \(grads, state, params\)"):
        aj.step(tx, params, params, state, donate=True)
    assert not any(x.is_deleted() for x in jax.tree.leaves((params, state)))


def test_float8_weights_are_refused_unless_frozen():
    params = ONES | {"q": jnp.ones((2, 2), jnp.float8_e4m3fn)}
    with pytest.raises(TypeError, match="'q' has dtype float8"):
        aj.adamw(0.1).init(params)
    tx = aj.adamw(0.1, groups=[aj.Group("q", frozen=True)])
    assert_same_bits(stock(tx, params, tx.init(params), params)[0]["q"], params["q"])
