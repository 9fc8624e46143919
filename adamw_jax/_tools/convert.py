"""Moves a run between optimizers: from Optax, to Optax, and between storage formats."""

import collections
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
import optax

from adamw_jax._backends import Arrays
from adamw_jax._engine.state import MARKER, State
from adamw_jax._leaves.tree import PyTree, Tree, is_hole, nearest, unboxed
from adamw_jax._tools import moments


def convert_state(tx: optax.GradientTransformation, state: PyTree, params: PyTree) -> PyTree:
    """Returns a state for `tx` that goes on from `state`, which is another optimizer's.

    The count and the moments are carried, rounded to nearest where the new format is narrower.
    So is the state of each wrapper or transformation that both optimizers have.
    Hyperparameters, injected ones too, are those of `tx`.
    """
    count, trees = moments.read(state)
    return fill(tx.init(params), count, moments.by_path(trees), params, state)


def from_optax(tx: optax.GradientTransformation, optax_state: PyTree, params: PyTree) -> PyTree:
    """Returns a state for `tx` that goes on from that of `optax.adamw` or `optax.adam`.

    Hyperparameters are not carried or compared, so give `tx` the ones that you want. Keep the old
    `b2`, which in Optax defaults to 0.999: a lower one inflates a young run's next steps.
    """
    return convert_state(tx, optax_state, params)


def to_optax(optax_tx: optax.GradientTransformation, state: PyTree, params: PyTree) -> PyTree:
    """Returns a state for `optax_tx`, an Optax Adam in any wrappers, that goes on from `state`."""
    return convert_state(optax_tx, state, params)


def fill(
    fresh: PyTree, count: Any, saved: Mapping[str, Arrays], params: PyTree, old: PyTree = None
) -> PyTree:
    """Gives a fresh state the count and moments, and whatever else of `old` it has a place for."""
    if not moments.adam_nodes(fresh):
        raise TypeError("tx holds no Adam, so it has no place for the moments.")
    if np.ndim(count):
        raise ValueError(
            f"The saved count has shape {np.shape(count)}, as under pmap or vmap. Convert one "
            "replica's state and parameters, and replicate the result."
        )
    tree = Tree(params)
    for name in saved.keys() - set(tree.names):
        raise ValueError(
            f"The saved state has moments for {name!r}, which is no parameter."
            f"{nearest(name, tree.names)}"
        )
    unpaired: dict[object, collections.deque[Any]] = collections.defaultdict(collections.deque)
    for node in _nodes(old):
        unpaired[_kind(node)].append(node)
    ours = [node for node in _nodes(old) if isinstance(node, State)]

    def rebuild(node: Any) -> Any:
        if not _is_node(node):
            return node
        twins = unpaired[_kind(node)]
        new = moments.write(node, saved, tree) | _bookkeeping(node, ours)
        if field := _step_field(node):
            new[field] = moments.placed_like(count, getattr(node, field))
        if twins and _kind(node) not in (State, optax.ScaleByAdamState):
            new |= _payload(node, twins.popleft())
        for field in _nested(node):
            new[field] = jax.tree.map(rebuild, getattr(node, field), is_leaf=_is_node)
        return node._replace(**new)

    result = jax.tree.map(rebuild, fresh, is_leaf=_is_node)
    for node in itertools.chain(*unpaired.values()):
        _check_nothing_is_lost(node, count)
    return result


def _is_node(x: Any) -> bool:
    return isinstance(x, tuple) and hasattr(x, "_fields")


def _kind(node: Any) -> object:
    """A chain around a wrapped Adam is itself a wrapper, and may count steps that Adam skips."""
    if not isinstance(node, State):
        return type(node)
    return "outer chain" if moments.adam_nodes(node) and not moments.formats(node) else State


def _step_field(node: Any) -> str | None:
    """The field that follows Adam's step. An average's `count` is its own, and starts afresh."""
    if isinstance(node, optax.MultiStepsState):
        return "gradient_step"
    is_schedule = node._fields == ("count",) or "hyperparams" in node._fields
    return "count" if is_schedule or isinstance(node, State | optax.ScaleByAdamState) else None


def _nested(node: Any) -> list[str]:
    """The fields in which a wrapper keeps the states of what it wraps."""
    return [
        field
        for field, value in node._asdict().items()
        if field in ("others", "hyperparams_states")
        or field.startswith("inner_")
        or moments.adam_nodes(value)
    ]


def _nodes(state: PyTree) -> Iterator[Any]:
    for node in filter(_is_node, jax.tree.leaves(state, is_leaf=_is_node)):
        yield node
        for field in _nested(node):
            yield from _nodes(getattr(node, field))


def _payload(node: Any, twin: Any) -> dict[str, PyTree]:
    """The fields of another transformation's state, such as the sums of `optax.MultiSteps`."""
    shared = set(node._fields) & set(twin._fields)
    own = shared.difference(_nested(node), ["hyperparams"])  # Those are the new tx's.
    return {field: _overlay(getattr(node, field), getattr(twin, field)) for field in own}


def _bookkeeping(node: Any, ours: Any) -> dict[str, PyTree]:
    """Every field of ours but the count and the moments goes on under its own name."""
    if not isinstance(node, State):
        return {}
    taken = {field for slots in moments.formats(node).values() for field in slots.values()}
    fields = [f for f in node._fields if f not in ("count", "others", *taken) and MARKER not in f]
    new: dict[str, PyTree] = {}
    for old in ours:
        for field in set(fields) & set(old._fields):
            new[field] = _overlay(new.get(field, getattr(node, field)), getattr(old, field))
    return new


def _overlay(fresh: PyTree, old: PyTree) -> PyTree:
    """`fresh`, with each leaf that `old` has at the same path and in the same shape."""
    source, target = Tree(old), Tree(fresh)
    found = {n: x for n, x in zip(source.names, source.leaves, strict=True) if not is_hole(x)}
    return target.build(
        moments.placed_like(found[name], leaf)
        if name in found and not is_hole(leaf) and np.shape(found[name]) == np.shape(leaf)
        else leaf
        for name, leaf in zip(target.names, target.leaves, strict=True)
    )


def _check_nothing_is_lost(node: Any, count: Any) -> None:
    if isinstance(node, optax.MultiStepsState) and np.any(unboxed(node.mini_step)):
        raise ValueError(
            f"The saved MultiSteps is {unboxed(node.mini_step)} micro-batches into a step, which "
            "would be lost. Wrap the new optimizer in MultiSteps too, or convert after a full step."
        )
    is_schedule = node._fields == ("count",) or (isinstance(node, State) and MARKER in node._fields)
    if is_schedule and np.any(unboxed(node.count) != count):
        raise ValueError(
            f"The saved {type(node).__name__} is at step {unboxed(node.count)} and Adam at step "
            f"{count}, but the new state has one count. Set them equal, and shift the schedule."
        )
