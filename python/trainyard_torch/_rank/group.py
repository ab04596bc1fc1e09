"""The `ProcessGroup` that PyTorch gets in a rank, whatever backend it asks for.

Its methods have the forms of the C++ class: lists of tensors with an options object, or one tensor
with plain arguments.
"""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import Tensor

from . import scheduler
from .collectives import Collectives
from .group_identity import GroupIdentity
from .patches import backends as patches
from .store import SharedStore
from .work import Step, Work, hidden_from_dynamo

Tensors = Sequence[Tensor]


@hidden_from_dynamo
@patches.with_private_names_of_group
class Group(GroupIdentity):
    def __init__(self, options: Any, backend_options: object) -> None:
        super().__init__(options)
        self._calls = Collectives(options.global_ranks_in_group, options.group_id)
        self._monitored_barriers = 0
        self._coalesced: list[Work] | None = None

    def barrier(self, opts: Any = None, timeout: Any = None) -> Work:
        return self._work([self._calls.barrier()], [])

    def monitored_barrier(
        self, timeout: timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        self._monitored_barriers += 1
        members, serial, _ = self._calls.info
        arrived = SharedStore(f"monitored_barrier {members} {serial} {self._monitored_barriers}")
        arrived.set(str(self.rank()), "")
        try:
            Work([self._calls.barrier("monitored_barrier")], []).wait(timeout)
        except dist.DistBackendError:
            assert timeout
            late = [str(rank) for rank in range(self.size()) if not arrived.has(str(rank))]
            who = f"Ranks {', '.join(late)}" if wait_all_ranks else f"Rank {''.join(late[:1])}"
            time = round(timeout.total_seconds() * 1000)
            raise RuntimeError(f"{who} failed to pass monitoredBarrier in {time} ms") from None

    def allreduce(
        self, tensors: Any, opts: Any = None, timeout: Any = None, op: Any = None
    ) -> Work:
        tensor = _only(tensors)
        return self._work([self._calls.all_reduce(tensor, _op(op or opts))], [tensor])

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> Work:
        return self._work([self._calls.all_reduce(each, _op(opts)) for each in tensors], tensors)

    def reduce(self, tensors: Any, opts: Any = 0, op: Any = None, timeout: Any = None) -> Work:
        tensor = _only(tensors)
        op = _op(op if isinstance(opts, int) else opts)
        return self._work([self._calls.reduce(tensor, tensor, op, _root(opts))], [tensor])

    def broadcast(self, tensors: Any, opts: Any = 0, timeout: Any = None, root: Any = None) -> Work:
        tensor = _only(tensors)
        return self._work([self._calls.broadcast(tensor, _root(root or opts))], [tensor])

    def allgather(self, outputs: Any, inputs: Any, opts: Any = None, timeout: Any = None) -> Work:
        outputs = _only_list(outputs)
        return self._work([self._calls.all_gather(outputs, _only(inputs))], outputs)

    def allgather_coalesced(
        self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None
    ) -> Work:
        if any(len(of_rank) != len(inputs) for of_rank in outputs):
            raise RuntimeError("all_gather_coalesced needs an output for each input and each rank")
        steps = [
            self._calls.all_gather([of_rank[index] for of_rank in outputs], tensor)
            for index, tensor in enumerate(inputs)
        ]
        return self._work(steps, [tensor for of_rank in outputs for tensor in of_rank])

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [tensor])

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        pairs = zip(outputs, inputs, strict=True)
        return self._work([self._calls.all_gather_single(*pair) for pair in pairs], outputs)

    def gather(self, outputs: Any, inputs: Any, opts: Any = 0, timeout: Any = None) -> Work:
        outputs = _only_list(outputs)
        return self._work([self._calls.gather(outputs, _only(inputs), _root(opts))], outputs)

    def gather_single(self, output: Tensor, tensor: Tensor, opts: Any = 0) -> Work:
        return self._work([self._calls.gather(output, tensor, _root(opts))], [output])

    def scatter(self, outputs: Any, inputs: Any, opts: Any = 0, timeout: Any = None) -> Work:
        output = _only(outputs)
        return self._work([self._calls.scatter(output, _only_list(inputs), _root(opts))], [output])

    def reduce_scatter(
        self, outputs: Any, inputs: Any, opts: Any = None, timeout: Any = None, op: Any = None
    ) -> Work:
        output = _only(outputs)
        inputs = _only_list(inputs)
        op = _op(op or opts)
        if len(inputs) != self.size() or inputs[self.rank()].numel() != output.numel():
            raise RuntimeError(
                f"reduce_scatter needs a list of {self.size()} tensors, in which this rank's has "
                "the size of the output"
            )
        if all(tensor.numel() == output.numel() for tensor in inputs):
            steps = [self._calls.reduce_scatter_list(output, inputs, op)]
        else:
            steps = [self._calls.reduce(output, part, op, root) for root, part in enumerate(inputs)]
        return self._work(steps, [output])

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [tensor], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        pairs = zip(outputs, inputs, strict=True)
        return self._work([self._calls.reduce_scatter(*pair, _op(opts)) for pair in pairs], outputs)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        return self._work([self._calls.all_to_all(outputs, inputs)], outputs)

    def all_to_all_single(
        self,
        output: Tensor,
        tensor: Tensor,
        output_split_sizes: Sequence[int],
        input_split_sizes: Sequence[int],
        opts: Any = None,
        timeout: Any = None,
    ) -> Work:
        outputs = self._calls.split(output, output_split_sizes)
        inputs = self._calls.split(tensor, input_split_sizes)
        return self._work([self._calls.all_to_all(outputs, inputs)], [output])

    def send(self, tensors: Tensors, dstRank: int, tag: int) -> Work:
        return self._work([self._calls.send(_only(tensors), dstRank, tag)], tensors)

    def recv(self, tensors: Tensors, srcRank: int, tag: int) -> Work:
        return self._work([self._calls.recv(_only(tensors), srcRank, tag)], tensors)

    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        return self._work([self._calls.recv(_only(tensors), None, tag)], tensors)

    def begin_batch(self, device: object) -> None:
        self._coalesced = []

    def end_batch(self, device: object) -> Work:
        works = self._coalesced or []
        self._coalesced = None
        return Work([step for work in works for step in work.give_up_steps()], [])

    def _work(self, steps: Sequence[Step], result: Tensors) -> Work:
        work = Work(steps, result)
        if self._coalesced is not None:
            self._coalesced.append(work)
        return work


def meet_at_start(attempt: int) -> None:
    """Like any rendezvous, `init_process_group` waits for all ranks."""
    store = SharedStore(f"init_process_group {attempt}")
    rank = scheduler.current()
    if store.add("ranks", 1) < rank.size:
        return store.wait_for("all", None, title="init_process_group")
    store.set("all", "")
    # The last to come lets the others go first, so that ranks go on in the order of their coming.
    rank.wait([rank.start("poll", "init_process_group")])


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
