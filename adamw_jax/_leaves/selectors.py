"""Selectors: descriptions of a set of leaves, which resolve to Python bools at trace time."""

import fnmatch
import operator
import re
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from adamw_jax._leaves.roles import roles
from adamw_jax._leaves.tree import PyTree, Tree, is_hole, nearest

type Pattern = str | re.Pattern[str] | Callable[[str, Any], bool]


class Selector:
    """A set of leaves. Combine with `&`, `|` and `~`.

    It is not callable, or `optax.inject_hyperparams` would take it for a schedule.
    An `optional` one may select nothing.
    """

    def __init__(
        self, text: str, resolve: Callable[[Tree], list[bool]], *, optional: bool = False
    ) -> None:
        self._text = text
        self.optional = optional
        self.resolve = resolve

    def tree(self, params: PyTree) -> PyTree:
        """A tree like `params`, with True at each selected leaf."""
        tree = Tree(params)
        chosen = zip(tree.leaves, self.resolve(tree), strict=True)
        return tree.build(leaf if is_hole(leaf) else flag for leaf, flag in chosen)

    def __and__(self, other: Selector) -> Selector:
        return self._combine("&", operator.and_, other)

    def __or__(self, other: Selector) -> Selector:
        return self._combine("|", operator.or_, other)

    def __invert__(self) -> Selector:
        return Selector(
            f"~{self}",
            lambda tree: [not flag for flag in self.resolve(tree)],
            optional=self.optional,
        )

    def __bool__(self) -> bool:
        raise TypeError(
            "A selector has no truth value. Combine selectors with &, | and ~, and give Optax's "
            "own functions selector.tree."
        )

    def __repr__(self) -> str:
        return self._text

    def _combine(self, symbol: str, op: Callable[[bool, bool], bool], other: Any) -> Selector:
        if not isinstance(other, Selector):
            raise TypeError(f"{self} {symbol} {other!r}: wrap the right side in select(...).")
        return Selector(
            f"({self} {symbol} {other})",
            lambda tree: list(map(op, self.resolve(tree), other.resolve(tree), strict=True)),
            optional=self.optional or other.optional,
        )


def select(*patterns: Pattern, optional: bool = False) -> Selector:
    """Selects the leaves that match any of `patterns`.

    Args:
        patterns: Each is tried on a leaf's `/`-joined path. A string is a glob over the whole
            path, in which `*` crosses `/`. A compiled regex is searched for. A predicate is
            called as `(path, leaf)`, and may read the leaf's shape and dtype.
        optional: Allow a glob, a regex, a group or a mask that selects nothing.
    """
    for pattern in patterns:
        if isinstance(pattern, type) or type(pattern).__module__.startswith("flax."):
            raise TypeError(
                f"{pattern!r} is a type or an NNX filter, but an optimizer's update sees bare "
                "arrays. Select by path, as select('*lora_*') does, or give the filter to "
                "nnx.Optimizer's wrt."
            )
    if not patterns or not all(isinstance(p, str | re.Pattern) or callable(p) for p in patterns):
        raise TypeError(
            f"select{patterns!r}: pass one or more globs, compiled regexes or (path, leaf) "
            "predicates, as separate arguments."
        )

    def resolve(tree: Tree) -> list[bool]:
        return list(map(any, zip(*(_match(p, tree, optional) for p in patterns), strict=True)))

    texts = (getattr(p, "__name__", None) or repr(p) for p in patterns)
    return Selector(f"select({', '.join(texts)})", resolve, optional=optional)


def _match(pattern: Pattern, tree: Tree, optional: bool) -> list[bool]:
    if callable(pattern):
        return [
            not is_hole(leaf) and as_bool(pattern(name, leaf), f"The predicate's value at {name!r}")
            for name, leaf in zip(tree.names, tree.leaves, strict=True)
        ]
    if isinstance(pattern, str):
        text, flags = pattern, [fnmatch.fnmatchcase(name, pattern) for name in tree.names]
    else:
        text, flags = pattern.pattern, [bool(pattern.search(name)) for name in tree.names]
    if not (any(flags) or optional or tree.is_partial):
        raise ValueError(
            f"The pattern {text!r} matches no parameter.{nearest(text, tree.names)} A glob must "
            "match the whole path, as '*bias' does. Pass optional=True to select() to allow this."
        )
    return flags


def as_bool(value: Any, what: str) -> bool:
    """Refuses merely truthy values: the label "no_decay" would count as True."""
    if isinstance(value, jax.core.Tracer):
        raise TypeError(
            f"{what} is traced, but must be known at trace time. Choose by path, shape or dtype "
            "with select(). Under optax.inject_hyperparams, pass static_args='mask'."
        )
    if getattr(value, "dtype", type(value)) not in (bool, np.dtype(bool)) or np.ndim(value):
        raise TypeError(
            f"{what} is {value!r}, not a bool. To choose leaves by name, use select('*pattern*')."
        )
    return bool(value)


def _with_role(text: str, *wanted: str) -> Selector:
    def resolve(tree: Tree) -> list[bool]:
        chosen = {i for i, role in roles(tree).items() if role.kind in wanted}
        return [i in chosen for i in range(len(tree.leaves))]

    return Selector(text, resolve)


matrices = _with_role("matrices", "matrix", "embedding")
"""Weight matrices, convolution kernels and embedding tables; no bias or norm parameter."""

embeddings = _with_role("embeddings", "embedding")
"""Token and position embedding tables."""
