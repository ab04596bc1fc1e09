"""Makes every CUDA device mean the processor, so that a script written for GPUs runs.

Only the user's own code is told that CUDA is there. PyTorch and other libraries are told that it
is not, and take their paths for the processor.
"""

import contextlib
import functools
import inspect
import os
import sys
import threading
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode

from .._frames import Owner, owner
from . import internals, sync_batch_norm, work
from .patches import Patches

_CPU = torch.device("cpu")
_NAME = "trainyard's fake CUDA device"
_MEMORY = 80 << 30
_current_device = 0


def _on_cpu(device: Any) -> Any:
    """The processor for any way to name a CUDA device. Anything else stays as it is."""
    if isinstance(device, str):
        return "cpu" if device.partition(":")[0] == "cuda" else device
    if isinstance(device, torch.device):
        return _CPU if device.type == "cuda" else device
    return _CPU if type(device) is int else device


class _OnProcessor(TorchFunctionMode):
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
        elif func is torch.device and _is_called_by_user():
            if isinstance(args[0] if args else None, int) or func(*args, **kwargs).type == "cuda":
                return _CPU
        return func(*args, **kwargs)


def enter() -> None:
    """A mode holds in one thread only."""
    _OnProcessor().__enter__()


def _is_called_by_user() -> bool:
    return owner(sys._getframe(2).f_code.co_filename) == Owner.USER


def install(patches: Patches) -> None:
    _install_queries(patches)
    _install_actions(patches)
    _install_arguments(patches)
    internals.convert_default_devices(_on_cpu)
    # A mode is off inside the calls that it passes on, and `backward` runs the user's hooks.
    internals.around_backward(patches, _in_mode)
    patches.replace(torch.nn.SyncBatchNorm, "forward", sync_batch_norm.forward)
    internals.allow_sync_batch_norm_on_processor()
    # The compiler would take minutes to build kernels that are not those of the real run.
    torch.compiler.set_stance("force_eager")
    start = threading.Thread.start

    def start_in_mode(thread: Any) -> None:
        thread.run = _in_mode(thread.run)
        start(thread)

    patches.replace(threading.Thread, "start", start_in_mode)


def _in_mode(function: Callable[..., Any]) -> Callable[..., Any]:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        with _OnProcessor():
            return function(*args, **kwargs)

    return wrapper


def _install_queries(patches: Patches) -> None:
    def for_user(module: Any, name: str, answer: Callable[[], object], other: Any = None) -> None:
        original = other or getattr(module, name)

        def query(*args: Any, **kwargs: Any) -> Any:
            return answer() if _is_called_by_user() else original(*args, **kwargs)

        patches.replace(module, name, functools.wraps(getattr(module, name))(query))

    for module in (torch.cuda, torch.accelerator):
        for_user(module, "is_available", lambda: True, lambda: False)
        for_user(module, "device_count", lambda: int(os.environ["LOCAL_WORLD_SIZE"]), lambda: 0)
    for_user(torch.accelerator, "current_accelerator", lambda: _CPU)
    for_user(torch.accelerator, "current_device_index", lambda: _current_device)
    for_user(dist, "is_nccl_available", lambda: True)
    properties = SimpleNamespace(
        name=_NAME, major=8, minor=0, total_memory=_MEMORY, multi_processor_count=1
    )
    for name, answer in {
        "current_device": lambda: _current_device,
        "get_device_name": lambda: _NAME,
        "get_device_capability": lambda: (8, 0),
        "get_device_properties": lambda: properties,
        "is_bf16_supported": lambda: True,
        "mem_get_info": lambda: (_MEMORY, _MEMORY),
        "memory_summary": lambda: "",
        "current_stream": _Stream,
        "default_stream": _Stream,
        "get_rng_state_all": lambda: [torch.get_rng_state()],
    }.items():
        for_user(torch.cuda, name, answer)
    for name in ("memory_allocated", "memory_reserved"):
        for_user(torch.cuda, name, lambda: 0)
        for_user(torch.cuda, f"max_{name}", lambda: 0)


