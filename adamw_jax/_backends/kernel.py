"""An elementwise rule, and the flat calling convention that every back end shares."""

import dataclasses
import enum
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr

Arrays = dict[str, jax.Array]
Signature = tuple[tuple[str, np.dtype], ...]


class Position(NamedTuple):
    """Where an element is, as uint32s: its row-major index in two words, and its leaf's tag."""

    low: jax.Array
    high: jax.Array
    tag: jax.Array


class Leaf(NamedTuple):
    """A rule's operands for one leaf.

    Attributes:
        elements: Arrays of one shape.
        layer_scalars: Arrays with one value for each layer, so of shape `shape[:layer_axes]`.
        layer_axes: How many leading axes number the layers. With none, the leaf is one layer.
        tag: The rule sees it in each element's position.
    """

    elements: Arrays
    layer_scalars: Mapping[str, jax.Array] = {}
    layer_axes: int = 0
    tag: int = 0


Rule = Callable[[Any, Arrays, Position], tuple[Arrays, Arrays]]
"""`(scalars, inputs, position) -> (outputs, terms to be summed)`, in plain `jax.numpy`.

Compiled code is cached by rule, so a rule is hashable and closes over no arrays.
"""


class Use(enum.Enum):
    """What the caller does with a rule's outputs. It affects speed alone."""

    IN_PLACE = "They replace the inputs."
    MAYBE_DISCARDED = "As IN_PLACE, but under a `cond` a wrapper may choose between old and new."
    FUSED = "They feed the caller's own operations, with which only XLA can fuse the rule."


@dataclasses.dataclass(frozen=True)
class Kernel:
    """A rule with its operands' names and dtypes.

    Flat operands are the scalars, then each leaf's elements and layer scalars. Flat results are
    each leaf's outputs, then each sum: a total, or with `sums_by_layer` a vector over all layers.
    """

    rule: Rule
    scalar_tree: Any
    scalar_dtypes: tuple[np.dtype, ...]
    elements: Signature
    layer_scalars: Signature
    sums_by_layer: bool

    def __call__(
        self, scalars: Sequence[jax.Array], inputs: Sequence[jax.Array], position: Position
    ) -> tuple[Arrays, Arrays]:
        named = {name: x for (name, _), x in zip(self.inputs, inputs, strict=True)}
        return self.rule(self.scalar_tree.unflatten(scalars), named, position)

    @property
    def inputs(self) -> Signature:
        return self.elements + self.layer_scalars

    @property
    def jaxpr(self) -> ClosedJaxpr:
        """The rule on one element. Its arguments are the scalars, the inputs and a position."""
        return _trace(self)[0]

    @property
    def outputs(self) -> Signature:
        return _trace(self)[1]

    @property
    def sums(self) -> Signature:
        return _trace(self)[2]

    @property
    def replaces(self) -> dict[int, int]:
        """For each output that has an input's name and dtype, that input's index."""
        inputs = self.elements
        return {i: inputs.index(o) for i, o in enumerate(self.outputs) if o in inputs}

    @functools.cached_property
    def unread(self) -> set[int]:
        """The elements that the rule ignores. The caller will replace them itself."""
        jaxpr = self.jaxpr.jaxpr
        read = {id(var) for var in (*jaxpr.outvars, *(v for eqn in jaxpr.eqns for v in eqn.invars))}
        elements = jaxpr.invars[len(self.scalar_dtypes) :][: len(self.elements)]
        return {i for i, var in enumerate(elements) if id(var) not in read}

    def split[T](self, operands: Sequence[T]) -> tuple[Sequence[T], list[Sequence[T]]]:
        """Flat operands, as the scalars and each leaf's inputs."""
        start, width = len(self.scalar_dtypes), len(self.inputs)
        leaves = [operands[i : i + width] for i in range(start, len(operands), width)]
        return operands[:start], leaves


@functools.lru_cache(maxsize=512)
def _trace(kernel: Kernel) -> tuple[ClosedJaxpr, Signature, Signature]:
    scalar = functools.partial(jax.ShapeDtypeStruct, ())
    # The result is cached, so it must not take its types from the caller's mesh.
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        jaxpr, (outputs, sums) = jax.make_jaxpr(kernel, return_shape=True)(
            [scalar(dtype) for dtype in kernel.scalar_dtypes],
            [scalar(dtype) for _, dtype in kernel.inputs],
            Position(*[scalar(np.uint32)] * 3),  # type: ignore[arg-type]
        )
    return jaxpr, signature(outputs), signature(sums)


def signature(arrays: Mapping[str, Any]) -> Signature:
    return tuple((name, jax.typeof(x).dtype) for name, x in sorted(arrays.items()))
