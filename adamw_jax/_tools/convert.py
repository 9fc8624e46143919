"""Moves a run between optimizers: from Optax, to Optax, and between storage formats."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import optax

from adamw_jax._backends import Arrays
from adamw_jax._engine.norms import NOT_MEASURED
from adamw_jax._engine.plan import Plan, recording_plans
from adamw_jax._engine.stage import Phase, Scope, Stage
from adamw_jax._engine.state import MARKER, State
from adamw_jax._leaves.tree import PyTree, Tree, is_hole, nearest, unboxed
from adamw_jax._tools import betas, moments, nodes, packed8_grid, windows


def convert_state(
    tx: optax.GradientTransformation,
    state: PyTree,
    params: PyTree,
    old_tx: optax.GradientTransformation | None = None,
    *,
    master: PyTree = None,
) -> PyTree:
    """Returns a state for `tx` that goes on from `state`, which is another optimizer's.

    The count and the moments are carried, and rounded where the new format is narrower.
    So is the state of each wrapper or transformation that both optimizers have, and a half-filled
    accumulation window. Hyperparameters, injected ones too, are those of `tx`.

    Args:
        old_tx: The optimizer that made `state`. Where its betas are not those of `tx`, the moments
            are corrected so that the steps keep their size. Without it they are taken to be equal.
        master: The float32 weights of which `params` are the 16-bit cast. With
            `rounding="compensated"`, the new state keeps the bits that the cast took off.
    """
    count, trees = moments.read(state)
    if np.ndim(count):
        raise ValueError(
            f"The saved count has shape {np.shape(count)}, as under pmap or vmap. Convert one "
            "replica's state and parameters, and replicate the result."
        )
    old_betas = betas.injected(state) if old_tx is None else betas.of_old(old_tx, state, params)
    with recording_plans() as plans:
        fresh = tx.init(params)
    new_betas = betas.of(tx, plans, fresh, params, needed=old_tx is not None)
    betas.check_default_is_harmless(state, int(count), old_betas, new_betas)
    saved = betas.corrected(moments.by_path(trees), int(count), old_betas, new_betas)
    windows.check_none_is_dropped(state, fresh)
    _check_schedules_are_at(count, state, fresh)

    stages = [stage for plan in plans for stage in plan.stages]
    if master is not None:
        fresh = _started_from(master, params, stages, fresh)
    fresh = packed8_grid.fitted(fresh, int(count), new_betas, state)
    result = _carry(fill(fresh, count, saved, params), state, stages)
    if master is not None:  # The low bits are the master's, whatever the old state held.
        result = _started_from(master, params, _roundings(plans), result)
    windows.check_each_will_close(tx, result, params)
    return result


def from_optax(
    tx: optax.GradientTransformation,
    optax_state: PyTree,
    params: PyTree,
    old_tx: optax.GradientTransformation | None = None,
    *,
    master: PyTree = None,
) -> PyTree:
    """Returns a state for `tx` that goes on from that of `optax.adamw` or `optax.adam`.

    Pass the Optax optimizer as `old_tx`: Optax's default `b2` is not ours, and its state does not
    record it. The arguments are those of `convert_state`.
    """
    return convert_state(tx, optax_state, params, old_tx, master=master)


def to_optax(
    optax_tx: optax.GradientTransformation,
    state: PyTree,
    params: PyTree,
    old_tx: optax.GradientTransformation | None = None,
) -> PyTree:
    """Returns a state for `optax_tx`, an Optax Adam in any wrappers, that goes on from `state`.

    `old_tx` is the optimizer that made `state`, as in `convert_state`.
    """
    return convert_state(optax_tx, state, params, old_tx)


def fill(fresh: PyTree, count: Any, saved: Mapping[str, Arrays], params: PyTree) -> PyTree:
    """Gives a fresh state the count and the moments."""
    if not moments.adam_nodes(fresh):
        raise TypeError("tx holds no Adam, so it has no place for the moments.")
    tree = Tree(params)
    for name in saved.keys() - set(tree.names):
        raise ValueError(
            f"The saved state has moments for {name!r}, which is no parameter."
            f"{nearest(name, tree.names)}"
        )

    def new_fields(node: Any) -> dict[str, PyTree]:
        field = _step_field(node)
        step = {field: nodes.overlay(getattr(node, field), count)} if field else {}
        return moments.write(node, saved, tree) | step

    return nodes.replace(fresh, new_fields)


def _carry(state: PyTree, old: PyTree, stages: Sequence[Stage]) -> PyTree:
    """Gives `state` all else of `old` that it has a place for. Nodes of a kind pair up in order."""
    twins = _by_kind(old)
    ours = [node for node in nodes.walk(old) if isinstance(node, State)]

    def new_fields(node: Any) -> dict[str, PyTree]:
        twin = twins[_kind(node)].pop(0) if twins[_kind(node)] else None
        if twin is not None and isinstance(node, State) != isinstance(twin, State):
            return windows.carried(node, twin)
        if isinstance(node, State):
            # A stage may have moved to another chain, so all are searched, and the twin last.
            new: dict[str, PyTree] = {}
            for source in ours if twin is None else [*ours, twin]:
                for field in _shared_fields(node, source, stages):
                    value = new.get(field, getattr(node, field))
                    new[field] = nodes.overlay(value, getattr(source, field))
            if twin is not None and _kind(node) is not State:
                new["count"] = nodes.overlay(node.count, twin.count)
            return new
        if twin is None or isinstance(node, optax.ScaleByAdamState):
            return {}
        fields = set(node._fields).difference(nodes.nested(node), ["hyperparams"])
        return {
            field: nodes.overlay(getattr(node, field), getattr(twin, field)) for field in fields
        }

    return nodes.replace(state, new_fields)


def _shared_fields(node: State, old: State, stages: Sequence[Stage]) -> set[str]:
    """The fields that go on under their own names."""
    taken = {field for slots in moments.formats(node).values() for field in slots.values()}
    taken |= {field for format_ in moments.formats(node) for field in format_.shared}
    shared = {name for name in node._fields if name in old._fields and MARKER not in name}
    for stage in stages:
        own = {field.name for field in stage.fields() if field.scope is Scope.TREE} & shared
        shapes = ([np.shape(unboxed(getattr(x, name))) for name in own] for x in (node, old))
        if next(shapes) != next(shapes):  # A history of another length starts again, count and all.
            shared -= own
    if "grad_norm" in shared and NOT_MEASURED in (unboxed(node.grad_norm), unboxed(old.grad_norm)):
        shared.remove("grad_norm")  # Or `metrics` would show the old norm for ever.
    return shared - taken - {"count", "others"}


def _by_kind(state: PyTree) -> dict[object, list[Any]]:
    found = collections.defaultdict(list)
    for node in nodes.walk(state):
        found[_kind(node)].append(node)
    return found


def _kind(node: Any) -> object:
    """A chain around a wrapped Adam is itself a wrapper, and may count steps that Adam skips."""
    if windows.is_window(node):
        return "window"
    if not isinstance(node, State):
        return type(node)
    return "outer chain" if moments.adam_nodes(node) and not moments.formats(node) else State


def _step_field(node: Any) -> str | None:
    """The field that follows Adam's step. An average's `count` is its own, and starts afresh."""
    if isinstance(node, optax.MultiStepsState):
        return "gradient_step"
    is_schedule = node._fields == ("count",) or "hyperparams" in node._fields
    return "count" if is_schedule or isinstance(node, State | optax.ScaleByAdamState) else None


def _check_schedules_are_at(count: Any, old: PyTree, new: PyTree) -> None:
    """A count with no twin in the new state is replaced by Adam's."""
    twins = _by_kind(new)
    for kind, found in _by_kind(old).items():
        for node in found if kind is State else found[len(twins[kind]) :]:
            may_schedule = node._fields == ("count",) or kind in (State, "outer chain")
            if may_schedule and unboxed(node.count) != count:
                raise ValueError(
                    f"The saved {type(node).__name__} is at step {unboxed(node.count)} and Adam at "
                    f"step {count}, but the new state has one count. Set them equal, and shift the "
                    "schedule."
                )


