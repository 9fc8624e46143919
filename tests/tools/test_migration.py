"""Fifty steps in one optimizer and fifty in another, beside a hundred in the first."""

import copy

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import adamw_jax as aj
from tests import helpers
from tests.helpers import assert_same_run, at, random_tree, run, stock

PARAMS, GRADS = random_tree(0), random_tree(1, steps=100)
FIRST, SECOND = at(GRADS, slice(50)), at(GRADS, slice(50, 100))
SCHEDULE = aj.warmup_cosine(0.01, 100)


def theirs(learning_rate=SCHEDULE):
    adamw = optax.adamw(learning_rate, b2=0.95, weight_decay=0.1, mask=aj.matrices.tree)
    return optax.chain(optax.clip_by_global_norm(1.0), adamw)


def ours(learning_rate=SCHEDULE):
    return aj.adamw(learning_rate, b2=0.95, clip_norm=1.0)


LABELS = {"embed": "a", "dense": "b"}
PAIRS = {
    "chain": (theirs(), ours()),
    "injected": tuple(optax.inject_hyperparams(f)(SCHEDULE) for f in (theirs, ours)),
    "injected on one side": (optax.inject_hyperparams(theirs)(SCHEDULE), ours()),
    "mid-accumulation": (optax.MultiSteps(theirs(), 4), optax.MultiSteps(ours(), 4)),
    "with an average": (optax.chain(theirs(), optax.ema(0.9)), aj.chain(ours(), optax.ema(0.9))),
    "partitioned": tuple(optax.partition({"a": f(), "b": f(0.1)}, LABELS) for f in (theirs, ours)),
}


@pytest.mark.parametrize(("old", "new"), PAIRS.values(), ids=PAIRS)
def test_optax_in_both_directions(old, new):
    expected = run(old, PARAMS, GRADS, stock)[0]
    for first, second, convert in [(old, new, aj.from_optax), (new, old, aj.to_optax)]:
        params, state = run(first, PARAMS, FIRST)
        assert_same_run(
            run(second, params, SECOND, state=convert(second, state, params))[0], expected
        )


def test_a_converted_state_can_be_donated_without_harm_to_the_old():
    params, old = run(theirs(), PARAMS, FIRST)
    aj.step(ours(), PARAMS, aj.from_optax(ours(), old, params), params, donate=True)
    assert not any(x.is_deleted() for x in jax.tree.leaves(old))


def shifted_schedule():
    clip, (adam, decay, _) = theirs().init(PARAMS)
    return clip, (adam, decay, optax.ScaleByScheduleState(jnp.int32(9)))


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (lambda: theirs().init({"dense": PARAMS["dense"]}), "no moments for 'embed/embedding'"),
        (lambda: theirs().init(PARAMS | {"more": jnp.ones(2)}), "'more', which is no parameter"),
        (lambda: theirs().init(jax.tree.map(jnp.transpose, PARAMS)), "'dense/kernel' has shape"),
        (lambda: run(optax.MultiSteps(theirs(), 4), PARAMS, FIRST)[1], "2 micro-batches"),
        (lambda: optax.amsgrad(0.1).init(PARAMS), "bias-corrected"),
        (shifted_schedule, "at step 9 and Adam at step 0"),
    ],
)
def test_what_optax_state_cannot_be_carried_is_an_error(state, message):
    with pytest.raises(ValueError, match=message):
        aj.from_optax(ours(), state(), PARAMS)


def in_torchs_layout(tree):
    kernel = tree["dense"]["kernel"].swapaxes(-1, -2)
    return tree | {"dense": {"bias": tree["dense"]["bias"], "weight": kernel}}


NAMES = {"dense.weight": "dense/kernel"}
LAYOUT = {"transpose": aj.select("*kernel")}
GROUPS = [aj.Group(aj.embeddings, b2=0.99, lr_scale=0.5)]


