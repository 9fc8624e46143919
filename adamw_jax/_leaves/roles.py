"""Tells weight matrices and embedding tables from biases and norm parameters.

Rank alone cannot: stacked layers and attention heads give vectors extra axes. Names alone cannot
either: `weight` is a matrix in one module and a gain in the next. So a leaf is judged by its own
name, then by its siblings' shapes, then by its module's name, then by the stack that it is in.
"""

import collections
import functools
import re
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

Role = Literal["vector", "matrix", "embedding"]
Shape = tuple[int, ...]

_BIAS = re.compile(r"bias(es)?")
_VECTOR = re.compile(r"\w*scales?|gamma|beta|offset|gains?|shift|mean|var(iance)?|sinks?|lambda")
_NORM = re.compile(r"\w*norm(s|ali[sz]ation|ali[sz]er)?|ln[a-z]?|bn|gn|rms")
_LINEAR = re.compile(r"proj(ection)?|dense|linear|fc|conv|modulation|kernel|head|router")
_TABLE = re.compile(r"(pos|tok)?emb(s|ed|eds|edder|eddings?)?|wte|wpe|table")
_WEIGHT = re.compile(r"w|weights?|kernels?")
_W = re.compile(r"w[a-z]{0,3}")  # The first word of `w1`, `W_mean` or `wkv_b`.
_SHORT = re.compile(r"[bg][a-z]?")  # `b`, `b1`, `b_q`, `bo`, `g`: a vector only beside a weight.


class _Leaf(NamedTuple):
    folder: tuple[str, ...]
    words: tuple[str, ...]
    module: tuple[str, ...]
    shape: Shape


class _Folder(NamedTuple):
    weight_rank: int
    bias_shape: Shape | None
    names: frozenset[tuple[str, ...]]


@functools.lru_cache(maxsize=16)
def roles(names: tuple[str, ...], shapes: tuple[Shape, ...]) -> tuple[Role, ...]:
    leaves = [_parse(name, shape) for name, shape in zip(names, shapes, strict=True)]
    siblings: dict[tuple[str, ...], dict[tuple[str, ...], Shape]] = collections.defaultdict(dict)
    for leaf in leaves:
        siblings[leaf.folder][leaf.words] = leaf.shape
    folders = {folder: _survey(found) for folder, found in siblings.items()}
    vectors = [_is_vector(leaf, folders[leaf.folder]) for leaf in leaves]
    stacks = _stacks(leaves, vectors)

    def role(leaf: _Leaf, vector: bool) -> Role:
        if vector:
            return "vector"
        if _is_table(leaf):
            return "embedding"
        linear = _has(_LINEAR, leaf.words[-1:] + leaf.module[-1:])
        linear |= leaf.module[-1:] == ("gate",) and _has(_WEIGHT, leaf.words)  # Of experts.
        stacked = any(folder in stacks for folder in _ancestors(leaf))
        return "vector" if stacked and len(leaf.shape) == 2 and not linear else "matrix"

    return tuple(map(role, leaves, vectors))


def _survey(shapes: Mapping[tuple[str, ...], Shape]) -> _Folder:
    weights = [len(s) for words, s in shapes.items() if _has(_W, words[:1]) or _has(_WEIGHT, words)]
    bias = shapes.get(("bias",), shapes.get(("offset",), shapes.get(("beta",))))
    rank = 0 if ("a",) in shapes else max(weights, default=0)  # LoRA has A and B.
    return _Folder(rank, bias, frozenset(shapes))


def _parse(name: str, shape: Shape) -> _Leaf:
    parts = re.split(r"[/.]", name)
    named = [words for words in map(_words, parts) if words]  # List indices say nothing.
    module, words = [(), (), *named][-2:]
    return _Leaf(tuple(parts[:-1]), words, module, shape)


@functools.lru_cache(maxsize=4096)
def _words(part: str) -> tuple[str, ...]:
    """`RMSNorm_0` gives `rms` and `norm`."""
    return tuple(word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", part))


@functools.lru_cache(maxsize=4096)
def _has(pattern: re.Pattern[str], words: tuple[str, ...]) -> bool:
    return any(map(pattern.fullmatch, words))


def _names_a_norm(words: tuple[str, ...]) -> bool:
    """`ln_f` and `mlp_norm` do; `adaLN_modulation` and `LayerNormDense` are linear layers."""
    return _has(_NORM, words) and not _has(_LINEAR, words[-1:])


def _is_vector(leaf: _Leaf, folder: _Folder) -> bool:
    words, rank = leaf.words, len(leaf.shape)
    first, last = words[:1], words[-1:]
    flat = sum(size != 1 for size in leaf.shape) < 2
    beside_a_weight = rank < folder.weight_rank or (flat and folder.weight_rank > 0)
    in_a_norm = _names_a_norm(leaf.module) and rank < 4  # `conv_bn` holds a convolution.
    if rank < 2 or words == ("a", "log"):  # Mamba's decay rates.
        return True
    if _has(_TABLE, last) or (last == ("kernel",) and not (words == last and in_a_norm)):
        return False
    if _has(_BIAS, words) or _names_a_norm(words):
        return True
    if words == first and _has(_WEIGHT, words):  # A gain has its bias's shape; a matrix does not.
        return in_a_norm if folder.bias_shape is None else folder.bias_shape == leaf.shape
    if _has(_W, first) or "lora" in words:
        return False
    if _has(_SHORT, first + last) and (beside_a_weight or in_a_norm or _has(_BIAS, leaf.module)):
        return True
    if any(w.endswith("b") and (*words[:-1], w[:-1] + "w") in folder.names for w in last):
        return True  # `qkvb` beside `qkvw`.
    if _has(_LINEAR, last):
        return False
    broadcasts = (flat and rank > 2) or leaf.shape[1:-1] == (
        1,
        1,
    )  # A class token, or a stack of them.
    return _has(_VECTOR, first + last) or broadcasts


def _is_table(leaf: _Leaf) -> bool:
    words = leaf.words
    if words in (("w", "e"), ("w", "pos")):  # TransformerLens.
        return True
    if words in (("weight",), ("w",)):
        words = leaf.module
        if words == ("shared",) or _has(_BIAS, words[-1:]):  # T5's tokens and relative positions.
            return True
    return _has(_TABLE, words) and not _has(_LINEAR, words[-1:]) and len(leaf.shape) <= 3


def _ancestors(leaf: _Leaf) -> list[tuple[str, ...]]:
    return [leaf.folder[:depth] for depth in range(len(leaf.folder) + 1)]


def _stacks(leaves: Sequence[_Leaf], vectors: Sequence[bool]) -> set[tuple[str, ...]]:
    """Subtrees of stacked layers: one leading axis, a known vector of rank 2, and a higher rank."""
    members = collections.defaultdict(list)
    for leaf, vector in zip(leaves, vectors, strict=True):
        for folder in _ancestors(leaf):
            members[folder].append((leaf.shape, vector))
    return {
        folder
        for folder, found in members.items()
        if len({shape[:1] for shape, _ in found}) == 1
        and all(len(shape) >= 2 for shape, _ in found)
        and any(vector and len(shape) == 2 and shape[1] > 1 for shape, vector in found)
        and any(len(shape) > 2 for shape, _ in found)
    }
