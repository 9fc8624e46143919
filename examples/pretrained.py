"""Loads a GPT-2 checkpoint in the Hugging Face layout into the examples' model."""

import json
import sys
from pathlib import Path
from typing import Any

import huggingface_hub
import jax
import jax.numpy as jnp
import safetensors.flax
from flax import traverse_util
from tokenizers import CompiledTokenizer, Tokenizer

FILES = ["config.json", "model.safetensors", "tokenizer.json"]
# What the examples' model computes. A checkpoint that says otherwise would load, and be wrong.
ARCHITECTURE = {
    "model_type": "gpt2",
    "activation_function": "gelu_new",
    "layer_norm_epsilon": 1e-5,
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
}


def fetch(name: str) -> Path:
    """A local folder as it is, or a model id's download."""
    try:
        folder = Path(name)
        if not folder.is_dir():
            folder = Path(huggingface_hub.snapshot_download(name, allow_patterns=FILES))
    except (OSError, ValueError) as error:
        sys.exit(f"error: {name} is no folder, and no download: {str(error).splitlines()[0]}")
    for file in FILES:
        if not (folder / file).is_file():
            sys.exit(f"error: {name} has no {file}")
    return folder


def tokenizer(folder: Path) -> CompiledTokenizer:
    return Tokenizer.from_file(str(folder / "tokenizer.json")).compile()


def dimensions(folder: Path) -> dict[str, Any]:
    """The arguments of `gpt.GPT`."""
    config = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    for key, value in ARCHITECTURE.items():
        if config.get(key, value) != value:
            sys.exit(f"error: this model has {key}={config[key]!r}; only {value!r} is supported")
    keys = {"vocab": "vocab_size", "context": "n_positions", "layers": "n_layer"}
    keys |= {"heads": "n_head", "width": "n_embd"}
    return {ours: config[theirs] for ours, theirs in keys.items()} | {"bias": True}


def _their_name(path: tuple[str, ...]) -> str:
    """`h_0/attn_c_attn/kernel` is `h.0.attn.c_attn.weight`."""
    module = ".".join(path[:-1]).replace("h_", "h.").replace("_c_", ".c_")
    return module + (".bias" if path[-1] == "bias" else ".weight")


def load(folder: Path, model: Any, dtype: str) -> Any:
    saved = safetensors.flax.load_file(folder / "model.safetensors")
    saved = {name.removeprefix("transformer."): x for name, x in saved.items()}
    shapes = jax.eval_shape(model.init, jax.random.key(0), jnp.zeros((1, 1), jnp.int32))["params"]
    return traverse_util.path_aware_map(
        lambda path, _: saved[_their_name(path)].astype(dtype), shapes
    )


def save(params: Any, source: Path, folder: Path) -> None:
    """Writes a folder that `load`, and Transformers, can read."""
    flat = traverse_util.flatten_dict(params)
    tensors = {_their_name(path): x for path, x in flat.items()}
    safetensors.flax.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    for file in ("config.json", "tokenizer.json"):
        (folder / file).write_bytes((source / file).read_bytes())
