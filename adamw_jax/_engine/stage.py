"""What a transform declares, so that the engine can run it in one pass with its neighbours."""

import dataclasses
import enum
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, ClassVar, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from adamw_jax._backends import Arrays
from adamw_jax._checks import Number, NumberOrSchedule
from adamw_jax._leaves.groups import Group
from adamw_jax._leaves.stacks import in_stack
from adamw_jax._leaves.tree import PyTree, Tree


class Scope(enum.Enum):
    """What a field of the state, or a sum, has one value for."""

    ELEMENT = "Each element of each leaf."
    LAYER = "Each leaf, or each layer of the leaves in the stage's `stack`."
    TREE = "The whole tree."


class Phase(enum.IntEnum):
    """When a stage's rules run. Within a phase, stages keep the chain's order."""

    UPDATE = 0
    ROUNDING = 1
    NEW_WEIGHT = 2


class Field(NamedTuple):
    """One field of the state.

    Attributes:
        shape: Of a field for the whole tree.
        start: The first value. For elements it may be a function of `(weight, master)`, where
            the master is the weight before it was cast, if that is known, and else the weight.
        written_when_skipped: A skipped step keeps the field's new value, not its old one.
        when_held: What a held layer's elements become, from their old values and the stage's
            scalars, if the field's meaning changes with the step. None keeps them.
        at_rest: What a field for layers becomes for a leaf with no gradient. None keeps it.
        combine: Lets several stages of a chain write this field, and merges their values.
    """

    name: str
    scope: Scope
    dtype: Any = np.float32
    shape: tuple[int, ...] = ()
    start: float | Callable[[jax.Array, jax.Array], jax.Array] = 0
    written_when_skipped: bool = False
    when_held: Callable[[jax.Array, Mapping[str, Any]], jax.Array] | None = None
    at_rest: float | None = None
    combine: Callable[[jax.Array, jax.Array], jax.Array] | None = None


class Reduction(NamedTuple):
    """Sums of `terms(x)`, over the chain's gradient or the update that reaches the stage."""

    terms: Callable[[jax.Array], Arrays]
    scope: Scope
    of: Literal["gradient", "update"] = "update"


class Rule(NamedTuple):
    """An elementwise formula, in plain `jax.numpy`. It returns the new update, or a `Result`.

    The function's parameters are filled by name: from `scalars`, from `options`, and with any of

        update      what the earlier rules made of the gradient, in float32 or wider
        gradient    the chain's input, in the same dtype
        weight      in its own dtype
        new_weight  the weight after this step, in the phase `NEW_WEIGHT`
        state       the stage's fields for this element, by the names that `Stage.slots` gives them
        noise       a function from a `noise.Quantity` to uniform uint32s, which `seed` decides

    Numbers go in `scalars`, so that one compiled loop serves all values. An array there has a
    value for each layer, along the leaf's leading axes. `options` are hashable, and compiled in.
    """

    function: Callable[..., Any]
    scalars: Mapping[str, Any] = {}
    options: Mapping[str, Hashable] = {}
    seed: Number = 0


class Result(NamedTuple):
    """What a rule changes. `sums` are totalled for each layer, and handed to `Stage.record`."""

    update: jax.Array | None = None
    state: Mapping[str, jax.Array] = {}
    sums: Mapping[str, jax.Array] = {}
    new_weight: jax.Array | None = None


class Prepared(NamedTuple):
    """The outcome of a stage's scalar work. Values for layers are vectors, as in `Step`.

    Attributes:
        scalars: For the stage's rules, which find them in `step.scalars`.
        state: New values of the stage's fields for layers and for the tree.
        veto: True skips the whole step.
        hold: True leaves that layer's weights and state as they are.
    """

    scalars: Mapping[str, jax.Array] = {}
    state: Mapping[str, jax.Array] = {}
    veto: jax.Array | None = None
    hold: jax.Array | None = None


