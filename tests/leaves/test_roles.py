"""Which leaves `matrices` and `embeddings` choose."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import traverse_util

import adamw_jax as aj
from tests.helpers import ROOT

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


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class NamedArray:
    data_array: jax.Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Parameter:
    """Like Penzai's, whose name is in no path."""

    value: NamedArray
    label: str = dataclasses.field(metadata={"static": True})


@pytest.mark.parametrize("stack", [(), (6,)], ids=["plain", "stacked"])
def test_parameters_in_a_tuple_are_judged_by_their_labels(stack):
    rows = next(rows for title, rows in MODELS.items() if title.startswith("penzai"))
    params = tuple(
        Parameter(NamedArray(shaped(*stack, *map(int, shape.split("x")))), label)
        for label, shape, _ in rows
    )
    roles = [role for _, _, role in rows]
    decays = [role in ("matrix", "embedding") for role in roles]
    assert jax.tree.leaves(aj.matrices.tree(params)) == decays
    assert jax.tree.leaves(aj.embeddings.tree(params)) == [role == "embedding" for role in roles]
    assert sum(jax.tree.leaves(aj.select("4/value/data_array").tree(params))) == 1


def test_neither_a_wrapper_nor_its_label_hides_a_name():
    params = {
        "bias": Parameter(NamedArray(shaped(4, 8)), "encoder"),
        "norm": {"weight": NamedArray(shaped(4, 8))},
        "wq": Parameter(NamedArray(shaped(8, 8)), "no_bias"),
    }
    assert jax.tree.leaves(aj.matrices.tree(params)) == [False, False, True]


def assert_decays(decays, others):
    params = {name: shaped(*shape) for name, shape in (decays | others).items()}
    assert chosen(aj.matrices, params) == set(decays)


def test_a_name_that_ends_in_weight_is_one_whatever_it_computes():
    names = ["mean_w", "var_w", "scale_w", "shift_weight", "bias_w", "scale_matrix"]
    assert_decays(dict.fromkeys(names, (256, 8)), {})


@pytest.mark.parametrize(
    "router", ["w_gate", "wg", "wg/weight", "gating_weights", "gate", "router"]
)
@pytest.mark.parametrize("layers", [(), (3,)], ids=["plain", "stacked"])
def test_a_router_beside_its_experts_decays(router, layers):
    assert_decays(
        {f"moe/{router}": (*layers, 4, 16), "moe/w1": (*layers, 4, 16, 32)},
        {"moe/b1": (*layers, 4, 32), "norm/scale": (*layers, 16)},
    )


def test_a_router_decays_also_beside_experts_that_have_gains():
    routers = dict.fromkeys(["router_w", "gate_w"], (4, 16))
    assert_decays(routers | {"w_in": (4, 16, 8)}, {"b_in": (4, 8), "scale": (4, 16)})


def test_a_vector_shaped_to_broadcast_does_not_decay():
    rows = dict.fromkeys(["bhh", "bout", "mask_token", "pair/1"], (1, 16))
    rwkv = {"w0": (1, 1, 16), "x_w": (1, 1, 16), "stacked/w0": (6, 1, 1, 16)}
    thin = {"w_in": (1, 16), "out": (16, 1), "pair/0": (1, 16), "conv/weight": (16, 1, 1, 3)}
    assert_decays(thin | {"whh": (16, 16)}, rows | rwkv | {"bhy": (16, 1)})


@pytest.mark.parametrize("layers", [(6,), (2, 3)], ids=["once", "twice"])
def test_a_stacked_vector_needs_no_telling_name(layers):
    vectors = dict.fromkeys(["norm/scale", "D", "skip_weight", "bout"], (*layers, 16))
    assert_decays({"wout": (*layers, 16, 16)}, vectors | {"temperature": layers})


def test_stacked_vectors_do_not_decay_when_a_partition_hides_the_matrices():
    params = {
        "mlp": {"w": jnp.ones((3, 4, 4)), "b": jnp.ones((3, 4))},
        "ssm": {"D": jnp.ones((3, 4))},
    }
    labels = jax.tree.map(lambda x: x.ndim, params)
    tx = optax.partition({2: aj.add_decayed_weights(1.0), 3: aj.add_decayed_weights(1.0)}, labels)
    updates, _ = tx.update(jax.tree.map(jnp.zeros_like, params), tx.init(params), params)
    assert jax.tree.map(np.any, updates) == {"mlp": {"w": True, "b": False}, "ssm": {"D": False}}


def test_a_table_of_one_bias_a_row_does_not_decay():
    biases = {"user_bias/embedding": (100, 1), "item_bias/weight": (50, 1)}
    assert_decays({"user/embedding": (100, 8)}, biases)


def test_a_weight_with_a_bias_is_no_table():
    shapes = {"tok_embed/weight": (100, 8), "pos_embed": (16, 8), "bias": (8,)}
    for layer in ("time_embed/0/", "patch_embed/", "label_emb_"):
        shapes |= {layer + "weight": (8, 4), layer + "bias": (8,)}
    shapes |= {"embed/w": (4, 8), "embed/b": (8,)}
    params = {name: shaped(*shape) for name, shape in shapes.items()}
    assert chosen(aj.embeddings, params) == {"tok_embed/weight", "pos_embed"}
    assert chosen(aj.matrices, params) == {name for name in shapes if len(shapes[name]) == 2}
