"""Interleaved timing, and the output that every benchmark shares."""

import concurrent.futures
import dataclasses
import importlib.metadata
import json
import multiprocessing
import os
import platform
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from tabulate import tabulate

MIN_SAMPLE_SECONDS = 0.05


@dataclasses.dataclass
class Contender:
    """`advance` starts one step and returns what `wait` must wait for."""

    advance: Callable[[], Any]
    wait: Callable[[Any], Any] = jax.block_until_ready
    compile_s: float | None = None
    temp_bytes: int | None = None
    state_bytes: int | None = None


def looped(function: Callable[..., Any], grads: Any, carry: Any) -> Contender:
    """Feeds `function(grads, carry)` its own result. A jitted one has its compilation timed."""
    held = [carry]

    def advance() -> Any:
        held[0] = function(grads, held[0])
        return held[0]

    contender = Contender(advance)
    if hasattr(function, "lower"):
        start = time.perf_counter()
        compiled = function.lower(grads, carry).compile()
        contender.compile_s = time.perf_counter() - start
        contender.temp_bytes = compiled.memory_analysis().temp_size_in_bytes
    return contender


def in_new_process(function: Callable[..., Any], *args: Any) -> Any:
    """Malloc keeps what XLA frees, so one measurement would crowd and skew the next."""
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def tree_bytes(tree: Any) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))


def _sample(contender: Contender, steps: int) -> float:
    start = time.perf_counter()
    for _ in range(steps):
        result = contender.advance()
    contender.wait(result)
    return (time.perf_counter() - start) / steps


def _settle() -> None:
    """Waits until this process is idle, or for a second.

    After a result is ready, threads go on spinning, and XLA frees the temporaries. A gigabyte of
    those can take a core from the next contender for the whole of its turn.
    """
    for _ in range(50):
        before = time.process_time()
        time.sleep(0.02)
        if time.process_time() - before < 0.004:
            return


def race(contenders: Mapping[str, Contender], rounds: int) -> dict[str, np.ndarray]:
    """Milliseconds a step. Each round samples every contender, so that noise hits all alike."""
    steps = {}
    for name, contender in contenders.items():
        _sample(contender, 2)
        steps[name] = int(np.ceil(MIN_SAMPLE_SECONDS / _sample(contender, 1)))
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, contender in contenders.items():
            _settle()
            samples[name].append(1e3 * _sample(contender, steps[name]))
    return {name: np.array(times) for name, times in samples.items()}


def spread(times: np.ndarray) -> float:
    """The interquartile range, in percent of the median."""
    low, median, high = np.percentile(times, [25, 50, 75])
    return float(100 * (high - low) / median)


def machine() -> dict[str, Any]:
    wanted = {"jax", "optax", "flax", "llvmlite", "torch", "bitsandbytes", "flashoptim-jax"}
    versions = {d.name: d.version for d in importlib.metadata.distributions() if d.name in wanted}
    return {
        "device": jax.devices()[0].device_kind,
        "architecture": platform.machine(),
        "cores": os.cpu_count(),
        "python": platform.python_version(),
        **dict(sorted(versions.items())),
    }


def report(name: str, rows: Sequence[Mapping[str, Any]], **notes: Any) -> None:
    """Prints a Markdown table, and saves it as `out/NAME.json`."""
    notes = machine() | notes
    print(tabulate(rows, headers="keys", tablefmt="github", floatfmt=".5g"))
    print(", ".join(f"{key}: {value}" for key, value in notes.items()), end="\n\n", flush=True)
    Path("out").mkdir(exist_ok=True)
    Path("out", f"{name}.json").write_text(json.dumps(notes | {"rows": rows}, indent=1))
