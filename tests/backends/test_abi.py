import shutil
import subprocess

import jax
import pytest

from adamw_jax._backends.cpu import abi
from tests import helpers


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
def test_a_compiler_agrees_with_the_stated_offsets(tmp_path):
    lines = ["#include <cstddef>", '#include "xla/ffi/api/c_api.h"']
    renamed = "XLA_FFI_InternalExtension" in abi.read_header()
    for struct in abi.STRUCTS:
        name = "InternalExtension" if renamed and struct == "Extension_Base" else struct
        for field, offset in abi.layout(struct)[0].items():
            if field != "_":
                member = f"XLA_FFI_{field}" if field[0].isupper() else field
                lines.append(f"static_assert(offsetof(XLA_FFI_{name}, {member}) == {offset});")
    (tmp_path / "abi.cc").write_text("\n".join(lines))
    command = ["c++", "-std=c++17", "-fsyntax-only", "-fpermissive", f"-I{jax.ffi.include_dir()}"]
    result = subprocess.run([*command, tmp_path / "abi.cc"], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("API_MAJOR 0", "API_MAJOR 1"),
        ("  XLA_FFI_Args args;", "  int64_t flags;\n  XLA_FFI_Args args;"),
        ("  size_t size;\n  void* data;", "  int size;\n  void* data;"),
        ("  _XLA_FFI_API_STRUCT_FIELD(XLA_FFI_Stream_Get);", ""),
    ],
)
def test_a_changed_header_is_noticed(old, new):
    header = abi.read_header()
    assert abi.check(header) >= 3
    with pytest.raises(abi.Unsupported):
        abi.check(header.replace(old, new))


@pytest.mark.parametrize(
    ("obstacle", "reason"),
    [
        ("from adamw_jax._backends.cpu import abi; abi.read_header = lambda: ''", "XLA's FFI"),
        ("import sys; sys.modules['llvmlite'] = None", "llvmlite"),
        ("import llvmlite.binding as llvm; llvm.llvm_version_info = (15, 0, 7)", "llvmlite 0.45"),
    ],
    ids=["unknown ABI", "no llvmlite", "old llvmlite"],
)
def test_a_loop_that_cannot_be_built_means_plain_xla_and_one_warning(obstacle, reason):
    script = f"""
{obstacle}
import warnings, jax.numpy as jnp, adamw_jax as aj
warnings.simplefilter("always")
for moments in ("float32", "packed16"):
    tx, p = aj.adamw(0.5, clip_norm=1.0, moments=moments), jnp.ones((3, 3))
    print(round(float(aj.step(tx, p, tx.init(p), p)[0][0, 0]), 4))
"""
    result = helpers.python("-c", script)
    assert result.stdout.split() == ["0.45", "0.45"]
    assert result.stderr.count("runs as plain XLA") == 1 and reason in result.stderr
