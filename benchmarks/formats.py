"""A compact format's steps beside float32's, on the same synthetic gradients."""

import argparse
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import adamw_jax as aj
from benchmarks.timing import report

Draw = Callable[[np.random.Generator, tuple[int, int]], np.ndarray]


def _rescaled(early: float, late: float) -> Draw:
    def draw(rng: np.random.Generator, shape: tuple[int, int]) -> np.ndarray:
        is_late = np.arange(shape[0])[:, None] >= shape[0] // 2
        return rng.standard_normal(shape) * np.where(is_late, late, early)

    return draw


GRADIENTS: dict[str, Draw] = {
    "gaussian": lambda rng, shape: rng.standard_normal(shape),
    "heavy-tailed": lambda rng, shape: rng.standard_t(2, shape),
    "sparse": lambda rng, shape: rng.standard_normal(shape) * (rng.random(shape) < 1e-3),
    "constant": lambda rng, shape: np.ones(shape),
    "up 1000x": _rescaled(1e-3, 1),
    "down 1000x": _rescaled(1, 1e-3),
}


@jax.jit(static_argnames="moments")
def _steps(grads: jax.Array, b1: float, b2: float, moments: Any) -> jax.Array:
    tx = aj.scale_by_adam(b1, b2, moments=moments)
    return jax.lax.scan(lambda state, g: tx.update(g, state)[::-1], tx.init(grads[0]), grads)[1]


def compare(grads: np.ndarray, moments: str, b2: float, b1: float = 0.9) -> dict[str, float]:
    """`grads` is steps by elements. Each figure is relative to float32."""
    exact, compact = (
        np.asarray(_steps(jnp.asarray(grads, jnp.float32), b1, b2, name))
        for name in ("float32", moments)
    )
    error, size = compact - exact, np.sqrt(np.mean(exact**2))
    return {
        "distance": np.abs(compact.sum(0)).sum() / np.abs(exact.sum(0)).sum(),
        "largest step": np.abs(compact).max() / np.abs(exact).max(),
        "path length": np.abs(compact).sum() / np.abs(exact).sum(),
        "rms error": np.sqrt(np.mean(error**2)) / size,
        "mean error": np.mean(error) / size,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("moments", choices=["bfloat16", "packed16", "packed8"])
    parser.add_argument("--b1", type=float, default=0.9)
    parser.add_argument("--b2", type=float, nargs="+", default=[0.9, 0.95, 0.99, 0.999])
    parser.add_argument("--scales", type=float, nargs="+", default=[1e-6, 1e-3, 0.3, 10])
    args = parser.parse_args()
    rows = []
    for (name, draw), b2 in itertools.product(GRADIENTS.items(), args.b2):
        grads = draw(np.random.default_rng(0), (3000, 2048)).astype(np.float32)
        found = [compare(grads * scale, args.moments, b2, args.b1) for scale in args.scales]
        ranges = {key: [x[key] for x in found] for key in found[0]}
        cells = {key: f"{min(x):.2f} to {max(x):.2f}" for key, x in ranges.items()}
        rows.append({"gradients": name, "b2": b2} | cells)
    report(f"formats-{args.moments}", rows, b1=args.b1, scales=args.scales)


if __name__ == "__main__":
    main()
