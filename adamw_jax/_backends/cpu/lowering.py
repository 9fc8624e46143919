"""Lowers a kernel to calls of its CPU loop, where the program allows it."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import mlir
from jax.sharding import PartitionSpec

from adamw_jax._backends.cpu import build, calls, loop, runtime
from adamw_jax._backends.cpu.donation import Donations
from adamw_jax._backends.kernel import Kernel, Use

Typed = tuple[Any, Any]
"""An MLIR value and its abstract value."""
_FEWEST_PARTIALS = 1024
"""XLA cannot see into a loop, and runs a program of under 1,000 operations on Python's own thread.

Summing these is enough for it to dispatch the step in the background, as it does Optax's.
"""


def lower(
    ctx: mlir.LoweringRuleContext,
    operands: Sequence[Any],
    *,
    kernel: Kernel,
    tags: Sequence[int],
    layer_axes: Sequence[int],
    use: Use,
) -> list[Any] | None:
    """The kernel's results as MLIR values, or None if plain XLA must run it."""
    source = functools.partial(loop.source, kernel)
    target = build.target(source) if runs_whole_on_this_cpu(ctx) else None
    if target is None:
        return None
    typed: list[Typed] = list(zip(operands, ctx.avals_in, strict=True))
    scalars, leaves = kernel.split(typed)
    shapes = [leaf[0][1].shape for leaf in leaves]
    sizes = [math.prod(shape) for shape in shapes]
    layers = [math.prod(shape[:n]) for shape, n in zip(shapes, layer_axes, strict=True)]
    if kernel.outputs:
        leaves = [[_before_reshape(x) for x in leaf] for leaf in leaves]
    width = len(kernel.outputs)
    output_avals, sum_avals = (
        ctx.avals_out[: width * len(leaves)],
        ctx.avals_out[width * len(leaves) :],
    )
    in_place = not (use is Use.MAYBE_DISCARDED and _is_under_cond())
    module = ctx.module_context.module
    if in_place and not sum_avals:
        planned = calls.as_computed([[x for x, _ in leaf] for leaf in leaves], sizes, module)
    else:  # Results that do not overwrite their inputs are temporaries, whose space calls share.
        planned = calls.in_order(sizes, short=not in_place)
    donations = Donations(module)
    outputs: dict[int, Typed] = {}
    partials: list[Typed] = []
    owners: list[np.ndarray] = []
    for part, after in planned:
        args = [*scalars, *(x for i in part for x in leaves[i]), *(leaves[i][j] for i, j in after)]
        table = runtime.table(*([column[i] for i in part] for column in (sizes, tags, layers)))
        places = [i * width + j for i in part for j in range(width)]
        avals = [output_avals[place] for place in places]
        aliases = {
            len(scalars) + k * len(leaves[i]) + given: k * width + result
            for k, i in enumerate(part if in_place else ())
            for given, result in donations.pairs(kernel, [x for x, _ in leaves[i]]).items()
        }
        for given, result in aliases.items():
            avals[result] = reshaped(avals[result], args[given][1].shape)
        if sum_avals:  # The loop adds to partial sums, which start as zeros.
            own = runtime.layers_of_partials(table, [layers[i] for i in part])
            if not (partials or kernel.sums_by_layer):
                own = np.pad(own, (0, max(_FEWEST_PARTIALS - len(own), 0)), "edge")
            owners.append(own + sum(layers[: part[0]]))
            zeros = [reshaped(aval, own.shape) for aval in sum_avals]
            aliases |= {len(args) + j: len(places) + j for j in range(len(zeros))}
            values = _call_jax(ctx, functools.partial(_zeros, zeros), [], zeros)
            args += zip(values, zeros, strict=True)
            avals += zeros
        call = jax.ffi.ffi_lowering(target, operand_output_aliases=aliases)
        returned = call(_with_types(ctx, args, avals), *(x for x, _ in args), table=table)
        results = list(zip(returned, avals, strict=True))
        outputs |= zip(places, results, strict=False)
        partials += results[len(places) :]
    donations.commit()

    def totals(*partials: jax.Array) -> list[jax.Array]:
        joined = [jnp.concatenate(partials[j :: len(sum_avals)]) for j in range(len(sum_avals))]
        if kernel.sums_by_layer:
            return [jax.ops.segment_sum(x, np.concatenate(owners), sum(layers)) for x in joined]
        return [x.sum() for x in joined]

    return [
        x[0] if x[1].shape == aval.shape else _reshape(ctx, x, aval)
        for x, aval in ((outputs[place], aval) for place, aval in enumerate(output_avals))
    ] + (list(_call_jax(ctx, totals, partials, sum_avals)) if sum_avals else [])


def _before_reshape(x: Typed) -> Typed:
    """`pmap` squeezes each argument, and XLA copies what is reshaped before it is overwritten.

    The loop sees only a run of elements, so it can as well take the original.
    """
    value, aval = x
    if isinstance(value.owner, mlir.ir.Block) or value.owner.name != "stablehlo.reshape":
        return x
    source = value.owner.operands[0]
    return source, reshaped(aval, tuple(source.type.shape))


def reshaped(aval: Any, shape: tuple[int, ...]) -> Any:
    sharding = aval.sharding.update(spec=PartitionSpec(*[None] * len(shape)))
    return aval.update(shape=shape, sharding=sharding)


def _reshape(ctx: mlir.LoweringRuleContext, x: Typed, aval: Any) -> Any:
    return _call_jax(ctx, lambda array: [array.reshape(aval.shape)], [x], [aval])[0]


def _is_under_cond() -> bool:
    return mlir.ir.InsertionPoint.current.block.owner.operation.name == "stablehlo.case"


def _zeros(avals: Sequence[Any]) -> list[jax.Array]:
    return [jnp.zeros(aval.shape, aval.dtype) for aval in avals]


def runs_whole_on_this_cpu(ctx: mlir.LoweringRuleContext) -> bool:
    """XLA would gather a sharded operand to call a loop."""
    return list(ctx.module_context.platforms) == ["cpu"] and runs_whole(ctx)


def runs_whole(ctx: mlir.LoweringRuleContext) -> bool:
    """Whether XLA will not partition the program. An exported one may yet be, wherever it runs."""
    module = ctx.module_context
    if module.lowering_parameters.for_export:
        return False
    axes = module.axis_context
    if isinstance(axes, mlir.SPMDAxisContext):
        return set(axes.manual_axes) == set(axes.mesh.axis_names)
    return axes.num_devices == 1


def _with_types(
    ctx: mlir.LoweringRuleContext, args: Sequence[Typed], avals_out: Sequence[Any]
) -> mlir.LoweringRuleContext:
    avals_in = [aval for _, aval in args]
    return dataclasses.replace(ctx, avals_in=avals_in, avals_out=avals_out, tokens_out=None)


def _call_jax(
    ctx: mlir.LoweringRuleContext, function: Any, args: Sequence[Typed], avals: Any
) -> list[Any]:
    return mlir.lower_fun(function)(_with_types(ctx, args, avals), *(x for x, _ in args))
