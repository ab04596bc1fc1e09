"""The private parts of PyTorch that the simulated GPU is built from."""

import contextlib
import ctypes
import functools
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

# The name of the PrivateUse1 backend. It shows in the errors that C++ words.
BACKEND = "trainyard_gpu"

# The methods of modules in which their parameters get memory on a GPU.
MAKING_WEIGHTS = ("__init__", "_apply", "convert")

# These are the originals, which see the backend's devices and not CUDA's.
Device = torch.device
HostGenerator = torch.Generator
device_of = torch._C.TensorBase.device.__get__
storage_of = torch._C.TensorBase.untyped_storage
has_storage = torch._C._has_storage
host_size = torch._C.StorageBase.nbytes

plain_empty = torch.empty
_plain_empty_strided = torch.empty_strided
storage_at = torch._C._construct_storage_from_data_pointer

_aten = torch.ops.aten
flash_attention = _aten._scaled_dot_product_flash_attention
efficient_attention = _aten._scaled_dot_product_efficient_attention
plain_attention = _aten._scaled_dot_product_attention_math
host_attention = _aten._scaled_dot_product_flash_attention_for_cpu
host_attention_backward = _aten._scaled_dot_product_flash_attention_for_cpu_backward

_NEEDING_VALUES = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
_CPU_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_AUTOCAST_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)


def cpu_kernel(operator: Any) -> Callable[..., Any]:
    """What the CPU runs for an operator. One that reads no values works on any device."""
    return functools.partial(torch.library.get_kernel(operator, "CPU").call_boxed, _CPU_KEYS)


set_storage = cpu_kernel(_aten.set_.source_Storage_storage_offset)
host_empty = cpu_kernel(_aten.empty.memory_format)
host_empty_strided = cpu_kernel(_aten.empty_strided.default)
_as_strided = cpu_kernel(_aten.as_strided.default)
_make_wrapper = Tensor._make_wrapper_subclass


class Operator(NamedTuple):
    """An overload of an operator."""

    # It has no underscores at its ends, so `add_` is "add".
    name: str
    run: Callable[..., Any]
    arguments: list[str]
    written: set[str]
    # Whether it may give an output argument another shape.
    resizes: bool
    is_pointwise: bool
    is_reduction: bool
    # Whether only the values of its operands give its result or its shape, so the host must wait.
    needs_values: bool
    # Such a one is given a generator of the CPU.
    takes_generator: bool
    has_results: bool


def describe(overload: Any) -> Operator:
    arguments = overload._schema.arguments
    written = {each.name for each in arguments if each.alias_info and each.alias_info.is_write}
    resizes = bool(written) and not overload._opname.endswith("_")
    names = [each.name for each in arguments]
    is_pointwise = torch.Tag.pointwise in overload.tags
    is_reduction = torch.Tag.reduction in overload.tags
    needs_values = bool(_NEEDING_VALUES & {*overload.tags})
    name = overload._opname.strip("_")
    kinds = is_pointwise, is_reduction, needs_values, "generator" in names
    has_results = bool(overload._schema.returns)
    return Operator(name, overload._op, names, written, resizes, *kinds, has_results)


class _Wrapper(Tensor):
    @classmethod
    def __torch_dispatch__(cls, *args: Any, **kwargs: Any) -> Any:
        return NotImplemented


def blank_tensor(device: Any, dtype: torch.dtype) -> Tensor:
    """A plain tensor without elements, on a device that has no allocator.

    Only a subclass can be made on any device, and the CPU's kernel makes a plain view of it.
    """
    return _as_strided(_make_wrapper(_Wrapper, (0,), dtype=dtype, device=device), (0,), (1,), 0)


def meta_like(tensor: Tensor) -> Tensor:
    return _plain_empty_strided(tensor.size(), tensor.stride(), dtype=tensor.dtype, device="meta")


def meta_storage() -> Any:
    """It is large enough for any view."""
    return storage_of(plain_empty(1 << 46, dtype=torch.uint8, device="meta"))


def copy_lazy_bits(source: Tensor, target: Tensor) -> None:
    torch._C._set_conj(target, source.is_conj())
    torch._C._set_neg(target, source.is_neg())


def identity(generator: Any) -> int:
    """A generator reaches a kernel as a new object, which has the same number."""
    return generator._cdata


def is_view(tensor: Tensor) -> bool:
    return tensor._is_view()


def without_autocast() -> Any:
    return torch._C._ExcludeDispatchKeyGuard(_AUTOCAST_KEYS)


def without_any_autocast() -> Any:
    return torch._C._DisableAutocast()


def set_cuda_initialized(is_initialized: bool) -> None:
    """`DeviceMesh` chooses a GPU only before this, and `checkpoint` saves generators only after."""
    torch.cuda._initialized = is_initialized


class _Hooks(torch._C._acc.PrivateUse1Hooks):
    def is_available(self) -> bool:
        return True

    def is_built(self) -> bool:
        return True

    def has_primary_context(self, index: int) -> bool:
        return True


# The errors of hooks that `_Guard` has taken from autograd, for whoever started the pass to raise.
errors_in_backward: list[BaseException] = []
_KIND = torch._C._autograd.DeviceType.PrivateUse1
# The type, the value and the traceback of an error.
_taken = [ctypes.c_void_p() for _ in range(3)]
_take_error = functools.partial(ctypes.pythonapi.PyErr_Fetch, *map(ctypes.byref, _taken))


def _keep_error_and_answer(_: object) -> Any:
    if _taken[0]:
        try:
            ctypes.pythonapi.PyErr_Restore(*_taken)
        except BaseException as error:
            errors_in_backward.append(error)
    return _KIND


class _Guard(torch._C._acc.DeviceGuard):
    # Autograd also asks this while it unwinds from an error in Python, which is still set. To run
    # any Python code then can abort the process, so built-in functions first take the error away.
    type_ = staticmethod(
        functools.partial(next, map(_keep_error_and_answer, iter(_take_error, NotImplemented)))
    )


def unlink_cuda() -> None:
    """Has C++ forget CUDA's devices, as in a build without it. Autograd would count them."""
    # This is `c10::impl::registerDeviceGuard`, which takes a type of device and its guard.
    symbol = "_ZN3c104impl19registerDeviceGuardENS_10DeviceTypeEPKNS0_24DeviceGuardImplInterfaceE"
    # Without it, the driver is asked, and shows no GPU.
    with contextlib.suppress(OSError, AttributeError):
        register = ctypes.CDLL("libc10.so", os.RTLD_NOLOAD | os.RTLD_LAZY)[symbol]
        register(ctypes.c_int8(int(torch._C._autograd.DeviceType.CUDA)), None)


def register_backend() -> None:
    torch.utils.rename_privateuse1_backend(BACKEND)
    torch._register_device_module(BACKEND, torch.cuda)
    torch._C._acc.register_python_privateuseone_hook(_Hooks())
    torch._C._acc.register_python_privateuseone_device_guard(_Guard())
