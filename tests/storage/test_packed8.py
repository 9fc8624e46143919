import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import adamw_jax as aj
from adamw_jax._storage import packed8
from benchmarks.formats import GRADIENTS, compare
from tests.helpers import assert_same_run, each_way, repeat, run, wide

SHIFTS = jnp.float32([0.3, 1.5])
ROOT_SCALE, RATIO_SCALE = 2 ** np.float64(SHIFTS)


def documented(code):
    """The format as the manual states it."""
    k, index = np.divmod(code - 1, 11)
    root = np.select([code == 0, code < 254], [0, 4.0**k / 2**30 * ROOT_SCALE], np.nan)
    level = np.array([-14, -4, -3, -2, -1, 0, 1, 2, 3, 4, 14])[index]
    return root * level / 5 * RATIO_SCALE, root**2


def encode(m, v):
    return packed8.encode(m, v, lambda _: jnp.uint32(2**31), *SHIFTS)


def test_every_code_means_what_the_manual_says():
    codes = np.arange(256)
    found = packed8.decode(jnp.asarray(codes, "uint8"), *SHIFTS)
    np.testing.assert_allclose(found, documented(codes), rtol=1e-6)


def test_stored_values_are_encoded_as_they_are():
    codes = jnp.arange(255, dtype="uint8")
    np.testing.assert_array_equal(encode(*packed8.decode(codes, *SHIFTS)), codes)


def test_values_out_of_range_saturate():
    found = encode(jnp.array([0, 1e19, -1e9]), jnp.array([1e-36, 1e36, 1.0]))
    np.testing.assert_array_equal(np.divmod(found - 1, 11), ([0, 22, 15], [5, 10, 0]))


def gradients(kind):
    return np.float32(GRADIENTS[kind](np.random.default_rng(1), (3000, 2048)))


@pytest.mark.parametrize("kind", GRADIENTS)
def test_the_distance_moved_is_float32s_and_no_step_is_twice_as_long(kind):
    grads = gradients(kind)
    for b2, scale in itertools.product((0.9, 0.95, 0.99, 0.999), (1e-9, 1e-3, 100)):
        found = compare(grads * scale, "packed8", b2)
        assert found["distance"] == pytest.approx(1, abs=0.1), (b2, scale)
        # Below eps float32's steps shrink, and packed8's noise does not. See the manual.
        assert found["largest step"] < (2 if scale > 1e-8 else 25), (b2, scale)


@pytest.mark.parametrize("options", [{}, {"b2": 0.999}, {"nesterov": True}])
def test_no_step_is_twice_the_learning_rate_whatever_the_gradients(options):
    rng = np.random.default_rng(0)
    grads = jnp.float32(rng.standard_cauchy((200, 4096)) * np.logspace(-14, 14, 4096))
    tx = aj.scale_by_adam(moments="packed8", **options)
    steps = jax.lax.scan(lambda s, g: tx.update(g, s)[::-1], tx.init(grads[0]), grads)[1]
    assert np.abs(steps).max() < 2


@pytest.mark.parametrize("b2", [0.95, 0.999])
def test_the_moments_follow_float32s_from_the_first_step_on(b2):
    """In a young run, m / sqrt(v) is many times what it will be."""
    grads = jnp.float32(np.random.default_rng(0).normal(size=(30, 20_000)) * 1e-3)
    for steps in (1, 5, 30):
        ours, exact = (
            aj.get_moments(run(aj.adam(1.0, b2=b2, moments=name), grads[0], grads[:steps])[1])
            for name in ("packed8", "float32")
        )
        ratio, exact_ratio = (x.mu / np.sqrt(x.nu) for x in (ours, exact))
        assert np.mean(ratio * exact_ratio) / np.mean(exact_ratio**2) == pytest.approx(1, abs=0.2)
        assert np.mean(np.sqrt(exact.nu / ours.nu)) == pytest.approx(1, abs=0.25)


def test_v_decays_with_no_rounding():
    tx, grads = aj.adam(1.0, moments="packed8"), jnp.logspace(-2, 0, 1000)
    _, before = repeat(tx, grads, grads, 3)
    _, after = repeat(tx, grads, 0 * grads, 100, state=before)
    old, new = (aj.get_moments(state).nu for state in (before, after))
    np.testing.assert_allclose(new, old * 0.95**100, rtol=1e-4)


def test_a_leaf_with_no_gradient_keeps_its_v():
    tx, ones = aj.adam(1.0, moments="packed8"), dict.fromkeys("ab", jnp.ones(100))
    _, before = repeat(tx, ones, ones, 3)
    _, after = repeat(tx, ones, ones | {"b": None}, 20, state=before)
    np.testing.assert_array_equal(aj.get_moments(after).nu["b"], aj.get_moments(before).nu["b"])


@pytest.mark.parametrize("clip_first", [True, False])
@each_way
def test_a_held_leaf_keeps_its_moments_when_the_grid_starts_over(way, clip_first):
    members = [aj.clip_per_leaf(), aj.scale_by_adam(moments="packed8")][:: 1 if clip_first else -1]
    tx, ones = aj.chain(*members, aj.scale_by_lr(1.0)), dict.fromkeys("ab", jnp.ones(100))
    state = repeat(tx, ones, ones, 12, way)[1]
    for starts_over in (False, True):
        new = repeat(tx, ones, ones | {"a": ones["a"] * jnp.nan}, 1, way, state=state)[1]
        assert (new.packed8_root_shift > state.packed8_root_shift) == starts_over
        before, after = aj.get_moments(state), aj.get_moments(new)
        # They follow the grid by one step: v decays once, and the levels narrow a little.
        np.testing.assert_allclose(after.nu["a"], 0.95 * before.nu["a"], rtol=1e-5)
        np.testing.assert_allclose(after.mu["a"], 0.95 * before.mu["a"], rtol=0.01)
        state = new


