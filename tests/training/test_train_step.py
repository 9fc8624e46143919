import functools
import operator

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import adamw_jax as aj
from tests import helpers
from tests.helpers import FORMATS, assert_same_bits, assert_same_run, at, random_tree, wide

SHAPES = {
    "embedding": (32, 16),
    "model": {"layers": {"kernel": (3, 16, 16), "bias": (3, 16), "frozen": (3, 16, 16)}},
}
STACK = "model/layers"
TOKENS = np.random.default_rng(0).integers(32, size=(16, 6))
BATCH = {"tokens": TOKENS, "key": jax.random.key(0), "scale": 1.0}


def model(dtype="float32"):
    params = jax.tree.map(lambda x: x / 4, random_tree(0, dtype, shapes=SHAPES))
    params["model"]["layers"]["index"] = jnp.arange(3)
    return params


def embed(params, batch):
    x = optax.tree.cast(params["embedding"], "float32")[batch["tokens"]]
    return {"x": x, "penalty": jnp.float32(0), "depth": jnp.int32(0)}


def block(layer, carry, batch):
    kept = jax.random.bernoulli(jax.random.fold_in(batch["key"], layer["index"]), 0.9, (16,))
    h = jnp.tanh(carry["x"] @ (layer["kernel"] + layer["frozen"]) + layer["bias"]) * kept
    return {
        "x": carry["x"] + h,
        "penalty": carry["penalty"] + (h**2).mean(),
        "depth": carry["depth"] + 1,
    }


def head(params, carry, batch):
    logits = carry["x"] @ params["embedding"].T  # Tied.
    loss = -jnp.sum(jax.nn.log_softmax(logits) * jax.nn.one_hot(batch["tokens"], 32), -1).mean()
    return batch["scale"] * loss + carry["penalty"], carry["depth"]


LOSS = aj.layered(embed, block, head, stack=STACK)


def optimizer(track=STACK, **options):
    groups = [aj.Group("*frozen", frozen=True), aj.Group("model/*", lr_scale=np.array([1, 2, 3]))]
    adamw = aj.adamw(aj.warmup_cosine(0.01, 10), eps=1e-4, groups=groups, **options)
    parts = aj.clip_per_leaf(stack=STACK), adamw, aj.average_weights(0.9), aj.track_norms(track)
    return aj.chain(*parts)


def test_layered_is_a_loop_over_the_layers():
    params = model()
    layers = [at(params["model"]["layers"], k) for k in range(3)]
    carry = functools.reduce(lambda x, layer: block(layer, x, BATCH), layers, embed(params, BATCH))
    assert_same_run(LOSS(params, BATCH), head(params, carry, BATCH))


@pytest.mark.parametrize("name", FORMATS)
def test_release_gives_the_ordinary_steps_weights_and_state(name):
    dtype, options = FORMATS[name]
    tx, params = optimizer(None if name == "bf16" else STACK, **options), model(dtype)
    step = functools.partial(aj.train_step, tx, LOSS, has_aux=True)
    params, state, *_ = step(tx.init(params), params, BATCH, release=True)
    released, ordinary = (step(state, params, BATCH, release=flag) for flag in (True, False))
    assert jax.tree.structure(released) == jax.tree.structure(ordinary)
    assert_same_run(released, ordinary)
    assert released[3] == 3 and np.any(released[0]["embedding"] != params["embedding"])

    for flag in (True, False):
        new, after, *_ = step(state, params, BATCH | {"scale": np.inf}, release=flag)
        assert_same_bits((new, aj.get_moments(after)), (params, aj.get_moments(state)))
        assert aj.metrics(after)["skipped_steps"] == 1


