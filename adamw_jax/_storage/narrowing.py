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


def narrowed(pairs: Mapping[str, tuple[Any, Any]], counter: jax.Array) -> Arrays:
    """For each name, the first array of its pair, rounded to the 16-bit dtype of the second.

    `counter` may stand still, as plain SGD has none. So a checksum of the old array also goes into
    the random bits, which are then fresh for as long as any of its elements moves.
    """
    result: Arrays = {}
    batches: dict[np.dtype, dict[str, Leaf]] = collections.defaultdict(dict)
    for name, (new, old) in pairs.items():
        new = jnp.asarray(new, np.float32)
        if new.ndim:
            bits = jax.lax.bitcast_convert_type(jax.lax.stop_gradient(old), np.uint16)
            checksum = {"checksum": bits.sum(dtype=np.uint32)}
            batches[old.dtype][name] = Leaf({"new": new}, checksum, tag=noise.leaf_tag(name))
        else:  # Its errors do not average out over elements, so they must cancel over steps.
            evenly = noise.evenly_spread(counter, name)
            result[name] = floats.stochastic(new, old.dtype, evenly)
    for dtype, leaves in batches.items():
        key = noise.step_key(0, counter)
        outputs, _ = map_leaves(_Round(dtype), key, list(leaves.values()), Use.FUSED)
        result |= {name: output["rounded"] for name, output in zip(leaves, outputs, strict=True)}
    return {name: typed_like(x, pairs[name][1]) for name, x in result.items()}
