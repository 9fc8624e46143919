import os

# JAX would take most of a GPU, and leave none for the other processes of `pytest -n`.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import pytest

from tests import combinations

jax.config.update("jax_num_cpu_devices", 8)


def pytest_addoption(parser):
    parser.addoption("--all-combinations", action="store_true", help="run each matrix whole")


def pytest_configure(config):
    # Compiling is most of the tests' time. This spares LLVM's passes, and leaves XLA's on.
    jax.config.update("jax_disable_most_optimizations", not config.getoption("--all-combinations"))


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--all-combinations"):
        kept = combinations.sample(items)
        config.hook.pytest_deselected(items=[item for item in items if item not in kept])
        items[:] = [item for item in items if item in kept]


@pytest.fixture(params=["auto", "xla"])
def backend(request, monkeypatch):
    monkeypatch.setenv("ADAMW_JAX_BACKEND", request.param)


@pytest.fixture
def optimised():
    """For a run that magnifies the last bit, where XLA must fuse multiply-adds like the loop."""
    before = jax.config.values["jax_disable_most_optimizations"]
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", before)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(autouse=True, scope="module")
def _free_compiled_programs():
    yield
    jax.clear_caches()
