import jax
import pytest

jax.config.update("jax_num_cpu_devices", 8)


@pytest.fixture(params=["auto", "xla"])
def backend(request, monkeypatch):
    monkeypatch.setenv("ADAMW_JAX_BACKEND", request.param)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def nnx():
    """Skips on the pairs of JAX and Flax where NNX does not import. The extras avoid those."""
    return pytest.importorskip("flax.nnx", exc_type=ImportError)


@pytest.fixture(autouse=True, scope="module")
def _free_compiled_programs():
    yield
    jax.clear_caches()
