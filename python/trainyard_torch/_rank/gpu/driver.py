"""Answers what `torch.cuda` and `torch.accelerator` would ask CUDA's driver and runtime."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NoReturn

from .. import node, work
from . import capture, devices, errors, ownership, streams
from .allocator import Allocator, allocators

CUDA_VERSION = "12.8"
CUDNN_VERSION = 91002
NCCL_VERSION = (2, 28, 9)

# The name, the major compute capability, the multiprocessors, and the MiB of the L2 cache.
_MODELS = {
    "a100": ("NVIDIA A100-SXM4-80GB", 8, 108, 40),
    "a100-40gb": ("NVIDIA A100-SXM4-40GB", 8, 108, 40),
    "h100": ("NVIDIA H100 80GB HBM3", 9, 132, 50),
    "h200": ("NVIDIA H200", 9, 132, 50),
    "b200": ("NVIDIA B200", 10, 148, 126),
    "gb200": ("NVIDIA GB200", 10, 152, 126),
}
_BUS_BITS = 5120


class Properties(SimpleNamespace):
    def __getattr__(self, name: str) -> NoReturn:
        raise errors.missing(f"get_device_properties().{name}")


def properties_of_model() -> dict[str, Any]:
    """Those that all GPUs of the node share."""
    gpu = node.current().gpu
    name, major, multiprocessors, cache = _MODELS[gpu.model]
    return {
        "name": name,
        "gcnArchName": name,
        "major": major,
        "minor": 0,
        "total_memory": gpu.memory,
        "multi_processor_count": multiprocessors,
        "L2_cache_size": cache << 20,
        "memory_bus_width": _BUS_BITS,
        # In kHz. The bus moves data twice in each cycle.
        "memory_clock_rate": round(gpu.memory_bandwidth * 8 / _BUS_BITS / 2e3),
        "max_threads_per_multi_processor": 2048,
        "regs_per_multiprocessor": 65536,
        "warp_size": 32,
        "is_integrated": 0,
        "is_multi_gpu_board": 0,
    }


def properties(index: int) -> Properties:
    return Properties(
        **properties_of_model(),
        pci_domain_id=0,
        pci_bus_id=devices.physical(index),
        pci_device_id=0,
        uuid=devices.uuid_of(devices.physical(index)),
    )


def synchronize(index: int | None = None) -> None:
    """On a GPU, this waits for the rank's asynchronous calls too."""
    capture.forbid("torch.cuda.synchronize()")
    index = devices.index_of(index)
    _make_context(index)
    work.wait_for_all()
    streams.synchronize(index)


def free_and_total_memory(index: int) -> tuple[int, int]:
    allocator = allocators[index]
    _make_context(index)
    return allocator.free(), allocator.capacity


def _make_context(index: int) -> None:
    """CUDA's context takes hundreds of megabytes of a GPU, even if no tensor is put there."""
    ownership.note_first_use(index)


def memory_statistics(index: int) -> dict[str, Any]:
    return allocators[index].statistics()


def reset_peak(index: int) -> None:
    allocators[index].cache.reset_peaks()


def reset_totals(index: int) -> None:
    allocators[index].cache.reset_totals()
    allocators[index].failures = 0


def empty_cache() -> None:
    for allocator in allocators.values():
        allocator.release()


def configure_allocators(settings: str) -> None:
    Allocator.settings = settings
    for allocator in allocators.values():
        allocator.configure()


def memory_fraction(index: int) -> float:
    return allocators[index].fraction


def set_memory_fraction(fraction: float, index: int) -> None:
    allocators[index].fraction = fraction


def answering(answer: object) -> Callable[..., object]:
    return lambda *args, **kwargs: answer


class Setting:
    """A choice between libraries of kernels, which has no effect."""

    def __init__(self, value: object) -> None:
        self._value = value

    def read(self) -> object:
        return self._value

    def write(self, value: object) -> None:
        self._value = value


class Runtime:
    """This is what `torch.cuda.cudart()` gives."""

    cudaError = SimpleNamespace(success=0)
    cudaMemGetInfo = staticmethod(free_and_total_memory)
    cudaHostRegister = cudaHostUnregister = staticmethod(answering(0))
    cudaProfilerStart = cudaProfilerStop = staticmethod(answering(0))

    def __getattr__(self, name: str) -> NoReturn:
        raise errors.missing(f"cudart().{name}")
