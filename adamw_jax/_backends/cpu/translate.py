"""Translates a jaxpr of scalar operations into LLVM IR on vectors."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Literal

from adamw_jax._backends.cpu.abi import Unsupported

_BFLOAT16 = np.dtype(jnp.bfloat16)
_ELEMENTS = {
    "bool": "i1",
    "int8": "i8",
    "uint8": "i8",
    "int16": "i16",
    "uint16": "i16",
    "int32": "i32",
    "uint32": "i32",
    "bfloat16": "i16",  # 16-bit floats are only stored, selected and converted.
    "float16": "i16",
    "float32": "float",
    "float64": "double",
}
_FLOAT_OPS = {"add": "fadd contract", "sub": "fsub contract", "mul": "fmul contract", "div": "fdiv"}
_INT_OPS = {name: name for name in ("add", "sub", "mul", "and", "or", "xor")}
_SHIFTS = {"shift_left": "shl", "shift_right_logical": "lshr"}
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_TO_BFLOAT16 = {"exponent_bits": 8, "mantissa_bits": 7}
_CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr"}


class Cpu(NamedTuple):
    lanes: int
    part_length: int
    converts_float16: bool
    converts_bfloat16: bool


class Vector(NamedTuple):
    name: str
    dtype: np.dtype


class Translator:
    """Appends instructions to `lines`, and the intrinsics that they call to `declarations`."""

    def __init__(self, cpu: Cpu) -> None:
        self.cpu, self.lanes = cpu, cpu.lanes
        self._widened_from: dict[str, Vector] = {}
        self._numbers = itertools.count()
        self.lines: list[str] = []
        self.results: dict[str, np.dtype] = {}  # The dtype of each operation's result.
        self.declarations: dict[str, None] = {}

    def element(self, dtype: np.dtype) -> str:
        if dtype.name not in _ELEMENTS:
            raise Unsupported(f"dtype {dtype}")
        return _ELEMENTS[dtype.name]

    def type(self, dtype: np.dtype) -> str:
        return f"<{self.lanes} x {self.element(dtype)}>"

    def typed(self, x: Vector) -> str:
        return f"{self.type(x.dtype)} {x.name}"

    def emit(self, instruction: str) -> str:
        name = f"%v{next(self._numbers)}"
        self.lines.append(f"{name} = {instruction}")
        return name

    def splat(self, scalar: str, dtype: np.dtype) -> Vector:
        vector = self.type(dtype)
        first = self.emit(f"insertelement {vector} poison, {self.element(dtype)} {scalar}, i32 0")
        mask = f"<{self.lanes} x i32> zeroinitializer"
        return Vector(self.emit(f"shufflevector {vector} {first}, {vector} poison, {mask}"), dtype)

    def constant(self, value: Any, dtype: Any) -> Vector:
        array = np.asarray(value, dtype)
        element = self.element(array.dtype)
        if element in ("float", "double"):
            text = f"0x{int(array.astype(np.float64).view(np.uint64)):016X}"
        elif element == "i1":
            text = str(int(array))
        else:
            text = str(int(array.view(f"i{array.itemsize}")))
        return self.splat(text, array.dtype)

    def intrinsic(self, name: str, *args: Vector) -> str:
        dtype = args[0].dtype
        suffix = f"v{self.lanes}{'f' if dtype.kind == 'f' else 'i'}{8 * dtype.itemsize}"
        function = f"{self.type(dtype)} @llvm.{name}.{suffix}"
        types = ", ".join(self.type(x.dtype) for x in args)
        self.declarations[f"declare {function}({types})"] = None
        return self.emit(f"call {function}({', '.join(map(self.typed, args))})")

    def jaxpr(self, closed: ClosedJaxpr, args: Sequence[Vector]) -> list[Vector]:
        jaxpr = closed.jaxpr
        values = dict(zip(jaxpr.invars, args, strict=True))
        if any(getattr(v.aval, "shape", None) != () for e in jaxpr.eqns for v in e.invars):
            raise Unsupported("an operation that is not elementwise")
        for var, const in zip(jaxpr.constvars, closed.consts, strict=True):
            values[var] = self.constant(const, const.dtype)

        def read(var: Any) -> Vector:
            if isinstance(var, Literal):
                return self.constant(var.val, var.aval.dtype)  # type: ignore[attr-defined]
            return values[var]

        for eqn in jaxpr.eqns:
            name, inputs = eqn.primitive.name, [read(var) for var in eqn.invars]
            if name in _CALLS:
                results = self.jaxpr(eqn.params[_CALLS[name]], inputs)
            elif name == "reduce_precision" and eqn.params == _TO_BFLOAT16:
                results = [self.convert(self.convert(inputs[0], _BFLOAT16), inputs[0].dtype)]
            else:
                dtype = eqn.outvars[0].aval.dtype  # type: ignore[attr-defined]
                results = [Vector(self.operation(name, inputs, dtype), dtype)]
            values.update(zip(eqn.outvars, results, strict=True))
            self.results.update(results)
        return [read(var) for var in jaxpr.outvars]

    def operation(self, name: str, args: Sequence[Vector], dtype: np.dtype) -> str:
        x, y = args[0], args[-1]
        if name == "stop_gradient":
            return x.name
        if name == "convert_element_type":
            return self.convert(x, dtype).name
        if name == "bitcast_convert_type" and x.dtype.itemsize == dtype.itemsize:
            return self.cast("bitcast", x, dtype).name
        if name == "select_n" and x.dtype == bool:
            return self.emit(f"select {self.typed(x)}, {self.typed(y)}, {self.typed(args[1])}")
        pair = f"{self.typed(x)}, {y.name}"
        if x.dtype in (np.float32, np.float64):
            if name in _FLOAT_OPS:
                return self.emit(f"{_FLOAT_OPS[name]} {pair}")
            if name in _COMPARISONS:
                return self.emit(f"fcmp {'u' if name == 'ne' else 'o'}{name} {pair}")
            if name == "neg":
                return self.emit(f"fneg {self.typed(x)}")
            if name == "rsqrt":
                root = Vector(self.intrinsic("sqrt", x), dtype)
                return self.binary("fdiv", self.constant(1, dtype), root).name
            if name in ("abs", "sqrt", "min", "max"):
                llvm_name = {"abs": "fabs", "min": "minimum", "max": "maximum"}.get(name, name)
                return self.intrinsic(llvm_name, *args)
        elif x.dtype.kind in "iub":
            sign = "s" if x.dtype.kind == "i" else "u"
            if name in _INT_OPS:
                return self.emit(f"{_INT_OPS[name]} {pair}")
            if name == "not":
                return self.binary("xor", x, self.constant(~np.zeros((), dtype), dtype)).name
            if name in _SHIFTS:  # Past the width LLVM gives poison, where XLA gives zero.
                width = self.constant(8 * x.dtype.itemsize, x.dtype)
                fits = self.emit(f"icmp ult {self.typed(y)}, {width.name}")
                shifted = Vector(self.emit(f"{_SHIFTS[name]} {pair}"), dtype)
                options = [Vector(fits, np.dtype(bool)), self.constant(0, dtype), shifted]
                return self.operation("select_n", options, dtype)
            if name in _COMPARISONS:
                return self.emit(f"icmp {'' if name in ('eq', 'ne') else sign}{name} {pair}")
            if name in ("min", "max"):
                return self.intrinsic(sign + name, *args)
        raise Unsupported(f"{name} on {x.dtype}")

    def cast(self, instruction: str, x: Vector, dtype: Any) -> Vector:
        dtype = np.dtype(dtype)
        return Vector(self.emit(f"{instruction} {self.typed(x)} to {self.type(dtype)}"), dtype)

    def convert(self, x: Vector, dtype: np.dtype) -> Vector:
        float32, half = np.dtype(np.float32), f"<{self.lanes} x half>"
        wider = dtype.itemsize > x.dtype.itemsize
        if x.dtype == dtype:
            return x
        if x.dtype == _BFLOAT16:
            bits = self.binary("shl", self.cast("zext", x, np.uint32), 16)
            wide = self.cast("bitcast", bits, float32)
            self._widened_from[wide.name] = x
            return self.convert(wide, dtype)
        if np.float16 in (x.dtype, dtype) and not self.cpu.converts_float16:
            raise Unsupported("float16 on this CPU")
        if x.dtype == np.float16:
            value = self.emit(f"bitcast {self.typed(x)} to {half}")
            value = self.emit(f"fpext {half} {value} to {self.type(float32)}")
            return self.convert(Vector(value, float32), dtype)
        if x.dtype == float32 and dtype == _BFLOAT16:
            return self._widened_from.get(x.name) or self.to_bfloat16(x)
        if x.dtype == float32 and dtype == np.float16:
            value = self.emit(f"fptrunc {self.typed(x)} to {half}")
            return Vector(self.emit(f"bitcast {half} {value} to {self.type(dtype)}"), dtype)
        if x.dtype.kind == dtype.kind == "f" and dtype != np.float16:
            return self.cast("fpext" if wider else "fptrunc", x, dtype)
        if x.dtype.kind in "iub" and dtype.kind == "f" and dtype != np.float16:
            return self.cast("sitofp" if x.dtype.kind == "i" else "uitofp", x, dtype)
        if x.dtype.kind == "f" and dtype.kind in "iu":  # XLA saturates, and makes NaN 0.
            name = f"llvm.fpto{'s' if dtype.kind == 'i' else 'u'}i.sat"
            suffix = f"v{self.lanes}i{8 * dtype.itemsize}.v{self.lanes}f{8 * x.dtype.itemsize}"
            function = f"{self.type(dtype)} @{name}.{suffix}"
            self.declarations[f"declare {function}({self.type(x.dtype)})"] = None
            return Vector(self.emit(f"call {function}({self.typed(x)})"), dtype)
        if x.dtype == bool and dtype.kind in "iu":
            return self.cast("zext", x, dtype)
        if x.dtype.kind in "iu" and dtype.kind in "iu":
            if dtype.itemsize == x.dtype.itemsize:
                return Vector(x.name, dtype)
            extend = "sext" if x.dtype.kind == "i" else "zext"
            return self.cast(extend if wider else "trunc", x, dtype)
        raise Unsupported(f"conversion from {x.dtype} to {dtype}")

    def binary(self, instruction: str, x: Vector, y: Vector | int) -> Vector:
        other = y if isinstance(y, Vector) else self.constant(y, x.dtype)
        return Vector(self.emit(f"{instruction} {self.typed(x)}, {other.name}"), x.dtype)

    def to_bfloat16(self, x: Vector) -> Vector:
        """To nearest even. With no instruction for it, LLVM would call a library for each lane."""
        if self.cpu.converts_bfloat16:
            narrow = f"<{self.lanes} x bfloat>"
            value = self.emit(f"fptrunc {self.typed(x)} to {narrow}")
            return Vector(
                self.emit(f"bitcast {narrow} {value} to {self.type(_BFLOAT16)}"), _BFLOAT16
            )
        bits = self.cast("bitcast", x, np.uint32)
        odd = self.binary("and", self.binary("lshr", bits, 16), 1)
        rounded = self.binary("add", self.binary("add", bits, 0x7FFF), odd)
        is_nan = Vector(self.operation("ne", [x, x], np.dtype(bool)), np.dtype(bool))
        options = [is_nan, rounded, self.constant(0x7FC00000, np.uint32)]
        chosen = Vector(self.operation("select_n", options, bits.dtype), bits.dtype)
        return self.cast("trunc", self.binary("lshr", chosen, 16), _BFLOAT16)
