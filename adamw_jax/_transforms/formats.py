"""How Adam's moments are stored: an elementwise encode and decode for each format."""

import dataclasses
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np

from adamw_jax._execution import Arrays, Position
from adamw_jax._transforms import floats, noise, packed16
from adamw_jax._transforms.noise import Quantity
from adamw_jax._transforms.tree import real_dtype, working_dtype

MomentsName = Literal["float32", "bfloat16", "packed16"]
MOMENTS = ("float32", "bfloat16", "packed16")
SLOTS = ("mu", "nu", "nu_max", "packed")


@dataclasses.dataclass(frozen=True)
class Format:
    moments: str
    mu_dtype: str | None = None
    amsgrad: bool = False

    @property
    def name(self) -> str:
        return self.moments + (f"_mu_{self.mu_dtype}" if self.mu_dtype else "")

    @classmethod
    def from_name(cls, name: str, amsgrad: bool) -> "Format":
        moments, _, mu_dtype = name.partition("_mu_")
        return cls(moments, mu_dtype or None, amsgrad)

    @property
    def is_rounded(self) -> bool:
        return self.name != "float32"

    @property
    def slots(self) -> tuple[str, ...]:
        if self.moments == "packed16":
            return ("packed",)
        return ("mu", "nu", "nu_max") if self.amsgrad else ("mu", "nu")

    def dtype(self, slot: str, leaf_dtype: Any) -> np.dtype:
        if slot == "packed":
            return np.dtype(np.uint16)
        if self.moments == "bfloat16":
            return jnp.dtype(jnp.bfloat16)
        if slot == "mu":
            return jnp.dtype(self.mu_dtype or working_dtype(leaf_dtype))
        return real_dtype(leaf_dtype)

    def decode(self, stored: Arrays) -> Arrays:
        """`mu`, `nu` and, under AMSGrad, `nu_max`, in float32 or wider."""
        if self.moments == "packed16":
            return dict(zip(("mu", "nu"), packed16.decode(stored["packed"]), strict=True))
        return {slot: stored[slot].astype(working_dtype(stored[slot].dtype)) for slot in self.slots}

    def encode(self, moments: Arrays, key: noise.Key, at: Position) -> Arrays:
        if self.moments == "packed16":
            bits = noise.draw(key, at, Quantity.MU), noise.draw(key, at, Quantity.NU)
            return {"packed": packed16.encode(moments["mu"], moments["nu"], *bits)}
        stored = {}
        for slot in self.slots:
            x = moments[slot]
            dtype = self.dtype(slot, x.dtype)
            if dtype.itemsize == 2:
                x = floats.stochastic(x, dtype, noise.draw(key, at, Quantity[slot.upper()]))
            stored[slot] = x
        return stored
