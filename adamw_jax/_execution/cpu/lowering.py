"""Lowers a kernel to calls of its CPU loop, where the program allows it."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import mlir

from adamw_jax._execution.cpu import build, runtime
from adamw_jax._execution.kernel import Kernel, batched

LEAVES_PER_CALL = 64
"""A call costs about as much as a small leaf; XLA's compile time grows faster than its operands."""


def lower(
    ctx: mlir.LoweringRuleContext, operands: Sequence[Any], *, kernel: Kernel, tags: Sequence[int]
) -> list[Any] | None:
    """The kernel's results as MLIR values, or None if plain XLA must run it."""
    target = build.target(kernel) if _runs_here_unpartitioned(ctx) else None
    if target is None:
        return None
    scalars, leaves = kernel.split(list(zip(operands, ctx.avals_in, strict=True)))
    results: list[tuple[Any, Any]] = []
    for batch, batch_tags in zip(
        batched(leaves, LEAVES_PER_CALL), batched(tags, LEAVES_PER_CALL), strict=True
    ):
        args = [*scalars, *(x for leaf in batch for x in leaf)]
        table = runtime.table([leaf[0][1].size for leaf in batch], batch_tags)
        if kernel.summed:
            shape = (int(table[0]), target.lanes)
            sharding = ctx.avals_out[0].sharding
            avals = [aval.update(shape=shape, sharding=sharding) for aval in ctx.avals_out]
            zeros = _call_jax(
                ctx, lambda a=avals: [jnp.zeros(x.shape, x.dtype) for x in a], [], avals
            )
            aliases = {len(args) + j: j for j in range(len(avals))}
            args += zip(zeros, avals, strict=True)
        else:
            width = len(kernel.outputs)
            avals = ctx.avals_out[len(results) : len(results) + width * len(batch)]
            aliases = {
                len(scalars) + i * len(leaf) + source: i * width + result
                for i, leaf in enumerate(batch)
                for result, source in kernel.replaces.items()
                if not _is_borrowed(leaf[source][0])
            }
        call = jax.ffi.ffi_lowering(target.name, operand_output_aliases=aliases)
        values = call(_with_types(ctx, args, avals), *(x for x, _ in args), table=table)
        results += zip(values, avals, strict=True)
    if not kernel.summed:
        return [value for value, _ in results]

    def totals(*partials: jax.Array) -> list[jax.Array]:
        width = len(kernel.outputs)
        return [jnp.concatenate(partials[j::width]).sum() for j in range(width)]

    return _call_jax(ctx, totals, results, ctx.avals_out)


def _runs_here_unpartitioned(ctx: mlir.LoweringRuleContext) -> bool:
    """An exported program runs elsewhere, and XLA would gather a sharded operand to call a loop."""
    module = ctx.module_context
    if module.lowering_parameters.for_export:
        return False
    axes = module.axis_context
    if isinstance(axes, mlir.SPMDAxisContext):
        return set(axes.manual_axes) == set(axes.mesh.axis_names)
    return axes.num_devices == 1


def _is_borrowed(value: Any) -> bool:
    """Whether `value` is an argument of the whole program that its caller did not donate.

    To overwrite one, XLA would copy it first; writing to a fresh buffer saves that pass.
    The answer affects speed alone: XLA keeps the program right either way.
    """
    if not isinstance(value.owner, mlir.ir.Block):
        return False
    function = value.owner.owner.operation.attributes
    if "sym_name" not in function or function["sym_name"].value != "main":
        return False
    if "arg_attrs" not in function:
        return True
    attributes = function["arg_attrs"][mlir.ir.BlockArgument(value).arg_number]
    return "tf.aliasing_output" not in attributes and "jax.buffer_donor" not in attributes


def _with_types(
    ctx: mlir.LoweringRuleContext, args: Sequence[tuple[Any, Any]], avals_out: Sequence[Any]
) -> mlir.LoweringRuleContext:
    avals_in = [aval for _, aval in args]
    return dataclasses.replace(ctx, avals_in=avals_in, avals_out=avals_out, tokens_out=None)


def _call_jax(
    ctx: mlir.LoweringRuleContext, function: Any, args: Sequence[tuple[Any, Any]], avals: Any
) -> list[Any]:
    return mlir.lower_fun(function)(_with_types(ctx, args, avals), *(x for x, _ in args))
