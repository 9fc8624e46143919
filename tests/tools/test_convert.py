"""A running optimizer gains stages, changes its accumulator, or narrows its weights."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import adamw_jax as aj
from tests.helpers import assert_same_bits, assert_same_run, at, random_tree, run

SHAPES = {"kernel": (6, 5), "bias": (5,)}
PARAMS, GRADS = random_tree(0, shapes=SHAPES), random_tree(1, steps=24, shapes=SHAPES)
FIRST, SECOND = at(GRADS, slice(11)), at(GRADS, slice(11, 24))
SCHEDULE = optax.linear_schedule(0.01, 0.001, 24)
OURS = aj.adamw(SCHEDULE, b2=0.999, weight_decay=1e-4, mask=None)
THEIRS = optax.adamw(SCHEDULE)


def watched(window=8, tx=OURS):
    return aj.chain(
        aj.skip_spikes(window),
        aj.clip_per_leaf(100.0),
        tx,
        aj.average_weights(0.9),
        aj.track_norms(),
    )


def test_a_running_optimizer_gains_every_stage_and_goes_on_as_before():
    params, old = run(OURS, PARAMS, FIRST)
    tx = aj.accumulate(watched(128), 2)
    state = aj.convert_state(tx, old, params)
    assert_same_bits(aj.get_average(state), params)
    twice = jax.tree.map(lambda g: jnp.repeat(g, 2, axis=0), SECOND)
    assert_same_run(run(tx, params, twice, state=state)[0], run(OURS, PARAMS, GRADS)[0])


def test_the_stages_keep_what_they_learned_when_the_chain_changes():
    params, old = run(watched(), PARAMS, FIRST)
    new = aj.convert_state(aj.accumulate(watched(), 2), old, params).others[0]
    assert_same_bits(new, old)

    longer = aj.convert_state(watched(16), old, params)
    assert (old.recent_norms_seen, longer.recent_norms_seen) == (8, 0)
    assert_same_bits(longer.average, old.average)


WINDOWS = {
    "from MultiSteps": (optax.MultiSteps(THEIRS, 4), aj.accumulate(OURS, 4)),
    "to MultiSteps": (aj.accumulate(OURS, 4), optax.MultiSteps(THEIRS, 4)),
    "to another chain": (aj.accumulate(OURS, 4), aj.accumulate(watched(128), 4)),
}


@pytest.mark.parametrize("calls", [8, 11], ids=["between steps", "in mid-window"])
@pytest.mark.parametrize(("old", "new"), WINDOWS.values(), ids=WINDOWS)
def test_an_accumulation_window_is_carried(old, new, calls):
    params, state = run(old, PARAMS, at(GRADS, slice(calls)))
    state = aj.convert_state(new, state, params)
    result = run(new, params, at(GRADS, slice(calls, 24)), state=state)[0]
    assert_same_run(result, run(optax.MultiSteps(THEIRS, 4), PARAMS, GRADS)[0])


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (aj.accumulate(OURS, 4), OURS),
        (aj.accumulate(OURS, 4), optax.MultiSteps(OURS, 2)),
        (optax.chain(THEIRS, optax.apply_every(4)), OURS),
    ],
    ids=["no window", "a shorter MultiSteps", "apply_every"],
)
def test_a_half_filled_window_is_never_dropped(old, new):
    params, state = run(old, PARAMS, FIRST)
    with pytest.raises(ValueError, match="3 micro-batches into a step"):
        aj.convert_state(new, state, params)
    params, state = run(old, params, at(SECOND, slice(1)), state=state)
    assert_same_bits(aj.get_moments(aj.convert_state(new, state, params)), aj.get_moments(state))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_float32_run_moves_to_16_bit_weights_with_its_low_bits(dtype):
    master, old = run(aj.adam(1e-3), PARAMS, FIRST)
    tx = aj.chain(aj.adam(1e-3, rounding="compensated"), aj.average_weights(0.9))
    params = optax.tree.cast(master, dtype)
    state = aj.convert_state(tx, old, params, master=master)
    assert_same_bits(aj.get_average(state), master)
    expected = optax.tree.cast(run(aj.adam(1e-3), master, SECOND, state=old)[0], dtype)
    assert_same_bits(run(tx, params, SECOND, state=state)[0], expected)


def test_a_master_that_cannot_be_kept_is_an_error():
    state, params = OURS.init(PARAMS), optax.tree.cast(PARAMS, "bfloat16")
    with pytest.raises(ValueError, match="rounding='compensated'"):
        aj.convert_state(OURS, state, params, master=PARAMS)
    tx = aj.adam(1e-3, rounding="compensated")
    with pytest.raises(ValueError, match="'bias' is not its master cast to bfloat16"):
        aj.convert_state(tx, state, params, master=jax.tree.map(np.negative, PARAMS))
