"""Flax Linen's `TrainState`, with the fused step."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

from flax.linen.fp8_ops import OVERWRITE_WITH_GRADIENT
from flax.training import train_state

from adamw_jax._training.step import step


class TrainState(train_state.TrainState):
    """`flax.training.train_state.TrainState`, whose `apply_gradients` calls `adamw_jax.step`."""

    def apply_gradients(self, *, grads: Any, **kwargs: Any) -> Self:
        """Keywords that name a field replace it, as in Flax. The others go to the optimizer."""
        fields = {field.name for field in dataclasses.fields(self)}
        extra = {name: kwargs.pop(name) for name in kwargs.keys() - fields}
        if isinstance(grads, Mapping) and OVERWRITE_WITH_GRADIENT in grads:  # Flax's FP8 scales.
            trained, opt_state = step(
                self.tx, grads["params"], self.opt_state, self.params["params"], **extra
            )
            params = {"params": trained, OVERWRITE_WITH_GRADIENT: grads[OVERWRITE_WITH_GRADIENT]}
        else:
            params, opt_state = step(self.tx, grads, self.opt_state, self.params, **extra)
        return self.replace(step=self.step + 1, params=params, opt_state=opt_state, **kwargs)
