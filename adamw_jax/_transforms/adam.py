"""`scale_by_adam`: Adam's moments and its step direction."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from adamw_jax import _checks as checks
from adamw_jax._backends import Arrays
from adamw_jax._checks import Number, is_zero, known
from adamw_jax._engine.stage import (
    Dtypes,
    Field,
    Result,
    Rule,
    Scope,
    Stage,
    Step,
    scalar,
    times,
)
from adamw_jax._leaves.groups import Group, as_groups, hyperparam
from adamw_jax._leaves.tree import PyTree, Tree
from adamw_jax._storage.floats import at_least, at_most
from adamw_jax._storage.formats import MOMENTS, Format, MomentsName
from adamw_jax._storage.noise import Noise
from adamw_jax._transforms.chain import Transformation, alone

DEFAULT_B2 = 0.95
"""One object, by which `from_optax` tells a `b2` that was left out from one that was chosen."""


def scale_by_adam(
    b1: Number = 0.9,
    b2: Number = DEFAULT_B2,
    eps: Number = 1e-8,
    *,
    eps_root: Number = 0.0,
    mu_dtype: jax.typing.DTypeLike | None = None,
    nesterov: bool = False,
    amsgrad: bool = False,
    moments: MomentsName = "float32",
    seed: Number = 0,
    groups: Iterable[Group] = (),
    specs: PyTree = None,
) -> Transformation:
    """Turns a gradient g into Adam's direction, in float32 or wider. For t = 1, 2, ...:

        m = b1*m + (1-b1)*g        m_hat = m / (1 - b1^t)
        v = b2*v + (1-b2)*g^2      v_hat = v / (1 - b2^t)
        update = m_hat / (sqrt(v_hat + eps_root) + eps)

    The arguments are those of `adamw`.
    """
    return alone(
        Adam(
            b1=b1,
            b2=b2,
            eps=eps,
            eps_root=eps_root,
            mu_dtype=mu_dtype,
            nesterov=nesterov,
            amsgrad=amsgrad,
            moments=moments,
            seed=seed,
            groups=as_groups(groups),
            specs=specs,
        )
    )


def moments(
    g: jax.Array, m: jax.Array, v: jax.Array, one_minus_b1: jax.Array, one_minus_b2: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """`b*m` is written `m - (1-b)*m`, as float32 holds 1 - 0.99999 well and 0.99999 badly."""
    m = m - times(one_minus_b1, m) + times(one_minus_b1, g)
    v = v - one_minus_b2 * v + one_minus_b2 * (g * g.conj()).real
    return m, v


def direction(
    g: jax.Array, m: jax.Array, v: jax.Array, corrections: "Corrections", eps: jax.Array
) -> jax.Array:
    m_hat = times(corrections.m, m)
    if corrections.g is not None:
        m_hat += times(corrections.g, g)
    if corrections.eps_root is not None:
        v += corrections.eps_root
    return m_hat / (jnp.sqrt(v) * corrections.root + eps).astype(m.dtype)


class Corrections(NamedTuple):
    """The bias corrections, as factors for `m`, for `sqrt(v)` and, under Nesterov, for `g`."""

    m: jax.Array
    root: jax.Array
    g: jax.Array | None
    eps_root: jax.Array | None  # It is added to v_hat, so here to v at v's scale.


def _advance(update: jax.Array, old: Arrays, rates: Any) -> Arrays:
    """The fresh moments, from the decoded ones."""
    m, v = old["mu"].astype(update.dtype), old["nu"].astype(update.real.dtype)
    m, v = moments(_squarable(update), m, v, *rates)
    peak = {"nu_max": jnp.maximum(old["nu_max"].astype(v.dtype), v)} if "nu_max" in old else {}
    return {"mu": m, "nu": v} | peak


def _store_exactly(update: jax.Array, state: Arrays, rates: Any) -> Result:
    return Result(state=_advance(update, state, rates))


def _direction_of_state(
    update: jax.Array, state: Arrays, corrections: Corrections, eps: jax.Array
) -> jax.Array:
    v = state.get("nu_max", state["nu"])
    return direction(_squarable(update), state["mu"], v, corrections, eps)


def _step_and_round(
    update: jax.Array,
    state: Arrays,
    noise: Noise,
    rates: Any,
    corrections: Corrections,
    eps: jax.Array,
    format_: Format,
) -> Result:
    """The step uses the fresh moments, before they are rounded."""
    fresh = _advance(update, format_.decode(state), rates)
    return Result(
        _direction_of_state(update, fresh, corrections, eps), format_.encode(fresh, noise)
    )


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
    group_settings = ("b1", "b2", "eps", "moments")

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
        b1, b2 = known(hyperparam(self, group, "b1")), known(hyperparam(self, group, "b2"))
        if b1 is not None and b2 is not None and b1**2 >= b2:
            raise ValueError(
                f"moments='packed16' stores m / sqrt(v), which has no bound with b1={b1} and "
                f"b2={b2}. Choose b1**2 < b2, or use moments='bfloat16'."
            )

    def format(self, group: Group | None) -> Format:
        moments = hyperparam(self, group, "moments")
        narrow = self.mu_dtype is not None and jnp.dtype(self.mu_dtype).itemsize == 2
        mu_dtype = jnp.dtype(self.mu_dtype).name if narrow and moments == "float32" else None
        return Format(moments, mu_dtype, bool(self.amsgrad))

    def format_name(self) -> str:
        return self.format(None).name

    def fields(self) -> list[Field]:
        formats = {self.format(group) for group in self._live_groups()}
        names = sorted(f.field(slot, self.format(None)) for f in formats for slot in f.slots)
        return [Field(name, Scope.ELEMENT) for name in names]

    def slots(self, setting: tuple[Group | None], dtype: np.dtype) -> dict[str, Field]:
        f, main = self.format(setting[0]), self.format(None)
        return {s: Field(f.field(s, main), Scope.ELEMENT, f.dtype(s, dtype)) for s in f.slots}

    def settings(self, tree: Tree, groups: Sequence[Group | None]) -> list[tuple[Group | None]]:
        for i in tree.floats:
            group = groups[i]
            trained = group is None or not group.frozen
            if tree.dtypes[i].kind == "c" and trained and self.format(group).is_rounded:
                raise ValueError(
                    f"{tree.label(i)} is complex, so its moments cannot be stored as "
                    f"{self.format(group).name}. Put it in a Group with moments='float32'."
                )
        return [(group,) for group in groups]

    def rules(self, setting: tuple[Group | None], step: Step, dtypes: Dtypes) -> list[Rule]:
        own, dtype = self.describe(setting), dtypes.scalar
        b1, b2, format_ = own["b1"], own["b2"], self.format(setting[0])
        rates = {"rates": (scalar(1 - b1, dtype), scalar(1 - b2, dtype))}
        corrections = self._corrections(b1, b2, step.count.astype(dtype) + 1)
        scaling = {"corrections": corrections, "eps": scalar(own["eps"], dtype)}
        if format_.is_rounded:
            return [Rule(_step_and_round, rates | scaling, {"format_": format_}, self.seed)]
        # Two rules, so that `update` can store the moments and leave the direction to XLA.
        return [Rule(_store_exactly, rates), Rule(_direction_of_state, scaling)]

    def _corrections(self, b1: Number, b2: Number, t: jax.Array) -> Corrections:
        m, g = 1 / _unfilled(b1, t), None
        if self.nesterov:
            m, g = scalar(b1, t.dtype) / _unfilled(b1, t + 1), scalar(1 - b1, t.dtype) * m
        eps_root = None
        if not is_zero(self.eps_root):
            eps_root = scalar(self.eps_root, t.dtype) * _unfilled(b2, t)
        return Corrections(m, 1 / jnp.sqrt(_unfilled(b2, t)), g, eps_root)

    def describe(self, setting: tuple[Group | None]) -> dict[str, Any]:
        found = {name: hyperparam(self, setting[0], name) for name in ("b1", "b2", "eps")}
        found |= {"nesterov": self.nesterov, "eps_root": self.eps_root}
        return found | {"moments": self.format(setting[0]).name}
