"""A pytest plugin that runs Optax's own tests on this package, under Optax's defaults.

    pytest -c /dev/null -p tests.optax_suite -k "not LBFGS" --pyargs optax._src.alias_test \\
        optax._src.sharding_test optax._src.transform_test optax.schedules._inject_test \\
        optax.transforms._accumulation_test

The failures that remain are the deliberate differences that the manual lists.
"""

import functools
import types

import optax
from optax._src import alias, transform

import adamw_jax as aj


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


for function in (adam, adamw):
    for module in (optax, alias):
        setattr(module, function.__name__, function)
        setattr(module, "n" + function.__name__, functools.partial(function, nesterov=True))
alias.transform = types.SimpleNamespace(**vars(transform))  # Its other optimizers stay its own.
transform.scale_by_adam = scale_by_adam
transform.add_decayed_weights = add_decayed_weights
optax.transforms.clip_by_global_norm = aj.clip_by_global_norm
