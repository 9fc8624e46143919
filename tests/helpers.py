"""Inputs, ways to run an optimizer, and an independent float64 reference."""

import functools
import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import adamw_jax as aj
from adamw_jax._engine.state import State

ROOT = Path(__file__).parent.parent
SHAPES = {"embed": {"embedding": (8, 16)}, "dense": {"kernel": (16, 24), "bias": (24,)}}
MOMENTS = ["float32", "bfloat16", "packed16", "packed8"]
FORMATS = {
    "float32": ("float32", {}),
    "bf16": ("bfloat16", {}),
    "bf16-bf16": ("bfloat16", {"moments": "bfloat16"}),
    "bf16-packed16": ("bfloat16", {"moments": "packed16"}),
    "bf16-packed8": ("bfloat16", {"moments": "packed8"}),
    "fp16-compensated": ("float16", {"moments": "packed16", "rounding": "compensated"}),
}
each_format = pytest.mark.parametrize(("dtype", "options"), FORMATS.values(), ids=FORMATS)
# The condition is a string, since a process that imports this must be free to set its devices.
cpu_only = pytest.mark.skipif("jax.default_backend() != 'cpu'", reason="about the CPU back end")


def cpu_mesh(shape, kind=jax.sharding.AxisType.Auto):
    """Of simulated devices, which a machine with one GPU has too."""
    names = ("x", "y")[: len(shape)]
    return jax.make_mesh(shape, names, (kind,) * len(shape), devices=jax.devices("cpu"))


def random_tree(seed=0, dtype="float32", steps=None, shapes=SHAPES):
    rng, lead = np.random.default_rng(seed), () if steps is None else (steps,)
    return jax.tree.map(
        lambda shape: jnp.asarray(rng.standard_normal(lead + shape), dtype),
        shapes,
        is_leaf=lambda x: isinstance(x, tuple),
    )


def at(tree, index):
    return jax.tree.map(lambda x: x[index], tree)


def wide(tree):
    return jax.tree.map(lambda x: np.asarray(x, np.float64), tree)


def stock(tx, grads, state, params, **extra):
    updates, state = tx.update(grads, state, params, **extra)
    return optax.apply_updates(params, updates), state


each_way = pytest.mark.parametrize("way", [aj.step, stock], ids=["step", "update"])


def run(tx, params, grads, way=aj.step, state=None):
    """Takes a step for each entry along the gradients' first axis."""

    def scan(carry, grads):
        return jax.lax.scan(lambda c, g: (way(tx, g, c[1], c[0]), None), carry, grads)[0]

    return jax.jit(scan)((params, tx.init(params) if state is None else state), grads)


def repeat(tx, params, grads, steps, way=aj.step, state=None):
    def loop(carry):
        return jax.lax.fori_loop(0, steps, lambda _, c: way(tx, grads, c[1], c[0]), carry)

    return jax.jit(loop)((params, tx.init(params) if state is None else state))


def compiled(tx, params, way=aj.step, state=None, **options):
    state = jax.eval_shape(tx.init, params) if state is None else state
    function = jax.jit(lambda g, p, s: way(tx, g, s, p), donate_argnums=(1, 2), **options)
    return function.lower(params, params, state).compile()


def uses_loop(text):
    return 'custom_call_target="adamw_jax_' in text or "custom_call @adamw_jax_" in text


def xla_passes_over(text, leaf):
    """The fusions of a compiled program that read or write an array of the leaf's shape."""
    shape = f"[{','.join(map(str, leaf.shape))}]"
    return [line for line in text.splitlines() if line.startswith("%fused") and shape in line]


def reference(params, grads, lr, decays, b1=0.9, b2=0.95, eps=1e-8, clip=np.inf):
    """AdamW from the paper. `lr` is a function of the step, and `decays` has one for each leaf."""
    p, treedef = jax.tree.flatten(wide(params))
    grads, decays = jax.tree.leaves(wide(grads)), jax.tree.leaves(decays)
    m, v = [0.0] * len(p), [0.0] * len(p)
    for t in range(1, len(grads[0]) + 1):
        norm = np.sqrt(sum(np.sum(g[t - 1] ** 2) for g in grads))
        for i, all_steps in enumerate(grads):
            g = all_steps[t - 1] * min(1, clip / norm)
            m[i] = b1 * m[i] + (1 - b1) * g
            v[i] = b2 * v[i] + (1 - b2) * g**2
            direction = m[i] / (1 - b1**t) / (np.sqrt(v[i] / (1 - b2**t)) + eps)
            p[i] = p[i] - lr(t - 1) * (direction + decays[i] * p[i])
    return treedef.unflatten(p)


