"""The usual learning-rate schedules for transformers."""

from collections.abc import Callable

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
    warmup, end = _checked(peak_lr, total_steps, warmup_steps, end_lr)

    def cosine(step: jax.Array) -> jax.Array:
        ramp, total, peak, floor = map(_float, (warmup, total_steps, peak_lr, end))
        left = jnp.clip((total - step) / jnp.maximum(total - ramp, 1), 0, 1)
        return floor + (peak - floor) * jnp.sin(jnp.pi / 2 * left) ** 2

    return _after_warmup(cosine, peak_lr, warmup)


def warmup_stable_decay(
    peak_lr: Number,
    total_steps: Number,
    *,
    warmup_steps: Number | None = None,
    decay_steps: Number | None = None,
    end_lr: Number | None = None,
) -> optax.Schedule:
    """Linear warm-up, then `peak_lr`, then a linear decay that ends at `total_steps`.

    Args:
        decay_steps: By default a tenth of `total_steps`, rounded up, if the warm-up leaves so many.

    The other arguments are those of `warmup_cosine`.
    """
    warmup, end = _checked(peak_lr, total_steps, warmup_steps, end_lr)
    if decay_steps is not None:
        _check_length("decay_steps", decay_steps, total_steps, warmup)

    def decay(step: jax.Array) -> jax.Array:
        ramp, total, peak, floor = map(_float, (warmup, total_steps, peak_lr, end))
        tenth = jnp.minimum(jnp.ceil(total / 10), total - ramp)
        length = jnp.maximum(tenth if decay_steps is None else _float(decay_steps), 1)
        # Over a length of 1, as Optax's schedule takes no traced one.
        return optax.linear_schedule(peak, floor, 1)(1 - (total - step) / length)  # type: ignore[return-value]

    return _after_warmup(decay, peak_lr, warmup)


def _after_warmup(
    rest: Callable[[jax.Array], jax.Array], peak_lr: Number, warmup: Number
) -> optax.Schedule:
    def schedule(count: Number) -> jax.Array:
        step, ramp, peak = map(_float, (count, warmup, peak_lr))
        return jnp.where(step < ramp, peak * (step + 1) / jnp.maximum(ramp, 1), rest(step))

    return schedule


def _float(x: Number) -> jax.Array:
    return jnp.asarray(x, jnp.result_type(float))


def _checked(
    peak_lr: Number, total_steps: Number, warmup_steps: Number | None, end_lr: Number | None
) -> tuple[Number, Number]:
    """The length of the warm-up and the last rate, with their defaults filled in."""
    checks.check_range("peak_lr", peak_lr)
    checks.check_range("total_steps", total_steps)
    if (total := known(total_steps)) is not None and total < 1:
        raise ValueError(f"total_steps={total_steps}: it must be at least 1.")
    warmup = -(-total_steps // 100) if warmup_steps is None else warmup_steps  # type: ignore[operator]
    end = peak_lr / 10 if end_lr is None else end_lr
    _check_length("warmup_steps", warmup, total_steps)
    checks.check_range("end_lr", end)
    return warmup, end


def _check_length(name: str, steps: Number, total_steps: Number, taken: Number = 0) -> None:
    checks.check_range(name, steps)
    length, total, warmup = known(steps), known(total_steps), known(taken) or 0
    if length is not None and total is not None and length + warmup > total:
        less = f" less the {taken} of warm-up" if warmup else ""
        raise ValueError(
            f"{name}={steps} is more than total_steps={total_steps}{less}. That is the length of "
            "the whole run, warm-up included."
        )
    if length is not None and 0 < length < 1:
        raise ValueError(f"{name}={steps}: it is a number of steps, not a fraction.")
