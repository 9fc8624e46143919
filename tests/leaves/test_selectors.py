import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import traverse_util

import adamw_jax as aj
from tests.helpers import random_tree


def chosen(selector, params):
    return {k for k, v in traverse_util.flatten_dict(selector.tree(params), sep="/").items() if v}


def decayed(mask):
    tx, params = aj.add_decayed_weights(1.0, mask), random_tree()
    updates, _ = tx.update(jax.tree.map(jnp.zeros_like, params), tx.init(params), params)
    return {k[-1] for k, v in traverse_util.flatten_dict(updates).items() if np.any(v)}


def test_selectors_combine():
    params = random_tree()
    assert chosen(aj.matrices & ~aj.embeddings, params) == {"dense/kernel"}
    assert chosen(aj.select("*bias") | aj.embeddings, params) == {"dense/bias", "embed/embedding"}
    assert chosen(aj.select(re.compile("ker"), "e*g"), params) == {
        "dense/kernel",
        "embed/embedding",
    }
    assert chosen(aj.select(lambda path, leaf: leaf.ndim == 1), params) == {"dense/bias"}
    with pytest.raises(TypeError, match="&"):
        aj.matrices and aj.embeddings  # noqa: B018


def test_a_pattern_that_matches_nothing_is_an_error_with_the_nearest_names():
    with pytest.raises(
        ValueError, match=r"'dense.bais' matches no.*nearest paths are 'dense/bias'"
    ):
        decayed(~aj.select("*kernel", "dense.bais"))
    assert decayed(aj.select("*kernel", "*lora*", optional=True)) == {"kernel"}


def test_a_bare_predicate_is_a_mask():
    assert decayed(lambda path, leaf: path.startswith("dense/")) == {"kernel", "bias"}


@pytest.mark.parametrize(
    "mask", [{"embed": True, "dense": "no_decay"}, lambda name: "bias" not in name, "*kernel"]
)
def test_a_mask_that_is_merely_truthy_points_to_select(mask):
    with pytest.raises(TypeError, match="select"):
        decayed(mask)


def test_a_mask_that_misses_a_leaf_names_it():
    with pytest.raises(ValueError, match="'dense/bias' is missing from the mask"):
        decayed({"embed": True, "dense": {"kernel": True}})
