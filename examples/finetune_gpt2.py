"""Fine-tunes a pretrained GPT-2 on a text. Weights, gradients and state take 2 bytes each."""

import argparse
import sys
from pathlib import Path
from typing import Any

import jax
import numpy as np
from tqdm import trange

import adamw_jax as aj

import corpus
import gpt
import pretrained

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="distilbert/distilgpt2", help="a model id or a folder")
parser.add_argument("--text", type=Path, help="a UTF-8 file (default: Python's own reference)")
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--batch", type=int, default=2)
parser.add_argument("--context", type=int, default=128)
parser.add_argument("--lr", type=float, default=2e-5)
parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="bfloat16")
parser.add_argument("--moments", choices=["float32", "bfloat16", "packed16"], default="packed16")
parser.add_argument("--save", type=Path, help="a new folder for the tuned model")
args = parser.parse_args()
if min(args.steps, args.batch, args.context) < 1:
    parser.error("--steps, --batch and --context must be at least 1")

text = corpus.read(args.text)
folder = pretrained.fetch(args.model)
tokenizer = pretrained.tokenizer(folder)
model = gpt.GPT(**pretrained.dimensions(folder))
if args.context > model.context:
    sys.exit(f"error: --context {args.context} is more than this model's {model.context}")
train_tokens, held_out = corpus.split(np.array(tokenizer.encode(text).ids), args.context)
held_out = held_out[:32]
if args.save:
    args.save.mkdir(parents=True, exist_ok=True)
    if any(args.save.iterdir()):
        sys.exit(f"error: --save {args.save} is not empty")
params = pretrained.load(folder, model, args.dtype)

tx = aj.adamw(aj.warmup_cosine(args.lr, args.steps), clip_norm=1.0, moments=args.moments)
state = tx.init(params)
print(aj.summary(tx, params))


@jax.jit(donate_argnums=(0, 1))
def train_step(params: Any, state: Any, windows: jax.Array) -> tuple[Any, Any, jax.Array]:
    loss, grads = jax.value_and_grad(gpt.loss, argnums=1)(model, params, windows)
    return *aj.step(tx, grads, state, params), loss


before = gpt.evaluate(model, params, held_out, batch=4)
for step in (progress := trange(args.steps)):
    windows = corpus.batch(train_tokens, args.batch, args.context, 0, step)
    params, state, loss = train_step(params, state, windows)
    progress.set_postfix_str(f"loss {loss:.3f}")
if args.save:
    pretrained.save(params, folder, args.save)

print(f"Held-out loss {before:.4f} -> {gpt.evaluate(model, params, held_out, batch=4):.4f}\n")
print(
    tokenizer.decode(gpt.sample(model, params, held_out[0, :8].tolist(), 50, min(64, args.context)))
)
