"""Tells a program's reductions apart, for the library's rule against opposite orders."""

import ast
import enum
import functools
import inspect
import linecache
import numbers
import re
import zlib

import torch

from ... import _source
from ..._frames import Frame
from ..._protocol import Call
from .. import node, scheduler

_FIRST_ARGUMENT = re.compile(r"reduce\w*\(\s*([^,)]+)")


def with_keys(call: Call) -> Call:
    """Gives a reduction what stands for its line and for its variable.

    PyTorch's own calls have none, as ranks may come to them by any way: `join` makes them up. Each
    step has other keys, so ranks may take turns at two branches from one step to the next.
    """
    if not call.origin.is_programs or not node.is_checking("order"):
        return call
    if call.group and len(call.group.members) > 1:
        node.checked.add("order")
    step = scheduler.current().progress.steps << 32
    line, variable = _hashes(call.origin.frames)
    if entry := _entry(call.origin.frames):
        line, variable = (zlib.crc32(ascii(entry).encode(), each) for each in (line, variable))
        call = call._replace(arguments=f"{call.arguments}, for {entry}")
    return call._replace(order_keys=(step | line, step | variable))


def _entry(frames: tuple[Frame, ...]) -> str:
    """The key, as text, of the entry of a dict or a list that a loop is reducing, if it is."""
    names = {each: found for each in frames if (found := _names_of_key(each))}
    frame = inspect.currentframe() if names else None
    while frame:
        code = frame.f_code
        if (place := Frame(code.co_filename, frame.f_lineno or 0, code.co_name)) in names:
            parts = tuple(map(frame.f_locals.get, names[place]))
            key = parts[0] if len(parts) == 1 else parts
            return repr(key) if _is_comparable(key) else ""
        frame = frame.f_back
    return ""


def _is_comparable(key: object) -> bool:
    """Whether the key means the same on every rank.

    An address does not, so neither does most objects' text, or an integer that may be an `id`.
    """
    if isinstance(key, tuple):
        return all(map(_is_comparable, key))
    if isinstance(key, numbers.Integral):
        return abs(int(key)) < 2**32
    return isinstance(key, str | bytes | numbers.Real | enum.Enum | torch.dtype)


@functools.cache
def _names_of_key(frame: Frame) -> tuple[str, ...]:
    """The entry itself must be reduced. Ranks may well go through tasks in orders of their own."""
    argument = _FIRST_ARGUMENT.search(_text(frame))
    if not argument:
        return ()
    loops: list[ast.For | ast.DictComp] = _source.enclosing(frame, ast.For, ast.DictComp)
    for loop in loops:
        head = loop if isinstance(loop, ast.For) else loop.generators[0]
        key, *values = head.target.elts if isinstance(head.target, ast.Tuple) else [head.target]
        entry = rf"[\w.]+\[{re.escape(ast.unparse(key))}\]"
        if values and ".items()" in ast.unparse(head.iter):
            entry += rf"|{re.escape(ast.unparse(values[0]))}\b"
        converted = rf"(torch\.\w*[tT]ensor\(\[?)?(float\()?({entry})"
        assigned = rf"\b{re.escape(argument[1])} = {converted}"
        if re.match(converted, argument[1]) or re.search(assigned, ast.unparse(loop)):
            return tuple(each.id for each in ast.walk(key) if isinstance(each, ast.Name))
    return ()


def _text(frame: Frame) -> str:
    """The arguments of a long call are on later lines, which tell it from other such calls."""
    file, line, _ = frame
    text = linecache.getline(file, line).strip() or f"{file}:{line}"
    return text + linecache.getline(file, line + 1).strip() if text.endswith("(") else text


@functools.cache
def _hashes(frames: tuple[Frame, ...]) -> tuple[int, int]:
    """Lines count by their text, since each rank may have a branch of its own."""
    texts = list(map(_text, frames))
    argument = _FIRST_ARGUMENT.search(texts[0])
    variable = argument[1] if argument else texts[0]
    return zlib.crc32(ascii(texts).encode()), zlib.crc32(ascii(variable).encode())
