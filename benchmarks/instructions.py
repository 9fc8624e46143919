"""Counts the machine instructions for each element in the update's H100 kernel. Nothing is run.

It needs what `compile_h100` needs, and the CUDA toolkit's `cuobjdump` and `nvdisasm`.
"""

import argparse
import collections
import re
import subprocess
import tempfile
from pathlib import Path

import jax
from jax.sharding import NamedSharding, PartitionSpec

from benchmarks import peers, trees
from benchmarks.compile_h100 import absent_h100
from benchmarks.timing import report

SHAPES = {"kernel": (4096, 4096)}
FORMATS = {
    "float32": "float32",
    "bfloat16": "bfloat16",
    "packed16": "bfloat16",
    "packed8": "bfloat16",
}
"""The weights' dtype beside each format of the moments."""
ISSUE_RATE = 132 * 128 * 1.98e9  # Instructions a second: multiprocessors x lanes x clock.
BANDWIDTH = 3.35e12


def kernels(moments: str, sharding: NamedSharding) -> list[list[str]]:
    """The opcodes of each kernel of a clipped step."""
    tx = peers.our_tx(True, moments=moments)
    params = trees.abstract(SHAPES, FORMATS[moments], sharding)
    state = jax.tree.map(lambda x: x.update(sharding=sharding), jax.eval_shape(tx.init, params))
    lowered = jax.jit(peers.fused(tx), donate_argnums=1).lower(params, (params, state))
    found = []
    with tempfile.TemporaryDirectory() as folder:
        dump = {"xla_dump_emitter_re": "llvm|ptx", "xla_gpu_dump_llvmir": True}
        lowered.compile(compiler_options=dump | {"xla_dump_to": folder})
        for ptx in Path(folder).glob("*.ptx"):
            cubin = ptx.with_suffix(".cubin")
            subprocess.run(["ptxas", "-arch=sm_90a", ptx, "-o", cubin], check=True)
            listing = subprocess.check_output(["cuobjdump", "-sass", cubin], text=True)
            for kernel in listing.split("Function :")[1:]:
                opcodes = re.findall(r"/\*[0-9a-f]{4}\*/\s+(?:@!?\w+\s+)?([A-Z][\w.]*)", kernel)
                found.append([opcode for opcode in opcodes if opcode != "NOP"])  # Padding.
    return found


def stores(opcodes: list[str]) -> list[int]:
    """The bytes of each. A store is `STG.E`, of 32 bits, or names its width: `STG.E.64`."""
    widths = [re.findall(r"\d+", opcode) for opcode in opcodes if opcode.startswith("STG")]
    return [int(width[0]) // 8 if width else 4 for width in widths]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--moments", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--opcodes", action="store_true", help="also count each opcode")
    args = parser.parse_args()
    sharding = NamedSharding(absent_h100(), PartitionSpec())
    rows = []
    for moments in args.moments:
        weight = jax.ShapeDtypeStruct((1000,), FORMATS[moments])
        state = jax.eval_shape(peers.our_tx(True, moments=moments).init, weight)
        written = sum(x.dtype.itemsize for x in jax.tree.leaves((weight, state)) if x.size == 1000)
        # Only the update's kernel has wide stores. It has no loop, so each instruction runs once.
        update = max(kernels(moments, sharding), key=lambda k: (max(stores(k)), sum(stores(k))))
        elements = sum(stores(update)) / written
        count = len(update) / elements
        rows.append(
            {
                "weights": FORMATS[moments],
                "moments": moments,
                "elements a thread": elements,
                "instructions an element": count,
                "issue limit, G/s": round(ISSUE_RATE / count / 1e9),
                "bandwidth limit, G/s": round(
                    BANDWIDTH / (2 * written + weight.dtype.itemsize) / 1e9
                ),
            }
        )
        if args.opcodes:
            counts = collections.Counter(opcode.split(".")[0] for opcode in update).most_common()
            print(moments, ", ".join(f"{name} {n / elements:g}" for name, n in counts))
    report("instructions", rows, compiled_for="H100")


if __name__ == "__main__":
    main()
