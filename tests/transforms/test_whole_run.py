"""Spike skipping, clipping by leaf, averaging and tracking, each beside float64 NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import adamw_jax as aj
from tests import helpers
from tests.helpers import assert_same_bits, assert_same_run, at, each_way, random_tree, run, wide

SHAPES = {"head": (16, 5), "layers": {"kernel": (3, 16, 8), "bias": (3, 8)}}
PARAMS, GRADS = random_tree(0, shapes=SHAPES), random_tree(1, steps=40, shapes=SHAPES)


def scaled(factors):
    """The gradients, with those of some steps multiplied."""
    by_step = np.float32([factors.get(step, 1) for step in range(40)])
    return jax.tree.map(lambda g: (g.T * by_step).T, GRADS)


def kept_by_olmos_rule(values, window, sigmas):
    recent, kept = [], []
    for x in values:
        spike = len(recent) >= window // 2 and x > np.mean(recent) + sigmas * np.std(recent, ddof=1)
        kept.append(np.isfinite(x) and not spike)
        recent = [*recent, x][-window:] if np.isfinite(x) else recent
    return np.array(kept)


@each_way
def test_spikes_of_the_norm_and_the_loss_are_skipped_and_a_lasting_change_is_not(way):
    grads = scaled({1: 3, 12: 1e25, 14: np.nan, 22: 2} | dict.fromkeys(range(32, 40), 5))
    losses = np.random.default_rng(0).normal(3, 0.1, 40) + 10 * (np.arange(40) == 26)
    norms = np.sqrt(sum((g**2).reshape(40, -1).sum(1) for g in jax.tree.leaves(wide(grads))))
    kept = kept_by_olmos_rule(norms, 8, 6) & kept_by_olmos_rule(losses, 8, 6)
    assert np.flatnonzero(~kept).tolist() == [12, 14, 22, 26, 32]

    def with_loss(tx, inputs, state, params):
        return way(tx, inputs[0], state, params, loss=inputs[1])

    adamw = aj.adamw(aj.warmup_cosine(0.1, 40))
    params, state = run(aj.chain(aj.skip_spikes(8), adamw), PARAMS, (grads, losses), with_loss)
    assert_same_run(params, run(adamw, PARAMS, at(grads, kept))[0])
    assert aj.metrics(state)["skipped_steps"] == 5


def test_a_constant_norm_is_no_spike():
    tx = aj.chain(aj.skip_spikes(6), aj.sgd(0.1))
    assert helpers.repeat(tx, PARAMS, PARAMS, 20)[1].skipped == 0


def clipped_by_reference(grads, warmup_steps):
    """`grads` is steps by elements. A gradient that is not finite gives zeros."""
    average, seen, result = 0.0, 0, []
    for g in grads:
        norm = np.linalg.norm(g)
        if not 0 < norm < np.inf:
            result.append(np.zeros_like(g))
            continue
        ratio, decay = (2, 0.8) if seen < warmup_steps else (1.04, 0.99)
        average = average if seen else norm
        result.append(g * min(1, ratio * average / norm))
        average, seen = decay * average + (1 - decay) * np.linalg.norm(result[-1]), seen + 1
    return np.array(result)


@each_way
def test_each_leaf_and_layer_is_clipped_by_its_own_norms(way):
    grads = scaled({0: 0, 1: 1e-3, 20: 100, 30: 0})
    grads["layers"]["bias"] = grads["layers"]["bias"].at[25, 1, 0].set(np.inf)
    tx = aj.chain(aj.clip_per_leaf(warmup_steps=10, stack="layers"), aj.sgd(1.0))
    expected, exact = wide(PARAMS), wide(grads)
    expected["head"] -= clipped_by_reference(exact["head"], 10).sum(0)
    for name, layers in exact["layers"].items():
        for k in range(3):
            expected["layers"][name][k] -= clipped_by_reference(layers[:, k], 10).sum(0)
    assert_same_run(run(tx, PARAMS, grads, way)[0], expected)


@each_way
def test_a_layer_whose_gradient_is_not_finite_is_held_back_alone(way):
    tx = aj.chain(aj.clip_per_leaf(stack="layers"), aj.adamw(0.1, clip_norm=1.0))
    params, state = way(tx, PARAMS, tx.init(PARAMS), PARAMS)
    grads = jax.tree.map(lambda g: g.at[1, 0].set(np.nan) if g.ndim == 3 else g, PARAMS)
    new, after = way(tx, grads, state, params)
    for before, now in [(params, new), (state.mu, after.mu)]:
        changed = before["layers"]["kernel"] != now["layers"]["kernel"]
        assert changed.any((1, 2)).tolist() == [True, False, True]
    assert (aj.metrics(after)["held_leaves"], after.skipped) == (1, 0)


def test_lora_learns_under_clip_per_leaf():
    """The gradient of `a` is zero at first, and then grows with `b`."""
    a, target = random_tree(0, shapes=(8, 2)), random_tree(1, shapes=(8, 2)) @ jnp.ones((2, 8))

    def loss(p):
        return jnp.mean((p["a"] @ p["b"] - target) ** 2)

    def way(tx, _, state, params):
        return aj.step(tx, jax.grad(loss)(params), state, params)

    tx = aj.chain(aj.clip_per_leaf(), aj.adam(aj.warmup_cosine(0.03, 600, warmup_steps=200)))
    assert loss(helpers.repeat(tx, {"a": a, "b": jnp.zeros((2, 8))}, None, 600, way)[0]) < 1e-4


@pytest.mark.parametrize(
    ("chain", "way"), [(aj.chain, aj.step), (aj.chain, helpers.stock), (optax.chain, helpers.stock)]
)
def test_the_average_is_of_the_new_weights(chain, way):
    decay = optax.linear_schedule(0.5, 0.9, 40)
    _, state = run(chain(aj.sgd(0.1), aj.average_weights(decay)), PARAMS, GRADS, way)
    weights = expected = wide(PARAMS)["head"]
    for step, g in enumerate(wide(GRADS)["head"]):
        weights, share = weights - 0.1 * g, 0.5 + 0.01 * step
        expected = share * expected + (1 - share) * weights
    assert_same_run(aj.get_average(state)["head"], expected)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_average_of_bfloat16_weights_moves_wherever_it_stands(dtype):
    groups, ones = [aj.Group("frozen", frozen=True)], jnp.ones((128, 128), "bfloat16")
    tx = aj.chain(aj.average_weights(0.999, dtype=dtype), aj.sgd(1e-4, groups=groups))
    params = {"w": ones, "frozen": ones}
    average = aj.get_average(helpers.repeat(tx, params, params, 1000)[1], params)
    lag = 1e-4 * 999 * (1 - 0.999**1000)
    assert 1 - wide(average["w"]).mean() == pytest.approx(0.1 - lag, rel=0.02)
    assert average["w"].dtype == dtype and average["frozen"] is ones


@each_way
def test_norms_are_of_the_raw_gradient_the_unrounded_update_and_the_new_weight(way):
    params, grads = random_tree(0, "bfloat16", shapes=SHAPES), at(GRADS, 0)
    tx = aj.chain(aj.sgd(1e-4, clip_norm=1.0), aj.track_norms("layers"))
    params, state = way(tx, grads, tx.init(params), params)
    found, total = aj.metrics(state), float(optax.tree.norm(grads))
    for key, tree, factor in [
        ("grad", grads, 1),
        ("update", grads, 1e-4 / total),
        ("weight", params, 1),
    ]:
        tree = wide(tree)
        expected = {"head": np.linalg.norm(tree["head"])}
        for name, x in tree["layers"].items():
            expected[f"layers/{name}"] = np.linalg.norm(x.reshape(3, -1), axis=1)
        for path, norm in expected.items():
            np.testing.assert_allclose(found[f"{key}_norms"][path], factor * norm, rtol=1e-5)
    assert (found["grad_norm"], found["update_norm"]) == pytest.approx((total, 1e-4), rel=1e-5)

    found = aj.metrics(way(tx, grads | {"layers": None}, state, params)[1])
    assert found["grad_norm"] == pytest.approx(np.linalg.norm(grads["head"]), rel=1e-5)


@helpers.cpu_only
def test_all_of_them_together_read_the_gradient_twice():
    members = aj.skip_spikes(), aj.adamw(0.1, clip_norm=1.0), aj.average_weights(0.9)
    kernel = PARAMS["layers"]["kernel"]
    text = helpers.compiled(aj.chain(*members, aj.track_norms("")), kernel).as_text()
    assert text.count('custom_call_target="adamw_jax_') == 2
    assert not helpers.xla_passes_over(text, kernel)


def test_a_group_may_have_a_schedule_of_its_own():
    tx = aj.sgd(1.0, groups=[aj.Group("layers/*", lr_scale=lambda step: step >= 39)])
    params, _ = run(tx, PARAMS, GRADS)
    assert_same_bits(params["layers"], optax.tree.sub(PARAMS, at(GRADS, 39))["layers"])


def test_warmup_stable_decay_is_optaxs_three_pieces():
    pieces = (
        optax.linear_schedule(0.1, 1, 9),
        optax.constant_schedule(1),
        optax.linear_schedule(1, 0.1, 100),
    )
    steps, theirs = jnp.arange(1100), optax.join_schedules(pieces, [10, 900])
    traced = jax.jit(lambda total: aj.warmup_stable_decay(1.0, total)(steps))(1000)
    for ours in (aj.warmup_stable_decay(1.0, 1000)(steps), traced):
        np.testing.assert_allclose(ours, theirs(steps), rtol=1e-5)
    assert aj.warmup_stable_decay(1.0, 4, decay_steps=0, end_lr=0)(jnp.arange(5)).tolist() == [
        1,
        1,
        1,
        1,
        0,
    ]


@pytest.mark.parametrize(
    ("factory", "options"),
    [
        (aj.skip_spikes, {"window": 1}),
        (aj.skip_spikes, {"window": 0.5}),
        (aj.skip_spikes, {"sigmas": 0}),
        (aj.clip_per_leaf, {"ratio": 0.9}),
        (aj.clip_per_leaf, {"stack": ["layers"]}),
        (aj.average_weights, {"decay": 1.0}),
        (lambda dtype: aj.average_weights(0.9, dtype=dtype), {"dtype": "int8"}),
        (lambda every: aj.accumulate(aj.sgd(0.1), every), {"every": 0}),
        (lambda dtype: aj.accumulate(aj.sgd(0.1), 2, dtype=dtype), {"dtype": "float16"}),
        (lambda **o: aj.warmup_stable_decay(1.0, 100, **o), {"decay_steps": 100}),
        (lambda **o: aj.state_shardings(aj.sgd(0.1), PARAMS, **o), {"memory_kind": "disk"}),
    ],
)
def test_a_bad_argument_is_named_at_construction(factory, options):
    with pytest.raises((TypeError, ValueError), match=f"^{next(iter(options))}="):
        factory(**options)


@pytest.mark.parametrize(
    ("tx", "message"),
    [
        (optax.chain(aj.skip_spikes(), aj.adamw(0.1)), "hold back.*aj.chain"),
        (optax.chain(aj.adamw(0.1), aj.track_norms()), "see both.*aj.chain"),
        (optax.chain(aj.average_weights(0.9), aj.adamw(0.1)), "reads the new weights"),
        (aj.chain(optax.masked(aj.average_weights(0.9), True), aj.sgd(0.1)), "reads the new"),
        (aj.chain(optax.masked(aj.skip_spikes(), True), aj.sgd(0.1)), "wrapped or repeated"),
        (aj.track_norms("layer"), "no subtree.*'layers/bias'"),
        (aj.track_norms(""), "share a leading axis"),
    ],
)
def test_what_cannot_work_says_so(tx, message):
    with pytest.raises(ValueError, match=message):
        tx.update(PARAMS, tx.init(PARAMS), PARAMS)


def test_each_replica_has_its_own_metrics_and_a_norm_that_is_not_finite_is_nan():
    tx = aj.chain(aj.clip_per_leaf(), aj.sgd(1.0), aj.track_norms())
    grads = jnp.array([[3.0, 4.0], [np.nan, 0.0]])
    state = jax.vmap(lambda g: aj.step(tx, g, tx.init(g), jnp.ones(2))[1])(grads)
    for found in (aj.metrics(state), jax.jit(aj.metrics)(state)):
        np.testing.assert_allclose(found["grad_norm"], [5, np.nan])
        assert found["held_leaves"].tolist() == [0, 1]


@each_way
def test_a_second_average_is_of_the_new_weights_too(way):
    tx = aj.chain(aj.average_weights(0.9), aj.average_weights(0.5), aj.sgd(0.1))
    _, state = way(tx, 5.0, tx.init(1.0), 1.0)
    assert_same_run([aj.get_average(state), aj.get_average(state.others)], [0.95, 0.75])
