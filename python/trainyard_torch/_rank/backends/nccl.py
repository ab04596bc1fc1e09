"""NCCL's rules, as they stand in PyTorch's `ProcessGroupNCCL.cpp` and in NCCL's `enqueue.cc`."""

import copy
import functools
import os
import types
from collections.abc import Callable, Collection, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..._protocol import ALONE, Call, Timeout
from .. import node, reductions, scheduler
from ..gpu import calls, capture, devices, ownership, streams
from ..gpu.allocator import allocators
from ..patches import backends as patches
from ..pending import Lane, Pending
from ..tensors import is_dense
from ..work import wait_for_lane
from . import layouts
from .base import MESSAGES, Backend, Operation
from .world import World

_DTYPES = {
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64),
    *(torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz),
}

# The simulator's tags, which keep the messages of the two kinds of communicator apart.
_OF_GROUP = 0
_OF_PAIR = 1

# For each channel, NCCL has buffers of 4 MiB, 4.69 MiB and 512 KiB for its three protocols, to
# each of two neighbours. The channels differ with the machine: these are usual with NVLink.
_CHANNEL_BYTES = 2 * (4096 + 4800 + 512) * 1024
_CHANNELS_OF_GROUP = 24
_CHANNELS_OF_PAIR = 8

_TOO_LATE = (
    " CUDA_VISIBLE_DEVICES was changed too late: CUDA reads it at its first use, which may be "
    "torch.cuda.is_available()."
)

NAMES = ("nccl", "nccl-legacy", "nccl2", "nccl-lazy")


def implied_device(names: Collection[str]) -> torch.device | None:
    """The `device_id` of a group with these backends that was given none."""
    has_one = "nccl2" in names or "nccl-lazy" in names
    if devices.count() and (has_one or "nccl" in names and patches.is_nccl2_the_default()):
        rank = int(os.environ.get("LOCAL_RANK", scheduler.current().rank))
        return torch.device("cuda", rank % devices.count())
    return None


class Communicator:
    """It runs its calls in order. Its first call makes it, and blocks until all ranks have come."""

    def __init__(self, world: World, ranks: Sequence[int], channels: int) -> None:
        """The `ranks` are those that run, by their places."""
        self.lane = Lane()
        self._buffers = channels * _CHANNEL_BYTES * (len(world.info.members) > 1)
        # The GPUs on which it has been made. PyTorch makes it anew for each.
        self.gpus: list[int | None] = []
        self._world = world
        self._ranks = ranks

    def make_buffers(self, gpu: int) -> None:
        """NCCL does so at the first call, even if the communicator was made before."""
        if self._buffers:
            allocators[gpu].set_aside("NCCL's buffers", self._buffers)
            self._buffers = 0

    def connect(self, gpu: int | None, call: Call, timeout: Timeout | None) -> None:
        if gpu in self.gpus:
            return
        self.gpus.append(gpu)
        store = self._world.store(f"communicator {len(self.gpus)} for {self._ranks}")
        if gpu is not None:
            rank = str(scheduler.current().rank)
            place = f"GPU {devices.physical(gpu)} of node {node.current().index}"
            if (first := store.compare_set(place, "", rank).decode()) != rank:
                raise dist.DistBackendError(
                    "NCCL error: invalid usage\n"
                    f"Duplicate GPU detected : rank {rank} and rank {first} both on {place}. "
                    "Give each rank its own, with torch.cuda.set_device(LOCAL_RANK)."
                    + _TOO_LATE
                    * devices.is_variable_too_late()
                )
            ownership.bind(gpu)
        waiting = scheduler.current().describe(call.verb, f"connect for {call.name}")
        waiting = call._replace(id=waiting.id, name=waiting.name, connects_for=call.verb)
        store.meet(len(self._ranks), waiting, timeout)


