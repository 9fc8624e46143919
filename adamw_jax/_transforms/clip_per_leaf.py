"""`clip_per_leaf`: clips each leaf or layer against a running average of its own norms."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from adamw_jax import _checks as checks
from adamw_jax._checks import Number, known
from adamw_jax._engine import norms
from adamw_jax._engine.stage import (
    Dtypes,
    Field,
    Prepared,
    Reduction,
    Rule,
    Scope,
    Stage,
    Step,
    scalar,
    times,
)
from adamw_jax._leaves.stacks import check_stack
from adamw_jax._leaves.tree import PyTree
from adamw_jax._transforms.chain import Transformation, alone

AVERAGE = Field("leaf_norm_average", Scope.LAYER)
SEEN = Field("leaf_norms_seen", Scope.LAYER, np.int32)
FACTOR = Field("leaf_clip_factor", Scope.LAYER, start=1)
# While warming up, the average can grow by a fifth in each step, and soon forgets the first norms.
_WARMUP_RATIO, _WARMUP_DECAY = 2.0, 0.8


def clip_per_leaf(
    ratio: Number = 1.04,
    decay: Number = 0.99,
    *,
    warmup_steps: Number = 100,
    stack: str | None = None,
    specs: PyTree = None,
) -> Transformation:
    """Clips each leaf against its own recent norms (AdaGC, arXiv:2502.11034), with no global norm.

        factor = min(1, ratio * average / norm)
        average = decay * average + (1 - decay) * factor * norm

    A leaf whose gradient is not finite stays as it is for that step. A zero gradient leaves the
    average alone, and the first other one sets it. `metrics` gives the last step's `clipped_leaves`
    and `held_leaves`.

    Args:
        warmup_steps: For so many non-zero gradients of its own, a leaf's average adapts quickly.
        stack: The path of a subtree of stacked layers, each of which is then clipped by itself.
    """
    stage = ClipPerLeaf(
        ratio=ratio, decay=decay, warmup_steps=warmup_steps, stack=stack, specs=specs
    )
    return alone(stage)


def clip(update: jax.Array, factor: jax.Array) -> jax.Array:
    """A factor of 0 also clears a NaN, which would otherwise reach a later norm."""
    return jnp.where(factor > 0, times(factor, update), 0)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class ClipPerLeaf(Stage):
    ratio: Number
    decay: Number
    warmup_steps: Number

    def __post_init__(self) -> None:
        checks.check_range("ratio", self.ratio)
        if (ratio := known(self.ratio)) is not None and ratio <= 1:
            raise ValueError(f"ratio={self.ratio}: it must be over 1, or norms could only shrink.")
        checks.check_precise("decay", self.decay, 1)
        checks.check_count("warmup_steps", self.warmup_steps, 1)
        check_stack(self.stack)

    def fields(self) -> list[Field]:
        return [AVERAGE, SEEN, FACTOR]

    def reductions(self) -> list[Reduction]:
        return [Reduction(norms.squares, Scope.LAYER)]

    def prepare(self, step: Step) -> Prepared:
        norm = norms.norm(step.sums[0]).astype(np.float32)
        average, seen, finite = step.read(AVERAGE), step.read(SEEN), jnp.isfinite(norm)
        ratio, decay = scalar(self.ratio, norm.dtype), scalar(self.decay, norm.dtype)
        warming = seen < self.warmup_steps
        ratio = jnp.where(warming, jnp.maximum(ratio, _WARMUP_RATIO), ratio)
        decay = jnp.where(warming, jnp.minimum(decay, _WARMUP_DECAY), decay)

        counts = finite & (norm > 0)
        norm = jnp.where(counts, norm, 1)
        average = jnp.where(counts & (seen == 0), norm, average)
        clipped = jnp.minimum(norm, ratio * average)
        factor = jnp.where(counts, clipped / norm, finite.astype(norm.dtype))
        state = {
            AVERAGE.name: jnp.where(counts, average + (1 - decay) * (clipped - average), average),
            SEEN.name: seen + (counts & warming).astype(seen.dtype),
            FACTOR.name: factor,
        }
        return Prepared({"factor": factor}, state, hold=~finite)

    def rules(self, setting: bool, step: Step, dtypes: Dtypes) -> list[Rule]:
        return [Rule(clip, step.scalars)]

    def describe(self, setting: bool) -> dict[str, Any]:
        return {"note": "clip_per_leaf"}

    @staticmethod
    def metrics(values: Callable[[Field], list[Any]]) -> dict[str, Any]:
        if not (leaves := jax.tree.leaves(values(FACTOR))):
            return {}
        factors = jnp.concatenate([x.ravel() for x in leaves])
        held = jnp.sum(factors == 0)
        return {"clipped_leaves": jnp.sum(factors < 1) - held, "held_leaves": held}