def torch_adamw(torch, params, dtype=None, **options):
    tensors = helpers.torch_params(torch, in_torchs_layout(params), dtype)
    bias, weight, table = tensors.items()
    groups = [
        {"params": [table], "betas": (0.9, 0.99), "lr": 0.005},
        {"params": [weight]},
        {"params": [bias], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, 0.01, (0.9, 0.95), weight_decay=0.1, **options), tensors


def train_torch(torch, optimizer, tensors, grads):
    bias, weight, table = helpers.torch_run(torch, optimizer, tensors, in_torchs_layout(grads))
    return jax.tree.map(
        jnp.array, {"dense": {"bias": bias, "kernel": weight.T}, "embed": {"embedding": table}}
    )


@pytest.mark.parametrize("amsgrad", [False, True])
def test_pytorch_in_both_directions(torch, amsgrad):
    tx = aj.adamw(0.01, groups=GROUPS, amsgrad=amsgrad)
    optimizer, tensors = torch_adamw(torch, PARAMS, amsgrad=amsgrad)
    params = train_torch(torch, optimizer, tensors, FIRST)
    state = aj.from_torch(tx, optimizer.state_dict(), params, NAMES, **LAYOUT)
    expected = train_torch(torch, optimizer, tensors, SECOND)
    close = {"rtol": 1e-5, "atol": 1e-5}
    chex.assert_trees_all_close(run(tx, params, SECOND, state=state)[0], expected, **close)

    params, state = run(tx, PARAMS, FIRST)
    optimizer, tensors = torch_adamw(torch, params, amsgrad=amsgrad)
    axes = {"dense/kernel": (1, 0)}
    optimizer.load_state_dict(aj.to_torch(tx, state, params, optimizer, NAMES, transpose=axes))
    chex.assert_trees_all_close(train_torch(torch, optimizer, tensors, SECOND), expected, **close)


def test_bfloat16_tensors_and_unnamed_parameters_come_through_whole(torch):
    optimizer, tensors = torch_adamw(torch, PARAMS, torch.bfloat16)
    train_torch(torch, optimizer, tensors, FIRST)
    saved = optimizer.state_dict()
    for group in saved["param_groups"]:
        del group["param_names"]
    tx, params = aj.adamw(0.01, groups=GROUPS, moments="bfloat16"), random_tree(0, "bfloat16")
    names = ["embed/embedding", "dense/kernel", "dense/bias"]
    state = aj.from_torch(tx, saved, params, names, **LAYOUT)
    back = aj.to_torch(tx, state, params, optimizer, names, **LAYOUT)
    torch.testing.assert_close(back["state"], saved["state"], rtol=0, atol=0)


def test_what_torch_state_cannot_be_carried_is_an_error(torch):
    optimizer, tensors = torch_adamw(torch, PARAMS)
    train_torch(torch, optimizer, tensors, FIRST)
    saved, tx = optimizer.state_dict(), aj.adamw(0.01, groups=GROUPS)
    behind = copy.deepcopy(saved)
    behind["state"][1]["step"] -= 1
    for message, args, options in [
        ("b2 is 0.99 in PyTorch and 0.95", (aj.adamw(0.01), saved, PARAMS, NAMES), LAYOUT),
        (
            "'dense/bias', weight_decay is 0.0",
            (aj.adamw(1, groups=GROUPS, mask=None), saved, PARAMS, NAMES),
            LAYOUT,
        ),
        ("decoupled_weight_decay", (aj.adam_l2(0.01, groups=GROUPS), saved, PARAMS, NAMES), LAYOUT),
        ("'dense.weight' has no leaf", (tx, saved, PARAMS), LAYOUT),
        ("no moments for 'more'", (tx, saved, PARAMS | {"more": jnp.ones(2)}, NAMES), LAYOUT),
        ("'dense/kernel' has shape.*transpose", (tx, saved, PARAMS, NAMES), {}),
        ("different steps.*'dense/kernel' at 49", (tx, behind, PARAMS, NAMES), LAYOUT),
    ]:
        with pytest.raises(ValueError, match=message):
            aj.from_torch(*args, **options)
    meant = aj.from_torch(aj.adamw(0.01), saved, PARAMS, NAMES, **LAYOUT, check_hyperparams=False)
    np.testing.assert_array_equal(meant.mu["dense"]["kernel"].T, saved["state"][1]["exp_avg"])


def test_injected_hyperparameters_are_the_new_optimizers():
    old = optax.inject_hyperparams(optax.adamw)(1e-3).init(PARAMS)
    state = aj.from_optax(optax.inject_hyperparams(aj.adamw)(0.5), old, PARAMS)
    assert state.hyperparams["learning_rate"] == 0.5


def test_a_new_member_starts_afresh_but_a_new_accumulator_knows_the_step():
    params, old = run(theirs(), PARAMS, FIRST)
    tx = aj.chain(ours(), optax.ema(0.999), optax.contrib.reduce_on_plateau())
    helpers.assert_same_bits(aj.from_optax(tx, old, params).others, tx.init(params).others)
    assert aj.from_optax(optax.MultiSteps(ours(), 2), old, params).gradient_step == 50


def test_a_chain_around_a_wrapper_keeps_its_own_count_and_its_members_keys():
    def new_tx(**options):
        inner = optax.MultiSteps(aj.adamw(0.01, **options), 2).gradient_transformation()
        return aj.chain(optax.add_noise(0.01, 0.55, key=0), inner)

    params, old = run(new_tx(), PARAMS, FIRST)
    new = aj.convert_state(new_tx(moments="bfloat16"), old, params)
    assert (new.count, aj.get_moments(new).count) == (50, 25)
    assert new.others[0].rng_key == old.others[0].rng_key


def test_a_replicated_state_is_refused():
    replicated = jax.vmap(theirs().init)(at(GRADS, slice(2)))
    with pytest.raises(ValueError, match="one replica"):
        aj.from_optax(ours(), replicated, at(GRADS, slice(2)))


def test_transposes_may_come_from_a_generator(torch):
    optimizer, tensors = torch_adamw(torch, PARAMS)
    train_torch(torch, optimizer, tensors, FIRST)
    saved, tx = optimizer.state_dict(), aj.adamw(0.01, groups=GROUPS)
    state = aj.from_torch(tx, saved, PARAMS, NAMES, transpose=iter(["dense/kernel"]))
    np.testing.assert_array_equal(state.mu["dense"]["kernel"].T, saved["state"][1]["exp_avg"])
