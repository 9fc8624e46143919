"""The global gradient norm, clipping by it, and the verdict on a non-finite step."""

import collections
import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from adamw_jax import _checks as checks
from adamw_jax._backends import Arrays, Position, sum_leaves
from adamw_jax._checks import Number
from adamw_jax._dtypes import dtype_of, real_dtype, working_dtype
from adamw_jax._engine.stage import Bound, Stage, Step, scalar, scale
from adamw_jax._leaves.groups import Group
from adamw_jax._leaves.tree import Tree

MAX_SKIPS_IN_A_ROW = 100
"""After these the NaN is let through, so that a dead run shows in its loss instead of idling."""
_SHRINK = 2.0**-80


def _squares(scalars: object, x: Arrays, at: Position) -> Arrays:
    """A second sum, of shrunken values, serves where a finite gradient's square overflows."""
    g = x["g"].astype(working_dtype(x["g"].dtype))
    parts = (g.real, g.imag) if jnp.iscomplexobj(g) else (g,)
    plain, shrunk = (
        sum((y * y for y in ys[1:]), ys[0] * ys[0]) for ys in (parts, [y * _SHRINK for y in parts])
    )
    return {"plain": plain, "shrunk": shrunk}


def global_norm(leaves: Sequence[jax.Array], shard_axes: Sequence[tuple[str, ...]]) -> jax.Array:
    """The norm of all leaves. Local pieces are summed over their axes, and replicas count once."""
    batches = collections.defaultdict(list)
    for g, axes in zip(leaves, shard_axes, strict=True):
        batches[dtype_of(g), axes].append({"g": g})
    dtype = max((real_dtype(d) for d, _ in batches), default=np.dtype(np.float32))
    plain = shrunk = jnp.zeros((), dtype)
    for (_, axes), batch in batches.items():
        sums = sum_leaves(_squares, batch)
        sums = jax.lax.psum(sums, axes) if axes else sums
        plain, shrunk = plain + sums["plain"].astype(dtype), shrunk + sums["shrunk"].astype(dtype)
    fits = plain < np.inf
    squared = jnp.where(fits, plain, shrunk)
    zero = squared == 0  # Where the root's slope would be infinite.
    root = jnp.where(zero, 0, jnp.sqrt(jnp.where(zero, 1, squared)))
    # The division goes last: XLA would copy a cheaper tail, sums and all, into each leaf's pass.
    return root / jnp.where(fits, 1, jnp.asarray(_SHRINK, dtype))


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Clip(Stage):
    max_norm: Number | None
    skip_nonfinite: bool

    def __post_init__(self) -> None:
        if self.max_norm is not None:
            checks.check_range("clip_norm (max_norm)", self.max_norm, None)
            if checks.known(self.max_norm) == 0:
                raise ValueError(
                    "clip_norm (max_norm)=0 would zero every gradient. To not clip, pass None."
                )

    def choose(self, tree: Tree, groups: Sequence[Group | None]) -> list[bool | None]:
        return [None if self.max_norm is None else True] * len(groups)

    def measure(self, norm: jax.Array, step: Step) -> None:
        if self.max_norm is not None:
            limit = scalar(self.max_norm, norm.dtype)
            over = norm > limit
            factor = jnp.where(over, limit, 1) / jnp.where(over, norm, 1)
            step.clip_factors[self] = jnp.where(jnp.isfinite(norm), factor, np.nan)

    def bind(
        self, choice: bool, step: Step, dtype: np.dtype, shard_axes: tuple[str, ...]
    ) -> list[Bound]:
        return [(scale, {"factor": step.clip_factors[self].astype(dtype)})]
