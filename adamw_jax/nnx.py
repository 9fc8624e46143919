"""Flax NNX's `Optimizer`, with the fused step."""

from typing import Any

from flax import nnx

from adamw_jax._training.step import step


class Optimizer[M](nnx.Optimizer[M]):
    """`flax.nnx.Optimizer`, whose `update` calls `adamw_jax.step`, and so returns no updates."""

    def update(self, model: M, grads: Any, /, **extra: Any) -> None:
        params, grads = (nnx.state(x, self.wrt, graph=self.graph) for x in (model, grads))
        grads, opt_state, params, extra = nnx.as_pure((grads, self.opt_state, params, extra))
        params, opt_state = step(self.tx, grads, opt_state, params, **extra)
        nnx.update(model, params)
        nnx.update(self.opt_state, nnx.state(opt_state, graph=self.graph))
        self.step[...] += 1
