"""Runs Optax 0.2.9's own tests on this package, under Optax's defaults.

    python -m tests.optax_suite

It succeeds if exactly the tests in `EXPECTED_FAILURES` fail. Those are the deliberate differences
that docs/from-optax.md lists.
"""

import functools
import os
import sys
import types

import optax
import pytest
from optax._src import alias, transform

import adamw_jax as aj

MODULES = [
    "optax._src.alias_test",
    "optax._src.sharding_test",
    "optax._src.transform_test",
    "optax.schedules._inject_test",
    "optax.transforms._accumulation_test",
]
EXPECTED_FAILURES = {
    # A moment is real or complex as its leaf is, and is float32 for 16-bit weights.
    *(f"test_explicit_dtype{case}" for case in (7, 8, 10, 11, 19, 20, 28, 29, 43, 44)),
    # A complex leaf cannot have a 16-bit first moment.
    "test_explicit_dtype25",
    "test_explicit_dtype26",
    # Updates between stages are float32, in which eps cannot underflow.
    "test_eps_root_underflow_raises_adam",
    "test_eps_underflow_raises_adam",
    "test_float16_normal_eps_zero_gradient_adam",
    # Our bias correction is more exact than that of the optimizer that this compares with.
    "test_rms_match_adam",
    # A 16-bit b1 or b2 is refused.
    "test_hyperparam_default_dtype_bf16",
    "test_hyperparam_default_dtype_f32",
    "test_hyperparam_dtypes_bf16hyp f32param bf16grad",
    "test_hyperparam_dtypes_bf16hyp f32param f32_grads",
}


def scale_by_adam(b1=0.9, b2=0.999, eps=1e-8, eps_root=0.0, mu_dtype=None, *, nesterov=False):
    return aj.scale_by_adam(b1, b2, eps, eps_root=eps_root, mu_dtype=mu_dtype, nesterov=nesterov)


def add_decayed_weights(weight_decay=0.0, mask=None):
    return aj.add_decayed_weights(weight_decay, mask)


def adamw(
    learning_rate,
    b1=0.9,
    b2=0.999,
    eps=1e-8,
    eps_root=0.0,
    mu_dtype=None,
    weight_decay=1e-4,
    mask=None,
    *,
    nesterov=False,
):
    return aj.adamw(**locals())


def adam(learning_rate, b1=0.9, b2=0.999, eps=1e-8, eps_root=0.0, mu_dtype=None, *, nesterov=False):
    return aj.adam(**locals())


def replace_optax():
    for function in (adam, adamw):
        for module in (optax, alias):
            setattr(module, function.__name__, function)
            setattr(module, "n" + function.__name__, functools.partial(function, nesterov=True))
    # Its other optimizers stay its own.
    alias.transform = types.SimpleNamespace(**vars(transform))
    transform.scale_by_adam = scale_by_adam
    transform.add_decayed_weights = add_decayed_weights
    optax.transforms.clip_by_global_norm = aj.clip_by_global_norm


class Failures:
    """A pytest plugin that notes which tests fail. An `xfail` mark would miss their subtests."""

    def __init__(self):
        self.names = set()

    def pytest_runtest_logreport(self, report):
        if report.failed:
            self.names.add(report.nodeid.rpartition("::")[2])


def main():
    replace_optax()
    failures = Failures()
    options = ["-q", "--tb=line", "-c", os.devnull, "-p", "no:cacheprovider", "-k", "not LBFGS"]
    status = pytest.main([*options, *sys.argv[1:], "--pyargs", *MODULES], plugins=[failures])
    if status not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
        sys.exit(status)
    surprises = [f"{name} failed" for name in failures.names - EXPECTED_FAILURES]
    surprises += [f"{name} did not fail" for name in EXPECTED_FAILURES - failures.names]
    if surprises:
        sys.exit("\n".join(f"Unexpected: {surprise}" for surprise in sorted(surprises)))
    print(f"As expected, {len(EXPECTED_FAILURES)} tests fail on deliberate differences.")


if __name__ == "__main__":
    main()
