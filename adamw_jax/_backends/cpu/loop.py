"""Wraps a translated rule in a loop over one stretch of one layer of a leaf, in LLVM IR."""

import numpy as np

from adamw_jax._backends.cpu import fission, pages
from adamw_jax._backends.cpu.abi import Unsupported
from adamw_jax._backends.cpu.translate import Cpu, Translator, Vector
from adamw_jax._backends.kernel import Kernel, Signature

_UINT32 = np.dtype(np.uint32)
_PREFETCH_BYTES = 2048
_CACHE_LINE = 64


def source(kernel: Kernel, cpu: Cpu) -> str:
    """Defines `handler`, the FFI target of `kernel`. The lanes divide `runtime.ALIGNMENT`."""
    code = Translator(cpu)
    body = _body(kernel, code)
    return "\n".join(
        [PRELUDE, pages.source(), *code.declarations, body, _stretch(kernel, cpu.lanes)]
    )


STRETCH_PARAMETERS = (
    "ptr %args, ptr %rets, i64 %leaves, i64 %leaf, i64 %size, i64 %index, i64 %count, i64 %tag, "
    "i64 %layer, i64 %partial"
)
PRELUDE = """
declare ptr @adamw_jax_dispatch(ptr, ptr)
declare ptr @memcpy(ptr, ptr, i64)
declare i64 @llvm.smin.i64(i64, i64)
declare void @llvm.prefetch.p0(ptr, i32, i32, i32)

define ptr @handler(ptr %frame) {
  %error = call ptr @adamw_jax_dispatch(ptr %frame, ptr @stretch)
  ret ptr %error
}
"""


def _body(kernel: Kernel, code: Translator) -> str:
    """`@body` handles `count` elements, a positive multiple of the lanes, from `index` on.

    Only the first `valid` lanes count towards the sums.
    """
    emit, lines = code.emit, code.lines
    scalars = []
    for i, dtype in enumerate(kernel.scalar_dtypes):
        address = emit(f"load ptr, ptr {emit(f'getelementptr ptr, ptr %args, i64 {i}')}")
        scalars.append(code.splat(emit(f"load {code.element(dtype)}, ptr {address}"), dtype))
    layer_scalars = [
        code.splat(emit(f"load {code.element(dtype)}, ptr %layer{j}"), dtype)
        for j, (_, dtype) in enumerate(kernel.layer_scalars)
    ]
    # A stretch never crosses a multiple of 2^32, so the index's high word is constant.
    words = ("%index", emit("lshr i64 %index, 32"), "%tag", "%valid")
    first, high, tag, valid = (code.splat(emit(f"trunc i64 {w} to i32"), _UINT32) for w in words)
    ramp = Vector(f"<{', '.join(f'i32 {lane}' for lane in range(code.lanes))}>", _UINT32)
    first = code.binary("add", first, ramp)

    start = len(lines)
    low = code.binary("add", first, code.splat(emit("trunc i64 %i to i32"), _UINT32))
    code.results[low.name] = low.dtype
    elements = []
    for j, (_, dtype) in enumerate(kernel.elements):
        address = emit(f"getelementptr {code.element(dtype)}, ptr %in{j}, i64 %i")
        elements.append(Vector(emit(f"load {code.type(dtype)}, ptr {address}, align 1"), dtype))
    results = code.jaxpr(kernel.jaxpr, [*scalars, *elements, *layer_scalars, low, high, tag])
    outputs, terms = results[: len(kernel.outputs)], results[len(kernel.outputs) :]
    effects = []
    for j, x in enumerate(outputs):
        address = emit(f"getelementptr {code.element(x.dtype)}, ptr %out{j}, i64 %i")
        effects.append(f"store {code.typed(x)}, ptr {address}, align 1")
    for j, x in enumerate(terms):
        if x.dtype not in (np.float32, np.float64):
            raise Unsupported(f"a sum of {x.dtype}")
        effects.append(f"%total{j} = fadd contract {code.typed(x)}, %so_far{j}")

    body, effects = fission.simplify(lines[start:], effects)
    invariant, body = fission.hoist(body)
    fit = {name: d for name, d in code.results.items() if d.kind != "b" and d.itemsize <= 4}
    types = {name: code.type(d) for name, d in fit.items()}
    buffers, parts = fission.cut(body, effects, types, code.cpu.part_length)
    lines[start:] = [*buffers, *invariant, *_loops(kernel, code, parts)]

    counts = f"<{code.lanes} x i1> " + emit(f"icmp ult {code.typed(ramp)}, {valid.name}")
    for j, x in enumerate(terms):
        one, vector = code.element(x.dtype), code.type(x.dtype)
        lanes = emit(f"select {counts}, {vector} %total{j}, {vector} zeroinitializer")
        add = f"{one} @llvm.vector.reduce.fadd.v{code.lanes}f{8 * x.dtype.itemsize}"
        code.declarations[f"declare {add}({one}, {vector})"] = None
        total = emit(
            f"call reassoc {add}({one} {emit(f'load {one}, ptr %sum{j}')}, {vector} {lanes})"
        )
        lines.append(f"store {one} {total}, ptr %sum{j}")

    pointers = [f"ptr %{side}{j}" for side, arrays in _sides(kernel) for j in range(len(arrays))]
    parameters = ", ".join(["ptr %args, i64 %index, i64 %count, i64 %valid, i64 %tag", *pointers])
    head = f"define internal void @body({parameters}) noinline {{"
    return "\n".join([head, "entry:", *lines, "ret void", "}"])


