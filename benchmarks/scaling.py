"""How cost grows: with leaves, with parameters, with cores, and over a long-lived process."""

import argparse
import functools
import gc
import itertools
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
import psutil

import adamw_jax as aj
from benchmarks import peers, trees
from benchmarks.timing import in_new_process, race, report

Rows = Iterator[dict[str, Any]]


def _resident_mb() -> int:
    gc.collect()
    return round(psutil.Process().memory_info().rss / 1e6)


def leaves(count: int) -> Rows:
    """Beside a program that only returns its arguments, which is what JAX and XLA cost alone."""
    grads = trees.arrays(trees.small_leaves(count), "float32", 0)
    ours, theirs = peers.our_tx(True), peers.optax_tx(True)
    jobs = {"step": (ours, peers.fused(ours), 1), "no-op": (ours, lambda _, carry: carry, 1)}
    if count == 1000:  # Optax takes minutes to compile for many more.
        jobs["Optax"] = theirs, peers.stock(theirs), 1
        for name in ("step", "Optax"):
            tx, update, _ = jobs[name]
            jobs[f"{name}, 20 steps a call"] = tx, functools.partial(_twenty_steps, update), 20
    heat = {name: peers.in_jax(tx.init, update, grads) for name, (tx, update, _) in jobs.items()}
    for name, times in race(heat, 7).items():
        ms = np.median(times) / jobs[name][2]
        yield {"leaves": count, "call": name, "ms a step": ms, "compile s": heat[name].compile_s}


def _twenty_steps(update: peers.Update, grads: Any, carry: Any) -> Any:
    return jax.lax.fori_loop(0, 20, lambda _, carry: update(grads, carry), carry)


def parameters(moments: str, layers: int) -> Rows:
    shapes, before = trees.llama(layers, 2048, 5632, 256, 37000), _resident_mb()
    tx, size = peers.our_tx(True, moments=moments), trees.count(shapes)
    contender = peers.in_jax(tx.init, peers.fused(tx), trees.arrays(shapes, "bfloat16", 0))
    ms = np.median(race({"": contender}, 5)[""])
    yield {
        "moments": moments,
        "parameters": size,
        "ms": ms,
        "ns a parameter": 1e6 * ms / size,
        "resident MB": _resident_mb() - before,
        "temp MB": (contender.temp_bytes or 0) / 1e6,
    }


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


STUDIES: dict[Callable[..., Rows], list[tuple[Any, ...]]] = {
    leaves: [(100,), (1000,), (3000,), (10_000,)],
    parameters: list(itertools.product(("bfloat16", "packed16"), (1, 6, 21))),
    cores: [()],
    soak: [()],
    imports: [()],
}


def _collect(study: Callable[..., Rows], *args: Any) -> list[dict[str, Any]]:
    jax.jit(lambda x: x + 1)(0.0)
    return list(study(*args))


def main() -> None:
    studies = {study.__name__: study for study in STUDIES}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", nargs="+", choices=studies, default=list(studies))
    for name in parser.parse_args().studies:
        rows = []
        for args in STUDIES[studies[name]]:
            rows += in_new_process(_collect, studies[name], *args)
        report(f"scaling-{name}", rows)


if __name__ == "__main__":
    main()
