"""16-bit weights among other transformations. Right is what the same code does in float32."""

import functools
import random

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import adamw_jax as aj
from tests.helpers import assert_same_bits, run, stock, wide

STEPS, RATE = 1000, 1e-4


def adamw(**options):
    return aj.adamw(RATE, **{"weight_decay": 0.0} | options)


def moved(tx, dtype, way, start=0.75, lookahead=False, steps=STEPS):
    """The mean distance of one matrix under a gradient of 1."""
    params = {"kernel": jnp.full((96, 96), start, dtype)}
    grads = jax.tree.map(jnp.ones_like, params)
    params = optax.LookaheadParams.init_synced(params) if lookahead else params
    tx = optax.with_extra_args_support(tx)

    def take(_, carry):
        return way(tx, grads, carry[1], carry[0], value=jnp.float32(1))

    end = jax.jit(lambda p: jax.lax.fori_loop(0, steps, take, (p, tx.init(p))))(params)[0]
    return start - wide(jax.tree.leaves(end)[0]).mean()


def injected(tx):
    return optax.inject_hyperparams(lambda unused: tx, hyperparam_dtype=jnp.float32)(0.0)


def muon():
    axes = optax.contrib.MuonDimensionNumbers()
    return optax.contrib.scale_by_muon(weight_dimension_numbers={"kernel": axes})


def after(member):
    return lambda tx: optax.chain(tx, member)


CORES = {
    "adamw": adamw,
    "packed16": lambda: adamw(moments="packed16", clip_norm=1.0),
    "in parts": lambda: optax.chain(aj.scale_by_adam(), aj.scale_by_lr(RATE)),
    "no scale_by_lr": lambda: aj.chain(aj.scale_by_adam(), optax.scale(-RATE)),
    "lion": lambda: aj.chain(optax.scale_by_lion(), aj.scale_by_lr(RATE)),
    "muon": lambda: aj.chain(muon(), aj.scale_by_lr(100 * RATE)),
}
HARMLESS = {
    "zero_nans": after(optax.zero_nans()),
    "scale by 1": after(optax.scale(1.0)),
    "apply_every": after(optax.apply_every(4)),
    "mask of none": after(optax.masked(optax.scale(0.5), {"kernel": False})),
    "clip first": lambda tx: optax.named_chain(("clip", optax.clip(2.0)), ("rest", tx)),
    "partition": lambda tx: optax.partition({0: tx, 1: optax.sgd(1.0)}, {"kernel": 0}),
    "MultiSteps": lambda tx: optax.MultiSteps(tx, 2).gradient_transformation(),
    "inject_hyperparams": injected,
    "apply_if_finite": lambda tx: optax.apply_if_finite(tx, 3),
}
HARMFUL = {
    "scale 0.4": after(optax.scale(0.4)),
    "scale 1.4": after(optax.scale(1.4)),
    "schedule": after(optax.scale_by_schedule(optax.linear_schedule(1.0, 0.2, STEPS))),
    "ema": after(optax.ema(0.9)),
    "reduce_on_plateau": after(optax.contrib.reduce_on_plateau(0.6, 200)),
    "clip the step": after(optax.clip(RATE / 2)),
    "schedule_free": lambda tx: optax.contrib.schedule_free(tx, RATE),
}


def draw(seed):
    """Over the seeds, every wrapper is innermost once, with each core and dtype in turn."""
    rng, wrappers = random.Random(seed), HARMLESS | HARMFUL
    names = [list(wrappers)[seed % len(wrappers)], *rng.sample(list(wrappers), rng.randint(0, 1))]
    if "apply_every" in names and "MultiSteps" in names:
        names.pop()
    core = list(CORES)[seed % len(CORES)]
    tx = functools.reduce(lambda tx, name: wrappers[name](tx), names, CORES[core]())
    return tx, [core, *names], rng.choice(["bfloat16", "float16"])


@pytest.mark.parametrize("seed", range(len(HARMLESS | HARMFUL)))
def test_a_composition_is_right_or_refused(seed):
    tx, names, dtype = draw(seed)
    right = pytest.approx(moved(tx, "float32", stock), rel=0.02)
    assert moved(tx, dtype, aj.step) == right, names
    assert moved(aj.chain(tx), dtype, stock) == right, names
    if HARMFUL.keys() & names:
        with pytest.raises(ValueError, match=r"'kernel' is rounded.*aj\.step.*aj\.chain"):
            moved(tx, dtype, stock)
    else:
        assert moved(tx, dtype, stock) == right, names


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_lookahead_is_right_or_refused(dtype):
    tx = optax.lookahead(adamw(), 5, 0.5)
    clipped = aj.chain(aj.clip_by_global_norm(1.0), optax.clip(1.0), tx)
    for outer, way in [(tx, aj.step), (clipped, stock)]:
        assert moved(outer, dtype, way, lookahead=True) == pytest.approx(0.05, rel=0.02)
    with pytest.raises(ValueError, match="Optax's lookahead changes it"):
        moved(tx, dtype, stock, lookahead=True)


