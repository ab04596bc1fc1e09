"""Finds the user's lines in a stack that is mostly libraries."""

import enum
import functools
import inspect
import os
import re
import sys
from collections.abc import Iterable

from ._protocol import Frame, Origin

_MOST_FRAMES = 4
_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')
_PACKAGE = os.path.dirname(__file__) + os.sep
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep


class Owner(enum.IntEnum):
    """Whose code a file is. The lower, the more its lines mean to the user."""

    USER = 0
    LIBRARY = 1
    TORCH = 2
    PYTHON = 3
    TRAINYARD = 4


@functools.cache
def owner(file: str) -> Owner:
    torch = sys.modules.get("torch")
    if file.startswith(_PACKAGE):
        return Owner.TRAINYARD
    if torch and file.startswith((torch.__path__[0] + os.sep, "<eval_with_key")):
        return Owner.TORCH
    if "/site-packages/" in file or "/dist-packages/" in file:
        return Owner.LIBRARY
    if file.startswith((_STANDARD_LIBRARY, "<frozen")):
        return Owner.PYTHON
    return Owner.USER


def owner_of_caller() -> Owner:
    """Whose code has called the function that asks."""
    frame = inspect.currentframe()
    for _ in range(2):
        frame = frame and frame.f_back
    # A thread that was started from C has no further frame.
    return owner(frame.f_code.co_filename) if frame else Owner.LIBRARY


def most_telling(stack: Iterable[Frame]) -> tuple[Frame, ...]:
    """The user's innermost frames or, if there are none, those of the next best owner."""
    owned = [(owner(frame.file), frame) for frame in stack]
    best = min((who for who, _ in owned), default=None)
    return tuple(frame for who, frame in owned if who == best)[:_MOST_FRAMES]


def parse_frames(text: str) -> list[Frame]:
    """Reads lines in the form that `faulthandler` gives them."""
    return [Frame(file, int(line), function) for file, line, function in _FRAME.findall(text)]


def here() -> Origin:
    """The origin of whatever the calling thread is doing."""
    stack = []
    frame = inspect.currentframe()
    while frame:
        code = frame.f_code
        if owner(code.co_filename) != Owner.TRAINYARD:
            stack.append(Frame(code.co_filename, frame.f_lineno or 0, code.co_name))
        frame = frame.f_back
    api = ""
    is_direct = False
    is_in_pass = False
    for file, _, function in stack:
        if owner(file) < Owner.TORCH:
            is_direct = is_direct and owner(file) == Owner.USER
            break
        if file.endswith("distributed_c10d.py") and not function.startswith("_"):
            api, is_direct = function, True
        elif function not in ("wrapper", "__torch_function__", "handle_torch_function"):
            is_direct = False
            is_in_pass |= file.endswith(("nn/parallel/distributed.py", "autograd/graph.py"))
    return Origin(most_telling(stack), api, is_direct, is_in_pass)
