"""Runs an operator on the GPU: the CPU's kernel computes on views of the tensors' values."""

import functools
import math
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..checks import in_flight
from ..patches import gpu_internals as internals
from ..patches.gpu_internals import Operator, storage_of
from . import capture, costs, devices, dtypes, generator, holders, memory, placement, streams
from .allocator import Allocator, allocators
from .costs import NUMBERS
from .errors import unsupported
from .memory import Memory

Kernel = Callable[..., Any]

COPYING = ("copy", "to_copy")


class _Operands:
    """The tensors of one call."""

    __slots__ = ("allocator", "is_mixed", "originals", "take_view")

    def __init__(self, may_be_resized: bool) -> None:
        self.take_view = Memory.new_view if may_be_resized else Memory.view
        # That of the GPU on which they are.
        self.allocator: Any = None
        self.is_mixed = False
        # What the kernel is given, and what the call was given, by the id of the former.
        self.originals: dict[int, tuple[Tensor, Tensor]] = {}

    def on_host(self, values: Iterable[Any]) -> list[Any]:
        found = []
        for value in values:
            if type(value) in NUMBERS:
                pass
            elif type(value) is list:
                value = self._list_on_host(value)
            elif isinstance(value, Tensor):
                original = value
                own = getattr(storage_of(value), "memory", None)
                if own is None:
                    self.is_mixed = True
                else:
                    value = self.take_view(own, value)
                    if own.allocator is not self.allocator:
                        self.is_mixed |= self.allocator is not None
                        self.allocator = own.allocator
                self.originals.setdefault(id(value), (value, original))
            found.append(value)
        return found

    def _list_on_host(self, values: list[Any]) -> list[Any]:
        """An optimizer's long lists lie on one GPU, and no kernel returns one of their tensors.

        PyTorch has already applied any conjugation or negation that was pending in a list.
        """
        if values and type(values[0]) not in NUMBERS and self.take_view is Memory.view:
            try:
                memories = [storage_of(each).memory for each in values]
            except (AttributeError, TypeError):
                return self.on_host(values)
            found = {each.allocator for each in memories}
            if len(found) == 1 and self.allocator in (None, *found):
                self.allocator = found.pop()
                return list(map(Memory.view_of_plain, memories, values))
        return self.on_host(values)

    def on_gpu(self, result: Any, kind: str) -> Any:
        if result is None:
            return None
        if isinstance(result, Tensor):
            if id(result) in self.originals:
                return self.originals[id(result)][1]
            # This looks the allocator up again, which a forked process may not.
            return memory.adopt(allocators[self.allocator.index], result, kind)
        if isinstance(result, tuple):
            return tuple([self.on_gpu(each, kind) for each in result])
        if isinstance(result, list):
            return [self.on_gpu(each, kind) for each in result]
        return result

    def follow_resized(self) -> None:
        for view, original in self.originals.values():
            if view.size() != original.size():
                memory.follow(original, view)


def for_operator(operator: Operator, on_mixed_devices: Kernel | None = None) -> Kernel:
    takes_device = "device" in operator.arguments
    check_types = dtypes.rule_for(operator.name)
    cost_of = costs.rule_for(operator)
    may_transfer = operator.name in COPYING

    def kernel(*args: Any, **kwargs: Any) -> Any:
        operands = _Operands(operator.resizes)
        host_args = operands.on_host(args)
        host_kwargs = kwargs and dict(zip(kwargs, operands.on_host(kwargs.values()), strict=True))
        stays_on_gpu = True
        kind = holders.ACTIVATIONS if operands.allocator else holders.OTHER
        if takes_device and (device := kwargs.get("device")) is not None:
            if stays_on_gpu := devices.is_gpu(device):
                operands.allocator = allocator_of(device)
                host_kwargs["device"] = devices.CPU
        elif operands.is_mixed:
            if on_mixed_devices:
                return on_mixed_devices(*args, **kwargs)
            placement.check(operator, args, kwargs)
        if in_flight.claims:
            named = dict(zip(operator.arguments, host_args, strict=False)) | host_kwargs
            in_flight.note_kernel(named, operator.written)
        if check_types:
            check_types(host_args)
        if operator.takes_generator:
            pass_generator(operator, host_args, host_kwargs, operands.allocator.index)
        if graph := capture.current():
            run = functools.partial(compute, operator.run, allocator=operands.allocator)
            if not stays_on_gpu and not is_non_blocking(args, kwargs):
                capture.forbid("a copy to the CPU")
            result = graph.run_kernel(operator.name, run, host_args, host_kwargs)
        else:
            result = compute(operator.run, host_args, host_kwargs, operands.allocator)
        if operator.resizes:
            operands.follow_resized()
        given = operands.on_gpu(result, kind) if stays_on_gpu else result
        index = operands.allocator.index
        if may_transfer and (not stays_on_gpu or operands.is_mixed and _is_transfer(args)):
            costs.launch(index, costs.of_transfer(result))
            end_transfer(index, args, kwargs)
        else:
            costs.launch(index, cost_of(host_args, host_kwargs, result))
            if operator.needs_values and waits_for_values(operator, args, kwargs):
                wait_for_stream(index)
        return given

    return kernel


