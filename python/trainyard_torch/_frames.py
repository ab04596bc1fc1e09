"""Finds the user's lines in a stack that is mostly libraries."""

import contextlib
import enum
import functools
import inspect
import itertools
import os
import re
import sys
import threading
from collections.abc import Iterable, Iterator
from typing import NamedTuple

_MOST_FRAMES = 4
_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')
_PACKAGE = os.path.dirname(__file__) + os.sep
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep

_FOR_CHECKPOINT = re.compile(r"(^|_)(save|load|state_dict|full_tensor|summon_full_params)($|_)")
# These frames may lie between a program and the function of `torch.distributed` that it calls.
_GLUE = ("wrapper", "__torch_function__", "handle_torch_function")


class Frame(NamedTuple):
    file: str
    line: int
    function: str


class Origin(NamedTuple):
    """Where a call or a wait comes from."""

    # The frames that mean most to the user, innermost first.
    frames: tuple[Frame, ...] = ()
    # The function of `torch.distributed` through which it came, if any.
    api: str = ""
    # Whether the program or a library has made it, where PyTorch makes the calls of DDP.
    is_programs: bool = False
    # Whether the user's own code called that function.
    is_direct: bool = False
    # Whether it is part of a backward pass, or DDP's or FSDP's own part of a forward pass.
    is_in_pass: bool = False
    # Whether a module's own `forward` makes it, as under tensor or context parallelism.
    is_in_module: bool = False
    # Whether it comes from a function that gathers, saves or loads a model's state.
    is_for_checkpoint: bool = False
    # The libraries' frames between it and the user's, innermost first.
    library: tuple[Frame, ...] = ()
    # The module whose shards FSDP moves with it.
    module: str = ""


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


class _Thread(threading.local):
    module = ""


_thread = _Thread()


@contextlib.contextmanager
def moving_shards_of(module: str) -> Iterator[None]:
    """This thread's calls meanwhile are FSDP's, for that module."""
    outer = _thread.module
    _thread.module = module
    try:
        yield
    finally:
        _thread.module = outer


def here() -> Origin:
    """The origin of whatever the calling thread is doing."""
    stack = []
    frame = inspect.currentframe()
    while frame:
        code = frame.f_code
        if owner(code.co_filename) != Owner.TRAINYARD:
            stack.append(Frame(code.co_filename, frame.f_lineno or 0, code.co_name))
        frame = frame.f_back
    # PyTorch's and Python's frames up to the program's first, and all up to the user's first.
    inner = list(itertools.takewhile(lambda each: owner(each.file) >= Owner.TORCH, stack))
    foreign = list(itertools.takewhile(lambda each: owner(each.file) != Owner.USER, stack))
    api = ""
    is_programs = len(inner) < len(stack)
    is_in_pass = bool(_thread.module)
    is_batch_norm = False
    for file, _, function in inner:
        if file.endswith("distributed_c10d.py") and not function.startswith("_"):
            api = function
        elif function not in _GLUE and not file.endswith("/eval_frame.py"):
            is_programs = False
            is_in_pass |= file.endswith(("nn/parallel/distributed.py", "autograd/graph.py"))
            is_batch_norm |= file.endswith("nn/modules/batchnorm.py")
    is_under_module = any(each.file.endswith("nn/modules/module.py") for each in stack)
    return Origin(
        most_telling(stack),
        api,
        is_programs,
        is_direct=is_programs and bool(api) and len(inner) == len(foreign),
        is_in_pass=is_in_pass,
        is_in_module=is_under_module and not is_in_pass and not is_batch_norm,
        is_for_checkpoint=any(_is_for_checkpoint(each.function) for each in foreign),
        library=tuple(each for each in foreign if owner(each.file) == Owner.LIBRARY),
        module=_thread.module,
    )


@functools.cache
def _is_for_checkpoint(function: str) -> bool:
    return bool(_FOR_CHECKPOINT.search(function))
