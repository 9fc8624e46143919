"""A stage that the package has never heard of gets everything from its declarations."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import adamw_jax as aj
from adamw_jax._engine.stage import Field, Prepared, Reduction, Result, Rule, Scope, Stage
from adamw_jax._transforms.chain import alone
from tests import helpers
from tests.helpers import assert_same_bits, assert_same_run, at, each_way, random_tree, run

TRACE = Field("own_trace", Scope.ELEMENT)
MASS = Field("own_mass", Scope.LAYER, start=1.0)
CALLS = Field("own_calls", Scope.TREE, np.int32, written_when_skipped=True)
LIMIT = 1e4


def magnitudes(x):
    return {"l1": jnp.abs(x)}


def smooth(update, state, mass):
    trace = 0.5 * state[TRACE.name] + update / mass
    return Result(trace, {TRACE.name: trace})


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Normalise(Stage):
    """Momentum on the gradient, over a running L1 norm of its leaf. It vetoes huge gradients."""

    def fields(self):
        return [TRACE, MASS, CALLS]

    def reductions(self):
        return [Reduction(magnitudes, Scope.LAYER), Reduction(magnitudes, Scope.TREE)]

    def prepare(self, step):
        by_leaf, in_all = (sums["l1"] for sums in step.sums)
        mass = 0.9 * step.read(MASS) + 0.1 * by_leaf
        state = {MASS.name: mass, CALLS.name: step.read(CALLS) + 1}
        return Prepared({"mass": mass}, state, veto=in_all > LIMIT)

    def rules(self, setting, step, dtypes):
        return [Rule(smooth, step.scalars)]

    @staticmethod
    def metrics(values):
        return {"calls": values(CALLS)[0]} if values(CALLS) else {}


PARAMS = random_tree(0)
GRADS = jax.tree.map(lambda g: g.at[2].multiply(1e3), random_tree(1, steps=6))


def optimizer(**options):
    return aj.chain(alone(Normalise()), aj.adamw(0.1, eps=0.01, **options))


def reference():
    """The traces that reach Adam, and the last mass, of each leaf."""

    def leaf(grads):
        mass, traces = 1.0, [0.0]
        for g in np.delete(grads, 2, axis=0):
            mass = 0.9 * mass + 0.1 * np.abs(g).sum()
            traces.append(0.5 * traces[-1] + g / mass)
        return np.stack(traces[1:]), mass

    outer, inner = jax.tree.structure(GRADS), jax.tree.structure((0, 0))
    return jax.tree.transpose(outer, inner, jax.tree.map(leaf, helpers.wide(GRADS)))


@each_way
def test_it_is_right_under_step_and_update(way, backend):
    params, state = run(optimizer(), PARAMS, GRADS, way)
    traces, masses = reference()
    decays = jax.tree.map(lambda p: 0.1 * (p.ndim > 1), PARAMS)
    assert_same_run(params, helpers.reference(PARAMS, traces, lambda _: 0.1, decays, eps=0.01))
    assert_same_run((state.own_trace, state.own_mass), (at(traces, -1), masses))
    assert [aj.metrics(state)[key] for key in ("step", "skipped_steps", "calls")] == [5, 1, 6]


@helpers.cpu_only
def test_its_reduction_and_its_rule_run_in_the_loop():
    text = helpers.compiled(optimizer(), PARAMS).as_text()
    assert helpers.uses_loop(text) and not helpers.xla_passes_over(text, PARAMS["dense"]["kernel"])


def test_its_state_is_converted_checkpointed_and_sharded(tmp_path):
    params, state = run(optimizer(), PARAMS, GRADS)
    converted = aj.convert_state(optimizer(moments="packed16"), state, params)
    for field in (TRACE, MASS, CALLS):
        assert_same_bits(getattr(converted, field.name), getattr(state, field.name))

    split = NamedSharding(Mesh(np.array(jax.devices("cpu")[:2]), "x"), P("x"))
    placed = jax.device_put(params, split)
    fresh = aj.init_sharded(optimizer(), placed)
    assert {x.sharding for x in jax.tree.leaves(fresh.own_trace)} == {split}
    assert jax.tree.leaves(fresh.own_mass) == pytest.approx([1] * 3)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", state)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "state", fresh)
    assert_same_bits(restored, state)
    assert_same_run(
        *(aj.step(optimizer(), p, s, p) for p, s in [(placed, restored), (params, state)])
    )
