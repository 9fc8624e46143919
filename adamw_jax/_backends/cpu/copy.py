"""Copies one layer out of a stack, or into it in place, in LLVM IR."""

from adamw_jax._backends.cpu import loop


def source(*, into_stack: bool) -> str:
    """The arguments are the layer's index, the stack and, for `into_stack`, the layer.

    The call's table has one leaf, whose size is that of a layer in bytes.
    """
    stack, layer = (
        ("%rets, i64 0", "%args, i64 2") if into_stack else ("%args, i64 1", "%rets, i64 0")
    )
    pointers = "ptr %in_stack, ptr %in_layer" if into_stack else "ptr %in_layer, ptr %in_stack"
    return f"""{loop.PRELUDE}
define internal void @stretch({loop.STRETCH_PARAMETERS}) {{
  %number.at = load ptr, ptr %args
  %number = load i32, ptr %number.at
  %wide = sext i32 %number to i64
  %before = mul i64 %wide, %size
  %offset = add i64 %before, %index
  %stack.at = getelementptr ptr, ptr {stack}
  %stack = load ptr, ptr %stack.at
  %in_stack = getelementptr i8, ptr %stack, i64 %offset
  %one.at = getelementptr ptr, ptr {layer}
  %one = load ptr, ptr %one.at
  %in_layer = getelementptr i8, ptr %one, i64 %index
  call ptr @memcpy({pointers}, i64 %count)
  ret void
}}
"""
