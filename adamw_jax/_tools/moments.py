"""Adam's moments in one float32 form, read from and written to any state, ours or Optax's."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from adamw_jax._backends import Arrays
from adamw_jax._dtypes import dtype_of
from adamw_jax._engine.memory import brought_in
from adamw_jax._engine.state import State
from adamw_jax._leaves.tree import PyTree, Tree, is_hole, merged, nearest, unboxed
from adamw_jax._storage.formats import Format, formats_in
from adamw_jax._storage.noise import Quantity

_FLOAT32 = Format("float32")
_HALFWAY = np.uint32(2**31)  # In place of random bits, this rounds to nearest.


class Moments(NamedTuple):
    count: jax.Array  # type: ignore[assignment]
    mu: PyTree
    nu: PyTree


def get_moments(state: PyTree) -> Moments:
    """Returns `(count, mu, nu)` in float32 or wider, whatever the storage format and the wrappers.

    A leaf with no moments holds an `optax.MaskedNode`.
    """
    count, trees = read(state)
    return Moments(count, trees["mu"], trees["nu"])


def formats(node: Any) -> dict[Format, dict[str, str]]:
    """The moments that one node of a state holds: for each format, each slot's field."""
    if isinstance(node, optax.ScaleByAmsgradState):
        raise ValueError(
            "optax.amsgrad keeps the maximum of the bias-corrected v, and amsgrad=True that of "
            "the uncorrected v, as PyTorch does. Neither can be computed from the other."
        )
    if isinstance(node, optax.ScaleByAdamState):
        return {_FLOAT32: {"mu": "mu", "nu": "nu"}}
    return formats_in(node._fields) if isinstance(node, State) else {}


def adam_nodes(state: PyTree) -> list[Any]:
    kinds = State | optax.ScaleByAdamState | optax.ScaleByAmsgradState
    found = []
    for node in jax.tree.leaves(state, is_leaf=lambda x: isinstance(x, kinds)):
        found += [node] if formats(node) else []
        found += (
            adam_nodes(node.others) if isinstance(node, State) and "others" in node._fields else []
        )
    return found


def read(state: PyTree) -> tuple[jax.Array, dict[str, PyTree]]:
    """The count, and a tree each for `mu`, `nu` and, under AMSGrad, `nu_max`."""
    nodes = adam_nodes(state)
    if not nodes:
        raise TypeError(
            f"This {type(state).__name__} holds no Adam state. Restore a checkpoint into the "
            "old optimizer's init(params), so that it has its types, and pass that."
        )
    counts = [unboxed(node.count) for node in nodes]
    if not isinstance(counts[0], jax.core.Tracer) and any(
        np.any(c != counts[0]) for c in counts[1:]
    ):
        raise ValueError(f"The state's Adams are at different steps, {list(map(int, counts))}.")
    parts: dict[str, list[PyTree]] = {}
    for node in nodes:
        for format_, fields in formats(node).items():
            columns = {slot: Tree(brought_in(getattr(node, f))) for slot, f in fields.items()}
            tree = next(iter(columns.values()))
            shared = _shared(format_, node)
            decoded = [
                format_.decode({s: jnp.asarray(c.leaves[i]) for s, c in columns.items()}, *shared)
                if not is_hole(leaf)
                else {}
                for i, leaf in enumerate(tree.leaves)
            ]
            for name in format_.quantities:
                leaves = (d.get(name, leaf) for d, leaf in zip(decoded, tree.leaves, strict=True))
                parts.setdefault(name, []).append(tree.build(leaves))
    whole = {name: functools.reduce(merged, trees) for name, trees in parts.items()}
    if len(jax.tree.leaves(whole)) < len(jax.tree.leaves(parts)):
        raise ValueError("The state holds two sets of Adam's moments for one parameter.")
    return counts[0], whole


def _shared(format_: Format, node: Any) -> list[jax.Array]:
    return [brought_in(jnp.asarray(unboxed(getattr(node, field)))) for field in format_.shared]


