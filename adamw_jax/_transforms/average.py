"""`average_weights`: a moving average of the weights, and `get_average` to read it."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from adamw_jax import _checks as checks
from adamw_jax._backends import Arrays
from adamw_jax._checks import NumberOrSchedule
from adamw_jax._dtypes import is_16_bit, storage_dtype, wider, working_dtype
from adamw_jax._engine.stage import (
    Dtypes,
    Field,
    Phase,
    Result,
    Rule,
    Scope,
    Stage,
    Step,
    scalar,
    times,
)
from adamw_jax._engine.state import find_states
from adamw_jax._leaves.tree import PyTree, Tree, is_hole, merged
from adamw_jax._storage import floats
from adamw_jax._storage.noise import Noise, Quantity
from adamw_jax._transforms.chain import Transformation, alone

AVERAGE = Field("average", Scope.ELEMENT, start=lambda weight, master: master)


def average_weights(
    decay: NumberOrSchedule, *, dtype: jax.typing.DTypeLike = jnp.float32
) -> Transformation:
    """After each step, `average = decay * average + (1 - decay) * p`. It starts as the weights.

    It passes the update on unchanged. In `chain` it may stand anywhere, and in `optax.chain` last.

    Args:
        decay: A number or a schedule.
        dtype: float32, or bfloat16 or float16, which are rounded stochastically.
    """
    return alone(AverageWeights(decay=decay, dtype=dtype))


def get_average(state: PyTree, params: PyTree = None) -> PyTree:
    """The weights that `average_weights` keeps, whatever wraps it. Of several, the first one's.

    A leaf that is not trained has no average. It comes from `params` if you pass them.
    """
    trees = [node.average for node in find_states(state) if AVERAGE.name in node._fields]
    if not trees:
        raise TypeError("This state holds no average. Chain average_weights(decay) to keep one.")
    average = functools.reduce(merged, trees)
    if params is None:
        return average
    tree = Tree(params)
    found = tree.align(Tree(average), "the average", "Pass the parameters that were trained.")
    return tree.build(p if is_hole(x) else x for x, p in zip(found, tree.leaves, strict=True))


def average(
    new_weight: jax.Array, state: Arrays, noise: Noise, one_minus_decay: jax.Array
) -> Result:
    stored = state[AVERAGE.name]
    old = stored.astype(wider(working_dtype(stored.dtype), new_weight.dtype))
    new = old + times(one_minus_decay, new_weight.astype(old.dtype) - old)
    if is_16_bit(stored.dtype):
        new = floats.stochastic(new, stored.dtype, noise(Quantity.AVERAGE))
    return Result(state={AVERAGE.name: new})


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class AverageWeights(Stage):
    phase = Phase.NEW_WEIGHT

    decay: NumberOrSchedule
    dtype: Any

    def __post_init__(self) -> None:
        if not callable(self.decay):
            checks.check_precise("decay", self.decay, 1)
        checks.check_dtype("dtype", self.dtype, ("float32", "bfloat16", "float16"))

    def fields(self) -> list[Field]:
        return [AVERAGE]

    def slots(self, setting: bool, dtype: np.dtype) -> dict[str, Field]:
        return {AVERAGE.name: AVERAGE._replace(dtype=storage_dtype(self.dtype, dtype))}

    def rules(self, setting: bool, step: Step, dtypes: Dtypes) -> list[Rule]:
        decay = step.rate(self.decay, dtypes.scalar) if callable(self.decay) else self.decay
        return [Rule(average, {"one_minus_decay": scalar(1 - decay, dtypes.scalar)})]

    def describe(self, setting: bool) -> dict[str, Any]:
        return {"note": f"average in {jnp.dtype(self.dtype)}"}
