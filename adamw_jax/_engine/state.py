"""The state of a chain: one flat NamedTuple, whose field names spell out its storage formats.

Checkpoint libraries compare keys and not dtypes, so a restore into another format must meet other
keys. Hence a state has just the fields that its options call for, and a marker field.
"""

import collections
import functools
import threading
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax

from adamw_jax._leaves.tree import PyTree

MARKER = "format_v1"
"""The start of the marker field's name. The moments' format, if there are any, completes it."""
NOT_MEASURED = -1.0
"""`grad_norm` where nothing clips: the field is there so that adding clipping keeps the layout."""
NOT_FINITE = -2.0
"""`grad_norm` after a non-finite gradient, so that a skipped step leaves no NaN in the state."""


class State(tuple[Any, ...]):
    """The base of every state type. The manual's page on checkpoints lists the fields."""

    __slots__ = ()

    if TYPE_CHECKING:
        _fields: tuple[str, ...]
        count: jax.Array  # type: ignore[assignment]

        def __getattr__(self, name: str) -> Any: ...
        def _asdict(self) -> dict[str, Any]: ...
        def _replace(self, **fields: Any) -> Self: ...

    def __reduce__(self) -> tuple[Any, ...]:
        return make_state, (self._asdict(),)


class _OneKey(NamedTuple):
    not_stored: None = None


class NotStored(_OneKey, optax.MaskedNode):
    """Stands for a leaf that has nothing in this field.

    It has a key, as Orbax would silently restore a plain `MaskedNode` in place of an array.
    """

    __slots__ = ()


jax.export.register_namedtuple_serialization(NotStored, serialized_name="adamw_jax.NotStored")
_LOCK = threading.Lock()


def make_state(fields: Mapping[str, Any]) -> State:
    with _LOCK:  # Or two threads could make two types for one layout.
        return _state_type(tuple(fields))(*fields.values())


@functools.cache
def _state_type(fields: tuple[str, ...]) -> Any:
    base = collections.namedtuple("State", fields)  # type: ignore[misc]
    cls = type("State", (base, State), {"__slots__": (), "__module__": __name__})
    name = f"adamw_jax.State({','.join(fields)})"
    return jax.export.register_namedtuple_serialization(cls, serialized_name=name)


def find_states(tree: PyTree) -> list[State]:
    """Every state of this package in `tree`, outermost first, whatever wraps it."""
    nodes = jax.tree.leaves(tree, is_leaf=lambda x: isinstance(x, State))
    found = [node for node in nodes if isinstance(node, State)]
    return [s for node in found for s in (node, *find_states(getattr(node, "others", ())))]


def zeros_like(leaf: Any, dtype: np.dtype) -> jax.Array:
    """Zeros that are sharded as `leaf` is. Under `jit` that takes a dependence on the leaf."""
    if isinstance(leaf, jax.core.Tracer):
        return jnp.where(False, leaf.real, 0).astype(dtype)  # type: ignore[attr-defined]
    return jnp.zeros_like(leaf, dtype)
