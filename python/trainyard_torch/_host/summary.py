"""Makes a `Run` of the simulator's totals and of what the ranks have measured."""

import collections
import statistics
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from .. import _checks, _twins
from .. import _words as words
from .._measures import Measures, StepTime
from .._results import Details, RankStats, Run
from .._settings import Settings
from .gauges import Gauges

if TYPE_CHECKING:
    from .._native import Totals


def of_run(totals: "Totals", settings: Settings) -> Run[Any]:
    outputs, elapsed, ranks, restarts = totals
    running = [output for output in outputs if output]
    tested, gauges = running[0].tested, running[0].gauges
    models = _twins.models(range(settings.size), settings.present, settings.size)
    stats = [_stats(rank, ranks[rank], gauges) for rank in settings.present] if ranks else []
    return Run(
        outputs=[running[model].value for model in models],
        elapsed=elapsed,
        ranks=[stats[model] for model in models] if stats else [],
        restarts=restarts,
        steps=tested.steps,
        collectives=tested.collectives,
        messages=tested.messages,
        backends=tuple(sorted(tested.backends)),
        checked=tuple(name for name in _checks.NAMES if name in tested.checked - settings.allow),
        ranks_run=len(running),
        **_measured(dict(sorted(gauges.measures.items())), settings, len({*gauges.calls.values()})),
    )


def _stats(rank: int, totals: tuple[float, float, int, int], gauges: Gauges) -> RankStats:
    computing, waiting, sent, received = totals
    computing += gauges.measures[rank].kernel_seconds
    return RankStats(
        computing, waiting, gauges.sent.get(rank, sent), gauges.received.get(rank, received)
    )


def _measured(ranks: Mapping[int, Measures], settings: Settings, kinds: int) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    steps = {rank: each.step for rank, each in ranks.items() if each.step}
    uses = {rank: each.memory for rank, each in ranks.items() if each.memory}
    busiest = max(steps, key=lambda rank: sum(steps[rank].by_kernel.values()), default=0)
    fullest = max(uses, key=lambda rank: uses[rank].reserved, default=0)
    reads = {line: given for each in ranks.values() for line, given in each.unknown_reads.items()}
    without_rule = [pair for each in ranks.values() for pair in each.ops_without_rule.items()]
    if steps:
        seconds = fields["step_seconds"] = max(step.seconds for step in steps.values())
        fields["seconds_by_kind"] = _by_kind(steps[busiest], seconds)
        operations = statistics.fmean(step.operations for step in steps.values())
        if operations and seconds and not any(is_large for _, is_large in without_rule):
            fields["peak_share"] = operations / seconds / settings.gpu.peak
    if use := uses.get(fullest):
        fields.update(
            peak_allocated_bytes=max(each.allocated for each in uses.values()),
            peak_reserved_bytes=use.reserved,
            memory_by_kind={**use.at_peak.by_kind, **use.overheads},
            memory_by_line={words.line(line): size for line, size in use.at_peak.by_line.items()},
        )
    names = tuple(sorted({name for name, _ in without_rule}))
    assumptions = _assumptions(list(ranks.values()), names)
    return fields | {
        "unknown_reads": {words.line(line): given for line, given in sorted(reads.items())},
        "ops_without_rule": names,
        "_details": Details(
            settings.present, kinds, busiest, steps.get(busiest), fullest, use, assumptions
        ),
    }


def _assumptions(ranks: Sequence[Measures], without_rule: Sequence[str]) -> list[str]:
    found = []
    if any(each.is_compiled for each in ranks):
        found.append(
            "Compiled code runs as eager code. The real one fuses small kernels, and so is "
            "usually faster and needs less memory."
        )
    if without_rule:
        found.append(
            "These operators have no rule, and take only the time of their bytes: "
            f"{', '.join(without_rule)}."
        )
    if any(each.was_alone for each in ranks):
        found.append(
            "In some groups only one rank has run, so their collectives were compared with no "
            "other's. Raise --ranks-run."
        )
    if any(each.has_idle_optimizer for each in ranks):
        found.append("An optimizer has made no step, so its work was not tested. Raise --steps.")
    return found


def _by_kind(step: StepTime, seconds: float) -> dict[str, float]:
    kinds: dict[str, float] = collections.defaultdict(float)
    for (kind, _), spent in step.by_kernel.items():
        kinds[kind] += spent
    kinds["waiting for calls and other streams"] = step.waiting
    kinds["waiting for the host"] = seconds - sum(kinds.values())
    shown: Sequence[tuple[str, float]] = sorted(kinds.items(), key=lambda pair: -pair[1])
    return {kind: spent for kind, spent in shown if spent > 1e-9 * seconds}
