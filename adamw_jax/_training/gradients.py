"""The gradient of a loss for the trained leaves alone, summed over micro-batches in place."""

import math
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


def loss_and_aux(result: Any, *, has_aux: bool) -> tuple[jax.Array, PyTree]:
    loss, aux = result if has_aux else (result, None)
    if isinstance(loss, tuple | list) or np.ndim(loss):
        raise TypeError(
            "loss_fn must return a scalar, such as the mean over the batch. If it returns "
            "(loss, aux), pass has_aux=True."
        )
    return loss, aux


def averaged(grads: ByLeaf, shard_axes: Sequence[tuple[str, ...]]) -> ByLeaf:
    """The gradient of the devices' mean loss.

    Where types say what varies, JAX gives just that. Under `pmap` it gives a replica its own loss's
    gradient, and a piece the sum of all.
    """
    mesh = jax.sharding.get_abstract_mesh()
    if not mesh.manual_axes or varying_axes(jax.lax.axis_index(mesh.manual_axes[0])):
        return grads

    def mean(g: jax.Array, pieces: tuple[str, ...]) -> jax.Array:
        replicas = tuple(axis for axis in mesh.manual_axes if axis not in pieces)
        return jax.lax.pmean(g, replicas) / math.prod(mesh.shape[axis] for axis in pieces)

    return {i: mean(g, shard_axes[i]) for i, g in grads.items()}


def shares_of(weights: Any) -> tuple[jax.Array, jax.Array]:
    """Factors that make the devices' mean of the summed losses a weighted mean, and the total."""
    weights = jnp.asarray(weights, float)
    total = replica_mean(weights.sum())
    return weights / total, total


def _share_of_loss(loss_fn: Loss, params: Tree, batch: PyTree, share: Any) -> Callable[..., Any]:
    def function(own: ByLeaf) -> tuple[jax.Array, PyTree]:
        loss, aux = loss_fn(params.with_leaves(own), batch)
        loss = jnp.asarray(loss)
        dtype = working_dtype(loss.dtype)
        return replica_mean(loss.astype(dtype) * jnp.asarray(share, dtype)), aux

    return function


def of_batch(
    loss_fn: Loss, params: Tree, trained: Sequence[int], batch: PyTree, share: Any
) -> tuple[ByLeaf, jax.Array, PyTree]:
    """The gradients, the loss and the `aux`."""
    function = jax.value_and_grad(_share_of_loss(loss_fn, params, batch, share), has_aux=True)
    (loss, aux), grads = function({i: params.leaves[i] for i in trained})
    return grads, loss, aux


def of_microbatches(
    loss_fn: Loss, params: Tree, trained: Sequence[int], parts: Microbatches, shares: Any
) -> tuple[ByLeaf, jax.Array, PyTree]:
    """The sums of the gradients and of the losses, each times its share, and the stacked `aux`.

    Without `shares`, they are equal.
    """
    own = {i: jnp.asarray(params.leaves[i]) for i in trained}
    if shares is None:
        equal = jnp.full(parts.count, 1 / parts.count)
        return _summed(loss_fn, params, own, parts, (parts.arrays, equal))
    # The small terms go first, or a 16-bit sum would lose them. A micro-batch of weight 0 often
    # has the loss 0/0, so the largest stands in for it, and its `aux` is zeros.
    order = jnp.argsort(shares)
    sources = jnp.where(shares[order] > 0, order, order[-1])
    arrays = {i: x[sources] for i, x in parts.arrays.items()}
    grads, loss, aux = _summed(loss_fn, params, own, parts, (arrays, shares[order]))

    def restored(x: jax.Array) -> jax.Array:
        return jnp.where(leading(shares > 0, x.shape), x[jnp.argsort(order)], jnp.zeros_like(x))

    return grads, loss, jax.tree.map(restored, aux)


def _summed(
    loss_fn: Loss,
    params: Tree,
    own: ByLeaf,
    parts: Microbatches,
    inputs: tuple[ByLeaf, jax.Array],
) -> tuple[ByLeaf, jax.Array, PyTree]:
    def block_sum(block: tuple[ByLeaf, jax.Array]) -> tuple[ByLeaf, Any]:
        # The backward pass adds to these itself, so no micro-batch's gradient ever exists whole.
        sums = jax.tree.map(lambda p: jax.new_ref(full_sharded_like(p, 0, p.dtype)), own)

        def add(_: None, one: tuple[ByLeaf, jax.Array]) -> tuple[None, Any]:
            function = _share_of_loss(loss_fn, params, parts.one(one[0]), one[1])
            loss, pull_back, aux = jax.vjp(function, own, has_aux=True)
            pull_back.with_refs(sums)(jnp.ones_like(loss))  # type: ignore[attr-defined]
            return None, (loss, aux)

        _, results = jax.lax.scan(add, None, block)
        return jax.tree.map(jax.freeze, sums), results

    count, size = parts.count, SUMMED_IN_16_BITS
    if count <= size or not any(is_16_bit(p.dtype) for p in own.values()):
        grads, (losses, aux) = block_sum(inputs)
        return grads, losses.sum(), aux

    # Blocks are summed in float32. Within one, the shares are scaled to add up to about 1, so that
    # float16 gradients do not underflow.
    gain, in_blocks = count / size, count - count % size
    inputs = inputs[0], inputs[1] * gain

    def add_block(totals: ByLeaf, block: Any) -> tuple[ByLeaf, Any]:
        sums, results = block_sum(block)
        return jax.tree.map(lambda t, s: t + s.astype(t.dtype) / gain, totals, sums), results

    totals = jax.tree.map(lambda p: full_sharded_like(p, 0, working_dtype(p.dtype)), own)
    blocks = jax.tree.map(lambda x: x[:in_blocks].reshape(-1, size, *x.shape[1:]), inputs)
    grads, results = jax.lax.scan(add_block, totals, blocks)
    results = jax.tree.map(lambda x: x.reshape(in_blocks, *x.shape[2:]), results)
    if in_blocks < count:
        grads, last = add_block(grads, jax.tree.map(lambda x: x[in_blocks:], inputs))
        results = jax.tree.map(lambda *xs: jnp.concatenate(xs), results, last)
    return grads, results[0].sum() / gain, results[1]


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
        return self._tree.with_leaves(arrays)

    def weights(self, weight: Callable[[PyTree], Any]) -> jax.Array:
        return jax.lax.map(lambda arrays: weight(self.one(arrays)), self.arrays)


def _is_key(x: Any, batch: Tree) -> bool:
    """A key of the old kind is two uint32s, in a batch that does not have two rows."""
    if dtype_of(x) == np.uint32 and np.shape(x) == (2,):
        return any(shape[:1] not in ((), (2,)) for shape in batch.shapes)
    return isinstance(x, jax.Array) and not x.ndim and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
