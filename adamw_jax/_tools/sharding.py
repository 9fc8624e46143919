"""State that is sharded as the parameters are, or more finely (ZeRO-1)."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from adamw_jax import _checks as checks
from adamw_jax._dtypes import is_inexact
from adamw_jax._engine.memory import brought_in
from adamw_jax._leaves.tree import PyTree, Tree, is_hole
from adamw_jax._tools.inspection import owners

Axes = str | tuple[str, ...]


def state_shardings(
    tx: optax.GradientTransformation,
    params: PyTree,
    *,
    zero_axis: Axes | None = None,
    memory_kind: str | None = None,
) -> PyTree:
    """A sharding for each leaf of `tx.init(params)`: its parameter's, or else replicated.

    Args:
        params: Arrays, or `jax.ShapeDtypeStruct`s with shardings.
        zero_axis: Also split each leaf's state over this mesh axis (ZeRO-1), along its longest
            dimension that divides evenly. A leaf that has none is not split further.
        memory_kind: "pinned_host" keeps the state in the host's memory. A step brings each leaf
            in, and puts it back.
    """
    if memory_kind is not None:
        checks.check_choice("memory_kind", memory_kind, ("device", "pinned_host"))
    tree, state = Tree(params), Tree(jax.eval_shape(lambda p: tx.init(brought_in(p)), params))
    shardings = [getattr(leaf, "sharding", None) for leaf in tree.leaves]
    mesh = next((s.mesh for s in shardings if isinstance(s, NamedSharding)), None)
    axes = _as_tuple(zero_axis)
    if axes and (mesh is None or not set(axes) <= set(mesh.axis_names)):
        found = "no NamedSharding" if mesh is None else f"a mesh with the axes {mesh.axis_names}"
        raise ValueError(
            f"zero_axis={zero_axis!r}, but the parameters have {found}. Place them on a mesh "
            "that has this axis, as in jax.device_put(params, NamedSharding(mesh, P()))."
        )

    def sharding(owner: int | None) -> Any:
        own = None if owner is None else shardings[owner]
        if mesh is None:
            return own or next(filter(None, shardings), None)
        base = own if isinstance(own, NamedSharding) else NamedSharding(mesh, PartitionSpec())
        return _split(base, tree.shapes[owner], axes) if axes and owner is not None else base

    def placed(owner: int | None) -> Any:
        found = sharding(owner)
        if memory_kind is None:
            return found
        if not isinstance(found, NamedSharding):  # JAX's types show the memory only on a mesh.
            devices = list(found.device_set) if found else jax.devices()[:1]
            found = NamedSharding(Mesh(devices, "device"), PartitionSpec())
        return found.with_memory_kind(memory_kind)

    pairs = zip(state.leaves, owners(state, tree), strict=True)
    return state.build(leaf if is_hole(leaf) else placed(owner) for leaf, owner in pairs)


def init_sharded(
    tx: optax.GradientTransformation,
    params: PyTree,
    *,
    zero_axis: Axes | None = None,
    memory_kind: str | None = None,
) -> PyTree:
    """`tx.init(params)`, born with `state_shardings`, so never whole on one device."""
    shardings = state_shardings(tx, params, zero_axis=zero_axis, memory_kind=memory_kind)
    tree = Tree(params)
    arrays = {i: x for i, x in enumerate(tree.leaves) if not isinstance(x, jax.ShapeDtypeStruct)}

    def stand_in(x: jax.ShapeDtypeStruct) -> jax.Array:
        """NaN, so that a transformation that starts from the weights' values shows itself."""
        return jnp.full(x.shape, jnp.nan if is_inexact(x.dtype) else 0, x.dtype)

    def init(arrays: dict[int, Any]) -> tuple[PyTree, dict[str, jax.Array]]:
        filled = (arrays[i] if i in arrays else stand_in(x) for i, x in enumerate(tree.leaves))
        state = Tree(tx.init(brought_in(tree.build(filled))))
        parents = owners(state, tree)
        unknown = [i for i in state.floats if parents[i] is not None and parents[i] not in arrays]
        return state.tree, {state.label(i): jnp.isnan(state.leaves[i]).any() for i in unknown}

    state, spoilt = jax.jit(init, out_shardings=(shardings, None))(arrays)
    for label in (label for label, flag in jax.device_get(spoilt).items() if flag):
        raise ValueError(
            f"The state's {label} starts from the weights' values, but params holds only their "
            "shapes. Pass the weights themselves."
        )
    return state


def _as_tuple(axes: Axes | None) -> tuple[str, ...]:
    return (axes,) if isinstance(axes, str) else tuple(axes or ())


def _split(sharding: NamedSharding, shape: tuple[int, ...], axes: tuple[str, ...]) -> NamedSharding:
    spec = [_as_tuple(entry) for entry in sharding.spec]
    spec += [()] * (len(shape) - len(spec))
    free = tuple(axis for axis in axes if not any(axis in entry for entry in spec))
    ways = math.prod(sharding.mesh.shape[axis] for axis in free)
    local = sharding.shard_shape(shape)
    divisible = [d for d, size in enumerate(local) if size and size % ways == 0]
    if not free or not divisible:
        return sharding
    spec[max(divisible, key=lambda d: local[d])] += free
    return sharding.update(spec=PartitionSpec(*(entry or None for entry in spec)))
