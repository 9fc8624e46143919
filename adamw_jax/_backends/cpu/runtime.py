"""The FFI handler that all loops share, in LLVM IR: it spreads a call over XLA's thread pool.

The leaves of a call lie end to end on one axis, which is cut into chunks. The calling thread and
its helpers claim chunks from an atomic counter. No thread waits for another: whichever finishes
the last chunk resolves the call's future, and whichever leaves last frees the job.
"""

import re
from collections.abc import Sequence

import numpy as np

from adamw_jax._backends.cpu import abi

CHUNK = 1 << 15
"""Elements claimed at a time. A sum keeps one partial a chunk, so threads do not reorder it."""
CHUNKS_PER_THREAD = 4
"""Waking a thread for less work than this costs more than it saves."""
ALIGNMENT = 64
"""Leaves start at multiples of this, so that only the end of a leaf is a partial vector."""
ROW = ("start", "end", "tag", "layer_size", "first_layer")
"""A leaf's row in the table. Layers are numbered through all the leaves of a call."""


def table(sizes: Sequence[int], tags: Sequence[int], layers: Sequence[int]) -> np.ndarray:
    """The call's one attribute: the numbers of chunks and of leaves, then each leaf's row."""
    rows, start, first_layer = [], 0, 0
    for size, tag, count in zip(sizes, tags, layers, strict=True):
        if size > 2**32:  # On a chunk's edge, so that no stretch crosses a multiple of 2^32.
            start += -start % CHUNK
        rows += [start, start + size, tag, size // max(count, 1), first_layer]
        start += size + -size % ALIGNMENT
        first_layer += count
    return np.array([-(-start // CHUNK), len(sizes), *rows], np.int64)


def layers_of_partials(table: np.ndarray, layers: Sequence[int]) -> np.ndarray:
    """The layer of each partial sum. A layer's part of a chunk has the index `chunk + layer`."""
    firsts = [
        (start + np.arange(count) * layer_size) // CHUNK + first_layer + np.arange(count)
        for (start, _, _, layer_size, first_layer), count in zip(
            table[2:].reshape(-1, len(ROW)), layers, strict=True
        )
    ]
    indices = np.arange(table[0] + sum(layers))
    return (np.searchsorted(np.concatenate(firsts), indices, "right") - 1).astype(np.int32)


def source(minor_version: int) -> str:
    """Defines `adamw_jax_dispatch(frame, loop)`. `$Struct.field` is an offset, `$Struct` a size."""
    constants = {
        "CHUNK": CHUNK,
        "CHUNKS_PER_THREAD": CHUNKS_PER_THREAD,
        "METADATA": abi.METADATA_EXTENSION,
        "MAJOR": abi.MAJOR_VERSION,
        "MINOR": minor_version,
        # The job is this header, a data pointer for each argument and result, and the table.
        **{f"job.{name}": 8 * i for i, name in enumerate(_JOB)},
        **{f"row.{name}": 8 * i for i, name in enumerate(ROW)},
        "row": 8 * len(ROW),
    }
    for struct in abi.STRUCTS:
        offsets, constants[struct] = abi.layout(struct)
        constants |= {f"{struct}.{name}": offset for name, offset in offsets.items()}
    text = re.sub(r"\$([\w.]+)", lambda m: str(constants[m[1]]), _SOURCE)
    # `%x = field T %p, N` loads the T at byte N of %p, and `set T V, %p, N` stores V there.
    text = re.sub(
        r"(%\w+) = field (\w+) (%\w+), (\S+)",
        r"\1.at = getelementptr i8, ptr \3, i64 \4\n\1 = load \2, ptr \1.at",
        text,
    )
    return re.sub(
        r"set (\w+ \S+), (%\w+), (\S+)",
        lambda m: (
            f"%at{m.start()} = getelementptr i8, ptr {m[2]}, i64 {m[3]}\n"
            f"store {m[1]}, ptr %at{m.start()}"
        ),
        text,
    )


_JOB = ("next", "pending", "users", "future", "api", "loop", "rets", "table", "table_end", "args")

_SOURCE = """
declare ptr @malloc(i64)
declare void @free(ptr)
declare ptr @memcpy(ptr, ptr, i64)
declare i64 @llvm.smin.i64(i64, i64)
declare i64 @llvm.smax.i64(i64, i64)

; Calls the API function at byte %offset with up to three fields. Returns whether it succeeded,
; and leaves the first field, which some functions write, in %first_out.
define internal i1 @call(ptr %api, i64 %offset, i64 %size, ptr %a, ptr %b, ptr %c, ptr %first_out) {
  %args = alloca [$ThreadPool_Schedule_Args x i8], align 8
  set i64 %size, %args, $ThreadPool_Schedule_Args.struct_size
  set ptr null, %args, $ThreadPool_Schedule_Args.extension_start
  set ptr %a, %args, $ThreadPool_Schedule_Args.ctx
  set ptr %b, %args, $ThreadPool_Schedule_Args.task
  set ptr %c, %args, $ThreadPool_Schedule_Args.data
  %function = field ptr %api, %offset
  %error = call ptr %function(ptr %args)
  %first = field ptr %args, $Future_Create_Args.future
  store ptr %first, ptr %first_out
  %ok = icmp eq ptr %error, null
  br i1 %ok, label %done, label %failed
failed:
  set i64 $Error_Destroy_Args, %args, $Error_Destroy_Args.struct_size
  set ptr %error, %args, $Error_Destroy_Args.error
  %destroy = field ptr %api, $Api.Error_Destroy
  call void %destroy(ptr %args)
  br label %done
done:
  ret i1 %ok
}

; Runs the loop over each leaf's part of each chunk that it can claim. Returns how many it claimed.
define internal i64 @work(ptr %job) {
entry:
  %next = getelementptr i8, ptr %job, i64 $job.next
  %args = getelementptr i8, ptr %job, i64 $job.args
  %rets = field ptr %job, $job.rets
  %loop = field ptr %job, $job.loop
  %table = field ptr %job, $job.table
  %table_end = field ptr %job, $job.table_end
  %chunks = load i64, ptr %table
  %leaves = field i64 %table, 8
  %first_row = getelementptr i64, ptr %table, i64 2
  br label %claim
claim:
  %claimed = phi i64 [0, %entry], [%claimed_now, %advance]
  %claimed_now = add i64 %claimed, 1
  %chunk = atomicrmw add ptr %next, i64 1 monotonic
  %from = mul i64 %chunk, $CHUNK
  %to = add i64 %from, $CHUNK
  %exists = icmp slt i64 %chunk, %chunks
  br i1 %exists, label %overlap, label %done
overlap:
  %leaf = phi i64 [0, %claim], [%next_leaf, %advance]
  %row = phi ptr [%first_row, %claim], [%next_row, %advance]
  %start = field i64 %row, $row.start
  %end = field i64 %row, $row.end
  %low = call i64 @llvm.smax.i64(i64 %from, i64 %start)
  %high = call i64 @llvm.smin.i64(i64 %to, i64 %end)
  %any = icmp sgt i64 %high, %low
  br i1 %any, label %enter, label %advance
enter:
  %tag = field i64 %row, $row.tag
  %layer_size = field i64 %row, $row.layer_size
  %first_layer = field i64 %row, $row.first_layer
  %size = sub i64 %end, %start
  %first_index = sub i64 %low, %start
  %end_index = sub i64 %high, %start
  %first_partial = add i64 %chunk, %first_layer
  br label %run
run:  ; One layer's part.
  %index = phi i64 [%first_index, %enter], [%stop, %run]
  %layer = udiv i64 %index, %layer_size
  %next_layer = add i64 %layer, 1
  %layer_end = mul i64 %next_layer, %layer_size
  %stop = call i64 @llvm.smin.i64(i64 %layer_end, i64 %end_index)
  %count = sub i64 %stop, %index
  %partial = add i64 %first_partial, %layer
  call void %loop(ptr %args, ptr %rets, i64 %leaves, i64 %leaf, i64 %size, i64 %index, i64 %count,
                  i64 %tag, i64 %layer, i64 %partial)
  %more_layers = icmp slt i64 %stop, %end_index
  br i1 %more_layers, label %run, label %advance
advance:
  %next_leaf = add i64 %leaf, 1
  %next_row = getelementptr i8, ptr %row, i64 $row
  %more_rows = icmp ult ptr %next_row, %table_end
  %more_room = icmp slt i64 %end, %to
  %more = and i1 %more_rows, %more_room
  br i1 %more, label %overlap, label %claim
done:
  ret i64 %claimed
}

; Reports %finished units of work, and gives up the job.
define internal void @leave(ptr %job, i64 %finished) {
  %unused = alloca ptr
  %pending = getelementptr i8, ptr %job, i64 $job.pending
  %was_pending = atomicrmw sub ptr %pending, i64 %finished acq_rel
  %all = icmp eq i64 %was_pending, %finished
  %some = icmp ne i64 %finished, 0
  %last = and i1 %all, %some
  br i1 %last, label %resolve, label %release
resolve:
  %api = field ptr %job, $job.api
  %future = field ptr %job, $job.future
  call i1 @call(ptr %api, i64 $Api.Future_SetAvailable, i64 $Future_SetAvailable_Args,
                ptr %future, ptr null, ptr null, ptr %unused)
  br label %release
release:
  %users = getelementptr i8, ptr %job, i64 $job.users
  %had_users = atomicrmw sub ptr %users, i64 1 acq_rel
  %alone = icmp eq i64 %had_users, 1
  br i1 %alone, label %free, label %done
free:
  call void @free(ptr %job)
  br label %done
done:
  ret void
}

define internal void @help(ptr %job) {
  %finished = call i64 @work(ptr %job)
  call void @leave(ptr %job, i64 %finished)
  ret void
}

; Copies the data pointers of %count buffers, which is at least one. Returns the end of the copy.
define internal ptr @gather(ptr %buffers, i64 %count, ptr %out) {
entry:
  br label %copy
copy:
  %i = phi i64 [0, %entry], [%next, %copy]
  %offset = mul i64 %i, 8
  %buffer = field ptr %buffers, %offset
  %data = field ptr %buffer, $Buffer.data
  set ptr %data, %out, %offset
  %next = add i64 %i, 1
  %more = icmp slt i64 %next, %count
  br i1 %more, label %copy, label %done
done:
  %end = getelementptr ptr, ptr %out, i64 %count
  ret ptr %end
}

define ptr @adamw_jax_dispatch(ptr %frame, ptr %loop) {
entry:
  %threads_out = alloca i64
  %first_out = alloca ptr
  %extension = field ptr %frame, $CallFrame.extension_start
  %extended = icmp ne ptr %extension, null
  br i1 %extended, label %inspect, label %prepare
inspect:
  %type = field i32 %extension, $Extension_Base.type
  %asked = icmp eq i32 %type, $METADATA
  br i1 %asked, label %describe, label %prepare
describe:
  %metadata = field ptr %extension, $Metadata_Extension.metadata
  set i64 $Api_Version, %metadata, $Metadata.api_version.struct_size
  set ptr null, %metadata, $Metadata.api_version.extension_start
  set i32 $MAJOR, %metadata, $Metadata.api_version.major_version
  set i32 $MINOR, %metadata, $Metadata.api_version.minor_version
  set i32 0, %metadata, $Metadata.traits
  ret ptr null

prepare:  ; Helpers outlive the call frame, so the job holds a copy of all that they read.
  %api = field ptr %frame, $CallFrame.api
  %ctx = field ptr %frame, $CallFrame.ctx
  %n_args = field i64 %frame, $CallFrame.args.size
  %n_rets = field i64 %frame, $CallFrame.rets.size
  %arg_buffers = field ptr %frame, $CallFrame.args.args
  %ret_buffers = field ptr %frame, $CallFrame.rets.rets
  %attrs = field ptr %frame, $CallFrame.attrs.attrs
  %array = load ptr, ptr %attrs
  %n_cells = field i64 %array, $Array.size
  %cells = field ptr %array, $Array.data
  %chunks = load i64, ptr %cells
  %n_buffers = add i64 %n_args, %n_rets
  %n_words = add i64 %n_buffers, %n_cells
  %tail_bytes = mul i64 %n_words, 8
  %bytes = add i64 %tail_bytes, $job.args
  %job = call ptr @malloc(i64 %bytes)
  %args = getelementptr i8, ptr %job, i64 $job.args
  %rets = call ptr @gather(ptr %arg_buffers, i64 %n_args, ptr %args)
  %table = call ptr @gather(ptr %ret_buffers, i64 %n_rets, ptr %rets)
  %table_bytes = mul i64 %n_cells, 8
  call ptr @memcpy(ptr %table, ptr %cells, i64 %table_bytes)
  %table_end = getelementptr i64, ptr %table, i64 %n_cells
  set i64 0, %job, $job.next
  set ptr %api, %job, $job.api
  set ptr %loop, %job, $job.loop
  set ptr %rets, %job, $job.rets
  set ptr %table, %job, $job.table
  set ptr %table_end, %job, $job.table_end
  store i64 1, ptr %threads_out
  call i1 @call(ptr %api, i64 $Api.ThreadPool_NumThreads, i64 $ThreadPool_NumThreads_Args,
                ptr %ctx, ptr %threads_out, ptr null, ptr %first_out)
  %pool_size = load i64, ptr %threads_out
  %worthwhile = sdiv i64 %chunks, $CHUNKS_PER_THREAD
  %threads = call i64 @llvm.smin.i64(i64 %pool_size, i64 %worthwhile)
  %shared = icmp sgt i64 %threads, 1
  br i1 %shared, label %promise, label %alone
promise:
  %promised = call i1 @call(ptr %api, i64 $Api.Future_Create, i64 $Future_Create_Args,
                            ptr null, ptr null, ptr null, ptr %first_out)
  br i1 %promised, label %share, label %alone
alone:
  call i64 @work(ptr %job)
  call void @free(ptr %job)
  ret ptr null

share:  ; The calling thread holds one unit of work until it leaves.
  %future = load ptr, ptr %first_out
  %units = add i64 %chunks, 1
  set ptr %future, %frame, $CallFrame.future
  set ptr %future, %job, $job.future
  set i64 %units, %job, $job.pending
  set i64 %threads, %job, $job.users
  br label %recruit
recruit:
  %team = phi i64 [1, %share], [%new_team, %recruited]
  %scheduled = call i1 @call(ptr %api, i64 $Api.ThreadPool_Schedule, i64 $ThreadPool_Schedule_Args,
                             ptr %ctx, ptr @help, ptr %job, ptr %first_out)
  br i1 %scheduled, label %recruited, label %refused
refused:
  call void @leave(ptr %job, i64 0)
  br label %recruited
recruited:
  %new_team = add i64 %team, 1
  %short = icmp slt i64 %new_team, %threads
  br i1 %short, label %recruit, label %join
join:
  %own = call i64 @work(ptr %job)
  %finished = add i64 %own, 1
  call void @leave(ptr %job, i64 %finished)
  ret ptr null
}
"""
