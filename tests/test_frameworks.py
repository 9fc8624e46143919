"""Flax, Equinox and Haiku."""

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.core import freeze
from flax.training import train_state

import adamw_jax as aj
import adamw_jax.linen
from adamw_jax.nnx import Optimizer
from tests import helpers
from tests.helpers import assert_same_run, each_format, each_way, random_tree, run

X = jnp.ones((2, 4))


def decayed_ranks(params, way=aj.step, **options):
    """The ranks of the leaves that a step with a zero gradient changes, and of the others."""
    params = jax.tree.map(jnp.ones_like, params)
    tx = aj.adamw(0.1, **options)
    new, _ = way(tx, jax.tree.map(jnp.zeros_like, params), tx.init(params), params)
    leaves = jax.tree.leaves(new)
    return [sorted(x.ndim for x in leaves if np.all(x < 1) == flag) for flag in (True, False)]


@each_format
def test_both_train_states_give_the_numbers_of_step(dtype, options):
    tx = aj.adamw(0.01, clip_norm=1.0, **options)
    params, grads = random_tree(0, dtype), random_tree(1, dtype, steps=5)
    for cls, way in [
        (train_state.TrainState, helpers.stock),
        (adamw_jax.linen.TrainState, aj.step),
    ]:
        state = cls.create(apply_fn=None, params=params, tx=tx)
        state, _ = jax.lax.scan(lambda s, g: (s.apply_gradients(grads=g), None), state, grads)
        assert state.step == 5
        assert_same_run(state.params, run(tx, params, grads, way)[0])


def test_our_train_state_overwrites_fp8_scales_as_flaxs_does():
    params, grads = ({"params": random_tree(i), "_overwrite_with_gradient": X * i} for i in (0, 1))
    results = [
        cls.create(apply_fn=None, params=params, tx=aj.adamw(0.1))
        .apply_gradients(grads=grads)
        .params
        for cls in (train_state.TrainState, adamw_jax.linen.TrainState)
    ]
    assert_same_run(*results)


