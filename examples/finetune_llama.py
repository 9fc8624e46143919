"""Fine-tunes a pretrained Llama on a text, in as little memory as the flags ask for."""

from typing import Any

import jax
import jax.numpy as jnp
from tqdm import trange

import adamw_jax as aj

import corpus
import flags
import llama
import pretrained
from checkpoints import Checkpoints

parser = flags.Parser(__doc__, steps=100, lr=1e-4, dtype="bfloat16", moments="packed16")
add = parser.add_argument
add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a model id or a folder")
add("--batch", type=flags.count, default=2, help="windows of text in a step")
add("--context", type=flags.count, default=128, help="tokens in a window")
add("--microbatches", type=flags.count, default=1, help="compute each batch in this many parts")
add("--release", action="store_true", help="update each layer inside the backward pass")
add("--lora", type=flags.count, metavar="RANK", help="train only adapters of this rank")
add("--seed", type=flags.seed, default=0, help="of the batches, the adapters and the rounding")
add("--checkpoint", type=flags.folder, help="a folder to save the run in, and to resume from")
add("--save-every", type=flags.count, default=50, help="steps between checkpoints")
add("--save", type=flags.empty_folder, help="a new folder for the tuned model")
args = parser.parse_args()
if args.batch % args.microbatches:
    parser.error(f"--microbatches {args.microbatches} does not divide --batch {args.batch}")
if args.release and args.microbatches > 1:
    parser.error("--release keeps no gradient for --microbatches to add up; use one of the two")

# The model and the data. The weights come last, so that no error has to wait for their download.
text = corpus.read(args.text)
checkpoints = Checkpoints(args, text, free=["microbatches", "release", "save"])
folder = pretrained.fetch(args.model, weights=False)
model = llama.from_config(pretrained.config(folder, llama.SUPPORTED))
if args.context > model.context:
    parser.error(f"--context {args.context} is more than this model's {model.context}")
tokens = pretrained.encode(pretrained.tokenizer(folder), text)
if tokens.max(initial=0) >= model.vocab:
    parser.error(f"the text has token {tokens.max()}, but config.json has vocab_size={model.vocab}")
train_tokens, held_out = corpus.split(tokens, args.context)
held_out = held_out[:16]

# The optimizer. It clips each layer alone, because a global norm would rule out --release.
schedule = aj.warmup_cosine(args.lr, args.steps)
groups = [aj.Group(~aj.select("layers/lora/*"), frozen=True)] if args.lora else []
tx = aj.chain(
    aj.clip_per_leaf(stack="layers"),
    aj.adamw(schedule, groups=groups, moments=args.moments, seed=args.seed),
)
loss_fn = aj.layered(model.embed, model.block, model.head, stack="layers")


def start(params: Any) -> tuple[Any, Any]:
    if args.lora:
        params = llama.add_lora(params, args.lora, args.seed)
    return params, tx.init(params)


@jax.jit(donate_argnums=(0, 1))
def train_step(params: Any, state: Any, windows: jax.Array) -> tuple[Any, Any, jax.Array]:
    return aj.train_step(
        tx, loss_fn, state, params, windows, microbatches=args.microbatches, release=args.release
    )


# Shapes are enough to compile the step, and the compiler knows how much memory it takes.
shapes = llama.shapes(model, args.dtype)
like = jax.eval_shape(start, shapes)
batch = jax.ShapeDtypeStruct((args.batch, args.context + 1), jnp.int32)
compiled = train_step.lower(*like, batch).compile()
memory = compiled.memory_analysis()
kept, scratch = memory.argument_size_in_bytes, memory.temp_size_in_bytes
total, size = kept + scratch, sum(x.size for x in jax.tree.leaves(shapes))
print(
    f"A step needs {total / size:.2f} bytes a parameter, {total / 1e9:.2f} GB in all: "
    f"{kept / size:.2f} for weights and state, and {scratch / size:.2f} more for gradients and "
    "activations.",
    flush=True,
)

# Train, from the last checkpoint if there is one.
if checkpoints.start:
    params, state = checkpoints.restore(like)
else:
    params = llama.load(model, pretrained.reader(pretrained.fetch(args.model)), args.dtype)
    print(f"Held-out loss before: {llama.evaluate(model, params, held_out):.4f}", flush=True)
    params, state = start(params)
progress = trange(checkpoints.start, args.steps, initial=checkpoints.start, total=args.steps)
for step in progress:
    windows = corpus.batch(train_tokens, args.batch, args.context, args.seed, step)
    params, state, loss = compiled(params, state, windows)
    progress.set_postfix_str(f"loss {loss:.3f}")
    checkpoints.save(step + 1, (params, state))

# Report on the very weights that are saved.
del state
params = llama.merge_lora(params)
if args.save:
    pretrained.save(llama.to_tensors(params), folder, args.save)
    print(f"The tuned model is in {args.save}")
print(f"Held-out loss after: {llama.evaluate(model, params, held_out):.4f}")
