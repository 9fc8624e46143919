"""The parameter trees that the benchmarks time, as paths and shapes."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

Shapes = dict[str, tuple[int, ...]]


def _dense(name: str, rows: int, columns: int) -> Shapes:
    return {f"{name}/kernel": (rows, columns), f"{name}/bias": (columns,)}


def _norm(name: str, width: int) -> Shapes:
    return {f"{name}/scale": (width,), f"{name}/bias": (width,)}


def gpt2(layers: int = 12, width: int = 768, vocab: int = 50257) -> Shapes:
    shapes = {"wte": (vocab, width), "wpe": (1024, width), **_norm("ln_f", width)}
    for i in range(layers):
        shapes |= _norm(f"h{i}/ln_1", width) | _norm(f"h{i}/ln_2", width)
        shapes |= _dense(f"h{i}/qkv", width, 3 * width) | _dense(f"h{i}/out", width, width)
        shapes |= _dense(f"h{i}/up", width, 4 * width) | _dense(f"h{i}/down", 4 * width, width)
    return shapes


def llama(
    layers: int, width: int, hidden: int, kv: int, vocab: int, *, scan: bool = False
) -> Shapes:
    block = {
        **dict.fromkeys(("attn_norm", "mlp_norm"), (width,)),
        **dict.fromkeys(("q", "o"), (width, width)),
        **dict.fromkeys(("k", "v"), (width, kv)),
        **dict.fromkeys(("gate", "up"), (width, hidden)),
        "down": (hidden, width),
    }
    shapes = {"embed_tokens/weight": (vocab, width), "norm/weight": (width,)}
    if scan:
        return shapes | {f"layers/{k}/weight": (layers, *v) for k, v in block.items()}
    return shapes | {f"layers/{i}/{k}/weight": v for i in range(layers) for k, v in block.items()}


def resnet18() -> Shapes:
    shapes = {"stem/kernel": (7, 7, 3, 64), **_norm("stem_bn", 64), **_dense("fc", 512, 1000)}
    before = 64
    for i, width in enumerate((64, 64, 128, 128, 256, 256, 512, 512)):
        shapes[f"block{i}/conv1/kernel"] = (3, 3, before, width)
        shapes[f"block{i}/conv2/kernel"] = (3, 3, width, width)
        shapes |= _norm(f"block{i}/bn1", width) | _norm(f"block{i}/bn2", width)
        if before != width:
            shapes[f"block{i}/skip/kernel"] = (1, 1, before, width)
            shapes |= _norm(f"block{i}/skip_bn", width)
        before = width
    return shapes


def small_leaves(count: int) -> Shapes:
    return {f"layer{i}/kernel": (64, 64) for i in range(count)}


def _odd() -> Shapes:
    sizes = np.random.default_rng(0).integers(1, 700, (40, 2)) * 2 + 1
    return {
        k: v for i, (a, b) in enumerate(sizes.tolist()) for k, v in _dense(f"d{i}", a, b).items()
    }


def _recommender() -> Shapes:
    rows = np.geomspace(3, 600_000, 26).astype(int).tolist()
    shapes = {f"table{i}/embedding": (n, 24) for i, n in enumerate(rows)}
    return shapes | _dense("top1", 351, 512) | _dense("top2", 512, 256) | _dense("top3", 256, 1)


def _experts() -> Shapes:
    shapes = {"embedding": (8000, 320)}
    for i in range(4):
        shapes |= _norm(f"l{i}/norm", 320) | {f"l{i}/router/kernel": (320, 16)}
        for e in range(16):
            shapes |= {f"l{i}/e{e}/up/kernel": (320, 720), f"l{i}/e{e}/down/kernel": (720, 320)}
    return shapes


TREES: dict[str, Callable[[], Shapes]] = {
    "gpt2": gpt2,
    "mlp": lambda: _dense("a", 784, 128) | _dense("b", 128, 128) | _dense("c", 128, 10),
    "1000-leaves": lambda: small_leaves(1000),
    "10000-leaves": lambda: small_leaves(10_000),
    "resnet18": resnet18,
    "smollm2": lambda: llama(30, 576, 1536, 192, 49152),
    "scanned": lambda: llama(8, 1024, 2816, 256, 8192, scan=True),
    "odd-sizes": _odd,
    "recommender": _recommender,
    "experts": _experts,
    "1b": lambda: llama(21, 2048, 5632, 256, 37000),
}


def count(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes.values()))


def abstract(shapes: Shapes, dtype: Any, sharding: Any = None) -> dict[str, jax.ShapeDtypeStruct]:
    return {k: jax.ShapeDtypeStruct(v, dtype, sharding=sharding) for k, v in shapes.items()}


def host_arrays(shapes: Shapes, dtype: Any, seed: int) -> dict[str, np.ndarray]:
    """Gaussian values. One block is repeated, as drawing a billion would outlast the benchmark."""
    block = (0.02 * np.random.default_rng(seed).standard_normal(100_003)).astype(jnp.dtype(dtype))
    return {name: np.resize(block, shape) for name, shape in shapes.items()}


def arrays(shapes: Shapes, dtype: Any, seed: int) -> dict[str, jax.Array]:
    """In buffers that XLA allocated, as those of a training run are."""
    return {
        name: jnp.copy(host_arrays({name: shape}, dtype, seed)[name]).block_until_ready()
        for name, shape in shapes.items()
    }
