"""The public transforms."""

from collections.abc import Iterable
from typing import TypeAlias

import jax
import optax

from adamw_jax._checks import Number, NumberOrSchedule
from adamw_jax._engine.chain import Chain, Member
from adamw_jax._engine.stage import Stage
from adamw_jax._leaves.groups import Group, as_groups
from adamw_jax._leaves.masks import Mask, as_selector
from adamw_jax._leaves.selectors import matrices
from adamw_jax._leaves.tree import PyTree
from adamw_jax._storage.formats import MomentsName
from adamw_jax._transforms.adam import Adam
from adamw_jax._transforms.clip import Clip
from adamw_jax._transforms.decay import Decay
from adamw_jax._transforms.lr import LearningRate
from adamw_jax._transforms.rounding import Rounding, RoundingName

Transformation: TypeAlias = optax.GradientTransformationExtraArgs


def scale_by_adam(
    b1: Number = 0.9,
    b2: Number = 0.95,
    eps: Number = 1e-8,
    *,
    eps_root: Number = 0.0,
    mu_dtype: jax.typing.DTypeLike | None = None,
    nesterov: bool = False,
    amsgrad: bool = False,
    moments: MomentsName = "float32",
    seed: Number = 0,
    groups: Iterable[Group] = (),
    specs: PyTree = None,
) -> Transformation:
    """Turns a gradient g into Adam's direction, in float32 or wider. For t = 1, 2, ...:

        m = b1*m + (1-b1)*g        m_hat = m / (1 - b1^t)
        v = b2*v + (1-b2)*g^2      v_hat = v / (1 - b2^t)
        update = m_hat / (sqrt(v_hat + eps_root) + eps)

    The arguments are those of `adamw`.
    """
    return _alone(
        Adam(
            b1=b1,
            b2=b2,
            eps=eps,
            eps_root=eps_root,
            mu_dtype=mu_dtype,
            nesterov=nesterov,
            amsgrad=amsgrad,
            moments=moments,
            seed=seed,
            groups=as_groups(groups),
            specs=specs,
        )
    )


def add_decayed_weights(
    weight_decay: NumberOrSchedule = 0.1, mask: Mask = matrices, *, groups: Iterable[Group] = ()
) -> Transformation:
    """Adds `weight_decay * p` to the update of each leaf that `mask` selects, in float32 or wider.

    After `scale_by_adam` that is AdamW's decoupled decay. Before it, it is an L2 penalty.
    """
    selector = as_selector(mask, injected=isinstance(weight_decay, jax.Array))
    return _alone(Decay(weight_decay=weight_decay, mask=selector, groups=as_groups(groups)))


def scale_by_lr(
    learning_rate: NumberOrSchedule,
    *,
    rounding: RoundingName = "stochastic",
    seed: Number = 0,
    groups: Iterable[Group] = (),
    specs: PyTree = None,
) -> Transformation:
    """Multiplies the update by `-learning_rate`, and returns it in the parameter's dtype.

    For a 16-bit weight it rounds the step, so nothing may scale the update after it. `chain` sees
    to that; in `optax.chain`, put it last. The arguments are those of `adamw`.
    """
    return _alone(
        LearningRate(learning_rate=learning_rate, groups=as_groups(groups)),
        Rounding(rounding=rounding, seed=seed, specs=specs),
    )


def clip_by_global_norm(
    max_norm: Number | None,
    *,
    skip_nonfinite: bool | None = None,
    groups: Iterable[Group] = (),
    specs: PyTree = None,
) -> Transformation:
    """Scales the update by `min(1, max_norm / norm)`, where the norm is over all trained leaves.

    In `chain`, a step whose norm is not finite is also skipped, unless `skip_nonfinite=False`.
    With `max_norm=None` it measures the norm and does not clip.
    """
    skip = max_norm is not None if skip_nonfinite is None else skip_nonfinite
    return _alone(
        Clip(max_norm=max_norm, skip_nonfinite=skip, groups=as_groups(groups), specs=specs)
    )


def chain(*transforms: optax.GradientTransformation) -> Transformation:
    """Applies any Optax transformations in order, as `optax.chain` does, with three differences.

    Neighbouring transforms of this package run as one pass over memory, and share one `count`.
    A skipped step holds back every member. And `scale_by_lr`'s rounding waits until after the
    last member, so that one may still scale the step.
    """
    members: list[Member] = []
    for position, tx in enumerate(transforms):
        if not (hasattr(tx, "init") and hasattr(tx, "update")):
            raise TypeError(
                f"Argument {position} of chain is {tx!r}, not an Optax transformation. Pass "
                "each as its own argument, and call its factory: chain(scale_by_adam(), ...)."
            )
        ours = Chain.of(tx)
        # A second Adam would claim the same fields, so it keeps a state of its own.
        if ours and not (ours.has(Adam) and any(isinstance(m, Adam) for m in members)):
            members += ours.members
        else:
            members.append(optax.with_extra_args_support(tx))
    return Chain(members, whole=True).transformation()


def _alone(*stages: Stage) -> Transformation:
    return Chain(stages, whole=False).transformation()