@dataclasses.dataclass
class Step:
    """What one stage knows of a step.

    A value of the scope `LAYER` is one vector, over all layers of the leaves that take the step.

    Attributes:
        count: The steps taken so far.
        extra: The extra arguments of `update`.
        in_our_chain: Whether this is an `aj.chain`, in which a veto holds back the other members.
        some_rest: Whether some trained leaf has no gradient, and so keeps its state.
        read: Gives the old value of one of the stage's fields for layers or for the tree.
        sums: The totals of each of the stage's reductions.
        scalars: What `Stage.prepare` returned.
    """

    count: jax.Array
    extra: Mapping[str, Any]
    in_our_chain: bool
    some_rest: bool
    read: Callable[[Field], jax.Array]
    sums: Sequence[Arrays]
    scalars: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def rate(self, value: NumberOrSchedule, dtype: np.dtype) -> Any:
        """A number or a schedule, at this step. The first step is 0, as in Optax."""
        if callable(value):
            value = value(self.count)
            if np.ndim(value):
                raise ValueError(f"A schedule returned shape {np.shape(value)}, not a scalar.")
        return scalar(value, dtype)


class Dtypes(NamedTuple):
    """Of the leaves that a rule is for. `update` is None if the step applies the update itself."""

    scalar: np.dtype
    update: np.dtype | None


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Stage:
    """A transform. Each method has a default that does nothing.

    A leaf's *setting* is whatever of its treatment depends on the leaf, such as its group. Leaves
    with equal settings run together, and the stage leaves alone those whose setting is None.
    """

    kinds: ClassVar[list[type[Stage]]] = []
    """Every subclass. A state does not say which stages made it, so `metrics` asks them all."""
    phase: ClassVar[Phase] = Phase.UPDATE
    group_settings: ClassVar[tuple[str, ...]] = ()
    """The attributes of a `Group` that the stage reads."""

    groups: tuple[Group, ...] = ()
    specs: PyTree = None
    stack: str | None = None

    def __init_subclass__(cls) -> None:
        Stage.kinds.append(cls)

    # The state.

    def fields(self) -> Sequence[Field]:
        """They cannot depend on the leaves, as `optax.tree.map_params` has none."""
        return ()

    def slots(self, setting: Any, dtype: np.dtype) -> Mapping[str, Field]:
        """The fields that a leaf of this setting and dtype has, by the names that the rules use."""
        return {field.name: field for field in self.fields() if field.scope is not Scope.TREE}

    def format_name(self) -> str | None:
        """Goes into the name of the state's marker, if the fields' names do not show the format."""
        return None

    # The leaves.

    def settings(self, tree: Tree, groups: Sequence[Group | None]) -> Sequence[Hashable]:
        """Each leaf's setting, given each leaf's group."""
        return [True] * len(groups)

    def layer_axes(self, tree: Tree, settings: Sequence[Any]) -> Sequence[int]:
        """For each leaf, how many of its leading axes number its layers."""
        return [int(flag) for flag in in_stack(tree, self.stack)]

    # Its place among other packages' transformations.

    def needs_our_chain(self) -> str | None:
        """What the stage does that it could not do in an `optax.chain`, as a sentence's start."""
        return None

    def lands_on_the_grid(self) -> bool:
        """Whether its updates are whole steps of a 16-bit grid, so that nothing may scale them."""
        return False

    # One step, in this order.

    def reductions(self) -> Sequence[Reduction]:
        return ()

    def prepare(self, step: Step) -> Prepared:
        """The scalar work, once for all leaves."""
        return Prepared()

    def rules(self, setting: Any, step: Step, dtypes: Dtypes) -> Sequence[Rule]:
        return ()

    def record(self, step: Step, sums: Arrays) -> Arrays:
        """New values of fields, from the sums that the stage's rules returned."""
        return {}

    # For the tools.

    def describe(self, setting: Any) -> Mapping[str, Any]:
        """A leaf's hyperparameters by name. `summary` prints a `note`."""
        return {}

    @staticmethod
    def metrics(values: Callable[[Field], list[Any]]) -> Mapping[str, Any]:
        """What to log. `values` gives a field's value in each state that has it."""
        return {}


def scalar(value: Any, dtype: np.dtype) -> Any:
    """Python numbers stay on the host, so that they cost no operation."""
    return dtype.type(value) if isinstance(value, int | float) else jnp.asarray(value, dtype)


def times(factor: jax.Array, x: jax.Array) -> jax.Array:
    """A real factor times a real or complex array, also under strict dtype promotion."""
    return factor.astype(x.dtype) * x


def scale(update: jax.Array, factor: jax.Array) -> jax.Array:
    return times(factor, update)
