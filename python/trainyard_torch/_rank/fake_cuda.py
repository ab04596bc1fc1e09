"""Makes every CUDA device mean the CPU, so that a script written for GPUs runs.

Only the user's own code is told that CUDA is there. PyTorch and other libraries are told that it
is not, and take their paths for the CPU.
"""

import contextlib
import functools
import inspect
import os
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from .._frames import Owner, owner_of_caller
from .patching import Replacement

CPU = torch.device("cpu")
PROPERTIES = SimpleNamespace(
    name="trainyard's fake CUDA device",
    major=8,
    minor=0,
    total_memory=80 << 30,
    multi_processor_count=1,
)

# It changes the arguments of a call, which it is given by their names.
Rewrite = Callable[[dict[str, Any]], object]

_AS_BEFORE = object()
_current_device = 0


def _on_cpu(device: Any) -> Any:
    """The CPU for any way to name a CUDA device. Anything else stays as it is."""
    if isinstance(device, str):
        return "cpu" if device.partition(":")[0] == "cuda" else device
    if isinstance(device, torch.device):
        return CPU if device.type == "cuda" else device
    return CPU if type(device) is int else device


class _OnCpu(TorchFunctionMode):
    """Rewrites the device in every call of a function of PyTorch."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if "device" in kwargs:
            kwargs["device"] = _on_cpu(kwargs["device"])
        if "pin_memory" in kwargs:
            kwargs["pin_memory"] = False
        if func is torch.Tensor.to and len(args) > 1:
            args = (args[0], _on_cpu(args[1]), *args[2:])
        elif func in (torch.Tensor.cuda, torch.Tensor.pin_memory, torch.Tensor.record_stream):
            return args[0]
        elif func is torch.device and owner_of_caller() == Owner.USER:
            if isinstance(args[0] if args else None, int) or func(*args, **kwargs).type == "cuda":
                return CPU
        return func(*args, **kwargs)


def enter() -> None:
    _OnCpu().__enter__()


def in_mode(function: Callable[..., Any]) -> Callable[..., Any]:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        with _OnCpu():
            return function(*args, **kwargs)

    return wrapper


def starting_in_mode(start: Callable[[Any], None]) -> Callable[[Any], None]:
    def start_in_mode(thread: Any) -> None:
        thread.run = in_mode(thread.run)
        start(thread)

    return start_in_mode


def for_user(function: Callable[..., object], others: object = _AS_BEFORE) -> Replacement:
    """The user's code calls `function`. Other code gets `others`, or calls the original."""

    def replace(original: Callable[..., object]) -> Callable[..., object]:
        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> object:
            if owner_of_caller() == Owner.USER:
                return function(*args, **kwargs)
            return original(*args, **kwargs) if others is _AS_BEFORE else others

        return wrapper

    return replace


def answering(answer: Callable[[], object], others: object = _AS_BEFORE) -> Replacement:
    """Like `for_user`, for a question whose arguments make no difference."""
    return for_user(lambda *args, **kwargs: answer(), others)


def device_count() -> int:
    return int(os.environ["LOCAL_WORLD_SIZE"])


def current_device() -> int:
    return _current_device


def set_device(device: Any) -> None:
    global _current_device
    index = device if isinstance(device, int) else torch.device(device).index
    _current_device = int(os.environ["LOCAL_RANK"]) if index is None else index


def manual_seed(seed: int) -> None:
    torch.default_generator.manual_seed(int(seed))


def on_stream(stream: object) -> contextlib.nullcontext[None]:
    return contextlib.nullcontext()


def nothing(*args: Any, **kwargs: Any) -> None:
    pass


def rewriting(rewrite: Rewrite) -> Replacement:
    def replace(original: Callable[..., object]) -> Callable[..., object]:
        signature = inspect.signature(original)

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> object:
            bound = signature.bind(*args, **kwargs)
            rewrite(bound.arguments)
            return original(*bound.args, **bound.kwargs)

        return wrapper

    return replace


def without(*names: str) -> Rewrite:
    def rewrite(given: dict[str, Any]) -> None:
        for name in names:
            given.pop(name, None)

    return rewrite


def converted(name: str, default: Any = None) -> Rewrite:
    return lambda given: given.update({name: _on_cpu(given.get(name, default))})


def autocast_on_cpu(given: dict[str, Any]) -> None:
    if given["device_type"] == "cuda":
        given.update(device_type="cpu", dtype=given.get("dtype") or torch.float16)


def first_on_cpu(given: dict[str, Any]) -> None:
    if given.get("args"):
        given["args"] = (_on_cpu(given["args"][0]), *given["args"][1:])


def load_on_cpu(given: dict[str, Any]) -> None:
    if _on_cpu(given.get("map_location")) != torch.device("meta"):
        given["map_location"] = "meta" if given.get("map_location") == "meta" else "cpu"


class _AnyGenerator(type(torch.Generator)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, cls.__base__)


class Generator(torch.Generator, metaclass=_AnyGenerator):
    def __new__(cls, device: Any = "cpu") -> Any:
        return cls.__mro__[1](_on_cpu(device))


class Device(contextlib.nullcontext[None]):
    def __init__(self, device: object) -> None:
        super().__init__()


class Event:
    """All work is done when its call returns, so there is nothing to wait for."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.recorded_at = 0.0

    def record(self, stream: object = None) -> None:
        self.recorded_at = time.perf_counter()

    def elapsed_time(self, end_event: "Event") -> float:
        return 1000 * (end_event.recorded_at - self.recorded_at)

    def query(self) -> bool:
        return True

    def wait(self, stream: object = None) -> None:
        pass

    synchronize = wait


class Stream(contextlib.AbstractContextManager["Stream"]):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        pass

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record()
        return event

    def query(self) -> bool:
        return True

    def synchronize(self, other: object = None) -> None:
        pass

    wait_stream = wait_event = synchronize