def test_it_is_the_gradient_and_the_step():
    tx, params = optimizer(), model()
    (loss, _), grads = jax.value_and_grad(LOSS, has_aux=True, allow_int=True)(params, BATCH)
    expected = *aj.step(tx, grads, tx.init(params), params), loss
    assert_same_run(
        aj.train_step(tx, LOSS, tx.init(params), params, BATCH, has_aux=True)[:3], expected
    )


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
@pytest.mark.parametrize("options", [{"release": True}, {"microbatches": 2}], ids=str)
def test_sharded_jit_gives_the_same_step(kind, options):
    def dense(layer, x, batch):
        return x + jnp.tanh(x * layer["w"].sum(0, dtype="float32"))

    loss = aj.layered(
        lambda p, b: b * p["gain"], dense, lambda p, x, b: (x**2).mean(), stack="layers"
    )
    params = random_tree(0, "bfloat16", shapes={"gain": (64,), "layers": {"w": (3, 8, 64)}})
    tx = aj.chain(aj.clip_per_leaf(stack="layers"), aj.adamw(0.01, moments="packed16"))
    batch, mesh = random_tree(1, shapes=(8, 64)), helpers.cpu_mesh((4,), kind)
    expected = aj.train_step(tx, loss, tx.init(params), params, batch, **options)
    specs = {"gain": P(), "layers": {"w": P(None, "x")}}, P("x")
    params, batch = jax.device_put(
        (params, batch), jax.tree.map(lambda s: NamedSharding(mesh, s), specs)
    )
    with jax.set_mesh(mesh):
        found = aj.train_step(tx, loss, aj.init_sharded(tx, params), params, batch, **options)
    assert_same_run(found, expected)
    for leaf in (found[0]["layers"]["w"], found[1].packed["layers"]["w"]):
        assert leaf.sharding.is_equivalent_to(params["layers"]["w"].sharding, 3)


def linear(params, batch):
    return jnp.mean(batch @ params.astype("float32"))


def gradient_seen(params, batch, loss_fn=linear, **options):
    """The gradient that reaches the optimizer, and the rest of what `train_step` returns."""
    keep = optax.GradientTransformation(
        lambda p: jnp.zeros(p.shape), lambda g, state, p: (0 * g, g.astype("float32"))
    )
    return aj.train_step(keep, loss_fn, keep.init(params), params, batch, **options)[1:]


@pytest.mark.parametrize(
    ("count", "dtype"), [(n, "bfloat16") for n in (3, 7, 8, 9, 61, 4096)] + [(4096, "float16")]
)
def test_equal_gradients_sum_to_within_a_percent(count, dtype):
    every_mantissa = 2**-10 * np.linspace(1, 2, 128, endpoint=False)
    exact = wide(jnp.asarray(every_mantissa, dtype))
    batch = np.tile(np.float32(exact), (count, 1))
    grads, _ = gradient_seen(jnp.ones(128, dtype), batch, microbatches=count)
    np.testing.assert_allclose(grads, exact, rtol=0.01)


def test_weighted_micro_batches_are_the_whole_batch_even_if_one_is_empty():
    def loss(params, batch):
        return jnp.sum(batch["mask"] * (batch["x"] @ params) ** 2) / batch["mask"].sum(), batch["x"]

    batch = {"x": random_tree(0, shapes=(8, 5)), "mask": np.float32([1, 0, 1, 1, 0, 0, 1, 0])}
    options = {"loss_fn": loss, "has_aux": True}
    *whole, _ = gradient_seen(jnp.ones(5), batch, **options)
    *parts, aux = gradient_seen(
        jnp.ones(5), batch, microbatches=4, weight=lambda b: b["mask"].sum(), **options
    )
    assert_same_run(parts, whole)
    assert_same_bits(aux[2], batch["x"][2::4])


@pytest.mark.parametrize("key", [jax.random.key, jax.random.PRNGKey])
def test_each_micro_batch_gets_a_key_of_its_own(key):
    def loss(params, batch):
        return params.sum(), jax.random.uniform(batch[1])

    batch = np.ones(4), key(0)
    assert (
        len(set(gradient_seen(jnp.ones(1), batch, loss, microbatches=4, has_aux=True)[2].tolist()))
        == 4
    )


def test_under_pmap_replicas_step_on_the_mean():
    tx, params, batch = aj.sgd(1.0), jnp.ones(4), random_tree(0, shapes=(2, 6, 4))
    step = functools.partial(aj.train_step, tx, linear, tx.init(params), params, microbatches=2)
    found = jax.device_get(jax.pmap(step, devices=jax.devices("cpu")[:2])(batch))
    for replica in range(2):
        assert_same_run(at(found, replica), step(batch.reshape(12, 4)))


def masked_mean(params, batch):
    return jnp.sum(batch["mask"] * batch["x"] * params) / batch["mask"].sum()


@pytest.mark.parametrize("microbatches", [1, 2])
def test_weights_count_across_devices_even_if_a_part_is_empty(microbatches):
    batch = {"x": np.float32([[1] * 4, [9] * 4]), "mask": np.float32([[1] * 4, [1, 0, 1, 0]])}
    tx, options = aj.sgd(1.0), {"microbatches": microbatches, "weight": lambda b: b["mask"].sum()}
    step = functools.partial(aj.train_step, tx, masked_mean, tx.init(0.0), 0.0, **options)
    np.testing.assert_allclose(
        jax.pmap(step, devices=jax.devices("cpu")[:2])(batch)[0], -22 / 6, 1e-6
    )