def _loops(kernel: Kernel, code: Translator, parts: list[list[str]]) -> list[str]:
    """For each block of elements, a loop for each part. The last one adds to the sums."""
    last = f"%part{len(parts) - 1}"
    sums = [(j, code.type(dtype)) for j, (_, dtype) in enumerate(kernel.sums)]
    lines = ["br label %block", "block:", "%start = phi i64 [0, %entry], [%end, %part_end]"]
    for j, vector in sums:
        lines.append(f"%before{j} = phi {vector} [zeroinitializer, %entry], [%total{j}, %part_end]")
    lines += [
        f"%full = add i64 %start, {fission.BLOCK if len(parts) > 1 else '%count'}",
        "%end = call i64 @llvm.smin.i64(i64 %full, i64 %count)",
        "br label %part0",
    ]
    for k, part in enumerate(parts):
        this = f"%part{k}"
        came_from = f"%part{k - 1}" if k else "%block"
        lines += [f"part{k}:", f"%i.{k} = phi i64 [%start, {came_from}], [%next{k}, {this}]"]
        for j, vector in sums if this == last else ():
            lines.append(
                f"%so_far{j} = phi {vector} [%before{j}, {came_from}], [%total{j}, {this}]"
            )
        lines.append(f"%at.{k} = sub i64 %i.{k}, %start")
        # Each part fetches its share of the inputs ahead, so that the memory never rests.
        for j, (_, dtype) in list(enumerate(kernel.elements))[k :: len(parts)]:
            here = f"%here{j}"
            lines.append(f"{here} = getelementptr {code.element(dtype)}, ptr %in{j}, i64 %i.{k}")
            size = 0 if j in kernel.unread else code.lanes * dtype.itemsize
            for line in range(0, size, _CACHE_LINE):
                lines += [
                    f"{here}.{line} = getelementptr i8, ptr {here}, i64 {_PREFETCH_BYTES + line}",
                    f"call void @llvm.prefetch.p0(ptr {here}.{line}, i32 0, i32 3, i32 1)",
                ]
        lines += [
            *part,
            f"%next{k} = add i64 %i.{k}, {code.lanes}",
            f"%more{k} = icmp slt i64 %next{k}, %end",
            f"br i1 %more{k}, label {this}, label %part{'_end' if this == last else k + 1}",
        ]
    lines += ["part_end:", "%more = icmp slt i64 %end, %count"]
    return [*lines, "br i1 %more, label %block, label %done", "done:"]


