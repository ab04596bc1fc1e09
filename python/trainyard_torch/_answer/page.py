"""The answer as a page of HTML that needs no other file. All text passes through `_tag`."""

import html
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from .. import _words as words
from .._errors import Error
from .._measures import MemoryUse
from .._results import Run
from .._settings import Settings
from . import text

_MOST_KERNELS = 10
_COLOURS = {"allocated": "#0072b2", "reserved": "#e69f00", "what PyTorch can have": "#d55e00"}


class _Html(str):
    """Text that is escaped already."""


def _tag(opening: str, *parts: str) -> _Html:
    inner = "".join(part if isinstance(part, _Html) else html.escape(part) for part in parts)
    return _Html(f"<{opening}>{inner}</{opening.split()[0]}>")


def of_failure(command: str, error: Error) -> str:
    verdict = _tag('p class="verdict failed"', f"The job has failed: {type(error).__name__}")
    return _page(command, [verdict, _tag("pre", str(error))])


def of_pass(command: str, verdict: str, run: Run[None], settings: Settings) -> str:
    details = run._details
    rows = {"step": [text.step(run)], "memory": [text.memory(run, settings)]}
    facts = [
        part
        for label, (fact,) in (rows | text.tested(run, settings)).items()
        if fact
        for part in (_tag("dt", label), _tag("dd", fact))
    ]
    parts = [_tag("p class=verdict", verdict), _tag("dl", *facts)]
    if use := details.memory:
        parts += [_tag("h2", f"Memory over the last step, on rank {details.fullest_rank}")]
        parts += _chart(use, settings.gpu.memory - sum(use.overheads.values()))
        tensors = [
            (
                each.size,
                _Html(
                    _tag("span", f"{each.tensor}, {each.kind}")
                    + "<br>"
                    + _code(words.line(each.line))
                ),
            )
            for each in use.at_peak.largest
        ]
        lines = [(size, _code(line)) for line, size in run.memory_by_line.items()]
        parts += _table("What holds the peak, by kind", words.size, _turned(run.memory_by_kind))
        parts += _table("What holds the peak, by line", words.size, lines)
        parts += _table("The largest tensors at the peak", words.size, tensors)
    if step := details.step:
        title = f"Where the time of a step goes, on rank {details.busiest_rank}"
        parts += _table(title, words.time, _turned(run.seconds_by_kind))
        kernels = sorted(
            ((s, _code(name)) for (_, name), s in step.by_kernel.items()), reverse=True
        )
        parts += _table("The kernels that take longest", words.time, kernels[:_MOST_KERNELS])
    reads = [_tag("li", f"{given} at ", _code(line)) for line, given in run.unknown_reads.items()]
    assumed = [_tag("li", sentence) for sentence in details.assumptions]
    for title, items in {"Lines that were given made-up values": reads, "Assumed": assumed}.items():
        parts += [_tag("h2", title), _tag("ul", *items)] if items else []
    return _page(command, parts)


def _page(command: str, parts: Iterable[_Html]) -> str:
    style = _Html(Path(__file__).with_name("page.css").read_text())
    head = _Html(
        '<meta charset=utf-8><meta name=viewport content="width=device-width, initial-scale=1">'
    )
    title = f"trainyard-run: {command}"
    return "<!DOCTYPE html>\n" + _tag(
        "html lang=en",
        _tag("head", head, _tag("title", title), _tag("style", style)),
        _tag("body", _tag("h1", title), _Html("\n".join(parts))),
    )


def _code(source: str) -> _Html:
    return _tag("code", source)


def _turned(amounts: Mapping[str, float]) -> list[tuple[float, str]]:
    return sorted(((amount, name) for name, amount in amounts.items()), reverse=True)


def _table(
    title: str, show: Callable[[float], str], rows: Iterable[tuple[float, str]]
) -> list[_Html]:
    rows = list(rows)
    most = max((amount for amount, _ in rows), default=0)
    cells = [
        _tag(
            "tr",
            _tag("td", show(amount)),
            _tag("td class=bar", _tag(f'i style="width:{amount / most:.1%}"')),
            _tag("td", name),
        )
        for amount, name in rows
        if amount > 0
    ]
    return [_tag("h2", title), _tag("table", *cells)] if cells else []


def _chart(use: MemoryUse, room: int) -> list[_Html]:
    """The labels are HTML beside the picture, so that they keep their size on a narrow screen."""
    if not use.curve:
        return []
    start = use.curve[0][0]
    length = use.curve[-1][0] - start or 1.0
    # A GPU that is nearly empty would show nothing of the curves.
    top = 1.05 * (room if room < 4 * use.reserved else use.reserved)
    curves = {
        "allocated": [(clock, allocated) for clock, allocated, _ in use.curve],
        "reserved": [(clock, reserved) for clock, _, reserved in use.curve],
        "what PyTorch can have": [(start, room), (start + length, room)] * (room < top),
    }
    lines = []
    key = []
    for name, curve in curves.items():
        points = [f"{(x - start) / length * 1000:.1f},{(1 - y / top) * 1000:.1f}" for x, y in curve]
        if points:
            lines.append(_tag(f'polyline stroke="{_COLOURS[name]}" points="{" ".join(points)}"'))
            key.append(_tag("span", _tag(f'i style="background:{_COLOURS[name]}"'), name))
    picture = 'svg viewBox="0 0 1000 1000" preserveAspectRatio=none role=img aria-label=Memory'
    sizes = [_tag("span", words.size(top * share)) for share in (1, 0.5, 0)]
    times = [_tag("span", "0"), _tag("span", f"{words.time(length)} of kernels")]
    chart = _tag(
        "div class=chart",
        _tag('div class="axis up"', *sizes),
        _tag(picture, *lines),
        _tag("span"),
        _tag("div class=axis", *times),
    )
    return [chart, _tag("p class=key", *key)]
