import jax.numpy as jnp
import numpy as np
import pytest

from adamw_jax._storage import packed16
from benchmarks.packed16 import GRADIENTS, compare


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
    again = packed16.decode(packed16.encode(m, v, jnp.uint32(draw), jnp.uint32(draw)))
    np.testing.assert_array_equal(again, (m, v))


def test_m_and_the_root_are_unbiased():
    rng = np.random.default_rng(0)
    root = np.float32(10 ** rng.uniform(-11, 6, (40, 1)))
    m = np.float32(root * rng.choice([-1, 1], (40, 1)) * 10 ** rng.uniform(-2, 1, (40, 1)))
    draws = rng.integers(2**32, size=(2, 40, 40_000), dtype=np.uint32)
    m_back, v_back = np.float64(
        packed16.decode(packed16.encode(jnp.array(m), jnp.array(root**2), *draws))
    )
    np.testing.assert_allclose(np.sqrt(v_back).mean(1), root[:, 0], rtol=6e-4)
    assert np.all(np.abs(m_back.mean(1) - m[:, 0]) < 5 * m_back.std(1) / 200)


def test_values_out_of_range_saturate():
    v = jnp.array([1e-36, 1e36, 1.0])
    m, v = packed16.decode(
        packed16.encode(jnp.array([0, 0, -1e9]), v, *[jnp.uint32(2**32 - 1)] * 2)
    )
    np.testing.assert_array_equal(np.sqrt(v), [packed16.MIN_ROOT, packed16.MAX_ROOT, 1])
    assert m[2] == -packed16.MAX_RATIO


@pytest.mark.parametrize("b2", [0.9, 0.95, 0.999, 0.9999])
@pytest.mark.parametrize("kind", GRADIENTS)
def test_steps_follow_float32s(kind, b2):
    grads = GRADIENTS[kind](np.random.default_rng(1), (3000, 1024))
    for scale in (1e-10, 1e-3, 1e4):
        found = compare(grads * scale, b2)
        assert found["largest step"] < 2
        if b2 <= 0.999:
            assert found["path length"] == pytest.approx(1, abs=0.05)
        # With a short memory, a few sparse steps of opposite sign cancel exactly in float32. Any
        # noise then adds to the net displacement; the manual gives the figure.
        if b2 <= 0.999 and not (kind == "sparse" and b2 <= 0.95):
            assert found["displacement"] == pytest.approx(1, abs=0.05)
        if kind == "gaussian":
            assert found["rms error"] <= 0.25
            assert abs(found["mean error"]) < 0.002