def _is_transfer(args: Sequence[Any]) -> bool:
    return any(each.is_cpu for each in args[:2])


def is_non_blocking(args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    return bool(kwargs.get("non_blocking")) or any(each is True for each in args)


def end_transfer(index: int, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    if not is_non_blocking(args, kwargs):
        wait_for_stream(index)


def waits_for_values(operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """For an operator that may need values. Two do so only for some arguments."""
    if operator.name == "repeat_interleave":
        return kwargs.get("output_size") is None
    return operator.name != "index" or any(map(is_mask, args[1]))


def is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def wait_for_stream(index: int) -> None:
    if not capture.current():
        streams.current_on(index).synchronize()


def compute(run: Kernel, args: Sequence[Any], kwargs: dict[str, Any], allocator: Allocator) -> Any:
    try:
        if not torch.is_autocast_enabled("cpu"):
            return run(*args, **kwargs)
        with internals.without_any_autocast():
            return run(*args, **kwargs)
    except RuntimeError as error:
        if wanted := re.search(r"DefaultCPUAllocator.* allocate (\d+) bytes", str(error)):
            allocator.take(int(wanted[1]), holders.OTHER, (), None)
            raise MemoryError(
                f"trainyard keeps the values of a GPU's tensors on this machine, which has no room "
                f"for {wanted[1]} more bytes. Make a dry run, or use a smaller model."
            ) from None
        if re.search(r"not implemented for '(Half|BFloat16|ComplexHalf|Float8)", str(error)):
            raise unsupported(f"this type here, as it uses the CPU's kernels: {error}") from None
        raise


def pass_generator(operator: Operator, args: list[Any], kwargs: dict[str, Any], index: int) -> None:
    if "generator" in operator.arguments[: len(args)]:
        position = operator.arguments.index("generator")
        args[position] = generator.for_kernel(args[position], index)
    else:
        kwargs["generator"] = generator.for_kernel(kwargs.get("generator"), index)


def for_cpu_generators(run: Kernel) -> Kernel:
    def kernel(*args: Any, **kwargs: Any) -> Any:
        if kwargs.get("generator") is not None and generator.is_for_gpu(kwargs["generator"]):
            raise RuntimeError("Expected a 'cpu' device type for generator but found 'cuda'")
        return run(*args, **kwargs)

    return kernel


def allocator_of(device: Any) -> Allocator:
    return allocators[devices.current() if device.index is None else device.index]


def _factory(make: Kernel) -> Kernel:
    def kernel(*args: Any, device: Any, **kwargs: Any) -> Tensor:
        allocator = allocator_of(device)
        return memory.adopt(allocator, compute(make, args, kwargs, allocator), holders.OTHER)

    return kernel


empty: Kernel = _factory(internals.host_empty)
empty_strided: Kernel = _factory(internals.host_empty_strided)


def resize(tensor: Tensor, size: Sequence[int], memory_format: Any = None) -> Tensor:
    if list(size) == list(tensor.size()) and memory_format is None:
        return tensor
    like = torch.empty(size, device="meta", memory_format=memory_format)
    return set_storage(tensor, storage_of(tensor), tensor.storage_offset(), size, like.stride())


def set_storage(
    tensor: Tensor, storage: Any, offset: int, size: Sequence[int], stride: Sequence[int] = ()
) -> Tensor:
    """As on any device, a storage that is too small for the view grows."""
    if storage.device != tensor.device:
        raise RuntimeError(
            f'Attempted to set the storage of a tensor on device "{tensor.device}" to a storage on '
            f'different device "{storage.device}".  This is no longer allowed; the devices must '
            "match."
        )
    stride = stride or [math.prod(size[after:]) for after in range(1, len(size) + 1)]
    internals.set_storage(tensor, storage, offset, size, stride)
    needed = offset * tensor.itemsize + memory.bytes_spanned(size, stride, tensor.dtype)
    if tensor.numel() and needed > storage.nbytes():
        storage.resize_(needed)
    return tensor


def set_whole_storage(tensor: Tensor, storage: Any) -> Tensor:
    return set_storage(tensor, storage, 0, [storage.nbytes() // tensor.itemsize])


def set_nothing(tensor: Tensor) -> Tensor:
    return set_whole_storage(tensor, torch.UntypedStorage(0, device=tensor.device))


def can_share_data(tensor: Tensor, source: Tensor) -> bool:
    """Whether `tensor.data = source` works. If not, `Module.cuda()` unties tied weights."""
    return all(each.layout is torch.strided and not each.is_meta for each in (tensor, source))
