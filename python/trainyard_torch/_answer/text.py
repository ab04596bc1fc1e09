"""The answer as text, and the sentences that the page has too."""

from .. import _checks
from .. import _words as words
from .._results import Run
from .._settings import Settings
from .._words import count, size, time

_MOST_READS = 8


def of_pass(run: Run[None], settings: Settings) -> str:
    """What follows the verdict, with each line after a line break."""
    details = run._details
    measured = _rows({"step": [step(run)], "memory": [memory(run, settings)]})
    measured = measured if details.memory else ""
    if not settings.dry_run:
        assumed = _rows({"assumed": list(details.assumptions)})
        return measured + assumed + _rows(tested(run, settings))
    text = _rows(tested(run, settings)) + measured
    if details.memory:
        text += words.holdings(details.memory.at_peak, details.memory.overheads)
    spent = [f"{time(seconds):>11}  {kind}" for kind, seconds in run.seconds_by_kind.items()]
    reads = [f"{given} at {line}" for line, given in run.unknown_reads.items()]
    if len(reads) > _MOST_READS:
        reads[_MOST_READS - 1 :] = [f"and {len(reads) - _MOST_READS + 1} more"]
    rows = {"time": spent * bool(details.memory), "made-up values": reads}
    return text + _rows(rows | {"assumed": list(details.assumptions)})


def _rows(rows: dict[str, list[str]]) -> str:
    return "".join(
        f"\n  {'' if index else label:16}  {line}"
        for label, lines in rows.items()
        for index, line in enumerate(filter(None, lines))
    )


def tested(run: Run[None], settings: Settings) -> dict[str, list[str]]:
    nodes = count(settings.size // settings.ranks_per_node, "node")
    calls = [count(run.collectives, "collective"), count(run.messages, "message")]
    unchecked = [name for name in _checks.NAMES if name not in run.checked]
    rows = {
        "cluster": [f"{count(settings.size, 'rank')} on {nodes}", *run.backends],
        "ranks run": [_ranks_run(run, settings)] * settings.dry_run,
        "tested": [count(run.steps, "step"), *calls],
        "checks passed": run.checked,
        "nothing to check": [name for name in unchecked if name not in settings.allow],
        "turned off": [name for name in unchecked if name in settings.allow],
    }
    return {label: [", ".join(items)] for label, items in rows.items() if items}


def _ranks_run(run: Run[None], settings: Settings) -> str:
    if run.ranks_run == settings.size:
        return f"all {settings.size}"
    kinds = run._details.kinds_of_rank
    alike = "which made like calls" if kinds <= 1 else f"of {kinds} kinds by their calls"
    return (
        f"{run.ranks_run} of {settings.size} ({words.ranks(run._details.running)}), {alike}; the "
        "others are taken to be their twins"
    )


def step(run: Run[None]) -> str:
    if run.step_seconds is None:
        return ""
    percent = round(100 * (run.peak_share or 0))
    share = f", at {percent}% of the GPUs' peak" if percent else ""
    return time(run.step_seconds) + share + ", with the start of the job" * (run.steps == 1)


def memory(run: Run[None], settings: Settings) -> str:
    use = run._details.memory
    if use is None:
        return ""
    room = settings.gpu.memory - sum(use.overheads.values())
    retries = f"; the cache was emptied {count(use.retries, 'time')} to make room"
    return (
        f"{size(use.allocated)} allocated and {size(use.reserved)} reserved of the {size(room)} "
        f"that PyTorch can have, on rank {run._details.fullest_rank}" + retries * bool(use.retries)
    )
