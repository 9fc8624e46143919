"""packed16's steps beside float32's, on the same synthetic gradients."""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import adamw_jax as aj
from benchmarks.timing import report

Draw = Callable[[np.random.Generator, tuple[int, int]], np.ndarray]


def _rescaled(factor: float) -> Draw:
    def draw(rng: np.random.Generator, shape: tuple[int, int]) -> np.ndarray:
        late = np.arange(shape[0])[:, None] >= shape[0] // 2
        return rng.standard_normal(shape) * np.where(late, factor, 1)

    return draw


GRADIENTS: dict[str, Draw] = {
    "gaussian": lambda rng, shape: rng.standard_normal(shape),
    "heavy-tailed": lambda rng, shape: rng.standard_t(2, shape),
    "sparse": lambda rng, shape: rng.standard_normal(shape) * (rng.random(shape) < 1e-3),
    "up 1000x": _rescaled(1e3),
    "down 1000x": _rescaled(1e-3),
}


@jax.jit(static_argnames="moments")
def _steps(grads: jax.Array, b1: float, b2: float, moments: Any) -> jax.Array:
    tx = aj.scale_by_adam(b1, b2, moments=moments)
    return jax.lax.scan(lambda state, g: tx.update(g, state)[::-1], tx.init(grads[0]), grads)[1]


def compare(grads: np.ndarray, b2: float, b1: float = 0.9) -> dict[str, float]:
    """`grads` is steps by elements. Each figure is relative to float32."""
    exact, packed = (
        np.asarray(_steps(jnp.asarray(grads, jnp.float32), b1, b2, moments), np.float64)
        for moments in ("float32", "packed16")
    )
    size = np.sqrt(np.mean(exact**2))
    return {
        "largest step": np.abs(packed).max() / np.abs(exact).max(),
        "path length": np.abs(packed).sum() / np.abs(exact).sum(),
        "displacement": np.abs(packed.sum(0)).sum() / np.abs(exact.sum(0)).sum(),
        "rms error": np.sqrt(np.mean((packed - exact) ** 2)) / size,
        "mean error": np.mean(packed - exact) / size,
    }


def main() -> None:
    rows, scales = [], (1e-10, 1e-7, 1e-3, 1e4)
    for (name, draw), b2 in itertools.product(GRADIENTS.items(), (0.9, 0.95, 0.99, 0.999, 0.9999)):
        grads = draw(np.random.default_rng(0), (6000, 1024))
        found = [compare(grads * scale, b2) for scale in scales]
        row: dict[str, Any] = {"gradients": name, "b2": b2}
        for key in found[0]:  # The worst over the scales.
            ideal = 0 if "error" in key else 1
            row[key] = round(max((x[key] for x in found), key=lambda x: abs(x - ideal)), 3)
        rows.append(row)
    report("packed16", rows, scales=scales)


if __name__ == "__main__":
    main()
