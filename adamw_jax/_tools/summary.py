"""A table of what each leaf gets and costs."""

import collections
import html
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import optax
from tabulate import tabulate

from adamw_jax._checks import known
from adamw_jax._dtypes import is_inexact
from adamw_jax._engine.plan import recording_plans
from adamw_jax._leaves.roles import guessing_otherwise, roles
from adamw_jax._leaves.tree import PyTree, Tree
from adamw_jax._tools.inspection import Treatment, owners, treatments

_HEADERS = ("path", "leaves", "shape", "dtype", "decay", "group", "moments", "also", "state bytes")


class Summary(str):
    """The table as text. A notebook shows it as HTML."""

    html: str

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return self.html


def summary(tx: optax.GradientTransformation, params: PyTree) -> Summary:
    """Lists each leaf's decay, group and state bytes, with repeated layers folded, and totals.

    A decision is marked as a guess if it rests on a role that the leaf's name and shape leave open.
    It allocates nothing, and `params` may be `jax.ShapeDtypeStruct`s.
    """
    tree, (state, treated) = Tree(params), _inspect(tx, params)
    guesses = _guesses(tx, tree, treated)
    state_bytes: collections.Counter[int | None] = collections.Counter()
    for owner, dtype, shape in zip(owners(state, tree), state.dtypes, state.shapes, strict=True):
        state_bytes[owner] += 0 if dtype is None else math.prod(shape) * dtype.itemsize

    alike = collections.defaultdict(list)
    totals: collections.Counter[str] = collections.Counter()
    for i, (name, shape, dtype) in enumerate(
        zip(tree.names, tree.shapes, tree.dtypes, strict=True)
    ):
        if dtype is not None:
            t = treated.get(name, Treatment(trained=is_inexact(dtype)))
            decay = _decay(t)
            totals["all"] += math.prod(shape)
            totals[decay if decay in ("no", "frozen", "?") else "yes"] += math.prod(shape)
            moments = t.hyperparams.get("moments", "") if t.trained else ""
            cells = (
                str(shape),
                str(dtype),
                f"{decay} (guess)" if name in guesses else decay,
                str(t.group.selector) if t.group else "",
                moments,
                ", ".join(dict.fromkeys(t.notes)) if t.trained else "",
            )
            alike[tuple(re.split(r"\d+", name)), cells, state_bytes[i]].append(name)
    rows = [
        (_fold(names), len(names), *cells, len(names) * size)
        for (_, cells, size), names in alike.items()
    ]
    kinds = {"yes": "decay", "no": "do not decay", "frozen": "are frozen", "?": "are left to Optax"}
    counts = ", ".join(f"{totals[key]:,} {words}" for key, words in kinds.items() if totals[key])
    total = state_bytes.total()
    footer = (
        f"{totals['all']:,} parameters: {counts}.\n"
        f"State: {total:,} bytes, {total / max(totals['all'], 1):.2f} a parameter."
    )
    if guesses:
        footer += "\n(guess): the name and shape do not settle whether the leaf is a matrix."

    used = [j for j in range(len(_HEADERS)) if any(row[j] != "" for row in rows)]
    table = {_HEADERS[j]: [row[j] for row in rows] for j in used}
    result = Summary(f"{tabulate(table, 'keys', intfmt=',')}\n{footer}")
    result.html = f"{tabulate(table, 'keys', 'html', intfmt=',')}<pre>{html.escape(footer)}</pre>"
    return result


def _inspect(tx: optax.GradientTransformation, params: PyTree) -> tuple[Tree, dict[str, Treatment]]:
    with recording_plans() as plans:
        state = jax.eval_shape(lambda p: tx.init(p), params)  # A new function is not cached.
    return Tree(state), treatments(plans)


def _guesses(
    tx: optax.GradientTransformation, tree: Tree, treated: Mapping[str, Treatment]
) -> set[str]:
    """The leaves that would be treated differently had their roles been guessed the other way."""
    unsure = {tree.names[i] for i, role in roles(tree).items() if role.guessed}
    if not unsure:
        return unsure
    try:
        with guessing_otherwise():
            _, otherwise = _inspect(tx, tree.tree)
    except ValueError:  # A selector would then find nothing, so much rests on the guesses.
        return unsure

    def outcome(t: Treatment | None) -> object:
        return t and (_decay(t), t.group and str(t.group.selector))

    return {name for name in unsure if outcome(treated.get(name)) != outcome(otherwise.get(name))}


def _decay(t: Treatment) -> str:
    if not t.trained:
        return "frozen"
    weight_decay = t.hyperparams.get("weight_decay")
    if weight_decay is None:
        return "?"
    value = known(weight_decay)
    if value == 0:
        return "no"
    amount = "schedule" if callable(weight_decay) else "traced" if value is None else f"{value:g}"
    return amount if t.decoupled else f"{amount} (L2)"


def _fold(names: Sequence[str]) -> str:
    """`h0/w`, `h1/w` and `h2/w` give `h{0..2}/w`."""

    def fold(parts: Any) -> str:
        if len(set(parts)) == 1:
            return parts[0]
        numbers = sorted(set(map(int, parts)))
        if numbers[-1] - numbers[0] == len(numbers) - 1:
            return f"{{{numbers[0]}..{numbers[-1]}}}"
        return "{" + ",".join(map(str, numbers)) + "}"

    return "".join(map(fold, zip(*(re.split(r"(\d+)", name) for name in names), strict=True)))
