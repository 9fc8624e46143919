"""Compiles the update for an H100 on a machine without one, and reads the compiled program.

It needs `pip install "jax[cuda13-local]"` and the CUDA toolkit's `ptxas`. Nothing is run.
"""

import math
import re
from typing import Any

import jax
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from benchmarks import peers, trees
from benchmarks.timing import report

H100_SXM = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
gpu_device_info {
  cuda_compute_capability { major: 9 }
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  device_memory_size: 84942979072  memory_bandwidth: 3352320000000  l2_cache_size: 52428800
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  registers_per_block_limit: 65536  registers_per_core_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
}
"""
SHAPES = {"embedding": (50257, 768), "up/kernel": (768, 3072), "scan/kernel": (12, 768, 768)}
FORMATS = [
    ("float32", "float32", "stochastic"),
    ("float32", "packed16", "stochastic"),
    ("bfloat16", "float32", "stochastic"),
    ("bfloat16", "bfloat16", "stochastic"),
    ("bfloat16", "packed16", "stochastic"),
    ("bfloat16", "packed8", "stochastic"),
    ("bfloat16", "packed16", "compensated"),
    ("float16", "packed16", "stochastic"),
]
SMALLEST = min(map(math.prod, SHAPES.values()))


def absent_h100(devices: int = 1) -> Mesh:
    """A mesh to compile for. Call it before any other use of JAX, which would look for a GPU."""
    jax.config.update("jax_platforms", "cpu")
    topology = topologies.get_topology_desc(
        "h100", "cuda", target_config=H100_SXM, topology=f"1x1x{devices}"
    )
    return Mesh(topology.devices, "x")


def full_size_bytes(types: str) -> int:
    """Of the arrays in an HLO type such as `(bf16[8,4], f32[])` that are as large as a leaf."""
    arrays = re.findall(r"[a-z]+(\d+)\[([\d,]+)\]", types)
    sizes = [(int(bits) // 8, math.prod(map(int, dims.split(",")))) for bits, dims in arrays]
    return sum(width * size for width, size in sizes if size >= SMALLEST)


def kernels(hlo: str) -> list[tuple[int, int]]:
    """The full-size bytes that each kernel of the program reads and writes."""
    lines = re.findall(r"(%\S+) = (.*?) ([a-z-]+)\((.*?)\)", hlo[hlo.index("\nENTRY") :])
    size = {name: full_size_bytes(types) for name, types, _, _ in lines}
    free = ("parameter", "tuple", "get-tuple-element", "bitcast")
    return [
        (sum(size[x] for x in re.findall(r"%[\w.-]+", operands)), size[name])
        for name, _, opcode, operands in lines
        if opcode not in free
    ]


def compiled(tx: Any, way: Any, params: Any, sharding: NamedSharding) -> Any:
    state = jax.tree.map(lambda x: x.update(sharding=sharding), jax.eval_shape(tx.init, params))
    return jax.jit(way(tx), donate_argnums=1).lower(params, (params, state)).compile()


def count_kernels(sharding: NamedSharding) -> None:
    """Of a clipped float32 step on a Llama of four layers."""
    shapes = trees.llama(4, 1024, 2816, 256, 8192)
    params = trees.abstract(
        {k: v for k, v in shapes.items() if k != "norm/weight"}, "float32", sharding
    )
    ways = {"Optax": (peers.optax_tx(True), peers.stock), "step": (peers.our_tx(True), peers.fused)}
    rows = [
        {"call": name, "kernels": len(kernels(compiled(*way, params, sharding).as_text()))}
        for name, way in ways.items()
    ]
    report("kernels-h100", rows, leaves=len(params), compiled_for="H100")


def inspect(tx: Any, way: Any, dtype: str, sharding: NamedSharding) -> dict[str, Any]:
    program = compiled(tx, way, trees.abstract(SHAPES, dtype, sharding), sharding)
    found = kernels(program.as_text())
    return {
        "passes a leaf": sum(written > 0 for _, written in found) / len(SHAPES),
        "reductions a leaf": sum(read > 0 and not written for read, written in found) / len(SHAPES),
        "bytes a parameter": sum(map(sum, found)) / trees.count(SHAPES),
        "temp MB": round(program.memory_analysis().temp_size_in_bytes / 1e6, 2),
    }


def main() -> None:
    sharding = NamedSharding(absent_h100(), PartitionSpec())
    count_kernels(sharding)
    rows = []
    for clip in (True, False):
        labels = {"weights": "float32", "moments": "float32", "rounding": "", "clip": clip}
        rows.append(
            labels
            | {"call": "Optax"}
            | inspect(peers.optax_tx(clip), peers.stock, "float32", sharding)
        )
        for dtype, moments, rounding in FORMATS:
            tx = peers.our_tx(clip, moments=moments, rounding=rounding)
            labels |= {"weights": dtype, "moments": moments, "rounding": rounding}
            for call, way in (("step", peers.fused), ("update", peers.stock)):
                rows.append(labels | {"call": call} | inspect(tx, way, dtype, sharding))
    report("compile-h100", rows, compiled_for="H100")


if __name__ == "__main__":
    main()
