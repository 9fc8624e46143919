import itertools

import jax.numpy as jnp
import numpy as np
import pytest

import adamw_jax as aj
from adamw_jax._storage import packed16
from adamw_jax._storage.noise import Quantity
from benchmarks.formats import GRADIENTS, compare
from tests.helpers import repeat


def documented(code):
    """The format as the manual states it."""
    sign, e, f = code >> 15, code >> 12 & 7, code >> 10 & 3
    ratio = np.where(e == 0, f / 32, (1 + f / 4) * 2.0 ** (e - 4))
    root = (1 + (code & 15) / 16) * 2.0 ** ((code >> 4 & 63) - 40)
    root = np.select([code & 1023 == 0, code & 1023 == 1023], [0, np.nan], root)
    return (-1.0) ** sign * ratio * root, root**2


def test_every_code_means_what_the_manual_says():
    codes = np.arange(2**16)
    np.testing.assert_array_equal(packed16.decode(jnp.asarray(codes, "uint16")), documented(codes))


@pytest.mark.parametrize("draw", [0, 2**31, 2**32 - 1])
def test_stored_values_are_encoded_as_they_are(draw):
    m, v = packed16.decode(jnp.arange(2**16, dtype="uint16"))
    again = packed16.decode(packed16.encode(m, v, lambda _: jnp.uint32(draw)))
    np.testing.assert_array_equal(again, (m, v))


def test_m_and_the_root_are_unbiased():
    rng = np.random.default_rng(0)
    root = np.float32(10 ** rng.uniform(-11, 6, (40, 1)))
    m = np.float32(root * rng.choice([-1, 1], (40, 1)) * 10 ** rng.uniform(-2, 1, (40, 1)))
    draws = rng.integers(2**32, size=(2, 40, 40_000), dtype=np.uint32)
    noise = dict(zip((Quantity.MU, Quantity.NU), draws, strict=True)).get
    m_back, v_back = np.float64(
        packed16.decode(packed16.encode(jnp.array(m), jnp.array(root**2), noise))
    )
    np.testing.assert_allclose(np.sqrt(v_back).mean(1), root[:, 0], rtol=6e-4)
    assert np.all(np.abs(m_back.mean(1) - m[:, 0]) < 5 * m_back.std(1) / 200)


def test_values_out_of_range_saturate():
    v = jnp.array([1e-36, 1e36, 1.0])
    m, v = packed16.decode(
        packed16.encode(jnp.array([0, 0, -1e9]), v, lambda _: jnp.uint32(2**32 - 1))
    )
    np.testing.assert_array_equal(np.sqrt(v), [2.0**-40 * 17 / 16, 2.0**23 * 30 / 16, 1])
    assert m[2] == -packed16.MAX_RATIO


@pytest.mark.parametrize("borrowed", np.uint32([0, 1, 2, 3]))
def test_borrowed_bits_refine_the_ratio_and_leave_the_documented_moments_close(borrowed):
    rng = np.random.default_rng(0)
    root, ratio = (
        np.float32(10 ** rng.uniform(-9, 6, 9999)),
        np.float32(rng.uniform(-0.2, 0.2, 9999)),
    )
    code = packed16.pack(jnp.array(ratio), jnp.array(root), lambda _: jnp.uint32(2**31), borrowed)
    m, v = packed16.unpack(code, borrowed)
    np.testing.assert_allclose(m / np.sqrt(v), ratio, atol=1.001 / 64 / 2**borrowed)
    np.testing.assert_allclose(np.sqrt(v), root, rtol=2**borrowed / 32)
    m, v = documented(np.int64(code))
    np.testing.assert_allclose(m / np.sqrt(v), ratio, atol=1.5 / 64)
    np.testing.assert_allclose(np.sqrt(v), root, rtol=2**borrowed / 16)


@pytest.mark.parametrize("b1", [0.9, 0.99])
def test_without_a_gradient_nothing_moves_and_the_state_stays_zero(b1):
    tx, zeros = aj.adam(1.0, b1, 0.999, moments="packed16"), jnp.zeros(4096)
    params, state = repeat(tx, zeros, zeros, 1000)
    assert not np.any(params)
    assert not np.any(state.packed)


BETAS = [(0.9, 0.9), (0.9, 0.95), (0.9, 0.999), (0.9, 0.9999), (0.99, 0.999)]


@pytest.mark.parametrize("kind", GRADIENTS)
def test_steps_follow_float32s(kind):
    grads = np.float32(GRADIENTS[kind](np.random.default_rng(1), (3000, 1024)))
    for (b1, b2), scale in itertools.product(BETAS, (1e-10, 1e-3, 1e4)):
        found = compare(grads * scale, "packed16", b2, b1)
        assert found["largest step"] < 2, (b1, b2, scale)
        assert found["path length"] == pytest.approx(1, abs=0.05), (b1, b2, scale)
        assert found["distance"] == pytest.approx(1, abs=0.05), (b1, b2, scale)
        if kind == "gaussian":
            assert found["rms error"] <= (0.25 if b1 < 0.99 else 0.3), (b1, b2, scale)
            assert abs(found["mean error"]) < (0.002 if b1 < 0.99 else 0.01), (b1, b2, scale)
