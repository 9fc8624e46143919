"""`chain`: any transformations as one, with this package's fused."""

from collections.abc import Sequence

import optax

from adamw_jax._engine.chain import Chain, Member
from adamw_jax._engine.stage import Phase, Stage
from adamw_jax._transforms.rounding import Rounding

type Transformation = optax.GradientTransformationExtraArgs


def chain(*transforms: optax.GradientTransformation) -> Transformation:
    """Applies any Optax transformations in order, as `optax.chain` does, with three differences.

    Neighbouring transforms of this package run as one pass over memory, and share one `count`.
    A skipped step holds back every member. And the step of a 16-bit weight is rounded once, after
    the last member, so any member may scale it.

    Members from other packages see float32 weights and updates, at `init` too. A chain that has
    one is taken to be a whole optimizer: with 16-bit weights its `update` needs `params`, and
    returns a step that is ready to be added. To only prepare a gradient, use `optax.chain`.
    """
    members: list[Member] = []
    for position, tx in enumerate(transforms):
        if not (hasattr(tx, "init") and hasattr(tx, "update")):
            raise TypeError(
                f"Argument {position} of chain is {tx!r}, not an Optax transformation. Pass "
                "each as its own argument, and call its factory: chain(scale_by_adam(), ...)."
            )
        ours = Chain.of(tx)
        if ours and not _claimed(ours.members) & _claimed(members):
            members += ours.members
        else:  # Also a second Adam, say, which needs a state of its own.
            members.append(optax.with_extra_args_support(tx))
    return Chain(members, Rounding(), in_our_chain=True).transformation()


def alone(*stages: Stage) -> Transformation:
    """Stages as a transformation that also works outside `chain`."""
    return Chain(stages, Rounding(), in_our_chain=False).transformation()


def _claimed(members: Sequence[Member]) -> set[str]:
    """What of the state only one stage can have. Of several roundings, only the last is run."""
    stages = [m for m in members if isinstance(m, Stage) and m.phase is not Phase.ROUNDING]
    fields = {field.name for stage in stages for field in stage.fields() if not field.combine}
    return fields | {"marker" for stage in stages if stage.format_name()}
