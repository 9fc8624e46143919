"""`scale_by_adam`: Adam's moments and its step direction."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from adamw_jax import _checks as checks
from adamw_jax._checks import Number, is_zero, known
from adamw_jax._engine.stage import (
    Dtypes,
    Field,
    Prepared,
    Rule,
    Scope,
    Stage,
    Step,
    scalar,
    times,
)
from adamw_jax._leaves.groups import Group, as_groups, hyperparam
from adamw_jax._leaves.tree import PyTree, Tree
from adamw_jax._storage.formats import MOMENTS, Format, MomentsName
from adamw_jax._transforms import adam_packed8
from adamw_jax._transforms.adam_formats import Hyperparams, rules_for
from adamw_jax._transforms.chain import Transformation, alone
from adamw_jax._transforms.moving_average import MovingAverage, filled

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


class Formula(NamedTuple):
    """Adam at one step: the update is `numerator / denominator` of the new `moments`.

    Both bias corrections are folded into scalars, as in section 2 of Adam's paper. So `eps` and
    `eps_root` are at the scale of the uncorrected v. `g_scale` is there under Nesterov.
    """

    first: MovingAverage
    second: MovingAverage
    m_scale: jax.Array
    g_scale: jax.Array | None
    eps: jax.Array
    eps_root: jax.Array | None

    def moments(self, g: jax.Array, m: jax.Array, v: jax.Array) -> tuple[jax.Array, jax.Array]:
        return self.first(m, g), self.second(v, (g * g.conj()).real)

    def numerator(self, g: jax.Array, m: jax.Array) -> jax.Array:
        m_hat = times(self.m_scale, m)
        return m_hat if self.g_scale is None else m_hat + times(self.g_scale, g)

    def denominator(self, v: jax.Array, root: jax.Array | None = None) -> jax.Array:
        """`root` is `sqrt(v)`, if the caller has it."""
        if self.eps_root is not None:
            return jnp.sqrt(v + self.eps_root) + self.eps
        return (jnp.sqrt(v) if root is None else root) + self.eps


def formula_at(t: jax.Array, hyper: Hyperparams, *, exact: bool) -> Formula:
    """For step `t`, from 1. Only `exact` moments show the rounding of a beta near 1."""
    b1, b2, dtype = hyper.b1, hyper.b2, t.dtype
    first, second = (
        MovingAverage(None if exact else scalar(b, dtype), scalar(1 - b, dtype)) for b in (b1, b2)
    )
    correction = filled(b2, t)
    root = jnp.sqrt(correction)
    m_scale, g_scale = root / filled(b1, t), None
    if hyper.nesterov:
        m_scale, g_scale = root * scalar(b1, dtype) / filled(b1, t + 1), first.new * m_scale
    eps = scalar(hyper.eps, dtype)
    eps = jnp.maximum(eps * root, jnp.minimum(eps, jnp.finfo(dtype).tiny))  # Not flushed to 0.
    eps_root = None if is_zero(hyper.eps_root) else scalar(hyper.eps_root, dtype) * correction
    return Formula(first, second, m_scale, g_scale, eps, eps_root)


def _moment(name: str, dtype: Any = np.float32) -> Field:
    when_held = adam_packed8.held if name == "packed8" else None
    return Field(name, Scope.ELEMENT, dtype, when_held=when_held)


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
            self._check_format(group)
        if len(self._packed8_betas()) > 1:
            raise ValueError(
                "The leaves with moments='packed8' share one grid, which follows the betas, so a "
                "Group of them cannot have its own b1 or b2. Use moments='packed16' in that Group."
            )

    def _live_groups(self) -> list[Group | None]:
        return [None, *(group for group in self.groups if not group.frozen)]

    def _packed8_betas(self) -> list[tuple[Number, Number]]:
        """The distinct pairs. A traced beta is equal only to itself."""
        groups = (group for group in self._live_groups() if self.format(group).name == "packed8")
        found = [(hyperparam(self, g, "b1"), hyperparam(self, g, "b2")) for g in groups]
        keys = [tuple(id(b) if known(b) is None else known(b) for b in pair) for pair in found]
        return list(dict(zip(keys, found, strict=True)).values())

    def _check_format(self, group: Group | None) -> None:
        format_ = self.format(group)
        if format_.packing is None:
            return
        if self.amsgrad:
            raise ValueError(
                f"moments={format_.name!r} has no room for the third moment of amsgrad=True. "
                "Use moments='bfloat16'."
            )
        b1, b2, eps = (known(hyperparam(self, group, name)) for name in ("b1", "b2", "eps"))
        eps_root = known(self.eps_root)
        if format_.name == "packed8" and eps_root:
            raise ValueError(
                f"moments='packed8' does not support eps_root={eps_root:.6g}. Leave it at 0, or "
                "use moments='packed16'."
            )
        least = None if eps is None or eps_root is None else eps + math.sqrt(eps_root)
        format_.packing.check(b1, b2, least)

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
        shared = adam_packed8.SHIFTS if self._packed8_betas() else []
        return [*(_moment(name) for name in names), *shared]

    def slots(self, setting: tuple[Group | None], dtype: np.dtype) -> dict[str, Field]:
        f, main = self.format(setting[0]), self.format(None)
        return {s: _moment(f.field(s, main), f.dtype(s, dtype)) for s in f.slots}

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

    def prepare(self, step: Step) -> Prepared:
        betas = self._packed8_betas()
        return adam_packed8.move_grid(step, *betas[0]) if betas else Prepared()

    def rules(self, setting: tuple[Group | None], step: Step, dtypes: Dtypes) -> list[Rule]:
        own = self.describe(setting)
        hyper = Hyperparams(own["b1"], own["b2"], own["eps"], self.eps_root, bool(self.nesterov))
        format_ = self.format(setting[0])
        t = step.count.astype(np.float32 if format_.packing else dtypes.scalar) + 1
        formula = formula_at(t, hyper, exact=format_.moments == "float32")
        return rules_for(format_, formula, hyper, t, self.seed, dict(step.scalars))

    def describe(self, setting: tuple[Group | None]) -> dict[str, Any]:
        found = {name: hyperparam(self, setting[0], name) for name in ("b1", "b2", "eps")}
        found |= {"nesterov": self.nesterov, "eps_root": self.eps_root}
        return found | {"moments": self.format(setting[0]).name}
