import itertools

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import serialization
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import adamw_jax as aj
from tests import helpers
from tests.helpers import MOMENTS, assert_same_bits, assert_same_run, at, random_tree, run

ROUNDINGS = ["stochastic", "compensated", "nearest"]
STORAGE = {
    "float32": {},
    "bfloat16": {"moments": "bfloat16"},
    "packed16": {"moments": "packed16"},
    "packed8": {"moments": "packed8"},
    "mu_bfloat16": {"mu_dtype": "bfloat16"},
    "mu_float16": {"mu_dtype": "float16"},
    "amsgrad": {"amsgrad": True},
    "compensated": {"rounding": "compensated"},
    "groups": {"groups": [aj.Group("*bias", moments="packed16"), aj.Group("embed/*", frozen=True)]},
    "other_groups": {
        "groups": [aj.Group("*kernel", moments="packed16"), aj.Group("embed/*", frozen=True)]
    },
}


def save(path, tree):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path, tree)


def restore(path, like):
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(path, like)


def adamw(**options):
    return aj.adamw(aj.warmup_cosine(0.01, 100), clip_norm=1.0, **options)


def runs():
    for moments, rounding in itertools.product(MOMENTS, ROUNDINGS):
        params, grads = random_tree(0, "bfloat16"), random_tree(1, "bfloat16", steps=100)
        params["dense"]["bias"] = params["dense"]["bias"].astype("float32")
        yield f"{moments}-{rounding}", adamw(moments=moments, rounding=rounding), params, grads


def resume_all(folder):
    for name, tx, params, grads in runs():
        params, state = restore(f"{folder}/{name}", (params, tx.init(params)))
        with open(f"{folder}/{name}.end", "wb") as file:
            file.write(
                serialization.to_bytes(run(tx, params, at(grads, slice(50, 100)), state=state))
            )


@helpers.cpu_only
def test_a_run_resumes_bit_for_bit_in_a_new_process(tmp_path):
    for name, tx, params, grads in runs():
        save(tmp_path / name, run(tx, params, at(grads, slice(50))))
    helpers.python("-c", f"import {__name__} as t; t.resume_all({str(tmp_path)!r})")
    for name, tx, params, grads in runs():
        straight = run(tx, params, grads)
        assert_same_bits(
            serialization.from_bytes(straight, (tmp_path / f"{name}.end").read_bytes()), straight
        )


@pytest.mark.parametrize("moments", MOMENTS)
def test_state_from_eight_devices_resumes_on_two_and_on_one(moments, tmp_path):
    tx, grads = adamw(moments=moments), jax.device_get(random_tree(1, "bfloat16", steps=6))

    def start(devices):
        sharding = NamedSharding(Mesh(np.array(jax.devices("cpu")[:devices]), "x"), P("x"))
        params = jax.device_put(random_tree(0, "bfloat16"), sharding)
        return params, aj.init_sharded(tx, params)

    params, state = start(8)
    saved = run(tx, params, at(grads, slice(3)), state=state)
    save(tmp_path / "8", saved)
    expected = run(tx, saved[0], at(grads, slice(3, 6)), state=saved[1])
    for devices in (2, 1):
        params, state = restore(tmp_path / "8", start(devices))
        assert_same_bits((params, state), saved)
        assert {len(x.devices()) for x in jax.tree.leaves(state)} == {devices}
        assert_same_run(run(tx, params, at(grads, slice(3, 6)), state=state), expected)


@pytest.mark.parametrize(
    "tx",
    [
        adamw(mask=None, b2=0.999, nesterov=True, rounding="nearest", seed=1),
        aj.adamw(0.1, weight_decay=lambda step: 0.1, groups=[aj.Group("*bias", lr_scale=2.0)]),
        aj.adam(0.1, skip_nonfinite=True),
        aj.chain(aj.scale_by_adam(), aj.add_decayed_weights(), aj.scale_by_lr(0.1)),
    ],
)
def test_the_layout_depends_on_storage_alone(tx, tmp_path):
    params, state = run(aj.adamw(0.1), random_tree(), random_tree(1, steps=2))
    save(tmp_path / "state", state)
    restored = restore(tmp_path / "state", tx.init(params))
    assert_same_bits(restored, state)
    assert aj.step(tx, params, restored, params)[1].count == 3


