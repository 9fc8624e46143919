"""Every transform in one optimizer, in each way that a step is run. Formats take turns."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx, serialization
from flax.training import train_state
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import adamw_jax as aj
import adamw_jax.linen
from adamw_jax.nnx import Optimizer
from tests import helpers
from tests.helpers import FORMATS, assert_same_bits, assert_same_run, at, random_tree, run, stock

SHAPES = {"head": (16, 8), "frozen": (8, 8), "layers": {"kernel": (2, 16, 32), "bias": (2, 64)}}
SPECS = {"head": P("x"), "frozen": P(), "layers": {"kernel": P(None, "x"), "bias": P()}}


def everything(**options):
    groups = [aj.Group("frozen", frozen=True), aj.Group("layers/*", lr_scale=np.array([1, 0.5]))]
    tx = aj.chain(
        aj.skip_spikes(6),
        aj.clip_per_leaf(warmup_steps=2, stack="layers"),
        aj.adamw(0.01, eps=0.01, clip_norm=1.0, groups=groups, **options),
        aj.average_weights(0.9),
        aj.track_norms("layers"),
    )
    return aj.accumulate(tx, 2)


def problem(name):
    dtype, options = FORMATS[name]
    grads = jax.tree.map(lambda g: g.at[8].multiply(100), random_tree(1, dtype, 12, SHAPES))
    return options, random_tree(0, dtype, None, SHAPES), grads


def assert_same_end(a, b):
    """A flipped rounding of a weight shows in its float32 average and its norm."""
    assert_same_run(a[0], b[0])
    for x, y in zip(*(jax.tree.leaves(aj.metrics(end[1])) for end in (a, b)), strict=True):
        np.testing.assert_allclose(x, y, rtol=2e-3)
    averages = (jax.tree.leaves(aj.get_average(end[1])) for end in (a, b))
    for x, y in zip(*averages, strict=True):
        assert np.mean(np.abs(np.asarray(x) - np.asarray(y)) > 1e-5) <= 0.01
    assert aj.metrics(a[1])["skipped_steps"] == 1


def test_a_run_resumes_bit_for_bit_in_mid_window_and_with_half_a_history():
    options, params, grads = problem("bf16-packed16")
    tx = everything(**options)
    saved = serialization.to_bytes(run(tx, params, at(grads, slice(5))))
    middle, state = serialization.from_bytes((params, tx.init(params)), saved)
    assert_same_bits(
        run(tx, middle, at(grads, slice(5, None)), state=state), run(tx, params, grads)
    )


def test_a_saved_state_of_every_stage_opens_and_takes_the_same_next_step():
    """Never regenerate this file: it stands for users' checkpoints, in the middle of a window."""
    options, params, grads = problem("float32")
    tx = everything(**options)
    like = dict.fromkeys(("now", "next"), (params, tx.init(params)))
    path = helpers.ROOT / "tests/data/format_v1/every_stage.msgpack"
    saved = serialization.from_bytes(like, path.read_bytes())
    assert jax.tree.map(lambda x: x.dtype, saved) == jax.tree.map(lambda x: x.dtype, like)
    assert_same_run(aj.step(tx, at(grads, 7), *saved["now"][::-1], loss=2.0), saved["next"])


def test_vmap_and_both_train_states_give_the_same_run():
    options, params, grads = problem("float32")
    tx = everything(**options)
    expected = run(tx, params, grads)
    assert_same_end(at(jax.vmap(lambda g: run(tx, params, g))(at(grads, None)), 0), expected)
    for cls in (train_state.TrainState, adamw_jax.linen.TrainState):
        state = cls.create(apply_fn=None, params=params, tx=tx)
        state, _ = jax.lax.scan(lambda s, g: (s.apply_gradients(grads=g), None), state, grads)
        assert_same_end((state.params, state.opt_state), expected)


def test_both_nnx_optimizers_give_the_same_run():
    def module(tree):
        boxed = jax.tree.map(nnx.Param, tree)
        return nnx.Dict(boxed | {"layers": nnx.Dict(boxed["layers"])})

    options, params, grads = problem("bf16-bf16")
    tx = everything(**options)
    expected = run(tx, params, grads)
    for cls in (nnx.Optimizer, Optimizer):
        model = module(params)
        optimizer, update = cls(model, tx, wrt=nnx.Param), nnx.jit(cls.update)
        for step in range(12):
            update(optimizer, model, nnx.state(module(at(grads, step))))
        assert_same_end((nnx.state(model), optimizer.opt_state), expected)


