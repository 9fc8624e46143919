"""Eight simulated devices beside one."""

import concurrent.futures
import math
import re
import socket

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import adamw_jax as aj
from adamw_jax._backends import Leaf, Use, map_leaves
from benchmarks import trees
from tests import helpers
from tests.helpers import assert_same_run, at, each_format, each_way, random_tree, run

SHAPES = {"embedding": (64, 32), "scanned": {"kernel": (3, 32, 64), "bias": (3, 64)}, "odd": (5,)}
LAYOUTS = {
    "data": jax.tree.map(lambda _: P(), SHAPES, is_leaf=lambda x: isinstance(x, tuple)),
    "full": {
        "embedding": P(("x", "y")),
        "scanned": {"kernel": P(None, ("x", "y")), "bias": P(None, ("x", "y"))},
        "odd": P(),
    },
    "tensor": {
        "embedding": P("y", "x"),
        "scanned": {"kernel": P(None, None, "y"), "bias": P(None, "y")},
        "odd": P(),
    },
}
each_mesh = pytest.mark.parametrize(
    "kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"]
)


def make_mesh(kind=AxisType.Auto):
    return helpers.cpu_mesh((2, 4), kind)


def place(tree, layout, mesh, lead=()):
    return jax.device_put(
        tree, jax.tree.map(lambda s: NamedSharding(mesh, P(*lead, *s)), LAYOUTS[layout])
    )


def problem(dtype):
    return random_tree(0, dtype, None, SHAPES), random_tree(1, dtype, 3, SHAPES)


def adamw(**options):
    return aj.adamw(0.01, clip_norm=1.0, **options)


def assert_replicas_are_identical(tree):
    for leaf in jax.tree.leaves(tree):
        pieces = {(str(s.index), np.asarray(s.data).tobytes()) for s in leaf.addressable_shards}
        assert len(pieces) == len({index for index, _ in pieces})


def assert_sharded_alike(a, b):
    for x, y in zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True):
        assert x.sharding.is_equivalent_to(y.sharding, x.ndim)


@each_format
@pytest.mark.parametrize(
    ("kind", "layout", "zero_axis", "way"),
    [
        (kind, *mode, [aj.step, helpers.stock][(k + (kind == AxisType.Auto)) % 2])
        for kind in (AxisType.Auto, AxisType.Explicit)
        for k, mode in enumerate(
            [("data", None), ("full", None), ("tensor", None), ("data", ("x", "y"))]
        )
    ],
)
def test_sharded_jit_matches_one_device_with_the_same_random_bits(
    dtype, options, kind, layout, zero_axis, way
):
    tx, (params, grads), mesh = adamw(**options), problem(dtype), make_mesh(kind)
    placed = place(params, layout, mesh)
    start = aj.init_sharded(tx, placed, zero_axis=zero_axis)
    result = run(tx, placed, place(grads, layout, mesh, (None,)), way, start)
    assert_same_run(result, run(tx, params, grads, way))
    assert_replicas_are_identical(result)
    assert_sharded_alike(result[1], start)


@each_format
@each_way
def test_pmap_replicas_match_one_device_and_each_other(dtype, options, way):
    tx, (params, grads) = adamw(**options), problem(dtype)
    result = jax.pmap(lambda _: run(tx, params, grads, way), devices=jax.devices("cpu"))(
        np.arange(8)
    )
    result = jax.device_get(result)
    assert_same_run(at(result[0], 0), run(tx, params, grads, way)[0])
    helpers.assert_same_bits(at(result, 0), at(result, 7))


@each_format
@pytest.mark.parametrize(
    ("layout", "typed", "way"),
    [
        ("tensor", True, aj.step),
        ("tensor", False, helpers.stock),
        ("full", False, aj.step),
        ("data", True, helpers.stock),
    ],
)
def test_shard_map_clips_by_the_global_norm(dtype, options, layout, typed, way):
    (params, grads), mesh, specs = problem(dtype), make_mesh(), LAYOUTS[layout]
    tx = adamw(**options, eps=0.01, specs=None if typed else specs)

    def local(params, grads):
        params, state = run(tx, params, grads, way)
        return params, state.grad_norm

    stacked = jax.tree.map(lambda s: P(None, *s), specs)
    sharded = jax.shard_map(
        local, mesh=mesh, in_specs=(specs, stacked), out_specs=(specs, P()), check_vma=typed
    )
    result, norm = jax.jit(sharded)(params, grads)
    expected, state = run(adamw(**options, eps=0.01), params, grads)
    np.testing.assert_allclose(norm, state.grad_norm, rtol=1e-6)
    assert_replicas_are_identical(result)
    # Pieces draw other bits than the whole leaf. In packed8, that is worth a few steps.
    steps = 1e-4 if dtype == "float32" else 4 if options.get("moments") == "packed8" else 1
    for x, y in zip(*map(jax.tree.leaves, helpers.wide((result, expected))), strict=True):
        np.testing.assert_allclose(x, y, rtol=3 * float(jnp.finfo(dtype).eps), atol=0.01 * steps)


