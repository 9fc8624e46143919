"""Compiles a function of an optimizer once, and frees the program with the optimizer."""

import types
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
from jax.sharding import NamedSharding

from adamw_jax._dtypes import dtype_of
from adamw_jax._leaves.tree import PyTree, Tree, is_hole

# While tracing, so that the loop sees the caller's own arguments. `inline=True` means later.
_INLINE = jax.Inline.JAX_EARLY
_programs: dict[Hashable, Callable[..., Any]] = {}


@jax.tree_util.register_pytree_node_class
class Mixed:
    """A tree of which `jit` traces the arrays, and compiles in the rest, such as functions."""

    def __init__(self, tree: PyTree, is_traced: Callable[[Any], bool] = lambda _: False) -> None:
        leaves, treedef = jax.tree.flatten(tree)
        flags = [(hasattr(x, "dtype") and hasattr(x, "shape")) or is_traced(x) for x in leaves]
        self._arrays = [x if flag else None for x, flag in zip(leaves, flags, strict=True)]
        self._static: Any = (
            treedef,
            tuple(None if f else x for x, f in zip(leaves, flags, strict=True)),
        )

    @property
    def tree(self) -> PyTree:
        treedef, rest = self._static
        return treedef.unflatten(
            s if x is None else x for x, s in zip(self._arrays, rest, strict=True)
        )

    def tree_flatten(self) -> tuple[list[Any], Hashable]:
        return self._arrays, self._static

    @classmethod
    def tree_unflatten(cls, static: Any, arrays: Any) -> Mixed:
        mixed = object.__new__(cls)
        mixed._arrays, mixed._static = list(arrays), static
        return mixed


def is_number(x: Any) -> bool:
    """A Python bool is a flag to branch on."""
    return dtype_of(x) is not None and not isinstance(x, bool)


class _Transformation(NamedTuple):
    init: Callable[..., Any]
    update: Callable[..., Any]


def call(
    function: Callable[..., Any], tx: Any, params: PyTree, state: PyTree, *args: Any, donate: bool
) -> Any:
    """`function(tx, params, state, *args)`, compiled. It returns the new two of those first."""
    if not (hasattr(tx, "init") and hasattr(tx, "update")):
        raise TypeError(f"tx is a {type(tx).__name__}, but the first argument is the optimizer.")
    has_methods = callable(getattr(type(tx), "update", None))
    is_tree = has_methods and not jax.tree_util.all_leaves([tx])  # An Equinox module, say.
    program = _program(function, None if is_tree else tx, donate)
    return program(params, state, _placement(params), Mixed(tx if is_tree else None), *args)


def _program(function: Callable[..., Any], tx: Any, donate: bool) -> Callable[..., Any]:
    """Holds `tx` weakly. With None, the program takes the optimizer as an argument."""
    methods = () if tx is None else (tx.init, tx.update)
    # A bound method is made anew at each access, so its object stands for it.
    owners = [m.__self__ if isinstance(m, types.MethodType) else m for m in methods]
    key = function, donate, *map(id, owners), *(getattr(m, "__func__", None) for m in methods)
    if key not in _programs:
        references: list[Any] = [
            weakref.WeakMethod(m) if isinstance(m, types.MethodType) else weakref.ref(m)
            for m in methods
        ]

        # The arguments are in the order of the results, which is how JAX pairs donated buffers.
        def adamw_jax_step(
            params: PyTree, state: PyTree, placement: Any, own: Mixed, *args: Any
        ) -> Any:
            tx = _Transformation(*(r() for r in references)) if references else own.tree
            params, *rest = function(tx, params, state, *args)
            return _placed(params, placement), *rest

        for owner in owners:
            weakref.finalize(owner, _programs.pop, key, None)
        donated = (0, 1) if donate else ()
        _programs[key] = jax.jit(
            adamw_jax_step, static_argnums=2, donate_argnums=donated, inline=_INLINE
        )
    return _programs[key]


def _placement(params: PyTree) -> tuple[NamedSharding | None, ...]:
    """The shardings to keep. Left to itself, XLA would give the weights those of a ZeRO state."""
    if jax.device_count() == 1:
        return ()
    leaves = jax.tree.leaves(params, is_hole)
    found = (
        None if isinstance(x, jax.core.Tracer) else getattr(x, "sharding", None) for x in leaves
    )
    return tuple(
        s if isinstance(s, NamedSharding) and s.mesh.abstract_mesh.are_all_axes_auto else None
        for s in found
    )


def _placed(params: PyTree, placement: tuple[NamedSharding | None, ...]) -> PyTree:
    if not any(placement):
        return params
    tree = Tree(params)
    pairs = zip(tree.leaves, placement, strict=True)
    return tree.build(jax.lax.with_sharding_constraint(p, s) if s else p for p, s in pairs)
