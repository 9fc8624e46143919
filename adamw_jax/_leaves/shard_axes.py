"""Along which mesh axes each leaf is only a local piece, under `shard_map` or `pmap`."""

import jax
from jax.sharding import PartitionSpec

from adamw_jax._backends import varying_axes
from adamw_jax._leaves.tree import PyTree, Tree


def shard_axes(tree: Tree, specs: PyTree) -> list[tuple[str, ...]]:
    """From `specs` if given, else from the leaves' types. Without either, leaves are replicas."""
    mesh = jax.sharding.get_abstract_mesh()
    axes: list[tuple[str, ...]] = [()] * len(tree.leaves)
    if not mesh.manual_axes:
        return axes
    remedy = "Give specs the parameters' structure, or a prefix of it."
    given = None if specs is None else tree.align(Tree(specs), "specs", remedy, prefix=True)
    for i in tree.floats:
        if given is None:
            named = set(varying_axes(tree.leaves[i]))
        elif isinstance(given[i], PartitionSpec | None):
            named = set(jax.tree.leaves(tuple(given[i] or ())))
        else:
            raise TypeError(f"specs holds {given[i]!r} for {tree.label(i)}, not a PartitionSpec.")
        if unknown := named.difference(mesh.axis_names):
            raise ValueError(
                f"specs shards {tree.label(i)} over {unknown}, but the axes here are "
                f"{mesh.axis_names}. Under pmap, use its axis_name."
            )
        axes[i] = tuple(axis for axis in mesh.manual_axes if axis in named)
    return axes


def replica_mean(x: jax.Array) -> jax.Array:
    """The mean over the devices of a `pmap` or a `shard_map`, so that all decide alike."""
    axes = jax.sharding.get_abstract_mesh().manual_axes
    return jax.lax.pmean(x, axes) if axes else x
