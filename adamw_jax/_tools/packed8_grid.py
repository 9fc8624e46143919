"""Chooses the grid on which a conversion stores packed8 moments."""

from typing import Any

import jax.numpy as jnp

from adamw_jax._leaves.tree import PyTree, Tree, is_hole
from adamw_jax._storage.packed8 import RATIO_SHIFT, ROOT_SHIFT
from adamw_jax._tools import moments, nodes
from adamw_jax._tools.betas import Betas
from adamw_jax._transforms.adam_packed8 import ratio_shift


def fitted(fresh: PyTree, count: int, betas: Betas, old: PyTree = ()) -> PyTree:
    """`fresh`, with the shifts that it would have after `count` steps.

    The roots are those of the `old` state, if it has any, so that they are not rounded again.
    """
    sources = {path: node for node in moments.adam_nodes(old) for path in _paths(node)}

    def shifts(node: Any) -> dict[str, PyTree]:
        paths, found = _paths(node), {}
        if source := next((sources[path] for path in paths if path in sources), None):
            found = {field: getattr(source, field) for field in (ROOT_SHIFT, RATIO_SHIFT)}
        if count and paths and paths[0] in betas:  # A scheduled beta is not among them.
            b1, b2 = betas[paths[0]]
            found[RATIO_SHIFT] = ratio_shift(b1, b2, jnp.float32(count))
        return {field: nodes.overlay(getattr(node, field), x) for field, x in found.items()}

    return nodes.replace(fresh, shifts)


def _paths(node: Any) -> list[str]:
    """Of the leaves that one node of a state keeps in packed8."""
    tree = Tree(getattr(node, "packed8", ()))
    return [name for name, x in zip(tree.names, tree.leaves, strict=True) if not is_hole(x)]
