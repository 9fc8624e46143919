"""Finds an optimizer's betas, and carries moments from one pair of betas to another.

A state holds the moments before their bias correction, so they mean something else under other
betas. No state records its betas, and an Optax optimizer shows them only in what it does.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from adamw_jax._backends import Arrays
from adamw_jax._engine.plan import Plan, recording_plans
from adamw_jax._leaves.tree import PyTree, Tree, unboxed
from adamw_jax._tools import moments, nodes
from adamw_jax._tools.inspection import treatments
from adamw_jax._tools.miniature import CannotRunError, Miniature
from adamw_jax._transforms.adam import DEFAULT_B2

type Betas = Mapping[str, Sequence[Any]]
"""`(b1, b2)` by path."""

_OPTAX_B2 = 0.999
_HARMLESS = 1.02  # A factor on the length of the next few steps.
_LARGE, _SMALL = 2.0**12, 2.0**-10  # Both fit a float16 `mu`.
_LONGEST_WINDOW = 4096


def corrected(saved: Mapping[str, Arrays], count: int, old: Betas, new: Betas) -> dict[str, Arrays]:
    """The moments that the `new` betas correct to what the `old` ones made of `saved`."""
    result = dict(saved)
    for path in (saved.keys() & old.keys() & new.keys()) if count else ():
        m, v = (
            (1 - float(to) ** count) / (1 - float(before) ** count)
            if np.float32(to) != np.float32(before)
            else 1.0
            for before, to in zip(old[path], new[path], strict=True)
        )
        if (m, v) != (1, 1):
            result[path] = {name: x * (m if name == "mu" else v) for name, x in saved[path].items()}
    return result


def of_old(old_tx: optax.GradientTransformation, state: PyTree, params: PyTree) -> Betas:
    """The betas with which `old_tx` made `state`."""
    with recording_plans() as plans:
        like = old_tx.init(params)
    if not moments.adam_nodes(like):
        raise TypeError("old_tx holds no Adam. Pass the optimizer that made the state.")
    # The state may hold injected betas. But `old_tx` may also be a plainer Adam of the same betas.
    is_its_own = Tree(like).treedef == Tree(state).treedef
    return of(old_tx, plans, state if is_its_own else like, params)


def of(
    tx: optax.GradientTransformation,
    plans: Sequence[Plan],
    state: PyTree,
    params: PyTree,
    *,
    needed: bool = True,
) -> Betas:
    """The betas of `tx`, given the plans and the state that its `init` made.

    Raises if `tx` is not Adam, even where its betas are not `needed`.
    """
    own = ((path, t.hyperparams) for path, t in treatments(plans).items())
    found = {path: (h["b1"], h["b2"]) for path, h in own if "b2" in h}
    if _optax_adams(state):
        try:
            found |= _by_path(state, _measure(Miniature(tx, state, params)))
        except CannotRunError as error:
            if needed:
                raise ValueError(
                    f"The betas of the Optax optimizer cannot be read, as it does not run on small "
                    f"stand-ins for the parameters ({error}). Convert with a plain "
                    "optax.adam(0.1, b1, b2) of the same betas in its place."
                ) from error
    return {} if _are_scheduled(state) else found


def injected(state: PyTree) -> Betas:
    """The betas that `optax.inject_hyperparams` keeps in the state of an Optax Adam."""
    found: dict[str, Sequence[Any]] = {}
    for node in nodes.walk(state):
        given = getattr(node, "hyperparams", {})
        if "b1" in given and "b2" in given and len(_optax_adams(node)) == 1:
            pair = float(unboxed(given["b1"])), float(unboxed(given["b2"]))
            found |= _by_path(node, [pair]) if max(pair) < 1 else {}
    return {} if _are_scheduled(state) else found


def check_default_is_harmless(state: PyTree, count: int, old: Betas, new: Betas) -> None:
    """The two packages' defaults differ, so here a change of `b2` is likely, and not meant."""
    excess = ((1 - DEFAULT_B2**count) / (1 - _OPTAX_B2**count)) ** 0.5 if count else 1
    if excess <= _HARMLESS or _are_scheduled(state):
        return
    for path in _by_path(state, [None] * len(_optax_adams(state))).keys() - old.keys():
        b2 = new.get(path, (None, None))[1]
        # `inject_hyperparams` makes an array of a default too.
        if b2 is DEFAULT_B2 or (isinstance(b2, jax.Array) and b2 == DEFAULT_B2):
            raise ValueError(
                f"tx has the default b2={DEFAULT_B2}, and Optax's default is b2={_OPTAX_B2}. A "
                f"state does not record its b2, and at step {count} that change would make the "
                f"next steps {excess:.2f} times too long. Pass the old optimizer as old_tx, to "
                "have the moments corrected, or give tx the old run's b2 explicitly."
            )


