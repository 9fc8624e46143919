"""`skip_spikes`: skips a step whose gradient norm or loss is far above the recent ones."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from adamw_jax import _checks as checks
from adamw_jax._checks import Number
from adamw_jax._engine import norms
from adamw_jax._engine.stage import (
    Field,
    Prepared,
    Reduction,
    Scope,
    Stage,
    Step,
    scalar,
)
from adamw_jax._leaves.shard_axes import replica_mean
from adamw_jax._leaves.tree import PyTree
from adamw_jax._transforms.chain import Transformation, alone, chain


def skip_spikes(window: int = 128, sigmas: Number = 6.0, *, specs: PyTree = None) -> Transformation:
    """Skips a step whose gradient norm is over the mean plus `sigmas` deviations of the last ones.

    The loss is judged likewise, if the step is given `loss=`. Values that are not finite are always
    skipped, and finite ones once half a window has been seen. Those enter the window all the same,
    so a lasting change is soon accepted. `metrics` counts the skips in `skipped_steps`.
    """
    return chain(alone(SkipSpikes(window=window, sigmas=sigmas, specs=specs)))


def is_spike(x: jax.Array, recent: jax.Array, seen: jax.Array, sigmas: jax.Array) -> jax.Array:
    """Whether `x` is over `mean + sigmas * deviation` of the first `seen` entries of `recent`."""
    filled = jnp.arange(recent.size, dtype=seen.dtype) < seen
    n = filled.sum(dtype=x.dtype)
    # Measured from x, so that a constant series has no spike, and scaled, so that none overflows.
    gaps = jnp.where(filled, recent - x, 0)
    gaps /= jnp.maximum(jnp.abs(gaps).max(), np.finfo(x.dtype).tiny)
    mean = gaps.sum() / jnp.maximum(n, 1)
    variance = jnp.where(filled, (gaps - mean) ** 2, 0).sum() / jnp.maximum(n - 1, 1)
    return (n >= max(recent.size // 2, 2)) & (mean + sigmas * jnp.sqrt(variance) < 0)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class SkipSpikes(Stage):
    window: int
    sigmas: Number

    def __post_init__(self) -> None:
        checks.check_count("window", self.window, 2, static=True)
        checks.check_positive("sigmas", self.sigmas)

    def _history(self, name: str) -> tuple[Field, Field]:
        """The last values, newest first, and how many of them are filled in."""
        return (
            Field(f"recent_{name}", Scope.TREE, shape=(self.window,), written_when_skipped=True),
            Field(f"recent_{name}_seen", Scope.TREE, np.int32, written_when_skipped=True),
        )

    def fields(self) -> list[Field]:
        return [*self._history("norms"), *self._history("losses")]

    def needs_our_chain(self) -> str:
        return "skip_spikes must hold back the other members"

    def reductions(self) -> list[Reduction]:
        return [Reduction(norms.squares, Scope.TREE, of="gradient")]

    def prepare(self, step: Step) -> Prepared:
        watched = {"norms": norms.norm(step.sums[0])}
        if (loss := step.extra.get("loss")) is not None:
            checks.check_scalar("loss", loss)
            watched["losses"] = replica_mean(jnp.asarray(loss, np.float32))
        state, veto = {}, jnp.asarray(False)
        for name, value in watched.items():
            values, count = self._history(name)
            x = jax.lax.stop_gradient(value).astype(np.float32)
            recent, seen, finite = step.read(values), step.read(count), jnp.isfinite(x)
            veto |= ~finite | is_spike(x, recent, seen, scalar(self.sigmas, x.dtype))
            state[values.name] = jnp.where(finite, jnp.append(x, recent[:-1]), recent)
            state[count.name] = jnp.minimum(seen + finite.astype(seen.dtype), self.window)
        return Prepared(state=state, veto=veto)

    def describe(self, setting: bool) -> dict[str, Any]:
        return {"note": "skip_spikes"}