def _sides(kernel: Kernel) -> list[tuple[str, Signature]]:
    """The kinds of buffer, in the order of `@body`'s parameters."""
    names = ("in", "layer", "out", "sum")
    arrays = kernel.elements, kernel.layer_scalars, kernel.outputs, kernel.sums
    return list(zip(names, arrays, strict=True))


def _stretch(kernel: Kernel, lanes: int) -> str:
    """`@stretch` finds a leaf's buffers, and sends its tail through zero-padded copies.

    So the tail runs the very same code.
    """
    scalars, inputs, outputs = map(len, (kernel.scalar_dtypes, kernel.inputs, kernel.outputs))
    # For each kind: its list of buffers, its first slot there, and the element to start at.
    places = {
        "in": ("%args", f"%leaf, {inputs}", scalars, "%index"),
        "layer": ("%args", f"%leaf, {inputs}", scalars + len(kernel.elements), "%layer"),
        "out": ("%rets", f"%leaf, {outputs}", 0, "%index"),
        "sum": ("%rets", f"%leaves, {outputs}", 0, "%partial"),
    }
    setup, copy_in, copy_out, whole, padded = [], [], [], [], []
    for side, arrays in _sides(kernel):
        buffers, row, first, start = places[side]
        for j, (_, dtype) in enumerate(arrays):
            x, element = f"%{side}{j}", f"[{dtype.itemsize} x i8]"
            setup += [
                f"{x}.row = mul i64 {row}",
                f"{x}.slot = add i64 {x}.row, {first + j}",
                f"{x}.at = getelementptr ptr, ptr {buffers}, i64 {x}.slot",
                f"{x}.data = load ptr, ptr {x}.at",
                f"{x} = getelementptr {element}, ptr {x}.data, i64 {start}",
            ]
            whole.append(f"ptr {x}")
            padded.append(f"ptr {x}.pad" if start == "%index" else f"ptr {x}")
            if start == "%index":
                setup += [
                    f"{x}.tail = getelementptr {element}, ptr {x}, i64 %whole",
                    f"{x}.bytes = mul i64 %rest, {dtype.itemsize}",
                    f"{x}.pad = alloca [{lanes} x {element}], align 64",
                ]
            if side == "in":
                zeros = f"<{lanes * dtype.itemsize} x i8> zeroinitializer"
                copy_in.append(f"store {zeros}, ptr {x}.pad, align 64")
                copy_in.append(f"call ptr @memcpy(ptr {x}.pad, ptr {x}.tail, i64 {x}.bytes)")
            elif side == "out":
                setup.append(f"{x}.size = mul i64 %size, {dtype.itemsize}")
                setup.append(f"call void @advise(ptr {x}.data, i64 {x}.size, i64 %index)")
                copy_out.append(f"call ptr @memcpy(ptr {x}.tail, ptr {x}.pad, i64 {x}.bytes)")
    return _STRETCH.format(
        parameters=STRETCH_PARAMETERS,
        lanes=lanes,
        setup="\n".join(setup),
        copy_in="\n".join(copy_in),
        copy_out="\n".join(copy_out),
        whole=", ".join(whole),
        padded=", ".join(padded),
    )


_STRETCH = """
define internal void @stretch({parameters}) {{
  %rest = urem i64 %count, {lanes}
  %whole = sub i64 %count, %rest
  {setup}
  %has_vectors = icmp ne i64 %whole, 0
  br i1 %has_vectors, label %vectors, label %check
vectors:
  call void @body(ptr %args, i64 %index, i64 %whole, i64 {lanes}, i64 %tag, {whole})
  br label %check
check:
  %has_tail = icmp ne i64 %rest, 0
  br i1 %has_tail, label %tail, label %done
tail:
  %tail_index = add i64 %index, %whole
  {copy_in}
  call void @body(ptr %args, i64 %tail_index, i64 {lanes}, i64 %rest, i64 %tag, {padded})
  {copy_out}
  br label %done
done:
  ret void
}}
"""
