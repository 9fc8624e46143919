"""1,000 steps beside independent implementations."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from absl.testing import parameterized

import adamw_jax as aj
from tests import helpers
from tests.helpers import at, each_format, each_way, random_tree, run, stock

PARAMS, GRADS = random_tree(0), random_tree(1, steps=1000)
MASK = {"embed": {"embedding": True}, "dense": {"kernel": True, "bias": False}}
SCHEDULE = aj.warmup_cosine(1e-2, 1000)
CLIP = 23.0  # About the median norm, so that some steps clip and some do not.
TOLERANCE = {"rtol": 1e-5, "atol": 1e-5}


def lr(step):
    if step < 10:
        return 1e-3 * (step + 1)
    return 1e-3 + 9e-3 * (1 + np.cos(np.pi * (step - 10) / 990)) / 2


def optax_result():
    adamw = optax.adamw(SCHEDULE, b2=0.95, weight_decay=0.1, mask=MASK)
    return run(optax.chain(optax.clip_by_global_norm(CLIP), adamw), PARAMS, GRADS, stock)[0]


def torch_result():
    torch = pytest.importorskip("torch")
    tensors = helpers.torch_params(torch, PARAMS)
    groups = [{"params": [p], "weight_decay": 0.1 * (p.ndim > 1)} for p in tensors.values()]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95))

    def before_step(step):
        torch.nn.utils.clip_grad_norm_(tensors.values(), CLIP)
        for group in optimizer.param_groups:
            group["lr"] = lr(step)

    return helpers.torch_run(torch, optimizer, tensors, GRADS, before_step)


def numpy_result():
    return helpers.reference(PARAMS, GRADS, lr, jax.tree.map(lambda m: 0.1 * m, MASK), clip=CLIP)


class TestThousandSteps(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    @parameterized.named_parameters(("step", aj.step), ("update", stock))
    def test_match_numpy_optax_and_torch(self, way):
        tx = aj.adamw(SCHEDULE, clip_norm=CLIP)
        take_step = self.variant(lambda *args: way(tx, *args))
        params, state, grads = PARAMS, tx.init(PARAMS), jax.device_get(GRADS)
        for step in range(1000):
            params, state = take_step(at(grads, step), state, params)
        for expected in (numpy_result, optax_result, torch_result):
            chex.assert_trees_all_close(
                jax.tree.leaves(params), jax.tree.leaves(expected()), **TOLERANCE
            )


@pytest.mark.parametrize(
    "keywords",
    [
        {"b1": 0.5},
        {"b1": 0.0},
        {"b2": 0.999},
        {"eps": 0.1},
        {"eps_root": 0.5},
        {"nesterov": True},
        {"weight_decay": 0.0},
        {"weight_decay": optax.linear_schedule(0.3, 0.0, 500)},
        {"mask": None},
        {"mask": {"embed": False, "dense": True}},
        {"mask": lambda tree: jax.tree.map(lambda x: x.ndim == 1, tree)},
        {"mu_dtype": jnp.float32},
    ],
    ids=lambda keywords: next(iter(keywords)),
)
@each_way
def test_each_keyword_means_what_it_does_in_optax(keywords, way):
    keywords = {"b2": 0.95, "weight_decay": 0.1, "mask": MASK} | keywords
    ours = run(aj.adamw(SCHEDULE, **keywords), PARAMS, GRADS, way)[0]
    factory = optax.adamw
    if callable(keywords["weight_decay"]):  # In Optax 0.2.6, that schedule's count stands still.
        factory = optax.inject_hyperparams(optax.adamw)
    theirs = run(factory(SCHEDULE, **keywords), PARAMS, GRADS, stock)[0]
    chex.assert_trees_all_close(ours, theirs, **TOLERANCE)


@pytest.mark.parametrize("mu_dtype", [jnp.bfloat16, jnp.float16])
def test_mu_dtype_narrows_the_first_moment_alone(mu_dtype):
    keywords = {"b2": 0.95, "weight_decay": 0.1, "mask": MASK, "mu_dtype": mu_dtype}
    ours, state = run(aj.adamw(1e-3, **keywords), PARAMS, GRADS)
    theirs, optax_state = run(optax.adamw(1e-3, **keywords), PARAMS, GRADS, stock)
    chex.assert_trees_all_equal_dtypes((state.mu, state.nu), (optax_state[0].mu, optax_state[0].nu))
    chex.assert_trees_all_close(ours, theirs, atol=3e-3)  # Optax rounds b1 to mu_dtype too.
    chex.assert_trees_all_close(ours, run(aj.adamw(1e-3), PARAMS, GRADS)[0], atol=5e-4)


def test_amsgrad_is_pytorchs(torch):
    tensors = helpers.torch_params(torch, PARAMS)
    optimizer = torch.optim.AdamW(tensors.values(), 1e-3, (0.9, 0.95), 1e-8, 0.1, amsgrad=True)
    ours = run(aj.adamw(1e-3, amsgrad=True, mask=None), PARAMS, GRADS)[0]
    theirs = helpers.torch_run(torch, optimizer, tensors, GRADS)
    chex.assert_trees_all_close(jax.tree.leaves(ours), theirs, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("chain", [aj.chain, optax.chain])
@each_format
def test_the_three_transforms_are_adamw(chain, dtype, options):
    params, grads = (
        random_tree(0, dtype),
        random_tree(1, dtype, steps=1000 if dtype == "float32" else 10),
    )
    tx = chain(
        aj.scale_by_adam(moments=options.get("moments", "float32")),
        aj.add_decayed_weights(0.1),
        aj.scale_by_lr(SCHEDULE, rounding=options.get("rounding", "stochastic")),
    )
    for way in (aj.step, stock):
        expected = run(aj.adamw(SCHEDULE, **options), params, grads, way)[0]
        found = run(tx, params, grads, way)[0]
        if chain is aj.chain or dtype != "bfloat16":
            helpers.assert_same_run(found, expected)
            continue
        # Its own input stirs a chain's random bits, so a lone `scale_by_lr` draws other ones. Each
        # of the ten steps then adds up to half a grid step of deviation to either run.
        x, y = (
            np.concatenate([*map(np.ravel, jax.tree.leaves(helpers.wide(t)))])
            for t in (found, expected)
        )
        errors = (x - y) / (2.0**-7 * np.maximum(np.abs(y), 0.05))
        assert np.abs(errors).max() < 4 * 5**0.5 and abs(errors.mean()) < 4 * 5**0.5 / x.size**0.5


def test_foreign_members_run_in_their_place():
    def build(lib, chain, scale):
        adam = lib.scale_by_adam(b2=0.9)
        clip, decay = lib.clip_by_global_norm(9.0), lib.add_decayed_weights(0.1, MASK)
        return chain(optax.clip(1.0), adam, clip, optax.trace(0.5), decay, adam, scale(1e-3))

    ours = run(build(aj, aj.chain, aj.scale_by_lr), PARAMS, at(GRADS, slice(50)))[0]
    theirs = build(optax, optax.chain, optax.scale_by_learning_rate)
    chex.assert_trees_all_close(
        ours, run(theirs, PARAMS, at(GRADS, slice(50)), stock)[0], **TOLERANCE
    )


@pytest.mark.parametrize("dtype", ["complex64", "float64", "complex128"])
@each_way
def test_complex_float64_and_degenerate_leaves_are_as_in_optax(dtype, way):
    shapes = {"w": (5, 7), "scalar": (), "none": (0, 3), "empty": {}}
    with jax.enable_x64(dtype != "complex64"):
        params, grads = random_tree(0, dtype, None, shapes), random_tree(1, dtype, 20, shapes)
        if "complex" in dtype:
            grads = jax.tree.map(lambda g: g + 1j * g[::-1], grads)
        ours = run(aj.adamw(0.01, mask=None, clip_norm=2.0), params, grads, way)[0]
        tx = optax.chain(
            optax.clip_by_global_norm(2.0), optax.adamw(0.01, b2=0.95, weight_decay=0.1)
        )
        theirs = run(tx, params, grads, stock)[0]
        chex.assert_trees_all_equal_dtypes(ours, params)
        chex.assert_trees_all_close(
            ours, theirs, rtol=0, atol=1e-5 if dtype == "complex64" else 1e-13
        )


@pytest.mark.parametrize("params", [{}, (), 2.0, np.ones((2, 2))], ids=str)
@each_way
def test_empty_trees_and_bare_leaves_work(params, way):
    tx = aj.adamw(0.1, clip_norm=1.0, weight_decay=0.0)
    new, state = way(tx, params, tx.init(params), params)
    assert state.count == 1
    chex.assert_trees_all_close(new, jax.tree.map(lambda p: p - 0.1, params), rtol=1e-5)
