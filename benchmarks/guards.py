"""Validation loss of the character GPT under each guard against spikes, and in a foreign chain.

In a spiked run one batch in 100 is random tokens, and its gradient is multiplied by 100.
"""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

import adamw_jax as aj
from adamw_jax.linen import TrainState
from benchmarks.timing import report
from examples import corpus, gpt

STEPS, BATCH = 2000, 12
SCHEDULE = aj.warmup_cosine(1e-3, STEPS, warmup_steps=100)
OPTIMIZERS: dict[str, Callable[[], optax.GradientTransformation]] = {
    "unguarded": lambda: aj.adamw(SCHEDULE),
    "clip_norm": lambda: aj.adamw(SCHEDULE, clip_norm=1.0),
    "skip_spikes": lambda: aj.chain(aj.skip_spikes(), aj.adamw(SCHEDULE, clip_norm=1.0)),
    "clip_per_leaf": lambda: aj.chain(aj.clip_per_leaf(), aj.adamw(SCHEDULE)),
    "scaled": lambda: optax.chain(aj.adamw(SCHEDULE, clip_norm=1.0), optax.scale(0.6)),
}
RUNS = [
    *(f"{name}/clean/float32" for name in ("clip_norm", "clip_per_leaf")),
    *(
        f"{name}/spiked/float32"
        for name in ("clip_per_leaf", "skip_spikes", "clip_norm", "unguarded")
    ),
    *(f"scaled/clean/{dtype}" for dtype in ("float32", "bfloat16")),
]


def train(text: str, run: str, seed: int) -> dict[str, Any]:
    name, data, dtype = run.split("/")
    alphabet, tokens = corpus.characters(text)
    model = gpt.GPT(len(alphabet))
    train_tokens, held_out = corpus.split(tokens, model.context)
    state = TrainState.create(
        apply_fn=None, params=gpt.init(model, seed, dtype), tx=OPTIMIZERS[name]()
    )

    @jax.jit(donate_argnums=0)
    def train_step(state: TrainState, windows: jax.Array, factor: float) -> TrainState:
        grads = jax.grad(lambda p: factor * gpt.loss(model, p, windows))(state.params)
        return state.apply_gradients(grads=grads)

    rng = np.random.default_rng(seed)
    for step in range(STEPS):
        windows, factor = corpus.batch(train_tokens, BATCH, model.context, seed, step), 1.0
        if data == "spiked" and step % 100 == 75:
            windows, factor = (
                rng.integers(len(alphabet), size=windows.shape, dtype=windows.dtype),
                100.0,
            )
        state = train_step(state, windows, factor)
    loss = gpt.evaluate(model, state.params, held_out)
    skipped = int(aj.metrics(state.opt_state).get("skipped_steps", 0))
    print(run, f"{loss:.4f}", flush=True)
    return {"optimizer": name, "data": data, "weights": dtype, "loss": loss, "skipped": skipped}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, required=True, help="Tiny Shakespeare")
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=RUNS)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    text = corpus.read(args.text)
    report("guards", [train(text, run, args.seed) for run in args.runs], seed=args.seed)


if __name__ == "__main__":
    main()
