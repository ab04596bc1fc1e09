"""The `ProcessGroup` that PyTorch gets in a rank, whatever backend it asks for.

Its methods have the forms of the C++ class: lists of tensors with an options object, or one tensor
with plain arguments.
"""

import itertools
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import Tensor

from .._protocol import Timeout
from .backends.base import Operation
from .backends.nccl import Nccl
from .collectives import Collectives
from .group_identity import GroupIdentity, type_of
from .patches import backends as patches
from .patches.gpu_internals import storage_of
from .tensors import plain
from .work import Work, hidden_from_dynamo

Tensors = Sequence[Tensor]


@hidden_from_dynamo
@patches.with_private_names_of_group
class Group(GroupIdentity):
    def __init__(self, store: Any, rank: int, size: int, name: str) -> None:
        super().__init__(store, rank, size, name)
        self._monitored_barriers = itertools.count()

    def barrier(self, opts: Any = None, timeout: Any = None) -> Work:
        backend = self._main_backend()
        if opts and opts.device and type_of(opts.device) in self._backends:
            backend = self.get_backend(opts.device)
        gpu = backend.barrier_gpu(next(iter(opts.device_ids), None) if opts else None)
        calls = Collectives(backend, Operation("barrier", [], [], gpu))
        # NCCL ignores a timeout here, and PyTorch gives a negative one for none.
        seconds = (timeout or opts.timeout).total_seconds() if timeout or opts else 0
        calls.barrier(Timeout(seconds) if seconds > 0 and not isinstance(backend, Nccl) else None)
        return calls.work([])

    def monitored_barrier(
        self, timeout: timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        backend = self.backend_for("cpu")
        calls = Collectives(backend, Operation("monitored_barrier", [], [], None))
        arrived = backend.world.store(f"monitored_barrier {next(self._monitored_barriers)}")
        arrived.set(str(self.rank()), "")
        limit = Timeout(timeout.total_seconds()) if timeout else backend.timeout
        calls.barrier(limit)
        try:
            calls.work([]).wait(timeout)
        except dist.DistBackendError as error:
            assert limit
            late = [str(rank) for rank in range(self.size()) if not arrived.has(str(rank))]
            who = f"Ranks {', '.join(late)}" if wait_all_ranks else f"Rank {''.join(late[:1])}"
            what = f"{who} failed to pass monitoredBarrier in {round(limit.seconds * 1000)} ms"
            raise RuntimeError("\n".join([what, *str(error).splitlines()[1:]])) from None

    def allreduce(
        self, tensors: Any, opts: Any = None, timeout: Any = None, op: Any = None
    ) -> Work:
        tensor = _only(tensors)
        calls = self._begin("all_reduce", opts, [tensor])
        calls.all_reduce(calls.inputs[0], _op(op or opts))
        return calls.work([tensor])

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> Work:
        calls = self._begin("all_reduce_coalesced", opts, tensors)
        for tensor in calls.inputs:
            calls.all_reduce(tensor, _op(opts))
        return calls.work(tensors)

    def reduce(self, tensors: Any, opts: Any = 0, op: Any = None, timeout: Any = None) -> Work:
        tensor = _only(tensors)
        calls = self._begin("reduce", opts, [tensor])
        op = _op(op if isinstance(opts, int) else opts)
        calls.reduce(calls.outputs[0], calls.inputs[0], op, _root(opts))
        return calls.work([tensor])

    def broadcast(self, tensors: Any, opts: Any = 0, timeout: Any = None, root: Any = None) -> Work:
        tensor = _only(tensors)
        calls = self._begin("broadcast", opts, [tensor])
        calls.broadcast(calls.inputs[0], _root(root or opts))
        return calls.work([tensor])

    def allgather(self, outputs: Any, inputs: Any, opts: Any = None, timeout: Any = None) -> Work:
        outputs = _only_list(outputs)
        calls = self._begin("all_gather", opts, [_only(inputs)], outputs)
        calls.all_gather(calls.outputs, calls.inputs[0])
        return calls.work(outputs)

    def allgather_coalesced(
        self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None
    ) -> Work:
        if any(len(of_rank) != len(inputs) for of_rank in outputs):
            raise RuntimeError("all_gather_coalesced needs an output for each input and each rank")
        in_a_row = [tensor for of_rank in outputs for tensor in of_rank]
        calls = self._begin("all_gather_coalesced", opts, inputs, in_a_row)
        for index, tensor in enumerate(calls.inputs):
            calls.all_gather(calls.outputs[index :: len(inputs)], tensor)
        return calls.work(in_a_row)

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [tensor], opts)

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        calls = self._begin("all_gather_single", opts, inputs, outputs)
        for whole, part in zip(calls.outputs, calls.inputs, strict=True):
            calls.all_gather_single(whole, part)
        return calls.work(outputs)

    def gather(self, outputs: Any, inputs: Any, opts: Any = 0, timeout: Any = None) -> Work:
        outputs = _only_list(outputs)
        calls = self._begin("gather", opts, [_only(inputs)], outputs)
        calls.gather(calls.outputs, calls.inputs[0], _root(opts))
        return calls.work(outputs)

    def gather_single(self, output: Tensor, tensor: Tensor, opts: Any = 0) -> Work:
        is_root = _root(opts) == self.rank()
        calls = self._begin("gather_single", opts, [tensor], [output] if is_root else [])
        calls.gather(calls.outputs[0] if is_root else [], calls.inputs[0], _root(opts))
        return calls.work([output])

    def scatter(self, outputs: Any, inputs: Any, opts: Any = 0, timeout: Any = None) -> Work:
        output = _only(outputs)
        calls = self._begin("scatter", opts, _only_list(inputs), [output])
        calls.scatter(calls.outputs[0], calls.inputs, _root(opts))
        return calls.work([output])

    def reduce_scatter(
        self, outputs: Any, inputs: Any, opts: Any = None, timeout: Any = None, op: Any = None
    ) -> Work:
        output = _only(outputs)
        calls = self._begin("reduce_scatter", opts, _only_list(inputs), [output])
        calls.reduce_scatter(calls.outputs[0], calls.inputs, _op(op or opts))
        return calls.work([output])

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [tensor], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        calls = self._begin("reduce_scatter_single", opts, inputs, outputs)
        for part, whole in zip(calls.outputs, calls.inputs, strict=True):
            calls.reduce_scatter_single(part, whole, _op(opts))
        return calls.work(outputs)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        calls = self._begin("all_to_all", opts, inputs, outputs)
        calls.all_to_all(calls.outputs, calls.inputs)
        return calls.work(outputs)

    def all_to_all_single(
        self,
        output: Tensor,
        tensor: Tensor,
        output_split_sizes: Sequence[int],
        input_split_sizes: Sequence[int],
        opts: Any = None,
        timeout: Any = None,
    ) -> Work:
        calls = self._begin("all_to_all_single", opts, [tensor], [output])
        outputs = calls.split(calls.outputs[0], output_split_sizes)
        calls.all_to_all(outputs, calls.split(calls.inputs[0], input_split_sizes))
        return calls.work([output])

    def send(self, tensors: Tensors, dstRank: int, tag: int) -> Work | None:
        calls = self._begin("send", None, [_only(tensors)], [])
        calls.send(calls.inputs[0], dstRank, tag)
        return calls.work_of_message(tensors)

    def recv(self, tensors: Tensors, srcRank: int | None, tag: int) -> Work | None:
        calls = self._begin("recv", None, [], [_only(tensors)])
        calls.recv(calls.outputs[0], srcRank, tag)
        return calls.work_of_message(tensors)

    def recv_anysource(self, tensors: Tensors, tag: int) -> Work | None:
        return self.recv(tensors, None, tag)

    def begin_batch(self, device: Any) -> None:
        self.get_backend(device).begin_batch()

    def end_batch(self, device: Any) -> Work:
        return self.get_backend(device).end_batch()

    def _begin(
        self, name: str, opts: Any, inputs: Tensors, outputs: Tensors | None = None
    ) -> Collectives:
        """An operation without `outputs` works in place."""
        given = [*inputs, *(outputs or ())]
        views = [
            tensor if name == "all_reduce" and _is_sparse(tensor) else plain(tensor, name)
            for tensor in given
        ]
        places = {tensor.device.index if tensor.is_cuda else None for tensor in given}
        if len(places) > 1:
            devices = " and ".join(sorted({str(tensor.device) for tensor in given}))
            raise ValueError(f"Tensors must be on the same device, and {name} was given {devices}")
        if not places:
            raise ValueError(f"Tensor list must be nonempty, and {name} was given none")
        gpu = places.pop()
        read = views[: len(inputs)]
        written = read if outputs is None else views[len(inputs) :]
        backend = self.backend_for("cpu" if gpu is None else "cuda")
        storages = [] if gpu is None else [storage_of(patches.without_wrapper(t)) for t in given]
        operation = Operation(name, read, written, gpu, storages)
        return Collectives(backend, operation, getattr(opts, "asyncOp", True))


def _is_sparse(tensor: object) -> bool:
    return isinstance(tensor, Tensor) and tensor.is_sparse


def _only(tensors: Any) -> Tensor:
    if isinstance(tensors, Tensor):
        return tensors
    if len(tensors) != 1:
        raise NotImplementedError(
            f"trainyard does not support a call with {len(tensors)} tensors for one rank"
        )
    return tensors[0]


def _only_list(lists: Any) -> Tensors:
    return _only(lists) if lists and not isinstance(lists[0], Tensor) else lists


def _op(opts: Any) -> Any:
    return dist.ReduceOp.SUM if opts is None else getattr(opts, "reduceOp", opts)


def _root(opts: Any) -> int:
    return getattr(opts, "rootRank", opts)
