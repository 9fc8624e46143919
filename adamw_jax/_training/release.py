"""A step that updates each layer inside the backward pass, so the stack's gradient never exists."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from adamw_jax._backends import put_layer, varying_axes
from adamw_jax._dtypes import working_dtype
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
from adamw_jax._training.gradients import averaged, loss_and_aux
from adamw_jax._training.layered import Layered, Stack

_REMEDY = "or pass release=False."


def step(
    chain: Chain,
    model: Layered,
    state: State,
    params: PyTree,
    batch: PyTree,
    *,
    static: ByLeaf,
    has_aux: bool,
) -> tuple[Any, ...]:
    """The new parameters and state, the loss and the `aux`.

    `static` are the model's leaves that are no arrays, which `params` leaves out.
    """
    homes = params, state
    params, state = memory.brought_in(homes)
    x, _, columns = chain.open(params, state, params)  # The weights stand in for their gradients.
    tree = x.plan.tree
    stack = Stack(tree.with_leaves(static), model.stack)
    stacked = {i: stack.arrays[i] for i in x.updates if i in stack.arrays}
    rest = {i: tree.leaves[i] for i in x.updates if i not in stack.arrays}
    _check_chain(chain, x.plan, list(stacked), model.stack)

    def embed(rest: ByLeaf, stacked: ByLeaf) -> tuple[ByLeaf, PyTree]:
        carry = model.embed(tree.with_leaves(static | rest | _unread(stacked)), batch)
        return _floats(carry), carry

    def block(arrays: ByLeaf, carry: PyTree) -> PyTree:
        return model.block(stack.one(arrays), carry, batch)

    def forward(carry: PyTree, index: jax.Array) -> tuple[PyTree, PyTree]:
        return block(jax.tree.map(Layers(tree, index).select, stack.arrays), carry), carry

    def head(rest: ByLeaf, stacked: ByLeaf, floats: ByLeaf) -> tuple[jax.Array, PyTree]:
        params = tree.with_leaves(static | rest | _unread(stacked))
        result = model.head(params, Tree(last).with_leaves(floats), batch)
        loss, aux = loss_and_aux(result, has_aux=has_aux)
        return replica_mean(loss.astype(working_dtype(loss.dtype))), aux

    def update(x: Operands) -> Runner:
        runner = Runner(x, state, {"loss": loss}, in_our_chain=chain.in_our_chain)
        runner.veto(~jnp.isfinite(loss))
        for stage in chain.stages:
            runner.add(stage)
        runner.flush(last=True, apply=True)
        return runner

    # The forward pass keeps each layer's input, and nothing else.
    _, pull_embed, first = jax.vjp(embed, rest, stacked, has_aux=True)
    last, inputs = jax.lax.scan(forward, first, jnp.arange(stack.length))
    loss, pull_head, aux = jax.vjp(head, rest, stacked, _floats(last), has_aux=True)

    from_head, _, slope = pull_head(jnp.ones_like(loss))
    slope, stacked, stored, sums = _backward(x, stack, block, update, inputs, slope)
    grads = averaged(jax.tree.map(jnp.add, from_head, pull_embed(slope)[0]), x.shard_axes)
    runner = update(_with(x, {}, {}, grads))

    # The state is finished as if that one update had been of the stack too.
    for stage, by_name in zip(chain.stages, sums, strict=True):
        for name, by_leaf in by_name.items():
            runner.x.sums.setdefault(stage, {}).setdefault(name, {}).update(by_leaf)
    x = runner.x = _with(runner.x, stacked, stored, grads | stacked)
    new = runner.finish() | {name: column.build(x.stored[name]) for name, column in columns.items()}
    return *memory.sent_home((tree.build(x.weights or ()), state._replace(**new)), homes), loss, aux


def _backward(
    x: Operands,
    stack: Stack,
    block: Callable[[ByLeaf, PyTree], PyTree],
    update: Callable[[Operands], Runner],
    inputs: PyTree,
    slope: ByLeaf,
) -> tuple[Any, ...]:
    """Goes through the layers from the last, and overwrites each one's weights and state.

    Returns the slope of the stack's input, its new weights and state, and each stage's sums.
    """
    weights = {i: array for i, array in stack.arrays.items() if i in x.updates}
    frozen = {i: array for i, array in stack.arrays.items() if i not in weights}
    stored: dict[str, ByLeaf] = {}
    for i in weights:
        for field, shape in x.plan.arrays(i):
            if shape:
                stored.setdefault(field.name, {})[i] = x.stored[field.name][i]

    def layer(carry: tuple[ByLeaf, Any], inputs: tuple[jax.Array, PyTree]) -> Any:
        (slope, stacks), (index, given) = carry, inputs
        layers = Layers(x.plan.tree, index)
        (own, own_stored), fixed = jax.tree.map(layers.select, (stacks, frozen))

        def recompute(own: ByLeaf, floats: ByLeaf) -> ByLeaf:
            return _floats(block(own | fixed, Tree(given).with_leaves(floats)))

        grads, slope = jax.vjp(recompute, own, _floats(given))[1](slope)
        # Or XLA could read the old weights after they are overwritten, at the cost of a copy.
        if not any(map(varying_axes, slope.values())):  # It would make the gradients vary too.
            grads, slope = jax.lax.optimization_barrier((grads, slope))
        grads = averaged(grads, x.shard_axes)
        done = update(_with(x, own, own_stored, grads, layers=layers, hold={}, sums={})).x
        put = functools.partial(put_layer, index=index)
        stacks = jax.tree.map(put, stacks, _arrays_of(done, weights, stored))
        return (slope, stacks), [done.sums.get(stage, {}) for stage in x.plan.stages]

    start, indices = (slope, (weights, stored)), jnp.arange(stack.length)
    (slope, stacks), sums = jax.lax.scan(layer, start, (indices, inputs), reverse=True)
    return slope, *stacks, sums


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
                f"{name} needs its global norm. Drop clip_norm, skip_nonfinite and skip_spikes, "
                f"and chain clip_per_leaf(stack={stack!r}) in their place, {_REMEDY}"
            )
        if scopes and not all(plan.layer_axes[stage][i] for i in released):
            raise ValueError(
                f"release=True sees one layer's gradient at a time, but the chain's {name} needs "
                f"that of a whole leaf. Give it stack={stack!r}, {_REMEDY}"
            )
