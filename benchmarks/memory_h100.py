"""Peak device memory of a whole training step of a 6.7B Llama, compiled for an H100 and not run.

It needs what `compile_h100` needs. The peak is the arguments, the temporaries, and the results
that take no argument's place, as XLA reports them.
"""

import argparse
import functools
import math
import os
from collections.abc import Callable
from typing import Any

os.environ["JAX_PLATFORMS"] = "cpu"

import jax
import jax.numpy as jnp
import optax
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import adamw_jax as aj
from benchmarks.compile_h100 import H100_SXM
from benchmarks.timing import report
from examples import llama

CONFIG = {"vocab_size": 32000, "num_hidden_layers": 32, "num_attention_heads": 32}
MODEL = llama.from_config(CONFIG | {"hidden_size": 4096, "intermediate_size": 11008})
LOSS = aj.layered(MODEL.embed, MODEL.block, MODEL.head, stack="layers")

Job = tuple[optax.GradientTransformation, str, int, Callable[..., Any]]
"""The optimizer, the weights' dtype, the micro-batches in a call, and the step."""


def clipped(moments: Any = "packed16") -> optax.GradientTransformation:
    return aj.adamw(1e-4, clip_norm=1.0, moments=moments)


def by_hand(tx: Any, dtype: str = "bfloat16") -> Job:
    return tx, dtype, 1, lambda p, s, batch: aj.step(tx, jax.grad(LOSS)(p, batch), s, p)


def in_optax(tx: Any, dtype: str) -> Job:
    def step(params: Any, state: Any, batch: Any) -> Any:
        updates, state = tx.update(jax.grad(LOSS)(params, batch), state, params)
        return optax.apply_updates(params, updates), state

    return tx, dtype, 1, step


def whole(tx: Any, **options: Any) -> Job:
    def step(params: Any, state: Any, batch: Any) -> Any:
        return aj.train_step(tx, LOSS, state, params, batch, **options)

    return tx, "bfloat16", options.get("microbatches", 1), step


def released(moments: Any) -> Job:
    return whole(
        aj.chain(aj.clip_per_leaf(stack="layers"), aj.adamw(1e-4, moments=moments)), release=True
    )


THEIRS = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-4))
JOBS: dict[str, Callable[[], Job]] = {
    "optax": functools.partial(in_optax, THEIRS, "float32"),
    "step": lambda: by_hand(clipped()),
    "multisteps": lambda: by_hand(optax.MultiSteps(clipped(), 8)),
    "accumulate-float32": lambda: by_hand(aj.accumulate(clipped(), 8)),
    "accumulate-bfloat16": lambda: by_hand(aj.accumulate(clipped(), 8, dtype=jnp.bfloat16)),
    "8-microbatches": lambda: whole(clipped(), microbatches=8),
    "release": lambda: released("packed16"),
    "release-packed8": lambda: released("packed8"),
}


def peak(job: Job, mesh: Mesh, tokens: int) -> dict[str, float]:
    """On a mesh, each leaf is split along its last axis, and so are a micro-batch's tokens."""
    tx, dtype, microbatches, step = job

    def placed(x: Any, *spec: Any) -> Any:
        return x.update(sharding=NamedSharding(mesh, P(*spec)))

    shapes = llama.shapes(MODEL, dtype)
    params = jax.tree.map(lambda x: placed(x, *[None] * (x.ndim - 1), "x"), shapes)
    shardings = jax.tree.map(lambda x: x.sharding, params), aj.state_shardings(tx, params)
    state = jax.tree.map(
        lambda x, s: x.update(sharding=s), jax.eval_shape(tx.init, params), shardings[1]
    )
    batch = placed(
        jax.ShapeDtypeStruct((microbatches * mesh.size, tokens // mesh.size + 1), jnp.int32), "x"
    )
    jitted = jax.jit(lambda *args: step(*args)[:2], donate_argnums=(0, 1), out_shardings=shardings)
    m = jitted.lower(params, state, batch).compile().memory_analysis()
    total = (
        m.argument_size_in_bytes
        + m.temp_size_in_bytes
        + m.output_size_in_bytes
        - m.alias_size_in_bytes
    )
    share = sum(math.prod(x.shape) for x in jax.tree.leaves(params)) / mesh.size
    return {"GB a device": round(total / 1e9, 1), "bytes a parameter": round(total / share, 2)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--tokens", type=int, default=512, help="of a micro-batch, on all devices")
    args = parser.parse_args()
    topology = topologies.get_topology_desc(
        "h100", "cuda", target_config=H100_SXM, topology=f"1x1x{args.devices}"
    )
    mesh = Mesh(topology.devices, "x")
    rows = [{"step": name} | peak(JOBS[name](), mesh, args.tokens) for name in args.jobs]
    report(f"memory-h100-{args.devices}", rows, compiled_for=f"{args.devices} H100")


if __name__ == "__main__":
    main()
