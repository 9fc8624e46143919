"""`track_norms`: the norms of each leaf or layer, for `metrics`, summed in the pass of the step."""

import collections
import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from adamw_jax._backends import Arrays
from adamw_jax._engine import norms
from adamw_jax._engine.stage import (
    Dtypes,
    Field,
    Phase,
    Result,
    Rule,
    Scope,
    Stage,
    Step,
)
from adamw_jax._leaves.stacks import check_stack
from adamw_jax._leaves.tree import PyTree
from adamw_jax._transforms.chain import Transformation, alone

GRAD, UPDATE, WEIGHT = (
    Field(f"{name}_norms", Scope.LAYER, written_when_skipped=True, at_rest=at_rest)
    for name, at_rest in (("grad", 0), ("update", 0), ("weight", None))
)


def track_norms(stack: str | None = None, *, specs: PyTree = None) -> Transformation:
    """Adds `grad_norms`, `update_norms` and `weight_norms` to `metrics`, each a dict by path.

    It also adds the totals `grad_norm` and `update_norm`. The gradient is the chain's input, the
    update is the step before it is rounded, and the weight is the new one.

    Args:
        stack: The path of a subtree of stacked layers, whose leaves then have a norm a layer.
    """
    return alone(TrackNorms(stack=stack, specs=specs))


def measure(gradient: jax.Array, update: jax.Array, new_weight: jax.Array) -> Result:
    """Only a gradient can be so large that its square overflows."""
    others = {UPDATE.name: update, WEIGHT.name: new_weight.astype(update.dtype)}
    return Result(
        sums=norms.squares(gradient) | {k: (x * x.conj()).real for k, x in others.items()}
    )


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class TrackNorms(Stage):
    phase = Phase.NEW_WEIGHT

    def __post_init__(self) -> None:
        check_stack(self.stack)

    def fields(self) -> list[Field]:
        return [GRAD, UPDATE, WEIGHT]

    def needs_our_chain(self) -> str:
        return "track_norms must see both the gradient and the final update"

    def rules(self, setting: bool, step: Step, dtypes: Dtypes) -> list[Rule]:
        return [Rule(measure)]

    def record(self, step: Step, sums: Arrays) -> Arrays:
        sums = jax.lax.stop_gradient(sums)
        found = {name: jnp.sqrt(sums[name]) for name in (UPDATE.name, WEIGHT.name)}
        return jax.tree.map(norms.to_stored, found | {GRAD.name: norms.norm(sums)})

    def describe(self, setting: bool) -> dict[str, Any]:
        return {"note": "track_norms"}

    @staticmethod
    def metrics(values: Callable[[Field], list[Any]]) -> dict[str, Any]:
        stored = {f.name: dict(collections.ChainMap(*values(f))) for f in (GRAD, UPDATE, WEIGHT)}
        return _report(stored) if stored[GRAD.name] else {}


@jax.jit
def _report(stored: dict[str, Arrays]) -> dict[str, Any]:
    found: dict[str, Any] = jax.tree.map(norms.from_stored, stored)
    for field, name in ((GRAD, "grad_norm"), (UPDATE, "update_norm")):
        every = jnp.concatenate([x.ravel() for x in found[field.name].values()])
        found[name] = norms.norm(jax.tree.map(jnp.sum, norms.squares(every)))
    return found
