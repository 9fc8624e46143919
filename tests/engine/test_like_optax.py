"""What works with `optax.adamw` works here."""

import pickle
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import adamw_jax as aj
from tests import helpers
from tests.helpers import assert_same_run, each_format, random_tree, run, stock

PARAMS = random_tree()


def test_the_norm_of_partitioned_optimizers_is_the_whole_norm():
    parts = {label: aj.adamw(0.1, clip_norm=1.0) for label in "ab"}
    tx = optax.partition(parts, {"embed": "a", "dense": "b"})
    _, state = aj.step(tx, PARAMS, tx.init(PARAMS), PARAMS)
    assert aj.metrics(state)["grad_norm"] == pytest.approx(float(optax.tree.norm(PARAMS)), rel=1e-6)


@pytest.mark.parametrize("shape", [(), (1,)])
def test_a_huge_gradient_of_one_element_is_clipped(shape, backend):
    tx, params = aj.sgd(1.0, clip_norm=1.0), jnp.zeros(shape)
    assert aj.step(tx, params + 1e25, tx.init(params), params)[0] == pytest.approx(-1)


def test_weights_in_host_memory_get_a_state():
    tx = aj.adamw(0.1, rounding="compensated")
    host = jax.sharding.make_single_device_sharding(jax.devices()[0], memory_kind="pinned_host")
    params = jax.device_put(random_tree(0, "bfloat16"), host)
    for state in (jax.jit(tx.init)(params), aj.init_sharded(tx, params)):
        helpers.assert_same_bits(state, tx.init(random_tree(0, "bfloat16")))


def in_a_new_process(folder):
    tx = aj.adamw(0.1, groups=[aj.Group("*bias", frozen=True)])
    with open(f"{folder}/structure", "rb") as file:
        structure = pickle.load(file)
    shapes = jax.eval_shape(tx.init, PARAMS)  # The manual's route: this makes the state's type.
    assert structure == jax.tree.structure(shapes)
    with open(f"{folder}/step", "rb") as file:
        print(jax.export.deserialize(file.read()).call(PARAMS, tx.init(PARAMS), PARAMS)[1].count)


def test_a_structure_and_an_exported_step_load_in_a_new_process(tmp_path):
    tx = aj.adamw(0.1, groups=[aj.Group("*bias", frozen=True)])
    args = PARAMS, tx.init(PARAMS), PARAMS
    (tmp_path / "structure").write_bytes(pickle.dumps(jax.tree.structure(args[1])))
    exported = jax.export.export(jax.jit(lambda *args: aj.step(tx, *args)))(*args)
    (tmp_path / "step").write_bytes(exported.serialize())
    script = f"import {__name__} as t; t.in_a_new_process({str(tmp_path)!r})"
    assert helpers.python("-c", script).stdout.split() == ["1"]


def test_a_pickle_of_the_first_release_opens():
    """Never regenerate this file: it stands for users' pickles."""
    state = pickle.loads((helpers.ROOT / "tests/data/format_v1/state.pickle").read_bytes())
    tx, params = aj.adamw(0.1, groups=[aj.Group("b", frozen=True)]), {"w": 1.0, "b": 1.0}
    assert jax.tree.structure(state) == jax.tree.structure(tx.init(params))
    assert aj.step(tx, params, state, params)[1].count == 2


class TupleWithMethods(NamedTuple):
    rate: float

    def init(self, params):
        return ()

    def update(self, grads, state, params):
        return optax.tree.scale(-self.rate, grads), state


class Module(eqx.Module):
    rate: jax.Array
    init, update = TupleWithMethods.init, TupleWithMethods.update


@pytest.mark.parametrize("cls", [TupleWithMethods, lambda rate: Module(jnp.float32(rate))])
def test_step_takes_a_transformation_that_is_a_tree(cls):
    assert [aj.step(cls(rate), 1.0, (), 5.0)[0] for rate in (1.0, 2.0)] == [4, 3]


@pytest.mark.parametrize("tx", [aj.adamw(0.1), optax.adamw(0.1)], ids=["ours", "optax"])
def test_step_takes_an_unfiltered_equinox_model(tx):
    layers = eqx.nn.MLP(2, 1, 4, 1, key=jax.random.key(0)), eqx.nn.Dropout(0.1)
    model = eqx.nn.Sequential(layers)
    arrays = eqx.filter(model, eqx.is_array)
    new, _ = aj.step(tx, arrays, tx.init(arrays), model)
    assert new[0].activation is model[0].activation and type(new[1].p) is float
    assert_same_run(eqx.filter(new, eqx.is_array), aj.step(tx, arrays, tx.init(arrays), arrays)[0])


def test_update_leaves_replicated_weights_so_under_zero_with_scattered_gradients():
    mesh = helpers.cpu_mesh((8,), AxisType.Explicit)
    tx, params = aj.adamw(0.1), jax.device_put(PARAMS, NamedSharding(mesh, P()))
    grads = jax.device_put(random_tree(1, steps=2), NamedSharding(mesh, P(None, "x")))
    new, _ = run(tx, params, grads, stock, aj.init_sharded(tx, params, zero_axis="x"))
    assert all(x.sharding.is_fully_replicated for x in jax.tree.leaves(new))
    assert_same_run(new, run(tx, PARAMS, random_tree(1, steps=2))[0])


@each_format
def test_a_finite_step_raises_no_alarm_of_nans(dtype, options):
    tx, params = aj.adamw(0.1, clip_norm=1.0, **options), jnp.eye(2, dtype=dtype)
    with jax.debug_nans(True), jax.disable_jit():
        _, state = aj.step(tx, params, tx.init(params), params)
        assert np.isfinite(aj.metrics(state)["grad_norm"])


def test_metrics_of_an_nnx_optimizers_state():
    model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, aj.adamw(0.5, clip_norm=1.0), wrt=nnx.Param)
    optimizer.update(model, nnx.state(model, nnx.Param))
    assert aj.metrics(nnx.state(optimizer)) == aj.metrics(optimizer.opt_state)
    assert aj.metrics(nnx.state(optimizer))["learning_rate"] == 0.5