class Nccl(Backend):
    supports_coalescing = supports_splitting = True
    scales_first = True
    connects_at_once = False

    def __init__(self, world: World, timeout: timedelta, options: Any) -> None:
        if node.current().gpu_count and not devices.count():
            raise ValueError("ProcessGroupNCCL is only supported with GPUs, no GPUs found!")
        super().__init__(world, timeout, options)
        self._whole = Communicator(world, range(len(world.info.present)), _CHANNELS_OF_GROUP)
        # For the messages to and from twins, each of which ends by itself.
        self._with_twins = Communicator(world, [world.place], 0)
        self._pairs: dict[int, Communicator] = {}
        self._bound_gpu: int | None = None

    def set_timeout(self, timeout: timedelta) -> None:
        """The watchdog ends the process, unless one of these variables says otherwise."""
        super().set_timeout(timeout)
        if _variable("BLOCKING_WAIT") in ("1", "y", "yes", "t", "true"):
            return
        is_watched = _variable("ASYNC_ERROR_HANDLING") != "0"
        self.timeout = Timeout(timeout.total_seconds(), is_fatal=True) if is_watched else None

    def bind(self, gpu: int) -> None:
        self._bound_gpu = gpu
        title = "new_group" if self.world.info.serial else "init_process_group"
        call = scheduler.current().describe("group", title, title=title, group=self.world.info)
        self._whole.connect(gpu, call, self.timeout)

    def barrier_gpu(self, asked: int | None) -> int | None:
        if not devices.count():
            return None
        used = [gpu for each in self._communicators() for gpu in each.gpus if gpu is not None]
        guess = min(used, default=scheduler.current().rank % devices.count())
        return devices.checked(next(g for g in (asked, self._bound_gpu, guess) if g is not None))

    def check(self, operation: Operation) -> str:
        name, _, _, gpu, _ = operation
        tensors = operation.tensors
        if name == "monitored_barrier":
            raise ValueError("monitored_barrier is only implemented for GLOO backend.")
        if name == "all_gather_coalesced":
            raise NotImplementedError("ProcessGroupNCCL does not support allgather_coalesced")
        if self._bound_gpu is not None and gpu != self._bound_gpu:
            raise dist.DistBackendError(
                f"Tensor found on device cuda:{gpu} but backend constrained to "
                f"cuda:{self._bound_gpu}, the group's device_id"
            )
        for tensor in tensors:
            if tensor.is_sparse:
                raise RuntimeError(
                    "NCCL does not support all_reduce with sparse tensors. "
                    "Please use dense tensors instead."
                )
            if tensor.dtype.to_real() not in _DTYPES:
                raise TypeError(
                    "Input tensor data type is not supported for NCCL process group: "
                    f"{tensor.dtype}"
                )
        if name in ("gather", "scatter") and len({tensor.shape for tensor in tensors}) > 1:
            shapes = " and ".join(dict.fromkeys(str(list(tensor.shape)) for tensor in tensors))
            raise ValueError(f"ProcessGroupNCCL::{name}: invalid tensor size, with {shapes}")
        return self._layout(operation)

    def check_reduction(self, op: str, dtype: torch.dtype) -> None:
        if op in reductions.BITWISE:
            raise ValueError(f"Cannot use ReduceOp.{op} with NCCL")
        if op == "PREMUL_SUM" and not dtype.to_real().is_floating_point:
            raise TypeError("PreMulSum Data type must be half, float, bfloat16 or double")

    def start(self, pending: Pending, operation: Operation, is_first: bool) -> None:
        communicator = self._whole
        call = pending.call
        if call.world == ALONE:
            communicator = self._with_twins
        elif call.verb in MESSAGES:
            communicator = self._communicator_of_message(call)
            tag = _OF_GROUP if communicator is self._whole else _OF_PAIR
            pending.call = call._replace(tag=tag, ignored_tag=call.tag)
        communicator.connect(operation.gpu, pending.call, pending.timeout)
        pending.lane = communicator.lane
        pending.reads = _storages(operation.inputs)
        pending.writes = _storages(operation.outputs)
        joins_batch = bool(self.batch) or not is_first
        stream = None
        if operation.gpu is not None:
            communicator.make_buffers(operation.gpu)
            stream = streams.current_on(operation.gpu)
            raises = pending.timeout and not pending.timeout.is_fatal
            stops = scheduler.current().setup.stops_at_calls
            pending.blocks_host = bool(raises or stops or call.verb == "barrier")
        if graph := capture.current():
            graph.note(operation.tensors)
            # The graph's pool keeps the memory, which later tensors of the graph may then reuse.
            kept = [types.SimpleNamespace(memory=each.memory) for each in operation.storages]
            again = functools.partial(_submit, joins_batch, stream, kept)
            graph.add(functools.partial(self._repeat, graph, pending, copy.copy(pending), again))
            # A real capture moves nothing.
            if pending.call.traffic:
                pending.call = pending.call._replace(traffic=1)
        _submit(joins_batch, stream, operation.storages, pending)

    def shutdown(self) -> None:
        for communicator in self._communicators():
            wait_for_lane(communicator.lane)

    def abort(self) -> None:
        for communicator in self._communicators():
            for batch in (communicator.lane.running, *communicator.lane.held):
                for pending in batch:
                    scheduler.current().abandon(pending)

    def _repeat(
        self,
        graph: capture.Capture,
        captured: Pending,
        unstarted: Pending,
        submit: Callable[[Pending], None],
    ) -> None:
        """Makes a call of a CUDA graph again, on the same memory."""
        pending = graph.repeats[captured] = copy.copy(unstarted)
        new = scheduler.current().describe(pending.call.verb, pending.call.name)
        number = None if pending.call.number is None else self.world.count_collective()
        pending.call = pending.call._replace(id=new.id, origin=new.origin, number=number)
        submit(pending)

    def _communicators(self) -> list[Communicator]:
        return [self._whole, self._with_twins, *self._pairs.values()]

    def _communicator_of_message(self, call: Call) -> Communicator:
        if call.peer is None:
            raise NotImplementedError("ProcessGroupNCCL does not support recvAnysource")
        if self.batch is None and call.peer == self.world.place:
            raise dist.DistBackendError(
                f"NCCL error: invalid usage\nTrying to {call.verb} to self without a matching "
                "call. Put both into one batch_isend_irecv."
            )
        has_pairs = self._bound_gpu is None or self.name() == "nccl-lazy"
        if self.batch is not None or not has_pairs:
            return self._whole
        if call.peer not in self._pairs:
            self._pairs[call.peer] = Communicator(
                self.world, sorted([self.world.place, call.peer]), _CHANNELS_OF_PAIR
            )
        return self._pairs[call.peer]

    def _layout(self, operation: Operation) -> str:
        name, inputs, outputs, *_ = operation
        tensors = operation.tensors
        if all(tensor.is_contiguous() for tensor in tensors):
            return ""
        if name in MESSAGES:
            if not is_dense(tensors[0]):
                raise ValueError("Tensors for P2P must be non-overlapping and dense")
            return layouts.name(tensors[0])
        if name == "all_reduce_coalesced":
            if not all(map(is_dense, tensors)):
                raise ValueError("Tensors must be non-overlapping and dense")
            return " and ".join(layouts.name(tensor) or "contiguous" for tensor in inputs)
        # PyTorch checks only some of an operation's tensors.
        if name in ("all_gather", "gather"):
            layouts.require_contiguous(inputs)
        elif name == "reduce_scatter":
            layouts.require_contiguous(outputs)
        elif name not in ("scatter", "reduce_scatter_single"):
            layouts.require_contiguous(tensors)
        # It copies a list of tensors of one shape to or from a buffer.
        listed = {"all_gather": outputs, "reduce_scatter": inputs}.get(name, [])
        if len({tensor.shape for tensor in listed}) == 1:
            return ""
        layout = layouts.common(tensors, name, "NCCL")
        # A rank that exchanges nothing has no layout to agree on.
        return "" if name.startswith("all_to_all") else layout


def _submit(
    joins_batch: bool, stream: streams.Stream | None, storages: Sequence[Any], pending: Pending
) -> None:
    rank = scheduler.current()
    if stream:
        calls.begin(pending, stream, storages)
    rank.start_timeout(pending, pending.timeout)
    rank.submit(pending, joins_batch)


def _storages(tensors: Sequence[Tensor]) -> frozenset[int]:
    return frozenset(id(tensor.untyped_storage()) for tensor in tensors)


def _variable(name: str) -> str:
    return os.environ.get(f"TORCH_NCCL_{name}", os.environ.get(f"NCCL_{name}", "")).lower()
