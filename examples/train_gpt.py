"""Trains a character-level GPT with adamw_jax. With no arguments it takes about a minute."""

import jax
import matplotlib.pyplot as plt
import numpy as np
from tqdm import trange

import adamw_jax as aj
from adamw_jax.linen import TrainState

import corpus
import flags
import gpt
from checkpoints import Checkpoints

parser = flags.Parser(__doc__, steps=1000, lr=1e-3, dtype="float32", moments="float32")
add = parser.add_argument
add("--warmup", type=int, help="steps of warm-up, in place of a twentieth of the run")
add("--batch", type=flags.count, default=12, help="windows of text in a step")
add("--layers", type=flags.count, default=4, help="the model's depth")
add("--b2", type=float, default=0.99, help="the decay rate of Adam's second moment")
add("--seed", type=flags.seed, default=0, help="of the weights, the batches and the rounding")
add("--plot", type=flags.picture, default="out/loss.png", help="where to draw the loss")
add("--checkpoint", type=flags.folder, help="a folder to save the run in, and to resume from")
add("--save-every", type=flags.count, default=100, help="steps between checkpoints")
args = parser.parse_args()

# The data and the model.
text = corpus.read(args.text)
checkpoints = Checkpoints(args, text, free=["plot"])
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


# Train, from the last checkpoint if there is one.
if checkpoints.start:
    state, losses = checkpoints.restore((state, losses))
progress = trange(checkpoints.start, args.steps, initial=checkpoints.start, total=args.steps)
for step in progress:
    windows = corpus.batch(train_tokens, args.batch, model.context, args.seed, step)
    state, losses[step] = train_step(state, windows)
    if step % 20 == 0:
        norm = aj.metrics(state.opt_state)["grad_norm"]
        progress.set_postfix_str(f"loss {losses[step]:.3f}, gradient norm {norm:.2f}")
    checkpoints.save(step + 1, (state, losses))

# Report.
validation = gpt.evaluate(model, state.params, held_out)
plt.plot(losses, linewidth=0.7, label="training")
plt.axhline(validation, color="black", linestyle=":", label="final validation")
plt.gca().set(xlabel="step", ylabel="loss")
plt.legend()
plt.savefig(args.plot)
print(f"Validation loss {validation:.4f}. The plot is in {args.plot}. A sample:\n")
print("".join(alphabet[gpt.sample(model, state.params, tokens[:1].tolist(), 300, model.context)]))
