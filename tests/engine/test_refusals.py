"""A setting that would select nothing, or that nothing would read, is an error."""

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

import adamw_jax as aj
from tests.helpers import random_tree

PARAMS = random_tree()


def never(path, leaf):
    return False


@pytest.mark.parametrize(
    "selectors",
    [[never], [aj.embeddings & aj.select("*bias")], [~aj.select("*")], ["dense/*", "*bias"]],
    ids=["predicate", "intersection", "complement", "shadowed"],
)
def test_a_group_that_gets_no_leaf(selectors):
    with pytest.raises(ValueError, match=r"gets no leaf.*optional=True"):
        aj.adamw(0.1, groups=[aj.Group(s, lr_scale=0.5) for s in selectors]).init(PARAMS)


def test_an_optional_selector_may_select_nothing():
    nothing = aj.matrices & aj.select(never, optional=True)
    tx = aj.adamw(0.1, mask=nothing, groups=[aj.Group(nothing, frozen=True)])
    assert len(jax.tree.leaves(tx.init(PARAMS).mu)) == 3


def test_groups_that_freeze_everything():
    with pytest.raises(ValueError, match="freeze every leaf"):
        aj.adamw(0.1, groups=[aj.Group(~aj.select(never), frozen=True)]).init(PARAMS)


def test_a_mask_that_selects_nothing():
    with pytest.raises(ValueError, match="selects no leaf"):
        aj.adamw(0.1, mask=aj.embeddings).init(PARAMS["dense"])
    assert aj.adamw(0.1).init(PARAMS["dense"]["bias"]).count == 0  # The default may.


def test_nnx_filters():
    for selector in (nnx.LoRAParam, nnx.Not(nnx.LoRAParam), nnx.PathContains("bias")):
        with pytest.raises(TypeError, match=r"NNX filter.*wrt"):
            aj.Group(selector, frozen=True)
        with pytest.raises(TypeError, match="NNX filter"):
            aj.adamw(0.1, mask=selector)


def test_a_setting_that_no_member_reads():
    groups = [aj.Group("*bias", lr_scale=0.1)]
    with pytest.raises(ValueError, match="'dense/bias' sets lr_scale"):
        aj.chain(aj.scale_by_adam(groups=groups), aj.scale_by_lr(0.1)).init(PARAMS)
    with pytest.raises(ValueError, match="sets b1"):
        aj.sgd(0.1, groups=[aj.Group("*bias", b1=0.5)]).init(PARAMS)
    inner = aj.chain(aj.scale_by_adam(groups=groups))
    assert len(optax.chain(inner, aj.scale_by_lr(0.1, groups=groups)).init(PARAMS)) == 2


def test_a_skip_that_optax_chain_cannot_honour():
    tx = optax.chain(aj.clip_by_global_norm(1.0, skip_nonfinite=True), aj.adamw(0.1))
    with pytest.raises(ValueError, match=r"skip_nonfinite=True.*aj\.chain"):
        aj.step(tx, PARAMS, tx.init(PARAMS), PARAMS)


def test_a_state_that_copies_the_weights_cannot_start_from_shapes():
    tx = optax.contrib.schedule_free(aj.adamw(0.1), 0.1)
    with pytest.raises(ValueError, match=r"'z'.*only their shapes"):
        aj.init_sharded(tx, jax.ShapeDtypeStruct((4,), jnp.float32))
