"""The plain XLA back end: the rule called on whole arrays, one leaf at a time."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from adamw_jax._backends.kernel import Kernel, Position


def run(*operands: jax.Array, kernel: Kernel, tags: tuple[int, ...]) -> list[jax.Array]:
    scalars, leaves = kernel.split(operands)
    results = [
        _run_leaf(kernel, scalars, leaf, np.uint32(tag))
        for leaf, tag in zip(leaves, tags, strict=True)
    ]
    if kernel.summed:
        return [functools.reduce(jnp.add, totals) for totals in zip(*results, strict=True)]
    return [x for result in results for x in result]


@functools.partial(jax.jit, static_argnums=0)  # Leaves of one shape share one trace.
def _run_leaf(
    kernel: Kernel, scalars: Sequence[jax.Array], leaf: Sequence[jax.Array], tag: jax.Array
) -> list[jax.Array]:
    # Inputs may be sharded differently (ZeRO): work at the finest split, and convert back after.
    finest = max(leaf, key=lambda x: sum(axis is not None for axis in jax.typeof(x).sharding.spec))
    elements = [typed_like(x, finest) for x in leaf]
    outputs = kernel(scalars, elements, _positions(finest, tag))
    results = [outputs[name] for name in sorted(outputs)]
    if kernel.summed:
        return [jnp.sum(x) for x in results]
    inputs = {name: x for (name, _), x in zip(kernel.inputs, leaf, strict=True)}
    return [typed_like(outputs[name], inputs.get(name, finest)) for name in sorted(outputs)]


def _positions(leaf: jax.Array, tag: jax.Array) -> Position:
    """Each element's position. Under `jit` it is the global one, however the leaf is sharded."""
    sharding = jax.typeof(leaf).sharding

    def index(dtype: type) -> jax.Array:
        total = jnp.zeros((), dtype)
        for axis, size in enumerate(leaf.shape):
            out_sharding = sharding if sharding.mesh.explicit_axes else None
            iota = lax.broadcasted_iota(dtype, leaf.shape, axis, out_sharding=out_sharding)
            total = total * jnp.asarray(size, dtype) + iota
        return total

    size = math.prod(leaf.shape)
    if jax.export.is_symbolic_dim(size) or size < 2**32:
        return Position(index(np.uint32), jnp.uint32(0), tag)
    with jax.enable_x64(True):
        wide = index(np.uint64)
        return Position(wide.astype(np.uint32), (wide >> 32).astype(np.uint32), tag)


def varying_axes(x: jax.Array) -> frozenset[str]:
    """The `shard_map` axes along which the type of `x` says that it differs between devices."""
    return jax.typeof(x).manual_axis_type.varying


def typed_like(x: jax.Array, model: jax.Array) -> jax.Array:
    """On an Explicit mesh, `x` sharded as `model` is."""
    sharding = jax.typeof(model).sharding
    if sharding.mesh.explicit_axes and jax.typeof(x).sharding != sharding:
        return jax.sharding.reshard(x, sharding)
    return x