@pytest.mark.parametrize("old", STORAGE)
def test_another_format_is_an_error_and_converts_on_request(old, tmp_path):
    params, state = run(adamw(**STORAGE[old]), random_tree(0, "bfloat16"), random_tree(1, steps=5))
    save(tmp_path / "state", state)
    assert_same_bits(aj.convert_state(adamw(**STORAGE[old]), state, params), state)
    for new in STORAGE.keys() - {old}:
        tx = adamw(**STORAGE[new])
        if {old, new} != {"groups", "other_groups"}:  # Those have the same fields.
            with pytest.raises(ValueError, match="field names"):
                serialization.from_bytes(tx.init(params), serialization.to_bytes(state))
        with pytest.raises(ValueError, match=r"structures? do not match"):
            restore(tmp_path / "state", tx.init(params))
        with pytest.raises(ValueError, match="convert_state"):
            tx.update(params, state, params)
        if "amsgrad" in (old, new) or ("groups" in old and "groups" not in new):
            with pytest.raises(ValueError, match=r"amsgrad|no moments for 'embed/embedding'"):
                aj.convert_state(tx, state, params)
            continue
        before, after = aj.get_moments(state), aj.get_moments(aj.convert_state(tx, state, params))
        assert after.count == 5
        if new == "packed8":  # It keeps the step's direction, and the root within its own gap.
            (m, v), (old_m, old_v) = ((x.mu["dense"], x.nu["dense"]) for x in (after, before))
            assert np.all(np.abs(np.log2(v["kernel"] / old_v["kernel"])) <= 4)
            ratios = [x["kernel"] / np.sqrt(y["kernel"]) for x, y in ((m, v), (old_m, old_v))]
            # The levels are those of a run that was in packed8 all along.
            _, native = run(tx, random_tree(0, "bfloat16"), random_tree(1, steps=5))
            levels, old_levels = np.array(ratios) / (0.2 * 2**native.packed8_ratio_shift)
            np.testing.assert_allclose(levels, np.round(levels), atol=1e-4)
            assert np.all(np.abs(levels - old_levels) < np.where(abs(old_levels) < 4, 1, 10))
            continue
        np.testing.assert_allclose(
            after.nu["dense"]["kernel"], before.nu["dense"]["kernel"], rtol=0.07
        )
        np.testing.assert_allclose(
            after.mu["dense"]["kernel"], before.mu["dense"]["kernel"], rtol=0.13, atol=1e-3
        )


def assert_same_or_neighbours(a, b):
    """Float32 and integer fields agree, and rounded moments are at most one code apart."""

    def codes(x):
        if x.dtype.kind != "u":
            return x.view(np.uint16)
        code = x.astype(int)
        if x.dtype == np.uint8:  # The root, and the signed ratio.
            return np.divmod(code - 1, 11)
        return code & 1023, (code >> 10 & 31) * (-1) ** (code >> 15)

    for x, y in zip(*(jax.tree.leaves(jax.device_get(s)) for s in (a, b)), strict=True):
        if x.dtype.name in ("uint8", "uint16", "bfloat16", "float16"):
            np.testing.assert_allclose(np.int64(codes(x)), np.int64(codes(y)), atol=1)
        else:
            assert_same_run(x, y)


@pytest.mark.parametrize("name", STORAGE)
def test_saved_states_of_format_version_1_open_and_take_the_same_next_step(name):
    """Never regenerate these files: they stand for users' checkpoints."""
    tx = adamw(**STORAGE[name])
    shapes = {"embed": {"embedding": (2, 3)}, "dense": {"kernel": (6, 8), "bias": (8,)}}
    params = random_tree(0, "bfloat16", shapes=shapes)
    params["dense"]["bias"] = params["dense"]["bias"].astype("float16")
    params["embed"]["embedding"] = params["embed"]["embedding"].astype("float32")
    like = {"grads": params, "now": (params, tx.init(params)), "next": (params, tx.init(params))}
    saved = serialization.from_bytes(
        like, (helpers.ROOT / f"tests/data/format_v1/{name}.msgpack").read_bytes()
    )
    assert jax.tree.map(lambda x: x.dtype, saved) == jax.tree.map(lambda x: x.dtype, like)
    params, state = aj.step(tx, saved["grads"], saved["now"][1], saved["now"][0])
    expected_params, expected_state = saved["next"]
    # The random bits are no part of the format, so what is rounded may go to its other neighbour.
    assert_same_or_neighbours(state, expected_state)
    for x, y in zip(*map(jax.tree.leaves, (params, expected_params)), strict=True):
        gap = float(jnp.finfo(x.dtype).eps) * (name != "compensated") + 1e-6
        np.testing.assert_allclose(*helpers.wide((x, y)), rtol=gap)
    for x, y in zip(
        *(jax.tree.leaves(getattr(s, "residual", ())) for s in (state, expected_state)), strict=True
    ):
        np.testing.assert_allclose(x, y, atol=4)