@pytest.mark.parametrize(
    "tx",
    [optax.adamw(RATE, weight_decay=0), optax.sgd(RATE), optax.sgd(RATE / 100, momentum=0.99)],
    ids=["adamw", "no count", "momentum"],
)
def test_step_is_right_for_plain_optax(tx):
    assert moved(tx, "bfloat16", aj.step) == pytest.approx(moved(tx, "float32", stock), rel=0.02)


def test_nearest_asks_for_what_optax_does():
    assert moved(optax.chain(adamw(rounding="nearest"), optax.scale(0.6)), "bfloat16", stock) == 0


def test_a_chain_that_only_prepares_the_gradient_does_not_round_it():
    tx = optax.chain(aj.chain(optax.scale(1e-4)), adamw())
    for way in (aj.step, stock):
        assert moved(tx, "bfloat16", way) == pytest.approx(0.1, rel=0.02)


def averaging():
    def update(updates, average, params):
        return updates, optax.incremental_update(params, average, 0.001)

    return optax.GradientTransformation(lambda params: params, update)


@pytest.mark.parametrize("saved_in", ["float32", "bfloat16"])
def test_a_members_own_state_moves_as_in_float32(saved_in):
    def lag(dtype, state_dtype):
        tx, params = aj.chain(adamw(), averaging()), jnp.full((96, 96), 0.75, dtype)
        state = tx.init(params)
        assert state.others[0].dtype == "float32"
        carry = params, state._replace(others=(state.others[0].astype(state_dtype),))
        ones = jnp.ones_like(params)
        carry = jax.lax.fori_loop(0, STEPS, lambda _, c: stock(tx, ones, c[1], c[0]), carry)
        return 0.75 - wide(carry[1].others[0]).mean()

    assert lag("bfloat16", saved_in) == pytest.approx(lag("float32", "float32"), rel=0.02)


def test_a_jitted_member_is_right_each_time_that_it_is_traced():
    member = adamw()
    member = optax.GradientTransformation(member.init, jax.jit(member.update))
    for chain, way in [(aj.chain, stock), (optax.chain, aj.step)]:
        first, second = (moved(chain(member, optax.scale(0.4)), "bfloat16", way) for _ in "12")
        assert first == second == pytest.approx(0.04, rel=0.02)


def test_updates_have_the_dtype_of_wider_gradients_and_so_fit_a_cond():
    tx = adamw(groups=[aj.Group("frozen", frozen=True)])
    params = dict.fromkeys(("kernel", "frozen"), jnp.full((96, 96), 0.75, "bfloat16"))
    grads, state = optax.tree.ones_like(params, "float32"), tx.init(params)
    updates, _ = jax.lax.cond(
        True, lambda: tx.update(grads, state, params), lambda: (optax.tree.zeros_like(grads), state)
    )
    assert_same_bits(optax.apply_updates(params, updates), aj.step(tx, grads, state, params)[0])


def test_a_state_that_starts_afresh_does_not_bring_the_same_bits_back():
    tx = aj.sgd(RATE)

    def five_steps(params, key):
        state = tx.init(params)
        for grads in (1 + 0.3 * jax.random.normal(key, (5, *params.shape))).astype(params.dtype):
            params, state = aj.step(tx, grads, state, params)
        return params, None

    keys = jax.random.split(jax.random.key(0), 200)
    end = wide(jax.lax.scan(five_steps, jnp.full((32, 32), 1.5, "bfloat16"), keys)[0])
    # Fresh bits at every step would give a deviation of 0.028.
    assert end.mean() == pytest.approx(1.4, abs=0.004) and end.std() < 1.5 * 0.028
    assert np.all((end < 1.5) & (end > 1.2))


def test_wrapped_compensated_rounding_keeps_its_state_in_a_chain():
    inner = optax.MultiSteps(adamw(rounding="compensated"), 2).gradient_transformation()
    tx = aj.chain(optax.clip(2.0), inner)
    assert tx.init(jnp.ones(3, "bfloat16")).others[1].inner_opt_state.residual.dtype == "int16"
    assert moved(tx, "bfloat16", stock) == pytest.approx(0.05, abs=2**-9)


@pytest.mark.parametrize("shape", [(), (8,)])
def test_a_small_leaf_moves_under_an_optimizer_with_no_count(shape):
    tx, params = optax.sgd(RATE / 10, 0.9), jnp.full(shape, 0.75, "bfloat16")
    grads = (1 + 0.3 * jax.random.normal(jax.random.key(0), (2000, *shape))).astype("bfloat16")
    # One element takes about 50 random steps of the grid, so it is within 45% at three deviations.
    assert 0.75 - wide(run(tx, params, grads)[0]) == pytest.approx(0.2, rel=0.45)
