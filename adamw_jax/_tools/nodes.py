"""The NamedTuples of an optimizer's state, ours and Optax's, through any wrappers."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from adamw_jax._leaves.tree import PyTree, Tree, is_hole
from adamw_jax._tools import moments


def walk(state: PyTree) -> Iterator[Any]:
    """Outermost first."""
    for node in filter(_is_node, jax.tree.leaves(state, is_leaf=_is_node)):
        yield node
        for field in nested(node):
            yield from walk(getattr(node, field))


def replace(state: PyTree, new_fields: Callable[[Any], Mapping[str, Any]]) -> PyTree:
    """Gives each node its `new_fields`, in the order of `walk`."""

    def rebuild(node: Any) -> Any:
        if not _is_node(node):
            return node
        new = dict(new_fields(node))
        new |= {field: replace(getattr(node, field), new_fields) for field in nested(node)}
        return node._replace(**new)

    return jax.tree.map(rebuild, state, is_leaf=_is_node)


def nested(node: Any) -> list[str]:
    """The fields in which a wrapper keeps the states of what it wraps."""
    return [
        field
        for field, value in node._asdict().items()
        if field in ("others", "hyperparams_states")
        or field.startswith("inner_")
        or moments.adam_nodes(value)
    ]


def overlay(fresh: PyTree, old: PyTree) -> PyTree:
    """`fresh`, with each leaf that `old` has at the same path and in the same shape."""
    source, target = Tree(old), Tree(fresh)
    found = {n: x for n, x in zip(source.names, source.leaves, strict=True) if not is_hole(x)}
    return target.build(
        moments.placed_like(found[name], leaf)
        if name in found and not is_hole(leaf) and np.shape(found[name]) == np.shape(leaf)
        else leaf
        for name, leaf in zip(target.names, target.leaves, strict=True)
    )


def _is_node(x: Any) -> bool:
    return isinstance(x, tuple) and hasattr(x, "_fields")
