"""Starts the calls of one process group, each on plain tensors, and puts them into words."""

import collections
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .._protocol import GroupInfo
from . import reductions, scheduler
from .reductions import Reduction
from .tensors import describe, describe_flat, fill, parts, plain
from .work import Land, Step

_MOST_TAG = 2**31 - 1

# How many groups this rank has made of each list of members.
_groups_made: collections.Counter[tuple[int, ...]] = collections.Counter()
# How many collectives this rank has made in each world.
_collectives_made: collections.Counter[int] = collections.Counter()


class Collectives:
    def __init__(self, members: Sequence[int], name: str) -> None:
        """No `members` stand for the default group. Making any other is a collective."""
        rank = scheduler.current()
        self._world = 0
        self.info = GroupInfo(range(rank.size), 0, "the default group")
        if members:
            members = tuple(members)
            _groups_made[members] += 1
            self.info = GroupInfo(members, _groups_made[members], f"group {name!r}")
            title = "new_group"
            arguments = f"to be named {name!r}"
            made = rank.start(
                "group",
                f"{title}({arguments})",
                members=members,
                title=title,
                arguments=arguments,
                group=self.info._replace(label="a group"),
                number=-1,
            )
            rank.wait([made])
            self._world = made.call.id
        self.size = len(self.info.members)
        self.rank = self.info.members.index(rank.rank)

    def barrier(self, title: str = "barrier") -> Step:
        return self._collective("barrier", title, [], [], None)

    def all_reduce(self, tensor: Tensor, op: Any) -> Step:
        if isinstance(tensor, Tensor) and tensor.is_sparse:
            return self._sparse_all_reduce(tensor, op)
        tensor = plain(tensor, "all_reduce")
        return self._reduction("allreduce", "all_reduce", tensor, [tensor], op)

    def reduce(self, output: Tensor, tensor: Tensor, op: Any, root: int) -> Step:
        output = plain(output, "reduce")
        tensor = plain(tensor, "reduce")
        return self._reduction("reduce", "reduce", output, [tensor], op, root)

    def reduce_scatter(self, output: Tensor, whole: Tensor, op: Any) -> Step:
        output = plain(output, "reduce_scatter")
        whole = plain(whole, "reduce_scatter")
        self._check_whole("reduce_scatter", whole, output)
        return self._reduction("reduce_scatter", "reduce_scatter", output, [whole], op)

    def reduce_scatter_list(self, output: Tensor, inputs: Sequence[Tensor], op: Any) -> Step:
        """Each of the `inputs` has the size of the output."""
        output = plain(output, "reduce_scatter")
        inputs = self._one_each("reduce_scatter", inputs, output)
        return self._reduction("reduce_scatter", "reduce_scatter", output, inputs, op)

    def broadcast(self, tensor: Tensor, root: int) -> Step:
        tensor = plain(tensor, "broadcast")
        source = f"src={self._global(root)}"
        return self._collective(
            "broadcast",
            "broadcast",
            [source, describe_flat([tensor])],
            [source, describe(tensor)],
            None if root == self.rank else _into([tensor]),
            operands=parts([tensor] if root == self.rank else []),
            peer=root,
        )

    def all_gather(self, outputs: Sequence[Tensor], tensor: Tensor) -> Step:
        tensor = plain(tensor, "all_gather")
        outputs = self._one_each("all_gather", outputs, tensor)
        _check_fit("all_gather", outputs[self.rank], tensor)
        return self._all_gather(tensor, describe_flat(outputs), _into(outputs))

    def all_gather_single(self, whole: Tensor, tensor: Tensor) -> Step:
        whole = plain(whole, "all_gather")
        tensor = plain(tensor, "all_gather")
        self._check_whole("all_gather", whole, tensor)
        return self._all_gather(tensor, describe_flat([tensor]), _into([whole]))

    def gather(self, outputs: Sequence[Tensor] | Tensor, tensor: Tensor, root: int) -> Step:
        """The root's `outputs` are a tensor for each rank, or one for all."""
        tensor = plain(tensor, "gather")
        target = f"dst={self._global(root)}"
        land = None
        if root == self.rank and isinstance(outputs, Tensor):
            self._check_whole("gather", outputs, tensor)
            land = _into([plain(outputs, "gather")])
        elif root == self.rank:
            outputs = self._one_each("gather", outputs, tensor)
            for output in outputs:
                _check_fit("gather", output, tensor)
            land = _into(outputs)
        agreed = [target, describe_flat([tensor])]
        shown = [target, describe(tensor)]
        return self._collective(
            "gather", "gather", agreed, shown, land, operands=parts([tensor]), peer=root
        )

    def scatter(self, output: Tensor, inputs: Sequence[Tensor], root: int) -> Step:
        output = plain(output, "scatter")
        source = f"src={self._global(root)}"
        inputs = self._one_each("scatter", inputs, output) if root == self.rank else []
        for tensor in inputs:
            _check_fit("scatter", tensor, output)
        agreed = [source, describe_flat([output])]
        shown = [source, describe(output)]
        return self._collective(
            "scatter", "scatter", agreed, shown, _into([output]), operands=parts(inputs), peer=root
        )

    def all_to_all(self, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> Step:
        inputs = self._one_each("all_to_all", inputs, inputs[0] if inputs else None)
        outputs = self._one_each("all_to_all", outputs, inputs[0])
        sent = [tensor.numel() for tensor in inputs]
        received = [tensor.numel() for tensor in outputs]
        return self._collective(
            "alltoall",
            "all_to_all",
            [str(inputs[0].dtype)],
            [str(inputs[0].dtype), f"sending {sent} elements and receiving {received}"],
            _into(outputs),
            operands=parts(inputs),
            expected=[tensor.nbytes for tensor in outputs],
        )

    def split(self, tensor: Tensor, sizes: Sequence[int]) -> Sequence[Tensor]:
        """The parts of a tensor of `all_to_all_single`."""
        tensor = plain(tensor, "all_to_all_single")
        if not sizes and len(tensor) % self.size:
            raise RuntimeError("Tensor's dim 0 does not divide equally across group size")
        if sizes and (len(sizes) != self.size or sum(sizes) != len(tensor)):
            raise RuntimeError(
                f"Split sizes {list(sizes)} do not cut {describe(tensor)} into {self.size} parts"
            )
        return tensor.split(list(sizes) or [len(tensor) // self.size] * self.size)

    def send(self, tensor: Tensor, to: int, tag: int) -> Step:
        tensor = plain(tensor, "send")
        return self._message("send", tensor, to, tag, None, operands=parts([tensor]))

    def recv(self, tensor: Tensor, source: int | None, tag: int) -> Step:
        tensor = plain(tensor, "recv")
        return self._message("recv", tensor, source, tag, _into([tensor]), expected=[tensor.nbytes])

    def _message(
        self,
        verb: str,
        tensor: Tensor,
        peer: int | None,
        tag: int,
        land: Land | None,
        **fields: Any,
    ) -> Step:
        if not 0 <= tag <= _MOST_TAG:
            raise RuntimeError(f"Tag must be nonnegative and below 2**31, and is {tag}")
        who = f"{'dst' if verb == 'send' else 'src'}={None if peer is None else self._global(peer)}"
        arguments = f"{who}, tag={tag}, {describe(tensor)}"
        fields.update(peer=peer, tag=tag, dtype=str(tensor.dtype), title=verb, arguments=arguments)
        pending = scheduler.current().start(
            verb, f"{verb}({arguments})", world=self._world, group=self.info, **fields
        )
        return Step(pending, land)

    def _all_gather(self, tensor: Tensor, agreed: str, land: Land | None) -> Step:
        shown = [describe(tensor)] + ([f"into {agreed}"] if "," in agreed else [])
        return self._collective(
            "allgather", "all_gather", [agreed], shown, land, operands=parts([tensor])
        )

    def _reduction(
        self,
        verb: str,
        title: str,
        output: Tensor,
        pieces: Sequence[Tensor],
        op: Any,
        root: int | None = None,
    ) -> Step:
        """The `pieces` in a row are what is reduced."""
        reduction = Reduction(op, pieces[0].dtype, self.size)
        flat = f"{pieces[0].dtype}[{sum(piece.numel() for piece in pieces)}]"
        how = [reduction.name] + ([] if root is None else [f"dst={self._global(root)}"])
        gets_result = root in (None, self.rank)
        return self._collective(
            verb,
            title,
            [*how, flat],
            [*how, flat if pieces[1:] else describe(pieces[0])],
            (lambda total: reduction.land(output, total)) if gets_result else None,
            operands=reduction.operand(pieces),
            dtype=reduction.dtype,
            op=reduction.op,
            peer=root,
        )

    def _sparse_all_reduce(self, tensor: Tensor, op: Any) -> Step:
        if Reduction(op, tensor.dtype, self.size).name != "SUM":
            raise RuntimeError("all_reduce of sparse tensors only works with ReduceOp.SUM")
        words = ["SUM", f"sparse {describe(tensor)}", f"sparse_dim={tensor.sparse_dim()}"]
        return self._collective(
            "allgather",
            "all_reduce",
            words,
            words,
            lambda operands: reductions.land_sparse_sum(tensor, operands),
            operands=reductions.sparse_operand(tensor),
        )

    def _collective(
        self,
        verb: str,
        title: str,
        agreed: list[str],
        shown: list[str],
        land: Land | None,
        **fields: Any,
    ) -> Step:
        """Members must give the same `agreed`. A diagnosis gives `shown`."""
        name = f"{title}({', '.join(agreed)})"
        number = _collectives_made[self._world]
        _collectives_made[self._world] += 1
        fields.update(title=title, arguments=", ".join(shown), group=self.info, number=number)
        return Step(scheduler.current().start(verb, name, world=self._world, **fields), land)

    def _global(self, rank: int) -> int:
        if not 0 <= rank < self.size:
            raise ValueError(f"invalid rank {rank}: {self.info.label} has {self.size} ranks")
        return self.info.members[rank]

    def _one_each(self, title: str, tensors: Sequence[Tensor], like: Any) -> list[Tensor]:
        if len(tensors) != self.size:
            raise RuntimeError(
                f"{title} needs a list of {self.size} tensors, one for each rank of "
                f"{self.info.label}, and was given {len(tensors)}"
            )
        tensors = [plain(tensor, title) for tensor in tensors]
        for tensor in tensors:
            _check_dtype(title, tensor, like)
        return tensors

    def _check_whole(self, title: str, whole: Tensor, part: Tensor) -> None:
        _check_dtype(title, whole, part)
        if whole.numel() != self.size * part.numel():
            raise RuntimeError(
                f"{title} on {self.size} ranks needs {self.size} times the elements of "
                f"{describe(part)}, and was given {describe(whole)}"
            )


def _check_dtype(title: str, tensor: Tensor, like: Tensor) -> None:
    if tensor.dtype != like.dtype:
        raise RuntimeError(f"{title} was given both {like.dtype} and {tensor.dtype}")


def _check_fit(title: str, tensor: Tensor, like: Tensor) -> None:
    if tensor.numel() != like.numel():
        raise RuntimeError(f"{title} has {describe(tensor)} in its list for {describe(like)}")


def _into(outputs: Sequence[Tensor]) -> Land:
    return lambda received: fill(outputs, received)
