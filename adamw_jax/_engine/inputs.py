"""Matches the gradients and the state to the parameters, and names the leaf that does not fit."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import optax

from adamw_jax._dtypes import dtype_of
from adamw_jax._engine.plan import Plan
from adamw_jax._engine.state import State
from adamw_jax._leaves.tree import PyTree, Tree, is_hole

_GRADIENTS = "Take the gradient of the very tree that you pass as params; use None for no gradient."
_CONVERT = "Use the state from this optimizer's init, or convert_state(tx, state, params)."


def aligned_gradients(params: Tree, grads: PyTree) -> list[Any]:
    if isinstance(params.tree, optax.LookaheadParams) and not isinstance(grads, type(params.tree)):
        grads = optax.LookaheadParams(grads, None)
    return params.align(Tree(grads), "the gradients", _GRADIENTS)


def with_gradients(params: Tree, leaves: Sequence[int]) -> list[int]:
    """The slow half of `optax.lookahead`'s weights gets none."""
    has_slow = isinstance(params.tree, optax.LookaheadParams)
    return [i for i in leaves if not has_slow or i < len(params.leaves) // 2]


def gradients(plan: Plan, grads: PyTree) -> tuple[list[Any], dict[int, Any]]:
    """All gradients in the parameters' order, and those of the leaves that take this step."""
    leaves = aligned_gradients(plan.tree, grads)
    moving = {
        i: g
        for i in plan.trained
        if not is_hole(g := leaves[i]) and dtype_of(g) is not jax.dtypes.float0
    }
    return leaves, moving


def check_gradients(tree: Tree, moving: dict[int, Any], *, per_example: bool) -> None:
    """`per_example` allows one more leading axis, which a foreign transformation may sum over."""
    for i, g in moving.items():
        dtype, shape = dtype_of(g), getattr(g, "shape", ())
        if dtype is None or tree.shapes[i] not in (shape, shape[per_example:]):
            got = "is a " + type(g).__name__ if dtype is None else f"has shape {shape}"
            raise ValueError(
                f"The gradient of {tree.label(i)} {got}, but the parameter has shape "
                f"{tree.shapes[i]}. {_GRADIENTS} Average per-example or per-device gradients first."
            )
        if dtype.kind == "c" and tree.dtypes[i].kind != "c":
            raise TypeError(f"{tree.label(i)} is real, but its gradient is {dtype}. {_GRADIENTS}")


def check_fields(state: Any, fields: tuple[str, ...]) -> None:
    if not isinstance(state, State) or state._fields != fields:
        got = getattr(state, "_fields", type(state).__name__)
        raise ValueError(
            f"The state is {got}, but this optimizer's has the fields {fields}. {_CONVERT} "
            "Restore a checkpoint into tx.init(params), and convert Optax's state with from_optax. "
            "In step and update, the arguments' order is (grads, state, params)."
        )


class Column:
    """One per-parameter field of the state, as a list in the parameters' order."""

    def __init__(self, tree: Tree, field: str, value: PyTree) -> None:
        self._own = Tree(value)
        self._places = tree.locate(self._own, f"the state's {field}", _CONVERT, prefix=False)
        self.leaves = [None if j is None else self._own.leaves[j] for j in self._places]

    def build(self, new: list[Any]) -> PyTree:
        """In the field's own structure, which may be boxed where the parameters are not."""
        leaves = list(self._own.leaves)
        for j, leaf in zip(self._places, new, strict=True):
            if j is not None:
                leaves[j] = leaf
        return self._own.build(leaves)


def check_slots(plan: Plan, i: int, stored: dict[str, list[Any]]) -> None:
    for field, shape in plan.arrays(i):
        x, dtype = stored[field.name][i], np.dtype(field.dtype)
        if dtype_of(x) is None or dtype_of(x) != dtype or x.shape != shape:
            got = "nothing" if dtype_of(x) is None else f"{x.dtype}{list(x.shape)}"
            raise ValueError(
                f"The state's {field.name} holds {got} for {plan.tree.label(i)}, but this "
                f"optimizer needs {dtype}{list(shape)}. {_CONVERT}"
            )
