"""The family, its identities, and the schedule."""

import inspect

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import adamw_jax as aj
from tests import helpers
from tests.helpers import assert_same_run, at, random_tree, repeat, run, stock, wide

PARAMS, GRADS = random_tree(0), random_tree(1, steps=100)


def test_sgd_with_l2_is_sgd_with_decay():
    def penalised(tx, grads, state, params):
        penalty = jax.grad(lambda p: 0.05 * optax.tree.norm(p, squared=True))(params)
        return stock(tx, optax.tree.add(grads, penalty), state, params)

    expected = run(optax.sgd(0.01), PARAMS, GRADS, penalised)[0]
    for decoupled in (True, False):
        tx = aj.sgd(0.01, 0.1, decoupled=decoupled, mask=None)
        assert_same_run(run(tx, PARAMS, GRADS)[0], expected)


def shrinkage(tx, sizes):
    """Weights of +1 and -1 see the same gradients, of alternating sign: only decay parts them."""
    params = jnp.stack([jnp.ones(len(sizes)), -jnp.ones(len(sizes))])
    grads = (-1.0) ** jnp.arange(400)[:, None, None] * jnp.broadcast_to(
        jnp.array(sizes), params.shape
    )
    params = wide(run(tx, params, grads)[0])
    return (params[0] - params[1]) / 2


def test_adamw_shrinks_every_weight_alike():
    found = shrinkage(aj.adamw(0.01, weight_decay=0.1), [0.0, 0.01, 1.0, 100.0])
    np.testing.assert_allclose(found, (1 - 0.01 * 0.1) ** 400, rtol=1e-5)


def test_adam_with_l2_shrinks_a_weight_with_a_root_of_ten_ten_times_less():
    small, large = -np.log(shrinkage(aj.adam_l2(0.01, weight_decay=0.01), [1.0, 10.0]))
    assert small / large == pytest.approx(10, rel=0.01)


def test_adam_l2_is_pytorchs_adam(torch):
    tensors = helpers.torch_params(torch, PARAMS)
    optimizer = torch.optim.Adam(tensors.values(), 0.01, (0.9, 0.95), weight_decay=0.3)
    ours = run(aj.adam_l2(0.01, weight_decay=0.3, mask=None), PARAMS, GRADS)[0]
    assert_same_run(ours, helpers.torch_run(torch, optimizer, tensors, GRADS))


def test_adam_is_optaxs():
    theirs = run(optax.adam(0.01, b2=0.95), PARAMS, GRADS, stock)[0]
    assert_same_run(run(aj.adam(0.01), PARAMS, GRADS)[0], theirs)


def test_defaults_are_the_same_in_every_function():
    defaults = {k: p.default for k, p in inspect.signature(aj.adamw).parameters.items()}
    transforms = aj.scale_by_adam, aj.add_decayed_weights, aj.scale_by_lr, aj.clip_by_global_norm
    for function in (aj.adam, aj.adam_l2, *transforms):
        for name, p in inspect.signature(function).parameters.items():
            assert (
                name not in defaults or p.default is defaults[name] or p.default == defaults[name]
            )


SCHEDULE = aj.warmup_cosine(0.01, 100)
TAIL = aj.add_decayed_weights(0.1), aj.scale_by_lr(SCHEDULE)
DECAY = {"weight_decay": 0.1, "mask": aj.matrices.tree}


def test_lion_is_optaxs_scaler_with_our_decay():
    ours = run(aj.chain(optax.scale_by_lion(), *TAIL), PARAMS, GRADS)[0]
    assert_same_run(ours, run(optax.lion(SCHEDULE, **DECAY), PARAMS, GRADS, stock)[0])


def test_our_rounding_lets_lion_train_bfloat16():
    tx = aj.chain(
        optax.scale_by_lion(mu_dtype=jnp.float32), aj.add_decayed_weights(), aj.scale_by_lr(1e-4)
    )
    ones = jnp.ones((128, 128), jnp.bfloat16)
    assert wide(repeat(tx, ones, ones, 1000)[0]).mean() == pytest.approx(0.8905, abs=1e-3)


def test_sophia_is_optaxs_scaler_with_our_decay(optimised):
    def loss(params):
        return sum(jnp.sum(x**4) for x in jax.tree.leaves(params))

    def way(tx, _, state, params):
        return aj.step(tx, jax.grad(loss)(params), state, params, obj_fn=loss)

    ours = aj.chain(optax.contrib.sophia(-1.0, weight_decay=0.0), *TAIL)  # Its bare scaler.
    theirs = optax.contrib.sophia(SCHEDULE, weight_decay=0.1, weight_decay_mask=aj.matrices.tree)
    assert_same_run(*(run(tx, PARAMS, GRADS, way)[0] for tx in (ours, theirs)))


def test_muon_takes_the_hidden_matrices_and_adamw_the_rest():
    hidden = aj.matrices & ~aj.embeddings
    axes = optax.contrib.MuonDimensionNumbers()
    scaler = optax.contrib.scale_by_muon(
        weight_dimension_numbers=lambda p: jax.tree.map(lambda _: axes, p)
    )
    muon = aj.chain(scaler, *TAIL)
    tx = optax.partition({True: muon, False: aj.adamw(SCHEDULE)}, hidden.tree)
    ours, adam = run(tx, PARAMS, GRADS)[0], run(aj.adamw(SCHEDULE), PARAMS, GRADS)[0]
    theirs = optax.chain(
        scaler,
        optax.add_decayed_weights(0.1),
        optax.scale_by_learning_rate(SCHEDULE),
    )
    adam["dense"]["kernel"] = run(
        theirs, PARAMS["dense"]["kernel"], GRADS["dense"]["kernel"], stock
    )[0]
    chex.assert_trees_all_close(ours, adam, atol=1e-5)


def test_the_first_step_is_not_wasted():
    tx = aj.sgd(aj.warmup_cosine(1.0, 1000, warmup_steps=100))
    assert aj.metrics(run(tx, PARAMS, at(GRADS, slice(1)))[1])["learning_rate"] == np.float32(0.01)


def test_the_schedule_ends_at_total_steps():
    steps = jnp.arange(100, 1100)
    ours = aj.warmup_cosine(1.0, 1000, warmup_steps=100)(steps)
    np.testing.assert_allclose(
        ours, optax.warmup_cosine_decay_schedule(0, 1, 100, 1000, 0.1)(steps), 1e-5
    )
    with pytest.raises(ValueError, match="warmup_steps=100 is more than total_steps=90"):
        aj.warmup_cosine(1.0, 90, warmup_steps=100)


@pytest.mark.parametrize(
    ("total", "warmup", "expected"),
    [
        (1, None, [1, 0.1, 0.1]),
        (2, 0, [1, 0.55, 0.1]),
        (2, 2, [0.5, 1, 0.1]),
        (200, None, [0.5, 1, 1]),
    ],
)
def test_short_and_traced_schedules(total, warmup, expected):
    rates = jax.jit(lambda n: aj.warmup_cosine(1.0, n, warmup_steps=warmup)(jnp.arange(3)))(total)
    np.testing.assert_allclose(rates, expected, rtol=1e-6)
