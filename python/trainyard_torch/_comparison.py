"""How the library's searches compare the outputs, and the calls, of two runs."""

import contextlib
import re
import sys
import zlib
from collections.abc import Mapping
from itertools import pairwise, zip_longest
from pickletools import genops
from typing import Any

from . import _words as words
from ._protocol import TIMER_VERBS, Call

# Where two values differ, and what each has there.
Difference = tuple[str, str, str]

_ADDRESS = re.compile(rb"[0-9]{8,15}")


def between_outputs(expected: object, found: object) -> Difference | None:
    """The place goes on from "the output of rank 2"."""
    if difference := _difference(expected, found, "", set()):
        path, one, other = difference
        return f", at {path}" if path else "", one, other
    return None


def fingerprint(rank: int, call: Call, digest: int) -> tuple[int, int] | None:
    """A call's stream and a hash of its data, or None if it is not compared.

    Each rank has a stream for each group, as its threads may take their turns in any order.
    """
    if call.key or call.verb in TIMER_VERBS:
        return None
    return hash((rank, call.group)) % 2**64, digest if call.digest is None else call.digest


def of_objects(call: Call, pickled: bytes) -> int:
    """A hash of pickled objects, without what rightly differs from run to run.

    A pickled tensor names its storage by its address, a set lists its items in any order, and
    libraries send ids and paths.
    """
    if not call.origin.is_direct:
        return 0
    return zlib.crc32(b"".join(sorted(_ADDRESS.sub(b"", part) for part in _parts(pickled))))


def _parts(pickled: bytes) -> list[bytes]:
    """A pickle that has a set is cut into its instructions, without their references."""
    # Some calls have only the sizes of the objects, which may look like anything.
    with contextlib.suppress(ValueError, OverflowError, MemoryError):
        codes = [(op.name, start) for op, _, start in genops(pickled)]
        if any(name in ("EMPTY_SET", "FROZENSET") for name, _ in codes):
            pairs = pairwise(codes)
            return [pickled[a:b] for (name, a), (_, b) in pairs if name[-3:] not in ("GET", "PUT")]
    return [pickled]


def _difference(one: Any, other: Any, path: str, seen: set[int]) -> Difference | None:
    """All NaNs count as one value."""
    torch = sys.modules["torch"]
    numpy = sys.modules.get("numpy")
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
        return None  # This value contains itself.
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
