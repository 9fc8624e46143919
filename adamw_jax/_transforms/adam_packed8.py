"""How Adam steps on packed8, whose grid is far coarser than one step's change of a moment.

Momentum is a debt: distance that later steps will move. What rounding takes off that debt, this
step moves at once, so the errors do not add up. And the grid itself moves: its roots shrink as v
decays, so decay needs no rounding, and its levels follow v's bias correction.

No saved state depends on this file. Its constants are tuned against `benchmarks.formats`.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from adamw_jax._checks import Number
from adamw_jax._engine.stage import Field, Prepared, Scope, Step, scalar
from adamw_jax._storage import packed8
from adamw_jax._storage.floats import at_least, smaller, within
from adamw_jax._storage.noise import Noise
from adamw_jax._transforms.moving_average import MovingAverage, filled

if TYPE_CHECKING:
    from adamw_jax._transforms.adam import Formula

SHIFTS = [Field(name, Scope.TREE) for name in packed8.SHIFTS]

LARGEST_GRADIENT = packed8.LARGEST_ROOT * 2**-0.5
"""The largest root, where the grid is lowest."""

_LONGEST_STEP = 1.96  # In learning rates. Adam's own first step is 1.
# The top level holds the debt of a rare, large gradient, which is paid off at the longest step. A
# level up to `_WRITTEN_OFF` more often comes of a root that was rounded too low, and is dropped.
_WRITTEN_OFF, _STAYS_AT_THE_TOP = 5.05, 0.875
_TUNED_AT_B2 = (0.9, 0.95, 0.99, 0.999)
# In learning rates, so that one step can make up for the whole gap between two levels.
_DEBT_PER_LEVEL = (1.3, 1.85, 1.85, 1.85)
# The limit cuts a little off the mean step, and a root that strays for long adds to it.
_GAIN = (1.018, 1.06, 0.995, 0.975)
# The smallest root also stands for all below it. So much of it is taken off eps again.
_OVERSTATED = (0.3, 0.3, 0.6, 0.6)


class Terms(NamedTuple):
    """The terms on which `settle` trades a step against the stored level.

    Attributes:
        debt: The distance that later steps will move, for each level.
        slope, offset: A level above the fine ones is stored as a q of `slope * level + offset`.
    """

    debt: jax.Array
    slope: jax.Array
    offset: jax.Array


def move_grid(step: Step, b1: Number, b2: Number) -> Prepared:
    old_root, old_ratio = map(step.read, SHIFTS)
    decay = jnp.log2(scalar(_grid_beta(b2), old_root.dtype)) / 2
    root = jnp.mod(old_root + decay + 0.5, 2) - 0.5  # On reaching the next root, it starts over.
    if step.some_rest:  # The codes of a leaf that sits this step out would go stale.
        root = old_root
    ratio = ratio_shift(b1, b2, step.count.astype(root.dtype) + 1)
    scalars = {
        "root_scale": jnp.exp2(root),
        "ratio_per_level": jnp.exp2(ratio) * packed8.RATIO_PER_LEVEL,
        "root_change": jnp.exp2(old_root - root),
        "ratio_change": jnp.exp2(old_ratio - ratio),
    }
    return Prepared(scalars, dict(zip(packed8.SHIFTS, (root, ratio), strict=True)))


def ratio_shift(b1: Number, b2: Number, t: jax.Array) -> jax.Array:
    """After step `t`, from 1."""
    b1, b2 = _grid_beta(b1), _grid_beta(b2)
    spacing = _tuned(b2, _DEBT_PER_LEVEL) * scalar((1 - b1) / b1, t.dtype) / packed8.RATIO_PER_LEVEL
    return jnp.log2(spacing) - jnp.log2(filled(b2, t)) / 2


def held(packed: jax.Array, scalars: Mapping[str, Any]) -> jax.Array:
    """When the grid starts over, a code that stayed would stand for four times the root."""
    return jnp.where(scalars["root_change"] < 0.5, packed8.one_root_lower(packed), packed)


def on_the_grid(
    adam: Formula,
    debt: jax.Array,
    filling: jax.Array,
    *,
    root_scale: jax.Array,
    ratio_per_level: jax.Array,
    root_change: jax.Array,
    ratio_change: jax.Array,
) -> dict[str, Any]:
    """The rule's scalars. Its formula takes moments in the old grid's units to the new one's.

    `debt` is for each unit of `m / denominator`, and `filling` is 0 at the first step.
    """
    first, second = adam.first, adam.second
    assert first.old is not None and second.old is not None
    gain = 1 + (_tuned(second.old, _GAIN) - 1) * filling  # So that the first step is exact.
    overstated = _tuned(second.old, _OVERSTATED) * packed8.SMALLEST_ROOT
    slope = _STAYS_AT_THE_TOP / (_grid_beta(first.old) * packed8.TOP_LEVEL - _WRITTEN_OFF)
    adam = adam._replace(
        first=MovingAverage(
            first.old * root_change * ratio_change, first.new / (root_scale * ratio_per_level)
        ),
        second=MovingAverage(second.old * root_change**2, second.new / root_scale**2),
        # A step moves its whole debt too, less what `settle` finds to be stored.
        m_scale=gain * (adam.m_scale + debt) * ratio_per_level,
        g_scale=None if adam.g_scale is None else gain * adam.g_scale / root_scale,
        eps=at_least(adam.eps / root_scale - overstated, 0),
        eps_root=None,
    )
    terms = Terms(gain * debt * ratio_per_level, slope, packed8.FINE - slope * _WRITTEN_OFF)
    return {"adam": adam, "terms": terms, "root_change": root_change}


def _grid_beta(beta: Any) -> Any:
    """A schedule can take a traced beta to 0, after its first value has passed the check."""
    return at_least(beta, 0.5) if isinstance(beta, jax.Array) else beta


def _tuned(b2: Any, values: tuple[float, ...]) -> Any:
    xp = jnp if isinstance(b2, jax.Array) else np  # A number on the host costs no operation.
    return xp.interp(b2, xp.asarray(_TUNED_AT_B2, "f"), xp.asarray(values, "f")).astype("f")


def settle(
    g: jax.Array, m: jax.Array, v: jax.Array, noise: Noise, adam: Formula, terms: Terms
) -> tuple[jax.Array, jax.Array]:
    """The step, corrected for the rounding of the fresh moments, and their code."""
    root = at_least(jnp.sqrt(v), packed8.SMALLEST_ROOT)
    k, inverse_root = packed8.rounded_root(root, noise)
    # Rounding the root must not change the debt. Beside eps, a level of a lower root is worth less.
    levels_per_ratio = 1 + adam.eps * inverse_root
    to_levels = levels_per_ratio / adam.denominator(v, root)
    level = m * to_levels
    size = jnp.abs(level)
    size = smaller(size, at_least(terms.slope * size + terms.offset, packed8.FINE))
    q = packed8.rounded_q(size, level, noise)
    step = adam.numerator(g * to_levels, level) - terms.debt * packed8.fine_level(q)
    return within(step, _LONGEST_STEP) / levels_per_ratio, packed8.pack(k, q)
