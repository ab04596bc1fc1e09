"""The check `in-flight`: an asynchronous call owns its tensors until it is known to have ended.

A change shows in a tensor's bytes when the call ends. Its version would not do, as slices of one
flat buffer share that. On a GPU every kernel is seen, and so is one that only reads a result early.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from ... import _frames
from ... import _words as words
from ..._frames import Owner, owner
from ..._protocol import Call
from .. import node, tensors
from ..gpu import capture, streams
from ..pending import Land, Lane, Pending

if TYPE_CHECKING:
    from ..backends.base import Operation


class _Flight:
    """One asynchronous operation of the program's."""

    def __init__(self, steps: Sequence[Pending], batch: object) -> None:
        self.first = steps[0]
        self.batch = batch
        self.has_result = any(step.land for step in steps)
        self.claims: list[_Claim] = []


class _Claim:
    """One of a flight's tensors, as a view on the host."""

    def __init__(self, flight: _Flight, tensor: Tensor, is_written: bool) -> None:
        self.flight = flight
        self.tensor = tensor
        self.is_written = is_written
        self.span = _span(tensor)
        self.digest = tensors.digest(tensor)

    def verify(self) -> None:
        if tensors.digest(self.tensor) not in (self.digest, None):
            _fail(f"has changed {tensors.describe(self.tensor)} during its", self.flight)


class _Span(NamedTuple):
    """Where a tensor lies. One with gaps has no bytes here, as another may lie in those."""

    storage: Any
    start: int
    end: int


# The flights by the id of their first call, oldest first. The other two are indexes of these.
_flights: dict[int, _Flight] = {}
_on_lane: dict[Lane | None, dict[int, _Flight]] = {}
claims: dict[int, dict[_Claim, None]] = {}


def begin(steps: Sequence[Pending], operation: "Operation", batch: object, is_async: bool) -> None:
    """An operation has been started. `batch` stands for the batch that it belongs to, if any."""
    call = steps[0].call
    is_async = is_async and call.origin.is_programs and call.origin.api not in ("send", "recv")
    if capture.current() or not (is_async or claims):
        return
    flight = _Flight(steps, batch)
    written = operation.outputs if flight.has_result else []
    used = {id(tensor): (tensor, False) for tensor in operation.inputs}
    used |= {id(tensor): (tensor, True) for tensor in written}
    if not node.is_checking("in-flight"):
        used.clear()
    for tensor, is_written in used.values():
        for claim in _conflicts(tensor, is_written, flight):
            what = f"has given {tensors.describe(tensor)} to {words.call(call)} during its"
            _fail(what, claim.flight)
    if not is_async:
        return
    node.checked.add("in-flight")
    _flights[call.id] = _on_lane.setdefault(flight.first.lane, {})[call.id] = flight
    for tensor, is_written in used.values():
        if not tensor.is_sparse:
            flight.claims.append(claim := _Claim(flight, tensor, is_written))
            claims.setdefault(id(claim.span.storage), {})[claim] = None


def end(steps: Sequence[Pending]) -> None:
    """The rank has waited for these calls, and so for all earlier ones of their lanes."""
    for step in steps if _flights else ():
        ids: Iterable[int] = _on_lane.get(step.lane, ()) if step.lane else ()
        release([*itertools.takewhile(step.call.id.__gt__, ids), step.call.id])


def release(ids: Sequence[int]) -> None:
    """These calls are known to have ended."""
    for call in ids:
        if flight := _flights.pop(call, None):
            del _on_lane[flight.first.lane][call]
            for claim in flight.claims:
                of_storage = claims[id(claim.span.storage)]
                del of_storage[claim]
                if not of_storage:
                    del claims[id(claim.span.storage)]
                if not flight.first.is_abandoned:
                    claim.verify()


def guarding(land: Land, outputs: Sequence[Tensor]) -> Land:
    """Calls that chain write to each other's tensors, and that is no change of the program's."""

    def guarded(received: memoryview) -> None:
        shared = [each for tensor in outputs for each in _sharing_memory(tensor)] if claims else []
        for claim in shared:
            claim.verify()
        land(received)
        for claim in shared:
            claim.digest = tensors.digest(claim.tensor)

    return guarded