def by_path(trees: Mapping[str, PyTree]) -> dict[str, Arrays]:
    found: dict[str, Arrays] = {}
    for quantity, value in trees.items():
        tree = Tree(value)
        for i in tree.floats:
            found.setdefault(tree.names[i], {})[quantity] = tree.leaves[i]
    return found


def write(node: Any, saved: Mapping[str, Arrays], params: Tree) -> dict[str, PyTree]:
    """The fields of a fresh `node` that hold moments, filled from `saved`."""
    trainable = {params.names[i] for i in params.floats}
    result: dict[str, PyTree] = {}
    for format_, fields in formats(node).items():
        columns = {slot: Tree(getattr(node, field)) for slot, field in fields.items()}
        tree = next(iter(columns.values()))
        for i, name in enumerate(tree.names):
            if name in trainable and not is_hole(tree.leaves[i]):
                moments = _checked(saved, format_, tree, i)
                if "nu" in columns and columns["nu"].dtypes[i] == np.float16:
                    check_fits_float16(np.asarray(moments["nu"]), name)
                for slot, x in _encode(format_, moments, *_shared(format_, node)).items():
                    columns[slot].leaves[i] = placed_like(x, columns[slot].leaves[i])
        result |= {fields[slot]: c.build(c.leaves) for slot, c in columns.items()}
    return result


@functools.partial(jax.jit, static_argnums=0)
def _encode(format_: Format, moments: Arrays, *shared: jax.Array) -> Arrays:
    def noise(quantity: Quantity) -> jax.Array:
        if format_.name != "packed8":
            return jnp.asarray(_HALFWAY)
        # On so coarse a grid, the nearest value could be twice too large for a whole leaf.
        return jax.random.bits(jax.random.key(quantity >> 1), moments["nu"].shape, np.uint32)

    return format_.encode(moments | {"nu": moments["nu"].real}, noise, *shared)


def _checked(saved: Mapping[str, Arrays], format_: Format, tree: Tree, i: int) -> Arrays:
    name = tree.names[i]
    if name not in saved:
        raise ValueError(
            f"The saved state has no moments for {tree.label(i)}.{nearest(name, list(saved))} "
            "If it was not trained, freeze it in the new optimizer too, or start from tx.init."
        )
    if set(saved[name]) != set(format_.quantities):
        raise ValueError(
            f"{tree.label(i)} was saved with amsgrad={'nu_max' in saved[name]}, and the new "
            f"optimizer has amsgrad={format_.amsgrad}. They must agree."
        )
    for quantity, x in saved[name].items():
        if x.shape != tree.shapes[i]:
            raise ValueError(
                f"The saved {quantity} of {tree.label(i)} has shape {x.shape}, but the parameter "
                f"has shape {tree.shapes[i]}. Is a transpose missing, or is it another model's?"
            )
    return saved[name]


def check_fits_float16(nu: np.ndarray, path: str, eps: float = 1e-8) -> None:
    """Optax and PyTorch keep the moments in the weight's dtype, which may have no room for them."""
    with np.errstate(over="ignore"):
        stored = nu.astype(np.float16).astype(nu.dtype)
    lost = ~np.isclose(np.sqrt(stored) + eps, np.sqrt(nu) + eps, rtol=0.05, atol=0, equal_nan=True)
    if lost.any():
        raise ValueError(
            f"The second moment (exp_avg_sq) of {path!r} would be lost: the new optimizer keeps it "
            f"in float16, like the parameter, where {nu[lost][0]:.1e} becomes "
            f"{stored[lost][0]:.1e}, and {lost.sum()} of its {lost.size} elements would step "
            "wrongly. Make the parameters float32 or bfloat16."
        )


def placed_like(x: Any, model: jax.Array) -> jax.Array:
    """A copy, so that donating the new state leaves the old one whole."""
    if jnp.issubdtype(dtype_of(model), jax.dtypes.prng_key):
        data = placed_like(jax.random.key_data(x), jax.random.key_data(model))
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(model))
    if isinstance(getattr(model, "sharding", None), jax.sharding.NamedSharding):
        return jnp.array(jax.device_put(x, model.sharding), model.dtype)
    return jnp.array(np.asarray(x), model.dtype)
