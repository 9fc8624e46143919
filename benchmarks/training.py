"""A whole training step, forward and backward pass included, beside the same step with Optax."""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import peers
from benchmarks.matrix import rows_of
from benchmarks.timing import Contender, looped, report
from examples import gpt

Job = tuple[Callable[[Any, Any], jax.Array], Any, jax.Array]


def _regression(layers: list[Any], shape: tuple[int, ...]) -> Job:
    model = nn.Sequential([x for layer in layers for x in (nn.tanh, layer)])
    inputs = jax.random.normal(jax.random.key(0), shape)
    params = jax.jit(model.init)(jax.random.key(1), inputs)
    return lambda p, x: jnp.mean((model.apply(p, x) - 1) ** 2), params, inputs


def _language(model: gpt.GPT, batch: int) -> Job:
    windows = np.random.default_rng(0).integers(model.vocab, size=(batch, 65))
    return functools.partial(gpt.loss, model), gpt.init(model, 0), jnp.asarray(windows)


JOBS: dict[str, Callable[[], Job]] = {
    "MLP, batch 32": lambda: _regression([nn.Dense(n) for n in (128, 128, 10)], (32, 784)),
    "CNN, batch 8": lambda: _regression(
        [nn.Conv(n, (3, 3), 2) for n in (64, 256, 512, 512)], (8, 32, 32, 3)
    ),
    "character GPT, 768 tokens": lambda: _language(gpt.GPT(65), 12),
    "GPT-2 124M, 64 tokens": lambda: _language(gpt.GPT(50257, 1024, 12, 12, 768, True), 1),
}


def contender(job: Job, tx: Any, way: Callable[[Any], peers.Update]) -> Contender:
    loss, params, batch = job
    step = jax.jit(lambda x, carry: way(tx)(jax.grad(loss)(carry[0], x), carry), donate_argnums=1)
    return looped(step, batch, (jax.tree.map(jnp.copy, params), tx.init(params)))


def main() -> None:
    rows = []
    for name, build in JOBS.items():
        job = build()
        for clip in (True, False):
            heat = {
                "optax": contender(job, peers.optax_tx(clip), peers.stock),
                "step": contender(job, peers.our_tx(clip), peers.fused),
                "update + apply_updates": contender(job, peers.our_tx(clip), peers.stock),
            }
            rows += rows_of(heat, 9, model=name, clip=clip)
    report("training", rows)


if __name__ == "__main__":
    main()
