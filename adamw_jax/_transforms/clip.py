"""`clip_by_global_norm`: clipping, and the verdict on a non-finite step."""

import dataclasses
from collections.abc import Iterable, Sequence

import jax.numpy as jnp

from adamw_jax import _checks as checks
from adamw_jax._checks import Number
from adamw_jax._engine import norms
from adamw_jax._engine.stage import (
    Dtypes,
    Prepared,
    Reduction,
    Rule,
    Scope,
    Stage,
    Step,
    scalar,
    scale,
)
from adamw_jax._leaves.groups import Group, as_groups
from adamw_jax._leaves.tree import PyTree, Tree
from adamw_jax._transforms.chain import Transformation, alone


def clip_by_global_norm(
    max_norm: Number | None,
    *,
    skip_nonfinite: bool | None = None,
    groups: Iterable[Group] = (),
    specs: PyTree = None,
) -> Transformation:
    """Scales the update by `min(1, max_norm / norm)`, where the norm is over all trained leaves.

    In `chain`, a step whose norm is not finite is also skipped, unless `skip_nonfinite=False`.
    In `optax.chain` it cannot hold back the other members, so it only clips, and
    `skip_nonfinite=True` is an error. With `max_norm=None` it measures the norm and does not clip,
    and skips only if `skip_nonfinite=True`. The other arguments are those of `adamw`.
    """
    return alone(
        Clip(
            max_norm=max_norm, skip_nonfinite=skip_nonfinite, groups=as_groups(groups), specs=specs
        )
    )


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Clip(Stage):
    max_norm: Number | None
    skip_nonfinite: bool | None

    def __post_init__(self) -> None:
        if self.max_norm is not None:
            checks.check_range("clip_norm (max_norm)", self.max_norm, None)
            if checks.known(self.max_norm) == 0:
                raise ValueError(
                    "clip_norm (max_norm)=0 would zero every gradient. To not clip, pass None."
                )

    def settings(self, tree: Tree, groups: Sequence[Group | None]) -> list[bool | None]:
        return [None if self.max_norm is None else True] * len(groups)

    def needs_our_chain(self) -> str | None:
        if not self.skip_nonfinite:
            return None
        return "clip_by_global_norm(skip_nonfinite=True) must hold back the other members"

    def reductions(self) -> list[Reduction]:
        return [Reduction(norms.squares, Scope.TREE)]

    def prepare(self, step: Step) -> Prepared:
        norm = norms.norm(step.sums[0])
        by_default = step.in_our_chain and self.max_norm is not None
        skips = by_default if self.skip_nonfinite is None else self.skip_nonfinite
        veto = ~jnp.isfinite(norm) if skips else None
        if self.max_norm is None:
            return Prepared(veto=veto)
        limit = scalar(self.max_norm, norm.dtype)
        over = norm > limit
        # `0 * norm` is NaN for an infinite norm, which must not pass for a zero gradient.
        factor = (jnp.where(over, limit, 1) + 0 * norm) / jnp.where(over, norm, 1)
        return Prepared({"factor": factor}, veto=veto)

    def rules(self, setting: bool, step: Step, dtypes: Dtypes) -> list[Rule]:
        return [Rule(scale, {"factor": step.scalars["factor"].astype(dtypes.scalar)})]
