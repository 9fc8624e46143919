"""Validation loss of each storage format, beside float32 and other small optimizers.

`pretrain` trains a character GPT at nanoGPT's CPU settings, and `big-batch` does so with 8 times
the batch. The others are fine-tunes. Each finished run is kept in `out/runs`, so the command can
be stopped, resumed or run in parts.
"""

import argparse
import functools
import itertools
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
from examples import corpus, gpt, llama, pretrained

B1, DECAY = 0.9, 0.1


class Task(NamedTuple):
    loss: Callable[[Any, jax.Array], jax.Array]
    init: Callable[[int, str], Any]
    train: np.ndarray
    held_out: np.ndarray
    batch: int
    usual_lr: float
    warmup_steps: int | None
    checkpoints: tuple[int, ...]


class Run(NamedTuple):
    lr: float
    b2: float
    recipe: str
    seed: int


def pretrain(text: str) -> Task:
    alphabet, tokens = corpus.characters(text)
    model = gpt.GPT(len(alphabet))
    loss, init = functools.partial(gpt.loss, model), functools.partial(gpt.init, model)
    return Task(loss, init, *corpus.split(tokens, model.context), 12, 1e-3, 100, (1000, 1500, 2000))


def big_batch(text: str) -> Task:
    return pretrain(text)._replace(batch=96, warmup_steps=25, checkpoints=(250,))


def distilgpt2(text: str) -> Task:
    folder = pretrained.fetch("distilbert/distilgpt2")
    model = gpt.from_config(pretrained.config(folder, {}))
    return _fine_tune(gpt, model, folder, text)


def smollm2(text: str) -> Task:
    folder = pretrained.fetch("HuggingFaceTB/SmolLM2-135M-Instruct")
    model = llama.from_config(pretrained.config(folder, {}), "float32")
    return _fine_tune(llama, model, folder, text)


def _fine_tune(module: Any, model: Any, folder: Path, text: str) -> Task:
    train, held_out = corpus.split(pretrained.encode(pretrained.tokenizer(folder), text), 128)

    def init(seed: int, dtype: str) -> Any:
        return module.load(model, pretrained.reader(folder), dtype)

    loss = functools.partial(module.loss, model)
    return Task(loss, init, train, held_out[::16][:16], 2, 2e-5, None, (0, 40))


TASKS = {"pretrain": pretrain, "big-batch": big_batch, "distilgpt2": distilgpt2, "smollm2": smollm2}

# The state, and a function from `(grads, (params, state))` to the next `(params, state)`.
Optimizer = tuple[Any, peers.Update]


def ours(moments: Any, params: Any, schedule: optax.Schedule, run: Run) -> Optimizer:
    tx = aj.adamw(schedule, b2=run.b2, clip_norm=1.0, moments=moments, seed=run.seed)
    return tx.init(params), jax.jit(peers.fused(tx), donate_argnums=1)


def clipped(tx: optax.GradientTransformation, params: Any) -> Optimizer:
    tx = optax.chain(optax.clip_by_global_norm(1.0), tx)
    return tx.init(params), jax.jit(peers.stock(tx), donate_argnums=1)


def optax_adamw(params: Any, schedule: optax.Schedule, run: Run) -> Optimizer:
    tx = optax.adamw(schedule, B1, run.b2, weight_decay=DECAY, mask=aj.matrices.tree)
    return clipped(tx, params)


def adafactor(params: Any, schedule: optax.Schedule, run: Run) -> Optimizer:
    """With momentum and absolute steps, so that AdamW's rate and decay apply. It has no `b2`."""
    tx = optax.chain(
        optax.adafactor(1.0, multiply_by_parameter_scale=False, momentum=B1),
        optax.add_decayed_weights(-DECAY, aj.matrices.tree),
        optax.scale_by_schedule(schedule),
    )
    return clipped(tx, params)