def test_pmap_pieces_share_no_bits_and_skip_together():
    specs = {"piece": P("i"), "replica": P()}
    tx, ones = adamw(moments="packed16", specs=specs), jnp.ones((8, 1000), jnp.bfloat16)
    params = {"piece": ones, "replica": ones}
    step = jax.pmap(lambda g, p: aj.step(tx, g, tx.init(p), p), "i", devices=jax.devices("cpu"))
    new, state = jax.device_get(step(params, params))
    np.testing.assert_allclose(state.grad_norm, 9000**0.5, rtol=1e-6)
    for tree in (new, state.packed):
        assert [len({row.tobytes() for row in tree[name]}) for name in params] == [8, 1]
    new, state = jax.device_get(step(params | {"piece": ones.at[3, 0].set(np.nan)}, params))
    assert np.all(state.skipped == 1) and np.all(new["replica"] == 1)


def test_shard_map_pieces_share_no_bits_without_specs():
    tx = adamw(moments="packed16")
    step = jax.shard_map(
        lambda p: aj.step(tx, p, tx.init(p), p)[1].packed,
        mesh=make_mesh(),
        in_specs=P("y"),
        out_specs=P("y"),
    )
    assert len({row.tobytes() for row in np.asarray(step(jnp.ones((4, 1000))))}) == 4


def test_partly_manual_meshes_work():
    tx, (params, grads), mesh = adamw(), problem("float32"), make_mesh()
    local = jax.shard_map(
        lambda p, g: run(tx, p, g)[0], mesh=mesh, in_specs=P(), out_specs=P(), axis_names={"x"}
    )
    assert_same_run(jax.jit(local)(place(params, "tensor", mesh), grads), run(tx, params, grads)[0])


def test_a_wrong_axis_in_specs_is_an_error():
    tx = adamw(specs=P("model"))
    with pytest.raises(ValueError, match=r"'model'.*axis_name"):
        jax.pmap(lambda p: aj.step(tx, p, tx.init(p), p), "i")(jnp.ones((1, 4)))


@each_mesh
def test_moments_are_born_sharded_as_their_parameters(kind):
    tx, params = adamw(), place(problem("bfloat16")[0], "tensor", make_mesh(kind))
    shapes = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), params
    )
    for state in (tx.init(params), jax.jit(tx.init)(params), aj.init_sharded(tx, shapes)):
        assert_sharded_alike((state.mu, state.nu), (params, params))
        assert not any(np.any(x) for x in jax.tree.leaves(state.mu))


@each_mesh
def test_zero_holds_an_eighth_on_each_device_and_step_keeps_it_so(kind):
    params = place(problem("float32")[0], "data", make_mesh(kind))
    for tx in (adamw(), optax.MultiSteps(optax.adamw(0.1), 2)):
        state = aj.init_sharded(tx, params, zero_axis=("x", "y"))
        for leaf in jax.tree.leaves(state):
            assert leaf.addressable_shards[0].data.size == (
                leaf.size // 8 if leaf.ndim > 1 else leaf.size
            )
    state = aj.init_sharded(adamw(), params, zero_axis=("x", "y"))
    assert_sharded_alike(aj.step(adamw(), params, state, params), (params, state))
    with pytest.raises(ValueError, match=r"zero_axis='z'.*\('x', 'y'\)"):
        aj.state_shardings(adamw(), params, zero_axis="z")


@each_format
@each_mesh
@each_way
def test_a_fully_sharded_update_communicates_only_scalars(dtype, options, kind, way):
    tx, params = adamw(**options), place(problem(dtype)[0], "full", make_mesh(kind))
    text = helpers.compiled(tx, params, way, aj.init_sharded(tx, params)).as_text()
    assert not re.search("all-gather|all-to-all|collective-permute", text)
    reduced = re.findall(r"= (.*?) all-reduce(?:-start)?\(", text)
    assert reduced and set(re.findall(r"\[.*?\]", "".join(reduced))) == {"[]"}


def test_shardings_given_only_to_jit_do_not_gather_either():
    tx, params, mesh = adamw(), problem("float32")[0], make_mesh()
    placed = place(params, "full", mesh)
    layout = jax.tree.map(lambda x: x.sharding, placed)
    shardings = layout, layout, aj.state_shardings(tx, placed)
    text = helpers.compiled(tx, jax.eval_shape(lambda: params), in_shardings=shardings).as_text()
    assert "all-gather" not in text and not helpers.uses_loop(text)


