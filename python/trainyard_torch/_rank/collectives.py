"""Starts the calls of one operation of a process group, and puts them into words."""

import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .. import _frames
from .._protocol import Timeout
from . import node, preemption, reductions, scheduler
from .backends.base import Backend, Operation
from .checks import in_flight, order, replicas, same_data
from .dry import calls as dry_calls
from .pending import Operands, Pending
from .reductions import Reduction
from .tensors import Landing, describe, describe_flat, into, parts
from .work import Work


class Collectives:
    """Its methods take the operation's plain tensors. Most operations need one of them, once."""

    def __init__(self, backend: Backend, operation: Operation, is_async: bool = False) -> None:
        if preemption.is_of_interest() and _frames.here().is_programs:
            preemption.pass_point()
        self.inputs = operation.inputs
        self.outputs = operation.outputs
        self._backend = backend
        self._operation = operation
        self._is_async = is_async
        self._layout = backend.check(operation)
        self._info = backend.world.info
        self._size = len(self._info.members)
        self._rank = backend.world.rank
        self._steps: list[Pending] = []

    def work(self, result: Sequence[Tensor]) -> Work:
        if self._steps:
            in_flight.begin(self._steps, self._operation, self._backend.batch, self._is_async)
            first = self._steps[0].call
            replicas.note_call(first, self._operation.tensors)
            same_data.note_call(first, self._operation.tensors)
            if first.op:
                replicas.note_reduction(first, self.inputs)
                same_data.note_reduction(first, self.inputs)
        return self._backend.work(self._operation, self._steps, result)

    def work_of_message(self, result: Sequence[Tensor]) -> Work | None:
        """In a batch there is none, so that even `send` and `recv` wait only at the batch's end."""
        work = self.work(result)
        return work if self._backend.batch is None else None

    def barrier(self, timeout: Timeout | None) -> None:
        self._collective("barrier", self._operation.name, [], [], None, timeout=timeout)

    def all_reduce(self, tensor: Tensor, op: Any) -> None:
        if tensor.is_sparse:
            return self._sparse_all_reduce(tensor, op)
        self._reduction("allreduce", "all_reduce", tensor, [tensor], op)

    def reduce(self, output: Tensor, tensor: Tensor, op: Any, root: int) -> None:
        self._reduction("reduce", "reduce", output, [tensor], op, root)

    def reduce_scatter_single(self, output: Tensor, whole: Tensor, op: Any) -> None:
        self._check_whole("reduce_scatter", whole, output)
        self._reduction("reduce_scatter", "reduce_scatter", output, [whole], op)

    def reduce_scatter(self, output: Tensor, inputs: Sequence[Tensor], op: Any) -> None:
        self._check_list("reduce_scatter", inputs, output)
        _check_fit("reduce_scatter", inputs[self._rank], output)
        if all(tensor.numel() == output.numel() for tensor in inputs):
            return self._reduction("reduce_scatter", "reduce_scatter", output, inputs, op)
        for root, part in enumerate(inputs):
            self.reduce(output, part, op, root)

    def broadcast(self, tensor: Tensor, root: int) -> None:
        source = f"src={self._global(root)}"
        self._collective(
            "broadcast",
            "broadcast",
            [source, describe_flat([tensor])],
            [source, describe(tensor)],
            None if root == self._rank else into([tensor]),
            parts([tensor] if root == self._rank else []),
            peer=root,
        )

    def all_gather(self, outputs: Sequence[Tensor], tensor: Tensor) -> None:
        self._check_list("all_gather", outputs, tensor)
        _check_fit("all_gather", outputs[self._rank], tensor)
        self._all_gather(tensor, describe_flat(outputs), into(outputs))

    def all_gather_single(self, whole: Tensor, tensor: Tensor) -> None:
        self._check_whole("all_gather", whole, tensor)
        self._all_gather(tensor, describe_flat([tensor]), into([whole]))

    def gather(self, outputs: Sequence[Tensor] | Tensor, tensor: Tensor, root: int) -> None:
        """The root's `outputs` are a tensor for each rank, or one for all."""
        target = f"dst={self._global(root)}"
        land = None
        if root == self._rank and isinstance(outputs, Tensor):
            self._check_whole("gather", outputs, tensor)
            land = into([outputs])
        elif root == self._rank:
            self._check_list("gather", outputs, tensor)
            for output in outputs:
                _check_fit("gather", output, tensor)
            land = into(outputs)
        agreed = [target, describe_flat([tensor])]
        shown = [target, describe(tensor)]
        self._collective("gather", "gather", agreed, shown, land, parts([tensor]), peer=root)

    def scatter(self, output: Tensor, inputs: Sequence[Tensor], root: int) -> None:
        source = f"src={self._global(root)}"
        if root == self._rank:
            self._check_list("scatter", inputs, output)
        else:
            inputs = []
        for tensor in inputs:
            _check_fit("scatter", tensor, output)
        agreed = [source, describe_flat([output])]
        shown = [source, describe(output)]
        land = into([output])
        self._collective("scatter", "scatter", agreed, shown, land, parts(inputs), peer=root)

    def all_to_all(self, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
        self._check_list("all_to_all", inputs, inputs[0] if inputs else None)
        self._check_list("all_to_all", outputs, inputs[0])
        sent = [tensor.numel() for tensor in inputs]
        received = [tensor.numel() for tensor in outputs]
        self._collective(
            "alltoall",
            "all_to_all",
            [str(inputs[0].dtype)],
            [str(inputs[0].dtype), f"sending {sent} elements and receiving {received}"],
            into(outputs),
            parts(inputs),
            expected=[tensor.nbytes for tensor in outputs],
        )

    def split(self, tensor: Tensor, sizes: Sequence[int]) -> Sequence[Tensor]:
        """The parts of a tensor of `all_to_all_single`."""
        if not sizes and len(tensor) % self._size:
            raise RuntimeError("Tensor's dim 0 does not divide equally across group size")
        if sizes and (len(sizes) != self._size or sum(sizes) != len(tensor)):
            raise RuntimeError(
                f"Split sizes {list(sizes)} do not cut {describe(tensor)} into {self._size} parts"
            )
        return tensor.split(list(sizes) or [len(tensor) // self._size] * self._size)

    def send(self, tensor: Tensor, to: int, tag: int) -> None:
        self._message("send", tensor, to, tag, None, parts([tensor]))

    def recv(self, tensor: Tensor, source: int | None, tag: int) -> None:
        self._message("recv", tensor, source, tag, into([tensor]), expected=[tensor.nbytes])

    def _message(
        self,
        verb: str,
        tensor: Tensor,
        peer: int | None,
        tag: int,
        land: Landing | None,
        operands: Operands | None = None,
        **fields: Any,
    ) -> None:
        who = f"{'dst' if verb == 'send' else 'src'}={None if peer is None else self._global(peer)}"
        arguments = ", ".join(filter(None, [who, f"tag={tag}", describe(tensor), self._layout]))
        fields.update(peer=peer, tag=tag, dtype=str(tensor.dtype), layout=self._layout)
        fields.update(title=verb, arguments=arguments)
        self._start(verb, f"{verb}({arguments})", land, operands, None, fields)

    def _all_gather(self, tensor: Tensor, agreed: str, land: Landing | None) -> None:
        shown = [describe(tensor)] + ([f"into {agreed}"] if "," in agreed else [])
        self._collective("allgather", "all_gather", [agreed], shown, land, parts([tensor]))

    def _reduction(
        self,
        verb: str,
        title: str,
        output: Tensor,
        pieces: Sequence[Tensor],
        op: Any,
        root: int | None = None,
    ) -> None:
        """The `pieces` in a row are what is reduced."""
        dtype = pieces[0].dtype
        self._backend.check_reduction(reductions.name_of(op), dtype)
        reduction = Reduction(op, dtype, self._size, self._backend.scales_first)
        flat = f"{dtype}[{sum(piece.numel() for piece in pieces)}]"
        how = [reduction.name] + ([] if root is None else [f"dst={self._global(root)}"])
        land: Landing | None = None
        if root in (None, self._rank):
            land = Landing([output], functools.partial(reduction.land, output))
        elif self._operation.name == "reduce":
            leftover = self._backend.leftover_of_reduce(output, reduction.name)
            land = Landing([], leftover) if leftover else None
        self._collective(
            verb,
            title,
            [*how, flat],
            [*how, flat if pieces[1:] else describe(pieces[0])],
            land,
            reduction.operand(pieces),
            dtype=reduction.dtype,
            op=reduction.op,
            peer=root,
        )

    def _sparse_all_reduce(self, tensor: Tensor, op: Any) -> None:
        if reductions.name_of(op) != "SUM":
            raise RuntimeError("all_reduce of sparse tensors only works with ReduceOp.SUM")
        words = ["SUM", f"sparse {describe(tensor)}", f"sparse_dim={tensor.sparse_dim()}"]
        self._collective(
            "allgather",
            "all_reduce",
            words,
            words,
            Landing([], functools.partial(reductions.land_sparse_sum, tensor)),
            reductions.sparse_operand(tensor),
        )

    def _collective(
        self,
        verb: str,
        title: str,
        agreed: list[str],
        shown: list[str],
        land: Landing | None,
        operands: Operands | None = None,
        timeout: Timeout | None = None,
        **fields: Any,
    ) -> None:
        """Members must give the same `agreed`. A diagnosis gives `shown`."""
        layout = [self._layout] if self._layout else []
        fields.update(title=title, arguments=", ".join(shown + layout), layout=self._layout)
        fields.update(number=self._backend.world.count_collective())
        self._start(verb, f"{title}({', '.join(agreed + layout)})", land, operands, timeout, fields)

    def _start(
        self,
        verb: str,
        name: str,
        land: Landing | None,
        operands: Operands | None,
        timeout: Timeout | None,
        fields: dict[str, Any],
    ) -> None:
        world = self._backend.world
        call = scheduler.current().describe(verb, name, world=world.id, group=world.info, **fields)
        if call.op:
            call = order.with_keys(call)
        if node.is_dry():
            pending = dry_calls.prepare(call, world, operands, land)
        else:
            pending = Pending(call, operands, land.land if land else None)
        pending.land = pending.land and in_flight.guarding(pending.land, self.outputs)
        pending.timeout = timeout or self._backend.timeout
        self._backend.start(pending, self._operation, is_first=not self._steps)
        self._steps.append(pending)

    def _global(self, rank: int) -> int:
        if not 0 <= rank < self._size:
            raise ValueError(f"invalid rank {rank}: {self._info.label} has {self._size} ranks")
        return self._info.members[rank]

    def _check_list(self, title: str, tensors: Sequence[Tensor], like: Any) -> None:
        if len(tensors) != self._size:
            raise RuntimeError(
                f"{title} needs a list of {self._size} tensors, one for each rank of "
                f"{self._info.label}, and was given {len(tensors)}"
            )
        for tensor in tensors:
            _check_dtype(title, tensor, like)

    def _check_whole(self, title: str, whole: Tensor, part: Tensor) -> None:
        _check_dtype(title, whole, part)
        if whole.numel() != self._size * part.numel():
            raise RuntimeError(
                f"{title} on {self._size} ranks needs {self._size} times the elements of "
                f"{describe(part)}, and was given {describe(whole)}"
            )


def _check_dtype(title: str, tensor: Tensor, like: Tensor) -> None:
    if tensor.dtype != like.dtype:
        raise RuntimeError(f"{title} was given both {like.dtype} and {tensor.dtype}")


def _check_fit(title: str, tensor: Tensor, like: Tensor) -> None:
    if tensor.numel() != like.numel():
        raise RuntimeError(f"{title} has {describe(tensor)} in its list for {describe(like)}")
