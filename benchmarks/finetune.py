"""Checks `examples/finetune_llama.py` on a real model.

`logits` compares the model, and a folder that it saved, with Transformers. `memory` and `speed`
compare a step with release and without. `quality` compares the leanest recipe with plain Optax.
"""

import argparse
import dataclasses
import functools
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

import adamw_jax as aj
from benchmarks.timing import report, tree_bytes
from examples import corpus, llama, pretrained

ROOT = Path(__file__).parent.parent
BATCH, CONTEXT, LR = 2, 128, 1e-4  # The example's defaults.
Rows = list[dict[str, Any]]


@dataclasses.dataclass
class Task:
    name: str
    text: Path
    steps: int

    def __post_init__(self) -> None:
        self.folder = pretrained.fetch(self.name)
        self.model = llama.from_config(pretrained.config(self.folder, llama.SUPPORTED))
        tokens = pretrained.encode(pretrained.tokenizer(self.folder), corpus.read(self.text))
        self.train, held_out = corpus.split(tokens, CONTEXT)
        self.held_out = held_out[:16]

    def load(self, dtype: str, folder: Path | None = None) -> tuple[llama.Llama, llama.Params]:
        """The model with both its weights and its arithmetic in `dtype`."""
        model = dataclasses.replace(self.model, dtype=dtype)
        return model, llama.load(model, pretrained.reader(folder or self.folder), dtype)

    def run_example(self, *options: str) -> tuple[str, int]:
        """What the example prints, and its peak resident bytes."""
        command = [sys.executable, str(ROOT / "examples/finetune_llama.py"), *options]
        command += [f"--model={self.name}", f"--text={self.text}"]
        env = os.environ | {"PYTHONPATH": str(ROOT)}
        with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as process:
            output = process.stdout.read()
            _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"error: {' '.join(command)} failed")
        return output, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def lean_step(task: Task, release: bool) -> tuple[Any, Callable[..., Any]]:
    """The example's optimizer and step."""
    schedule = aj.warmup_cosine(LR, task.steps)
    tx = aj.chain(aj.clip_per_leaf(stack="layers"), aj.adamw(schedule, moments="packed16"))
    loss_fn = aj.layered(task.model.embed, task.model.block, task.model.head, stack="layers")
    return tx, functools.partial(aj.train_step, tx, loss_fn, release=release, donate=True)


def logits(task: Task) -> Rows:
    import torch
    import transformers

    def theirs(folder: Path, dtype: str) -> np.ndarray:
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
        with torch.no_grad():
            return model(torch.tensor(windows[:, :-1])).logits.float().numpy()

    rows, windows = [], task.held_out[:1]
    with tempfile.TemporaryDirectory() as tuned:
        task.run_example("--lora=8", "--lr=1e-3", "--steps=5", "--release", f"--save={tuned}")
        for weights, folder in ("pretrained", task.folder), ("LoRA, merged", Path(tuned)):
            expected = theirs(folder, "float32")
            found = {
                "ours in float32": llama.logits(*task.load("float32", folder), windows),
                "ours in bfloat16": llama.logits(*task.load("bfloat16", folder), windows),
                "Transformers in bfloat16": theirs(folder, "bfloat16"),
            }
            for name, scores in found.items():
                error = np.abs(scores - expected)
                loss = optax.softmax_cross_entropy_with_integer_labels(scores, windows[:, 1:])
                row = {"weights": weights, "model": name, "loss": float(loss.mean())}
                rows.append(row | {"mean error": float(error.mean()), "most": float(error.max())})
    return rows


def memory(task: Task) -> Rows:
    gradient = tree_bytes(llama.shapes(task.model, "bfloat16")["layers"])
    rows, peaks = [], []
    for options in [], ["--release"]:
        output, peak = task.run_example("--steps=3", *options)
        peaks.append(peak)
        rows.append(
            {
                "release": bool(options),
                "bytes a parameter, as printed": float(re.search(r"needs (\S+)", output)[1]),
                "peak resident MB": round(peak / 1e6),
                "saving, % of the stack's gradient": round(100 * (peaks[0] - peak) / gradient),
            }
        )
    return rows


def speed(task: Task) -> Rows:
    """The two steps take turns on one run, so that noise hits both alike."""
    (tx, whole), (_, released) = lean_step(task, False), lean_step(task, True)
    _, params = task.load("bfloat16")
    state, samples = tx.init(params), []
    for step in range(16):
        windows = corpus.batch(task.train, BATCH, CONTEXT, 0, step)
        wall, cpu = time.perf_counter(), time.process_time()
        result = (released if step % 2 else whole)(state, params, windows)
        params, state, _ = jax.block_until_ready(result)
        samples.append((time.perf_counter() - wall, time.process_time() - cpu))
    medians = np.median(np.reshape(samples, (-1, 2, 2))[1:], axis=0)  # The first turn compiles.
    return [
        {"release": release, "seconds": wall, "CPU seconds": cpu}
        for release, (wall, cpu) in zip((False, True), medians.tolist(), strict=True)
    ]


def optax_step(task: Task) -> tuple[Any, Callable[..., Any]]:
    """Plain Optax in float32, with the same rate, betas, decay and mask."""
    model = dataclasses.replace(task.model, dtype="float32")
    schedule = aj.warmup_cosine(LR, task.steps)
    adamw = optax.adamw(schedule, b2=0.95, weight_decay=0.1, mask=aj.matrices.tree)
    tx = optax.chain(optax.clip_by_global_norm(1.0), adamw)

    @jax.jit(donate_argnums=(0, 1))
    def step(state: Any, params: Any, windows: jax.Array) -> Any:
        loss, grads = jax.value_and_grad(llama.loss, argnums=1)(model, params, windows)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, loss

    return tx, step


def quality(task: Task) -> Rows:
    """Both recipes see the same batches, and both are scored in float32."""
    judge, params = task.load("float32")
    before, rows, gains = llama.evaluate(judge, params, task.held_out), [], []
    for recipe, dtype, (tx, train_step) in [
        ("float32 optax.adamw, global clipping", "float32", optax_step(task)),
        ("release, clip_per_leaf, bfloat16, packed16", "bfloat16", lean_step(task, True)),
    ]:
        _, params = task.load(dtype)
        state = tx.init(params)
        for step in range(task.steps):
            windows = corpus.batch(task.train, BATCH, CONTEXT, 0, step)
            params, state, _ = train_step(state, params, windows)
        after = llama.evaluate(judge, params, task.held_out)
        gains.append(before - after)
        share = round(100 * gains[-1] / gains[0], 1)
        rows.append({"recipe": recipe, "before": before, "after": after, "% of the gain": share})
    return rows


def main() -> None:
    studies = {study.__name__: study for study in (logits, memory, speed, quality)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("studies", nargs="+", choices=studies)
    parser.add_argument("--text", type=Path, required=True, help="Tiny Shakespeare")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=30, help="of each run of `quality`")
    args = parser.parse_args()
    task = Task(args.model, args.text, args.steps)
    for name in args.studies:
        report(f"finetune-{name}", studies[name](task), model=args.model)


if __name__ == "__main__":
    main()