def _optax_adams(state: PyTree) -> list[optax.ScaleByAdamState]:
    return [node for node in moments.adam_nodes(state) if isinstance(node, optax.ScaleByAdamState)]


def _are_scheduled(state: PyTree) -> bool:
    """Then the bias correction is not that of any one beta, and the moments go on as they are."""
    schedules = (getattr(node, "hyperparams_states", ()) for node in nodes.walk(state))
    return any("b1" in names or "b2" in names for names in schedules)


def _by_path(state: PyTree, values: Sequence[Any]) -> dict[str, Any]:
    """Gives each leaf the value of the Optax Adam that holds its moments."""
    trees = (Tree(node.mu) for node in _optax_adams(state))
    return {
        tree.names[i]: value for tree, value in zip(trees, values, strict=True) for i in tree.floats
    }


def _measure(miniature: Miniature) -> list[tuple[float, float]]:
    """Each Optax Adam's betas, from the share of its moments that one step keeps."""
    (_, empty), (step, full), (doubled, _) = (
        _first_step(miniature, size) for size in (0.0, _LARGE, 2 * _LARGE)
    )
    # Adam's step does not grow with the gradients. RAdam's first ones do.
    is_adam = all(
        np.linalg.norm(b) <= 1.5 * np.linalg.norm(a)
        for a, b in zip(*(_floats(tree) for tree in (step, doubled)), strict=True)
    )
    found = []
    for before, after in zip(_optax_adams(empty), _optax_adams(full), strict=True):
        columns = [_floats(x) for x in (before.mu, before.nu, after.mu, after.nu)]
        if not columns[0]:
            found.append((0.0, 0.0))  # A partition gave it no leaf.
            continue
        m, v, kept_m, kept_v = (float(column[0].real.flat[0]) for column in columns)
        b1 = _shortest((kept_m - m) / _LARGE, columns[0][0].real.dtype)
        b2 = _shortest((kept_v - v) / _LARGE**2, np.dtype(np.float32))
        # From nothing, m is (1 - b1) * g and v is (1 - b2) * g^2, whatever clipping made of g.
        is_adam &= max(b1, b2) < 1 and np.isclose(
            abs(m) * (1 - b2) ** 0.5, v**0.5 * (1 - b1), rtol=0.2, atol=1e-7
        )
        found.append((b1, b2))
    if not is_adam:
        raise ValueError(
            "The Optax optimizer keeps a ScaleByAdamState, but does not step as Adam does, as with "
            "optax.adamax, yogi or radam. Its run cannot go on as Adam's: start from tx.init."
        )
    return found


def _first_step(miniature: Miniature, size: float) -> tuple[PyTree, PyTree]:
    """The updates and the state after Adam's first step, from moments of this size."""

    def start(node: Any) -> dict[str, PyTree]:
        values = {"count": 0, "mu": size, "nu": size**2}
        return {
            name: jax.tree.map(lambda x, value=value: jnp.full_like(x, value), getattr(node, name))
            for name, value in values.items()
            if isinstance(node, optax.ScaleByAdamState)
        }

    state = nodes.replace(miniature.state, start)
    for _ in range(_LONGEST_WINDOW):  # A wrapper may gather several gradients for one step.
        updates, state = miniature.step(state, _SMALL)
        if all(unboxed(node.count) for node in _optax_adams(state)):
            return updates, state
    raise CannotRunError("its Adam takes no step")


def _floats(tree: PyTree) -> list[np.ndarray]:
    flat = Tree(tree)
    return [np.asarray(flat.leaves[i]) for i in flat.floats if np.size(flat.leaves[i])]


def _shortest(x: float, dtype: np.dtype) -> float:
    """The shortest decimal that `dtype` cannot tell from `x`: 0.9 for bfloat16's 0.8984."""
    shorter = (round(x, digits) for digits in range(1, 8))
    return next((y for y in shorter if dtype.type(y) == dtype.type(x)), x)
