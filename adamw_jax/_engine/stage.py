"""What a transform of this package provides, so that a chain can fuse it with its neighbours."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from adamw_jax._backends import Arrays, Position
from adamw_jax._checks import Number, NumberOrSchedule, known
from adamw_jax._leaves.groups import Group
from adamw_jax._leaves.tree import PyTree, Tree
from adamw_jax._storage import noise

Scalars = dict[str, Any]
Op = Callable[[Arrays, Scalars, Position], Arrays]
"""An elementwise rule. It reads `update`, `weight` and its slots, and returns what it changes.

It is hashable and holds no numbers, so that one compiled loop serves all hyperparameters.
"""


Bound = tuple[Op, Scalars]


class Slot(NamedTuple):
    """One array of a leaf's state: the field of the state that it is in, and its dtype."""

    field: str
    dtype: np.dtype


class Step:
    """One step's count, and its scalar work, which is done once however many leaves need it."""

    def __init__(self, count: jax.Array) -> None:
        self.count = count
        self.clip_factors: dict[Stage, jax.Array] = {}
        self._done: dict[Hashable, Any] = {}

    def once(self, key: Hashable, work: Callable[[], Any]) -> Any:
        if key not in self._done:
            self._done[key] = work()
        return self._done[key]

    def rate(self, value: NumberOrSchedule, dtype: np.dtype) -> Any:
        """A number or a schedule, at this step. The first step is 0, as in Optax."""
        if callable(value):
            schedule = value
            value = self.once(id(schedule), lambda: schedule(self.count))
            if np.ndim(value):
                raise ValueError(f"A schedule returned shape {np.shape(value)}, not a scalar.")
        return scalar(value, dtype)

    def key(self, seed: Number, shard_axes: tuple[str, ...]) -> noise.Key:
        identity = (seed if isinstance(seed, int) else id(seed), shard_axes)
        return self.once(identity, lambda: noise.step_key(seed, self.count, shard_axes))


def scalar(value: Any, dtype: np.dtype) -> Any:
    """Python numbers stay on the host, so that they cost no operation."""
    return dtype.type(value) if isinstance(value, int | float) else jnp.asarray(value, dtype)


def is_zero(value: Any) -> bool:
    return not isinstance(value, jax.Array) and known(value) == 0


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Stage:
    """A leaf's *choice* is whatever of its treatment depends on the leaf. None leaves it alone."""

    groups: tuple[Group, ...] = ()
    specs: PyTree = None

    def fields(self) -> tuple[str, ...]:
        """The state's per-parameter fields. `optax.tree.map_params` needs them fixed."""
        return ()

    def choose(self, tree: Tree, groups: Sequence[Group | None]) -> Sequence[Hashable]:
        """Each leaf's choice, given each leaf's group."""
        raise NotImplementedError

    def slots(self, choice: Any, dtype: np.dtype) -> dict[str, Slot]:
        """The state of a leaf of that dtype, by the names that the op uses."""
        return {}

    def bind(
        self, choice: Any, step: Step, dtype: np.dtype, shard_axes: tuple[str, ...]
    ) -> list[Bound]:
        """The ops, each with this step's scalars, of the real dtype `dtype`."""
        raise NotImplementedError

    def reads_weight(self, choice: Any) -> bool:
        return False


def times(factor: jax.Array, x: jax.Array) -> jax.Array:
    """A real factor times a real or complex array, also under strict dtype promotion."""
    return factor.astype(x.dtype) * x


def scale(x: Arrays, s: Scalars, at: Position) -> Arrays:
    return {"update": times(s["factor"], x["update"])}
