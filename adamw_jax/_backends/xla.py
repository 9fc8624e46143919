"""The plain XLA back end: the rule called on whole arrays, one leaf at a time."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from adamw_jax._backends.kernel import Kernel, Position

_SHORTEST_ROW = 256
"""A GPU sums rows of at least this length at full speed."""
_SMALL_LEAF = 1 << 16
"""Up to this size, a CPU takes longer to start a kernel than to run it."""


def run(
    *operands: jax.Array,
    kernel: Kernel,
    tags: Sequence[int],
    layer_axes: Sequence[int],
    by_rows: bool = False,
) -> list[jax.Array]:
    """`by_rows` saves a GPU a second kernel for each large leaf's sum, but would gather shards."""
    scalars, leaves = kernel.split(operands)
    by_rows &= not kernel.sums_by_layer
    results = [
        _run_leaf(kernel, axes, by_rows, scalars, leaf, np.uint32(tag))
        for leaf, tag, axes in zip(leaves, tags, layer_axes, strict=True)
    ]

    def join(parts: Sequence[jax.Array]) -> jax.Array:
        if by_rows:
            # Without the first barrier, XLA would read a leaf once for each of its sums. Without
            # the second, it would sum each part by itself again.
            return lax.optimization_barrier(jnp.concatenate(lax.optimization_barrier(parts))).sum()
        return jnp.concatenate(parts) if kernel.sums_by_layer else functools.reduce(jnp.add, parts)

    sums = [join(parts) for parts in zip(*(sums for _, sums in results), strict=True)]
    return [x for outputs, _ in results for x in outputs] + sums


@functools.partial(jax.jit, static_argnums=(0, 1, 2))  # Leaves of one shape share one trace.
def _run_leaf(
    kernel: Kernel,
    layer_axes: int,
    by_rows: bool,
    scalars: Sequence[jax.Array],
    leaf: Sequence[jax.Array],
    tag: jax.Array,
) -> tuple[list[jax.Array], list[jax.Array]]:
    elements = {name: x for (name, _), x in zip(kernel.elements, leaf, strict=False)}
    # Inputs may be sharded differently (ZeRO): work at the finest split, and convert back after.
    finest = max(elements.values(), key=lambda x: sum(map(bool, jax.typeof(x).sharding.spec)))
    within = tuple(range(layer_axes, finest.ndim))
    inputs = [typed_like(x, finest) for x in elements.values()]
    inputs += [jnp.expand_dims(_replicated(x), within) for x in leaf[len(elements) :]]
    outputs, terms = kernel(scalars, inputs, _positions(finest, tag))

    def full_size(x: jax.Array) -> jax.Array:
        return x if x.shape == finest.shape else jnp.broadcast_to(x, finest.shape)

    if by_rows:
        long = (n for n in range(finest.ndim) if math.prod(finest.shape[n:]) >= _SHORTEST_ROW)
        within = tuple(range(max(long, default=0), finest.ndim))
    elif not kernel.sums_by_layer:
        within = tuple(range(finest.ndim))
    parts = [full_size(terms[name]) for name in sorted(terms)]
    sums = [jnp.sum(x, within) for x in parts] if by_rows else _sums(parts, within)
    return (
        [
            typed_like(full_size(outputs[name]), elements.get(name, finest))
            for name in sorted(outputs)
        ],
        [_replicated(x).ravel() for x in sums] if by_rows or kernel.sums_by_layer else sums,
    )


def _sums(terms: list[jax.Array], axes: tuple[int, ...]) -> list[jax.Array]:
    """Two sums over a small leaf go as one complex sum, which halves a CPU's kernels for them."""
    is_pair = [x.dtype for x in terms] == [np.float32] * 2 and jax.default_backend() == "cpu"
    if is_pair and isinstance(terms[0].size, int) and terms[0].size <= _SMALL_LEAF:
        both = jnp.sum(lax.complex(*terms), axes)
        return [both.real, both.imag]
    return [jnp.sum(x, axes) for x in terms]


def _replicated(x: jax.Array) -> jax.Array:
    sharding = jax.typeof(x).sharding
    if not any(sharding.spec):
        return x
    return jax.sharding.reshard(x, sharding.update(spec=jax.sharding.PartitionSpec()))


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
