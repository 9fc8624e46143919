"""Compiles a kernel's loop for this CPU with llvmlite, and registers it with XLA."""

import ctypes
import functools
import hashlib
import os
import platform
import sys
import threading
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from adamw_jax._backends.cpu import abi, runtime
from adamw_jax._backends.cpu.translate import Cpu

_LOCK = threading.Lock()


class Host(NamedTuple):
    engine: Any
    machine: Any
    cpu: Cpu


def target(source: Callable[[Cpu], str]) -> str | None:
    """The name of the FFI target with this LLVM IR, or None if there can be none."""
    with _LOCK:
        host = _host()
        if host is None:
            return None
        try:
            return _register(source(host.cpu))
        except abi.Unsupported:
            return None


@functools.cache
def _register(source: str) -> str:
    # Named by its code, so that a program from the persistent compilation cache finds it again.
    name = "adamw_jax_" + hashlib.sha256(source.encode()).hexdigest()[:16]
    host = _host()
    assert host is not None
    address = _compile(host, source.replace("@handler", f"@{name}"), name)
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(ctypes.c_void_p(address)), platform="cpu")
    return name


@functools.cache
def _host() -> Host | None:
    """Builds the shared runtime, once. Where that cannot be done, warns and returns None."""
    try:
        if os.name != "posix" or sys.maxsize < 2**32 or sys.byteorder != "little":
            raise abi.Unsupported("it needs a 64-bit little-endian POSIX system")
        minor_version = abi.check(abi.read_header())
        import llvmlite.binding as llvm

        if llvm.llvm_version_info < (20,):  # Earlier releases of llvmlite cannot parse `ptr`.
            raise abi.Unsupported("it needs llvmlite 0.45 or later")
        llvm.check_jit_execution()
    except (abi.Unsupported, ImportError, OSError) as error:
        warnings.warn(
            f"adamw_jax cannot use its CPU loop ({error}), and runs as plain XLA, which is slower. "
            "Set ADAMW_JAX_BACKEND=xla to choose that without this warning.",
            stacklevel=2,
        )
        return None
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    features = llvm.get_host_cpu_features()
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
        cpu=llvm.get_host_cpu_name(), features=features.flatten(), opt=2, jit=True
    )
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(engine))  # XLA's threads may outlive Python.
    cpu = Cpu(
        # Several registers of float32, whose chains of instructions overlap: four on AVX-512 and
        # NEON, and two on AVX2, which has half as many registers.
        lanes=64 if features.get("avx512bw") else 16,
        # In instructions. More registers hold more constants. Tuned on Zen 5 and on Zen 3.
        part_length=40 if features.get("avx512bw") else 18,
        converts_float16=features.get("f16c") or platform.machine() in ("aarch64", "arm64"),
        converts_bfloat16=features.get("avx512bf16", False),
    )
    host = Host(engine, machine, cpu)
    _compile(host, runtime.source(minor_version), "adamw_jax_dispatch")
    return host


def _compile(host: Host, source: str, entry: str) -> int:
    import llvmlite.binding as llvm

    module = llvm.parse_assembly(source)
    module.triple, module.data_layout = host.machine.triple, str(host.machine.target_data)
    module.verify()
    passes = llvm.create_new_module_pass_manager()
    passes.add_instruction_combine_pass()
    passes.run(module, llvm.create_pass_builder(host.machine, llvm.PipelineTuningOptions(1)))
    host.engine.add_module(module)
    host.engine.finalize_object()
    return host.engine.get_function_address(entry)
