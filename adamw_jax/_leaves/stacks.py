"""A stack: a subtree whose leaves all have a leading axis of layers."""

from typing import Any

import jax

from adamw_jax._leaves.tree import PyTree, Tree, nearest


def check_stack(stack: object, *, optional: bool = True) -> None:
    if not (stack is None and optional) and not isinstance(stack, str):
        raise TypeError(f"stack={stack!r}: it must be a subtree's path, such as 'model/layers'.")


def in_stack(tree: Tree, stack: str | None) -> list[bool]:
    """Whether each leaf is in the subtree at the path `stack`. The empty path is the whole tree."""
    if stack is None:
        return [False] * len(tree.leaves)
    flags = [not stack or f"{name}/".startswith(f"{stack}/") for name in tree.names]
    members = [i for i in tree.floats if flags[i]]
    if not members and not tree.is_partial:
        raise ValueError(f"stack={stack!r} is the path of no subtree.{nearest(stack, tree.names)}")
    for i in members:
        if not tree.shapes[i] or tree.shapes[i][0] != tree.shapes[members[0]][0]:
            raise ValueError(
                f"The leaves of stack={stack!r} must share a leading axis of layers, but "
                f"{tree.label(members[0])} has shape {tree.shapes[members[0]]} and "
                f"{tree.label(i)} has shape {tree.shapes[i]}. Stack the layers, as nn.scan does."
            )
    return flags


def subtree(params: PyTree, path: str) -> PyTree:
    def is_at(keys: Any, _: Any = None) -> bool:
        return jax.tree_util.keystr(keys, simple=True, separator="/") == path

    nodes = jax.tree.leaves_with_path(params, is_at, is_leaf_takes_path=True)
    for keys, node in nodes:
        if is_at(keys):
            return node
    raise ValueError(f"stack={path!r} is only the start of some keys. Nest the stack's leaves.")
