"""Has Python code see `cuda:N` where C++ sees the simulated GPU, and the other way round."""

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any, NoReturn

import torch
from torch import Tensor

from ..patches import gpu_internals as internals
from ..patches.gpu_internals import Device, HostGenerator, device_of
from . import devices, pinning
from .devices import to_backend, to_cuda
from .errors import missing, unsupported
from .generator import Generator

Function = Callable[..., Any]


class StandIn:
    """A function that equals the one that it replaces.

    Subclasses and modes look functions up in tables, which may have been made before the patches.
    """

    __wrapped__: Function

    def __init__(self, original: Function, run: Function) -> None:
        functools.update_wrapper(self, original)
        self._run = functools.partial(run, original)
        self._is_method = hasattr(original, "__get__")

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._run(*args, **kwargs)

    def __get__(self, instance: object, owner: object = None) -> Any:
        return self if instance is None or not self._is_method else MethodType(self._run, instance)

    def __eq__(self, other: object) -> bool:
        return (other.__wrapped__ if isinstance(other, StandIn) else other) is self.__wrapped__

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __reduce__(self) -> str:
        return self.__wrapped__.__name__


def around(run: Function) -> Callable[[Function], StandIn]:
    """A replacement by `run`, which is given the original and then the arguments."""
    return lambda original: StandIn(original, run)


class DeviceAttribute:
    """Replaces an attribute `device`. Its class still shows the original, for the same tables."""

    def __init__(self, original: Any) -> None:
        self._original = original
        self._read = original.__get__

    def __get__(self, instance: object, owner: object = None) -> Any:
        return self._original if instance is None else to_cuda(self._read(instance))


class IsCudaAttribute(DeviceAttribute):
    def __get__(self, instance: Any, owner: object = None) -> Any:
        return self._original if instance is None else instance.device.type == "cuda"


def with_backend_devices(original: Function, *args: Any, **kwargs: Any) -> Any:
    if "device" in kwargs:
        kwargs["device"] = to_backend(kwargs["device"])
    return original(*map(to_backend, args), **kwargs)


def tensor_from_data(original: Function, *args: Any, **kwargs: Any) -> Tensor:
    return pinning.make(with_backend_devices, original, *args, **kwargs)