def _roundings(plans: Sequence[Plan]) -> list[Stage]:
    """The stages that keep the low bits of 16-bit weights."""
    stages = (stage for plan in plans if plan.has_16_bit_weights for stage in plan.stages)
    found = [stage for stage in stages if stage.phase is Phase.ROUNDING and stage.fields()]
    if not found:
        raise ValueError(
            "master was given, but the new state has no place for its low bits. Pass 16-bit "
            "params, and give tx rounding='compensated'."
        )
    return found


def _started_from(master: PyTree, params: PyTree, stages: Sequence[Stage], state: PyTree) -> PyTree:
    """`state`, with those fields of `stages` that start from the weights started from `master`."""
    tree = Tree(params)
    wide = tree.align(Tree(master), "master", "Pass the weights as they were before the cast.")
    pairs = {tree.names[i]: (tree.leaves[i], wide[i]) for i in tree.floats if not is_hole(wide[i])}
    for name, (p, exact) in pairs.items():
        if not jnp.array_equal(p, jnp.astype(exact, p.dtype), equal_nan=True):
            raise ValueError(
                f"The parameter {name!r} is not its master cast to {p.dtype}. Make params from "
                "master with astype, and take no step between."
            )
    starts = {f.name: f.start for stage in stages for f in stage.fields() if callable(f.start)}

    def started(field: str, fresh: PyTree) -> PyTree:
        held, start = Tree(fresh), starts[field]
        return held.build(
            x if is_hole(x) or name not in pairs else moments.placed_like(start(*pairs[name]), x)
            for name, x in zip(held.names, held.leaves, strict=True)
        )

    def new_fields(node: Any) -> dict[str, PyTree]:
        fields = starts.keys() & node._fields if isinstance(node, State) else ()
        return {field: started(field, getattr(node, field)) for field in fields}

    return nodes.replace(state, new_fields)
