"""Validation loss of each storage format, beside Optax in float32 and in bfloat16.

`pretrain` trains a character GPT at nanoGPT's CPU settings, and `finetune` tunes distilgpt2.
Each finished run is kept in `out/runs`, so the command can be stopped, resumed or run in parts.
"""

import argparse
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import matplotlib.pyplot as plt
import numpy as np
import optax

import adamw_jax as aj
from benchmarks import peers
from benchmarks.timing import report
from examples import corpus, gpt, pretrained

# The library, the weights' dtype and the moments' format.
RECIPES = {
    "float32": ("adamw_jax", "float32", "float32"),
    "bf16+float32": ("adamw_jax", "bfloat16", "float32"),
    "bf16+bf16": ("adamw_jax", "bfloat16", "bfloat16"),
    "bf16+packed16": ("adamw_jax", "bfloat16", "packed16"),
    "optax-bf16": ("optax", "bfloat16", None),
    "optax-float32": ("optax", "float32", None),
}


class Task(NamedTuple):
    model: gpt.GPT
    init: Callable[[int, str], Any]
    train: np.ndarray
    held_out: np.ndarray
    batch: int
    schedule: optax.Schedule
    checkpoints: tuple[int, ...]


def pretrain(text: str) -> Task:
    alphabet, tokens = corpus.characters(text)
    model = gpt.GPT(len(alphabet))
    schedule = aj.warmup_cosine(1e-3, 2000, warmup_steps=100)
    data = corpus.split(tokens, model.context)
    return Task(model, lambda *a: gpt.init(model, *a), *data, 12, schedule, (1000, 1500, 2000))


def finetune(text: str) -> Task:
    folder = pretrained.fetch("distilbert/distilgpt2")
    model = gpt.from_config(pretrained.config(folder, gpt.SUPPORTED))
    train, held_out = corpus.split(np.array(pretrained.tokenizer(folder).encode(text).ids), 128)

    def init(seed: int, dtype: str) -> Any:
        return gpt.load(model, pretrained.reader(folder), dtype)

    schedule = aj.warmup_cosine(2e-5, 100)
    return Task(model, init, train, held_out[::8][:32], 2, schedule, (0, 30, 100))


def train(task: Task, recipe: str, b2: float, seed: int) -> list[float]:
    library, dtype, moments = RECIPES[recipe]
    if library == "optax":
        adamw = optax.adamw(task.schedule, b2=b2, weight_decay=0.1, mask=aj.matrices.tree)
        tx = optax.chain(optax.clip_by_global_norm(1.0), adamw)
    else:
        tx = aj.adamw(task.schedule, b2=b2, clip_norm=1.0, moments=moments, seed=seed)
    update = peers.stock(tx) if library == "optax" else peers.fused(tx)

    @jax.jit(donate_argnums=0)
    def train_step(carry: Any, windows: jax.Array) -> Any:
        return update(jax.grad(gpt.loss, argnums=1)(task.model, carry[0], windows), carry)

    params = task.init(seed, dtype)
    carry, losses, context = (params, tx.init(params)), [], task.held_out.shape[1] - 1
    for start, end in zip((0, *task.checkpoints), task.checkpoints, strict=False):
        for step in range(start, end):
            carry = train_step(carry, corpus.batch(task.train, task.batch, context, seed, step))
        losses.append(gpt.evaluate(task.model, carry[0], task.held_out, 2 * task.batch))
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=["pretrain", "finetune"])
    parser.add_argument("--text", type=Path, required=True, help="Tiny Shakespeare")
    parser.add_argument("--b2", type=float, nargs="+", default=[0.95, 0.999])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=list(RECIPES)[:5])
    args = parser.parse_args()
    task = {"pretrain": pretrain, "finetune": finetune}[args.task](corpus.read(args.text))

    Path("out/runs").mkdir(parents=True, exist_ok=True)
    _, axes = plt.subplots(
        1, len(args.b2), figsize=(5 * len(args.b2), 3.6), squeeze=False, layout="constrained"
    )
    rows = []
    for b2, axis in zip(args.b2, axes[0], strict=True):
        for recipe in args.recipes:
            curves = []
            for seed in args.seeds:
                saved = Path(f"out/runs/{args.task}-{args.text.stem}-{recipe}-{b2}-{seed}.json")
                if not saved.exists():
                    saved.write_text(json.dumps(train(task, recipe, b2, seed)))
                curves.append(json.loads(saved.read_text()))
            mean = np.mean(curves, axis=0)
            finals = ", ".join(f"{curve[-1]:.4f}" for curve in curves)
            rows.append({"b2": b2, "recipe": recipe, "by seed": finals, "mean": f"{mean[-1]:.4f}"})
            if task.checkpoints[0] == 0:
                rows[-1]["before"] = f"{mean[0]:.4f}"
            axis.plot(task.checkpoints, mean, "x--" if "optax" in recipe else ".-", label=recipe)
        axis.set(title=f"{args.task}, b2={b2}", xlabel="step", ylabel="validation loss")
        axis.legend()
    plt.savefig(f"out/quality-{args.task}.png", dpi=110, bbox_inches="tight")
    report(f"quality-{args.task}", rows)


if __name__ == "__main__":
    main()