def first_result_to_cuda(original: Function, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
    device, *rest = original(*args, **kwargs)
    return to_cuda(device), *rest


def grouping_by_cuda(group: Function, *args: Any, **kwargs: Any) -> dict[Any, Any]:
    groups = group(*args, **kwargs)
    return {(to_cuda(device), dtype): lists for (device, dtype), lists in groups.items()}


def with_default_device(
    handle: Function, mode: Any, function: Any, types: Any, args: Any = (), kwargs: Any = None
) -> Any:
    """The mode gives its device to the original functions, which the patches never see."""
    if function in (torch.tensor, torch.as_tensor, torch.asarray):
        function = StandIn(function, with_backend_devices)
    return handle(mode, function, types, args, kwargs)


def cuda(
    original: Function,
    tensor: Tensor,
    device: Any = None,
    non_blocking: bool = False,
    **kwargs: Any,
) -> Tensor:
    if torch.overrides.has_torch_function_unary(tensor):
        handle = torch.overrides.handle_torch_function
        return handle(Tensor.cuda, (tensor,), tensor, device, non_blocking, **kwargs)
    if device is not None and not devices.is_gpu(Device(device)):
        raise RuntimeError("Invalid device, must be cuda device")
    return tensor.to(devices.BACKEND_DEVICES[devices.index_of(device)], **kwargs)


def numpy(original: Function, tensor: Tensor, *, force: bool = False) -> Any:
    if tensor.is_cuda and not force:
        raise TypeError(
            f"can't convert {tensor.device} device type tensor to numpy. Use Tensor.cpu() to copy "
            "the tensor to host memory first."
        )
    return original(tensor, force=force)


def exporting(original: Function, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    if tensor.is_cuda:
        raise unsupported("DLPack: other libraries cannot read the memory of its tensors")
    return original(tensor, *args, **kwargs)


def refuse_array_interface(tensor: Tensor) -> NoReturn:
    raise missing("__cuda_array_interface__: other libraries cannot read the memory of its tensors")


def new_tensor(original: Function, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """C++ knows only the type of the tensor's device here, and would take the first GPU."""
    device = kwargs.pop("device", None)
    device = device_of(tensor) if device is None else to_backend(device)
    return original(tensor, *args, device=device, **kwargs)


def new(original: Function, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if not tensor.is_cuda or (args and isinstance(args[0], Tensor) and args[0].dim()):
        return original(tensor, *args, **kwargs)
    device = kwargs.pop("device", tensor.device)
    if args and torch.is_storage(args[0]):
        return tensor.new_empty(0).set_(args[0])
    return original(internals.host_empty((0,), dtype=tensor.dtype), *args, **kwargs).to(device)


class LegacyType(type):
    """The class of `torch.cuda.FloatTensor` and its like."""

    is_cuda = True
    is_sparse = False
    layout = torch.strided
    on_cpu: Any
    dtype: torch.dtype

    def __call__(cls, *args: Any, device: Any = None) -> Tensor:
        if args and isinstance(args[0], Tensor):
            return args[0].cuda(device).to(cls.dtype)
        return cls.on_cpu(*args).cuda(device)

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, Tensor) and value.is_cuda and value.dtype == cls.dtype


def legacy_type(original: Any) -> LegacyType:
    on_cpu = getattr(torch, original.__name__)
    members = {"on_cpu": on_cpu, "dtype": on_cpu.dtype, "__module__": "torch.cuda"}
    return LegacyType(original.__name__, (), members)


def _as_legacy_type(kind: Any) -> Any:
    if isinstance(kind, type) and kind.__module__ == "torch.cuda":
        return getattr(torch.cuda, kind.__name__)
    if isinstance(kind, str) and kind.startswith("torch.cuda."):
        return getattr(torch.cuda, kind.removeprefix("torch.cuda."))
    return kind


def type_of(
    original: Function, tensor: Tensor, dtype: Any = None, *args: Any, **kwargs: Any
) -> Any:
    if dtype is None:
        return original(tensor).replace(internals.BACKEND, "cuda")
    if isinstance(kind := _as_legacy_type(dtype), LegacyType):
        return tensor.to(tensor.device if tensor.is_cuda else "cuda", kind.dtype)
    return original(tensor, dtype, *args, **kwargs)


def set_default_type(original: Function, kind: Any) -> None:
    kind = _as_legacy_type(kind)
    is_cuda = isinstance(kind, LegacyType)
    original(kind.on_cpu if is_cuda else kind)
    torch.set_default_device("cuda" if is_cuda else None)


class _DeviceClass(type):
    """C++ takes `torch.device(0)` for the backend's. The class cannot be changed or inherited."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        device = Device(*args, **kwargs)
        return to_cuda(device) if args and isinstance(args[0], int) else device

    def __instancecheck__(cls, value: object) -> bool:
        return type(value) is Device

    def __subclasscheck__(cls, other: type) -> bool:
        return other == cls

    def __getattr__(cls, name: str) -> Any:
        return getattr(Device, name)

    # Annotations are looked up in tables too.
    def __eq__(cls, other: object) -> bool:
        return other is cls or other is Device

    def __hash__(cls) -> int:
        return hash(Device)


AnyDevice = _DeviceClass("device", (), {"__module__": "torch"})


def any_generator(before_first: Callable[[], None]) -> type:
    """A stand-in for `torch.Generator`. It calls `before_first` when it makes one for a GPU."""

    class GeneratorClass(type(HostGenerator)):  # type: ignore[misc]
        def __instancecheck__(cls, value: object) -> bool:
            return isinstance(value, HostGenerator)

    def make(cls: type, device: Any = "cpu") -> Any:
        device = Device(device)
        if not devices.is_gpu(device):
            return HostGenerator(device)
        before_first()
        return Generator(device.index)

    members = {"__new__": make, "__module__": "torch"}
    return GeneratorClass("Generator", (HostGenerator,), members)
