"""One table of promises, kept by every optimizer in every format."""

import pickle

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import adamw_jax as aj
from tests.helpers import FORMATS, assert_same_run, at, random_tree, run, stock

GROUPS = [aj.Group("embed/*", frozen=True), aj.Group("*bias", moments="bfloat16", lr_scale=2.0)]
OPTIMIZERS = {
    **{f"adamw {name}": (aj.adamw, dtype, options) for name, (dtype, options) in FORMATS.items()},
    "adamw groups": (aj.adamw, "float32", {"groups": GROUPS}),
    "adamw variants": (aj.adamw, "float32", {"nesterov": True, "amsgrad": True, "eps_root": 1e-4}),
    "adamw mu_dtype": (aj.adamw, "bfloat16", {"mu_dtype": "bfloat16", "rounding": "nearest"}),
    "adam": (aj.adam, "float32", {}),
    "adam_l2": (aj.adam_l2, "float32", {"nesterov": True}),
    "adam_l2 packed16": (aj.adam_l2, "bfloat16", {"moments": "packed16"}),
    "sgd": (aj.sgd, "bfloat16", {"weight_decay": 0.1}),
}
EVERYTHING = {"embed": "a", "dense": "a"}
WRAPPERS = {
    "chain": lambda build: optax.chain(optax.identity(), build(0.01)),
    "MultiSteps": lambda build: optax.MultiSteps(build(0.01), 1),
    "inject_hyperparams": lambda build: optax.inject_hyperparams(build, hyperparam_dtype="float32")(
        0.01
    ),
    "apply_if_finite": lambda build: optax.apply_if_finite(build(0.01), 3),
    "masked": lambda build: optax.masked(build(0.01), {"embed": True, "dense": True}),
    "partition": lambda build: optax.partition({"a": build(0.01), "b": build(1.0)}, EVERYTHING),
}


@pytest.fixture(params=OPTIMIZERS, scope="module")
def case(request):
    factory, dtype, options = OPTIMIZERS[request.param]

    def build(learning_rate):
        return factory(learning_rate, clip_norm=1.0, **options)

    params, grads = random_tree(0, dtype), random_tree(1, dtype, steps=3)
    return build, params, grads, run(build(0.01), params, grads, stock)


def test_types_are_stable_and_strict_and_nothing_compiles_twice(case):
    build, params, grads, _ = case
    tx, traces = build(aj.warmup_cosine(0.01, 100)), []
    first = at(grads, 0)

    @jax.jit
    def both_ways(params, state):
        traces.append(None)
        return stock(tx, first, *aj.step(tx, first, state, params)[::-1])

    with (
        jax.numpy_dtype_promotion("strict"),
        jax.numpy_rank_promotion("raise"),
        jax.checking_leaks(),
    ):
        start = params, tx.init(params)
        end = both_ways(*both_ways(*start))
    assert len(traces) == 1
    chex.assert_trees_all_equal_shapes_and_dtypes(start, end)


def test_init_needs_only_shapes(case):
    build, params, _, (_, state) = case
    shapes = jax.eval_shape(lambda: params)
    chex.assert_trees_all_equal_shapes_and_dtypes(jax.eval_shape(build(0.1).init, shapes), state)


def test_the_state_pickles(case):
    state = case[3][1]
    chex.assert_trees_all_equal(pickle.loads(pickle.dumps(state)), state)


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_wrapper_changes_nothing(case, wrapper):
    build, params, grads, (expected, _) = case

    def with_extra_argument(tx, grads, state, params):
        return aj.step(tx, grads, state, params, value=jnp.float32(1))

    result, state = run(WRAPPERS[wrapper](build), params, grads, with_extra_argument)
    assert_same_run(result, expected)
    assert aj.metrics(state)["step"] == 3


def test_optax_tree_utilities_work(case):
    build, _, _, (_, state) = case
    tx = build(aj.warmup_cosine(0.01, 100))
    assert optax.tree.get(state, "count") == 3
    assert optax.tree.set(state, count=jnp.int32(7)).count == 7
    kinds = optax.tree.map_params(tx, np.ndim, state, transform_non_params=lambda _: 0)
    assert kinds == jax.tree.map(np.ndim, state)
