"""The generators of the simulated GPUs."""

import os
import struct
import weakref
from typing import Any

import torch
from torch import Tensor

from ..patches import gpu_internals as internals
from ..patches.gpu_internals import HostGenerator
from . import devices

# PyTorch's generators start with this seed.
_FIRST_SEED = 67280421310721
_STATE = struct.Struct("<QQ")


class Generator(HostGenerator):
    """Like CUDA's, it is a seed and an offset, which DTensor reads and moves.

    Each kernel draws from a generator of the CPU that is seeded by the two.
    """

    def __new__(cls, index: int | None = None) -> "Generator":
        return super().__new__(cls, "cpu")

    def __init__(self, index: int | None = None) -> None:
        self._index = index
        self._seed = _FIRST_SEED
        self._offset = 0
        _all[internals.identity(self)] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return Generator, (self._index,), self.get_state()

    def __setstate__(self, state: Tensor) -> None:
        self.set_state(state)

    @property
    def device(self) -> torch.device:
        return internals.Device("cuda", self._index)

    def manual_seed(self, seed: int) -> "Generator":
        self._seed = int(seed) % 2**64
        self._offset = 0
        return self

    def seed(self) -> int:
        return self.manual_seed(int.from_bytes(os.urandom(6), "little")).initial_seed()

    def initial_seed(self) -> int:
        return self._seed

    def get_offset(self) -> int:
        return self._offset

    def set_offset(self, offset: int) -> "Generator":
        if offset % 4:
            raise RuntimeError("offset must be a multiple of 4")
        self._offset = offset
        return self

    def get_state(self) -> Tensor:
        state = _STATE.pack(self._seed, self._offset)
        return torch.tensor(list(state), dtype=torch.uint8, device="cpu")

    def set_state(self, new_state: Tensor) -> "Generator":
        if not new_state.is_cpu or new_state.dtype != torch.uint8:
            raise TypeError("RNG state must be a torch.ByteTensor")
        if new_state.numel() != _STATE.size:
            raise RuntimeError("RNG state is wrong size")
        self._seed, self._offset = _STATE.unpack(bytes(new_state.flatten().tolist()))
        return self

    def clone_state(self) -> "Generator":
        return Generator(self._index).set_state(self.get_state())

    def graphsafe_get_state(self) -> "Generator":
        shared = Generator(self._index)
        shared.__dict__ = self.__dict__
        return shared

    def graphsafe_set_state(self, state: "Generator") -> "Generator":
        self.__dict__ = state.__dict__
        return self

    def for_next_kernel(self) -> Any:
        self._offset = (self._offset + 4) % 2**64
        # The CPU's generator uses 32 bits of its seed, and `hash` wraps around at 61.
        mixed = hash((*divmod(self._seed, 2**32), self._offset))
        return HostGenerator().manual_seed((mixed ^ mixed >> 32) % 2**32)


_all: "weakref.WeakValueDictionary[int, Generator]" = weakref.WeakValueDictionary()
# This is `torch.cuda.default_generators`.
defaults: list[Generator] = []


def make_defaults(seed: int) -> None:
    defaults[:] = [Generator(index).manual_seed(seed + index) for index in devices.present()]


def default(index: int) -> Generator:
    return defaults[devices.checked(index)]


def is_for_gpu(generator: Any) -> bool:
    return internals.identity(generator) in _all


def for_kernel(given: Any, index: int) -> Any:
    """The CPU's generator for one kernel on this GPU, which was given a generator or None."""
    if given is None:
        return defaults[index].for_next_kernel()
    if not is_for_gpu(given):
        raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
    return _all[internals.identity(given)].for_next_kernel()
