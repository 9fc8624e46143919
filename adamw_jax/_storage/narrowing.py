"""Stochastic rounding of arrays that come with no step count of ours: other packages' results."""

import collections
import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from adamw_jax._backends import Arrays, Leaf, Position, Use, map_leaves, typed_like
from adamw_jax._storage import floats, noise


@dataclasses.dataclass(frozen=True)
class _Round:
    dtype: np.dtype

    def __call__(self, key: noise.Key, x: Arrays, at: Position) -> tuple[Arrays, Arrays]:
        bits = noise.draw(key, at._replace(tag=at.tag + x["checksum"]), noise.Quantity.WEIGHT)
        return {"rounded": floats.stochastic(x["new"], self.dtype, bits)}, {}


def narrowed(pairs: Mapping[str, tuple[Any, Any]], counter: jax.Array | None) -> Arrays:
    """For each name, the first array of its pair, rounded to the 16-bit dtype of the second.

    Plain SGD, for one, has no `counter`. So a checksum of the array also goes into the
    random bits, which are then fresh whenever any of its elements or their gradients changed.
    """
    batches: dict[np.dtype, dict[str, Leaf]] = collections.defaultdict(dict)
    for name, (new, old) in pairs.items():
        new = jnp.asarray(new, np.float32)
        checksum = {"checksum": floats.to_bits(jax.lax.stop_gradient(new)).sum(dtype=np.uint32)}
        batches[old.dtype][name] = Leaf({"new": new}, checksum, tag=noise.leaf_tag(name))
    result: Arrays = {}
    for dtype, leaves in batches.items():
        key = noise.step_key(0, jnp.int32(0) if counter is None else counter)
        outputs, _ = map_leaves(_Round(dtype), key, list(leaves.values()), Use.FUSED)
        result |= {name: output["rounded"] for name, output in zip(leaves, outputs, strict=True)}
    return {name: typed_like(x, pairs[name][1]) for name, x in result.items()}


def narrowed_scalar(name: str, new: Any, dtype: np.dtype, counter: jax.Array) -> jax.Array:
    """For a running total, whose errors cannot average out over elements, but cancel over steps."""
    return floats.stochastic(jnp.asarray(new), dtype, noise.evenly_spread(counter, name))
