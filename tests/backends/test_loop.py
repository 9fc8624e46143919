"""The CPU loop against plain XLA."""

import functools
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental.layout import Format, Layout

import adamw_jax as aj
from adamw_jax._backends import Leaf, Use, map_leaves
from adamw_jax._backends.cpu import build, fission, runtime
from tests import helpers
from tests.helpers import (
    assert_same_bits,
    assert_same_run,
    each_format,
    each_way,
    random_tree,
    uses_loop,
)

pytestmark = helpers.cpu_only

SPLIT = 2 * runtime.CHUNK * runtime.CHUNKS_PER_THREAD
SIZES = [0, 1, 15, 16, 63, 64, 65, runtime.CHUNK - 1, runtime.CHUNK + 1, SPLIT - 1, SPLIT + 65]
SPECIAL = [0.0, -0.0, np.inf, -np.inf, np.nan, 1e-30, 1e30, 65504, 6e-8, 3.3e38, 1.0, -1.5]


def both(monkeypatch, function, *args):
    results = []
    for backend in ("auto", "xla"):
        monkeypatch.setenv("ADAMW_JAX_BACKEND", backend)
        lowered = jax.jit(functools.partial(function)).lower(*args)
        assert uses_loop(lowered.as_text()) == (backend == "auto")
        results.append(lowered.compile()(*args))
    return results


def where_am_i(scalars, x, at):
    return {"x": x["x"] + scalars, "index": at.low + at.tag}, {}


@pytest.mark.parametrize("seed", range(3))
def test_every_element_is_visited_once_and_knows_its_position(seed):
    rng = np.random.default_rng(seed)
    sizes = [[size] for size in SIZES] if seed == 0 else [rng.choice(SIZES[:-2], 40 * seed)]
    for call in sizes:
        leaves = [Leaf({"x": np.arange(n, dtype=np.int32)}, tag=tag) for tag, n in enumerate(call)]
        results, _ = map_leaves(where_am_i, jnp.int32(7), leaves, Use.IN_PLACE)
        for tag, (size, result) in enumerate(zip(call, results, strict=True)):
            np.testing.assert_array_equal(result["x"], np.arange(size) + 7)
            np.testing.assert_array_equal(result["index"], np.arange(size) + tag)


def square(scalars, x, at):
    return {}, {"total": x["x"] * x["x"]}


def test_sums_are_accurate_and_repeatable():
    arrays = [random_tree(size, shapes=(size,)) for size in [*SIZES, 3_000_001]]
    leaves = [Leaf({"x": x}) for x in arrays]
    totals = {float(map_leaves(square, (), leaves, Use.IN_PLACE)[1]["total"]) for _ in range(20)}
    assert len(totals) == 1
    assert totals.pop() == pytest.approx(
        sum(np.sum(helpers.wide(x) ** 2) for x in arrays), rel=1e-6
    )


def by_layer(scalars, x, at):
    y = x["x"].astype("float32") + x["shift"]  # Not zero on a tail's padding.
    return {"x": (y / 2).astype("int8")}, {"total": y}


def test_layers_have_their_own_scalars_and_sums_and_may_hold_bytes(monkeypatch):
    rng = np.random.default_rng(0)
    layouts = [
        ((3, 50_001), 1),
        ((), 0),
        ((4, 0), 1),
        ((2, 3, 70), 2),
        ((5,), 1),
        ((70_000,), 0),
    ] * 6
    arrays = [
        (rng.integers(-128, 128, shape, np.int8), np.float32(rng.integers(200, size=shape[:axes])))
        for shape, axes in layouts
    ]

    def function(arrays):
        leaves = [Leaf({"x": x}, {"shift": shift}, shift.ndim) for x, shift in arrays]
        return map_leaves(by_layer, (), leaves, Use.IN_PLACE, sums_by_layer=True)

    exact = [x + np.float64(s).reshape(s.shape + (1,) * (x.ndim - s.ndim)) for x, s in arrays]
    totals = [
        y.sum(tuple(range(n, y.ndim))).ravel() for y, (_, n) in zip(exact, layouts, strict=True)
    ]
    for outputs, sums in both(monkeypatch, function, arrays):
        np.testing.assert_allclose(sums["total"], np.concatenate(totals), rtol=1e-6)
        for output, y in zip(outputs, exact, strict=True):
            np.testing.assert_array_equal(output["x"], np.clip(np.trunc(y / 2), -128, 127))


