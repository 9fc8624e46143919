"""One JAX primitive over many leaves, which picks its back end when it is lowered.

Only then are the platform, the partitioning and `jax.export` known. One equation for a whole
tree also keeps tracing cheap. Derivatives and `vmap` are those of the XLA back end.
"""

import functools
import math
import os
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from adamw_jax._backends import xla
from adamw_jax._backends.cpu import lowering
from adamw_jax._backends.kernel import Arrays, Kernel, Leaf, Rule, Use, signature

_SHORTEST_LAYER = 16
"""The loop starts anew at each layer, so XLA is the faster on a great many shorter ones."""


def map_leaves(
    rule: Rule, scalars: Any, leaves: Sequence[Leaf], use: Use, *, sums_by_layer: bool = False
) -> tuple[list[Arrays], Arrays]:
    """Applies `rule` to every element of every leaf. Returns each leaf's outputs, and the sums.

    All leaves have the same names and dtypes, and `scalars` is a tree. An output named as an input
    may overwrite that input. A sum is over all leaves, or with `sums_by_layer` a vector with an
    entry for each layer of each leaf.
    """
    flat_scalars, scalar_tree = jax.tree.flatten(scalars)
    kernel = Kernel(
        rule,
        scalar_tree,
        tuple(s.dtype for s in flat_scalars),
        signature(leaves[0].elements),
        signature(leaves[0].layer_scalars),
        sums_by_layer,
    )
    operands = list(flat_scalars)
    for leaf in leaves:
        operands += [leaf.elements[name] for name, _ in kernel.elements]
        operands += [leaf.layer_scalars[name] for name, _ in kernel.layer_scalars]
    params: dict[str, Any] = {
        "kernel": kernel,
        "tags": tuple(leaf.tag for leaf in leaves),
        "layer_axes": tuple(leaf.layer_axes for leaf in leaves),
    }
    if backend() == "xla" or any(map(_has_tiny_layers, leaves)):
        use = Use.FUSED
    if _is_local(kernel, operands):
        results = iter(_elementwise_p.bind(*operands, use=use, **params))
    else:
        results = iter(xla.run(*operands, **params))
    outputs = [{name: next(results) for name, _ in kernel.outputs} for _ in leaves]
    return outputs, {name: next(results) for name, _ in kernel.sums}


def _has_tiny_layers(leaf: Leaf) -> bool:
    shape, axes = np.shape(next(iter(leaf.elements.values()))), leaf.layer_axes
    return math.prod(shape[:axes]) > 1024 and math.prod(shape[axes:]) < _SHORTEST_LAYER


def backend() -> str:
    name = os.environ.get("ADAMW_JAX_BACKEND") or "auto"
    if name not in ("auto", "xla"):
        raise ValueError(f"ADAMW_JAX_BACKEND={name!r}: set it to 'auto' or 'xla', or unset it.")
    return name


def _is_local(kernel: Kernel, operands: Sequence[jax.Array]) -> bool:
    """Whether the operands' types are so plain that each result can take its input's type."""
    meshes = {jax.typeof(x).sharding.mesh for x in operands} | {jax.sharding.get_abstract_mesh()}
    if all(mesh.empty for mesh in meshes):
        return True
    if any(mesh.explicit_axes or (mesh.auto_axes and mesh.size > 1) for mesh in meshes):
        return False
    scalars, leaves = kernel.split([xla.varying_axes(x) for x in operands])
    width = len(kernel.elements)
    axes = {axes for leaf in leaves for axes in leaf[:width]}
    smaller = [*scalars, *(axes for leaf in leaves for axes in leaf[width:])]
    return len(axes) == 1 and all(s <= leaves[0][0] for s in smaller)


def _abstract_eval(*avals: Any, kernel: Kernel, layer_axes: Sequence[int], **_: Any) -> list[Any]:
    models = [leaf[0].update(weak_type=False) for leaf in kernel.split(avals)[1]]
    layers = sum(math.prod(m.shape[:n]) for m, n in zip(models, layer_axes, strict=True))
    total = lowering.reshaped(models[0], (layers,) if kernel.sums_by_layer else ())
    outputs = [m.update(dtype=dtype) for m in models for _, dtype in kernel.outputs]
    return outputs + [total.update(dtype=dtype) for _, dtype in kernel.sums]


@functools.partial(jax.jit, static_argnames=("kernel", "tags", "layer_axes", "use"))
def _jitted(*operands: jax.Array, **params: Any) -> Any:
    return _elementwise_p.bind(*operands, **params)


def _eager(*operands: jax.Array, use: Use, **params: Any) -> Any:
    if jax.config.jax_disable_jit:  # type: ignore[attr-defined]
        with jax.debug_nans(False):  # A rule may compute a NaN, and then not select it.
            results = xla.run(*operands, **params)
        return [x.copy() for x in results]  # This is checked.
    return _jitted(*operands, use=use, **params)


def _lower(ctx: mlir.LoweringRuleContext, *operands: Any, use: Use, **params: Any) -> Any:
    results = None if use is Use.FUSED else lowering.lower(ctx, operands, use=use, **params)
    by_rows = lowering.runs_whole(ctx) and "cpu" not in ctx.module_context.platforms
    in_xla = functools.partial(xla.run, by_rows=by_rows, **params)
    return results or mlir.lower_fun(in_xla)(ctx, *operands)


def _batch(operands: Sequence[Any], axes: Sequence[Any], *, use: Use, **params: Any) -> Any:
    results = jax.vmap(functools.partial(xla.run, **params), tuple(axes))(*operands)
    return results, [0] * len(results)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, use: Use, **params: Any) -> Any:
    # Materialised zero tangents would meet the infinite slope of sqrt at 0, and give NaN.
    moving = {i: t for i, t in enumerate(tangents) if not isinstance(t, ad.Zero)}

    def run(moved: dict[int, Any]) -> list[jax.Array]:
        return xla.run(*(moved.get(i, x) for i, x in enumerate(primals)), **params)

    results, slopes = jax.jvp(run, ({i: primals[i] for i in moving},), (moving,))
    return results, [
        ad.Zero(jax.typeof(x).to_tangent_aval()) if np.issubdtype(x.dtype, np.integer) else slope
        for x, slope in zip(results, slopes, strict=True)
    ]


_elementwise_p = Primitive("adamw_jax_elementwise")
_elementwise_p.multiple_results = True
_elementwise_p.def_impl(_eager)
_elementwise_p.def_abstract_eval(_abstract_eval)
# Uncached, so that the rule sees the program's own values and can tell which are donated.
mlir.register_lowering(_elementwise_p, _lower, cacheable=False)
batching.primitive_batchers[_elementwise_p] = _batch
ad.primitive_jvps[_elementwise_p] = _jvp
