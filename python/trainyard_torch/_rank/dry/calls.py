"""The calls of a dry run. They take the time of their tensors, and carry only cheap values."""

import functools
from collections.abc import Sequence

from torch import Tensor

from ..._protocol import Call
from ..backends.world import World
from ..patches.gpu_internals import storage_of
from ..pending import Land, Operands, Pending
from ..tensors import Landing
from . import memory, twins

_REDUCTIONS = ("allreduce", "reduce", "reduce_scatter")
# Pickled objects are gathered from many ranks, each of which gives few bytes.
_MOST_GATHERED_BYTES = 1 << 30


def prepare(
    call: Call, world: World, operands: Operands | None, landing: Landing | None
) -> Pending:
    inputs = operands.tensors if operands else ()
    outputs = landing.tensors if landing else ()
    sizes = operands.sizes if operands else ()
    received = sum(tensor.nbytes for tensor in outputs)
    traffic = _traffic(call, world, sizes, outputs)
    call = call._replace(traffic=traffic, true_sizes=sizes, true_received=received)

    may_send = not inputs or _is_worth_carrying(inputs[0], sum(sizes))
    is_known = may_send and all(map(memory.is_known, inputs))
    may_land = bool(outputs) and _is_worth_keeping(call, outputs[0], received, sum(sizes))
    # If the rank's own part is unknown, so is a result that is made of all parts.
    may_land &= is_known or call.verb == "alltoall"
    if operands and not is_known:
        # The members of a reduction must give as many bytes, and a message needs one to be scaled.
        size = sum(sizes) if may_send and call.verb in _REDUCTIONS else int(call.verb == "send")
        operands = Operands([size] * len(sizes), _write_zeros)
        call = call._replace(is_unknown=True)
    land = landing.land if landing and may_land else None
    # Of the results that fill no tensor, a sparse sum would need the entries of all members.
    if landing and not outputs and not world.info.running:
        return Pending(call, operands, landing.land if is_known else None)
    if world.info.running:
        call, operands, land = twins.adapt(call, world, operands, land, outputs)
    if call.verb == "send" and not traffic:
        call = call._replace(traffic=None)

    pending = Pending(call, operands, functools.partial(_land, land, outputs) if landing else None)
    pending.needs_values = bool(land) or bool(inputs) and not call.is_unknown
    if not land:
        _forget(outputs)
    return pending


def _traffic(
    call: Call, world: World, sizes: Sequence[int], outputs: Sequence[Tensor]
) -> int | None:
    """The bytes as the simulator's patterns count them."""
    members = len(world.info.members)
    received = [tensor.nbytes for tensor in outputs]
    match call.verb:
        case "recv":
            return None
        case "alltoall":
            return max(sum(each) - each[world.rank] for each in (sizes, received))
        case "gather" | "allgather":
            return max(sum(sizes) * members * (len(received) != members), sum(received))
        case "scatter":
            return sum(received) * members
        case _:
            return max(sum(sizes), sum(received))


def _is_worth_carrying(like: Tensor, size: int) -> bool:
    """A tensor on the CPU has its values anyway."""
    if like.is_cpu:
        return size <= memory.MOST_INTEGER_BYTES or not like.is_floating_point()
    return memory.is_cheap(size, like.dtype)


def _is_worth_keeping(call: Call, like: Tensor, size: int, sent: int) -> bool:
    if call.verb in ("gather", "allgather") and not like.is_floating_point():
        return size <= _MOST_GATHERED_BYTES
    return _is_worth_carrying(like, max(size, sent))


def _write_zeros(bytes_: memoryview) -> None:
    bytes_[:] = bytes(len(bytes_))


def _land(land: Land | None, outputs: Sequence[Tensor], received: memoryview) -> None:
    """The host gives no bytes if a sender's were unknown."""
    if not land:
        return
    on_gpu = [(storage_of(tensor).memory, tensor) for tensor in outputs if tensor.is_meta]
    if not received or not all(own.can_learn(tensor) for own, tensor in on_gpu):
        return _forget(outputs)
    for own, _ in on_gpu:
        own.learn()
    land(received)


def _forget(outputs: Sequence[Tensor]) -> None:
    for tensor in outputs:
        if tensor.numel():
            memory.forget(tensor)
