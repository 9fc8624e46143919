"""Turns each form of `mask` that Optax takes into a selector."""

import re
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from adamw_jax._checks import parameters_of
from adamw_jax._leaves.selectors import Selector, as_bool, select
from adamw_jax._leaves.tree import PyTree, Tree, is_hole

type Mask = Selector | Callable[..., Any] | PyTree | None


def as_selector(mask: Mask, *, injected: bool) -> Selector:
    """`injected` says that the decay is an array, as under `optax.inject_hyperparams`."""
    if isinstance(mask, Selector):
        return mask
    if mask is None:
        return Selector("None", lambda tree: [True] * len(tree.leaves), optional=True)
    if isinstance(mask, type) or (callable(mask) and type(mask).__module__.startswith("flax.")):
        return select(mask)  # Which refuses it.
    if isinstance(mask, str | re.Pattern):
        raise TypeError(f"mask={mask!r}: to choose leaves by name, use mask=select({mask!r}).")
    if injected and isinstance(mask, bool | np.bool_ | jax.Array):
        raise TypeError(
            f"mask={mask} is a single value. That is what optax.inject_hyperparams makes of a "
            "function, which it calls as a schedule: pass static_args='mask' to it, or use a "
            "selector. To decay every leaf, pass mask=None."
        )
    leaves = jax.tree.leaves(mask)  # An Equinox model of bools is callable too.
    if not (callable(mask) and leaves and all(map(callable, leaves))):
        return Selector("mask tree", lambda tree: _spread(mask, tree), optional=True)
    if _required_arguments(mask) == 2:
        return select(mask)

    def resolve(tree: Tree) -> list[bool]:
        result = mask(tree.tree)
        if isinstance(result, bool | np.bool_) and not jax.tree_util.treedef_is_leaf(tree.treedef):
            raise TypeError(
                f"The mask function returned a single {result}: it is given the whole tree, not a "
                "name. To choose leaves by name, use select('*pattern*') or "
                "select(lambda path, leaf: ...)."
            )
        return _spread(result, tree)

    return Selector("mask function", resolve, optional=True)


def _required_arguments(function: Callable[..., Any]) -> int:
    return sum(
        p.default is p.empty and p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
        for p in parameters_of(function).values()
    )


def _spread(mask: PyTree, tree: Tree) -> list[bool]:
    remedy = "Give a tree of bools with the parameters' paths, a prefix of one, or use select()."
    flags = tree.align(Tree(mask), "the mask", remedy, prefix=True)
    return [
        not is_hole(tree.leaves[i]) and as_bool(flag, f"The mask at {tree.label(i)}")
        for i, flag in enumerate(flags)
    ]
