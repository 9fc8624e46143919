"""The part of XLA's FFI that the loop uses, and a check of it against the installed header."""

import re
from pathlib import Path

import jax

MAJOR_VERSION = 0
METADATA_EXTENSION = 1

_HEAD = "struct_size extension_start"
_LIST = f"{_HEAD} size types"
# The leading fields of each `XLA_FFI_*` struct. `name:int` takes 4 bytes, `name:Struct` is nested,
# and any other takes 8. `_` is one that is not used here, and so may be renamed.
STRUCTS = {
    "Extension_Base": "struct_size type:int next",
    "Api_Version": f"{_HEAD} major_version:int minor_version:int",
    "Metadata": "struct_size api_version:Api_Version traits:int",
    "Metadata_Extension": "extension_base:Extension_Base metadata",
    "Buffer": f"{_HEAD} dtype:int data",
    "Array": "dtype:int size data",
    "Args": f"{_LIST} args",
    "Rets": f"{_LIST} rets",
    "Attrs": f"{_LIST} names attrs",
    "CallFrame": f"{_HEAD} api ctx stage:int args:Args rets:Rets attrs:Attrs future",
    "Error_Destroy_Args": f"{_HEAD} error",
    "Future_Create_Args": f"{_HEAD} future",
    "Future_SetAvailable_Args": f"{_HEAD} future",
    "ThreadPool_Schedule_Args": f"{_HEAD} ctx task data",
    "ThreadPool_NumThreads_Args": f"{_HEAD} ctx num_threads",
    "Api": f"{_HEAD} api_version:Api_Version _ _ _ Error_Destroy _ _ _ _ _ _ _ _"
    " ThreadPool_Schedule ThreadPool_NumThreads Future_Create Future_SetAvailable",
}
_NESTED_ALIASES = {"InternalExtension": "Extension_Base"}  # Its name from API version 0.4 on.


class Unsupported(Exception):
    """The loop cannot be built; the message says why."""


def layout(struct: str) -> tuple[dict[str, int], int]:
    """The byte offset of each field (`outer.inner` for nested ones), and the struct's size."""
    offsets: dict[str, int] = {}
    end = 0
    for field in STRUCTS[struct].split():
        name, _, kind = field.partition(":")
        inner, size = layout(kind) if kind in STRUCTS else ({}, 4 if kind else 8)
        start = end + -end % min(size, 8)
        offsets |= {name: start} | {f"{name}.{k}": start + v for k, v in inner.items()}
        end = start + size
    return offsets, end + -end % 8


def read_header() -> str:
    return (Path(jax.ffi.include_dir()) / "xla/ffi/api/c_api.h").read_text(encoding="utf-8")


def check(header: str) -> int:
    """Returns the header's minor version, if it declares every struct as `STRUCTS` does."""
    text = re.sub(r"//.*", "", header)
    text = re.sub(r"_XLA_FFI_API_STRUCT_FIELD\((\w+)\);", r"void* \1;", text)
    text = text.replace("XLA_FFI_", "")
    for alias, name in _NESTED_ALIASES.items():
        text = re.sub(rf"\b{alias}\b", name, text)
    version = re.search(r"API_MAJOR (\d+)\s+#define API_MINOR (\d+)", text)
    if not version or int(version[1]) != MAJOR_VERSION:
        raise Unsupported(f"XLA's FFI is not of major version {MAJOR_VERSION}")
    if not re.search(rf"Extension_Metadata = {METADATA_EXTENSION}\b", text):
        raise Unsupported("XLA's FFI numbers its extensions differently")
    ints = {"int", "int32_t", "Handler_Traits", *re.findall(r"enum \{[^}]*\} (\w+);", text)}
    for struct, fields in STRUCTS.items():
        body = re.search(rf"struct {struct} \{{([^}}]*)\}}", text)
        declared = [
            name + ("" if kind.endswith("*") or kind in ("size_t", "int64_t") else f":{kind}")
            for c_type, name in re.findall(r"\s*([^;]*\S)\s+(\w+);", body[1] if body else "")
            for kind in ["int" if c_type in ints else c_type]
        ]
        if not re.match(re.sub(r"\b_\b", r"\\w+", fields) + "( |$)", " ".join(declared)):
            raise Unsupported(f"XLA's FFI declares XLA_FFI_{struct} differently")
    return int(version[2])
