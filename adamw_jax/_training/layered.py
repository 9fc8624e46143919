"""`layered`: a loss in three parts, whose layers `train_step` can update one at a time."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from adamw_jax._engine.layers import ByLeaf
from adamw_jax._leaves.stacks import check_stack, in_stack, subtree
from adamw_jax._leaves.tree import PyTree, Tree


def layered(
    embed: Callable[[PyTree, PyTree], PyTree],
    block: Callable[[PyTree, PyTree, PyTree], PyTree],
    head: Callable[[PyTree, PyTree, PyTree], Any],
    *,
    stack: str,
) -> Layered:
    """Returns an ordinary loss function `(params, batch)`, which computes

        x = embed(params, batch)
        for layer in params[stack]:  # Under scan and checkpoint.
            x = block(layer, x, batch)
        return head(params, x, batch)

    `train_step(..., release=True)` can also update each layer as the backward pass reaches it.

    Args:
        stack: The path of the subtree whose arrays all have a leading axis of layers.
    """
    for name, function in (("embed", embed), ("block", block), ("head", head)):
        if not callable(function):
            raise TypeError(f"{name}={function!r}: it must be a function.")
    check_stack(stack, optional=False)
    return Layered(embed, block, head, stack)


@dataclasses.dataclass(frozen=True)
class Layered:
    """Equal for equal parts, so that making it anew in a loop compiles nothing anew."""

    embed: Callable[..., Any]
    block: Callable[..., Any]
    head: Callable[..., Any]
    stack: str

    def __call__(self, params: PyTree, batch: PyTree) -> Any:
        layers = Stack(params, self.stack)

        def apply(x: PyTree, arrays: ByLeaf) -> tuple[PyTree, None]:
            return self.block(layers.one(arrays), x, batch), None

        recomputed = jax.checkpoint(apply, prevent_cse=False)  # The scan prevents it.
        x, _ = jax.lax.scan(recomputed, self.embed(params, batch), layers.arrays)
        return self.head(params, x, batch)


class Stack:
    """The stacked arrays of the parameters, by their indices among all leaves."""

    def __init__(self, params: PyTree, path: str) -> None:
        tree = Tree(params)
        self._members = [i for i, flag in enumerate(in_stack(tree, path)) if flag]
        self._own = Tree(subtree(params, path))
        self.arrays = {i: tree.leaves[i] for i in self._members if tree.shapes[i]}
        self.length = len(next(iter(self.arrays.values())))

    def one(self, arrays: ByLeaf) -> PyTree:
        """A layer, from its part of each array."""
        pairs = zip(self._members, self._own.leaves, strict=True)
        return self._own.build(arrays.get(i, x) for i, x in pairs)
