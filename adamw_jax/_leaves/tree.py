"""A pytree as a flat list of named leaves, so that trees can be matched by path."""

import collections
import difflib
import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import optax

from adamw_jax._dtypes import dtype_of, is_inexact

type PyTree = Any
_BOXED = jax.tree_util.GetAttrKey("value")
_NAMED_ARRAY = re.compile(r"(/value)?/(data_)?array$")


def is_hole(x: Any) -> bool:
    return x is None or isinstance(x, optax.MaskedNode)


def unboxed(x: Any) -> Any:
    """The array in a box. An NNX optimizer puts each scalar of the state in one."""
    return jax.tree.leaves(x)[0]


def _label(node: Any) -> str:
    label = getattr(node, "label", "")
    return label if isinstance(label, str) else ""


class Tree:
    """The leaves of a pytree, holes included, with their `/`-joined paths."""

    def __init__(self, tree: PyTree, is_leaf: Any = is_hole) -> None:
        self.tree = tree
        self._is_leaf = is_leaf
        self.treedef: Any
        self.leaves, self.treedef = jax.tree.flatten(tree, is_leaf)

    @functools.cached_property
    def names(self) -> list[str]:
        """A box (`nn.Partitioned`, an NNX variable) has `.value` as its only child, and no name."""
        paths = [path for path, _ in jax.tree.leaves_with_path(self.tree, self._is_leaf)]
        if any(path[-1:] == (_BOXED,) for path in paths):
            below = collections.Counter(path[:i] for path in paths for i in range(len(path)))
            paths = [p[:-1] if p[-1:] == (_BOXED,) and below[p[:-1]] == 1 else p for p in paths]
        return [jax.tree_util.keystr(path, simple=True, separator="/") for path in paths]

    @functools.cached_property
    def telling_names(self) -> list[str]:
        """The names that say most about what each leaf is. Unlike `names`, they key nothing.

        They leave out the fields of named arrays. Penzai hands over a tuple of parameters, each
        with its name in a static `label`, so a label stands in for a position or a shorter name.
        """
        labels = []
        for node in jax.tree.leaves(self.tree, lambda x: self._is_leaf(x) or _label(x) != ""):
            size = len(jax.tree.leaves(node, self._is_leaf)) if _label(node) else 1
            labels += [_label(node) if size == 1 else ""] * size
        names = [_NAMED_ARRAY.sub("", name) for name in self.names]
        keys = (name.rpartition("/")[2] for name in names)
        return [
            label if label and (key.isdigit() or label.endswith(key)) else name
            for name, key, label in zip(names, keys, labels, strict=True)
        ]

    @functools.cached_property
    def dtypes(self) -> list[Any]:
        return [dtype_of(x) for x in self.leaves]

    @functools.cached_property
    def shapes(self) -> list[tuple[int, ...]]:
        return [getattr(x, "shape", ()) for x in self.leaves]

    @functools.cached_property
    def floats(self) -> list[int]:
        """The indices of the leaves that can be trained."""
        return [i for i, dtype in enumerate(self.dtypes) if is_inexact(dtype)]

    @property
    def is_partial(self) -> bool:
        """Whether a wrapper has hidden leaves, so that finding no match proves nothing."""
        return not self.floats or any(isinstance(x, optax.MaskedNode) for x in self.leaves)

    def label(self, i: int) -> str:
        return repr(self.names[i]) if self.names[i] else "the root leaf"

    def build(self, leaves: Iterable[Any]) -> PyTree:
        return self.treedef.unflatten(leaves)

    def with_leaves(self, new: Mapping[int, Any]) -> PyTree:
        """The tree, with the leaves at these indices replaced."""
        return self.build(new.get(i, x) for i, x in enumerate(self.leaves))

    def locate(self, other: Tree, what: str, remedy: str, *, prefix: bool) -> Sequence[int | None]:
        """For each leaf here, the index in `other` of the leaf with its path.

        A hole in `other` stands for all that is below it, and with `prefix` any leaf does.
        """
        if other.treedef == self.treedef:
            return range(len(self.leaves))
        index = {name: j for j, name in enumerate(other.names)}
        found: list[int | None] = []
        for i, name in enumerate(self.names):
            above = name
            while above and above not in index:
                above = above.rpartition("/")[0]
            j = index.get(above)
            if j is None or not (above == name or prefix or is_hole(other.leaves[j])):
                j = None
                if not is_hole(self.leaves[i]):
                    hint = nearest(name, other.names)
                    raise ValueError(f"{self.label(i)} is missing from {what}.{hint} {remedy}")
            found.append(j)
        hidden = tuple(f"{n}/" for n, x in zip(self.names, self.leaves, strict=True) if is_hole(x))
        for j in sorted(set(range(len(other.leaves))).difference(found)):
            if not is_hole(other.leaves[j]) and not other.names[j].startswith(hidden):
                raise ValueError(f"{other.label(j)} is in {what} but is no parameter. {remedy}")
        return found

    def align(self, other: Tree, what: str, remedy: str, *, prefix: bool = False) -> list[Any]:
        """The leaves of `other`, in this tree's order."""
        found = self.locate(other, what, remedy, prefix=prefix)
        return [None if j is None else other.leaves[j] for j in found]


def nearest(name: str, names: Sequence[str]) -> str:
    """A sentence that lists the names most like `name`."""
    close = difflib.get_close_matches(name, names, n=3, cutoff=0)
    return f" The nearest paths are {', '.join(map(repr, close))}." if close else ""


def merged(a: PyTree, b: PyTree) -> PyTree:
    """`a`, with its holes filled from `b`."""
    if is_hole(a) or is_hole(b):
        return b if is_hole(a) else a
    if jax.tree_util.all_leaves([a]):
        return a
    return jax.tree.map(merged, a, b, is_leaf=lambda x: x is not a)