@pytest.mark.parametrize("place", [0, 1, 2])
def test_a_step_that_is_both_held_and_skipped_leaves_the_codes_alone(place):
    members = [aj.scale_by_adam(moments="packed8"), aj.clip_per_leaf()]
    members.insert(place, aj.skip_spikes())
    tx, ones = aj.chain(*members), jnp.ones(100)
    _, before = repeat(tx, ones, ones, 13)  # The grid starts over at the next step.
    _, after = repeat(tx, ones, ones * jnp.nan, 1, state=before)
    assert after.count == 13
    np.testing.assert_array_equal(after.packed8, before.packed8)


def test_a_conversion_keeps_the_mean_step_of_a_leaf_whose_moments_are_all_alike():
    ones, tx = jnp.ones(10_000), aj.adam(1.0, moments="packed8")
    for size in (1.1, 1.9, 3.5):
        _, state = repeat(aj.adam(1.0), ones, size * ones, 200)
        found = aj.get_moments(aj.convert_state(tx, state, ones))
        assert np.mean(found.nu**-0.5) == pytest.approx(1 / size, rel=0.03)
        assert np.mean(found.mu / np.sqrt(found.nu)) == pytest.approx(1, rel=0.03)


@pytest.mark.parametrize("old_format", ["float32", "packed8"])
@pytest.mark.parametrize(("old_b2", "b2"), [(0.999, 0.999), (0.95, 0.999), (0.999, 0.95)])
def test_a_young_run_keeps_its_momentum_through_a_conversion(old_format, old_b2, b2):
    """At step 10 with b2=0.999, m / sqrt(v) is 6.5, which the levels of a grown run cannot hold."""
    grads, old_tx = jnp.logspace(-4, -2, 4096), aj.adam(1.0, b2=old_b2, moments=old_format)
    _, state = repeat(old_tx, grads, grads, 10)
    found = aj.get_moments(
        aj.convert_state(aj.adam(1.0, b2=b2, moments="packed8"), state, grads, old_tx)
    )
    exact = (1 - 0.9**10) / (1 - b2**10) ** 0.5
    assert np.mean(found.mu / np.sqrt(found.nu)) == pytest.approx(exact, rel=0.15)


def test_a_conversion_leaves_each_adam_of_a_partition_on_its_own_grid():
    adams = {b2: aj.adam(1.0, b2=b2, moments="packed8") for b2 in (0.95, 0.999)}
    tx, ones = (
        optax.partition(adams, {"a": 0.95, "b": 0.999}),
        dict.fromkeys("ab", jnp.ones(4096)),
    )
    _, state = repeat(tx, ones, ones, 10)
    assert_same_run(aj.convert_state(tx, state, ones, tx), state, flips=0)


def test_the_moments_of_a_batch_of_states_are_each_ones_own():
    tx, ones = aj.adam(1.0, moments="packed8"), jnp.ones((2, 5))
    states = [repeat(tx, ones, ones, steps)[1] for steps in (1, 9)]
    both = aj.get_moments(jax.tree.map(lambda *x: jnp.stack(x), *states))
    np.testing.assert_allclose(both.mu, [aj.get_moments(state).mu for state in states], rtol=1e-6)


def test_a_state_of_zeros_is_a_fresh_one():
    tx, grads = aj.adam(1.0, moments="packed8"), jnp.arange(9.0)
    zeros = jax.tree.map(jnp.zeros_like, tx.init(grads))
    np.testing.assert_allclose(tx.update(grads, zeros)[0], -np.sign(grads), rtol=1e-5)


def test_betas_that_are_scheduled_to_zero_leave_the_run_finite():
    betas = {"b1": optax.linear_schedule(0.9, 0, 3), "b2": optax.linear_schedule(0.95, 0, 3)}
    tx = optax.inject_hyperparams(aj.adam)(0.1, moments="packed8", **betas)
    params, _ = repeat(tx, jnp.zeros(1000), jnp.ones(1000), 10)
    assert -2 < params.mean() < -0.5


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
        found = aj.get_moments(state)
        ratio = np.mean(found.mu[name] / np.sqrt(found.nu[name]))
        assert ratio == pytest.approx(0.1 / 0.05**0.5, rel=0.1)


def test_injected_hyperparameters_give_the_same_run():
    def build(b1, b2):
        return aj.adam(0.1, b1, b2, moments="packed8")

    params, grads = jnp.zeros(1000), jnp.float32(np.random.default_rng(0).normal(size=(5, 1000)))
    injected = run(optax.inject_hyperparams(build)(0.9, 0.999), params, grads)[0]
    assert np.mean(np.abs(injected - run(build(0.9, 0.999), params, grads)[0]) > 1e-4) < 0.01


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"b1": 0.95}, "for b1=0.9"),
        ({"b1": 0.8}, "for b1=0.9"),
        ({"groups": [aj.Group("*bias", b2=0.99)]}, "share one grid"),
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
