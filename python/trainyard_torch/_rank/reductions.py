"""PyTorch's reduce operations, in terms of the simulator's."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import tensors
from .pending import Operands
from .shared_memory import ALIGNMENT

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_INTEGERS = (torch.int8, torch.int16, torch.int32, torch.int64, torch.uint8, torch.bool)
_ARITHMETIC = ("SUM", "AVG", "PREMUL_SUM", "PRODUCT", "MIN", "MAX")
BITWISE = ("BAND", "BOR", "BXOR")


def name_of(op: Any) -> str:
    return getattr(op, "op", op).name


class Reduction:
    """A `ReduceOp` on one dtype, in a group of `size` ranks.

    With `scales_first`, an average of floats is the sum of shares, and so does not overflow.
    """

    def __init__(self, op: Any, dtype: torch.dtype, size: int, scales_first: bool) -> None:
        self.name = name_of(op)
        self._size = size
        self._factor = op.__getstate__()[1] if self.name == "PREMUL_SUM" else None
        real = dtype.to_real() if self.name in ("SUM", "AVG", "PREMUL_SUM") else dtype
        ops = _ARITHMETIC + BITWISE if real in _INTEGERS else _ARITHMETIC
        if real.is_floating_point and real not in _FLOATS:
            raise NotImplementedError(f"trainyard does not support reductions of {dtype}")
        if real not in _FLOATS + _INTEGERS or self.name not in ops:
            raise RuntimeError(f"Cannot use ReduceOp.{self.name} with {dtype}")
        if self.name == "AVG" and scales_first and real in _FLOATS:
            self._factor = torch.tensor(1 / size, dtype=real, device="cpu").item()
        self.op = "SUM" if self.name in ("AVG", "PREMUL_SUM") else self.name
        self.dtype = str(real).removeprefix("torch.")
        if dtype == torch.bool:
            if self.name == "AVG":
                raise RuntimeError(f"Cannot use ReduceOp.AVG with {dtype}")
            self.dtype = "uint8"
            self.op = "MAX" if self.op == "SUM" else self.op

    def operand(self, pieces: Sequence[Tensor]) -> Operands:
        sizes, write, _ = tensors.one_part(pieces)
        if self._factor is None:
            return Operands(sizes, write, pieces)

        def write_and_multiply(memory: memoryview) -> None:
            write(memory)
            cells = tensors.viewed(memory, pieces[0].dtype)
            if cells.dtype in _INTEGERS:
                # PyTorch refuses to multiply integers by a float in place.
                cells.copy_(cells * self._factor)
            else:
                cells.mul_(self._factor)

        return Operands(sizes, write_and_multiply, pieces)

    def land(self, tensor: Tensor, total: memoryview) -> None:
        if self.name == "AVG" and self._factor is None:
            rounding = "trunc" if tensor.dtype in _INTEGERS else None
            tensors.viewed(total, tensor.dtype).div_(self._size, rounding_mode=rounding)
        tensors.fill([tensor], total)


def sparse_operand(tensor: Tensor) -> Operands:
    """The number of entries, their indices and their values, each padded to the alignment."""
    tensor = tensor.detach().coalesce()
    count = torch.tensor(len(tensor.values()), device="cpu")
    pieces = []
    for piece in (count, tensor.indices(), tensor.values()):
        pieces += [piece, count.new_zeros(-piece.nbytes % ALIGNMENT, dtype=torch.uint8)]
    return tensors.one_part(pieces)


def land_sparse_sum(tensor: Tensor, operands: memoryview) -> None:
    """Adds up the ranks' entries in rank order, as gloo does."""

    def take(dtype: torch.dtype, *shape: int) -> Tensor:
        nonlocal operands
        size = math.prod(shape) * dtype.itemsize
        piece = tensors.viewed(operands[:size], dtype).view(shape)
        operands = operands[size + -size % ALIGNMENT :]
        return piece

    axes = tensor.sparse_dim()
    total = None
    while operands:
        count = int(take(torch.int64))
        indices = take(torch.int64, axes, count)
        values = take(tensor.dtype, count, *tensor.shape[axes:])
        term = torch.sparse_coo_tensor(indices, values, tensor.shape, check_invariants=False)
        total = term if total is None else total + term
    assert total is not None
    with torch.no_grad():
        tensor.copy_(total.coalesce())
