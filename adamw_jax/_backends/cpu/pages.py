"""Asks for huge pages under a loop's large results, as NumPy does for its arrays, in LLVM IR.

Without donation each result is fresh memory, and to fault it in by small pages takes several times
as long as the loop. It is only advice: the contents stay, and a refusal changes nothing.
"""

import mmap

HUGE_PAGE = 1 << 21


def source() -> str:
    """Defines `@advise(data, bytes, index)`, which acts on the stretch that starts a result."""
    flag = getattr(mmap, "MADV_HUGEPAGE", None)  # Linux alone has it.
    call = f"call i32 @madvise(ptr %page, i64 %length, i32 {flag})" if flag else ""
    return f"""
declare i32 @madvise(ptr, i64, i32)

define internal void @advise(ptr %data, i64 %bytes, i64 %index) {{
  %first = icmp eq i64 %index, 0
  %large = icmp sge i64 %bytes, {HUGE_PAGE}
  %wanted = and i1 %first, %large
  br i1 %wanted, label %ask, label %done
ask:
  %address = ptrtoint ptr %data to i64
  %offset = urem i64 %address, {mmap.PAGESIZE}
  %start = sub i64 %address, %offset
  %page = inttoptr i64 %start to ptr
  %length = add i64 %bytes, %offset
  {call}
  br label %done
done:
  ret void
}}
"""
