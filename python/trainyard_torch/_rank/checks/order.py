"""Tells a program's reductions apart, for the library's rule against opposite orders."""

import functools
import linecache
import re
import zlib

from ..._frames import Frame
from ..._protocol import Call
from .. import node, scheduler

_FIRST_ARGUMENT = re.compile(r"reduce\w*\(\s*([^,)]+)")


def keys_of(call: Call) -> tuple[int, int] | None:
    """What stands for its line and for its variable.

    PyTorch's own calls have none, as ranks may come to them by any way: `join` makes them up. Each
    step has other keys, so ranks may take turns at two branches from one step to the next.
    """
    if not call.origin.is_programs or not node.is_checking("order"):
        return None
    if call.group and len(call.group.members) > 1:
        node.checked.add("order")
    step = scheduler.current().progress.steps << 32
    line, variable = _hashes(call.origin.frames)
    return step | line, step | variable


@functools.cache
def _hashes(frames: tuple[Frame, ...]) -> tuple[int, int]:
    """Lines count by their text, since each rank may have a branch of its own."""
    texts = [linecache.getline(file, line).strip() or f"{file}:{line}" for file, line, _ in frames]
    # The arguments of a long call are on later lines, which tell it from other such calls.
    for index, (file, line, _) in enumerate(frames):
        if texts[index].endswith("("):
            texts[index] += linecache.getline(file, line + 1).strip()
    argument = _FIRST_ARGUMENT.search(texts[0])
    variable = argument[1] if argument else texts[0]
    return zlib.crc32(ascii(texts).encode()), zlib.crc32(ascii(variable).encode())
