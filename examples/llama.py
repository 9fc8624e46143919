"""A Llama whose layers are stacked, as the three functions that `aj.layered` takes.

The parameters have the names and the shapes of a Transformers checkpoint, and each leaf under
"layers" has a leading layer axis. A batch is an array of windows of tokens.
"""

import dataclasses
import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

Params = dict[str, Any]

# The settings of `config.json` that this model has no code for, with the value that it assumes.
SUPPORTED = {
    "model_type": "llama",
    "hidden_act": "silu",
    "attention_bias": False,
    "attention_dropout": 0.0,
    "mlp_bias": False,
    "quantization_config": None,
}
ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj")
MLP = ("gate_proj", "up_proj", "down_proj")


@dataclasses.dataclass(frozen=True)
class Llama:
    vocab: int
    context: int
    layers: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    frequencies: tuple[float, ...]  # Of the rotary embedding: one for each two features of a head.
    epsilon: float
    tied: bool
    dtype: str = "bfloat16"  # Of the arithmetic, whatever the weights are stored as.

    def embed(self, params: Params, windows: jax.Array) -> jax.Array:
        return params["embed_tokens"][windows[:, :-1]].astype(self.dtype)

    def block(self, layer: Params, x: jax.Array, windows: jax.Array) -> jax.Array:
        def project(name: str, x: jax.Array) -> jax.Array:
            y = _linear(x, layer[name])
            if "lora" in layer:
                y += _linear(_linear(x, layer["lora"][name]["a"]), layer["lora"][name]["b"])
            return y

        batch, length, _ = x.shape
        h = self._norm(x, layer["input_layernorm"])
        q = project("q_proj", h).reshape(batch, length, self.heads, -1)
        k = project("k_proj", h).reshape(batch, length, self.kv_heads, -1)
        v = project("v_proj", h).reshape(batch, length, self.kv_heads, -1)
        mixed = jax.nn.dot_product_attention(self._rotate(q), self._rotate(k), v, is_causal=True)
        x += project("o_proj", mixed.reshape(batch, length, -1))
        h = self._norm(x, layer["post_attention_layernorm"])
        return x + project(
            "down_proj", jax.nn.silu(project("gate_proj", h)) * project("up_proj", h)
        )

    def head(self, params: Params, x: jax.Array, windows: jax.Array) -> jax.Array:
        """Mean cross-entropy of each token of each window, given those before it."""
        logits = self.unembed(params, x)
        return optax.softmax_cross_entropy_with_integer_labels(logits, windows[:, 1:]).mean()

    def unembed(self, params: Params, x: jax.Array) -> jax.Array:
        table = params["embed_tokens" if self.tied else "lm_head"]
        return _linear(self._norm(x, params["norm"]), table, jnp.float32)

    def _norm(self, x: jax.Array, gain: jax.Array) -> jax.Array:
        wide = x.astype(jnp.float32)
        scale = jax.lax.rsqrt(jnp.mean(wide**2, axis=-1, keepdims=True) + self.epsilon)
        return (wide * scale * gain.astype(jnp.float32)).astype(x.dtype)

    def _rotate(self, x: jax.Array) -> jax.Array:
        angles = np.arange(x.shape[1])[:, None, None] * np.array(self.frequencies)
        cos, sin = np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)
        a, b = jnp.split(x.astype(jnp.float32), 2, axis=-1)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1).astype(x.dtype)


def _linear(x: jax.Array, weight: jax.Array, dtype: Any = None) -> jax.Array:
    return jnp.einsum("...i,oi->...o", x, weight.astype(x.dtype), preferred_element_type=dtype)


@functools.partial(jax.jit, static_argnums=0)
def logits(model: Llama, params: Params, windows: jax.Array) -> jax.Array:
    """The scores of each window's tokens from the second on."""
    x = model.embed(params, windows)
    x, _ = jax.lax.scan(
        lambda x, layer: (model.block(layer, x, windows), None), x, params["layers"]
    )
    return model.unembed(params, x)


@functools.partial(jax.jit, static_argnums=0)
def loss(model: Llama, params: Params, windows: jax.Array) -> jax.Array:
    scores = logits(model, params, windows)
    return optax.softmax_cross_entropy_with_integer_labels(scores, windows[:, 1:]).mean()


def evaluate(model: Llama, params: Params, windows: np.ndarray, batch: int = 2) -> float:
    parts = [windows[i : i + batch] for i in range(0, len(windows), batch)]
    return sum(float(loss(model, params, part)) * len(part) for part in parts) / len(windows)


def add_lora(params: Params, rank: int, seed: int) -> Params:
    """Gives each projection an adapter `b @ a`, which starts at zero (arXiv:2106.09685)."""
    adapters = {}
    for i, name in enumerate(ATTENTION + MLP):
        weight, key = params["layers"][name], jax.random.fold_in(jax.random.key(seed), i)
        layers, outputs, inputs = weight.shape
        adapters[name] = {
            "a": (jax.random.normal(key, (layers, rank, inputs)) / inputs**0.5).astype(
                weight.dtype
            ),
            "b": jnp.zeros((layers, outputs, rank), weight.dtype),
        }
    return params | {"layers": params["layers"] | {"lora": adapters}}


