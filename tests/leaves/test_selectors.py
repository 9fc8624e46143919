import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import traverse_util

import adamw_jax as aj
from tests.helpers import ROOT, random_tree

MODELS = {
    title: [line.split() for line in body.strip().splitlines()]
    for title, body in re.findall(
        r"\[(.*)\]\n([^[]*)", (ROOT / "tests/data/parameter_roles.txt").read_text()
    )
}


def shaped(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def chosen(selector, params):
    return {k for k, v in traverse_util.flatten_dict(selector.tree(params), sep="/").items() if v}


def decayed(mask):
    tx, params = aj.add_decayed_weights(1.0, mask), random_tree()
    updates, _ = tx.update(jax.tree.map(jnp.zeros_like, params), tx.init(params), params)
    return {k[-1] for k, v in traverse_util.flatten_dict(updates).items() if np.any(v)}


@pytest.mark.parametrize("stack", [(), (6,), (2, 3)], ids=["plain", "stacked", "stacked twice"])
@pytest.mark.parametrize("nested", [False, True], ids=["flat", "nested"])
@pytest.mark.parametrize("model", MODELS)
def test_the_default_mask_is_right_on_real_models(model, nested, stack):
    rows = [(n.replace(".", "/") if nested else n, shape, role) for n, shape, role in MODELS[model]]
    params = {n: shaped(*stack, *map(int, re.findall(r"\d+", shape))) for n, shape, _ in rows}
    params = traverse_util.unflatten_dict(params, sep="/") if nested else params
    judged = {n for n, _, role in rows if role not in ("buffer", "other")}
    expected = {n for n, _, role in rows if role in ("matrix", "embedding")}
    assert chosen(aj.matrices, params) & judged == expected
    if not stack:
        tables = {n for n, _, role in rows if role == "embedding"}
        assert chosen(aj.embeddings, params) & judged == tables


@pytest.mark.parametrize(
    ("decays", "others"),
    [
        ({"lstm/weight_ih_l0": (8, 4)}, {"lstm/bias_ih_l0": (3, 8)}),
        ({"attn/W_Q": (4, 16, 8)}, {"attn/b_Q": (4, 8), "ln1/w": (2, 16)}),
        ({"q/lora_a": (16, 2), "q/lora_b": (2, 16), "q/kernel": (16, 16)}, {}),
        ({"0/weight": (16, 3, 3), "1/weight": (16, 16)}, {"0/bias": (16, 1)}),
        ({"router/weight": (4, 8), "experts/up_proj": (4, 8, 6)}, {"experts/up_bias": (4, 6)}),
        ({"wte": (9, 8), "w_fc": (3, 8, 8)}, {"b_fc": (3, 8), "gamma_attn": (3, 8)}),
        ({"W_mean": (8, 4), "wkv_b": (8, 4), "w_experts": (2, 8, 4)}, {"A_log": (8, 4)}),
        ({"kernel": (8, 2, 4), "A": (8, 2), "B": (2, 8), "conv_bn/w": (3, 3, 4, 8)}, {}),
        ({"a": (3, 3), "b": (3, 3)}, {"c": (3,)}),
        ({"w1": (4, 8), "w2": (8, 1)}, {"b1": (1, 8), "b2": (1, 1)}),
        ({"conv/weight": (8, 3, 3, 3)}, {"conv/bias": (8, 1, 1), "cls": (1, 1, 8)}),
        ({"norm1/linear/weight": (48, 8), "adaLN_modulation/1/weight": (48, 8)}, {}),
        ({"attn/relative_position_bias_table": (169, 3)}, {"attn/logit_scale": (3, 1, 1)}),
        ({"layers/wq": (4, 8, 8)}, {"layers/attention_norm": (4, 8), "layers/rms_w": (4, 8)}),
        ({"l/mixer/kernel": (4, 8, 8)}, {"l/norm/scale": (4, 8), "l/mixer/D": (4, 8)}),
        (
            {"normal_head/weight": (3, 8), "LayerNormDense_0/kernel": (8, 8)},
            {"q_norm/weight": (4, 8)},
        ),
        (
            {"value_head/kernel": (8, 1), "moe/gate_up_proj": (4, 8, 8)},
            {"moe/up_proj_bias": (4, 8)},
        ),
    ],
)
def test_the_default_mask_is_right_on_other_conventions(decays, others):
    params = {name: shaped(*shape) for name, shape in (decays | others).items()}
    assert chosen(aj.matrices, params) == set(decays)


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


def test_a_stacked_gain_is_known_also_when_it_is_named_kernel():
    block = {"attention_norm": (4, 8), "wq": (4, 8, 8), "norm_dense": (4, 8, 8)}
    chosen = aj.matrices.tree({name: {"kernel": np.ones(shape)} for name, shape in block.items()})
    assert {name for name in block if chosen[name]["kernel"]} == {"wq", "norm_dense"}


@pytest.mark.parametrize(
    ("decayed", "spared"),
    [
        ({"moe/gate/weight": (8, 32), "moe/mlp/weight": (8, 32, 64)}, {"moe/mlp/bias": (8, 64)}),
        ({"wte": (100, 32), "qkvw": (6, 96, 32)}, {"ln1w": (6, 32), "qkvb": (6, 96)}),
        ({"ff/linear/w": (2, 6, 32, 64)}, {"ff/bias/b": (2, 6, 64)}),
        ({"key/weight": (6, 32, 32)}, {"time_mix_k": (6, 1, 1, 32), "lambda_1": (2, 6, 32)}),
    ],
    ids=["experts", "joined words", "a bias module", "stacked broadcasts"],
)
def test_other_conventions_of_naming(decayed, spared):
    chosen = aj.matrices.tree({name: np.ones(shape) for name, shape in (decayed | spared).items()})
    assert {name for name, flag in chosen.items() if flag} == set(decayed)
