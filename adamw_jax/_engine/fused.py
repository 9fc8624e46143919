"""The rules of several stages, composed into one function of an element."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from adamw_jax._backends import Arrays, Position
from adamw_jax._checks import parameters_of
from adamw_jax._engine.stage import Field, Phase, Result
from adamw_jax._storage import noise
from adamw_jax._storage.floats import add_update


class Part(NamedTuple):
    """A rule without its numbers.

    Attributes:
        slots: The names and fields of its stage's state for an element.
        key: Which of the pass's random keys it uses.
    """

    function: Callable[..., Any]
    options: tuple[tuple[str, Hashable], ...]
    slots: tuple[tuple[str, Field], ...]
    phase: Phase
    key: int | None


@functools.cache
def parameters(function: Callable[..., Any]) -> tuple[str, ...]:
    return tuple(parameters_of(function))


@dataclasses.dataclass(frozen=True)
class FusedRule:
    """A back end's rule.

    Its inputs are `update`, `weight`, `gradient`, `hold`, `offset_low` and `offset_high` as far as
    they are needed, each field as `state/NAME`, and the layer scalars of part `k` as `k/NAME`.
    Its sums are named likewise. `result` is the output beside the state, if there is one.
    """

    parts: tuple[Part, ...]
    dtype: Any
    result: str | None

    def __call__(self, scalars: Any, inputs: Arrays, at: Position) -> tuple[Arrays, Arrays]:
        return self.trace(scalars, inputs, at)[:2]

    def trace(
        self, scalars: Any, inputs: Arrays, at: Position
    ) -> tuple[Arrays, Arrays, list[Result]]:
        """The outputs, the terms of the sums, and what each part returned."""
        flags = [flag != 0 for flag in (scalars["skip"], inputs.get("hold")) if flag is not None]

        def unless_skipped(new: jax.Array, old: Any) -> jax.Array:
            return jnp.where(functools.reduce(jnp.logical_or, flags), old, new) if flags else new

        def or_zero(update: jax.Array) -> jax.Array:  # Adding -0 changes nothing, not even a -0.
            return unless_skipped(update, jnp.asarray(-0.0, update.dtype))

        def new_weight() -> jax.Array:
            weight = inputs["weight"]
            new = add_update(weight, rounded_update) if rounded is None else rounded
            return unless_skipped(new, weight)

        at = _offset(at, inputs)
        update = rounded_update = inputs["update"].astype(self.dtype)
        rounded = None
        outputs: Arrays = {}
        sums: Arrays = {}
        results = []
        for k, (part, own) in enumerate(zip(self.parts, scalars["parts"], strict=True)):
            # Later rules read the state as it is stored, or XLA would keep a copy of the old one.
            stored = inputs | outputs
            available = {
                "update": or_zero(update) if part.phase is Phase.NEW_WEIGHT else update,
                "gradient": inputs.get("gradient", inputs["update"]).astype(self.dtype),
                "weight": inputs.get("weight"),
                "state": {name: stored[f"state/{field.name}"] for name, field in part.slots},
                **dict(part.options),
                **own,
                **{n.removeprefix(f"{k}/"): x for n, x in inputs.items() if n.startswith(f"{k}/")},
            }
            if part.key is not None:
                available["noise"] = functools.partial(noise.draw, scalars["keys"][part.key], at)
            if "new_weight" in parameters(part.function):
                available["new_weight"] = new_weight()
            result = part.function(
                **{name: available[name] for name in parameters(part.function) if name in available}
            )
            results.append(result := result if isinstance(result, Result) else Result(result))
            if result.update is not None:
                rounded_update = result.update
                update = update if part.phase is Phase.ROUNDING else result.update
            rounded = rounded if result.new_weight is None else result.new_weight
            for name, value in result.state.items():
                field = dict(part.slots)[name]
                old, value = inputs[f"state/{field.name}"], value.astype(field.dtype)
                if field.when_held and "hold" in inputs:
                    held = field.when_held(old, own)
                    old = held if scalars["skip"] is None else jnp.where(scalars["skip"], old, held)
                outputs[f"state/{field.name}"] = (
                    value if field.written_when_skipped else unless_skipped(value, old)
                )
            sums |= {f"{k}/{name}": term for name, term in result.sums.items()}
        if self.result is not None:
            outputs[self.result] = (
                new_weight() if self.result == "weight" else or_zero(rounded_update)
            )
        return outputs, sums, results


@functools.lru_cache(maxsize=512)  # Outside `jit`, every `update` asks.
def effects_of(rule: FusedRule, structure: Any, dtypes: tuple[Any, ...]) -> list[Result]:
    """What each part returns, as shapes, for `(scalars, inputs)` of these types."""
    shapes = structure.unflatten(jax.ShapeDtypeStruct((), dtype) for dtype in dtypes)
    at = Position(*[jax.ShapeDtypeStruct((), np.uint32)] * 3)  # type: ignore[arg-type]
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        return jax.eval_shape(rule.trace, *shapes, at)[2]


def _offset(at: Position, inputs: Arrays) -> Position:
    """A layer that runs alone draws the bits that it would draw in its stack."""
    if "offset_low" not in inputs:
        return at
    low = at.low + inputs["offset_low"]
    if "offset_high" not in inputs:
        return at._replace(low=low)
    carry = (low < inputs["offset_low"]).astype(low.dtype)
    return at._replace(low=low, high=at.high + inputs["offset_high"] + carry)
