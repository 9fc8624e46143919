"""AdamW and its relatives, each a chain of the public transforms."""

from collections.abc import Iterable
from typing import Any

import jax

from adamw_jax._checks import Number, NumberOrSchedule
from adamw_jax._leaves.groups import Group, as_groups
from adamw_jax._leaves.masks import Mask
from adamw_jax._leaves.selectors import matrices
from adamw_jax._leaves.tree import PyTree
from adamw_jax._storage.formats import MomentsName
from adamw_jax._transforms.adam import DEFAULT_B2, scale_by_adam
from adamw_jax._transforms.chain import Transformation, chain
from adamw_jax._transforms.clip import clip_by_global_norm
from adamw_jax._transforms.decay import add_decayed_weights
from adamw_jax._transforms.lr import scale_by_lr
from adamw_jax._transforms.rounding import RoundingName


def adamw(
    learning_rate: NumberOrSchedule,
    b1: Number = 0.9,
    b2: Number = DEFAULT_B2,
    eps: Number = 1e-8,
    *,
    weight_decay: NumberOrSchedule = 0.1,
    mask: Mask = matrices,
    clip_norm: Number | None = None,
    skip_nonfinite: bool | None = None,
    groups: Iterable[Group] = (),
    moments: MomentsName = "float32",
    rounding: RoundingName = "stochastic",
    seed: Number = 0,
    nesterov: bool = False,
    amsgrad: bool = False,
    eps_root: Number = 0.0,
    mu_dtype: jax.typing.DTypeLike | None = None,
    specs: PyTree = None,
) -> Transformation:
    """Adam with decoupled weight decay (Loshchilov and Hutter, arXiv:1711.05101).

        m = b1*m + (1-b1)*g        m_hat = m / (1 - b1^t)
        v = b2*v + (1-b2)*g^2      v_hat = v / (1 - b2^t)
        p = p - lr * (m_hat / (sqrt(v_hat) + eps) + weight_decay * p)

    The defaults of `b2`, `weight_decay` and `mask` are those for transformers, not Optax's.
    To add `skip_spikes`, `clip_per_leaf`, `average_weights`, `track_norms` or a transformation
    from Optax, put both in a `chain`. To accumulate gradients, wrap the result in `accumulate`.

    Args:
        learning_rate: A number, or a schedule of the step, which counts from 0.
        weight_decay: A number or a schedule.
        mask: The leaves that decay: a selector, a `(path, leaf)` predicate, None for all, a tree
            of bools or a prefix of one, or a function from the parameters to such a tree.
        clip_norm: Clip the gradients to this global norm. Gradient release cannot do that, and
            takes `clip_per_leaf` instead.
        skip_nonfinite: Skip a step whose gradient is not finite, up to 100 in a row.
            By default it is on when `clip_norm` is set.
        groups: `Group`s with settings of their own. The first match wins.
        moments: "float32" (8 bytes a parameter), "bfloat16" (4), "packed16" (2) or "packed8" (1).
        rounding: For 16-bit weights: "stochastic", "compensated" (2 more bytes) or "nearest".
        seed: Of the stochastic rounding.
        nesterov: Nesterov momentum, as in `optax.nadamw`.
        amsgrad: Divide by the largest v so far, as in PyTorch.
        eps_root: Added to v_hat under the root, for derivatives through a step.
        mu_dtype: Store the first moment alone in bfloat16 or float16. A wider one changes nothing.
        specs: The parameters' `PartitionSpec`s, where they are local pieces under `pmap` or
            under `shard_map` with `check_vma=False`.
    """
    return _recipe(decoupled=True, **locals())


# The keywords are spelled out again, as `optax.inject_hyperparams` cannot pass on `**options`.
def adam(
    learning_rate: NumberOrSchedule,
    b1: Number = 0.9,
    b2: Number = DEFAULT_B2,
    eps: Number = 1e-8,
    *,
    clip_norm: Number | None = None,
    skip_nonfinite: bool | None = None,
    groups: Iterable[Group] = (),
    rounding: RoundingName = "stochastic",
    seed: Number = 0,
    specs: PyTree = None,
    moments: MomentsName = "float32",
    nesterov: bool = False,
    amsgrad: bool = False,
    eps_root: Number = 0.0,
    mu_dtype: jax.typing.DTypeLike | None = None,
) -> Transformation:
    """Adam with no decay. The arguments are those of `adamw`."""
    return adamw(weight_decay=0.0, **locals())


def adam_l2(
    learning_rate: NumberOrSchedule,
    b1: Number = 0.9,
    b2: Number = DEFAULT_B2,
    eps: Number = 1e-8,
    *,
    weight_decay: NumberOrSchedule = 0.1,
    mask: Mask = matrices,
    clip_norm: Number | None = None,
    skip_nonfinite: bool | None = None,
    groups: Iterable[Group] = (),
    rounding: RoundingName = "stochastic",
    seed: Number = 0,
    specs: PyTree = None,
    moments: MomentsName = "float32",
    nesterov: bool = False,
    amsgrad: bool = False,
    eps_root: Number = 0.0,
    mu_dtype: jax.typing.DTypeLike | None = None,
) -> Transformation:
    """Adam on the gradient `g + weight_decay * p`, as `torch.optim.Adam(weight_decay=...)` is.

    It is for reproducing old runs. The arguments are those of `adamw`.
    """
    return _recipe(decoupled=False, **locals())


def sgd(
    learning_rate: NumberOrSchedule,
    weight_decay: NumberOrSchedule = 0.0,
    *,
    decoupled: bool = True,
    mask: Mask = matrices,
    clip_norm: Number | None = None,
    skip_nonfinite: bool | None = None,
    groups: Iterable[Group] = (),
    rounding: RoundingName = "stochastic",
    seed: Number = 0,
    specs: PyTree = None,
) -> Transformation:
    """Plain gradient descent: `p = p - lr * (g + weight_decay * p)`.

    With no scaler between them, decay and an L2 penalty are the same, whatever `decoupled` is.
    The other arguments are those of `adamw`.
    """
    return _recipe(**locals())


def _recipe(
    learning_rate: NumberOrSchedule,
    decoupled: bool,
    weight_decay: NumberOrSchedule,
    mask: Mask,
    clip_norm: Number | None,
    skip_nonfinite: bool | None,
    groups: Iterable[Group],
    rounding: RoundingName,
    seed: Number,
    specs: PyTree,
    **adam_options: Any,
) -> Transformation:
    groups = as_groups(groups)
    guarded = clip_norm is not None or skip_nonfinite
    clip = [clip_by_global_norm(clip_norm, skip_nonfinite=skip_nonfinite)] if guarded else []
    scaler = [scale_by_adam(seed=seed, groups=groups, **adam_options)] if adam_options else []
    decay = add_decayed_weights(weight_decay, mask, groups=groups)
    return chain(
        *clip,
        *([*scaler, decay] if decoupled else [decay, *scaler]),
        scale_by_lr(learning_rate, rounding=rounding, seed=seed, groups=groups, specs=specs),
    )
