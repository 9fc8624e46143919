"""Plots how much a weight shrinks against the size of its gradients, for decay and for L2.

Twin weights start at +1 and -1 and see the same gradients. Whatever brings them closer is the
regulariser's doing, so half their distance is the factor by which it shrank them.
"""

from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import optax

import adamw_jax as aj

LR, DECAY, STEPS = 1e-3, 0.1, 1000
sizes = jnp.logspace(-1, 2, 25)
twins = jnp.stack([jnp.ones_like(sizes), -jnp.ones_like(sizes)])
grads = (-1.0) ** jnp.arange(STEPS)[:, None, None] * jnp.stack([sizes, sizes])[None]


def shrinkage(tx: optax.GradientTransformation) -> jax.Array:
    def train_step(carry: tuple, grad: jax.Array) -> tuple:
        params, state = carry
        return aj.step(tx, grad, state, params), None

    (params, _), _ = jax.lax.scan(train_step, (twins, tx.init(twins)), grads)
    return 100 * (1 - (params[0] - params[1]) / 2)


plt.figure(figsize=(6, 3.8))
for label, tx, style in [
    ("AdamW", aj.adamw(LR, weight_decay=DECAY), "-"),
    ("Adam with L2", aj.adam_l2(LR, weight_decay=DECAY), "-"),
    ("SGD, with L2 or with decay", aj.sgd(LR, DECAY), "k:"),
]:
    percent = shrinkage(tx)
    plt.loglog(sizes, percent, style, label=label)
    print(f"{label}: {percent[8]:.2f}% at gradients of 1, and {percent[16]:.2f}% at 10")
plt.gca().set(xlabel="size of the weight's gradients", ylabel=f"shrinkage in {STEPS} steps, %")
plt.legend()
Path("out").mkdir(exist_ok=True)
plt.savefig("out/decay_vs_l2.png", dpi=110, bbox_inches="tight")
print("The plot is in out/decay_vs_l2.png")