def torchao_4bit(params: Any, schedule: optax.Schedule, run: Run) -> Optimizer:
    """torchao's AdamW4bit, fed with the same model's gradients."""
    import torch
    from torchao.optim import AdamW4bit

    leaves, structure = jax.tree.flatten(params)
    tensors = [torch.nn.Parameter(torch.tensor(np.asarray(x))) for x in leaves]
    decays = jax.tree.leaves(aj.matrices.tree(params))
    groups = [
        {"params": [p for p, d in zip(tensors, decays, strict=True) if d == flag]}
        | {"weight_decay": DECAY * flag}
        for flag in (True, False)
    ]
    opt = AdamW4bit(groups, run.lr, (B1, run.b2))

    def update(grads: Any, carry: Any) -> Any:
        for p, g in zip(tensors, jax.tree.leaves(grads), strict=True):
            p.grad = torch.tensor(np.asarray(g))
        for group in opt.param_groups:
            group["lr"].fill_(float(schedule(carry[1])))
        torch.nn.utils.clip_grad_norm_(tensors, 1.0)
        opt.step()
        return structure.unflatten([p.detach().numpy().copy() for p in tensors]), carry[1] + 1

    return 0, update


# The weights' dtype, and the optimizer.
RECIPES: dict[str, tuple[str, Callable[[Any, optax.Schedule, Run], Optimizer]]] = {
    "float32": ("float32", functools.partial(ours, "float32")),
    **{
        f"bf16+{moments}": ("bfloat16", functools.partial(ours, moments))
        for moments in ("float32", "bfloat16", "packed16", "packed8")
    },
    "optax-bf16": ("bfloat16", optax_adamw),
    "optax-float32": ("float32", optax_adamw),
    "adafactor": ("float32", adafactor),
    "torchao-4bit": ("float32", torchao_4bit),
}


def train(task: Task, run: Run) -> list[float]:
    """The held-out loss at each checkpoint."""
    dtype, optimizer = RECIPES[run.recipe]
    params = task.init(run.seed, dtype)
    schedule = aj.warmup_cosine(run.lr, task.checkpoints[-1], warmup_steps=task.warmup_steps)
    state, update = optimizer(params, schedule, run)
    gradient, context = jax.jit(jax.grad(task.loss)), task.held_out.shape[1] - 1
    parts = np.split(task.held_out, range(8, len(task.held_out), 8))
    losses = []
    for start, end in itertools.pairwise((0, *task.checkpoints)):
        for step in range(start, end):
            windows = corpus.batch(task.train, task.batch, context, run.seed, step)
            params, state = update(gradient(params, windows), (params, state))
        total = sum(float(task.loss(params, part)) * len(part) for part in parts)
        losses.append(total / len(task.held_out))
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("--text", type=Path, required=True, help="Tiny Shakespeare")
    parser.add_argument("--lr", type=float, nargs="+", help="default: the task's usual rate")
    parser.add_argument("--b2", type=float, nargs="+", default=[0.95])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=list(RECIPES))
    args = parser.parse_args()
    task = TASKS[args.task](corpus.read(args.text))

    def curve(run: Run) -> list[float]:
        saved = Path("out/runs", "-".join(map(str, (args.task, args.text.stem, *run))) + ".json")
        if not saved.exists():
            saved.parent.mkdir(parents=True, exist_ok=True)
            saved.write_text(json.dumps(train(task, run)))
        return json.loads(saved.read_text())

    settings = list(itertools.product(args.lr or [task.usual_lr], args.b2))
    size = (5 * len(settings), 3.6)
    _, axes = plt.subplots(1, len(settings), figsize=size, squeeze=False, layout="constrained")
    rows = []
    for (lr, b2), axis in zip(settings, axes[0], strict=True):
        for recipe in args.recipes:
            curves = [curve(Run(lr, b2, recipe, seed)) for seed in args.seeds]
            mean = np.mean(curves, axis=0)
            finals = ", ".join(f"{losses[-1]:.4f}" for losses in curves)
            rows.append(
                {"lr": lr, "b2": b2, "recipe": recipe, "by seed": finals, "mean": f"{mean[-1]:.4f}"}
            )
            if task.checkpoints[0] == 0:
                rows[-1]["before"] = f"{mean[0]:.4f}"
            is_ours = recipe.startswith(("float32", "bf16"))
            axis.plot(task.checkpoints, mean, ".-" if is_ours else "x--", label=recipe)
        axis.set(title=f"{args.task}, lr={lr}, b2={b2}", xlabel="step", ylabel="validation loss")
        axis.legend()
    plt.savefig(f"out/quality-{args.task}.png", dpi=110, bbox_inches="tight")
    report(f"quality-{args.task}", rows)


if __name__ == "__main__":
    main()
