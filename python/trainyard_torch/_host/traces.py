"""Adds the GPUs' kernels to the trace that the simulator has written of the calls."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from .._measures import Launch
from .._protocol import KERNELS
from .._settings import Settings

# A step has thousands of kernels, so a trace has those of so many ranks, and of the stragglers.
_MOST_RANKS = 8


def has_kernels_of(settings: Settings, rank: int) -> bool:
    shown = [*settings.present[: _MOST_RANKS - 1], settings.size - 1, *dict(settings.stragglers)]
    return settings.trace is not None and rank in shown


def complete(settings: Settings, kernels: Mapping[int, Sequence[Launch]]) -> None:
    """A pipe or a device, which cannot be read back, keeps only the calls."""
    if settings.trace is None or not (kernels or settings.running):
        return
    file = Path(settings.trace)
    if not file.is_file() or os.path.abspath(file).startswith(("/dev/", "/proc/")):
        return
    trace = json.loads(file.read_text(encoding="utf-8"))
    # The simulator numbers its tracks from 1, with those of the ranks first.
    twins = {rank + 1 for rank in set(range(settings.size)) - set(settings.present)}
    timer = f'sleep "{KERNELS}"'
    events = [e for e in trace["traceEvents"] if e["pid"] not in twins and e["name"] != timer]
    tracks: dict[object, int] = {}
    for rank, launches in kernels.items():
        for stream, (kind, name), start, seconds in launches:
            event: dict[str, Any] = {"pid": rank + 1, "tid": tracks.get((rank, stream))}
            if event["tid"] is None:
                event["tid"] = tracks[rank, stream] = settings.size + 2 + len(tracks)
                title = "GPU {}, stream {}".format(*stream)
                events.append(event | {"ph": "M", "name": "thread_name", "args": {"name": title}})
            # Rounding each end, and not the length, keeps neighbours from overlapping.
            first, last = round(start * 1e9), round((start + seconds) * 1e9)
            times = {"ts": first / 1e3, "dur": (last - first) / 1e3}
            events.append(event | {"ph": "X", "name": name, "cat": kind} | times)
    text = json.dumps(trace | {"traceEvents": events}, separators=(",", ":"))
    file.write_text(text + "\n", encoding="utf-8")
