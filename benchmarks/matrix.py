"""Every interface on every shape of tree, as speed-ups over Optax doing the same job."""

import argparse
from typing import Any

import jax
import numpy as np

from benchmarks import interfaces, trees
from benchmarks.timing import in_new_process, race, report

HEATS = interfaces.ONE_DEVICE | interfaces.SEVERAL_DEVICES
DEFAULT_TREES = [name for name in trees.TREES if name not in ("gpt2", "10000-leaves", "1b")]


def rows_of(heat: interfaces.Heat, rounds: int, **labels: Any) -> list[dict[str, Any]]:
    times, baseline = race(heat, rounds), heat["optax"]
    return [
        labels
        | {
            "interface": name,
            "ms": np.median(times[name]),
            "Optax ms": np.median(times["optax"]),
            "x Optax": round(np.median(times["optax"] / times[name]), 2),
            "compile s": c.compile_s and round(c.compile_s, 2),
            "Optax compile s": baseline.compile_s and round(baseline.compile_s, 2),
            "temp MB": c.temp_bytes and round(c.temp_bytes / 1e6, 1),
            "Optax temp MB": baseline.temp_bytes and round(baseline.temp_bytes / 1e6, 1),
        }
        for name, c in heat.items()
        if name != "optax"
    ]


def run_heat(name: str, tree: str, args: argparse.Namespace) -> list[dict[str, Any]]:
    jax.config.update("jax_num_cpu_devices", args.devices)
    grads = trees.arrays(trees.TREES[tree](), "float32", 0)
    return rows_of(HEATS[name](grads, not args.no_clip), args.rounds, tree=tree)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trees", nargs="+", choices=trees.TREES, default=DEFAULT_TREES)
    parser.add_argument("--heats", nargs="+", choices=HEATS)
    parser.add_argument("--devices", type=int, default=1, help="CPU devices, for pmap and sharding")
    parser.add_argument("--no-clip", action="store_true")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    default = interfaces.ONE_DEVICE if args.devices == 1 else interfaces.SEVERAL_DEVICES
    for tree in args.trees:
        rows = []
        for name in args.heats or default:
            rows += in_new_process(run_heat, name, tree, args)
        suffix = "-no-clip" * args.no_clip + f"-{args.devices}-devices" * (args.devices > 1)
        report(f"matrix-{tree}{suffix}", rows, clip=not args.no_clip)


if __name__ == "__main__":
    main()