@each_format
def test_the_loop_computes_what_xla_does_with_the_same_random_bits(dtype, options, monkeypatch):
    shapes = [(size,) for size in SIZES] + [(), (33, 65), (3, 0, 2), (2, 3, 5, 7)]
    params, grads = random_tree(0, dtype, None, shapes), random_tree(1, dtype, None, shapes)

    def new_tx():
        return aj.adamw(0.01, clip_norm=1.0, **options)

    state = aj.step(new_tx(), params, new_tx().init(params), params)[1]
    loop, xla = both(monkeypatch, lambda *args: aj.step(new_tx(), *args), grads, state, params)
    assert_same_run(loop, xla)


@each_format
@each_way
def test_special_values_agree(dtype, options, way, monkeypatch):
    params, grads = (jnp.asarray(x).astype(dtype) for x in np.meshgrid(SPECIAL, SPECIAL))
    state = aj.adamw(0.01, **options).init(params)
    loop, xla = both(
        monkeypatch, lambda *a: way(aj.adamw(0.01, **options), *a), grads, state, params
    )
    assert_same_run(loop, xla)


@pytest.mark.parametrize("lanes", [4, 16, 32, 64])
@each_format
def test_any_vector_width_gives_the_same_bits(lanes, dtype, options, monkeypatch):
    def result():
        tx, params = aj.adamw(0.01, **options), random_tree(0, dtype, shapes=(37, 41))
        return aj.step(tx, params, tx.init(params), params)

    expected, host = result(), build._host()
    narrow = host._replace(cpu=host.cpu._replace(lanes=lanes, converts_bfloat16=False))
    monkeypatch.setattr(build, "_host", lambda: narrow)
    assert_same_run(result(), expected)


def test_memory_layouts_do_not_matter():
    tx, params = aj.adamw(0.01, moments="packed16"), random_tree(0, "bfloat16", shapes=(37, 50))
    columns = jax.device_put(params, Format(Layout((1, 0)), params.sharding))
    expected = aj.step(tx, params, tx.init(params), params)
    assert_same_bits(aj.step(tx, columns, tx.init(params), columns), expected)
    transposed = jax.jit(lambda t: aj.step(tx, t.T, tx.init(params), t.T))(params.T)
    assert_same_bits(transposed, expected)


@pytest.mark.parametrize("formula", [jnp.sin, lambda x: x * 1j])
def test_what_the_loop_does_not_know_runs_as_xla(formula):
    def rule(scalars, x, at):
        return {"x": formula(x["x"])}, {}

    function = jax.jit(lambda x: map_leaves(rule, (), [Leaf({"x": x})], Use.IN_PLACE)[0][0])
    x = jnp.arange(5.0)
    assert not uses_loop(function.lower(x).as_text())
    np.testing.assert_allclose(function(x)["x"], formula(x), rtol=1e-6)


BIG = {
    "w": jax.ShapeDtypeStruct((2000, 1000), "float32"),
    "v": jax.ShapeDtypeStruct((2000, 1000), "float32"),
}


@each_format
def test_step_needs_no_full_size_temporary(dtype, options):
    params = jax.tree.map(lambda x: x.update(dtype=dtype), BIG)
    program = helpers.compiled(aj.adamw(0.1, clip_norm=1.0, **options), params)
    assert uses_loop(program.as_text())
    assert program.memory_analysis().temp_size_in_bytes < 0.01 * 4e6 * jnp.dtype(dtype).itemsize


def test_nor_does_the_protocol():
    lone = optax.chain(aj.clip_by_global_norm(1.0), aj.scale_by_adam(), aj.scale_by_lr(0.1))
    for tx in (aj.adamw(0.1, clip_norm=1.0), lone):
        assert (
            helpers.compiled(tx, BIG, helpers.stock).memory_analysis().temp_size_in_bytes < 160_000
        )