class Layer(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        boxed = nn.with_partitioning(nn.initializers.ones, (None,))
        x = nn.MultiHeadDotProductAttention(2)(nn.LayerNorm(scale_init=boxed)(x))
        return nn.Dense(4, bias_init=boxed)(x), None


@each_way
def test_scanned_and_boxed_linen_parameters(way):
    scan = nn.scan(
        Layer,
        variable_axes={"params": 0},
        split_rngs={"params": True},
        length=3,
        metadata_params={nn.PARTITION_NAME: None},
    )
    params = scan().init(jax.random.key(0), X, None)
    expected = [[3, 4, 4, 4, 4], [2, 2, 2, 2, 3, 3, 3]]
    assert decayed_ranks(params, way) == expected
    assert decayed_ranks(freeze(params), way, mask=~aj.select("*/bias", "*/scale")) == expected


def test_a_dict_mask_fits_a_frozen_dict():
    mask = {"embed": False, "dense": {"kernel": False, "bias": True}}
    assert decayed_ranks(freeze(random_tree()), mask=mask) == [[1], [2, 2]]


def nnx_model(dtype="float32"):
    @nnx.vmap
    def stack(key):
        rngs = nnx.Rngs(key)
        return nnx.Dict(
            linear=nnx.Linear(4, 4, rngs=rngs, param_dtype=dtype),
            norm=nnx.LayerNorm(4, rngs=rngs, param_dtype=dtype),
        )

    return stack(jax.random.split(jax.random.key(0), 3))


def test_nnx_states_and_masks():
    params = nnx.state(nnx_model(), nnx.Param)
    masks = aj.matrices, ~aj.select("*/bias", "norm/*"), jax.tree.map(lambda x: x.ndim == 3, params)
    for mask in masks:
        assert decayed_ranks(params, mask=mask) == [[3], [2, 2, 2]]
        assert decayed_ranks(nnx.as_pure(params), mask=mask) == [[3], [2, 2, 2]]


def test_a_live_nnx_run_moves_in_from_optax():
    model, tx = nnx_model(), aj.adam(0.01, b2=0.999)
    grads = jax.tree.map(lambda x: x + 1, nnx.state(model, nnx.Param))
    old = nnx.Optimizer(model, optax.adam(0.01), wrt=nnx.Param)
    old.update(model, jax.tree.map(jnp.sin, grads))
    moved = nnx.clone(model)
    new = Optimizer(moved, tx, wrt=nnx.Param)
    state = aj.from_optax(tx, old.opt_state, nnx.state(moved, nnx.Param))
    nnx.update(new.opt_state, nnx.state(state))
    old.update(model, grads)
    nnx.jit(Optimizer.update)(new, moved, grads)
    assert_same_run(nnx.state(moved), nnx.state(model))


@each_format
def test_both_nnx_optimizers_give_the_numbers_of_step(dtype, options):
    params = nnx.state(nnx_model(dtype), nnx.Param)
    grads = jax.tree.map(lambda x: jnp.stack([x + 1] * 3), params)
    mask, groups = jax.tree.map(lambda x: x.ndim == 3, params), [aj.Group("norm/bias", frozen=True)]
    tx = aj.adamw(0.01, clip_norm=1.0, mask=mask, groups=groups, **options)
    expected, state = run(tx, params, grads)
    for cls in (nnx.Optimizer, Optimizer):
        model = nnx_model(dtype)
        optimizer, update = cls(model, tx, wrt=nnx.Param), nnx.jit(cls.update)
        for i in range(3):
            update(optimizer, model, helpers.at(grads, i))
        assert optimizer.step[...] == aj.metrics(optimizer.opt_state)["step"] == 3
        assert_same_run(nnx.state(model, nnx.Param), expected)
        assert_same_run(aj.get_moments(optimizer.opt_state), aj.get_moments(state))


@each_way
def test_equinox_also_stacked_in_an_unnamed_list(way):
    def layers(key):
        norms = eqx.nn.LayerNorm(4), eqx.nn.RMSNorm(4, use_bias=False)
        return eqx.nn.Sequential([eqx.nn.Linear(4, 4, key=key), eqx.nn.Lambda(jnp.tanh), *norms])

    key = jax.random.key(0)
    stacked = eqx.filter_vmap(layers)(jax.random.split(key, 3))
    model = {
        "stack": stacked,
        "conv": eqx.nn.Conv2d(2, 3, 3, key=key),
        "mlp": eqx.nn.MLP(2, 1, 4, 1, key=key),
    }
    assert decayed_ranks(eqx.filter(model, eqx.is_array), way) == [
        [2, 2, 3, 4],
        [1, 1, 2, 2, 2, 2, 3],
    ]


def test_the_settings_of_an_equinox_model_stay_python_values():
    model = eqx.nn.Sequential([eqx.nn.Linear(4, 4, key=jax.random.key(0)), eqx.nn.Dropout(0.1)])
    tx, arrays = aj.adamw(0.1), eqx.filter(model, eqx.is_array)
    new = eqx.apply_updates(model, tx.update(arrays, tx.init(arrays), model)[0])
    assert type(new[1].p) is float and new[1].inference is False
    assert jnp.all(new[0].weight != model[0].weight)


def test_haiku():
    def forward(x):
        block = hk.layer_stack(3)(lambda x: hk.Linear(4)(hk.LayerNorm(-1, True, True)(x)))
        return hk.Linear(2)(block(x))

    params = hk.transform(forward).init(jax.random.key(0), X)
    assert decayed_ranks(params) == [[2, 3], [1, 2, 2, 2]]


@pytest.mark.parametrize(
    ("module", "absent"),
    [("adamw_jax", ["flax", "llvmlite", "torch"]), ("adamw_jax.linen", ["flax.nnx"])],
)
def test_imports_stay_light(module, absent):
    loaded = helpers.python("-c", f"import sys, {module}; print(*sys.modules)").stdout.split()
    assert not set(loaded) & set(absent)


def test_our_train_state_passes_extra_arguments_on():
    tx = aj.accumulate(aj.sgd(1.0), 2)
    state = adamw_jax.linen.TrainState.create(apply_fn=None, params={"w": 0.0}, tx=tx)
    for gradient, weight in [(1.0, 3), (5.0, 1)]:
        state = state.apply_gradients(grads={"w": gradient}, weight=weight, apply_fn=print)
    assert state.params["w"] == -2 and state.apply_fn is print
