"""One JAX primitive over many leaves, which picks its back end when it is lowered.

Only then are the platform, the partitioning and `jax.export` known. One equation for a whole
tree also keeps tracing cheap. Derivatives and `vmap` are those of the XLA back end.
"""

import functools
import os
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from adamw_jax._backends import xla
from adamw_jax._backends.cpu import lowering
from adamw_jax._backends.kernel import Arrays, Kernel, Rule, Use, batched


def map_leaves(
    rule: Rule, scalars: Any, leaves: Sequence[Arrays], tags: Sequence[int], use: Use
) -> list[Arrays]:
    """Applies `rule` to every element of every leaf.

    All leaves have the same names and dtypes, and the arrays of one leaf have one shape. `scalars`
    is a tree of arrays that broadcast. An output named as an input may overwrite that input.
    """
    kernel, results = _run(rule, scalars, leaves, tuple(tags), summed=False, use=use)
    names = [name for name, _ in kernel.outputs]
    return [dict(zip(names, result, strict=True)) for result in batched(results, len(names))]


def sum_leaves(rule: Rule, leaves: Sequence[Arrays]) -> Arrays:
    """Totals each float output of `rule` over all elements. The rule must map zeros to zeros."""
    kernel, totals = _run(rule, (), leaves, (0,) * len(leaves), summed=True, use=Use.FINAL)
    return {name: total for (name, _), total in zip(kernel.outputs, totals, strict=True)}


def _run(
    rule: Rule,
    scalars: Any,
    leaves: Sequence[Arrays],
    tags: tuple[int, ...],
    *,
    summed: bool,
    use: Use,
) -> tuple[Kernel, list[jax.Array]]:
    flat_scalars, scalar_tree = jax.tree.flatten(scalars)
    inputs = tuple((name, jax.typeof(x).dtype) for name, x in sorted(leaves[0].items()))
    kernel = Kernel(rule, scalar_tree, tuple(s.dtype for s in flat_scalars), inputs, summed)
    operands = [*flat_scalars, *(leaf[name] for leaf in leaves for name, _ in inputs)]
    if not _is_local(kernel, operands):
        return kernel, xla.run(*operands, kernel=kernel, tags=tags)
    if _backend() == "xla" or any(s.ndim for s in flat_scalars):
        use = Use.FUSED
    return kernel, _elementwise_p.bind(*operands, kernel=kernel, tags=tags, use=use)


def _backend() -> str:
    backend = os.environ.get("ADAMW_JAX_BACKEND") or "auto"
    if backend not in ("auto", "xla"):
        raise ValueError(f"ADAMW_JAX_BACKEND={backend!r}: set it to 'auto' or 'xla', or unset it.")
    return backend


def _is_local(kernel: Kernel, operands: Sequence[jax.Array]) -> bool:
    """Whether the operands' types are so plain that each result can take its input's type."""
    meshes = {jax.typeof(x).sharding.mesh for x in operands} | {jax.sharding.get_abstract_mesh()}
    if all(mesh.empty for mesh in meshes):
        return True
    if any(mesh.explicit_axes or (mesh.auto_axes and mesh.size > 1) for mesh in meshes):
        return False
    scalars, leaves = kernel.split([xla.varying_axes(x) for x in operands])
    axes = {axes for leaf in leaves for axes in leaf}
    return len(axes) == 1 and all(s <= leaves[0][0] for s in scalars)


def _abstract_eval(*avals: Any, kernel: Kernel, **_: Any) -> list[Any]:
    leaves = kernel.split(avals)[1]
    models = [leaf[0] for leaf in leaves]
    if kernel.summed:
        sharding = models[0].sharding.update(spec=jax.sharding.PartitionSpec())
        models = [models[0].update(shape=(), sharding=sharding)]
    outputs = kernel.outputs
    return [m.update(dtype=dtype, weak_type=False) for m in models for _, dtype in outputs]


@functools.partial(jax.jit, static_argnames=("kernel", "tags", "use"))
def _jitted(*operands: jax.Array, kernel: Kernel, tags: tuple[int, ...], use: Use) -> Any:
    return _elementwise_p.bind(*operands, kernel=kernel, tags=tags, use=use)


def _eager(*operands: jax.Array, use: Use, **params: Any) -> Any:
    if jax.config.jax_disable_jit:  # type: ignore[attr-defined]
        return xla.run(*operands, **params)
    return _jitted(*operands, use=use, **params)


def _lower(ctx: mlir.LoweringRuleContext, *operands: Any, use: Use, **params: Any) -> Any:
    results = None if use is Use.FUSED else lowering.lower(ctx, operands, use=use, **params)
    return results or mlir.lower_fun(functools.partial(xla.run, **params))(ctx, *operands)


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
