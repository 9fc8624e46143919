"""Chooses which input each output of a loop overwrites, from how the program's buffers are donated.

A loop reads all of an element's inputs before it writes, so any pairing is valid, and XLA keeps
the program right whichever is chosen. But a poor one costs XLA a copy of the whole leaf.
"""

import re
from collections.abc import Sequence
from typing import Any

from jax.interpreters import mlir

from adamw_jax._execution.kernel import Kernel


class Donations:
    def __init__(self, module: Any) -> None:
        """Reads the path of the result that each argument of the whole program is donated to."""
        self._block = None
        self._destinations: list[str | None] = []
        for function in module.body.operations:
            attributes = function.attributes
            if "sym_name" in attributes and attributes["sym_name"].value == "main":
                self._block = function.regions[0].blocks[0]
                results = [
                    _get(a, "jax.result_info", "") for a in _get_all(attributes, "res_attrs")
                ]
                for argument in _get_all(attributes, "arg_attrs"):
                    index = _get(argument, "tf.aliasing_output", None)
                    unpaired = "" if "jax.buffer_donor" in argument else None
                    self._destinations.append(
                        unpaired if index is None else "".join(results[index : index + 1])
                    )

    def _destination(self, value: Any) -> str | None:
        """None for an argument that is not donated, and empty for a value of unknown fate."""
        if not isinstance(value.owner, mlir.ir.Block) or value.owner != self._block:
            return ""
        position = mlir.ir.BlockArgument(value).arg_number
        return self._destinations[position] if self._destinations else None

    def pairs(self, kernel: Kernel, leaf: Sequence[Any]) -> dict[int, int]:
        """For each of a leaf's inputs that is to be overwritten, the index of the output.

        JAX pairs donated arguments with results by their order. So in a function from
        `(state, params)` to `(params, state)`, the new `mu` belongs in the old `nu`'s buffer.
        """
        free = {i: d for i, d in enumerate(map(self._destination, leaf)) if d is not None}
        pairs: dict[int, int] = {}

        def claim(j: int, candidates: Sequence[int]) -> None:
            for i in candidates:
                fits = i in free and kernel.inputs[i][1] == kernel.outputs[j][1]
                if fits and j not in pairs.values():
                    pairs[i] = j
                    del free[i]

        for j, (name, _) in enumerate(kernel.outputs):
            claim(j, [i for i, path in free.items() if re.search(rf"\.{name}\b", path)])
        namesakes = kernel.replaces
        displaced = any(namesakes.get(j) != i for i, j in pairs.items())
        for j, i in namesakes.items():
            claim(j, [i])
        for j in namesakes if displaced else ():
            claim(j, [i for i in namesakes.values() if free.get(i)])
        return pairs


def _get(attributes: Any, name: str, default: Any) -> Any:
    return attributes[name].value if name in attributes else default


def _get_all(attributes: Any, name: str) -> list[Any]:
    return list(attributes[name]) if name in attributes else []
