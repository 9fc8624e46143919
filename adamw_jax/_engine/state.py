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

from adamw_jax._engine.memory import brought_in
from adamw_jax._engine.stage import Field, Scope
from adamw_jax._leaves.tree import PyTree, unboxed

MARKER = "format_v1"
"""The start of the marker field's name. The moments' format, if there are any, completes it."""


class State(tuple[Any, ...]):
    """The base of every state type. The manual's page on checkpoints lists the fields."""

    widened = False
    """Set on the state that an `update` returns with float32 updates for 16-bit gradients."""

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
    name = f"State({','.join(fields)})"
    body = {"__module__": __name__, "__qualname__": name}
    cls = type("State", (base, State), body)
    return jax.export.register_namedtuple_serialization(cls, serialized_name=f"adamw_jax.{name}")


def __getattr__(name: str) -> Any:
    """Pickle looks a state's type up by its name, perhaps in a process that has not yet made it."""
    if not name.startswith("State("):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with _LOCK:
        return _state_type(tuple(name.removeprefix("State(").removesuffix(")").split(",")))


def rounds_weights(state: State) -> bool:
    """Whether `init` saw 16-bit weights to train."""
    marker = next(field for field in state._fields if field.startswith(MARKER))
    return unboxed(getattr(state, marker)).dtype == np.int16


def find_states(tree: PyTree) -> list[State]:
    """Every state of this package in `tree`, outermost first, whatever wraps it."""
    nodes = jax.tree.leaves(tree, is_leaf=lambda x: isinstance(x, State))
    found = [node for node in nodes if isinstance(node, State)]
    return [s for node in found for s in (node, *find_states(getattr(node, "others", ())))]


def first_value(field: Field, shape: tuple[int, ...], weight: Any = None) -> jax.Array:
    if isinstance(weight, jax.core.Tracer) or callable(field.start):
        weight = brought_in(weight)
    if callable(field.start):
        return jnp.array(field.start(weight, weight), field.dtype)
    if field.scope is not Scope.ELEMENT:
        return _filler(shape, field.start, field.dtype)()
    return full_sharded_like(weight, field.start, field.dtype)


def full_sharded_like(leaf: Any, value: float, dtype: Any) -> jax.Array:
    if isinstance(leaf, jax.core.Tracer):  # Only a dependence makes it sharded as the leaf is.
        return jnp.where(False, leaf.real, value).astype(dtype)  # type: ignore[attr-defined]
    if isinstance(leaf, jax.Array):
        return _filler(leaf.shape, value, dtype, leaf.sharding if leaf.committed else None)()
    return jnp.full_like(leaf, value, dtype)


@functools.lru_cache(maxsize=1024)
def _filler(shape: tuple[int, ...], value: float, dtype: Any, sharding: Any = None) -> Any:
    """A call of this takes a fifth of the time of `jnp.full`, which is most of an `init`."""
    return jax.jit(lambda: jnp.full(shape, value, dtype), out_shardings=sharding)
