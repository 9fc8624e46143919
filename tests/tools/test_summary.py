import inspect

import jax
import optax
import pytest

import adamw_jax as aj
from benchmarks import trees

GPT2 = trees.abstract(trees.gpt2(), "bfloat16")
# Older versions of Optax accumulate in the weights' dtype.
ACCUMULATOR_BYTES = (
    4 if "accumulator_dtype" in inspect.signature(optax.MultiSteps).parameters else 2
)


def row(table, path):
    return next(line.split() for line in table.splitlines() if line.startswith(path + " "))


def test_layers_fold_and_totals_are_the_states():
    tx = aj.adamw(0.1, moments="packed16", groups=[aj.Group("wpe", frozen=True)])
    table = aj.summary(tx, GPT2)
    assert row(table, "h{0..11}/up/kernel")[1:] == [
        "12",
        "(768,",
        "3072)",
        "bfloat16",
        "0.1",
        "packed16",
        "56,623,104",
    ]
    assert "no" in row(table, "h{0..11}/ln_{1..2}/scale")
    assert row(table, "wpe")[-3:] == ["frozen", "select('wpe')", "0"]
    size = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(jax.eval_shape(tx.init, GPT2)))
    assert f"State: {size:,} bytes" in table
    assert "124,439,808 parameters: 123,532,032 decay, 121,344 do not decay, 786,432 are" in table
    assert len(table.splitlines()) < 20
    assert "<table>" in table._repr_html_()


def test_layers_that_differ_are_not_folded_together():
    table = aj.summary(aj.adamw(0.1, groups=[aj.Group("h[13]/up/kernel", weight_decay=0.5)]), GPT2)
    assert "0.5" in row(table, "h{1,3}/up/kernel")


@pytest.mark.parametrize(
    ("tx", "decay", "size"),
    [
        (optax.MultiSteps(aj.adamw(0.1), 2), "0.1", 8 + ACCUMULATOR_BYTES),
        (optax.inject_hyperparams(aj.adamw, hyperparam_dtype="float32")(0.1), "traced", 8),
        (optax.chain(aj.scale_by_adam(), aj.add_decayed_weights(lambda t: 0.1)), "schedule", 8),
        (aj.adam_l2(0.1), "(L2)", 8),
        (optax.adamw(0.1), "?", 4),
    ],
)
def test_it_sees_through_wrappers(tx, decay, size):
    for _ in range(2):  # The second time too, when JAX has cached the trace of init.
        cells = row(aj.summary(tx, GPT2), "wpe")
        assert decay in cells
        assert cells[-1] == f"{size * 1024 * 768:,}"


UNCLEAR = trees.abstract(
    {"kernel": (8, 4), "bias": (4,), "latents": (8, 4), "token": (1, 4)}, "float32"
)


@pytest.mark.parametrize(
    ("mask", "guesses"),
    [
        (aj.matrices, {"latents", "token"}),
        (aj.matrices.tree, {"latents", "token"}),
        (aj.matrices | aj.select("latents"), {"token"}),
        (None, set()),
    ],
    ids=["default", "as a function", "one overruled", "no roles"],
)
def test_a_decision_that_rests_on_an_unclear_name_is_marked_as_a_guess(mask, guesses):
    table = aj.summary(aj.adamw(0.1, mask=mask), UNCLEAR)
    assert {name for name in UNCLEAR if "(guess)" in row(table, name)} == guesses
    assert ("guess" in table) == bool(guesses)


def test_the_usual_names_need_no_guess():
    assert "guess" not in aj.summary(aj.adamw(0.1), GPT2)
