"""Chooses which input each output of a loop overwrites, from how the program's buffers are donated.

A loop reads all of an element's inputs before it writes, so any pairing is valid, and XLA keeps
the program right whichever is chosen. But a poor one costs XLA a copy of the whole leaf.
"""

import itertools
from collections.abc import Sequence
from typing import Any

from jax.interpreters import mlir

from adamw_jax._backends.kernel import Kernel


class Donations:
    def __init__(self, module: Any) -> None:
        self._block = None
        self._donated: set[int] = set()
        self._result: dict[int, int] = {}  # Of the whole program, for each argument that has one.
        for function in module.body.operations:
            attributes = function.attributes
            if "sym_name" not in attributes or attributes["sym_name"].value != "main":
                continue
            self._block = function.regions[0].blocks[0]
            if "arg_attrs" not in attributes:
                continue
            for i, marks in enumerate(attributes["arg_attrs"]):
                if "tf.aliasing_output" in marks:
                    self._result[i] = marks["tf.aliasing_output"].value
                if "tf.aliasing_output" in marks or "jax.buffer_donor" in marks:
                    self._donated.add(i)

    def pairs(self, kernel: Kernel, leaf: Sequence[Any], *, returned: bool) -> dict[int, int]:
        """For each of a leaf's inputs that is to be overwritten, the index of the output.

        `returned` says that the outputs are likely to be results of the whole program.
        """
        argument = {
            i: mlir.ir.BlockArgument(value).arg_number
            for i, value in enumerate(leaf)
            if isinstance(value.owner, mlir.ir.Block) and value.owner == self._block
        }
        namesakes = {i: j for j, i in kernel.replaces.items()}
        pairs: dict[int, int] = {}
        for dtype in dict.fromkeys(kernel.elements[i][1] for i in namesakes):
            alike = [i for i, (_, d) in enumerate(kernel.elements) if d == dtype]
            replaced = [i for i in alike if i in namesakes]
            donors = [i for i in alike if argument.get(i) in self._result]
            if returned and len(donors) == len(replaced) and all(i in argument for i in replaced):
                donors.sort(key=lambda i: self._result[argument[i]])
                results = [self._result[argument[i]] for i in donors]
                order = _order_of_results(replaced, argument, results)
                pairs |= {donor: namesakes[i] for donor, i in zip(donors, order, strict=True)}
            else:  # To overwrite an argument that is not donated, XLA would copy it first.
                free = (i for i in replaced if i not in argument or argument[i] in self._donated)
                pairs |= {i: namesakes[i] for i in free}
        return pairs


def _order_of_results(inputs: list[int], argument: dict[int, int], results: list[int]) -> list[int]:
    """Guesses the order in which the program returns what replaces `inputs`.

    JAX pairs donated arguments with results by order alone. So in a function from `(state, params)`
    to `(params, state)`, each result belongs in another input's buffer. The arrays of one tree keep
    their distances when it moves, and that shows which way the trees were turned.
    """
    inputs = sorted(inputs, key=argument.__getitem__)

    def distances_kept(order: list[int]) -> int:
        steps = itertools.pairwise(zip(order, results, strict=True))
        return sum(argument[b] - argument[a] == y - x for (a, x), (b, y) in steps)

    return max((inputs[k:] + inputs[:k] for k in range(len(inputs))), key=distances_kept)
