"""PyTorch's reduce operations, in terms of the simulator's."""

import pickle
from typing import Any

import torch
from torch import Tensor

from . import tensors

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_INTEGERS = (torch.int8, torch.int16, torch.int32, torch.int64, torch.uint8, torch.bool)
_ARITHMETIC = ("SUM", "AVG", "PREMUL_SUM", "PRODUCT", "MIN", "MAX")
_BITWISE = ("BAND", "BOR", "BXOR")


class Reduction:
    """A `ReduceOp` on one dtype, in a group of `size` ranks."""

    def __init__(self, op: Any, dtype: torch.dtype, size: int) -> None:
        self.name: str = getattr(op, "op", op).name
        self._size = size
        self._factor = op.__getstate__()[1] if self.name == "PREMUL_SUM" else None
        real = dtype.to_real() if self.name in ("SUM", "AVG", "PREMUL_SUM") else dtype
        ops = _ARITHMETIC + _BITWISE if real in _INTEGERS else _ARITHMETIC
        if real not in _FLOATS + _INTEGERS or self.name not in ops:
            raise RuntimeError(f"Cannot use ReduceOp.{self.name} with {dtype}")
        self.op = "SUM" if self.name in ("AVG", "PREMUL_SUM") else self.name
        self.dtype = str(real).removeprefix("torch.")
        if dtype == torch.bool:
            if self.name == "AVG":
                raise RuntimeError(f"Cannot use ReduceOp.AVG with {dtype}")
            self.dtype, self.op = "uint8", "MAX" if self.op == "SUM" else self.op

    def operand(self, tensor: Tensor) -> bytes:
        if self._factor is not None:
            tensor = (tensor * self._factor).to(tensor.dtype)
        return tensors.to_bytes(tensor)

    def land(self, tensor: Tensor, data: bytes) -> None:
        if self.name == "AVG":
            total = tensors.from_bytes(data, tensor.dtype)
            rounding = "trunc" if tensor.dtype in _INTEGERS else None
            data = tensors.to_bytes(total.div(self._size, rounding_mode=rounding))
        tensors.fill(tensor, data)


def sparse_operand(tensor: Tensor) -> bytes:
    tensor = tensor.detach().coalesce()
    parts = [tensors.to_bytes(part) for part in (tensor.indices(), tensor.values())]
    return pickle.dumps((len(tensor.values()), *parts))


def land_sparse_sum(tensor: Tensor, operands: list[bytes]) -> None:
    """Adds up the ranks' entries in rank order, as gloo does."""
    axes, total = tensor.sparse_dim(), None
    for count, indices, values in map(pickle.loads, operands):
        term = torch.sparse_coo_tensor(
            tensors.from_bytes(indices, torch.int64).view(axes, count),
            tensors.from_bytes(values, tensor.dtype).view(count, *tensor.shape[axes:]),
            tensor.shape,
            check_invariants=False,
        )
        total = term if total is None else total + term
    assert total is not None
    with torch.no_grad():
        tensor.copy_(total.coalesce())
