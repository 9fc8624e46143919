import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import adamw_jax as aj
from adamw_jax._storage import packed8
from benchmarks.formats import GRADIENTS, compare
from tests.helpers import each_way, repeat, run, wide


def documented(code):
    """The format as the manual states it."""
    k, q = np.divmod(code, 11)
    root = np.where(code < 253, 4.0**k / 2**30, np.nan)
    level = np.array([0, -1, 1, -2, 2, -4, 4, -8, 8, -16, 16])[q]
    return root * level / 5, np.where(k == 0, 0, root**2)


def test_every_code_means_what_the_manual_says():
    codes = np.arange(256)
    found = packed8.decode(jnp.asarray(codes, "uint8"))
    np.testing.assert_allclose(found, documented(codes), rtol=1e-7)


def test_stored_values_are_encoded_as_they_are():
    codes = jnp.arange(254, dtype="uint8")
    again = packed8.encode(*packed8.decode(codes), lambda _: jnp.uint32(2**31))
    np.testing.assert_array_equal(again, codes)


def test_values_out_of_range_saturate():
    m, v = jnp.array([0, 1e18, -1e9]), jnp.array([1e-36, 1e36, 1.0])
    m, v = packed8.decode(packed8.encode(m, v, lambda _: jnp.uint32(2**31)))
    np.testing.assert_allclose((m, v), ([0, 0.8 * 2**14, -3.2], [0, 2**28, 1]), rtol=1e-7)


def cells(kind, scales):
    grads = np.float32(GRADIENTS[kind](np.random.default_rng(1), (3000, 2048)))
    for b2, scale in itertools.product((0.9, 0.95, 0.999), scales):
        yield compare(grads * scale, "packed8", b2), (b2, scale)


@pytest.mark.parametrize("kind", GRADIENTS)
def test_the_distance_moved_is_float32s_and_no_step_is_twice_as_long(kind):
    for found, cell in cells(kind, (1e-6, 1e-3, 10)):
        assert found["distance"] == pytest.approx(1, abs=0.1), cell
        assert found["largest step"] < 2, cell


@pytest.mark.parametrize("kind", ["gaussian", "sparse", "constant"])
def test_the_distance_moved_is_float32s_at_the_ends_of_the_range(kind):
    for found, cell in cells(kind, (1e-9, 1e4)):
        assert found["distance"] == pytest.approx(1, abs=0.1), cell


@pytest.mark.parametrize("options", [{}, {"b2": 0.999}, {"nesterov": True}])
def test_no_step_is_longer_than_1_8_whatever_the_gradients(options):
    rng = np.random.default_rng(0)
    grads = jnp.float32(rng.standard_cauchy((200, 4096)) * np.logspace(-14, 14, 4096))
    tx = aj.scale_by_adam(moments="packed8", **options)
    steps = jax.lax.scan(lambda s, g: tx.update(g, s)[::-1], tx.init(grads[0]), grads)[1]
    assert np.abs(steps).max() < 1.8001


@pytest.mark.parametrize("options", [{"nesterov": True}, {"eps": 1e-3}])
@pytest.mark.parametrize("kind", ["gaussian", "constant"])
def test_other_settings_move_as_far_as_in_float32(kind, options):
    grads = GRADIENTS[kind](np.random.default_rng(0), (500, 2048)) * np.logspace(-4, 0, 2048)
    ours, exact = (
        np.abs(run(aj.adam(1.0, moments=name, **options), jnp.zeros(2048), jnp.float32(grads))[0])
        for name in ("packed8", "float32")
    )
    assert ours.mean() == pytest.approx(exact.mean(), rel=0.1)


@pytest.mark.parametrize("b2", [0.95, 0.999])
def test_idle_rows_stay_still_and_then_learn(b2):
    tx, zeros = aj.adam(1e-3, b2=b2, moments="packed8"), jnp.zeros((2, 128))
    busy = jnp.broadcast_to(jnp.logspace(-4, 0, 128), zeros.shape)
    # The first row never had a gradient. The second had, and first moves what it still owes.
    params, state = repeat(tx, zeros, busy.at[0].set(0), 100)
    before, state = repeat(tx, params, zeros, 1000, state=state)
    params, state = repeat(tx, before, zeros, 100_000, state=state)
    np.testing.assert_array_equal(params, before)
    assert not np.any(params[0])

    moved = params - repeat(tx, params, busy, 1000, state=state)[0]
    # Adam's steps are 1 in the end, and longer while v fills again.
    assert np.all((moved.mean(1) > 0.95) & (moved.mean(1) < 1.8))


@each_way
def test_small_steps_add_up_in_bfloat16(way):
    grads = jnp.broadcast_to(jnp.logspace(-4, 0, 128), (128, 128))
    params, _ = repeat(
        aj.adam(1e-4, moments="packed8"), jnp.ones((128, 128), "bfloat16"), grads, 1000, way
    )
    assert 1 - wide(params).mean() == pytest.approx(0.1, rel=0.05)


def test_a_group_may_have_it_beside_other_formats():
    groups = [aj.Group("a", moments="packed8"), aj.Group("b", moments="packed16")]
    tx, ones = aj.adam(0.1, groups=groups), dict.fromkeys("abc", jnp.ones(1000))
    params, state = aj.step(tx, ones, tx.init(ones), ones)
    assert (state.packed8["a"].dtype, state.packed["b"].dtype) == ("uint8", "uint16")
    for name in ones:
        np.testing.assert_allclose(params[name], 0.9, rtol=1e-6)
        assert aj.get_moments(state).mu[name].min() > 0


def test_injected_hyperparameters_give_the_same_run():
    def build(b1, b2):
        return aj.adam(0.1, b1, b2, moments="packed8")

    params, grads = jnp.zeros(1000), jnp.float32(np.random.default_rng(0).normal(size=(5, 1000)))
    injected = run(optax.inject_hyperparams(build)(0.9, 0.999), params, grads)[0]
    assert np.mean(np.abs(injected - run(build(0.9, 0.999), params, grads)[0]) > 1e-4) < 0.01


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"b1": 0.95}, "suit b1=0.9"),
        ({"b1": 0.8}, "suit b1=0.9"),
        ({"b2": 0.9999}, "needs b2 from 0.9 to 0.999"),
        ({"groups": [aj.Group("*", b2=0.85)]}, "needs b2"),
        ({"eps": 1e-10}, "eps of 1e-8"),
        ({"eps_root": 1e-8}, "eps_root"),
        ({"amsgrad": True}, "no room"),
    ],
)
def test_what_it_cannot_do_is_refused_with_the_format_to_use(options, reason):
    with pytest.raises(ValueError, match=f"{reason}.*se moments='"):
        aj.adamw(0.1, moments="packed8", **options)
