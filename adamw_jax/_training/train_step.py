"""`train_step`: the gradient of a loss and the optimizer's step, as one compiled program."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from adamw_jax import _checks as checks
from adamw_jax._checks import parameters_of
from adamw_jax._engine import inputs, memory
from adamw_jax._engine.chain import Chain
from adamw_jax._engine.plan import Plan
from adamw_jax._engine.state import find_states
from adamw_jax._leaves.shard_axes import shard_axes
from adamw_jax._leaves.tree import PyTree, Tree
from adamw_jax._training import gradients, programs, release
from adamw_jax._training.accumulate import Accumulator
from adamw_jax._training.layered import Layered
from adamw_jax._training.programs import Mixed
from adamw_jax._training.step import advance, optimizer_behind


def train_step(
    tx: optax.GradientTransformation,
    loss_fn: Callable[[PyTree, PyTree], Any],
    state: PyTree,
    params: PyTree,
    batch: PyTree,
    *,
    microbatches: int = 1,
    weight: Callable[[PyTree], Any] | None = None,
    has_aux: bool = False,
    release: bool = False,
    donate: bool = False,
) -> tuple[Any, ...]:
    """Steps on the gradient of `loss_fn(params, batch)`. Returns `(params, state, loss)`.

    No gradient is computed for a frozen leaf. Members of `tx` get the loss as `loss=` and `value=`,
    and a loss that is not finite skips the step. Under `pmap` and `shard_map`, the loss and its
    gradient are the means over the devices.

    Args:
        tx: Any Optax transformation. Build it and `loss_fn` once, so that the step compiles once.
        microbatches: Cuts each array of `batch` along its leading axis, and sums the gradients in
            place. The loss is the mean of the micro-batches' losses.
        weight: A function of a micro-batch, such as its count of tokens, that weights that mean.
        has_aux: `loss_fn` returns `(loss, aux)`, and `aux` is returned last. With micro-batches,
            it is stacked along a new leading axis.
        release: Updates each layer of a `layered` loss as the backward pass reaches it, so that
            the stack's gradient never exists.
        donate: As for `step`.
    """
    checks.check_count("microbatches", microbatches, 1, static=True)
    for name, function in (("loss_fn", loss_fn), ("weight", weight or loss_fn)):
        if not callable(function):
            raise TypeError(
                f"{name} is a {type(function).__name__}, not a function. Call "
                "train_step(tx, loss_fn, state, params, batch, weight=function)."
            )
    job = _Job(int(microbatches), bool(has_aux), bool(release))
    args = Mixed((loss_fn, weight)), Mixed(batch, programs.is_number)
    new, state, loss, aux = programs.call(job, tx, _mixed(params), state, *args, donate=donate)
    return (new.tree, state, loss, aux) if has_aux else (new.tree, state, loss)


def _mixed(params: PyTree) -> Mixed:
    """A Python float is a weight, unless it is in a callable module, as a dropout's rate is."""
    if all(isinstance(x, jax.Array) for x in jax.tree.leaves(params)):
        return Mixed(params)
    return Mixed(
        jax.tree.map(
            lambda x: jnp.asarray(x) if isinstance(x, float) else x, params, is_leaf=callable
        )
    )


@dataclasses.dataclass(frozen=True)
class _Job:
    microbatches: int
    has_aux: bool
    release: bool

    def __call__(self, tx: Any, mixed: Mixed, state: Any, functions: Mixed, batch: Mixed) -> Any:
        loss_fn, weight = functions.tree
        if find_states(mixed.tree):
            raise TypeError(
                "params is an optimizer's state. The order is (tx, loss_fn, state, params, batch)."
            )
        # The optimizer sees the arrays alone, as after `equinox.filter`.
        model = Tree(mixed.tree)
        static = {
            i: x for i, x in enumerate(model.leaves) if x is not None and not hasattr(x, "dtype")
        }
        params = model.with_leaves(dict.fromkeys(static))

        def loss_and_aux(params: PyTree, batch: PyTree) -> tuple[jax.Array, PyTree]:
            result = loss_fn(Tree(params).with_leaves(static), batch)
            return gradients.loss_and_aux(result, has_aux=self.has_aux)

        if self.release:
            chain = self._check_release(optimizer_behind(tx), loss_fn)
            params, *rest = release.step(
                chain, loss_fn, state, params, batch.tree, static=static, has_aux=self.has_aux
            )
        else:
            params, *rest = self._step(tx, loss_and_aux, weight, state, params, batch.tree)
        return Mixed(Tree(params).with_leaves(static)), *rest

    def _step(
        self,
        tx: Any,
        loss_fn: gradients.Loss,
        weight: Any,
        state: Any,
        params: PyTree,
        batch: PyTree,
    ) -> Any:
        ours, tree = optimizer_behind(tx), Tree(memory.brought_in(params))
        trained = inputs.with_gradients(
            tree, Plan(ours.stages, tree).trained if ours else tree.floats
        )
        parts = gradients.Microbatches(batch, self.microbatches) if self.microbatches > 1 else None
        shares, extra = None, {}
        if weight is not None:
            weights = parts.weights(weight) if parts else weight(batch)
            if np.ndim(weights) != bool(parts):
                raise ValueError(
                    "weight must return a scalar, such as a micro-batch's count of tokens."
                )
            shares, extra["weight"] = gradients.shares_of(weights)
        if parts:
            grads, loss, aux = gradients.of_microbatches(loss_fn, tree, trained, parts, shares)
        else:
            grads, loss, aux = gradients.of_batch(
                loss_fn, tree, trained, batch, 1 if shares is None else shares
            )
        grads = gradients.averaged(grads, shard_axes(tree, ours.specs if ours else None))
        extra |= {"loss": loss, "value": loss}
        veto = ~jnp.isfinite(loss)
        if ours:
            grads = tree.build(grads.get(i) for i in range(len(tree.leaves)))
            return *ours.advance(grads, state, params, extra, apply=True, veto=veto), loss, aux
        # Optax wants a gradient for every array.
        zeros = {i: jnp.zeros_like(x) for i, x in enumerate(tree.leaves) if x is not None}
        filled = tree.with_leaves(zeros | grads)
        filled = filled.fast if isinstance(params, optax.LookaheadParams) else filled
        new = advance(tx, filled, state, params, _accepted(tx.update, extra))
        new, old = memory.brought_in((new, (params, state)))
        new = jax.tree.map(lambda n, o: jnp.where(veto, o, n), new, old)
        return *memory.sent_home(new, (params, state)), loss, aux

    def _check_release(self, owner: Any, loss_fn: Any) -> Chain:
        if not isinstance(loss_fn, Layered):
            raise TypeError(
                "release=True must know where the layers are. Build loss_fn with "
                "layered(embed, block, head, stack=...), or pass release=False."
            )
        if self.microbatches > 1 or isinstance(owner, Accumulator):
            raise ValueError(
                "release=True never holds the stack's gradient, so it cannot sum it over "
                "micro-batches. Pass microbatches=1 and drop accumulate, or pass release=False."
            )
        if not isinstance(owner, Chain):
            raise ValueError(
                "release=True updates one layer at a time, but tx is, or is wrapped in, another "
                "package's transformation, which needs whole trees. Use aj.adamw or an aj.chain of "
                "this package's transforms, or pass release=False."
            )
        return owner


def _accepted(update: Callable[..., Any], extra: dict[str, Any]) -> dict[str, Any]:
    """The extra arguments that `update` has a parameter for."""
    parameters = parameters_of(update)
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    return {name: x for name, x in extra.items() if takes_any or name in parameters}
