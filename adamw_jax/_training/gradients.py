"""The gradient of a loss for the trained leaves alone, summed over micro-batches in place."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from adamw_jax._backends import varying_axes
from adamw_jax._dtypes import dtype_of, is_16_bit, working_dtype
from adamw_jax._engine.layers import ByLeaf, leading
from adamw_jax._engine.state import full_sharded_like
from adamw_jax._leaves.shard_axes import replica_mean
from adamw_jax._leaves.tree import PyTree, Tree

Loss = Callable[[PyTree, PyTree], tuple[jax.Array, PyTree]]
"""`(params, batch) -> (loss, aux)`."""

SUMMED_IN_16_BITS = 8
"""The most terms of a sum in bfloat16. Eight equal ones err by up to 0.94%, and nine by 1.05%."""


def with_leaves(tree: Tree, new: ByLeaf) -> PyTree:
    return tree.build(new.get(i, x) for i, x in enumerate(tree.leaves))


def check_loss(loss: Any) -> None:
    if isinstance(loss, tuple | list) or np.ndim(loss):
        raise TypeError(
            "loss_fn must return a scalar, such as the mean over the batch. If it returns "
            "(loss, aux), pass has_aux=True."
        )


def averaged(grads: ByLeaf, shard_axes: Sequence[tuple[str, ...]]) -> ByLeaf:
    """Under `pmap`, the mean over each leaf's replicas. With typed axes, JAX takes it itself."""
    axes = jax.sharding.get_abstract_mesh().manual_axes
    if not axes or varying_axes(jax.lax.axis_index(axes[0])):
        return grads
    replicas = {i: tuple(axis for axis in axes if axis not in shard_axes[i]) for i in grads}
    return {i: jax.lax.pmean(g, replicas[i]) if replicas[i] else g for i, g in grads.items()}


def of_batch(
    loss_fn: Loss, params: Tree, trained: Sequence[int], batch: PyTree
) -> tuple[ByLeaf, jax.Array, PyTree]:
    """The gradients, the loss and the `aux`."""
    function = jax.value_and_grad(
        lambda own: loss_fn(with_leaves(params, own), batch), has_aux=True
    )
    (loss, aux), grads = function({i: params.leaves[i] for i in trained})
    return grads, loss, aux


def of_microbatches(
    loss_fn: Loss, params: Tree, trained: Sequence[int], parts: "Microbatches", shares: jax.Array
) -> tuple[ByLeaf, jax.Array, PyTree]:
    """The sums of the gradients and of the losses, each times its share, and the stacked `aux`."""
    own = {i: jnp.asarray(params.leaves[i]) for i in trained}

    def block_sum(block: tuple[ByLeaf, jax.Array]) -> tuple[ByLeaf, Any]:
        # The backward pass adds to these itself, so no micro-batch's gradient ever exists whole.
        sums = jax.tree.map(lambda p: jax.new_ref(full_sharded_like(p, 0, p.dtype)), own)

        def add(_: None, inputs: tuple[ByLeaf, jax.Array]) -> tuple[None, Any]:
            arrays, share = inputs
            loss, pull_back, aux = jax.vjp(
                lambda own: loss_fn(with_leaves(params, own), parts.one(arrays)), own, has_aux=True
            )
            pull_back.with_refs(sums)(jnp.full_like(loss, share))  # type: ignore[attr-defined]
            return None, (loss, aux)

        _, results = jax.lax.scan(add, None, block)
        return jax.tree.map(jax.freeze, sums), results

    count, size = parts.count, SUMMED_IN_16_BITS
    inputs = parts.arrays_without_empty(shares), shares
    if count <= size or not any(is_16_bit(p.dtype) for p in own.values()):
        grads, (losses, aux) = block_sum(inputs)
    else:
        # Blocks are summed in float32. Within one, the shares are scaled to add up to about 1,
        # so that float16 gradients do not underflow.
        gain, whole = count / size, count - count % size
        inputs = inputs[0], shares * gain

        def add_block(totals: ByLeaf, block: Any) -> tuple[ByLeaf, Any]:
            sums, results = block_sum(block)
            return jax.tree.map(lambda t, s: t + s.astype(t.dtype) / gain, totals, sums), results

        totals = jax.tree.map(lambda p: full_sharded_like(p, 0, working_dtype(p.dtype)), own)
        blocks = jax.tree.map(lambda x: x[:whole].reshape(-1, size, *x.shape[1:]), inputs)
        grads, results = jax.lax.scan(add_block, totals, blocks)
        results = jax.tree.map(lambda x: x.reshape(whole, *x.shape[2:]), results)
        if whole < count:
            grads, last = add_block(grads, jax.tree.map(lambda x: x[whole:], inputs))
            results = jax.tree.map(lambda *xs: jnp.concatenate(xs), results, last)
        losses, aux = results
    # The `aux` of a micro-batch that another stood in for is zeros.
    aux = jax.tree.map(lambda x: jnp.where(leading(shares > 0, x.shape), x, jnp.zeros_like(x)), aux)
    return grads, jnp.sum(losses.astype(np.float32) * shares).astype(losses.dtype), aux


class Microbatches:
    """A batch cut along each array's leading axis. Micro-batch `k` has the rows `k::count`.

    That stride keeps an axis that is sharded over devices sharded in each micro-batch. A scalar
    goes to every micro-batch, and a PRNG key is split among them.
    """

    def __init__(self, batch: PyTree, count: int) -> None:
        self._tree, self.count = Tree(batch), count
        self.arrays: ByLeaf = {}
        for i, (x, shape) in enumerate(zip(self._tree.leaves, self._tree.shapes, strict=True)):
            if _is_key(x, self._tree):
                self.arrays[i] = jax.random.split(x, count)
            elif shape and (shape[0] % count or not shape[0]):
                raise ValueError(
                    f"In the batch, {self._tree.label(i)} has shape {shape}, whose leading axis "
                    f"does not divide into microbatches={count}. Choose a count that divides it."
                )
            elif shape:
                self.arrays[i] = jnp.reshape(x, (shape[0] // count, count, *shape[1:])).swapaxes(
                    0, 1
                )
        if not self.arrays:
            raise ValueError(f"The batch holds no array to cut into microbatches={count}.")

    def one(self, arrays: ByLeaf) -> PyTree:
        return with_leaves(self._tree, arrays)

    def shares(self, weight: Callable[[PyTree], Any] | None) -> tuple[Any, Any]:
        """Each micro-batch's share of the mean, and the sum of their weights."""
        if weight is None:
            return np.full(self.count, 1 / self.count, np.float32), self.count
        weights = jax.lax.map(
            lambda own: jnp.asarray(weight(self.one(own)), np.float32), self.arrays
        )
        if weights.ndim != 1:
            raise ValueError(f"weight returned shape {weights.shape[1:]}: it must return a scalar.")
        weights = replica_mean(weights)
        return weights / weights.sum(), weights.sum()

    def arrays_without_empty(self, shares: jax.Array) -> ByLeaf:
        """A micro-batch of weight 0 often has the loss 0/0. Another one stands in for it."""
        if not isinstance(shares, jax.Array):
            return self.arrays
        order = jnp.where(shares > 0, jnp.arange(self.count), jnp.argmax(shares))
        return {i: x[order] for i, x in self.arrays.items()}


def _is_key(x: Any, batch: Tree) -> bool:
    """A key of the old kind is two uint32s, in a batch that does not have two rows."""
    if dtype_of(x) == np.uint32 and np.shape(x) == (2,):
        return any(shape[:1] not in ((), (2,)) for shape in batch.shapes)
    return isinstance(x, jax.Array) and not x.ndim and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
