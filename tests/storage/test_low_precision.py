"""16-bit weights and compact moments. For stochastic rounding, "right" is the mean of a leaf."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import adamw_jax as aj
from benchmarks.formats import GRADIENTS
from tests import helpers
from tests.helpers import MOMENTS, each_format, each_way, random_tree, repeat, run, wide

# packed8's coarser bounds are in test_packed8.py.
each_moments = pytest.mark.parametrize("moments", [name for name in MOMENTS if name != "packed8"])
each_rounding = pytest.mark.parametrize("rounding", ["stochastic", "compensated"])


def full(value, dtype="bfloat16"):
    return jnp.full((128, 128), value, dtype)


def adamw(moments, weight_decay=0.0, lr=1e-4, **options):
    return aj.adamw(lr, b2=0.999, weight_decay=weight_decay, moments=moments, **options)


@each_moments
@each_rounding
@each_way
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_small_steps_add_up(moments, rounding, way, dtype):
    tx = adamw(moments, 0.1, rounding=rounding, mask={"decays": True, "moves": False})
    params = {"decays": full(1, dtype), "moves": full(1, dtype)}
    params, _ = repeat(tx, params, {"decays": full(0, dtype), "moves": full(1, dtype)}, 1000, way)
    slack = 2e-3 if rounding == "compensated" else 2e-4  # There, each shows its nearest value.
    assert wide(params["decays"]).mean() == pytest.approx(0.99005, abs=slack)
    assert wide(params["moves"]).mean() == pytest.approx(0.9, abs=2e-3)


@each_moments
def test_the_second_moment_does_not_stick(moments):
    tx = adamw(moments)
    params, state = repeat(tx, full(1), full(1), 1000)
    _, state = repeat(tx, params, full(0.01), 10_000, state=state)
    # packed16 is unbiased in sqrt(v), so the mean of v itself lies above by the root's variance.
    nu = aj.get_moments(state).nu
    assert np.sqrt(nu).mean() == pytest.approx(1.29e-4**0.5, rel=0.03)
    assert nu.mean() == pytest.approx(1.29e-4, rel=0.08 if moments == "packed16" else 0.02)


@each_moments
@pytest.mark.parametrize(("g", "step"), [(0, 0), (1e-3, 0.01), (300, 0.01)])
def test_float16_steps_are_as_in_float32(moments, g, step):
    tx, params = adamw(moments, lr=0.01), full(1, "float16")
    new, _ = aj.step(tx, full(g, "float16"), tx.init(params), params)
    assert 1 - wide(new).mean() == pytest.approx(step, rel=1e-3)


@each_moments
@each_way
def test_mixed_dtypes_keep_the_state_of_init(moments, way):
    params = {name: full(1, name) for name in ("bfloat16", "float16", "float32")}
    tx = adamw(moments, clip_norm=1.0)
    result = run(tx, params, {name: jnp.ones((3, 128, 128)) for name in params}, way)
    chex.assert_trees_all_equal_shapes_and_dtypes(result, (params, tx.init(params)))


@each_moments
def test_an_idle_element_forgets_beside_busy_ones(moments):
    tx = adamw(moments)
    params, state = repeat(tx, full(1), full(1), 100)
    _, state = repeat(tx, params, full(1).at[:, ::8].set(0), 1000, state=state)
    assert aj.get_moments(state).nu[:, ::8].mean() == pytest.approx(0.035, rel=0.05)


def direction_after(moments, grads, steps, last):
    tx = aj.scale_by_adam(b2=0.999, moments=moments)
    _, state = repeat(tx, grads, grads, steps)
    return tx.update(last, state)[0]


@each_moments
def test_a_small_element_does_not_blow_up(moments):
    grads = full(1, "float32").at[:, ::32].set(0.0019)
    steps = direction_after(moments, grads, 20, grads.at[:, ::32].set(0))[:, ::32]
    assert steps.mean() == pytest.approx(0.91, rel=0.02)
    assert steps.max() < 2 * 0.91


@each_moments
def test_tiny_gradients_take_ordinary_steps(moments):
    grads = full(5e-7, "float32")
    assert direction_after(moments, grads, 99, grads).mean() == pytest.approx(0.98, rel=0.02)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@each_way
def test_compensated_follows_float32_through_10000_steps_of_decay(dtype, way, backend):
    params = random_tree(dtype=dtype, shapes=(32, 32)) * jnp.logspace(-6, 1, 32).astype(dtype)
    tx = aj.adamw(2e-5, rounding="compensated")
    ours, _ = repeat(tx, params, 0 * params, 10_000, way)
    exact, _ = repeat(aj.adamw(2e-5), params.astype("float32"), 0 * params, 10_000)
    info = jnp.finfo(dtype)
    normal = np.abs(exact) >= float(info.smallest_normal)  # Below, the copy has fewer bits.
    assert np.mean((ours == exact.astype(dtype))[normal]) > 0.98
    np.testing.assert_allclose(wide(ours), exact, rtol=0.52 * float(info.eps), atol=2.0**-24)


def test_nearest_is_what_optax_does():
    params, _ = repeat(adamw("float32", rounding="nearest"), full(1), full(1), 100)
    assert np.all(params == 1)


@each_format
def test_step_and_the_protocol_differ_only_where_a_step_is_large_beside_its_weight(dtype, options):
    params = random_tree(0, dtype, shapes=(100, 100)) * jnp.logspace(-6, 0, 100).astype(dtype)
    tx, grads = aj.adamw(1e-3, **options), random_tree(1, dtype, 5, (100, 100))
    a, b = (wide(run(tx, params, grads, way)[0]) for way in (aj.step, helpers.stock))
    if dtype != "float32":
        assert np.mean((a != b)[np.abs(wide(params)) > 0.02]) < 1e-3
    # There the update is itself rounded, which may move each of the five steps to a neighbour.
    eps = float(jnp.finfo(dtype).eps)
    np.testing.assert_allclose(a, b, rtol=5 * eps, atol=5 * eps * 2e-3)
    assert abs(np.mean(a - b)) < eps * 1e-4


def test_the_seed_decides_the_run():
    params, grads = full(1), random_tree(1, "bfloat16", 5, (128, 128))
    a, b, c = (run(adamw("packed16", seed=seed), params, grads) for seed in (1, 1, 2))
    helpers.assert_same_bits(a, b)
    assert np.mean(a[1].packed != c[1].packed) > 0.5


def test_a_later_member_can_scale_the_step():
    plateau = optax.contrib.reduce_on_plateau()
    tx = aj.chain(adamw("float32"), plateau)
    state = optax.tree.set(tx.init(full(1)), scale=jnp.asarray(0.1, jnp.bfloat16))

    def way(tx, grads, state, params):
        held = state.others  # A scale that stays at 0.1.
        params, state = aj.step(tx, grads, state, params, value=jnp.float32(1))
        return params, state._replace(others=held)

    params, _ = repeat(tx, full(1), full(1), 1000, way, state)
    assert 1 - wide(params).mean() == pytest.approx(0.01, rel=0.03)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"b1": 0.99}, "no bound"),
        ({"b1": 0.995, "b2": 0.999}, "too coarse"),
        ({"b2": 0.99999}, "one gradient takes it to 32"),
        ({"eps": 1e-15}, "eps of 1e-11"),
        ({"groups": [aj.Group("*", b2=0.5)]}, "no bound"),
        ({"amsgrad": True}, "no room"),
        ({"mu_dtype": jnp.bfloat16}, "conflicts"),
    ],
)
def test_what_packed16_cannot_do_is_refused_at_construction(options, reason):
    with pytest.raises(ValueError, match=reason):
        aj.adamw(0.1, moments="packed16", **options)


@pytest.mark.parametrize(("moments", "size"), list(zip(MOMENTS, (8, 4, 2, 1), strict=True)))
def test_bytes_a_parameter(moments, size):
    leaves = jax.tree.leaves(adamw(moments).init(full(1)))
    assert sum(x.nbytes for x in leaves if x.ndim) == size * 128 * 128


@pytest.mark.parametrize("size", [1e-9, 3e-8, 2e-7, 1e-5])
@pytest.mark.parametrize("kind", ["constant", "gaussian"])
def test_a_float16_first_moment_takes_float32s_steps_below_its_range(kind, size):
    grads = jnp.float32(size * GRADIENTS[kind](np.random.default_rng(0), (300, 512)))

    def steps(**options):
        tx = aj.scale_by_adam(**options)
        return jax.lax.scan(lambda s, g: tx.update(g, s)[::-1], tx.init(grads[0]), grads)[1]

    ours, exact = steps(mu_dtype=jnp.float16), steps()
    assert np.abs(ours).max() < 2 * np.abs(exact).max()
    assert np.abs(ours.sum(0)).mean() == pytest.approx(np.abs(exact.sum(0)).mean(), rel=0.1)


@pytest.mark.parametrize("moments", ["packed16", "packed8"])
@pytest.mark.parametrize("size", [1e6, 1e12, 1e30])
def test_gradients_above_a_packed_range_take_steps_of_the_usual_length(moments, size):
    grads = full(size, "float32")
    assert direction_after(moments, grads, 500, grads).mean() == pytest.approx(1, rel=0.1)


@pytest.mark.parametrize("moments", ["packed16", "packed8"])
@pytest.mark.parametrize("bad", [np.nan, -np.nan, np.inf, np.uint32(2**32 - 1).view(np.float32)])
def test_a_packed_state_remembers_a_non_finite_gradient(moments, bad, backend):
    tx, ones = aj.scale_by_adam(moments=moments), full(1, "float32")
    step, state = tx.update(ones.at[0].set(bad), tx.init(ones))
    for x in (step, tx.update(ones, state)[0], *aj.get_moments(state)[1:]):
        assert np.isnan(x[0]).all()
        assert np.isfinite(x[1:]).all()


def three_steps(tx):
    params, grads = random_tree(0, shapes=(4, 4)), random_tree(1, steps=3, shapes=(4, 4))
    return jnp.sum(run(tx, params, grads, helpers.stock)[0] ** 2)


@pytest.mark.parametrize(("name", "value"), [("b1", 0.0), ("b1", 0.9), ("b2", 0.0), ("b2", 0.95)])
def test_the_derivative_in_a_beta_is_optaxs(name, value):
    def slope(adam):
        return jax.grad(lambda x: three_steps(adam(0.1, **{"b2": 0.9, name: x}, eps_root=0.1)))(
            value
        )

    assert float(slope(aj.adam)) == pytest.approx(float(slope(optax.adam)), rel=1e-3)


@pytest.mark.parametrize("moments", ["packed16", "packed8"])
def test_a_derivative_through_packed_moments_is_refused_but_not_one_beside_them(moments):
    with pytest.raises(TypeError, match="drop their derivative"):
        jax.grad(lambda b2: three_steps(aj.adam(0.1, b2=b2, moments=moments)))(0.95)

    def loss(lr):
        return three_steps(aj.adam(lr, moments=moments))

    assert float(jax.grad(loss)(0.1)) == pytest.approx(
        float(loss(0.11) - loss(0.09)) / 0.02, rel=1e-2
    )
