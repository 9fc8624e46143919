"""Adam's moments and its step direction."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from adamw_jax import _checks as checks
from adamw_jax._backends import Arrays, Position
from adamw_jax._checks import Number, known
from adamw_jax._engine.stage import Bound, Scalars, Slot, Stage, Step, is_zero, scalar, times
from adamw_jax._leaves.groups import Group, setting
from adamw_jax._leaves.tree import Tree
from adamw_jax._storage import noise
from adamw_jax._storage.floats import at_least, at_most
from adamw_jax._storage.formats import MOMENTS, Format


@dataclasses.dataclass(frozen=True)
class Accumulate:
    format: Format

    def __call__(self, x: Arrays, s: Scalars, at: Position) -> Arrays:
        g = _squarable(x["update"])
        old = self.format.decode(x)
        m, v = old["mu"].astype(g.dtype), old["nu"].astype(g.real.dtype)

        # b*m is written m - (1-b)*m, as float32 holds 1 - 0.99999 well and 0.99999 badly.
        m = m - times(s["1-b1"], m) + times(s["1-b1"], g)
        v = v - s["1-b2"] * v + s["1-b2"] * (g * g.conj()).real
        new = {"mu": m, "nu": v}
        if self.format.amsgrad:
            v = new["nu_max"] = jnp.maximum(old["nu_max"].astype(v.dtype), v)

        stored = self.format.encode(new, lambda quantity: noise.draw(s["key"], at, quantity))
        return stored | {"m": m, "v": v} if self.format.is_rounded else stored


def _direction(x: Arrays, s: Scalars, at: Position) -> Arrays:
    """From the fresh moments, which are the stored ones unless those are rounded."""
    m, v = (x["m"], x["v"]) if "m" in x else (x["mu"], x.get("nu_max", x["nu"]))
    m_hat = times(s["m_scale"], m)
    if "g_scale" in s:  # Nesterov
        m_hat += times(s["g_scale"], _squarable(x["update"]))
    if "eps_root" in s:
        v += s["eps_root"]
    root_v_hat = jnp.sqrt(v) * s["root_scale"]
    return {"update": m_hat / (root_v_hat + s["eps"]).astype(m.dtype)}


def _squarable(g: jax.Array) -> jax.Array:
    """Caps a finite gradient whose square would overflow. Capping v alone would inflate steps."""
    if jnp.iscomplexobj(g):
        return jax.lax.complex(_squarable(g.real), _squarable(g.imag))
    limit = 2.0 ** (jnp.finfo(g.dtype).maxexp // 2 - 1)
    return jnp.where(jnp.abs(g) < np.inf, at_most(at_least(g, -limit), limit), g)


def _unfilled(beta: Number, t: jax.Array) -> jax.Array:
    """`1 - beta^t`, without the cancellation that costs three digits at beta=0.99999."""
    if isinstance(beta, int | float):
        return -jnp.expm1(t * (math.log(beta) if beta else -math.inf))
    return -jnp.expm1(t * jnp.log1p(jnp.asarray(beta, t.dtype) - 1))


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Adam(Stage):
    b1: Number
    b2: Number
    eps: Number
    eps_root: Number
    moments: str
    mu_dtype: Any
    nesterov: bool
    amsgrad: bool
    seed: Number

    def __post_init__(self) -> None:
        checks.check_precise("b1", self.b1, 1)
        checks.check_precise("b2", self.b2, 1)
        checks.check_precise("eps", self.eps)
        checks.check_precise("eps_root", self.eps_root)
        checks.check_choice("moments", self.moments, MOMENTS)
        checks.check_seed(self.seed)
        if self.mu_dtype is not None:
            name = jnp.dtype(self.mu_dtype).name
            wide = ("float32", "float64", "complex64", "complex128")
            checks.check_choice("mu_dtype", name, ("bfloat16", "float16", *wide))
            if self.moments not in ("float32", name):
                raise ValueError(
                    f"mu_dtype={name} conflicts with moments={self.moments!r}, which sets the "
                    "storage of both moments. Pass only one of them."
                )
        for group in self._live_groups():
            if self.format(group).moments == "packed16":
                self._check_packable(group)

    def _live_groups(self) -> list[Group | None]:
        return [None, *(group for group in self.groups if not group.frozen)]

    def _check_packable(self, group: Group | None) -> None:
        if self.amsgrad:
            raise ValueError(
                "moments='packed16' has no room for the third moment of amsgrad=True. "
                "Use moments='bfloat16'."
            )
        b1, b2 = known(setting(self, group, "b1")), known(setting(self, group, "b2"))
        if b1 is not None and b2 is not None and b1**2 >= b2:
            raise ValueError(
                f"moments='packed16' stores m / sqrt(v), which has no bound with b1={b1} and "
                f"b2={b2}. Choose b1**2 < b2, or use moments='bfloat16'."
            )

    def format(self, group: Group | None) -> Format:
        moments = setting(self, group, "moments")
        narrow = self.mu_dtype is not None and jnp.dtype(self.mu_dtype).itemsize == 2
        mu_dtype = jnp.dtype(self.mu_dtype).name if narrow and moments == "float32" else None
        return Format(moments, mu_dtype, bool(self.amsgrad))

    def fields(self) -> tuple[str, ...]:
        formats = {self.format(group) for group in self._live_groups()}
        return tuple(sorted(f.field(slot, self.format(None)) for f in formats for slot in f.slots))

    def choose(self, tree: Tree, groups: Sequence[Group | None]) -> list[tuple[Group | None]]:
        for i in tree.floats:
            group = groups[i]
            trained = group is None or not group.frozen
            if tree.dtypes[i].kind == "c" and trained and self.format(group).is_rounded:
                raise ValueError(
                    f"{tree.label(i)} is complex, so its moments cannot be stored as "
                    f"{self.format(group).name}. Put it in a Group with moments='float32'."
                )
        return [(group,) for group in groups]

    def slots(self, choice: tuple[Group | None], dtype: np.dtype) -> dict[str, Slot]:
        f = self.format(choice[0])
        return {
            slot: Slot(f.field(slot, self.format(None)), f.dtype(slot, dtype)) for slot in f.slots
        }

    def bind(
        self, choice: tuple[Group | None], step: Step, dtype: np.dtype, shard_axes: tuple[str, ...]
    ) -> list[Bound]:
        b1, b2, eps = (setting(self, choice[0], name) for name in ("b1", "b2", "eps"))
        format_ = self.format(choice[0])
        rates: Scalars = {"1-b1": scalar(1 - b1, dtype), "1-b2": scalar(1 - b2, dtype)}
        if format_.is_rounded:
            rates["key"] = step.key(self.seed, shard_axes)
        s = step.once((self, id(b1), id(b2), dtype), lambda: self._corrections(b1, b2, step, dtype))
        return [(Accumulate(format_), rates), (_direction, s | {"eps": scalar(eps, dtype)})]

    def _corrections(self, b1: Number, b2: Number, step: Step, dtype: np.dtype) -> Scalars:
        t = step.count.astype(dtype) + 1
        s = {"root_scale": 1 / jnp.sqrt(_unfilled(b2, t))}
        if self.nesterov:
            s["m_scale"] = scalar(b1, dtype) / _unfilled(b1, t + 1)
            s["g_scale"] = scalar(1 - b1, dtype) / _unfilled(b1, t)
        else:
            s["m_scale"] = 1 / _unfilled(b1, t)
        if not is_zero(self.eps_root):  # It is added to v_hat, so here to v at v's scale.
            s["eps_root"] = scalar(self.eps_root, dtype) * _unfilled(b2, t)
        return s
