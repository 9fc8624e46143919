"""Peak device memory, and time, of a whole training step of a 6.7B Llama on a GPU or a TPU.

The compiled peak is the arguments, the temporaries, and the results that take no argument's place,
as XLA reports them. The real one is the allocator's, over a whole process that takes a few steps.
`--absent-h100s` gives the first alone, with no GPU, and needs what `compile_h100` needs.
"""

import argparse
import dataclasses
import functools
import math
import os
import time
from collections.abc import Callable
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.95")  # JAX's own limit is 0.75.

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import adamw_jax as aj
from benchmarks.compile_h100 import absent_h100
from benchmarks.timing import in_new_process, report
from examples import llama

CONFIG = {"vocab_size": 32000, "num_hidden_layers": 32, "num_attention_heads": 32}
MODEL = llama.from_config(CONFIG | {"hidden_size": 4096, "intermediate_size": 11008})
LOSS = aj.layered(MODEL.embed, MODEL.block, MODEL.head, stack="layers")
STEPS = 8
"""Enough to end a window of accumulation."""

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


def measure(name: str, args: argparse.Namespace) -> dict[str, Any]:
    """On a mesh, each leaf is split along its last axis, and so are a micro-batch's tokens."""
    mesh = absent_h100(args.absent_h100s) if args.absent_h100s else Mesh(jax.devices(), "x")
    tx, dtype, microbatches, step = JOBS[name]()

    def placed(x: Any, *spec: Any) -> Any:
        return x.update(sharding=NamedSharding(mesh, P(*spec)))

    shapes = llama.shapes(dataclasses.replace(MODEL, layers=args.layers), dtype)
    params = jax.tree.map(lambda x: placed(x, *[None] * (x.ndim - 1), "x"), shapes)
    shardings = jax.tree.map(lambda x: x.sharding, params), aj.state_shardings(tx, params)
    state = jax.tree.map(
        lambda x, s: x.update(sharding=s), jax.eval_shape(tx.init, params), shardings[1]
    )
    windows = microbatches * mesh.size, args.tokens // mesh.size + 1
    batch = placed(jax.ShapeDtypeStruct(windows, jnp.int32), "x")
    jitted = jax.jit(lambda *args: step(*args)[:2], donate_argnums=(0, 1), out_shardings=shardings)
    program = jitted.lower(params, state, batch).compile()
    m = program.memory_analysis()
    fresh_results = m.output_size_in_bytes - m.alias_size_in_bytes
    peaks = {"compiled": m.argument_size_in_bytes + m.temp_size_in_bytes + fresh_results}
    row: dict[str, Any] = {"step": name}
    device = mesh.devices[0]
    if not args.absent_h100s and peaks["compiled"] < device.memory_stats()["bytes_limit"]:
        start = jax.jit(functools.partial(initial, tx, shapes), out_shardings=shardings)
        tokens = np.random.default_rng(0).integers(MODEL.vocab, size=windows, dtype=np.int32)
        row["ms"] = round(train(program, start(), jax.device_put(tokens, batch.sharding)), 1)
        peaks["real"] = device.memory_stats()["peak_bytes_in_use"]
    share = sum(math.prod(x.shape) for x in jax.tree.leaves(params)) / mesh.size
    for kind, peak in peaks.items():
        row |= {f"{kind} GB": round(peak / 1e9, 1), f"{kind} B/param": round(peak / share, 2)}
    return row


def initial(tx: optax.GradientTransformation, shapes: Any) -> tuple[Any, Any]:
    """Every layer starts from the same random weights, so that drawing them adds no peak."""

    def weights(x: jax.ShapeDtypeStruct) -> jax.Array:
        part = 0.02 * jax.random.normal(jax.random.key(0), x.shape[-2:], x.dtype)
        return jnp.broadcast_to(part, x.shape)

    params = jax.tree.map(weights, shapes)
    return params, tx.init(params)


def train(program: Any, carry: tuple[Any, Any], batch: jax.Array) -> float:
    """Milliseconds a call, after the first."""
    carry = jax.block_until_ready(program(*carry, batch))
    start = time.perf_counter()
    for _ in range(STEPS):
        carry = jax.block_until_ready(program(*carry, batch))
    elapsed = time.perf_counter() - start
    assert jnp.isfinite(carry[0]["norm"]).all()
    return 1e3 * elapsed / STEPS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--absent-h100s", type=int, metavar="N", help="only compile, for N of them")
    parser.add_argument("--layers", type=int, default=MODEL.layers)
    parser.add_argument("--tokens", type=int, default=512, help="of a micro-batch, on all devices")
    args = parser.parse_args()
    rows = [in_new_process(measure, name, args) for name in args.jobs]  # A peak cannot be reset.
    if args.absent_h100s:
        jax.config.update("jax_platforms", "cpu")
    report("memory", rows, **{k: v for k, v in vars(args).items() if k != "jobs"})


if __name__ == "__main__":
    main()
