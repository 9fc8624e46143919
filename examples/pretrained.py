"""Reads and writes models in the Hugging Face layout, whatever their architecture."""

import json
import shutil
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import huggingface_hub
import numpy as np
import safetensors
import safetensors.numpy
from tokenizers import Tokenizer

INDEX = "model.safetensors.index.json"
# What describes a model, without its weights. A tuned model keeps these files.
DESCRIPTION = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
]

Reader = Callable[[str, tuple[int, ...]], np.ndarray]


def fetch(name: str, weights: bool = True) -> Path:
    """A local folder as it is, or a model id's download, which can leave out the weights."""
    if Path(name).is_dir():
        return Path(name)
    files = [*DESCRIPTION, INDEX, "model*.safetensors"] if weights else DESCRIPTION
    try:
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=files))
    except (OSError, ValueError) as error:
        sys.exit(f"error: {name} is no folder, and no download: {str(error).splitlines()[0]}")


def config(folder: Path, supported: Mapping[str, Any]) -> dict[str, Any]:
    """The model's settings. One that differs from `supported` would load, and compute wrongly."""
    found = _parse(folder / "config.json", _json)
    for key, value in supported.items():
        if found.get(key, value) != value:
            sys.exit(f"error: this model has {key}={found[key]!r}; only {value!r} is supported")
    return found


def tokenizer(folder: Path) -> Tokenizer:
    found = _parse(folder / "tokenizer.json", Tokenizer.from_file)
    found.no_truncation()  # The file may set a length, and we encode a whole text.
    found.no_padding()
    return found


def encode(tokenizer: Tokenizer, text: str) -> np.ndarray:
    """Encodes a piece at a time, as a tokenizer keeps hundreds of bytes for each token."""
    pieces = (text[start : start + 2**16] for start in range(0, len(text), 2**16))
    ids = (tokenizer.encode(piece, add_special_tokens=False).ids for piece in pieces)
    return np.concatenate([np.array(piece, np.int32) for piece in ids])


def reader(folder: Path) -> Reader:
    """A function that reads one tensor, given its name and the shape that it must have."""
    files = {"model.safetensors"}
    if (folder / INDEX).is_file():
        files = set(_parse(folder / INDEX, _json)["weight_map"].values())
    places = {}
    for file in files:
        with _parse(folder / file, _open) as tensors:
            # GPT-2's checkpoints come with this prefix and without it.
            names = tensors.keys()
            places |= {name.removeprefix("transformer."): (file, name) for name in names}

    def read(name: str, shape: tuple[int, ...]) -> np.ndarray:
        if name not in places:
            sys.exit(f"error: the weights in {folder} have no {name}")
        file, key = places[name]
        with _open(str(folder / file)) as tensors:  # An open file's pages would stay in memory.
            tensor = tensors.get_tensor(key)
        if tensor.shape != shape:
            sys.exit(f"error: {name} has shape {tensor.shape}, but config.json implies {shape}")
        return tensor

    return read


def save(tensors: Mapping[str, np.ndarray], source: Path, folder: Path) -> None:
    """Writes a folder that Transformers loads, with the description of the model in `source`."""
    safetensors.numpy.save_file(dict(tensors), folder / "model.safetensors", {"format": "pt"})
    for file in DESCRIPTION:
        if (source / file).is_file():
            shutil.copyfile(source / file, folder / file)
    # Transformers casts the weights to the dtype that this names.
    settings = config(source, {})
    settings.pop("torch_dtype", None)
    settings["dtype"] = next(iter(tensors.values())).dtype.name
    (folder / "config.json").write_text(json.dumps(settings, indent=2), encoding="utf-8")


def _parse(path: Path, parse: Callable[[str], Any]) -> Any:
    if not path.is_file():
        sys.exit(f"error: {path.parent} has no {path.name}")
    try:
        return parse(str(path))
    except Exception as error:  # Tokenizers raises this very class.
        sys.exit(f"error: cannot read {path}: {error}")


def _json(path: str) -> Any:
    return json.loads(Path(path).read_bytes())


def _open(path: str) -> Any:
    return safetensors.safe_open(path, "numpy")
