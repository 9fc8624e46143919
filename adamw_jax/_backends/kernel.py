"""An elementwise rule, and the flat calling convention that every back end shares."""

import dataclasses
import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr

T = TypeVar("T")
Arrays = dict[str, jax.Array]


class Position(NamedTuple):
    """Where an element is, as uint32s: its row-major index in two words, and its leaf's tag."""

    low: jax.Array
    high: jax.Array
    tag: jax.Array


Rule = Callable[[Any, Arrays, Position], Arrays]
"""`(scalars, elements, position) -> elements`, in plain `jax.numpy`.

Compiled code is cached by rule, so a rule is hashable and closes over no arrays.
"""


class Use(enum.Enum):
    """What the caller does with a rule's operands and results. It affects speed alone."""

    FINAL = "The results replace the inputs."
    PROVISIONAL = "As FINAL, but under a `cond` a wrapper may choose between old and new."
    FUSED = "The results feed the caller's own operations, with which only XLA can fuse the rule."


@dataclasses.dataclass(frozen=True)
class Kernel:
    """A rule with its operands' names and dtypes.

    Flat operands are the scalars, then each leaf's inputs. Flat results are each leaf's outputs
    or, if `summed`, each output's total over all leaves.
    """

    rule: Rule
    scalar_tree: Any
    scalar_dtypes: tuple[np.dtype, ...]
    inputs: tuple[tuple[str, np.dtype], ...]
    summed: bool

    def __call__(
        self, scalars: Sequence[jax.Array], elements: Sequence[jax.Array], position: Position
    ) -> Arrays:
        named = {name: x for (name, _), x in zip(self.inputs, elements, strict=True)}
        return self.rule(self.scalar_tree.unflatten(scalars), named, position)

    @property
    def jaxpr(self) -> ClosedJaxpr:
        """The rule on one element. Its arguments are the scalars, the inputs and a position."""
        return _trace(self)[0]

    @property
    def outputs(self) -> tuple[tuple[str, np.dtype], ...]:
        return _trace(self)[1]

    @property
    def replaces(self) -> dict[int, int]:
        """For each output that has an input's name and dtype, that input's index."""
        return {i: self.inputs.index(o) for i, o in enumerate(self.outputs) if o in self.inputs}

    def split(self, operands: Sequence[T]) -> tuple[Sequence[T], list[Sequence[T]]]:
        """Flat operands, as the scalars and each leaf's inputs."""
        start = len(self.scalar_dtypes)
        return operands[:start], batched(operands[start:], len(self.inputs))


def batched(items: Sequence[T], size: int) -> list[Sequence[T]]:
    return [items[i : i + size] for i in range(0, len(items), size)]


@functools.lru_cache(maxsize=512)
def _trace(kernel: Kernel) -> tuple[ClosedJaxpr, tuple[tuple[str, np.dtype], ...]]:
    scalar = functools.partial(jax.ShapeDtypeStruct, ())
    # The result is cached, so it must not take its types from the caller's mesh.
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        jaxpr, shapes = jax.make_jaxpr(kernel, return_shape=True)(
            [scalar(dtype) for dtype in kernel.scalar_dtypes],
            [scalar(dtype) for _, dtype in kernel.inputs],
            Position(*[scalar(np.uint32)] * 3),  # type: ignore[arg-type]
        )
    return jaxpr, tuple((name, shapes[name].dtype) for name in sorted(shapes))