def merge_lora(params: Params) -> Params:
    """Adds any adapters into their weights, which gives a plain Llama again."""

    def merge(layer: Params) -> jax.Array:
        weight, a, b = (layer[key].astype(jnp.float32) for key in ("weight", "a", "b"))
        return (weight + b @ a).astype(layer["weight"].dtype)

    layers = dict(params["layers"])
    for name, adapter in layers.pop("lora", {}).items():
        layers[name] = jax.lax.map(merge, adapter | {"weight": layers[name]})
    return params | {"layers": layers}


def from_config(config: Mapping[str, Any], dtype: str = "bfloat16") -> Llama:
    """The model that a `config.json` describes. The defaults are those of Transformers."""
    try:
        heads = config["num_attention_heads"]
        head_width = config.get("head_dim") or config["hidden_size"] // heads
        return Llama(
            vocab=config["vocab_size"],
            context=config.get("max_position_embeddings", 2048),
            layers=config["num_hidden_layers"],
            width=config["hidden_size"],
            mlp_width=config["intermediate_size"],
            heads=heads,
            kv_heads=config.get("num_key_value_heads") or heads,
            frequencies=tuple(_frequencies(config, head_width).tolist()),
            epsilon=config.get("rms_norm_eps", 1e-6),
            tied=config.get("tie_word_embeddings", False),
            dtype=dtype,
        )
    except KeyError as error:
        sys.exit(f"error: this model's config.json has no {error}")


def _frequencies(config: Mapping[str, Any], head_width: int) -> np.ndarray:
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    theta = rope.get("rope_theta", config.get("rope_theta", 10_000))
    plain = float(theta) ** -(np.arange(0, head_width, 2) / head_width)
    match rope.get("rope_type", rope.get("type", "default")):
        case "default":
            return plain
        case "linear":
            return plain / rope["factor"]
        case "llama3":  # Slows the features that turned least within the original context.
            turns = rope["original_max_position_embeddings"] * plain / (2 * np.pi)
            bounds = rope["low_freq_factor"], rope["high_freq_factor"]
            return plain * np.interp(turns, bounds, (1 / rope["factor"], 1))
        case other:
            supported = "only 'default', 'linear' and 'llama3' are supported"
            sys.exit(f"error: this model has rope_type={other!r}; {supported}")


def shapes(model: Llama, dtype: str) -> Params:
    """What `load` returns, as `jax.ShapeDtypeStruct`s."""

    def array(*shape: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, jnp.dtype(dtype))

    stacked = functools.partial(array, model.layers)
    head_width, width = 2 * len(model.frequencies), model.width
    params = {
        "embed_tokens": array(model.vocab, width),
        "layers": {
            "input_layernorm": stacked(width),
            "q_proj": stacked(model.heads * head_width, width),
            "k_proj": stacked(model.kv_heads * head_width, width),
            "v_proj": stacked(model.kv_heads * head_width, width),
            "o_proj": stacked(width, model.heads * head_width),
            "post_attention_layernorm": stacked(width),
            "gate_proj": stacked(model.mlp_width, width),
            "up_proj": stacked(model.mlp_width, width),
            "down_proj": stacked(width, model.mlp_width),
        },
        "norm": array(width),
    }
    return params if model.tied else params | {"lm_head": array(model.vocab, width)}


def load(model: Llama, read: Callable[[str, tuple[int, ...]], np.ndarray], dtype: str) -> Params:
    """Builds the parameters from the tensors that `read(name, shape)` gives."""

    def leaf(path: Any, like: jax.ShapeDtypeStruct) -> jax.Array:
        name = path[-1].key
        if len(path) == 1:
            return jnp.array(read(_their_name(name), like.shape).astype(dtype, copy=False))
        stack = np.empty(like.shape, dtype)
        for i in range(model.layers):
            stack[i] = read(_their_name(name, i), like.shape[1:])
        return jnp.array(stack)

    return jax.tree.map_with_path(leaf, shapes(model, dtype))


def to_tensors(params: Params) -> dict[str, np.ndarray]:
    """The inverse of `load`. Merge any adapters first."""
    tensors = {_their_name(name): np.asarray(x) for name, x in params.items() if name != "layers"}
    for name, stack in params["layers"].items():
        tensors |= {_their_name(name, i): x for i, x in enumerate(np.asarray(stack))}
    return tensors


def _their_name(name: str, layer: int | None = None) -> str:
    if layer is None:
        return "lm_head.weight" if name == "lm_head" else f"model.{name}.weight"
    module = "self_attn." if name in ATTENTION else "mlp." if name in MLP else ""
    return f"model.layers.{layer}.{module}{name}.weight"
