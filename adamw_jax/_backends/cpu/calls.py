"""Deals a kernel's leaves out to calls of its loop."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from jax.interpreters import mlir

LEAVES_PER_CALL = 32
"""A call costs about as much as a small leaf; XLA's compile time grows faster than its operands."""
ELEMENTS_PER_SHORT_CALL = 1 << 18
"""Where small calls save memory, one ends after this many elements."""


class Call(NamedTuple):
    """`after` are operands that the loop ignores: they only make XLA run the call after them."""

    leaves: Sequence[int]
    after: Sequence[tuple[int, int]] = ()


def in_order(sizes: Sequence[int], *, short: bool) -> list[Call]:
    limit = ELEMENTS_PER_SHORT_CALL if short else math.inf
    return [Call(part) for part in _parts(range(len(sizes)), sizes, limit)]


def as_computed(leaves: Sequence[Sequence[Any]], sizes: Sequence[int], module: Any) -> list[Call]:
    """If the program computes the gradients, updates each soon after, so that XLA can free it.

    A call waits for the gradients of the next one. By then the backward pass has usually done with
    the call's weights, which XLA would otherwise copy before it lets the loop overwrite them.
    """
    order = _Order(module)
    times = [max((order.of(x), j) for j, x in enumerate(leaf)) for leaf in leaves]
    if len({time for time, _ in times}) < 2:
        return in_order(sizes, short=False)
    ordered = sorted(range(len(leaves)), key=times.__getitem__)
    parts = list(_parts(ordered, sizes, max(ELEMENTS_PER_SHORT_CALL, sum(sizes) / 32)))
    return [
        Call(part, [(i, times[i][1]) for i in following[-1:]])
        for part, following in zip(parts, [*parts[1:], []], strict=True)
    ]


def _parts(leaves: Sequence[int], sizes: Sequence[int], limit: float) -> Iterator[Sequence[int]]:
    start = elements = 0
    for end, i in enumerate(leaves, 1):
        elements += sizes[i]
        if end - start == LEAVES_PER_CALL or elements >= limit or end == len(leaves):
            yield leaves[start:end]
            start, elements = end, 0


class _Order:
    """When each value is computed, as the place of its operation in the program's text."""

    def __init__(self, module: Any) -> None:
        self._functions = mlir.ir.SymbolTable(module.operation)
        self._places: dict[Any, int] = {}

    def of(self, value: Any) -> tuple[int, ...]:
        if isinstance(value.owner, mlir.ir.Block):
            return ()
        operation = value.owner.operation
        if operation not in self._places:
            block = operation.block
            self._places |= {op.operation: place for place, op in enumerate(block.operations)}
        if operation.name != "func.call":
            return (self._places[operation],)
        body = self._functions[operation.attributes["callee"].value].regions[0].blocks[0].operations
        returned = body[len(body) - 1].operands[mlir.ir.OpResult(value).result_number]
        return self._places[operation], *self.of(returned)
