"""Finds the first difference between the outputs, or the calls, of two runs."""

import sys
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import Any

from . import _words as words
from ._host.job import JournalEntry

# Where two values differ, and what each has there.
Difference = tuple[str, str, str]


def in_outputs(first: Sequence[object], second: Sequence[object]) -> Difference | None:
    for rank, pair in enumerate(zip(first, second, strict=True)):
        if found := _difference(*pair, "", set()):
            path, one, other = found
            return f"the output of rank {rank}" + (f", at {path}" if path else ""), one, other
    return None


def in_calls(first: Sequence[JournalEntry], second: Sequence[JournalEntry]) -> str | None:
    """Calls are compared by rank and group, as threads may take their turns in any order."""
    streams: dict[tuple[int, int], list[JournalEntry]] = {}
    for entry in reversed(second):
        streams.setdefault(entry.stream, []).append(entry)
    for entry in first:
        stream = streams.get(entry.stream)
        if difference := _between_calls(entry, stream.pop() if stream else None):
            return difference
    return next((_between_calls(None, stream[-1]) for stream in streams.values() if stream), None)


def _between_calls(one: JournalEntry | None, other: JournalEntry | None) -> str | None:
    def tell(entry: JournalEntry | None) -> str:
        if entry is None:
            return "there is no such call"
        return f"rank {entry.rank} calls {words.call_in_full(entry.call)}".replace("\n", "\n  ")

    if one and other and (one.call.name, one.call.site) == (other.call.name, other.call.site):
        if one.digest == other.digest:
            return None
        return f"in data\n  with other values each time, {tell(one)}"
    return f"in their calls\n  in one run, {tell(one)}\n  in the other, {tell(other)}"


def _difference(one: Any, other: Any, path: str, seen: set[int]) -> Difference | None:
    """All NaNs count as one value."""
    torch, numpy = sys.modules["torch"], sys.modules.get("numpy")
    here = path, words.shortened(repr(type(one))), words.shortened(repr(type(other)))
    if type(one).__qualname__ != type(other).__qualname__:
        return here
    if isinstance(one, torch.Tensor):
        return _between_arrays(_local_values(one), _local_values(other), path, torch)
    if numpy and isinstance(one, numpy.ndarray):
        return _between_arrays(one, other, path, numpy)
    if isinstance(one, Mapping) and one.keys() == other.keys():
        parts = [(one[key], other[key], f"{path}[{key!r}]") for key in one]
    elif isinstance(one, Mapping):
        return f"{path}.keys()", words.shortened(str([*one])), words.shortened(str([*other]))
    elif isinstance(one, list | tuple):
        if len(one) != len(other):
            return path, words.count(len(one), "item"), words.count(len(other), "item")
        parts = [(a, b, f"{path}[{i}]") for i, (a, b) in enumerate(zip_longest(one, other))]
    elif hasattr(one, "__dict__") and vars(one) and not isinstance(one, type):
        parts = [(vars(one), vars(other), f"{path}.__dict__")]
    elif _are_equal(one, other):
        return None
    else:
        return path, words.shortened(repr(one)), words.shortened(repr(other))
    if id(one) in seen:
        return None  # The value holds itself.
    seen = seen | {id(one)}
    return next(filter(None, (_difference(*part, seen) for part in parts)), None)


def _local_values(tensor: Any) -> Any:
    """Of a DTensor, only the rank's own shard is here."""
    return (tensor.to_local() if hasattr(tensor, "to_local") else tensor).to_dense()


def _are_equal(one: Any, other: Any) -> bool:
    import cloudpickle

    try:
        if one == other:
            return True
    except (TypeError, ValueError, RuntimeError):
        pass
    # That leaves NaNs, and objects that only equal themselves.
    return (one != one and other != other) is True or (
        cloudpickle.dumps(one) == cloudpickle.dumps(other)
    )


def _between_arrays(one: Any, other: Any, path: str, library: Any) -> Difference | None:
    forms = [f"{array.dtype}{list(array.shape)}" for array in (one, other)]
    if forms[0] != forms[1]:
        return path, forms[0], forms[1]
    differs = (one != other) & ((one == one) | (other == other))
    if not differs.any():
        return None
    index = tuple(library.argwhere(differs)[0].tolist())
    values = [repr(library.asarray(array[index]).tolist()) for array in (one, other)]
    return path + (str(list(index)) if index else ""), values[0], values[1]
