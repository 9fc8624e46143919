"""Chooses which input each output of a loop overwrites, from how the program's buffers are donated.

A loop reads all of an element's inputs before it writes, so any pairing is valid, and XLA keeps
the program right whichever is chosen. But a poor one costs XLA a copy of the whole leaf.

JAX gives each result the buffer of a donated argument by order alone. So in a function from
`(state, params)` to `(params, state)`, each array's successor is due in another array's buffer.
"""

import itertools
from collections.abc import Sequence
from typing import Any

from jax.interpreters import mlir

from adamw_jax._backends.kernel import Kernel

_RESULT = "tf.aliasing_output"


class Donations:
    def __init__(self, module: Any) -> None:
        self._block = None
        self._marks: list[dict[str, Any]] = []  # The attributes of each argument of the program.
        self._changed = False
        for function in module.body.operations:
            attributes = function.attributes
            if "sym_name" in attributes and attributes["sym_name"].value == "main":
                self._main, self._block = function, function.regions[0].blocks[0]
                marks = attributes["arg_attrs"] if "arg_attrs" in attributes else ()  # noqa: SIM401
                self._marks = [{mark.name: mark.attr for mark in own} for own in marks]

    def pairs(self, kernel: Kernel, leaf: Sequence[Any]) -> dict[int, int]:
        """For each of a leaf's inputs that is to be overwritten, the index of the output."""
        argument = {
            i: mlir.ir.BlockArgument(value).arg_number
            for i, value in enumerate(leaf)
            if isinstance(value.owner, mlir.ir.Block) and value.owner == self._block
        }
        marks = {i: self._marks[number] if self._marks else {} for i, number in argument.items()}
        namesakes = {i: j for j, i in kernel.replaces.items()}
        # To overwrite an argument that is not donated, XLA would copy it first.
        free = [
            i
            for i in namesakes
            if i not in marks or marks[i].keys() & {_RESULT, "jax.buffer_donor"}
        ]
        pairs = {i: namesakes[i] for i in free}
        for dtype in dict.fromkeys(kernel.elements[i][1] for i in namesakes):
            alike = [i for i, (_, d) in enumerate(kernel.elements) if d == dtype and i in argument]
            donors = [i for i in alike if _RESULT in marks[i]]
            results = sorted((marks[i][_RESULT] for i in donors), key=lambda result: result.value)
            replaced = [i for i in namesakes if kernel.elements[i][1] == dtype]
            unread = [i for i in alike if i in kernel.unread and i not in replaced]
            returned = replaced + unread if len(donors) > len(replaced) else replaced
            if len(donors) != len(returned) or not set(returned) <= set(alike):
                continue
            # Each successor gets its own array's buffer, or else that of a donated gradient.
            spare = (i for i in donors if i not in returned)
            for i, result in zip(
                _order_of_results(returned, argument, results), results, strict=True
            ):
                host = i if i in donors else next(spare)
                self._changed |= marks[host][_RESULT] != result
                marks[host][_RESULT] = result
                if i in namesakes:
                    pairs.pop(i, None)
                    pairs[host] = namesakes[i]
        return pairs

    def commit(self) -> None:
        """Tells XLA the new pairs. Only buffers of one type change places, which no caller sees."""
        if self._changed:
            marks = [mlir.ir.DictAttr.get(own) for own in self._marks]
            self._main.attributes["arg_attrs"] = mlir.ir.ArrayAttr.get(marks)


def _order_of_results(inputs: list[int], argument: dict[int, int], results: list[Any]) -> list[int]:
    """Guesses the order in which the program returns what replaces `inputs`.

    The arrays of one tree keep their distances when it moves, and that shows which way the trees
    were turned.
    """
    inputs = sorted(inputs, key=argument.__getitem__)

    def distances_kept(order: list[int]) -> int:
        steps = itertools.pairwise(zip(order, results, strict=True))
        return sum(argument[b] - argument[a] == y.value - x.value for (a, x), (b, y) in steps)

    return max((inputs[k:] + inputs[:k] for k in range(len(inputs))), key=distances_kept)
