"""The GPUs that a rank sees, which of them is current, and their two names.

An index is a GPU's place among those that CUDA_VISIBLE_DEVICES leaves. C++ knows the GPU with index
N as `trainyard_gpu:N`, and Python code as `cuda:N`.
"""

import functools
import os
import threading
import uuid
from collections.abc import Callable
from typing import Any

import torch

from .. import node
from ..patches import gpu_internals as internals
from ..patches.gpu_internals import BACKEND, Device

VISIBLE = "CUDA_VISIBLE_DEVICES"
# PyTorch keeps an index in a signed byte.
_MOST_GPUS = 128

CPU = Device("cpu")
_CUDA = [Device("cuda", index) for index in range(_MOST_GPUS)]
# The backend's usual name works both before and after it is renamed.
BACKEND_DEVICES = [Device("privateuseone", index) for index in range(_MOST_GPUS)]
_CUDA_NAMES = dict(zip(BACKEND_DEVICES, _CUDA, strict=True))


class _Thread(threading.local):
    """As in CUDA, each new thread starts on GPU 0."""

    current = 0


_thread = _Thread()
# The driver's start fixes the visible GPUs, and the process that may use them.
_started: tuple[list[int], int] | None = None
_is_initialized = False
_deferred: dict[object, Callable[[], object]] = {}


def hide_real_gpus() -> None:
    """The driver is told to show none, and the program sees no such variable, as under torchrun."""
    os.environ.pop(VISIBLE, None)
    os.putenv(VISIBLE, "")


def sparing_the_driver(change: Callable[..., None]) -> Callable[..., None]:
    """For `putenv` and `unsetenv`. What the program sets then shows only in `os.environ`."""

    def change_others(name: Any, *value: Any) -> None:
        if os.fsdecode(name) != VISIBLE:
            change(name, *value)

    return change_others


def present() -> range:
    return range(min(node.current().gpu_count, _MOST_GPUS))


def uuid_of(number: int) -> uuid.UUID:
    return uuid.UUID(int=node.current().index << 64 | number)


def _number(entry: str) -> int | None:
    if entry.startswith("GPU-"):
        return next((each for each in present() if entry == f"GPU-{uuid_of(each)}"), None)
    return int(entry) if entry.isdecimal() and int(entry) < node.current().gpu_count else None


def _listed() -> list[int]:
    if VISIBLE not in os.environ:
        return list(present())
    numbers: list[int] = []
    # CUDA stops at the first entry that names no GPU.
    for entry in os.environ[VISIBLE].split(","):
        if (number := _number(entry.strip())) is None:
            break
        numbers.append(number)
    return numbers[:_MOST_GPUS] if len(set(numbers)) == len(numbers) else []


def _visible() -> list[int]:
    return _started[0] if _started else _listed()


def _start_driver() -> None:
    global _started
    _started = _started or (_listed(), os.getpid())


def adopt_driver() -> None:
    """The imports that came before this rank's fork may have started it."""
    global _started
    _started = _started and (_started[0], os.getpid())


def is_available() -> bool:
    """As in PyTorch, this starts the driver, unless it is told to ask NVML."""
    if os.environ.get("PYTORCH_NVML_BASED_CUDA_CHECK") == "1":
        return reported_count() > 0
    _start_driver()
    return count() > 0


def is_variable_too_late() -> bool:
    return _visible() != _listed()


def reported_count() -> int:
    """Until CUDA is initialized, PyTorch reads the variable itself, whatever the driver saw."""
    return count() if _is_initialized else len(_listed())


def count() -> int:
    return len(_visible())


def physical(index: int) -> int:
    """The GPU's number in its node, on which all ranks agree."""
    return _visible()[index]


def is_in_bad_fork() -> bool:
    return _started is not None and _started[1] != os.getpid()


def initialize() -> None:
    global _is_initialized
    if is_in_bad_fork():
        raise RuntimeError(
            "Cannot re-initialize CUDA in forked subprocess. To use CUDA with multiprocessing, you "
            "must use the 'spawn' start method"
        )
    if _is_initialized:
        return
    _start_driver()
    if not count():
        raise RuntimeError("No CUDA GPUs are available")
    _is_initialized = True
    internals.set_cuda_initialized(True)
    for call in _deferred.values():
        call()


def once_initialized(call: Callable[[], object], **kind: bool) -> None:
    """Seeding must not initialize CUDA. Of each `kind` of seeding, only the last one is kept."""
    if _is_initialized:
        call()
    else:
        key = tuple(kind) or call
        _deferred.pop(key, None)
        _deferred[key] = call


def checked(index: int) -> int:
    initialize()
    if not 0 <= index < count():
        limit = f"PyTorch can name only {_MOST_GPUS}; give trainyard fewer ranks for each node"
        raise torch.AcceleratorError(
            f"CUDA error: invalid device ordinal\nThere is no cuda:{index}: this rank sees "
            f"{count()} of the {node.current().gpu_count} GPUs of its node."
            + (f" {limit}." if node.current().gpu_count > _MOST_GPUS else "")
        )
    return index


def current() -> int:
    initialize()
    return _thread.current


def exchange(index: int) -> int:
    """Makes a GPU current, and gives the one that was. A negative index does nothing."""
    if index < 0:
        return -1
    before = current()
    _thread.current = checked(index)
    return before


def is_gpu(device: Any) -> bool:
    return device.type in ("cuda", BACKEND)


def index_of(device: Any = None) -> int:
    """For any way to name a GPU. None is the current one."""
    if device is None:
        return current()
    if isinstance(device, int):
        return checked(device)
    device = Device(device)
    if not is_gpu(device):
        raise ValueError(f"Expected a cuda device, but got: {device}")
    return current() if device.index is None else checked(device.index)


def to_cuda(device: Any) -> Any:
    """What Python code is to see of a device that comes from C++."""
    return _CUDA_NAMES.get(device, device)


def to_backend(value: Any) -> Any:
    """What C++ is to be given for a `torch.device` or its name. All other values stay."""
    if type(value) is str and value.startswith("cuda"):
        value = _parse(value)
    if type(value) is Device and value.type == "cuda":
        return BACKEND_DEVICES[current() if value.index is None else checked(value.index)]
    return value


_parse = functools.cache(Device)
