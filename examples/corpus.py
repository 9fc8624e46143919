"""The examples' text, and the batches cut from it."""

import sys
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np


def read(path: Path | None) -> str:
    """A UTF-8 file, or else the language reference that comes with Python."""
    if path is None:
        return "\n".join(topics.values())
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        sys.exit(f"error: cannot read {path}: {error.strerror}")
    except UnicodeDecodeError as error:
        sys.exit(f"error: {path} is not UTF-8 text (at byte {error.start}); save it as UTF-8")
    if not text.strip():
        sys.exit(f"error: {path} is empty")
    return text


def characters(text: str) -> tuple[np.ndarray, np.ndarray]:
    """The alphabet, and the text as indices into it, in the smallest type that holds them."""
    alphabet = sorted(set(text))
    index = {character: i for i, character in enumerate(alphabet)}
    dtype = np.min_scalar_type(len(alphabet) - 1)
    return np.array(alphabet), np.fromiter(map(index.__getitem__, text), dtype, len(text))


def split(tokens: np.ndarray, context: int) -> tuple[np.ndarray, np.ndarray]:
    """The first nine tenths to train on, and the last tenth cut into windows to validate on."""
    needed = 10 * (context + 1)
    if len(tokens) < needed:
        sys.exit(f"error: the text is too short: {len(tokens)} tokens, and {needed} are needed")
    cut = len(tokens) * 9 // 10
    return tokens[:cut], _windows(tokens[cut:], context)[::context].astype(np.int32)


def batch(tokens: np.ndarray, size: int, context: int, seed: int, step: int) -> np.ndarray:
    """Random windows. They depend on the seed and the step alone, so a resume repeats them."""
    windows = _windows(tokens, context)
    starts = np.random.default_rng([seed, step]).integers(len(windows), size=size)
    return windows[starts].astype(np.int32)


def _windows(tokens: np.ndarray, context: int) -> np.ndarray:
    return np.lib.stride_tricks.sliding_window_view(tokens, context + 1)
