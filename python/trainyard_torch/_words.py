"""Ranks, calls, places and times as a message gives them."""

import itertools
import linecache
import os
from collections.abc import Iterable, Mapping, Sequence

from ._frames import Frame
from ._measures import Holdings
from ._protocol import Call, GroupInfo

_MOST_RANGES = 6
_MOST_ENTRIES = 8
_MOST_CHARACTERS = 160
_MOST_HOLDERS = 5


def ranks(numbers: Iterable[int]) -> str:
    """`rank 3`, `ranks 0-2, 5`, or `ranks 0, 2, 4, 6, 8, 10 and 44 more`."""
    numbers = sorted(numbers)
    runs = itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    ranges = [[number for _, number in run] for _, run in itertools.islice(runs, _MOST_RANGES)]
    text = ", ".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in ranges)
    more = len(numbers) - sum(map(len, ranges))
    return f"rank{'s' * (len(numbers) > 1)} {text}" + (f" and {more} more" if more else "")


def count(number: int, noun: str) -> str:
    ending = "es" if noun.endswith("ch") else "s"
    return f"{number or 'no'} {noun}{ending * (number != 1)}"


def time(seconds: float) -> str:
    units = [(1.0, "s"), (1e-3, "ms"), (1e-6, "µs")]
    scale, unit = next((pair for pair in units if seconds >= pair[0]), units[0])
    return f"{seconds / scale:.3f}".rstrip("0").rstrip(".") + f" {unit}"


def size(count: float) -> str:
    """As PyTorch's errors give it."""
    for unit, shift in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if count > 1 << shift:
            return f"{count / (1 << shift):.2f} {unit}"
    return f"{count:.0f} bytes"


def line(frame: Frame) -> str:
    """`train.py:17 in main: loss.backward()`"""
    if not frame.file:
        return "PyTorch itself"
    source = shortened(linecache.getline(frame.file, frame.line).strip())
    return f"{near(frame.file)}:{frame.line} in {frame.function}" + (f": {source}" * bool(source))


def holdings(held: Holdings, overheads: Mapping[str, int]) -> str:
    """What holds a GPU's memory, with each line after a line break."""
    lines = {line(frame): taken for frame, taken in list(held.by_line.items())[:_MOST_HOLDERS]}
    text = ""
    for title, rows in {"by kind": {**held.by_kind, **overheads}, "by line": lines}.items():
        for index, (what, taken) in enumerate(rows.items()):
            text += f"\n  {'' if index else title:16}  {size(taken):>11}  {what}"
    return text


def shortened(text: str) -> str:
    return text if len(text) <= _MOST_CHARACTERS else text[: _MOST_CHARACTERS - 3] + "..."


def group(info: GroupInfo) -> str:
    return f"{info.label} of {ranks(info.members)}" if info.serial else info.label


def call(made: Call) -> str:
    """`all_reduce #3 (SUM, torch.float32[4]) on the default group`"""
    title = made.title or made.name
    if (api := made.origin.api) and api != title:
        title = api if title in api and "object" not in api else f"{api}'s {title}"
    if made.number is not None and made.number >= 0:
        title += f" #{made.number}"
    arguments = f" ({shortened(made.arguments)})" if made.arguments else ""
    module = f", FSDP's for {shortened(made.origin.module)}" if made.origin.module else ""
    return title + arguments + (f" on {group(made.group)}" if made.group else "") + module


def place(frames: Sequence[Frame], first_word: str = "at") -> str:
    """A line for each frame, each after a line break."""
    return "".join(
        f"\n{'from' if index else first_word} {line(frame)}" for index, frame in enumerate(frames)
    )


def indented_place(frames: Sequence[Frame]) -> str:
    return place(frames).replace("\n", "\n  ")


def call_in_full(made: Call) -> str:
    return call(made) + indented_place(made.origin.frames)


def listing(states: Mapping[int, Sequence[tuple[str, str, str]]]) -> str:
    """What each rank does, with ranks that do the same on one line, each after a line break.

    A state is a verb for one rank, the verb for several, and the rest.
    """
    alike: dict[tuple[str, str, str], list[int]] = {}
    for rank, of_rank in sorted(states.items()):
        for state in dict.fromkeys(of_rank):
            alike.setdefault(state, []).append(rank)
    rows = [(ranks(who), f"{state[len(who) > 1]} {state[2]}") for state, who in alike.items()]
    if len(rows) > _MOST_ENTRIES:
        rows[_MOST_ENTRIES - 3 : -2] = [("...", f"and {len(rows) - _MOST_ENTRIES + 1} more")]
    width = max((len(who) for who, _ in rows), default=0)
    indent = "\n" + " " * (width + 6)
    return "".join(f"\n  {who:{width}}  " + what.replace("\n", indent) for who, what in rows)


def near(file: str) -> str:
    if "-packages/" in file:
        return file.rpartition("-packages/")[2]
    try:
        return file.removeprefix(os.path.join(os.getcwd(), ""))
    except OSError:
        return file
