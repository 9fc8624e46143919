"""Fits a sine with Flax Linen. Only two lines differ from a script that uses Optax."""

import flax.linen as nn
import jax
import jax.numpy as jnp

import adamw_jax as aj
from adamw_jax.linen import TrainState

x = jnp.linspace(-3, 3, 256)[:, None]
model = nn.Sequential([nn.Dense(64), nn.tanh, nn.Dense(1)])
tx = aj.adamw(aj.warmup_cosine(3e-2, total_steps=1000), clip_norm=1.0)
state = TrainState.create(apply_fn=model.apply, params=model.init(jax.random.key(0), x), tx=tx)


@jax.jit(donate_argnums=0)
def train_step(state: TrainState, x: jax.Array, y: jax.Array) -> tuple[TrainState, jax.Array]:
    def loss_fn(params: dict) -> jax.Array:
        return jnp.mean((state.apply_fn(params, x) - y) ** 2)

    loss, grads = jax.value_and_grad(loss_fn)(state.params)
    return state.apply_gradients(grads=grads), loss


for _ in range(1000):
    state, loss = train_step(state, x, jnp.sin(x))
print(f"loss {loss:.5f}")
