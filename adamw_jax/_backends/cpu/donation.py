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
_DONATED = {_RESULT, "jax.buffer_donor"}


class Donations:
    def __init__(self, module: Any) -> None:
        self._block = None
        self._marks: list[dict[str, Any]] = []  # The attributes of each argument of the program.
        self._changed = False
        for function in module.body.operations:
            attributes = function.attributes
            if "sym_name" in attributes and attributes["sym_name"].value == "main":
                self._main, self._block = function, function.regions[0].blocks[0]
                marks = attributes["arg_attrs"] if "arg_attrs" in attributes else ()
                self._marks = [{mark.name: mark.attr for mark in own} for own in marks]

    def pairs(self, kernel: Kernel, leaf: Sequence[Any]) -> dict[int, int]:
        """For each of a leaf's inputs that is to be overwritten, the index of the output."""
        argument = {
            i: mlir.ir.BlockArgument(value).arg_number
            for i, value in enumerate(leaf)
            if isinstance(value.owner, mlir.ir.Block) and value.owner == self._block
        }
        marks = {i: self._marks[number] if self._marks else {} for i, number in argument.items()}
        output_of = {i: j for j, i in kernel.replaces.items()}
        # To overwrite an argument that is not donated, XLA would copy it first.
        targets = {i: i for i in output_of if i not in marks or marks[i].keys() & _DONATED}
        for dtype in dict.fromkeys(kernel.elements[i][1] for i in output_of):
            alike = [i for i, (_, d) in enumerate(kernel.elements) if d == dtype]
            replaced = [i for i in alike if i in output_of]
            unread = [
                i for i in alike if i in kernel.unread and i in argument and i not in replaced
            ]
            donors = {i: marks[i] for i in alike if _RESULT in marks.get(i, ())}
            returned = replaced + unread if len(donors) > len(replaced) else replaced
            if len(donors) == len(returned) and all(i in argument for i in returned):
                targets |= self._pair_anew(returned, donors, argument)
        return {target: output_of[i] for i, target in targets.items() if i in output_of}

    def _pair_anew(
        self, returned: list[int], donors: dict[int, dict[str, Any]], argument: dict[int, int]
    ) -> dict[int, int]:
        """Gives each returned array's successor that array's buffer, or else a gradient's.

        From `(mu, nu, p)` to `(p, mu, nu)`, JAX has marked `mu` for result 0, `nu` for 1 and `p`
        for 2. This marks `p` for 0, `mu` for 1 and `nu` for 2. Returns the buffer of each.
        """
        results = sorted((mark[_RESULT] for mark in donors.values()), key=lambda r: r.value)
        spare = (i for i in donors if i not in returned)
        order = _order_of_results(returned, argument, results)
        targets = {i: i if i in donors else next(spare) for i in order}
        for target, result in zip(targets.values(), results, strict=True):
            self._changed |= donors[target][_RESULT] != result
            donors[target][_RESULT] = result
        return targets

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