@pytest.mark.filterwarnings("ignore:Some donated buffers were not usable")
@pytest.mark.parametrize("donated", ["", "ps", "gps"])
@pytest.mark.parametrize("results", ["ps", "sp"])
@pytest.mark.parametrize("arguments", ["gsp", "gps", "psg"])
@each_way
def test_nor_does_any_order_of_arguments_and_results(arguments, results, donated, way):
    tx = aj.adamw(0.1)

    def function(*args):
        x = dict(zip(arguments, args, strict=True))
        x["p"], x["s"] = way(tx, x["g"], x["s"], x["p"])
        return [x[name] for name in results]

    shapes = {"a": (100, 100), "b": (100, 100), "c": (7, 9)}
    x = {"g": random_tree(0, shapes=shapes), "p": random_tree(1, shapes=shapes)}
    x["s"] = aj.step(tx, x["p"], tx.init(x["p"]), x["p"])[1]
    args = [x[name] for name in arguments]
    expected = jax.block_until_ready(jax.jit(function)(*args))
    jitted = jax.jit(function, donate_argnums=[arguments.index(name) for name in donated])
    program = jitted.lower(*args).compile()
    assert program.memory_analysis().temp_size_in_bytes < 10_000
    assert_same_bits(program(*args), expected)


@pytest.mark.skipif(
    not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="needs Linux's huge pages"
)
def test_a_large_fresh_result_is_marked_for_huge_pages():
    tx, params = aj.adamw(0.1), jnp.ones((3000, 3000))  # So large that malloc maps it afresh.
    result = aj.step(tx, params, tx.init(params), params)[0].block_until_ready()
    address = result.unsafe_buffer_pointer() + result.nbytes // 2
    mapping = r"^(\w+)-(\w+) .*?^VmFlags:(.*?)$"
    mappings = re.findall(mapping, Path("/proc/self/smaps").read_text(), re.DOTALL | re.MULTILINE)
    (flags,) = (f for start, end, f in mappings if int(start, 16) <= address < int(end, 16))
    assert "hg" in flags.split()


def test_one_loop_serves_all_shapes_and_hyperparameters():
    def step(lr, size):
        tx, params = aj.adamw(lr, b2=1 - lr, weight_decay=lr), jnp.ones((size, 2))
        aj.step(tx, params, tx.init(params), params)
        return build._register.cache_info().currsize

    assert step(0.1, 3) == step(0.2, 500)


def test_an_unknown_backend_is_an_error(monkeypatch):
    monkeypatch.setenv("ADAMW_JAX_BACKEND", "cuda")
    with pytest.raises(ValueError, match="ADAMW_JAX_BACKEND='cuda'"):
        helpers.compiled(aj.adamw(0.1), BIG)


def test_under_pmap_the_loop_is_in_place_too():
    tx, params = aj.adamw(0.1, clip_norm=1.0), jnp.ones((2, 1000, 1000))
    step = jax.pmap(lambda g, p, s: aj.step(tx, g, s, p), donate_argnums=(1, 2))
    program = step.lower(params, params, jax.pmap(tx.init)(params)).compile()
    assert uses_loop(program.as_text())
    assert program.memory_analysis().temp_size_in_bytes < 40_000


def long_chain(scalars, x, at):
    y, early = x["x"], x["x"] > 3  # A flag cannot be handed on, so no cut falls in its life.
    for i in range(60):
        y = (y * 3 + at.low + i) >> 1
        y = jnp.where(early, y, y.astype("uint8").astype("uint32")) if i == 3 else y
    return {"x": y ^ x["x"]}, {"total": (y & 7).astype("float32")}


def test_a_rule_long_enough_to_run_in_parts_gives_xlas_results(monkeypatch):
    def function(arrays):
        return map_leaves(long_chain, (), [Leaf({"x": x}) for x in arrays], Use.IN_PLACE)

    sizes = [1, fission.BLOCK - 1, fission.BLOCK, 3 * fission.BLOCK + 70]
    assert_same_bits(*both(monkeypatch, function, [np.arange(n, dtype=np.uint32) for n in sizes]))


def test_without_clipping_a_gradient_is_freed_while_the_backward_pass_goes_on():
    def loss(params, x):
        return functools.reduce(lambda x, w: jnp.tanh(x @ w), params, x).sum()

    tx, params = aj.adamw(0.1), [jax.ShapeDtypeStruct((512, 512), "float32")] * 16
    step = jax.jit(
        lambda p, s, x: aj.step(tx, jax.grad(jax.jit(loss))(p, x), s, p), donate_argnums=(0, 1)
    )
    program = step.lower(params, jax.eval_shape(tx.init, params), jnp.ones((2, 512))).compile()
    assert program.memory_analysis().temp_size_in_bytes < 4 * 512 * 512 * 4
