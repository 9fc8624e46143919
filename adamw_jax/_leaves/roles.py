"""Tells weight matrices and embedding tables from biases and norm parameters.

Rank alone cannot: stacked layers and attention heads give vectors extra axes. Names alone cannot
either: `weight` is a matrix in one module and a gain in the next. So a leaf is judged by its own
name, its siblings and its module, then by the stack that it is in, and last by its shape.
"""

import collections
import contextlib
import contextvars
import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

import optax

from adamw_jax._leaves.tree import Tree

Shape = tuple[int, ...]
Words = tuple[str, ...]
Siblings = Mapping[Words, Shape | None]
# A "gain" is any vector but a bias, and a "hint" only starts like a vector's name. "linear" is
# surely a matrix; a "weight" is one unless its shape speaks against it; a "bare weight" is named
# just that, as PyTorch's gains are too.
Meaning = Literal["bias", "gain", "hint", "table", "linear", "weight", "bare weight", "nothing"]

_BIAS = re.compile(r"bias(es)?")
_GAIN = re.compile(r"\w*scales?|gamma|beta|offset|gains?|shift|mean|var(iance)?|sinks?|lambda")
_NORM = re.compile(r"\w*norm(s|ali[sz]ation|ali[sz]er)?|ln[a-z]?|bn|gn|rms")
_LINEAR = re.compile(r"proj(ection)?|dense|linear|fc|conv|modulation|kernel|head|router")
_TABLE = re.compile(r"(pos|tok)?emb(s|ed|eds|edder|eddings?)?|wte|wpe|table")
_WEIGHT = re.compile(r"w|weights?|kernels?|matrix")
_W = re.compile(r"w[a-z]{0,3}")  # The first word of `w1`, `W_mean` or `wkv_b`.
_SHORT = re.compile(r"[bg][a-z]?")  # `b`, `b1`, `b_q`, `bo`, `g`: a vector only beside a weight.

_contrary = contextvars.ContextVar("contrary", default=False)


class Role(NamedTuple):
    """`guessed` says that the name and shape leave it open whether the leaf is a vector."""

    kind: Literal["vector", "matrix", "embedding"]
    guessed: bool = False


class _Leaf(NamedTuple):
    parts: tuple[str, ...]
    folder: tuple[str, ...]
    words: Words
    module: Words
    in_a_norm: bool
    shape: Shape


class _Stack(NamedTuple):
    """`of_layers` if it holds gains. A stack with biases alone may be one of experts."""

    axes: int
    of_layers: bool


def roles(tree: Tree) -> dict[int, Role]:
    """The role of each leaf that can be trained, by its index."""
    # A leaf that `optax.partition` hides has no shape, but its name still tells of its siblings.
    hidden = [i for i, x in enumerate(tree.leaves) if isinstance(x, optax.MaskedNode)]
    names = tree.telling_names
    found = _roles(
        tuple((names[i], tree.shapes[i]) for i in tree.floats), tuple(names[i] for i in hidden)
    )
    if _contrary.get():
        other = Role("matrix", guessed=True), Role("vector", guessed=True)
        found = [other[role.kind != "vector"] if role.guessed else role for role in found]
    return dict(zip(tree.floats, found, strict=True))


@contextlib.contextmanager
def guessing_otherwise() -> Iterator[None]:
    """Turns each guess round, so that `summary` can see which decisions rest on one."""
    token = _contrary.set(True)
    try:
        yield
    finally:
        _contrary.reset(token)


@functools.lru_cache(maxsize=16)
def _roles(shapes: tuple[tuple[str, Shape], ...], hidden_names: tuple[str, ...]) -> list[Role]:
    leaves = [_parse(name, shape) for name, shape in shapes]
    hidden = [_parse(name, ()) for name in hidden_names]
    folders: dict[tuple[str, ...], dict[Words, Shape | None]] = collections.defaultdict(dict)
    for leaf in hidden:
        folders[leaf.folder][leaf.words] = None
    for leaf in leaves:
        folders[leaf.folder][leaf.words] = leaf.shape
    meanings = [_meaning(leaf, folders[leaf.folder]) for leaf in leaves]
    stacks = _stacks(leaves, meanings, {above for leaf in hidden for above in _ancestors(leaf)})
    return [
        _role(leaf, meaning, [stack for above in _ancestors(leaf) for stack in stacks[above]])
        for leaf, meaning in zip(leaves, meanings, strict=True)
    ]


