"""Fits a sine with Flax NNX, in bfloat16 weights and 2 bytes of state a parameter."""

import functools

import jax
import jax.numpy as jnp
from flax import nnx

import adamw_jax as aj
from adamw_jax.nnx import Optimizer

x = jnp.linspace(-3, 3, 256)[:, None]
linear = functools.partial(nnx.Linear, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
model = nnx.Sequential(linear(1, 64), nnx.tanh, linear(64, 1))
tx = aj.adamw(aj.warmup_cosine(3e-2, total_steps=1000), clip_norm=1.0, moments="packed16")
optimizer = Optimizer(model, tx, wrt=nnx.Param)


@nnx.jit(donate_argnums=(0, 1))
def train_step(model: nnx.Module, optimizer: Optimizer, x: jax.Array, y: jax.Array) -> jax.Array:
    loss, grads = nnx.value_and_grad(lambda model: jnp.mean((model(x) - y) ** 2))(model)
    optimizer.update(model, grads)
    return loss


for _ in range(1000):
    loss = train_step(model, optimizer, x, jnp.sin(x))
print(f"loss {loss:.5f}")