@pytest.mark.parametrize("typed", [True, False], ids=["types", "specs"])
@pytest.mark.parametrize("options", [{"release": True}, {"microbatches": 2}], ids=str)
def test_under_shard_map_pieces_and_replicas_step_on_the_mean(typed, options):
    def loss(gather):
        return aj.layered(
            lambda p, b: b * gather(p["gain"]),
            lambda w, x, b: x * w,
            lambda p, x, b: x.mean(),
            stack="w",
        )

    params, batch = (
        random_tree(0, shapes={"gain": (4,), "w": (3, 4)}),
        random_tree(1, shapes=(8, 4)),
    )
    specs, mesh = {"gain": P("x"), "w": P()}, helpers.cpu_mesh((2,))
    tx, gathering = aj.sgd(1.0, specs=specs), loss(lambda x: jax.lax.all_gather(x, "x", tiled=True))
    local = jax.shard_map(
        lambda p, b: aj.train_step(tx, gathering, tx.init(p), p, b, **options)[0],
        mesh=mesh,
        in_specs=(specs, P("x")),
        out_specs=specs,
        check_vma=typed,
    )
    expected = optax.tree.sub(params, jax.grad(loss(lambda x: x))(params, batch))
    assert_same_run(jax.jit(local)(params, batch), expected)


def test_a_wrapped_accumulator_gets_the_weight_and_no_nan_outlives_its_window():
    inner = aj.chain(aj.sgd(1.0), optax.contrib.reduce_on_plateau(accumulation_size=5))
    for tx, masks, end in [
        (aj.chain(aj.accumulate(inner, 2)), (3, 1), -2),
        (aj.accumulate(inner, 2), (3, 0), -1),
    ]:
        params, state = 0.0, tx.init(0.0)
        for x, mask in zip((1.0, 5.0), masks, strict=True):
            batch = {"x": x, "mask": np.float32(mask)}
            params, state, _ = aj.train_step(
                tx, masked_mean, state, params, batch, weight=operator.itemgetter("mask")
            )
        assert params == end and optax.tree.get(state, "avg_value") == 0


def test_small_shares_are_not_lost_beside_a_large_one():
    exact = wide(jnp.linspace(1, 2, 128, endpoint=False, dtype="bfloat16"))
    batch = np.tile(np.float32(exact), (8, 1)), np.float32([1024] + [3] * 7)
    options = {"microbatches": 8, "weight": lambda b: b[1].sum()}
    grads, _ = gradient_seen(
        jnp.ones(128, "bfloat16"), batch, lambda p, b: linear(p, b[0]), **options
    )
    np.testing.assert_allclose(grads, exact, rtol=0.01)


@pytest.mark.parametrize("wrap", [lambda tx: tx, aj.chain, lambda tx: aj.accumulate(tx, 1)])
def test_lookahead_trains_its_fast_weights(wrap):
    tx, params = wrap(optax.lookahead(aj.sgd(1.0), 1, 0.5)), optax.LookaheadParams(1.0, 1.0)
    assert aj.train_step(tx, lambda p, _: 4 * p.fast, tx.init(params), params, None)[0] == (-1, -1)


def test_a_frozen_leaf_costs_no_gradient():
    @jax.custom_vjp
    def untouchable(x):
        return x

    untouchable.defvjp(lambda x: (x, None), lambda *_: pytest.fail("differentiated"))
    tx, params = aj.sgd(1.0, groups=[aj.Group("base", frozen=True)]), {"base": 2.0, "lora": 1.0}
    new, *_ = aj.train_step(
        tx, lambda p, _: untouchable(p["base"]) * p["lora"], tx.init(params), params, None
    )
    assert new == {"base": 2, "lora": -1}


def test_members_get_the_loss_and_any_optimizer_skips_one_that_is_not_finite():
    tx, params = optax.chain(optax.sgd(1.0), optax.contrib.reduce_on_plateau()), jnp.ones(2)
    params, state, loss = aj.train_step(tx, linear, tx.init(params), params, np.ones((1, 2)))
    assert state[1].best_value == loss == 2
    after = aj.train_step(tx, linear, state, params, np.full((1, 2), np.nan))
    assert_same_bits(after[:2], (params, state))


