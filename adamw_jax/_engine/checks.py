"""Refuses a chain that would not do what it was asked to."""

from collections.abc import Sequence

from adamw_jax._dtypes import is_16_bit
from adamw_jax._engine import enclosing
from adamw_jax._engine.grid import ON_THE_GRID, Kind
from adamw_jax._engine.plan import Plan
from adamw_jax._engine.stage import Phase


def check_groups(plan: Plan, *, complete: bool) -> None:
    """In a `complete` optimizer, no later transform can read what the stages do not."""
    tree = plan.tree
    if tree.is_partial:
        return
    for stage, found in plan.groups.items():
        used = {found[i] for i in tree.floats}
        for group in stage.groups:
            if group not in used and not group.is_optional:
                raise ValueError(
                    f"Group({group.selector}) gets no leaf: it selects none that is trained, or "
                    "earlier groups took them all. Put narrow groups before wide ones, or pass "
                    "optional=True to select() to allow this."
                )
    if not plan.trained:
        raise ValueError("The groups freeze every leaf, so nothing would train. Narrow them.")
    for i in plan.trained if complete else ():
        given = {s: g.overrides for s, found in plan.groups.items() if (g := found[i])}
        read = {name for s, names in given.items() for name in names if name in s.group_settings}
        for name in sorted(set().union(*given.values()) - read):
            raise ValueError(
                f"The group of {tree.label(i)} sets {name}, which no transform that was given it "
                "reads. Pass the same groups to every transform of the chain, or drop the setting."
            )


def check_wrapped(plans: Sequence[Plan], *, followed: bool) -> None:
    """A chain cannot see the stages that a wrapper hides, or those of a repeated transform."""
    for ends, stage in ((plan.ends, stage) for plan in plans for stage in plan.stages):
        if not ends and (reason := stage.needs_our_chain()):
            raise ValueError(
                f"{reason}, which it cannot do if it is wrapped or repeated. Make it a member of "
                "aj.chain itself, once, and put any wrapper around that whole chain."
            )
        if followed and stage.phase is Phase.NEW_WEIGHT:
            raise ValueError(
                "A wrapped transform reads the new weights, but a later member of the chain "
                "changes the update. Put the wrapper last, or the transform outside it."
            )


def check_place(plan: Plan) -> None:
    """Some stages cannot do their job from inside an `optax.chain`."""
    stages, ends = plan.stages, plan.ends
    for stage in stages:
        if not ends and (reason := stage.needs_our_chain()) and enclosing.in_optax_chain():
            raise ValueError(f"{reason}, which it cannot do in optax.chain. Use aj.chain there.")
    if any(stage.phase is Phase.NEW_WEIGHT for stage in stages):
        fate = enclosing.fate([plan.tree.names[i] for i in plan.trained])
        if fate.kind not in ON_THE_GRID:
            raise ValueError(
                f"A transform of this chain reads the new weights, but {fate.culprit} changes the "
                "update after it. Put that transform last, or use aj.chain, which does so."
            )


def may_round(plan: Plan, *, asked: bool) -> bool:
    """Refuses to round 16-bit weights' updates that would be changed and then rounded away.

    A chain that was not `asked` to round leaves it to a later optimizer of ours, if there is one.
    """
    narrow = [i for i in plan.trained if is_16_bit(plan.tree.dtypes[i])]
    fate = enclosing.fate([plan.tree.names[i] for i in narrow])
    if fate.kind in ON_THE_GRID:
        return True
    if fate.called_by_us or (fate.kind is Kind.ROUNDED_AGAIN and not asked):
        return asked
    raise ValueError(
        f"The update of {plan.tree.label(narrow[0])} is rounded for its 16-bit weight, and then "
        f"{fate.culprit} changes it, so optax.apply_updates would lose or distort small steps. "
        "Take the step with aj.step, or make aj.chain(...) the outermost transformation. For "
        "Optax's own behaviour, pass rounding='nearest'."
    )
