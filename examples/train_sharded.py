"""Trains the GPT on all devices. A CPU counts as eight simulated ones."""

import collections
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from tqdm import trange

import adamw_jax as aj

import corpus
import flags
import gpt

parser = flags.Parser(__doc__, steps=100, lr=1e-3, dtype="bfloat16", moments="packed16")
add = parser.add_argument
add("--mode", choices=["pmap", "fsdp", "zero1"], default="fsdp", help="what the devices share")
add("--layers", type=flags.count, default=4, help="the model's depth")
args = parser.parse_args()
jax.config.update("jax_num_cpu_devices", 8)

devices = jax.device_count()
alphabet, tokens = corpus.characters(corpus.read(args.text))
model = gpt.GPT(vocab=len(alphabet), layers=args.layers)
train_tokens, _ = corpus.split(tokens, model.context)
params = gpt.init(model, 0, args.dtype)
tx = aj.adamw(aj.warmup_cosine(args.lr, args.steps), clip_norm=1.0, moments=args.moments)


def train_step(params: Any, state: Any, windows: jax.Array) -> tuple[Any, Any, jax.Array]:
    loss, grads = jax.value_and_grad(gpt.loss, argnums=1)(model, params, windows)
    if args.mode == "pmap":
        loss, grads = jax.lax.pmean((loss, grads), "data")
    return *aj.step(tx, grads, state, params), loss


if args.mode == "pmap":  # Each device holds all weights and all state.
    params, state = jax.pmap(lambda _: (params, tx.init(params)))(np.arange(devices))
    mapped = jax.pmap(train_step, "data", donate_argnums=(0, 1))

    def run(params: Any, state: Any, windows: np.ndarray) -> Any:
        return mapped(params, state, windows.reshape(devices, -1, model.context + 1))

else:  # Each holds a share of the state and, under fsdp, of the weights.
    mesh = Mesh(np.array(jax.devices()), "data")

    def place(p: jax.Array) -> jax.Array:
        split = args.mode == "fsdp" and p.shape[-1] % devices == 0
        spec = P(*[None] * (p.ndim - 1), "data") if split else P()
        return jax.device_put(p, NamedSharding(mesh, spec))

    params = jax.tree.map(place, params)
    state = aj.init_sharded(tx, params, zero_axis="data" if args.mode == "zero1" else None)
    layout = jax.tree.map(lambda x: x.sharding, (params, state))
    run = jax.jit(
        train_step,
        in_shardings=(*layout, NamedSharding(mesh, P("data"))),
        out_shardings=(*layout, None),
        donate_argnums=(0, 1),
    )

for step in (progress := trange(args.steps)):
    windows = corpus.batch(train_tokens, 2 * devices, model.context, 0, step)
    params, state, loss = run(params, state, windows)
    progress.set_postfix_str(f"loss {np.mean(np.asarray(loss)):.3f}")

print(f"Final loss {np.mean(np.asarray(loss)):.4f}")
held: collections.Counter[Any] = collections.Counter()
for leaf in jax.tree.leaves(state):
    for shard in leaf.addressable_shards:
        held[shard.device] += shard.data.nbytes
for device, size in held.items():
    print(f"{device}: {size:,} bytes of state")