@pytest.mark.parametrize(
    ("kind", "name", "way"),
    [(AxisType.Auto, "bf16-packed16", stock), (AxisType.Explicit, "fp16-compensated", aj.step)],
    ids=["auto", "explicit"],
)
def test_sharded_jit_with_zero_gives_the_same_run(kind, name, way):
    options, params, grads = problem(name)
    tx, mesh = everything(**options), helpers.cpu_mesh((2, 2), kind)
    placed = jax.device_put(params, jax.tree.map(lambda s: NamedSharding(mesh, s), SPECS))
    state = aj.init_sharded(tx, placed, zero_axis="y")
    assert_same_end(run(tx, placed, jax.device_get(grads), way, state), run(tx, params, grads, way))


@pytest.mark.parametrize("typed", [True, False], ids=["types", "specs"])
def test_shard_map_sums_the_pieces_of_each_layer(typed):
    options, params, grads = problem("float32")
    tx, mesh = everything(specs=None if typed else SPECS), helpers.cpu_mesh((2,))

    def local(params, grads):
        params, state = run(tx, params, grads)
        return params, aj.metrics(state)

    in_specs = SPECS, jax.tree.map(lambda s: P(None, *s), SPECS)
    sharded = jax.shard_map(
        local, mesh=mesh, in_specs=in_specs, out_specs=(SPECS, P()), check_vma=typed
    )
    expected, state = run(everything(**options), params, grads)
    assert_same_run(jax.jit(sharded)(params, grads), (expected, aj.metrics(state)))


def test_replicas_agree_though_their_losses_and_weights_differ():
    options, params, grads = problem("bf16")
    tx, losses = everything(**options), np.ones((2, 12), np.float32)
    losses[1, 6] = 1e3

    def way(tx, inputs, state, params):
        return aj.step(tx, inputs[0], state, params, loss=inputs[1], weight=inputs[1])

    devices = jax.devices("cpu")[:2]
    end = jax.device_get(
        jax.pmap(lambda x: run(tx, params, (grads, x), way), devices=devices)(losses)
    )
    assert_same_bits(at(end, 0), at(end, 1))
    assert aj.metrics(at(end, 0)[1])["skipped_steps"] == 2


@pytest.mark.parametrize("accumulating", [False, True])
def test_state_in_host_memory_gives_the_same_weights_and_stays_there(accumulating):
    options, params, grads = problem("bf16-packed16")
    tx = everything(**options) if accumulating else aj.adamw(0.1, clip_norm=1.0, **options)
    ends = []
    for kind in ("pinned_host", "device"):
        end = params, aj.init_sharded(tx, params, memory_kind=kind)
        for step in range(2):
            end = aj.step(tx, at(grads, step), end[1], end[0])
        assert {x.sharding.memory_kind for x in jax.tree.leaves(end[1])} == {kind}
        assert {x.sharding.memory_kind for x in jax.tree.leaves(end[0])} == {"device"}
        assert aj.metrics(end[1])["step"] == 2 - accumulating
        ends.append(end)
    assert_same_bits(*ends)


@pytest.mark.parametrize("new", ["float32", "bfloat16", "packed8"])
@pytest.mark.parametrize("old", ["float32", "packed16", "packed8"])
def test_a_state_in_host_memory_is_read_and_converted_as_one_on_the_device(old, new):
    _, params, grads = problem("float32")
    tx, results = everything(moments=old), []
    for kind in ("pinned_host", "device"):
        state = aj.init_sharded(tx, params, memory_kind=kind)
        for step in range(3):
            state = aj.step(tx, at(grads, step), state, params)[1]
        converted = aj.convert_state(everything(moments=new), state, params, tx)
        results.append((aj.get_moments(state), converted))
    assert_same_bits(*results)
    assert {x.sharding.memory_kind for x in jax.tree.leaves(results[0])[1:]} == {"device"}


def test_summary_shows_each_of_them():
    table = aj.summary(everything(), jax.eval_shape(lambda: problem("float32")[1]))
    row = next(line for line in table.splitlines() if line.startswith("head"))
    assert all(
        word in row for word in ("accumulate", "skip_spikes", "per_leaf", "average", "track")
    )
    assert row.split()[-1] == f"{16 * 16 * 8:,}"


@helpers.cpu_only
def test_no_rule_of_theirs_is_left_to_xla():
    params = {"head": jnp.ones((5, 7)), "frozen": jnp.ones(1), "layers": jnp.ones((2, 3, 5))}
    tx = everything(moments="packed16")
    params = jax.tree.map(
        lambda x: x.astype("bfloat16"), params | {"layers": {"w": params["layers"]}}
    )
    text = helpers.compiled(tx, params).as_text()
    assert not helpers.xla_passes_over(text, params["layers"]["w"])


def test_update_outside_jit_also_leaves_the_state_in_host_memory():
    tx, params = aj.adamw(0.1), jnp.ones((2, 2))
    updates, state = tx.update(
        params, aj.init_sharded(tx, params, memory_kind="pinned_host"), params
    )
    assert_same_bits(updates, tx.update(params, tx.init(params), params)[0])
    assert {x.sharding.memory_kind for x in jax.tree.leaves(state)} == {"pinned_host"}
