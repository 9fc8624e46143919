"""The usual learning-rate schedule for transformers."""

import jax
import jax.numpy as jnp
import optax

from adamw_jax import _checks as checks
from adamw_jax._checks import Number, known


def warmup_cosine(
    peak_lr: Number,
    total_steps: Number,
    *,
    warmup_steps: Number | None = None,
    end_lr: Number | None = None,
) -> optax.Schedule:
    """Linear warm-up, then cosine decay, then a constant.

    The first step has the rate `peak_lr / warmup_steps`, not 0, so that it is not wasted.

    Args:
        total_steps: The length of the whole run, warm-up included.
        warmup_steps: By default 1% of `total_steps`, rounded up.
        end_lr: The rate from `total_steps` on. By default a tenth of the peak.
    """
    checks.check_range("peak_lr", peak_lr)
    checks.check_range("total_steps", total_steps)
    warmup = -(-total_steps // 100) if warmup_steps is None else warmup_steps  # type: ignore[operator]
    end = peak_lr / 10 if end_lr is None else end_lr
    checks.check_range("warmup_steps", warmup)
    checks.check_range("end_lr", end)
    known_total, known_warmup = known(total_steps), known(warmup)
    if known_total is not None and known_total < 1:
        raise ValueError(f"total_steps={total_steps}: it must be at least 1.")
    if known_total is not None and known_warmup is not None and known_warmup > known_total:
        raise ValueError(
            f"warmup_steps={warmup} is more than total_steps={total_steps}, which is the length "
            "of the whole run, warm-up included."
        )
    if known_warmup is not None and 0 < known_warmup < 1:
        raise ValueError(f"warmup_steps={warmup}: it is a number of steps, not a fraction.")

    def schedule(count: Number) -> jax.Array:
        step, ramp, total, peak, floor = (
            jnp.asarray(x, jnp.result_type(float))
            for x in (count, warmup, total_steps, peak_lr, end)
        )
        left = jnp.clip((total - step) / jnp.maximum(total - ramp, 1), 0, 1)
        cosine = floor + (peak - floor) * jnp.sin(jnp.pi / 2 * left) ** 2
        return jnp.where(step < ramp, peak * (step + 1) / jnp.maximum(ramp, 1), cosine)

    return schedule
