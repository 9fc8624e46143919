"""The GPT that the examples train. Its parameters have GPT-2's names."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import traverse_util

# The settings of `config.json` that this model has no code for, with the value that it assumes.
SUPPORTED = {
    "model_type": "gpt2",
    "activation_function": "gelu_new",
    "layer_norm_epsilon": 1e-5,
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
}


class Block(nn.Module):
    heads: int
    bias: bool
    depth: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        batch, length, width = x.shape
        norm = functools.partial(nn.LayerNorm, epsilon=1e-5, use_bias=self.bias)

        def dense(features: int, name: str, std: float = 0.02) -> nn.Dense:
            return nn.Dense(features, self.bias, kernel_init=nn.initializers.normal(std), name=name)

        residual_std = 0.02 / (2 * self.depth) ** 0.5
        qkv = dense(3 * width, "attn_c_attn")(norm(name="ln_1")(x))
        q, k, v = qkv.reshape(batch, length, 3, self.heads, -1).transpose(2, 0, 3, 1, 4)
        scores = q @ k.swapaxes(-1, -2) / q.shape[-1] ** 0.5
        scores = jnp.where(np.tri(length, dtype=bool)[None, None], scores, -jnp.inf)
        mixed = (nn.softmax(scores) @ v).swapaxes(1, 2).reshape(x.shape)
        x += dense(width, "attn_c_proj", residual_std)(mixed)
        hidden = nn.gelu(dense(4 * width, "mlp_c_fc")(norm(name="ln_2")(x)))
        return x + dense(width, "mlp_c_proj", residual_std)(hidden)


class GPT(nn.Module):
    """The defaults are nanoGPT's settings for a CPU."""

    vocab: int
    context: int = 64
    layers: int = 4
    heads: int = 4
    width: int = 128
    bias: bool = False

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        embed = functools.partial(nn.Embed, embedding_init=nn.initializers.normal(0.02))
        wte, wpe = (
            embed(self.vocab, self.width, name="wte"),
            embed(self.context, self.width, name="wpe"),
        )
        x = wte(tokens) + wpe(jnp.arange(tokens.shape[1])[None])
        for i in range(self.layers):
            x = Block(self.heads, self.bias, self.layers, name=f"h_{i}")(x)
        return wte.attend(nn.LayerNorm(epsilon=1e-5, use_bias=self.bias, name="ln_f")(x))


def cast(params: Any, dtype: Any) -> Any:
    return jax.tree.map(lambda p: p.astype(dtype), params)


def init(model: GPT, seed: int, dtype: str = "float32") -> Any:
    variables = jax.jit(model.init)(jax.random.key(seed), jnp.zeros((1, 1), jnp.int32))
    return cast(variables["params"], dtype)


def predict(model: GPT, params: Any, tokens: jax.Array) -> jax.Array:
    """In float32 whatever the weights are stored as, so that runs differ in the optimizer alone."""
    return model.apply({"params": cast(params, jnp.float32)}, tokens)


@functools.partial(jax.jit, static_argnums=0)
def loss(model: GPT, params: Any, windows: jax.Array) -> jax.Array:
    """Mean cross-entropy of each token of each window, given those before it."""
    logits = predict(model, params, windows[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, windows[:, 1:]).mean()


def evaluate(model: GPT, params: Any, windows: np.ndarray, batch: int = 16) -> float:
    parts = [windows[i : i + batch] for i in range(0, len(windows), batch)]
    return sum(float(loss(model, params, part)) * len(part) for part in parts) / len(windows)


def sample(model: GPT, params: Any, prompt: Sequence[int], length: int, context: int) -> list[int]:
    @jax.jit
    def next_token(params: Any, window: jax.Array, last: int, key: jax.Array) -> jax.Array:
        return jax.random.categorical(key, predict(model, params, window[None])[0, last] / 0.8)

    tokens = list(prompt)
    keys = jax.random.split(jax.random.key(0), length)
    for i in range(length):
        recent = tokens[-context:]
        window = np.pad(recent, (0, context - len(recent)))
        tokens.append(int(next_token(params, window, len(recent) - 1, keys[i])))
    return tokens


def from_config(config: Mapping[str, Any]) -> GPT:
    """The model that a GPT-2's `config.json` describes."""
    keys = ("vocab_size", "n_positions", "n_layer", "n_head", "n_embd")
    return GPT(*(config[key] for key in keys), bias=True)


def load(model: GPT, read: Callable[[str, tuple[int, ...]], np.ndarray], dtype: str) -> Any:
    """Builds the parameters from the tensors that `read(name, shape)` gives."""
    shapes = jax.eval_shape(model.init, jax.random.key(0), jnp.zeros((1, 1), jnp.int32))["params"]
    return traverse_util.path_aware_map(
        lambda path, like: jnp.array(read(_their_name(path), like.shape).astype(dtype)), shapes
    )


def to_tensors(params: Any) -> dict[str, np.ndarray]:
    """The inverse of `load`."""
    flat = traverse_util.flatten_dict(params)
    return {_their_name(path): np.asarray(x) for path, x in flat.items()}


def _their_name(path: tuple[str, ...]) -> str:
    """`h_0/attn_c_attn/kernel` is `h.0.attn.c_attn.weight`."""
    module = ".".join(path[:-1]).replace("h_", "h.").replace("_c_", ".c_")
    return module + (".bias" if path[-1] == "bias" else ".weight")
