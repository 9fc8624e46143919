"""Tells from a jaxpr whether an update still takes a 16-bit weight to a value that it can hold.

A rounded update is a whole number of steps of the weight's grid, usually none or one. Zeroing it,
choosing between such updates and adding them keep that so. After anything else,
`optax.apply_updates` would round it to nearest, and small steps would vanish.
"""

import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import Literal

from adamw_jax._dtypes import dtype_of, is_inexact
from adamw_jax._leaves.tree import PyTree, Tree

_NAME = "adamw_jax_rounded"
_COPIES = {"broadcast_in_dim", "convert_element_type", "copy", "device_put", "name", "pvary"}
_COPIES |= {"reshard", "sharding_constraint", "stop_gradient"}


class Kind(enum.IntEnum):
    """What is known of a value. From `ROUNDED` on, it comes from a rounded update."""

    ZERO = enum.auto()
    WHOLE_NUMBER = enum.auto()
    WEIGHT = enum.auto()
    UNRELATED = enum.auto()
    ROUNDED = enum.auto()
    ROUNDED_AGAIN = enum.auto()
    CHANGED = enum.auto()


ON_THE_GRID = (Kind.ZERO, Kind.ROUNDED)


def mark_rounded(update: jax.Array) -> jax.Array:
    """The mark is in the jaxpr, so it survives a cached `jit`. It compiles to nothing."""
    return checkpoint_name(update, _NAME)


def classifier(
    function: Callable[..., tuple[PyTree, PyTree]], *args: PyTree
) -> tuple[Callable[..., list[list[Kind]]], list[Tree]]:
    """Traces `function`. Returns its results as shapes, and a map from its arguments' kinds.

    Kinds come as a list over the leaves of each argument, and of each result.
    """
    trees = [Tree(arg) for arg in args]
    traced = [[i for i in tree.floats if hasattr(tree.leaves[i], "dtype")] for tree in trees]
    results: list[Tree] = []

    def flat(arrays: list[dict[int, Any]]) -> list[list[Any]]:
        filled = map(Tree.with_leaves, trees, arrays, strict=True)
        results.extend(map(Tree, function(*filled)))
        return [[tree.leaves[i] for i in tree.floats] for tree in results]

    pairs = zip(trees, traced, strict=True)
    jaxpr = jax.make_jaxpr(flat)([{i: tree.leaves[i] for i in own} for tree, own in pairs])

    def classify(*kinds: Sequence[Kind]) -> list[list[Kind]]:
        inputs = [k[i] for k, own in zip(kinds, traced, strict=True) for i in own]
        found = iter(_follow(jaxpr, inputs))
        return [[next(found) if is_inexact(d) else Kind.ZERO for d in t.dtypes] for t in results]

    return classify, results


def _follow(jaxpr: Any, inputs: Sequence[Kind]) -> list[Kind]:
    jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
    kinds = dict(zip(jaxpr.invars, inputs, strict=True))

    def read(var: Any) -> Kind:
        if isinstance(var, Literal):
            value = np.asarray(var.val).astype(complex)
            whole = np.all(np.isfinite(value) & (value == np.abs(value).round()))
            return Kind.ZERO if not value.any() else Kind.WHOLE_NUMBER if whole else Kind.UNRELATED
        return (
            kinds.get(var, Kind.UNRELATED) if is_inexact(dtype_of(var.aval)) else Kind.WHOLE_NUMBER
        )

    for eqn in jaxpr.eqns:
        name, args = eqn.primitive.name, [read(var) for var in eqn.invars]
        if name == "cond":
            branches = [_follow(branch, args[1:]) for branch in eqn.params["branches"]]
            outputs = [_either(options) for options in zip(*branches, strict=True)]
        elif name in ("jit", "custom_jvp_call"):
            outputs = _follow(eqn.params["jaxpr" if name == "jit" else "call_jaxpr"], args)
        elif name == "name" and eqn.params["name"] == _NAME:
            outputs = [Kind.ROUNDED_AGAIN if args[0] >= Kind.ROUNDED else Kind.ROUNDED]
        else:
            outputs = args if name in _COPIES else [_result(name, args)] * len(eqn.outvars)
        kinds.update(zip(eqn.outvars, outputs, strict=False))
    return [read(var) for var in jaxpr.outvars]


def _result(name: str, args: Sequence[Kind]) -> Kind:
    if name == "select_n":
        return _either(args[1:])
    if name == "mul" and min(args) <= Kind.WHOLE_NUMBER and Kind.WEIGHT not in args:
        return Kind.ZERO if Kind.ZERO in args else max(args)
    if name == "add" and set(args) <= set(ON_THE_GRID):
        return max(args)
    if name == "neg" and args[0] is Kind.WEIGHT:  # The update that makes a weight zero.
        return Kind.ZERO
    return Kind.CHANGED if max(args, default=0) >= Kind.ROUNDED else Kind.UNRELATED


def _either(options: Sequence[Kind]) -> Kind:
    def both(a: Kind, b: Kind) -> Kind:
        return max(a, b) if a == b or Kind.ZERO in (a, b) else _result("unknown", (a, b))

    return functools.reduce(both, options)
