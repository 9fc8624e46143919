"""Matches the gradients and the state to the parameters, and names the leaf that does not fit."""

from typing import Any

import jax
import numpy as np

from adamw_jax._transforms.plan import Plan
from adamw_jax._transforms.state import State
from adamw_jax._transforms.tree import PyTree, Tree, dtype_of, is_hole

_CONVERT = "Use the state from this optimizer's init, or convert_state(tx, state, params)."


def gradients(plan: Plan, grads: PyTree) -> tuple[list[Any], dict[int, Any]]:
    """All gradients in the parameters' order, and those of the leaves that take this step."""
    tree = plan.tree
    remedy = "Take the gradient of the very tree that you pass as params; use None for no gradient."
    leaves = tree.align(Tree(grads), "the gradients", remedy)
    moving = {}
    for i in plan.trained:
        g, dtype = leaves[i], dtype_of(leaves[i])
        if is_hole(g) or dtype is jax.dtypes.float0:
            continue
        if dtype is None or getattr(g, "shape", ()) != tree.shapes[i]:
            got = "is a " + type(g).__name__ if dtype is None else f"has shape {np.shape(g)}"
            raise ValueError(
                f"The gradient of {tree.label(i)} {got}, but the parameter has shape "
                f"{tree.shapes[i]}. {remedy} Average per-example or per-device gradients first."
            )
        if dtype.kind == "c" and tree.dtypes[i].kind != "c":
            raise TypeError(f"{tree.label(i)} is real, but its gradient is {dtype}. {remedy}")
        moving[i] = g
    return leaves, moving


def check_fields(state: Any, fields: tuple[str, ...]) -> None:
    if not isinstance(state, State) or state._fields != fields:
        got = getattr(state, "_fields", type(state).__name__)
        raise ValueError(
            f"The state is {got}, but this optimizer's has the fields {fields}. {_CONVERT} "
            "For a state from Optax use from_optax; and the order is (grads, state, params)."
        )


class Column:
    """One per-parameter field of the state, as a list in the parameters' order."""

    def __init__(self, tree: Tree, field: str, value: PyTree) -> None:
        self._own = Tree(value)
        self._places = tree.locate(self._own, f"the state's {field}", _CONVERT, prefix=False)
        self.leaves = [None if j is None else self._own.leaves[j] for j in self._places]

    def build(self) -> PyTree:
        """In the field's own structure, which may be boxed where the parameters are not."""
        leaves = list(self._own.leaves)
        for j, leaf in zip(self._places, self.leaves, strict=True):
            if j is not None:
                leaves[j] = leaf
        return self._own.build(leaves)


def check_slots(plan: Plan, i: int, stored: dict[str, list[Any]]) -> None:
    tree = plan.tree
    for field, dtype in plan.slots(i).values():
        x = stored[field][i]
        if dtype_of(x) is None or dtype_of(x) != dtype or x.shape != tree.shapes[i]:
            got = "nothing" if dtype_of(x) is None else f"{x.dtype}{list(x.shape)}"
            raise ValueError(
                f"The state's {field} holds {got} for {tree.label(i)}, but this optimizer needs "
                f"{dtype}{list(tree.shapes[i])}. {_CONVERT}"
            )