def _install_actions(patches: Patches) -> None:
    def set_device(device: Any) -> None:
        global _current_device
        index = device if isinstance(device, int) else torch.device(device).index
        _current_device = int(os.environ["LOCAL_RANK"]) if index is None else index

    def seed_for_user(seed: int) -> None:
        # `torch.manual_seed` calls this too, and has seeded the only generator itself.
        if _is_called_by_user():
            torch.default_generator.manual_seed(int(seed))

    def nothing(*args: Any, **kwargs: Any) -> None:
        pass

    actions: dict[str, Any] = {
        "set_device": set_device,
        "synchronize": lambda device=None: work.wait_for_all(),
        "manual_seed": seed_for_user,
        "manual_seed_all": seed_for_user,
        "get_rng_state": lambda device=None: torch.get_rng_state(),
        "set_rng_state": lambda new_state, device=None: torch.set_rng_state(new_state),
        "set_rng_state_all": lambda new_states: torch.set_rng_state(list(new_states)[0]),
        "stream": lambda stream: contextlib.nullcontext(),
        "device": _Device,
        "Stream": _Stream,
        "Event": _Event,
        "init": nothing,
        "empty_cache": nothing,
        "reset_peak_memory_stats": nothing,
        "reset_max_memory_allocated": nothing,
        "set_per_process_memory_fraction": nothing,
    }
    for name, action in actions.items():
        patches.replace(torch.cuda, name, action)
    patches.replace(torch.accelerator, "set_device_index", set_device)
    patches.replace(torch.accelerator, "synchronize", torch.cuda.synchronize)
    for name in ("range_push", "range_pop", "mark"):
        patches.replace(torch.cuda.nvtx, name, nothing)


def _install_arguments(patches: Patches) -> None:
    """The functions that take a device, and that a mode does not see or sees too late."""

    def rewrite(holder: Any, name: str, change: Callable[[dict[str, Any]], object]) -> None:
        original = getattr(holder, name)
        signature = inspect.signature(original)

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            bound = signature.bind(*args, **kwargs)
            change(bound.arguments)
            return original(*bound.args, **bound.kwargs)

        patches.replace(holder, name, wrapper)

    def without(*names: str) -> Callable[[dict[str, Any]], object]:
        return lambda given: [given.pop(name, None) for name in names]

    def converted(name: str, default: Any = None) -> Callable[[dict[str, Any]], object]:
        return lambda given: given.update({name: _on_cpu(given.get(name, default))})

    def autocast(given: dict[str, Any]) -> None:
        if given["device_type"] == "cuda":
            given.update(device_type="cpu", dtype=given.get("dtype") or torch.float16)

    def module_to(given: dict[str, Any]) -> None:
        if given.get("args"):
            given["args"] = (_on_cpu(given["args"][0]), *given["args"][1:])

    def load(given: dict[str, Any]) -> None:
        if _on_cpu(given.get("map_location")) != torch.device("meta"):
            given["map_location"] = "meta" if given.get("map_location") == "meta" else "cpu"

    rewrite(DistributedDataParallel, "__init__", without("device_ids", "output_device"))
    rewrite(FullyShardedDataParallel, "__init__", lambda given: given.update(device_id=_CPU))
    rewrite(dist, "init_process_group", without("device_id"))
    rewrite(dist, "barrier", without("device_ids"))
    rewrite(dist.device_mesh, "init_device_mesh", converted("device_type"))
    rewrite(dist.DeviceMesh, "__init__", converted("device_type"))
    rewrite(torch.amp.GradScaler, "__init__", converted("device", "cuda"))
    rewrite(torch.autocast, "__init__", autocast)
    rewrite(torch.utils.data.DataLoader, "__init__", without("pin_memory", "pin_memory_device"))
    rewrite(torch.nn.Module, "to", module_to)
    rewrite(torch, "load", load)
    patches.replace(torch, "Generator", _Generator)


class _AnyGenerator(type(torch.Generator)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, cls.__base__)


class _Generator(torch.Generator, metaclass=_AnyGenerator):
    def __new__(cls, device: Any = "cpu") -> Any:
        return cls.__mro__[1](_on_cpu(device))


class _Device(contextlib.nullcontext[None]):
    def __init__(self, device: object) -> None:
        super().__init__()


class _Event:
    """All work is done when its call returns, so there is nothing to wait for."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._time = 0.0

    def record(self, stream: object = None) -> None:
        self._time = time.perf_counter()

    def elapsed_time(self, end_event: "_Event") -> float:
        return 1000 * (end_event._time - self._time)

    def query(self) -> bool:
        return True

    def wait(self, stream: object = None) -> None:
        pass

    synchronize = wait


class _Stream(contextlib.AbstractContextManager["_Stream"]):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        pass

    def record_event(self, event: _Event | None = None) -> _Event:
        event = event or _Event()
        event.record()
        return event

    def query(self) -> bool:
        return True

    def synchronize(self, other: object = None) -> None:
        pass

    wait_stream = wait_event = synchronize
