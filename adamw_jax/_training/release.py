"""A step that updates each layer inside the backward pass, so the stack's gradient never exists."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from adamw_jax._engine import memory
from adamw_jax._engine.chain import Chain
from adamw_jax._engine.layers import ByLeaf, Layers
from adamw_jax._engine.passes import Operands
from adamw_jax._engine.plan import Plan
from adamw_jax._engine.runner import Runner
from adamw_jax._engine.stage import Scope
from adamw_jax._engine.state import State
from adamw_jax._leaves.shard_axes import replica_mean
from adamw_jax._leaves.tree import PyTree, Tree
from adamw_jax._training.gradients import averaged, check_loss, with_leaves
from adamw_jax._training.layered import Layered, Stack

_REMEDY = "or pass release=False."


def step(
    chain: Chain,
    model: Layered,
    state: State,
    params: PyTree,
    batch: PyTree,
    *,
    settings: ByLeaf,
    has_aux: bool,
) -> tuple[Any, ...]:
    """The new parameters and state, the loss and the `aux`.

    `settings` are the model's leaves that are no arrays, which `params` leaves out.
    """
    homes = params, state
    params, state = memory.brought_in(homes)
    x, _, columns = chain.open(params, state, params)  # The weights stand in for their gradients.
    tree, stack = x.plan.tree, Stack(with_leaves(x.plan.tree, settings), model.stack)
    released = [i for i in x.updates if i in stack.arrays]
    rest = {i: tree.leaves[i] for i in x.updates if i not in stack.arrays}
    _check_chain(chain, x.plan, released, model.stack)

    def outside(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(rest: ByLeaf, stacked: ByLeaf, *args: Any) -> Any:
            return function(with_leaves(tree, settings | rest | _unread(stacked)), *args, batch)

        return call

    def head(rest: ByLeaf, stacked: ByLeaf, carry: ByLeaf) -> tuple[jax.Array, PyTree]:
        result = outside(model.head)(rest, stacked, with_leaves(last, carry))
        loss, aux = result if has_aux else (result, None)
        check_loss(loss)
        return replica_mean(loss), aux

    def forward(carry: PyTree, arrays: ByLeaf) -> tuple[PyTree, PyTree]:
        return model.block(stack.one(arrays), carry, batch), carry

    stacked = {i: tree.leaves[i] for i in released}
    _, pull_embed, first = jax.vjp(_of_floats(outside(model.embed)), rest, stacked, has_aux=True)
    end, inputs = jax.lax.scan(forward, first, stack.arrays)
    last = Tree(end)
    loss, pull_head, aux = jax.vjp(head, rest, stacked, _floats(end), has_aux=True)
    from_head, _, slope = pull_head(jnp.ones_like(loss))

    def run(x: Operands) -> Runner:
        runner = Runner(x, state, {"loss": loss}, whole=chain.whole)
        runner.veto(~jnp.isfinite(loss))
        for stage in chain.stages:
            runner.add(stage)
        runner.flush(last=True, apply=True)
        return runner

    def backward(carry: tuple[ByLeaf, ByLeaf, Any], inputs: tuple[jax.Array, PyTree]) -> Any:
        (slope, weights, stored), (index, given) = carry, inputs
        layers, given = Layers(tree, index), Tree(given)
        frozen = {i: array for i, array in stack.arrays.items() if i not in weights}
        own, own_stored, frozen = jax.tree.map(layers.select, (weights, stored, frozen))

        def block(own: ByLeaf, floats: ByLeaf) -> ByLeaf:
            return _floats(model.block(stack.one(own | frozen), with_leaves(given, floats), batch))

        grads, slope = jax.vjp(block, own, _floats(given.tree))[1](slope)
        # Or XLA could read the old weights after they are overwritten, at the cost of a copy.
        grads, slope = jax.lax.optimization_barrier((grads, slope))
        part = _with(x, own, own_stored, averaged(grads, x.shard_axes), layers=layers)
        run(part)
        new = _arrays_of(part, weights, stored)
        put = functools.partial(jax.lax.dynamic_update_index_in_dim, index=index, axis=0)
        return (slope, *jax.tree.map(put, (weights, stored), new)), [
            part.sums.get(s, {}) for s in chain.stages
        ]

    stored: dict[str, ByLeaf] = {}
    for i in released:
        for field, shape in x.plan.arrays(i):
            if shape:
                stored.setdefault(field.name, {})[i] = x.stored[field.name][i]
    (slope, stacked, stored), sums = jax.lax.scan(
        backward, (slope, stacked, stored), (jnp.arange(stack.length), inputs), reverse=True
    )

    grads = jax.tree.map(jnp.add, from_head, pull_embed(slope)[0])
    x = _with(x, {}, {}, averaged(grads, x.shard_axes))
    runner = run(x)
    # Now as if that one run had been of the stack too.
    runner.x = _with(x, stacked, stored, grads | stacked)
    runner.x.skip, runner.x.sums = x.skip, x.sums
    for stage, by_name in zip(chain.stages, sums, strict=True):
        for name, by_leaf in by_name.items():
            x.sums.setdefault(stage, {}).setdefault(name, {}).update(by_leaf)
    new = runner.finish()
    new |= {name: column.build(runner.x.stored[name]) for name, column in columns.items()}
    return (
        *memory.sent_home((tree.build(runner.x.weights or ()), state._replace(**new)), homes),
        loss,
        aux,
    )


def _with(
    x: Operands, weights: ByLeaf, stored: Mapping[str, ByLeaf], grads: ByLeaf, **changes: Any
) -> Operands:
    """Operands for a step on `grads`, with these arrays in place of those of `x`."""
    return dataclasses.replace(
        x,
        gradients=grads,
        updates=dict(grads),
        weights=[weights.get(i, w) for i, w in enumerate(x.weights or ())],
        stored={
            f: [stored.get(f, {}).get(i, s) for i, s in enumerate(c)] for f, c in x.stored.items()
        },
        skip=None,
        hold={},
        sums={},
        **changes,
    )


def _arrays_of(x: Operands, weights: ByLeaf, stored: Mapping[str, ByLeaf]) -> Any:
    """What `x` has in the places of `weights` and `stored`."""
    assert x.weights is not None
    fields = {field: {i: x.stored[field][i] for i in own} for field, own in stored.items()}
    return {i: x.weights[i] for i in weights}, fields


def _floats(carry: PyTree) -> ByLeaf:
    """The part of a carry that has a gradient."""
    tree = Tree(carry)
    return {i: tree.leaves[i] for i in tree.floats}


def _of_floats(function: Callable[..., PyTree]) -> Callable[..., tuple[ByLeaf, PyTree]]:
    def split(*args: Any) -> tuple[ByLeaf, PyTree]:
        result = function(*args)
        return _floats(result), result

    return split


@jax.custom_vjp
def _unread(stacked: ByLeaf) -> ByLeaf:
    """The stack as `embed` and `head` see it. It raises if the loss depends on it through them."""
    return stacked


def _refuse_gradient(_: None, slopes: ByLeaf) -> tuple[None]:
    if not all(isinstance(s, jax.custom_derivatives.SymbolicZero) for s in slopes.values()):
        raise ValueError(
            "release=True updates a layer from its gradient in block alone, but embed or head "
            f"reads the stack too. Move that use into block, {_REMEDY}"
        )
    return (None,)


_unread.defvjp(
    lambda stacked: ({i: x.value for i, x in stacked.items()}, None),
    _refuse_gradient,
    symbolic_zeros=True,
)


def _check_chain(chain: Chain, plan: Plan, released: Sequence[int], stack: str) -> None:
    if chain.others:
        raise ValueError(
            "release=True updates one layer at a time, but the chain has a member that needs "
            f"whole trees: one from another package, or a repeated one. Remove it, {_REMEDY}"
        )
    for stage in chain.stages:
        name, scopes = type(stage).__name__, {r.scope for r in stage.reductions()}
        if Scope.TREE in scopes:
            raise ValueError(
                f"release=True updates a layer before the whole gradient exists, but the chain's "
                f"{name} needs its global norm. Drop clip_norm, skip_nonfinite and skip_spikes, and "
                f"chain clip_per_leaf(stack={stack!r}) in their place, {_REMEDY}"
            )
        if scopes and not all(plan.layer_axes[stage][i] for i in released):
            raise ValueError(
                f"release=True sees one layer's gradient at a time, but the chain's {name} needs "
                f"that of a whole leaf. Give it stack={stack!r}, {_REMEDY}"
            )
