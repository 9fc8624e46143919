"""`step` under JAX's transformations."""

import concurrent.futures
import gc
import weakref

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import adamw_jax as aj
from tests import helpers
from tests.helpers import assert_same_run, at, each_format, each_way, random_tree, run, stock

PARAMS, GRADS = random_tree(0), random_tree(1, steps=3)


@each_format
def test_vmap_over_models_and_over_learning_rates(dtype, options):
    def train(lr, params):
        return run(aj.adamw(lr, clip_norm=1.0, **options), params, random_tree(1, dtype, 3))

    rates, models = jnp.array([0.1, 0.01]), random_tree(0, dtype, steps=2)
    over_rates = jax.vmap(train, (0, None))(rates, at(models, 1))
    over_models = jax.vmap(train, (None, 0))(0.01, models)
    for result in (over_rates, over_models):
        assert_same_run(at(result, 1), train(0.01, at(models, 1)))


@each_way
@pytest.mark.parametrize("name", ["learning_rate", "weight_decay", "b1", "b2", "clip"])
def test_derivatives_through_steps_are_optaxs(name, way):
    def final(value, ours):
        h = {
            "learning_rate": 0.1,
            "weight_decay": 0.1,
            "b1": 0.9,
            "b2": 0.9,
            "clip": 2.0,
            "eps": 0.01,
        }
        h[name] = value
        clip = h.pop("clip")
        if ours:
            tx = aj.adamw(**h, clip_norm=clip, mask=None)
        else:
            tx = optax.chain(optax.clip_by_global_norm(clip), optax.adamw(**h))
        return optax.tree.norm(run(tx, PARAMS, GRADS, way if ours else stock)[0])

    np.testing.assert_allclose(jax.grad(final)(0.5, True), jax.grad(final)(0.5, False), rtol=1e-3)


def test_the_derivative_by_the_learning_rate_is_finite_at_zero_gradients():
    def final(lr):
        tx, ones = aj.adamw(lr, clip_norm=1.0), jnp.ones((2, 2))
        return aj.step(tx, 0 * ones, tx.init(ones), ones)[0].sum()

    assert jax.grad(final)(0.1) == pytest.approx(-0.4)


@each_format
@each_way
def test_exports_for_every_platform_with_no_custom_call(dtype, options, way):
    tx, params = aj.adamw(0.01, clip_norm=1.0, **options), random_tree(0, dtype)
    args, function = (params, tx.init(params), params), jax.jit(lambda *args: way(tx, *args))
    for platforms in (["tpu"], ["cuda"], ["cpu"], ["cpu", "cuda", "tpu"]):
        exported = jax.export.export(function, platforms=platforms)(*args)
        assert "stablehlo.custom_call" not in exported.mlir_module()
    assert_same_run(exported.call(*args), function(*args))


def test_an_exported_step_survives_serialisation():
    tx, params = aj.adamw(0.01, groups=[aj.Group("*bias", frozen=True)]), random_tree(0)
    args, function = (params, tx.init(params), params), jax.jit(lambda *args: aj.step(tx, *args))
    restored = jax.export.deserialize(jax.export.export(function)(*args).serialize())
    assert_same_run(restored.call(*args), function(*args))


def test_the_persistent_cache_serves_a_new_process(tmp_path):
    script = """
import jax, jax.numpy as jnp, adamw_jax as aj
hits = []
tx, p = aj.adamw(0.5, clip_norm=1.0), jnp.ones((9, 9))
state = tx.init(p)
jax.monitoring.register_event_listener(lambda name, **_: hits.append("cache_hits" in name))
p, _ = aj.step(tx, p, state, p)
print(any(hits), round(float(p[0, 0]), 4))
"""
    env = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    outputs = [helpers.python("-c", script, **env).stdout.strip() for _ in range(2)]
    assert outputs == ["False 0.45", "True 0.45"]


@each_way
def test_inputs_that_are_not_donated_are_untouched(way):
    tx = aj.adamw(0.1)
    args = (at(GRADS, 0), *run(tx, PARAMS, GRADS)[::-1])
    before = jax.tree.map(np.array, args)
    for function in (lambda *a: way(tx, *a), jax.jit(lambda *a: way(tx, *a))):
        jax.block_until_ready(function(*args))
        helpers.assert_same_bits(args, before)


def test_donation_is_in_place():
    tx, params = aj.adamw(0.1), jax.tree.map(jnp.copy, PARAMS)
    state = tx.init(params)
    expected = jax.block_until_ready(aj.step(tx, PARAMS, state, params))
    addresses = [x.unsafe_buffer_pointer() for x in jax.tree.leaves((params, state.mu, state.nu))]
    new, state = aj.step(tx, PARAMS, state, params, donate=True)
    assert [
        x.unsafe_buffer_pointer() for x in jax.tree.leaves((new, state.mu, state.nu))
    ] == addresses
    helpers.assert_same_bits((new, state), expected)


def test_any_transformation_works_and_gets_the_extra_arguments():
    def loss(params):
        return optax.tree.norm(params, squared=True)

    value, grads = jax.value_and_grad(loss)(PARAMS)
    for tx in (optax.lbfgs(), aj.chain(optax.lbfgs())):
        new, _ = aj.step(tx, grads, tx.init(PARAMS), PARAMS, value=value, grad=grads, value_fn=loss)
        assert loss(new) < 0.95 * value


def test_extra_arguments_may_mix_arrays_and_strings():
    def update(grads, state, params, *, batch):
        return optax.tree.scale(batch["x"] * len(batch["tags"][0]), grads), state

    tx = optax.GradientTransformationExtraArgs(lambda _: (), update)
    assert aj.step(tx, 1.0, (), 0.0, batch={"x": jnp.float32(2), "tags": ["abc"]})[0] == 6


def test_it_works_with_jit_disabled():
    tx = aj.adamw(0.1, clip_norm=1.0)
    with jax.disable_jit():
        result = aj.step(tx, PARAMS, tx.init(PARAMS), PARAMS)
    assert_same_run(result, aj.step(tx, PARAMS, tx.init(PARAMS), PARAMS))


def test_an_optimizer_is_freed_with_its_programs():
    tx = aj.adamw(0.1)
    aj.step(tx, PARAMS, tx.init(PARAMS), PARAMS)
    alive = weakref.ref(tx.update.__self__)
    del tx
    gc.collect()
    assert alive() is None


def test_steps_from_several_threads_are_right():
    start = random_tree(0, "bfloat16", shapes=(700, 700))

    def train(seed):
        tx = aj.adamw(0.01, clip_norm=1.0, moments="packed16", nesterov=seed % 2 == 0, seed=seed)
        params, state = jnp.copy(start), tx.init(start)
        for _ in range(50):
            params, state = aj.step(tx, start, state, params, donate=True)
        return jax.block_until_ready(params)

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        together = list(pool.map(train, range(4)))
    chex.assert_trees_all_equal(together, list(map(train, range(4))))