def test_an_equinox_model_trains_as_it_is():
    mlp = eqx.nn.Sequential([eqx.nn.MLP(2, 1, 4, 1, key=jax.random.key(0)), eqx.nn.Dropout(0.0)])
    tx = aj.adamw(0.01)
    state, losses = tx.init(eqx.filter(mlp, eqx.is_array)), []

    def loss(mlp, x):
        return jnp.mean((jax.vmap(mlp)(x) - 1) ** 2)

    for _ in range(2):
        mlp, state, value = aj.train_step(
            tx, loss, state, mlp, np.eye(2), microbatches=2, donate=True
        )
        losses.append(value)
    assert losses[1] < losses[0] and type(mlp[1].p) is float


def reads_the_stack(params, carry, batch):
    return head(params, carry, batch)[0] + params["model"]["layers"]["bias"].sum(), None


@pytest.mark.parametrize(
    ("tx", "loss", "options", "message"),
    [
        (
            aj.adamw(0.1, clip_norm=1.0),
            LOSS,
            {},
            r"global norm.*clip_per_leaf\(stack='model/layers'",
        ),
        (aj.chain(aj.clip_per_leaf(), aj.adamw(0.1)), LOSS, {}, "whole leaf. Give it stack="),
        (aj.chain(optax.clip(1.0), aj.adamw(0.1)), LOSS, {}, "another package"),
        (optax.sgd(0.1), LOSS, {}, "another package"),
        (aj.adamw(0.1), LOSS, {"microbatches": 2}, "cannot sum it"),
        (aj.accumulate(aj.adamw(0.1), 2), LOSS, {}, "cannot sum it"),
        (aj.adamw(0.1), LOSS.__call__, {}, "Build loss_fn with layered"),
        (
            aj.adamw(0.1),
            aj.layered(embed, block, reads_the_stack, stack=STACK),
            {},
            "reads the stack",
        ),
        (aj.adamw(0.1), aj.layered(embed, block, head, stack="layers"), {}, "no subtree"),
        (aj.adamw(0.1), LOSS, {"microbatches": 5, "release": False}, r"'tokens'.*does not divide"),
        (aj.adamw(0.1), LOSS, {"has_aux": False}, "has_aux=True"),
    ],
)
def test_what_it_cannot_do_is_refused_with_a_remedy(tx, loss, options, message):
    params, options = model(), {"release": True, "has_aux": True} | options
    with pytest.raises((ValueError, TypeError), match=message):
        aj.train_step(tx, loss, tx.init(params), params, BATCH, **options)


@helpers.cpu_only
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_with_release_no_temporary_is_as_large_as_the_stack(dtype):
    def dense(layer, x, batch):
        return jnp.tanh(x @ layer.astype("float32"))

    loss = aj.layered(lambda p, b: b, dense, lambda p, x, b: x.sum(), stack="layers")
    tx, params = aj.adamw(0.1, moments="packed16"), {"layers": jnp.zeros((64, 128, 128), dtype)}
    step = jax.jit(
        lambda p, s, b: aj.train_step(tx, loss, s, p, b, release=True), donate_argnums=(0, 1)
    )
    program = step.lower(params, tx.init(params), jnp.ones((2, 128))).compile()
    assert program.memory_analysis().temp_size_in_bytes < 0.2 * params["layers"].nbytes


def test_swapped_arguments_are_named():
    tx = aj.sgd(1.0)
    with pytest.raises(TypeError, match=r"order is \(tx, loss_fn, state, params"):
        aj.train_step(tx, linear, jnp.ones(2), tx.init(jnp.ones(2)), jnp.ones(2))


def test_annotations_may_name_types_that_only_a_type_checker_sees():
    def mask(params: Params):  # noqa: F821
        return {"w": True}

    def halve(updates: Params, state, params=None, **extra):  # noqa: F821
        return jax.tree.map(lambda x: x / 2, updates), state

    def loss(params: Params, batch):  # noqa: F821
        return jnp.sum(params["w"] * batch)

    params = {"w": jnp.ones(2)}
    theirs = optax.GradientTransformationExtraArgs(optax.init_empty_state, halve)
    ours = aj.chain(theirs, aj.add_decayed_weights(0.25, mask))
    for tx, expected in ((theirs, 1.5), (ours, 1.75)):
        new, _, _ = aj.train_step(tx, loss, tx.init(params), params, jnp.ones(2))
        np.testing.assert_array_equal(new["w"], expected)
