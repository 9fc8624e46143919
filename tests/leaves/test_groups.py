import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import adamw_jax as aj
from tests import helpers
from tests.helpers import assert_same_bits, each_way, random_tree, run

PARAMS, GRADS = random_tree(0), random_tree(1, steps=100)


def test_two_groups_are_pytorchs_param_groups(torch):
    group = aj.Group(aj.embeddings, lr_scale=0.3, weight_decay=0.5, b1=0.8, b2=0.99, eps=1e-3)
    ours = run(aj.adamw(0.01, mask=None, groups=[group]), PARAMS, GRADS)[0]
    tensors = helpers.torch_params(torch, PARAMS)
    *rest, table = tensors.values()
    own = {"params": [table], "lr": 0.003, "weight_decay": 0.5, "betas": (0.8, 0.99), "eps": 1e-3}
    optimizer = torch.optim.AdamW([own, {"params": rest}], 0.01, (0.9, 0.95), weight_decay=0.1)
    theirs = helpers.torch_run(torch, optimizer, tensors, GRADS)
    chex.assert_trees_all_close(jax.tree.leaves(ours), theirs, atol=1e-5)


@each_way
def test_a_frozen_leaf_is_untouched_stateless_and_outside_the_norm(way):
    tx = aj.adamw(0.1, clip_norm=1.0, groups=[aj.Group("embed/*", frozen=True)])
    grads = GRADS | {"embed": jax.tree.map(lambda g: g * np.nan, GRADS["embed"])}
    params, state = run(tx, PARAMS, grads, way)
    assert_same_bits(params["embed"], PARAMS["embed"])
    assert not jax.tree.leaves((state.mu["embed"], state.nu["embed"]))
    alone = run(aj.adamw(0.1, clip_norm=1.0), PARAMS["dense"], GRADS["dense"], way)[0]
    chex.assert_trees_all_close(params["dense"], alone, atol=1e-6)


def test_a_frozen_leaf_costs_no_operation():
    tx = aj.adamw(0.1, clip_norm=1.0, groups=[aj.Group("embed/*", frozen=True)])
    lines = helpers.compiled(tx, PARAMS).as_text().splitlines()
    assert not [x for x in lines if "f32[8,16]" in x and ("fusion(" in x or "custom-call(" in x)]


def test_the_first_match_wins():
    tx = aj.sgd(1.0, groups=[aj.Group("*bias", lr_scale=2.0), aj.Group("dense/*", lr_scale=3.0)])
    ones = jax.tree.map(jnp.ones_like, PARAMS)
    assert [u.mean() for u in jax.tree.leaves(tx.update(ones, tx.init(ones), ones)[0])] == [
        -2,
        -3,
        -1,
    ]


def test_an_array_lr_scale_follows_the_scanned_axis():
    params = {"kernel": jnp.ones((3, 3, 3)), "bias": jnp.ones((3, 3))}
    for scale in (np.array([1.0, 2.0, 4.0]), jnp.array([1.0, 2.0, 4.0])[:, None, None]):
        tx = aj.sgd(1.0, groups=[aj.Group("*", lr_scale=scale)])
        for leaf in jax.tree.leaves(aj.step(tx, params, tx.init(params), params)[0]):
            assert [np.unique(layer).item() for layer in leaf] == [0, -1, -3]
    with pytest.raises(ValueError, match=r"lr_scale has shape \(2,\).*'bias'"):
        aj.sgd(1.0, groups=[aj.Group("*", lr_scale=np.ones(2))]).init(params)


def test_a_group_has_its_own_moment_format():
    tx = aj.adamw(0.01, moments="packed16", groups=[aj.Group(aj.embeddings, moments="float32")])
    params, state = run(tx, PARAMS, GRADS)
    exact, exact_state = run(aj.adamw(0.01), PARAMS, GRADS)
    assert len(jax.tree.leaves(state.packed)) == 2
    chex.assert_trees_all_close(params["embed"], exact["embed"], atol=1e-6)
    chex.assert_trees_all_close(aj.get_moments(state).nu, exact_state.nu, rtol=0.7)


def test_a_decay_that_the_mask_cancels_is_an_error():
    with pytest.raises(ValueError, match=r"would decay nothing.*'dense/bias'"):
        aj.adamw(0.1, groups=[aj.Group("*bias", weight_decay=0.2)]).init(PARAMS)
    tx = aj.sgd(1.0, groups=[aj.Group("dense/*", weight_decay=0.5)])
    new, _ = aj.step(tx, jax.tree.map(jnp.zeros_like, PARAMS), tx.init(PARAMS), PARAMS)
    ratios = jax.tree.map(lambda a, b: (a / b).mean(), new, PARAMS)
    assert jax.tree.leaves(ratios) == pytest.approx([1, 0.5, 1])
