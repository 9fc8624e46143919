"""Arrays that live in host memory: JAX computes on them only after they are brought in."""

from typing import Any

import jax

from adamw_jax._leaves.tree import PyTree


def _is_on_host(x: Any) -> bool:
    return isinstance(x, jax.Array) and jax.typeof(x).memory_space == jax.memory.Space.Host


def brought_in(tree: PyTree) -> PyTree:
    if not any(map(_is_on_host, jax.tree.leaves(tree))):
        return tree
    return jax.tree.map(
        lambda x: jax.device_put(x, jax.memory.Space.Device) if _is_on_host(x) else x, tree
    )


def sent_home(new: PyTree, old: PyTree) -> PyTree:
    """`new`, with each leaf in the memory where that of `old` lives."""
    if not any(map(_is_on_host, jax.tree.leaves(old))):
        return new
    return jax.tree.map(
        lambda n, o: jax.device_put(n, jax.memory.Space.Host) if _is_on_host(o) else n, new, old
    )