def _role(leaf: _Leaf, meaning: Meaning, stacks: Sequence[_Stack]) -> Role:
    shape = leaf.shape
    if meaning in ("bias", "gain", "hint"):
        return Role("vector", guessed=meaning == "hint")
    if meaning == "table":
        return Role("embedding")
    # A class token or RWKV's `w0`, or a stack of them. A 1x1 convolution has a name that says so.
    broadcasts = shape[-3:-1] == (1, 1) or (meaning == "nothing" and _is_flat(shape) and shape[2:])
    if broadcasts and meaning in ("weight", "nothing"):
        return Role("vector", guessed=meaning == "weight")
    rows = [stack for stack in stacks if len(shape) <= stack.axes + 1]
    if rows and meaning != "linear":
        # One row for each member of a stack: a layer's vector, or the router of some experts.
        router = meaning == "weight" and not any(stack.of_layers for stack in rows)
        return Role("matrix" if router else "vector", guessed=True)
    if meaning != "nothing":
        return Role("matrix")
    is_row = shape[:-1] == (1,) and leaf.parts[-1] != "0"  # In a pair, the weight comes first.
    return Role("vector" if is_row else "matrix", guessed=True)


def _meaning(leaf: _Leaf, siblings: Siblings) -> Meaning:
    """What the leaf's name says, given its module's name and its siblings."""
    words, module, shape = leaf.words, leaf.module, leaf.shape
    first, last = words[:1], words[-1:]
    if len(shape) < 2 or words == ("a", "log"):  # Mamba's decay rates.
        return "gain"
    if shape[1:] == (1,) and _has(_BIAS, words + module[-1:]) and last != ("kernel",):
        return "bias"  # Even in a table, such as a recommender's, with one bias for each user.
    if _has(_TABLE, last):
        return "table" if len(shape) <= 3 else "linear"
    if words == first and _has(_WEIGHT, words):
        return _meaning_of_bare_weight(leaf, siblings)
    if _has(_BIAS, words) and not _has(_WEIGHT, last):
        return "bias"
    if _names_a_norm(words):
        return "gain"
    if words in (("w", "e"), ("w", "pos")) or _names_a_table(leaf, words, siblings):
        return "table"  # TransformerLens has `W_E` and `W_pos`.
    if _has(_W, first) or _has(_WEIGHT, last) or "lora" in words:
        return "linear" if _has(_LINEAR, words) or "gate" in words else "weight"
    if _is_short_for_a_vector(leaf, siblings):
        return "gain" if leaf.in_a_norm else "bias"
    if _has(_LINEAR, last) or words == ("gate",):
        return "linear"
    if _has(_GAIN, last):
        return "gain"
    if _has(_GAIN, first) or (_is_flat(shape) and re.match("b.", "".join(first))):
        return "hint"
    return "weight" if _has(_WEIGHT, words) else "nothing"


def _meaning_of_bare_weight(leaf: _Leaf, siblings: Siblings) -> Meaning:
    """A gain has its bias's shape, and a matrix does not. With no bias, the module's name tells."""
    module = leaf.module
    bias = siblings.get(("bias",), siblings.get(("offset",), siblings.get(("beta",))))
    is_kernel = _has(_LINEAR, leaf.words)
    in_a_norm = leaf.in_a_norm and len(leaf.shape) < 4  # `conv_bn` holds a convolution.
    if (in_a_norm and bias in (None, leaf.shape)) or (bias == leaf.shape and not is_kernel):
        return "gain"
    if is_kernel:
        return "linear"
    t5 = module == ("shared",) or _has(_BIAS, module[-1:])  # Its tokens and relative positions.
    if (t5 and not _has_a_bias(leaf, siblings)) or _names_a_table(leaf, module, siblings):
        return "table"
    if _has(_LINEAR, module[-1:]) or "gate" in module:
        return "linear"
    says_more = not leaf.parts[-1].isalpha() or _has(_W, module[:1])  # `w0`, or `wg/weight`.
    return "weight" if says_more else "bare weight"