def assert_same_bits(a, b):
    assert jax.tree.structure(a) == jax.tree.structure(b)
    for x, y in zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True):
        assert (x.dtype, x.shape) == (y.dtype, y.shape)
        assert np.asarray(x).tobytes() == np.asarray(y).tobytes()


def assert_same_run(a, b, flips=0.01):
    """Equal within float32 rounding, which may flip the odd stochastic rounding.

    Every element is bounded. `flips` is the share of a compact leaf's elements that may differ.
    """
    pairs = zip(jax.tree.leaves_with_path(a), jax.tree.leaves(b), strict=True)
    for (path, x), y in pairs:
        x, y, name = np.asarray(x), np.asarray(y), jax.tree_util.keystr(path)
        assert x.dtype == y.dtype or min(x.dtype.itemsize, y.dtype.itemsize) > 2, name
        if x.dtype.itemsize > 2:
            np.testing.assert_allclose(x, y, rtol=1e-5, atol=1e-6, err_msg=name)
        elif x.dtype.kind not in "iub":
            # A flip is one step of the grid, and a run may have two in one element.
            eps, (x, y) = float(jnp.finfo(x.dtype).eps), wide((x, y))
            typical = np.median(np.abs(y[np.isfinite(y)])) if np.isfinite(y).any() else 0
            np.testing.assert_allclose(x, y, rtol=2 * eps, atol=eps * typical, err_msg=name)
            assert np.sum((x != y) & ~np.isnan(y)) <= flips * x.size, name
        elif x.dtype.kind == "u":  # Packed moments, whose values are bounded below.
            assert np.sum(x != y) <= flips * x.size, name
    for one, other in zip(*map(_chains_in, (a, b)), strict=True):
        _assert_same_compact_state(one, other, flips)


def _chains_in(tree):
    nodes = jax.tree.leaves(tree, is_leaf=lambda x: isinstance(x, State))
    return [node for node in nodes if isinstance(node, State)]


def _assert_same_compact_state(a, b, flips):
    if any(field.startswith("packed") for field in a._fields):
        (_, m, v), (_, other_m, other_v) = (
            map(jax.tree.leaves, jax.device_get(aj.get_moments(state))) for state in (a, b)
        )
        for x, y, root, other_root in zip(
            m, other_m, *jax.tree.map(np.sqrt, (v, other_v)), strict=True
        ):
            gap = 4.01 if "packed8" in a._fields else 2.01  # From one stored root to the next.
            assert np.array_equal(np.isnan(root), np.isnan(other_root))
            assert not np.any((root > gap * other_root) | (other_root > gap * root))
            assert not np.any(np.abs(x - y) > np.maximum(np.abs(x), np.abs(y)) + root)
    for x, y in zip(*(jax.tree.leaves(getattr(s, "residual", ())) for s in (a, b)), strict=True):
        # A residual counts float32 ulps of the weight. A step's own rounding is worth more of
        # them in a weight near zero, and a flipped moment is worth any number.
        assert np.sum(np.abs(np.int32(x) - np.int32(y)) > 64) <= flips * x.size


def torch_params(torch, params, dtype=None):
    leaves = jax.tree.leaves_with_path(params)
    name = functools.partial(jax.tree_util.keystr, simple=True, separator=".")
    return {name(k): torch.tensor(np.array(x), dtype=dtype, requires_grad=True) for k, x in leaves}


def torch_run(torch, optimizer, tensors, grads, before_step=lambda step: None):
    leaves = [np.array(g) for g in jax.tree.leaves(grads)]
    for step in range(len(leaves[0])):
        for p, g in zip(tensors.values(), leaves, strict=True):
            p.grad = torch.tensor(g[step], dtype=p.dtype)
        before_step(step)
        optimizer.step()
    return [p.detach().float().numpy() for p in tensors.values()]


def python_command(*args, **env):
    """The new process compiles as this one does, so that their results have the same bits."""
    env["JAX_DISABLE_MOST_OPTIMIZATIONS"] = str(jax.config.values["jax_disable_most_optimizations"])
    env = os.environ | {"PYTHONPATH": str(ROOT), "JAX_PLATFORMS": "cpu"} | env
    return {"args": [sys.executable, *map(str, args)], "env": env, "text": True}


def python(*args, cwd=None, check=True, **env):
    result = subprocess.run(
        **python_command(*args, **env), cwd=cwd, capture_output=True, timeout=600
    )
    assert not check or result.returncode == 0, result.stderr
    return result
