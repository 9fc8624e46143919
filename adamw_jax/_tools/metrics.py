"""The scalars of a state that are worth logging."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from adamw_jax._engine.state import NOT_MEASURED, find_states
from adamw_jax._leaves.tree import PyTree, unboxed
from adamw_jax._storage.formats import formats_in


def metrics(state: PyTree) -> dict[str, jax.Array]:
    """Returns `step`, `learning_rate`, `grad_norm` and `skipped_steps`, as far as `state` has them.

    `step` counts the steps taken, and `learning_rate` is that of the last one. `grad_norm` is from
    before clipping, and NaN after a non-finite gradient. Where nothing measures the norm, it and
    `skipped_steps` are left out; under `jit`, where keys cannot depend on values, it is NaN.
    """
    states = find_states(state)
    if not states:
        raise TypeError(f"This {type(state).__name__} holds no state of an adamw_jax transform.")
    # A chain around a wrapped Adam has a count and a norm of its own, which say less.
    states.sort(key=lambda node: not formats_in(node))

    def values(field: str) -> list[jax.Array]:
        return [unboxed(getattr(node, field)) for node in states if field in node._fields]

    found = {"step": values("count")[0]}
    if rates := values("last_lr"):
        found["learning_rate"] = rates[0]
    if norms := values("grad_norm"):
        norm = functools.reduce(lambda a, b: jnp.where(a == NOT_MEASURED, b, a), norms)
        if isinstance(norm, jax.core.Tracer) or jnp.any(norm != NOT_MEASURED):
            found["grad_norm"] = jnp.where(norm < 0, np.nan, norm)
            if skips := values("skipped"):
                found["skipped_steps"] = functools.reduce(jnp.maximum, skips)
    return found