def note_kernel(arguments: dict[str, Any], written: set[str]) -> None:
    """A GPU's kernel is about to run on these views on the host."""
    for name, value in arguments.items():
        for tensor in value if isinstance(value, list) else [value]:
            if isinstance(tensor, Tensor):
                _note_use(tensor, name in written)


def note_step(optimizer: torch.optim.Optimizer) -> None:
    """On the CPU no kernel is seen, but this is the most costly case of reading too early."""
    for group in optimizer.param_groups if claims else ():
        for parameter in group["params"]:
            if parameter.is_leaf and type(parameter.grad) is Tensor and parameter.grad.is_cpu:
                _note_use(parameter.grad, is_write=False)


def unwaited_calls() -> list[Call]:
    """Those whose results the program has not asked for."""
    return [flight.first.call for flight in _open() if flight.has_result]


def finish() -> None:
    """The rank is about to return."""
    for flight in _open():
        call = flight.first.call
        release([call.id])
        if call.verb == "recv" and not flight.first.is_finished:
            fix = "Nothing has come for it. Every receive needs a send, and then a wait()."
        else:
            fix = "Keep its handle, and call wait() on it before the tensor is used."
        node.fail_check(
            "in-flight", f"has never waited for its {words.call(call)}", call.origin.frames, fix
        )


def _open() -> list[_Flight]:
    return [flight for flight in list(_flights.values()) if not flight.first.is_abandoned]


def _note_use(tensor: Tensor, is_write: bool) -> None:
    for claim in _conflicts(tensor, is_write):
        verb = "changes" if is_write else "reads"
        _fail(f"{verb} {tensors.describe(claim.tensor)} during its", claim.flight)


def _comes_after(later: _Flight, earlier: _Flight) -> bool:
    lane = later.first.lane
    is_same_batch = later.batch is not None and later.batch is earlier.batch
    return lane is not None and lane is earlier.first.lane and not is_same_batch


def _span(tensor: Tensor) -> _Span:
    start = tensor.storage_offset() * tensor.itemsize
    size = tensor.nbytes if tensors.is_dense(tensor) else 0
    return _Span(tensor.untyped_storage(), start, start + size)


def _on_storage(tensor: Tensor) -> list[_Claim]:
    is_plain = tensor.layout is torch.strided
    return list(claims.get(id(tensor.untyped_storage()), ())) if is_plain else []


def _sharing_memory(tensor: Tensor) -> Iterator[_Claim]:
    """The claims that may overlap a tensor."""
    if near := _on_storage(tensor):
        span = _span(tensor)
        for claim in near:
            has_gaps = span.start == span.end or claim.span.start == claim.span.end
            if has_gaps or _overlap(span, claim.span):
                yield claim


def _conflicts(tensor: Tensor, is_write: bool, user: _Flight | None = None) -> Iterator[_Claim]:
    if near := _on_storage(tensor):
        span = _span(tensor)
        for claim in near:
            if user and _comes_after(user, claim.flight):
                continue
            if (is_write or claim.is_written) and _overlap(span, claim.span):
                # What the streams wait for may show that a message has arrived.
                streams.learn_times()
                first = claim.flight.first
                if first.call.id in _flights and not first.is_abandoned:
                    yield claim


def _overlap(one: _Span, other: _Span) -> bool:
    return max(one.start, other.start) < min(one.end, other.end)


def _fail(what: str, flight: _Flight) -> None:
    call = flight.first.call
    here = _frames.here().frames[:1]
    lines = ["Call wait() on its handle first, or give each call a tensor of its own."]
    if here and here != call.origin.frames[:1] and owner(here[0].file) < Owner.TORCH:
        lines.insert(0, "The rank is now" + words.place(here).replace("\n", " "))
    node.fail_check("in-flight", f"{what} {words.call(call)}", call.origin.frames, "\n".join(lines))
