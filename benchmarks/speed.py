"""One optimizer step on one tree: adamw_jax beside Optax, PyTorch and the memory bandwidth."""

import argparse
import os
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Leave PyTorch some of a GPU.

import jax
import numpy as np

from benchmarks import peers, trees
from benchmarks.timing import Contender, race, report, spread

FORMATS = [
    ("float32", "float32"),
    ("bfloat16", "bfloat16"),
    ("bfloat16", "packed16"),
    ("bfloat16", "packed8"),
]
BASELINE = "Optax, float32"


def contenders(shapes: trees.Shapes, clip: bool, eight_bit: bool) -> dict[str, Contender]:
    grads = {dtype: trees.arrays(shapes, dtype, 0) for dtype in ("float32", "bfloat16")}
    tx = peers.optax_tx(clip)
    found = {BASELINE: peers.in_jax(tx.init, peers.stock(tx), grads["float32"])}
    for dtype, moments in FORMATS:
        tx = peers.our_tx(clip, moments=moments)
        name = f"adamw_jax, {dtype}" + (f" + {moments}" if moments != dtype else "")
        found[name] = peers.in_jax(tx.init, peers.fused(tx), grads[dtype])
    if peers.installed("torch"):
        for dtype in grads:
            found[f"PyTorch fused, {dtype}"] = peers.in_torch(shapes, dtype, clip)
    if eight_bit and peers.installed("bitsandbytes"):
        found["bitsandbytes 8-bit, bfloat16"] = peers.in_torch(
            shapes, "bfloat16", clip, eight_bit=True
        )
    if eight_bit and peers.installed("flashoptim_jax"):
        found["flashoptim-jax, bfloat16"] = peers.flashoptim(grads["bfloat16"], clip)
    return found


def measure(shapes: trees.Shapes, clip: bool, args: argparse.Namespace) -> None:
    size = trees.count(shapes)
    found = contenders(shapes, clip, args.eight_bit)
    times = race(found | {"stream": peers.stream(size)}, args.rounds)
    rows: list[dict[str, Any]] = [
        {
            "optimizer": name,
            "ms": np.median(times[name]),
            "spread %": spread(times[name]),
            "x Optax": np.median(times[BASELINE] / times[name]),
            "compile s": c.compile_s,
            "temp MB": None if c.temp_bytes is None else c.temp_bytes / 1e6,
            "state B/param": round((c.state_bytes or 0) / size, 2),
        }
        for name, c in found.items()
    ]
    bandwidth = round(12 * size / np.median(times["stream"]) / 1e6, 1)
    name = f"speed-{args.tree}-{'clip' if clip else 'no-clip'}"
    report(name, rows, tree=args.tree, parameters=size, clip=clip, stream_gb_per_s=bandwidth)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tree", choices=trees.TREES, default="gpt2")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--eight-bit", action="store_true", help="add the installed 8-bit peers")
    parser.add_argument("--clip-only", action="store_true")
    args = parser.parse_args()
    jax.jit(lambda x: x + 1)(0.0)  # Nobody pays for starting XLA.
    for clip in (True,) if args.clip_only else (True, False):
        measure(trees.TREES[args.tree](), clip, args)
        jax.clear_caches()


if __name__ == "__main__":
    main()