def compile_llama_70b():
    jax.config.update("jax_num_cpu_devices", 64)
    mesh = jax.make_mesh((8, 8), ("x", "y"), (AxisType.Auto,) * 2)
    shapes = trees.llama(80, 8192, 28672, 1024, 128256, scan=True) | {"head": (8192, 128256)}
    params = {
        name: jax.ShapeDtypeStruct(
            shape,
            "bfloat16",
            sharding=NamedSharding(mesh, P(*[None] * (len(shape) - 1), ("x", "y"))),
        )
        for name, shape in shapes.items()
    }
    tx = adamw(moments="packed16")
    shardings = aj.state_shardings(tx, params)
    state = jax.tree.map(
        lambda x, s: x.update(sharding=s), jax.eval_shape(tx.init, params), shardings
    )
    program = helpers.compiled(tx, params, state=state)
    assert "all-gather" not in program.as_text()
    print(trees.count(shapes), program.memory_analysis().argument_size_in_bytes)


@each_mesh
def test_zero_keeps_the_weights_sharding_under_any_optimizer(kind):
    params = place(problem("float32")[0], "data", make_mesh(kind))
    for tx in (optax.adamw(0.01), optax.MultiSteps(adamw(), 2)):
        state = aj.init_sharded(tx, params, zero_axis="x")
        assert_sharded_alike(aj.step(tx, params, state, params)[0], params)


def test_llama_70b_compiles_on_64_devices():
    script = f"import {__name__} as t; t.compile_llama_70b()"
    count, per_device = map(int, helpers.python("-c", script).stdout.split())
    assert count > 70e9
    scalars = per_device - (2 + 2 + 2) * count // 64  # Less the weights, gradients and state.
    assert 0 <= scalars < 64


@pytest.mark.parametrize("shape", [(2**32 + 8,), (5, 2**15, 2**15)])
def test_positions_go_past_2_to_the_32(shape, monkeypatch):
    monkeypatch.setenv("ADAMW_JAX_BACKEND", "xla")

    def position(scalars, x, at):
        return {"low": at.low + x["x"], "high": at.high + x["x"]}, {}

    @jax.jit
    def last():  # XLA fuses the slice, and so computes one element.
        found = map_leaves(position, (), [Leaf({"x": jnp.zeros(shape, "uint32")})], Use.IN_PLACE)[
            0
        ][0]
        corner = [size - 1 for size in shape]
        return jax.tree.map(lambda x: jax.lax.slice(x, corner, shape).reshape(()), found)

    program = last.lower().compile()
    assert program.memory_analysis().temp_size_in_bytes < 1e6
    assert (int(program()["high"]) << 32) + int(program()["low"]) == math.prod(shape) - 1


def test_a_leaf_past_2_to_the_32_compiles(backend):
    leaf = jax.ShapeDtypeStruct((5, 2**15, 2**15), "bfloat16")
    program = helpers.compiled(adamw(moments="packed16"), leaf)
    assert program.memory_analysis().alias_size_in_bytes >= 4 * leaf.size


def train_on_four_devices(port=None, process=0):
    jax.config.update("jax_num_cpu_devices", 2 if port else 4)
    if port:
        address = f"127.0.0.1:{port}"
        jax.distributed.initialize(
            address,
            2,
            process,
            cluster_detection_method="deactivate",
            coordinator_bind_address=address,
        )
    mesh = jax.make_mesh((2, 2), ("x", "y"), (AxisType.Auto,) * 2)
    for dtype, options in (("float32", {}), ("bfloat16", {"moments": "packed16"})):
        tx, (params, grads) = adamw(**options), jax.device_get(problem(dtype))
        params, grads = place(params, "tensor", mesh), place(grads, "tensor", mesh, (None,))
        params, _ = run(tx, params, grads, state=aj.init_sharded(tx, params, zero_axis="x"))
        whole = jax.jit(lambda p: p, out_shardings=NamedSharding(mesh, P()))(params)
        print("weights", *(np.asarray(x).tobytes().hex() for x in jax.tree.leaves(whole)))


def test_two_processes_match_one():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]

    def train(*args):
        return helpers.python("-c", f"import {__name__} as t; t.train_on_four_devices{args}").stdout

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        outputs = [*pool.map(train, [port] * 2, range(2)), train()]
    first, second, alone = (re.findall("^weights (.*)", text, re.MULTILINE) for text in outputs)
    assert first == second
    for dtype, a, b in zip(("float32", jnp.bfloat16), first, alone, strict=True):
        assert_same_run(*(np.frombuffer(bytes.fromhex(text), dtype) for text in (a, b)))


def test_a_parameter_named_as_a_field_is_not_confused_with_it():
    split, whole = (NamedSharding(make_mesh(), spec) for spec in (P("x"), P()))
    params = jax.device_put({"w": np.ones(4), "mu": {"w": np.ones(4)}}, {"w": split, "mu": whole})
    assert aj.state_shardings(optax.chain(adamw()), params)[0].mu == {
        "w": split,
        "mu": {"w": whole},
    }
