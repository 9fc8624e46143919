"""A whole training step, forward and backward pass included, beside the same step with Optax."""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

import adamw_jax as aj
from benchmarks import peers, whole_run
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


def contender(job: Job, tx: Any, update: peers.Update) -> Contender:
    _, params, batch = job
    carry = jax.tree.map(jnp.copy, params), tx.init(params)
    return looped(jax.jit(update, donate_argnums=1), batch, carry)


def by_hand(job: Job, tx: Any, way: Callable[[Any], peers.Update]) -> Contender:
    return contender(job, tx, lambda x, carry: way(tx)(jax.grad(job[0])(carry[0], x), carry))


def whole(job: Job, tx: Any, microbatches: int = 1) -> Contender:
    def update(batch: Any, carry: Any) -> Any:
        return aj.train_step(tx, job[0], carry[1], carry[0], batch, microbatches=microbatches)[:2]

    return contender(job, tx, update)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    rows = []
    for name in args.models:
        job = JOBS[name]()
        for clip in (True, False):
            ours, theirs = peers.our_tx(clip), peers.optax_tx(clip)
            heat = {
                "optax": by_hand(job, theirs, peers.stock),
                "step": by_hand(job, ours, peers.fused),
                "update + apply_updates": by_hand(job, ours, peers.stock),
                "train_step": whole(job, ours),
            }
            rows += rows_of(heat, args.rounds, model=name, clip=clip)
            if clip and len(job[2]) % 4 == 0:
                heat = {
                    "optax": contender(job, theirs, whole_run.microbatched(job[0], theirs, 4)),
                    "4 micro-batches": whole(job, ours, 4),
                }
                rows += rows_of(heat, args.rounds, model=name, clip=clip)
    report("training", rows)


if __name__ == "__main__":
    main()
