"""The scalars of a state that are worth logging."""

import jax
import jax.numpy as jnp
import numpy as np

from adamw_jax._transforms.state import NOT_MEASURED, find_states
from adamw_jax._transforms.tree import PyTree, unboxed

_FIELDS = {
    "step": "count",
    "learning_rate": "last_lr",
    "grad_norm": "grad_norm",
    "skipped_steps": "skipped",
}


def metrics(state: PyTree) -> dict[str, jax.Array]:
    """Returns `step`, `learning_rate`, `grad_norm` and `skipped_steps`, as far as `state` has them.

    `step` counts the steps taken, and `learning_rate` is that of the last one. `grad_norm` is from
    before clipping, and NaN after a non-finite gradient. Where nothing measures the norm, it and
    `skipped_steps` are left out; under `jit`, where keys cannot depend on values, it is NaN.
    """
    states = find_states(state)
    if not states:
        raise TypeError(f"This {type(state).__name__} holds no state of an adamw_jax transform.")
    found: dict[str, jax.Array] = {}
    for node in states:
        values = {
            key: unboxed(getattr(node, field))
            for key, field in _FIELDS.items()
            if field in node._fields
        }
        if (norm := values.get("grad_norm")) is not None:
            values["grad_norm"] = jnp.where(norm < 0, np.nan, norm)
            if not isinstance(norm, jax.core.Tracer) and jnp.all(norm == NOT_MEASURED):
                del values["grad_norm"], values["skipped_steps"]
        found = values | found
    return found
