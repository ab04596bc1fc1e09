"""gloo's rules. `tests/test_gloo_rules.py` holds them to the real gloo."""

import collections
import math
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, NoReturn

import torch
from torch import Tensor

from ..._protocol import BLIND_POLL
from .. import scheduler
from ..pending import Land, Pending
from ..tensors import is_dense
from ..work import Work, hidden_from_dynamo
from . import layouts
from .base import MESSAGES, Backend, Operation
from .world import World

_DTYPES = {
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64),
}
# gloo works on the memory of these operations' tensors. The others copy theirs first.
_IN_PLACE = ("all_reduce", "reduce", "broadcast", "scatter", "all_to_all_single")
_HAS_ALL_TO_ALL = not torch.__version__.startswith("2.10.")


@hidden_from_dynamo
class MessageWork(Work):
    """No thread of gloo's looks after a send or a receive, so only its own `wait` completes it."""

    _has_waited = False

    def wait(self, timeout: timedelta | None = None) -> bool:
        self._has_waited = super().wait(timeout)
        return True

    def is_completed(self) -> bool:
        if not self._has_waited:
            scheduler.current().poll(name=BLIND_POLL)
        return self._has_waited

    def get_future(self) -> NoReturn:
        raise RuntimeError("Work::getFuture not implemented for gloo's sends and receives.")


class Gloo(Backend):
    supports_splitting = True

    def __init__(self, world: World, timeout: timedelta, options: Any) -> None:
        super().__init__(world, timeout, options)
        # The collectives that a barrier would have to wait for, oldest first.
        self._open: collections.deque[Pending] = collections.deque()

    def check(self, operation: Operation) -> str:
        name = operation.name
        tensors = operation.tensors
        if name in MESSAGES:
            if operation.gpu is not None:
                raise RuntimeError(
                    f"gloo cannot {name} a tensor that is on a GPU, and would fail with "
                    "'Bad address'. Use NCCL, or move it to the CPU."
                )
            if not tensors[0].is_contiguous():
                raise RuntimeError("input tensor has to be contiguous")
            return ""
        if not tensors or tensors[0].is_sparse:
            return ""
        if name == "all_to_all" and not _HAS_ALL_TO_ALL:
            raise RuntimeError("Backend gloo does not support alltoall")
        dtype = tensors[0].dtype
        if (dtype if name == "gather" else dtype.to_real()) not in _DTYPES:
            raise RuntimeError(f"Invalid scalar type: gloo's {name} does not take {dtype}")
        self._check_shapes(operation)
        return self._layout(operation)

    def check_reduction(self, op: str, dtype: torch.dtype) -> None:
        if op == "PREMUL_SUM":
            raise RuntimeError("Cannot use ReduceOp.PREMUL_SUM with Gloo")
        if op == "AVG" and not dtype.to_real().is_floating_point:
            raise RuntimeError(
                f"result type Float can't be cast to the desired output type {dtype}"
            )

    def leftover_of_reduce(self, tensor: Tensor, op: str) -> Land | None:
        """gloo's ring leaves partial sums there. The rank's own values stand for the others'.

        Each rank has a chunk of the tensor, which goes down the ring and is summed on its way.
        """
        if op not in ("SUM", "AVG", "PRODUCT") or tensor.dtype == torch.bool or not tensor.numel():
            return None
        size = len(self.world.info.members)
        length = 2 * math.ceil(tensor.numel() / 2 / size)

        def leave_partial_sums(_: memoryview) -> None:
            with torch.inference_mode(tensor.is_inference()):
                flat = tensor.data.as_strided((tensor.numel(),), (1,))
                for owner, chunk in enumerate(flat.split(length)):
                    terms = (owner - self.world.rank) % size or size
                    chunk.copy_(chunk**terms if op == "PRODUCT" else chunk * terms)
                if op == "AVG":
                    flat.div_(size)

        return leave_partial_sums

    def start(self, pending: Pending, operation: Operation, is_first: bool) -> None:
        if pending.call.verb in MESSAGES and pending.call.peer == self.world.place:
            raise RuntimeError(f"gloo cannot {pending.call.verb} between a rank and itself")
        super().start(pending, operation, is_first)

    def work(self, operation: Operation, steps: list[Pending], result: Sequence[Tensor]) -> Work:
        if operation.name in MESSAGES:
            return MessageWork(steps, result)
        while self._open and _has_ended(self._open[0]):
            self._open.popleft()
        if operation.name == "barrier":
            return Work([*steps, *(each for each in self._open if not _has_ended(each))], result)
        # The result of a `reduce_scatter` is copied out only by its own `wait`.
        if operation.name != "reduce_scatter_single":
            self._open += steps
        return Work(steps, result)

    def begin_batch(self) -> None:
        raise RuntimeError("Backend gloo does not implement startCoalescing")

    def _check_shapes(self, operation: Operation) -> None:
        name, inputs, outputs, *_ = operation
        size = len(self.world.info.members)
        if name in ("all_gather", "gather", "all_to_all") and inputs:
            _require_shape(name, inputs[0].shape, inputs)
            _require_shape(name, inputs[0].shape, outputs)
        elif name == "scatter":
            _require_shape(name, outputs[0].shape, inputs)
        elif name == "all_gather_single":
            for whole, part in zip(outputs, inputs, strict=True):
                _require_shape("all_gather", part.shape, whole.chunk(size) if whole.ndim else [])
        elif name == "reduce_scatter_single":
            for part, whole in zip(outputs, inputs, strict=True):
                if not part.ndim or not whole.ndim or len(part) * size != len(whole):
                    raise RuntimeError(
                        "Check failed: outputShape[0] * worldSize == inputShape[0]. gloo's "
                        f"reduce_scatter was given {list(whole.shape)} for {list(part.shape)}"
                    )

    def _layout(self, operation: Operation) -> str:
        name, inputs, outputs, *_ = operation
        if name == "all_to_all_single":
            layouts.require_contiguous(operation.tensors)
        if len(self.world.info.members) == 1:
            return ""
        if name in _IN_PLACE:
            layout = layouts.common(operation.tensors, name, "gloo")
            # A rank that exchanges nothing has no layout to agree on.
            return "" if name == "all_to_all_single" else layout
        # These reduce clones of their inputs, and a clone keeps a dense layout.
        if name == "reduce_scatter":
            clones = [tensor for tensor in inputs if is_dense(tensor)]
            return layouts.common([*outputs, *clones], name, "gloo")
        if name == "reduce_scatter_single" and is_dense(inputs[0]):
            return layouts.name(inputs[0])
        return ""


def _has_ended(pending: Pending) -> bool:
    return pending.is_abandoned or pending.is_finished and not pending.land


def _require_shape(name: str, shape: torch.Size, tensors: Sequence[Tensor]) -> None:
    for index, tensor in enumerate(tensors):
        if tensor.shape != shape:
            raise RuntimeError(
                f"ProcessGroupGloo::{name.replace('_', '')}: invalid tensor size at index {index} "
                f"(expected {list(shape)}, got {list(tensor.shape)})"
            )
