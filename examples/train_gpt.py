"""Trains a character-level GPT with adamw_jax. With no arguments it takes about a minute."""

import argparse
import contextlib
import sys
import zlib
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np
import orbax.checkpoint as ocp
from tqdm import trange

import adamw_jax as aj
from adamw_jax.linen import TrainState

import corpus
import gpt

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--text", type=Path, help="a UTF-8 file (default: Python's own reference)")
parser.add_argument("--steps", type=int, default=1000)
parser.add_argument("--warmup", type=int, help="steps of warm-up (default: a twentieth)")
parser.add_argument("--batch", type=int, default=12)
parser.add_argument("--layers", type=int, default=4)
parser.add_argument("--lr", type=float, default=1e-3)
parser.add_argument("--b2", type=float, default=0.99)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
parser.add_argument("--moments", choices=["float32", "bfloat16", "packed16"], default="float32")
parser.add_argument("--plot", type=Path, default=Path("out/loss.png"))
parser.add_argument("--checkpoint", type=Path, help="a folder to save in, and to resume from")
parser.add_argument("--save-every", type=int, default=100)
args = parser.parse_args()
if min(args.steps, args.batch, args.layers, args.save_every) < 1:
    parser.error("--steps, --batch, --layers and --save-every must be at least 1")
if args.seed < 0:
    parser.error("--seed must not be negative")
if args.plot.suffix not in (".png", ".svg", ".pdf", ".jpg"):
    parser.error("--plot must end in .png, .svg, .pdf or .jpg")
try:
    for folder in filter(None, (args.plot.parent, args.checkpoint)):
        folder.mkdir(parents=True, exist_ok=True)
except OSError as error:
    parser.error(f"cannot make the folder {error.filename}: {error.strerror}")

# The data and the model.
text = corpus.read(args.text)
alphabet, tokens = corpus.characters(text)
model = gpt.GPT(vocab=len(alphabet), layers=args.layers)
train_tokens, held_out = corpus.split(tokens, model.context)
params = gpt.init(model, args.seed, args.dtype)

# The optimizer.
warmup = args.steps // 20 if args.warmup is None else args.warmup
try:
    schedule = aj.warmup_cosine(args.lr, args.steps, warmup_steps=warmup)
    tx = aj.adamw(schedule, b2=args.b2, clip_norm=1.0, moments=args.moments, seed=args.seed)
except ValueError as error:
    parser.error(str(error))
state = TrainState.create(apply_fn=model.apply, params=params, tx=tx)
losses = np.zeros(args.steps, np.float32)
print(aj.summary(tx, params))


@jax.jit(donate_argnums=0)
def train_step(state: TrainState, windows: jax.Array) -> tuple[TrainState, jax.Array]:
    loss, grads = jax.value_and_grad(gpt.loss, argnums=1)(model, state.params, windows)
    return state.apply_gradients(grads=grads), loss


with contextlib.ExitStack() as stack:
    # Resume, if there is a checkpoint of this very run.
    manager = None
    if args.checkpoint:
        free = ("text", "plot", "checkpoint", "save_every")
        run = {name: value for name, value in vars(args).items() if name not in free}
        run["text"] = f"crc32 {zlib.crc32(text.encode()):08x}"
        options = ocp.CheckpointManagerOptions(max_to_keep=2)
        manager = stack.enter_context(
            ocp.CheckpointManager(args.checkpoint.resolve(), options=options)
        )
        if (latest := manager.latest_step()) is not None:
            for name, saved in manager.metadata(latest).custom_metadata.items():
                if saved != run[name]:
                    sys.exit(
                        f"error: {args.checkpoint} was saved with --{name} {saved}, not {run[name]}"
                    )
            state, losses = manager.restore(latest, args=ocp.args.StandardRestore((state, losses)))
            print(f"Resuming after step {latest}")

    # Train.
    progress = trange(int(state.step), args.steps, initial=int(state.step), total=args.steps)
    for step in progress:
        windows = corpus.batch(train_tokens, args.batch, model.context, args.seed, step)
        state, losses[step] = train_step(state, windows)
        if step % 20 == 0:
            norm = aj.metrics(state.opt_state)["grad_norm"]
            progress.set_postfix_str(f"loss {losses[step]:.3f}, gradient norm {norm:.2f}")
        if manager and ((step + 1) % args.save_every == 0 or step + 1 == args.steps):
            saved = ocp.args.StandardSave((state, losses.copy()))
            manager.save(step + 1, args=saved, custom_metadata=run)

# Report.
validation = gpt.evaluate(model, state.params, held_out)
plt.plot(losses, linewidth=0.7, label="training")
plt.axhline(validation, color="black", linestyle=":", label="final validation")
plt.gca().set(xlabel="step", ylabel="loss")
plt.legend()
plt.savefig(args.plot)
print(f"Validation loss {validation:.4f}. The plot is in {args.plot}. A sample:\n")
print("".join(alphabet[gpt.sample(model, state.params, tokens[:1], 300, model.context)]))
