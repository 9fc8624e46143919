"""How Adam's moments are stored: an elementwise encode and decode for each format."""

import dataclasses
from collections.abc import Callable, Collection
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from adamw_jax._backends import Arrays
from adamw_jax._dtypes import real_dtype, working_dtype
from adamw_jax._storage import floats, packed8, packed16
from adamw_jax._storage.noise import Noise, Quantity

MomentsName = Literal["float32", "bfloat16", "packed16", "packed8"]
MOMENTS = ("float32", "bfloat16", "packed16", "packed8")


class Packing(NamedTuple):
    """A format that keeps both moments in one integer, in the field `slot`.

    `shared` are the fields for the whole tree that `decode` and `encode` take as last arguments.
    """

    slot: str
    dtype: type
    decode: Callable[..., tuple[jax.Array, jax.Array]]
    encode: Callable[..., jax.Array]
    check: Callable[[float | None, float | None, float | None], None]
    shared: tuple[str, ...] = ()


_PACKINGS = {
    "packed16": Packing("packed", np.uint16, packed16.decode, packed16.encode, packed16.check),
    "packed8": Packing(
        "packed8", np.uint8, packed8.decode, packed8.encode, packed8.check, packed8.SHIFTS
    ),
}


@dataclasses.dataclass(frozen=True)
class Format:
    moments: str
    mu_dtype: str | None = None
    amsgrad: bool = False

    @property
    def name(self) -> str:
        return self.moments + (f"_mu_{self.mu_dtype}" if self.mu_dtype else "")

    def field(self, slot: str, main: Format) -> str:
        """The state's marker names the optimizer's own format. A group's shows in its fields."""
        return slot if self.packing or self.name == main.name else f"{slot}_{self.name}"

    @property
    def packing(self) -> Packing | None:
        return _PACKINGS.get(self.moments)

    @property
    def is_rounded(self) -> bool:
        return self.name != "float32"

    @property
    def quantities(self) -> tuple[str, ...]:
        return ("mu", "nu", "nu_max") if self.amsgrad else ("mu", "nu")

    @property
    def slots(self) -> tuple[str, ...]:
        return (self.packing.slot,) if self.packing else self.quantities

    @property
    def shared(self) -> tuple[str, ...]:
        return self.packing.shared if self.packing else ()

    def dtype(self, slot: str, leaf_dtype: Any) -> np.dtype:
        if self.packing:
            return np.dtype(self.packing.dtype)
        if self.moments == "bfloat16":
            return jnp.dtype(jnp.bfloat16)
        if slot == "mu":
            return jnp.dtype(self.mu_dtype or working_dtype(leaf_dtype))
        return real_dtype(leaf_dtype)

    def decode(self, stored: Arrays, *shared: jax.Array) -> Arrays:
        """The quantities, in float32 or wider."""
        if self.packing:
            m, v = self.packing.decode(stored[self.packing.slot], *shared)
            return {"mu": m, "nu": v}
        return {slot: stored[slot].astype(working_dtype(stored[slot].dtype)) for slot in self.slots}

    def encode(self, moments: Arrays, noise: Noise, *shared: jax.Array) -> Arrays:
        if self.packing:
            packed = self.packing.encode(moments["mu"], moments["nu"], noise, *shared)
            return {self.packing.slot: packed}
        stored = {}
        for slot in self.slots:
            x = moments[slot]
            dtype = self.dtype(slot, x.dtype)
            if dtype.itemsize == 2:
                x = floats.stochastic(x, dtype, noise(Quantity[slot.upper()]))
            stored[slot] = x
        return stored


def formats_in(fields: Collection[str]) -> dict[Format, dict[str, str]]:
    """The formats that a state with these fields holds, with the field of each of their slots."""
    amsgrad = any(field.startswith("nu_max") for field in fields)
    known = [Format(moments, None, amsgrad) for moments in MOMENTS]
    known += [Format("float32", mu_dtype, amsgrad) for mu_dtype in ("bfloat16", "float16")]
    markers = {field.split("_", 2)[-1] for field in fields if field.startswith("format_")}
    mains = [main for main in known if main.name in markers]
    slots = {f: {slot: f.field(slot, main) for slot in f.slots} for main in mains for f in known}
    return {f: names for f, names in slots.items() if set(names.values()) <= set(fields)}
