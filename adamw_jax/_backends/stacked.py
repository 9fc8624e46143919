"""Reads and overwrites one layer of a stacked array, inside a loop over the layers.

To slice a bfloat16 array, XLA's CPU back end first widens all of it to float32, which costs more
memory than the stack's gradient. So on a CPU these are copies of bytes, through the FFI.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from adamw_jax._backends.cpu import build, copy, lowering, runtime
from adamw_jax._backends.primitive import backend


def take_layer(stack: jax.Array, index: jax.Array) -> jax.Array:
    return _run(index, stack)


def put_layer(stack: jax.Array, layer: jax.Array, index: jax.Array) -> jax.Array:
    return _run(index, stack, layer)


def _run(index: jax.Array, stack: jax.Array, *layer: jax.Array) -> jax.Array:
    plain = jax.typeof(stack).sharding.mesh.empty and jax.sharding.get_abstract_mesh().empty
    if plain and stack.dtype == jnp.bfloat16 and stack.size and backend() != "xla":
        return _layer_p.bind(jnp.clip(index, 0, len(stack) - 1).astype(jnp.int32), stack, *layer)
    return _in_xla(index, stack, *layer)


def _in_xla(index: jax.Array, stack: jax.Array, *layer: jax.Array) -> jax.Array:
    if layer:
        return jax.lax.dynamic_update_index_in_dim(stack, layer[0], index, 0)
    return jax.lax.dynamic_index_in_dim(stack, index, keepdims=False)


def _abstract_eval(index: Any, stack: Any, *layer: Any) -> Any:
    return stack if layer else lowering.reshaped(stack, stack.shape[1:])


def _lower(ctx: mlir.LoweringRuleContext, *operands: Any) -> Any:
    stack, puts = ctx.avals_in[1], len(operands) == 3
    on_this_cpu = lowering.runs_whole_on_this_cpu(ctx)
    target = build.target(lambda _: copy.source(into_stack=puts)) if on_this_cpu else None
    if target is None:
        return mlir.lower_fun(_in_xla, multiple_results=False)(ctx, *operands)
    table = runtime.table([2 * stack.size // stack.shape[0]], [0], [1])  # type: ignore[attr-defined]
    call = jax.ffi.ffi_lowering(target, operand_output_aliases={1: 0} if puts else {})
    return call(ctx, *operands, table=table)


def _jvp(primals: Any, tangents: Any) -> Any:
    slopes = tuple(map(ad.instantiate_zeros, tangents[1:]))
    return jax.jvp(lambda *arrays: _in_xla(primals[0], *arrays), tuple(primals[1:]), slopes)


_layer_p = Primitive("adamw_jax_layer")
_layer_p.def_impl(_in_xla)
_layer_p.def_abstract_eval(_abstract_eval)
mlir.register_lowering(_layer_p, _lower)
batching.primitive_batchers[_layer_p] = lambda args, axes: (
    jax.vmap(_in_xla, tuple(axes))(*args),
    0,
)
ad.primitive_jvps[_layer_p] = _jvp
