"""How cost grows: with leaves, with parameters, with cores, and over a long-lived process."""

import argparse
import gc
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import psutil

import adamw_jax as aj
from benchmarks import peers, trees
from benchmarks.timing import race, report

Rows = Iterator[dict[str, Any]]


def _resident_mb() -> int:
    gc.collect()
    return round(psutil.Process().memory_info().rss / 1e6)


def leaves() -> Rows:
    """Optax is left out past 3,000 leaves, where it takes minutes to compile."""
    for count in (100, 1000, 3000, 10_000):
        grads = trees.arrays(trees.small_leaves(count), "float32", 0)
        ways = {"step": (peers.our_tx(True), peers.fused)}
        if count <= 3000:
            ways |= {
                "update": (peers.our_tx(True), peers.stock),
                "Optax": (peers.optax_tx(True), peers.stock),
            }
        heat = {name: peers.in_jax(tx.init, way(tx), grads) for name, (tx, way) in ways.items()}
        for name, times in race(heat, 7).items():
            yield {
                "leaves": count,
                "call": name,
                "ms": np.median(times),
                "compile s": heat[name].compile_s,
            }


def parameters() -> Rows:
    for moments in ("bfloat16", "packed16"):
        for shapes in (
            trees.llama(1, 2048, 5632, 256, 27000),
            trees.llama(6, 2048, 5632, 256, 37000),
            trees.TREES["1b"](),
        ):
            size, before = trees.count(shapes), _resident_mb()
            tx = peers.our_tx(True, moments=moments)
            contender = peers.in_jax(tx.init, peers.fused(tx), trees.arrays(shapes, "bfloat16", 0))
            ms = np.median(race({"": contender}, 5)[""])
            yield {
                "moments": moments,
                "parameters": size,
                "ms": ms,
                "ns a parameter": 1e6 * ms / size,
                "resident B a parameter": 1e6 * (_resident_mb() - before) / size,
                "temp MB": (contender.temp_bytes or 0) / 1e6,
            }
            del contender


def cores() -> Rows:
    tx = peers.our_tx(True, moments="packed16")
    contender = peers.in_jax(
        tx.init, peers.fused(tx), trees.arrays({"w": (10_000, 10_000)}, "bfloat16", 0)
    )
    race({"": contender}, 1)
    cpu, wall = time.process_time(), time.perf_counter()
    for _ in range(50):
        contender.wait(contender.advance())
    yield {"leaf": "100M", "cores busy": (time.process_time() - cpu) / (time.perf_counter() - wall)}


def soak() -> Rows:
    grads = trees.arrays({"w": (600, 512), "bias": (512,)}, "bfloat16", 0)
    tx = peers.our_tx(True, moments="packed16")
    params, state = grads, tx.init(grads)
    for step in range(1, 100_001):
        params, state = aj.step(tx, grads, state, params, donate=step > 1)
        if step in (1000, 50_000, 100_000):
            jax.block_until_ready(params)
            yield {"after": f"{step:,} steps", "resident MB": _resident_mb()}
    for built in range(1, 201):
        tx = peers.our_tx(True, 1e-6 * built, b2=1 - 1e-4 * built, moments="packed16")
        jax.block_until_ready(aj.step(tx, grads, tx.init(grads), grads))
        if built in (20, 100, 200):
            yield {"after": f"{built} optimizers", "resident MB": _resident_mb()}


def imports() -> Rows:
    script = "import time; a = time.time(); import optax; b = time.time(); import adamw_jax; "
    script += "print(b - a, time.time() - b)"
    runs = [subprocess.check_output([sys.executable, "-c", script]).split() for _ in range(5)]
    theirs, ours = np.median(np.array(runs, float), axis=0)
    yield {"import optax, s": theirs, "then import adamw_jax, s": ours}


def main() -> None:
    studies = {f.__name__: f for f in (leaves, parameters, cores, soak, imports)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", nargs="+", choices=studies, default=list(studies))
    for name in parser.parse_args().studies:
        report(f"scaling-{name}", list(studies[name]()))


if __name__ == "__main__":
    main()