def _is_short_for_a_vector(leaf: _Leaf, siblings: Siblings) -> bool:
    """`b1`, `bout`, `qkvb` or `g`, which could as well be matrices but for what is beside them."""
    words = leaf.words
    name, short = " ".join(words), _has(_SHORT, words[:1] + words[-1:])
    for swapped in {re.sub("^b", "w", name), re.sub("b$", "w", name)} - {name}:
        if _outranks(siblings.get(tuple(swapped.split()), ()), leaf):  # `whh` beside `bhh`.
            return True
    if short and (leaf.in_a_norm or _has(_BIAS, leaf.module)):
        return True
    if name == "b" and ("a",) in siblings:  # LoRA has A and B.
        return False
    if _is_flat(leaf.shape):
        return short
    return short and any(
        _outranks(shape, leaf)
        for other, shape in siblings.items()
        if _has(_W, other[:1]) or _has(_WEIGHT, other)
    )


def _outranks(sibling: Shape | None, leaf: _Leaf) -> bool:
    return sibling is None or len(sibling) > len(leaf.shape)


def _names_a_table(leaf: _Leaf, words: Words, siblings: Siblings) -> bool:
    """A lookup has no bias, so `patch_embed` with one is a linear layer."""
    named = _has(_TABLE, words) and not _has(_LINEAR, words[-1:])
    return named and len(leaf.shape) <= 3 and not _has_a_bias(leaf, siblings)


def _has_a_bias(leaf: _Leaf, siblings: Siblings) -> bool:
    return any(
        (*leaf.words[:i], bias, *leaf.words[i + 1 :]) in siblings
        for i, word in enumerate(leaf.words)
        if _WEIGHT.fullmatch(word)
        for bias in ("b", "bias")
    )


def _names_a_norm(words: Words) -> bool:
    """`ln_f` and `mlp_norm` do; `adaLN_modulation` and `LayerNormDense` are linear layers."""
    return _has(_NORM, words) and not _has(_LINEAR, words[-1:])


def _stacks(
    leaves: Sequence[_Leaf], meanings: Sequence[Meaning], partly_hidden: set[tuple[str, ...]]
) -> Mapping[tuple[str, ...], list[_Stack]]:
    """Subtrees whose leaves all start with the extra axes of a known vector, and have matrices."""
    shapes, vectors = collections.defaultdict(set), collections.defaultdict(set)
    for leaf, meaning in zip(leaves, meanings, strict=True):
        for above in _ancestors(leaf):
            shapes[above].add(leaf.shape)
            if meaning in ("bias", "gain") and len(leaf.shape) > 1 and leaf.shape[-1] > 1:
                vectors[above].add((leaf.shape[:-1], meaning))
    stacks = collections.defaultdict(list)
    for above, found in vectors.items():
        for lead, meaning in found:
            has_matrices = above in partly_hidden or max(map(len, shapes[above])) > len(lead) + 1
            if has_matrices and all(shape[: len(lead)] == lead for shape in shapes[above]):
                stacks[above].append(_Stack(len(lead), of_layers=meaning == "gain"))
    return stacks


def _parse(name: str, shape: Shape) -> _Leaf:
    parts = tuple(re.split(r"[/.]", name))
    named = [i for i, part in enumerate(parts) if _words(part)]  # List indices say nothing.
    outer, module, words = [(), (), (), *(_words(parts[i]) for i in named[-3:])][-3:]
    own = named[-1] if named else len(parts) - 1
    in_a_norm = _names_a_norm(module) or (module == ("scale",) and _names_a_norm(outer))
    folder = parts[:own] + parts[own + 1 :]  # So `w/0` is beside `b/0`.
    return _Leaf(parts, folder, words, module, in_a_norm, shape)


def _ancestors(leaf: _Leaf) -> list[tuple[str, ...]]:
    return [leaf.parts[:depth] for depth in range(len(leaf.parts))]


def _is_flat(shape: Shape) -> bool:
    return sum(size != 1 for size in shape) < 2


@functools.lru_cache(maxsize=4096)
def _words(part: str) -> Words:
    """`RMSNorm_0` gives `rms` and `norm`."""
    return tuple(word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", part))


@functools.lru_cache(maxsize=4096)
def _has(pattern: re.Pattern[str], words: Words) -> bool:
    return any(map(pattern.fullmatch, words))
