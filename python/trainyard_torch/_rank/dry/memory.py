"""The contents of a GPU's storage, whose values may be unknown."""

import weakref
from typing import Any

import torch
from torch import Tensor

from ..gpu import memory as gpu_memory
from ..gpu.allocator import Allocator
from ..gpu.errors import unsupported
from ..patches import gpu_internals as internals
from ..patches.gpu_internals import storage_of
from . import blanks, reads

MOST_FLOAT_BYTES = 16 << 10
MOST_INTEGER_BYTES = 16 << 20


def is_cheap(size: int, dtype: torch.dtype) -> bool:
    is_float = dtype.is_floating_point or dtype.is_complex
    return size <= (MOST_FLOAT_BYTES if is_float else MOST_INTEGER_BYTES)


class DryMemory(gpu_memory.Contents):
    """Its views are on the device "meta". Their storage also holds it as `memory`."""

    __slots__ = ("known_values", "meta", "is_fresh", "is_known")

    def __init__(self, allocator: Allocator, size: int, is_known: bool, is_fresh: bool) -> None:
        super().__init__(allocator, size)
        self.is_known = is_known
        # Whether nothing has been written to it yet.
        self.is_fresh = is_fresh
        self.known_values: Any = None
        self.meta: Any = None

    @property
    def host_storage(self) -> Any:
        """For the methods of a storage, which are used to pickle a tensor and to read it back."""
        if self.awaited:
            self.settle()
        if not self.is_known and not self.is_fresh:
            if self.size > MOST_INTEGER_BYTES:
                raise unsupported("pickling a large tensor in a dry run, where it has no values")
            reads.note("0")
            return torch.zeros(self.size, dtype=torch.uint8, device="cpu").untyped_storage()
        self.is_known = True
        return self._storage()

    def resize(self, size: int) -> None:
        if self.awaited:
            self.settle()
        self.size = size
        if size > MOST_INTEGER_BYTES:
            self.forget()
        elif self.known_values is not None:
            self.known_values.resize_(size)

    def view(self, tensor: Tensor) -> Tensor:
        if self.awaited:
            self.settle()
        storage = self.meta and self.meta()
        if storage is None:
            storage = internals.meta_storage()
            storage.memory = self
            self.meta = weakref.ref(storage)
        return _view_of(storage, tensor, "meta")

    new_view = view

    def values_of(self, tensor: Tensor) -> Tensor:
        """A view on the CPU. Where nothing has been written, it has zeros."""
        return _view_of(self._storage(), tensor, "cpu")

    def can_learn(self, tensor: Tensor) -> bool:
        """Whether all of it is known once this view has been given values."""
        return self.is_known or self.is_fresh or tensor.nbytes == self.size

    def learn(self) -> None:
        self.is_known = True
        self.is_fresh = False

    def forget(self) -> None:
        self.is_known = self.is_fresh = False
        self.known_values = None

    def _storage(self) -> Any:
        if self.known_values is None:
            self.known_values = storage_of(torch.zeros(self.size, dtype=torch.uint8, device="cpu"))
        return self.known_values


def _view_of(storage: Any, tensor: Tensor, device: str) -> Tensor:
    view = internals.plain_empty((0,), dtype=tensor.dtype, device=device)
    view.set_(storage, tensor.storage_offset(), tensor.size(), tensor.stride())
    if tensor.is_conj() or tensor.is_neg():
        internals.copy_lazy_bits(tensor, view)
    return view


def new_tensor(
    allocator: Allocator, layout: gpu_memory.Layout, size: int, kind: str, is_fresh: bool
) -> Tensor:
    is_known = not size or is_fresh and is_cheap(size, layout[3])
    return gpu_memory.new_tensor(DryMemory(allocator, size, is_known, is_fresh), layout, kind)


# The rest takes a tensor on a GPU, its view on "meta", or a tensor on the CPU.


def is_known(tensor: Tensor) -> bool:
    storage = storage_of(tensor)
    if memory := getattr(storage, "memory", None):
        if memory.awaited:
            memory.settle()
        return memory.is_known
    return not blanks.is_blank(storage)


def values_of(tensor: Tensor) -> Tensor:
    memory = getattr(storage_of(tensor), "memory", None)
    return memory.values_of(tensor) if memory else tensor


def forget(tensor: Tensor) -> None:
    storage = storage_of(tensor)
    if memory := getattr(storage, "memory", None):
        memory.forget()
    elif tensor.nbytes >= blanks.LEAST_BYTES:
        blanks.mark(tensor)
    else:
        with torch.inference_mode(tensor.is_inference()):
            tensor.data.copy_(_made_up(tensor))


def read(tensor: Tensor) -> Tensor:
    """Its values on the CPU, or else 1.0, 0 or false for each, of which the line is noted."""
    return values_of(tensor) if tensor.is_cpu or is_known(tensor) else _made_up(tensor)


def _made_up(tensor: Tensor) -> Tensor:
    stand_in = 1.0 if tensor.is_floating_point() or tensor.is_complex() else 0
    reads.note("false" if tensor.dtype is torch.bool else str(stand_in))
    return torch.full((), stand_in, dtype=tensor.dtype, device="cpu").expand(tensor.shape)
