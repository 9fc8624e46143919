"""Cuts a loop's body into parts, each of which runs over a block of elements before the next.

A rule is one long chain of dependent instructions, longer than a CPU can look ahead, so its units
would mostly wait. The iterations of a short part overlap, and its constants fit in the registers.
"""

import re
from collections.abc import Mapping, Sequence

BLOCK = 256
"""In elements. What one part hands to the next stays in the first-level cache."""
_NAME = re.compile(r"%\w+")
# These read an input, or spread the index over the lanes. To repeat that beats handing it on.
_REPEATED = ("getelementptr", "load", "trunc i64", "insertelement", "shufflevector")

Instructions = dict[str, str]
"""For each value's name, the instruction that makes it, in order."""


def simplify(lines: Sequence[str], effects: Sequence[str]) -> tuple[Instructions, list[str]]:
    """The distinct instructions that `effects` need, and `effects` in terms of those.

    LLVM would do this within a part, but not across parts.
    """
    first: dict[str, str] = {}
    alias: dict[str, str] = {}
    for line in lines:
        name, instruction = line.split(" = ", 1)
        alias[name] = first.setdefault(_renamed(instruction, alias), name)
    effects = [_renamed(effect, alias) for effect in effects]
    return _needed({name: text for text, name in first.items()}, effects), effects


def hoist(body: Instructions) -> tuple[list[str], Instructions]:
    """The lines that do not depend on the element's index, `%i`, and the rest."""
    invariant, rest = [], {}
    for name, instruction in body.items():
        if any(x in rest or x == "%i" for x in _NAME.findall(instruction)):
            rest[name] = instruction
        else:
            invariant.append(f"{name} = {instruction}")
    return invariant, rest


def cut(
    body: Instructions, effects: Sequence[str], types: Mapping[str, str], part_length: int
) -> tuple[list[str], list[list[str]]]:
    """The buffers between the parts, and each part's lines. The last part has the `effects`.

    Only values with an entry in `types` can be handed on. Part `k` calls the element's index
    `%i.k`, and its place in the block `%at.k`.
    """
    again = {name: text for name, text in body.items() if text.startswith(_REPEATED)}
    names = [name for name in body if name not in again]
    starts = _starts(names, body, effects, types, part_length)
    parts = [names[a:b] for a, b in zip(starts, [*starts[1:], len(names)], strict=True)]

    texts = [[f"{name} = {body[name]}" for name in part] for part in parts]
    texts[-1] += effects
    reads = [
        [x for x in _reads(text) if x not in part] for text, part in zip(texts, parts, strict=True)
    ]
    handed_on = [name for name in names if any(name in read for read in reads)]

    def buffered(name: str) -> str:
        return f"{name}_at = getelementptr i32, ptr {name}_block, i64 %at"

    results = []
    for k, (part, text, read) in enumerate(zip(parts, texts, reads, strict=True)):
        lines = [f"{name} = {x}" for name, x in _needed(again, text).items()]
        for name in (x for x in read if x in handed_on):
            lines += [buffered(name), f"{name} = load {types[name]}, ptr {name}_at, align 4"]
        lines += text
        for name in (x for x in part if x in handed_on):
            lines += [buffered(name), f"store {types[name]} {name}, ptr {name}_at, align 4"]
        local = ["%i", "%at", *body, *(f"{name}_at" for name in handed_on)]
        results.append([_renamed(line, {x: f"{x}.{k}" for x in local}) for line in lines])
    return [f"{name}_block = alloca [{BLOCK} x i32], align 64" for name in handed_on], results


def _starts(
    names: Sequence[str],
    body: Instructions,
    effects: Sequence[str],
    types: Mapping[str, str],
    aim: int,
) -> list[int]:
    """Where the parts start: about every `aim` instructions, where fewest values are in use."""
    last_use = {x: i for i, name in enumerate(names) for x in _NAME.findall(body[name])}
    last_use |= dict.fromkeys(_reads(effects), len(names))
    before = [0]
    for name in names:
        before.append(before[-1] + (not body[name].startswith("bitcast")))
    starts = [0]
    while before[-1] - before[starts[-1]] > 1.5 * aim:
        options = []
        for i in range(starts[-1], len(names)):
            length = before[i] - before[starts[-1]]
            live = [name for name in names[:i] if last_use[name] >= i]
            if length >= 0.7 * aim and all(name in types for name in live):
                options.append((max(length, 1.3 * aim), len(live), abs(length - aim), i))
        if not options:
            break
        starts.append(min(options)[-1])
    return starts


def _needed(body: Instructions, lines: Sequence[str]) -> Instructions:
    needed = set(_reads(lines))
    for name in reversed(body):
        if name in needed:
            needed.update(_NAME.findall(body[name]))
    return {name: instruction for name, instruction in body.items() if name in needed}


def _reads(lines: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(_NAME.findall("\n".join(lines))))


def _renamed(text: str, names: Mapping[str, str]) -> str:
    return _NAME.sub(lambda match: names.get(match[0], match[0]), text)
