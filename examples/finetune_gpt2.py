"""Fine-tunes a pretrained GPT-2 on a text. Weights, gradients and state take 2 bytes each."""

from typing import Any

import jax
from tqdm import trange

import adamw_jax as aj

import corpus
import flags
import gpt
import pretrained

parser = flags.Parser(__doc__, steps=100, lr=2e-5, dtype="bfloat16", moments="packed16")
add = parser.add_argument
add("--model", default="distilbert/distilgpt2", help="a model id or a folder")
add("--batch", type=flags.count, default=2, help="windows of text in a step")
add("--context", type=flags.count, default=128, help="tokens in a window")
add("--save", type=flags.empty_folder, help="a new folder for the tuned model")
args = parser.parse_args()

text = corpus.read(args.text)
folder = pretrained.fetch(args.model, weights=False)
model = gpt.from_config(pretrained.config(folder, gpt.SUPPORTED))
if args.context > model.context:
    parser.error(f"--context {args.context} is more than this model's {model.context}")
tokenizer = pretrained.tokenizer(folder)
train_tokens, held_out = corpus.split(pretrained.encode(tokenizer, text), args.context)
held_out = held_out[:32]
params = gpt.load(model, pretrained.reader(pretrained.fetch(args.model)), args.dtype)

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
    pretrained.save(gpt.to_tensors(params), folder, args.save)

print(f"Held-out loss {before:.4f} -> {gpt.evaluate(model, params, held_out, batch=4):.4f}\n")
print(
    tokenizer.decode(gpt.sample(model, params, held_out[0, :8].tolist(), 50, min(64, args.context)))
)
