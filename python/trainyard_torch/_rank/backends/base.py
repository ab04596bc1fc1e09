"""What all backends have in common."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._protocol import Timeout
from .. import scheduler
from ..gpu import capture, streams
from ..patches import backends as patches
from ..pending import Land, Pending
from ..work import Work
from .options import Options
from .world import World

MESSAGES = ("send", "recv")

_MOST_TAG = 2**31 - 1


class Operation(NamedTuple):
    """One call of a method of a process group, with views of its tensors on the CPU."""

    name: str
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    # The index of the GPU on which the program has them, or None for the CPU.
    gpu: int | None
    # There, their storages.
    storages: Sequence[Any] = ()

    @property
    def tensors(self) -> list[Tensor]:
        return [*self.inputs, *self.outputs]


@patches.with_private_names_of_backend
class Backend:
    """One backend of one group. This class stands for those whose rules are not known, as MPI's.

    It refuses nothing that can be simulated, and starts every call at once.
    """

    # PyTorch reads these.
    supports_coalescing = supports_splitting = False
    scales_first = False
    # Whether `new_group` waits for the other members.
    connects_at_once = True

    def __init__(self, world: World, timeout: timedelta, options: Any) -> None:
        self.world = world
        self.options = options or Options()
        self.set_timeout(timeout)
        # The calls of the batch that is being made, if one is.
        self.batch: list[Pending] | None = None
        self._batch_depth = 0

    def name(self) -> str:
        return self.world.info.backend

    def set_timeout(self, timeout: timedelta) -> None:
        patches.record_timeout(self.options, timeout)
        self.timeout: Timeout | None = Timeout(timeout.total_seconds())

    def bind(self, gpu: int) -> None:
        """The group has been given a `device_id`."""

    def barrier_gpu(self, asked: int | None) -> int | None:
        """The GPU on which a barrier runs, if it needs one."""
        return None

    def check(self, operation: Operation) -> str:
        """Raises what the backend would. Gives the name of the layout that ranks must agree on."""
        return ""

    def check_reduction(self, op: str, dtype: torch.dtype) -> None:
        pass

    def leftover_of_reduce(self, tensor: Tensor, op: str) -> Land | None:
        """What `reduce` does to the tensor of a rank that is not the root."""
        return None

    def start(self, pending: Pending, operation: Operation, is_first: bool) -> None:
        """`is_first` says whether this is the operation's first call."""
        call = pending.call
        if operation.gpu is not None:
            capture.forbid(f"a call on {self.name()}")
        if not 0 <= call.tag <= _MOST_TAG:
            raise RuntimeError(f"Tag must be nonnegative and below 2**31, and is {call.tag}")
        rank = scheduler.current()
        if operation.gpu is not None and is_first:
            # It copies the tensors to the host.
            streams.current_on(operation.gpu).synchronize()
        # The timeout of a message counts only from the wait for it.
        if call.verb not in MESSAGES:
            rank.start_timeout(pending, pending.timeout)
        rank.submit(pending)

    def work(self, operation: Operation, steps: list[Pending], result: Sequence[Tensor]) -> Work:
        if self.batch is not None:
            self.batch += steps
        return Work(steps, result)

    def begin_batch(self) -> None:
        """Like NCCL's groups, batches nest, and only the outermost one counts."""
        self._batch_depth += 1
        self.batch = self.batch or []

    def end_batch(self) -> Work:
        steps = self.batch or []
        self._batch_depth = max(0, self._batch_depth - 1)
        if not self._batch_depth:
            self.batch = None
        return Work(steps, [])

    def shutdown(self) -> None:
        pass

    def abort(self) -> None:
        pass

    def ignore_sequence_number(self) -> None:
        pass
