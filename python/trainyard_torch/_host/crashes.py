"""The search for crashes. A crash kills all ranks, so all that matters is the state of their files.

One run without a crash notes each change to them. The program is then restarted once from each
state that it can tell from the others, and from what it leaves when it is preempted.
"""

import concurrent.futures
import contextlib
import dataclasses
import functools
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from .. import _checks
from .. import _comparison as comparison
from .. import _words as words
from .._errors import Deadlock, Diverged, Error, InvalidInput, Mismatch, RankFailed
from .._protocol import Preemption
from .._settings import Settings
from . import resume
from .files import history
from .files.disk import Disk
from .files.history import History
from .files.looks import Looks
from .files.states import State, States
from .meter import Meter
from .output import Printer
from .plan import Output
from .trial import Trial

# It names the only crashes to try.
VARIABLE = "TRAINYARD_CRASH"
_MOST_PREEMPTIONS = 6
_NUMBER = re.compile("[0-9]+")


@dataclass
class _Restart:
    trial: Trial
    looks: Looks
    # What has happened before it, to go on from "when ", and how to repeat that.
    cause: Callable[[], str]
    names: list[str]
    outputs: list[Output] = field(default_factory=list)
    error: Error | None = None
    # The steps that it has kept.
    kept: int = 0


class CrashSearch:
    """`run` makes one run, with a file for its trace or None."""

    def __init__(
        self,
        settings: Settings,
        scratch: str,
        run: Callable[[Trial, Any], list[Output]],
        meter: Meter,
        has_resume_args: bool,
    ) -> None:
        self._settings = settings
        self._scratch = scratch
        self._run = run
        self._meter = meter
        self._has_resume_args = has_resume_args
        self._only = _chosen()
        self._reference = Trial(
            Disk.private(settings, scratch), Printer(holds_back=False), steps={}
        )
        self._history = History(self._reference.disk.overlay, tempfile.mkdtemp(dir=scratch))
        self._changes = self._history.changes
        self._reference.disk.history = self._history
        self._is_exact = "inexact-resume" not in settings.allow
        self._restarts: dict[State, _Restart] = {}
        self._states = States(self._changes)

    def search(self) -> tuple[int, list[Output]]:
        """Gives the crashes that it has tried, and the outputs of the run without one."""
        with contextlib.closing(self._reference.disk):
            self._outputs = self._run(self._reference, self._settings.trace)
        self._judge = resume.Judge(self._reference.steps or {}, self._is_exact)
        # A script's own ranks are simulated from the caller's thread, one job at a time.
        threads = 1 if self._reference.has_launched else self._settings.parallel_runs
        with concurrent.futures.ThreadPoolExecutor(threads) as self._pool:
            try:
                preempted = self._try_all()
            finally:
                self._pool.shutdown(cancel_futures=True)
        return len(self._restarts) + len(preempted), self._outputs

    def _try_all(self) -> list[_Restart]:
        if self._only is None:
            self._try_states([State(0), State(len(self._changes))])
            while states := self._states.untried():
                self._try_states(states)
            self._check_sequence()
            self._check_latest()
        else:
            self._try_states([State(0), *self._chosen_states()])
        plans = self._preemptions()
        self._meter.planned += 2 * len(plans)
        preempted = list(self._pool.map(self._preempt, plans, plans.values()))
        # To wait for a rank that has exited is a hang on NCCL, but only an error on gloo.
        preempted.sort(key=lambda r: isinstance(r.error, Deadlock) and r.trial.has_returned)
        for restart in preempted:
            self._accept(restart)
        if self._only is None:
            self._require_a_resume([*self._restarts.values(), *preempted])
        return preempted

    def _try_states(self, states: Sequence[State]) -> None:
        states = sorted(set(states))
        self._meter.planned = 1 + len(self._restarts) + len(states)
        for state, restart in zip(states, self._pool.map(self._crash, states), strict=True):
            self._restarts[state] = restart
            self._states.note_restart(state, restart.looks)
            if not state.changes:
                self._judge.fresh = restart.trial.steps or {}
            if not restart.error:
                self._judge_restart(
                    restart, self._changes[state.changes - 1].time.steps if state.changes else 0
                )
            # To check all each time would take time by the square of their number.
            if restart.error or state == states[-1]:
                self._check_sequence()

    def _crash(self, state: State) -> _Restart:
        disk = Disk.private(self._settings, self._scratch)
        history.restore(self._states.changes_of(state, range(state.changes)), disk.overlay)
        return self._restart(disk, functools.partial(self._describe, state), state.name)

    def _restart(self, disk: Disk, cause: Callable[[], str], name: str) -> _Restart:
        disk.looks = Looks()
        trial = Trial(disk, Printer(holds_back=True), is_restart=True, steps={})
        restart = _Restart(trial, disk.looks, cause, [name])
        with contextlib.closing(disk):
            try:
                restart.outputs = self._run(trial, self._trace_of(trial))
            except Error as error:
                is_hang = isinstance(error, Deadlock | Mismatch)
                restart.error = error._surround(after=_SAME_STEP * is_hang)
        return restart

    def _trace_of(self, trial: Trial) -> str | None:
        """That of a run that fails takes the place of the first run's."""
        if self._settings.trace is None:
            return None
        return f"{trial.disk.overlay.root}-{trial.is_restart}.json"

    def _judge_restart(self, restart: _Restart, steps_done: int) -> None:
        steps = restart.trial.steps or {}
        reference = self._reference.steps
        try:
            if reference:
                restart.kept = self._judge.resumed_from(steps, steps_done, restart.looks.has_read)
        except Error as error:
            restart.error = error._surround(after=self._between_outputs(restart))
            return
        # A start from nothing has other weights if the program seeds none, and that is no fault.
        first = resume.between_runs(reference or {}, steps)
        is_unseeded = not restart.kept and first and (first.step, first.kind) == (1, "weights")
        if self._is_exact and not is_unseeded and (difference := self._between_outputs(restart)):
            restart.error = resume.inexact(difference)

    def _between_outputs(self, restart: _Restart) -> str:
        for expected, found in zip(self._outputs, restart.outputs, strict=True):
            if difference := comparison.between_outputs(expected.value, found.value):
                text = (
                    "the crash changes the output of rank {}{}\n  without it  {}\n  with it     {}"
                )
                return text.format(found.rank, *difference)
        return ""

    def _check_sequence(self) -> None:
        """Whoever starts a job with `resume_args` does so only once there is a checkpoint."""
        has_resumed = False
        results = self._restarts | {
            state: self._restarts[to] for state, to in self._states.alike.items()
        }
        for state, restart in sorted(results.items()):
            is_too_early = self._has_resume_args and not has_resumed
            if is_too_early and isinstance(restart.error, RankFailed):
                continue
            restart = self._as_from(state, restart)
            self._accept(restart)
            has_resumed |= (
                bool(restart.kept) or not self._reference.steps and restart.looks.has_read
            )
            before = self._states.before(state, results)
            if restart.kept < (kept := results[before].kept):
                where = f"after step {restart.kept}" if restart.kept else "from the start"
                restart.names.insert(0, before.name)
                restart.error = Diverged(
                    f"the restart resumes {where}, though an earlier crash would have kept "
                    f"{words.count(kept, 'step')}\n"
                    "Remove or overwrite a checkpoint only once the next one is complete."
                )
                self._accept(restart)

    def _check_latest(self) -> None:
        """After the last change, all checkpoints are complete, and the latest must be chosen."""
        state = State(len(self._changes))
        restart = self._restarts[state]
        steps = {}
        for change in self._changes:
            for path, entry in change.entries.items():
                steps[path] = change.time.steps if entry else 0
        read = {_NUMBER.sub("", path): path for path in restart.looks.read if steps.get(path)}
        for path, step in steps.items() if restart.kept and not self._has_resume_args else ():
            chosen = read.get(_NUMBER.sub("", path))
            if chosen and steps[chosen] <= restart.kept < step and path not in restart.looks.read:
                restart.error = Diverged(
                    f"the restart resumes after step {restart.kept}, from {self._name(chosen)}, "
                    f"though {self._name(path)} was written after step {step}\n"
                    "Find the latest checkpoint by its number. As text, 10 comes before 9."
                )
                self._accept(restart)

    def _as_from(self, state: State, restart: _Restart) -> _Restart:
        cause = functools.partial(self._describe, state)
        return dataclasses.replace(restart, cause=cause, names=[state.name])

    def _name(self, path: str) -> str:
        folder = self._reference.disk.folder
        return words.shortened(words.near(path.replace(folder, "$TRAINYARD_DIR")))

    def _accept(self, restart: _Restart) -> _Restart:
        if error := restart.error:
            restart.trial.printer.release()
            error._surround(after=_REAL_FILES * bool(self._settings.real_files))
            if (trace := self._trace_of(restart.trial)) and self._settings.trace:
                shutil.copyfile(trace, self._settings.trace)
            raise error._surround(
                f"the program passes without a crash, but not when {restart.cause()}",
                f"To try only this, set\n{VARIABLE}={','.join(restart.names)}",
            )
        return restart

    def _require_a_resume(self, restarts: Sequence[_Restart]) -> None:
        checked = self._outputs[0].tested.checked
        if any(each.kept for each in restarts):
            return checked.update(["inexact-resume", "nothing-tested"])
        self._accept(self._restarts[State(len(self._changes))])
        if self._reference.steps:
            what = (
                "no restart has resumed from a checkpoint, so no resume was tested\n"
                "Let the run go on until it has saved at least twice. If the script resumes only "
                "when it is told to, give those arguments as resume_args (--resume-args)."
            )
        elif any(output.value is not None for output in self._outputs):
            return
        else:
            what = "the program makes no optimizer step and returns nothing that could be compared"
        _checks.fail("nothing-tested", what, self._settings.allow)

    def _describe(self, state: State) -> str:
        if not state.changes:
            return "it restarts before it has written anything:"
        change = self._changes[state.changes - 1]
        _, (rank, _, _), steps, call = change.time
        path = self._name(change.path)
        text = f"it restarts after a crash at which rank {rank} {change.what} {path}"
        text += f", after {words.count(steps, 'step')}" * bool(steps)
        text += ", and the other ranks are behind" * state.is_ahead
        text += words.indented_place(change.lines())
        later = [
            (each.time.moment.rank, each.time.next_call)
            for each in self._changes[state.changes :][:1]
        ]
        if later != [(rank, call)] and not state.is_ahead and not self._settings.is_script:
            text += f"\nA cluster with crash=({rank}, {call}) crashes there too."
        return text + "\nThen"

    def _preemptions(self) -> dict[str, dict[int, Preemption]]:
        """In the middle of the run, one rank gets SIGTERM a point before the others."""
        steps = self._reference.steps or {}
        done = min(map(len, steps.values()), default=0) // 2
        points = max((own[done][0].preemption_points for own in steps.values()), default=0)
        leaders = sorted({min(steps), max(steps)}) if steps else []
        pairs = [(point, leader) for point in range(points) for leader in leaders]
        if len(pairs) > _MOST_PREEMPTIONS:
            chosen = [
                index * (points - 1) // (_MOST_PREEMPTIONS - 1)
                for index in range(_MOST_PREEMPTIONS)
            ]
            pairs = [(point, leaders[index % len(leaders)]) for index, point in enumerate(chosen)]
        plans = {
            f"s{index}": {rank: Preemption(done, point + (rank != leader)) for rank in steps}
            for index, (point, leader) in enumerate(pairs)
        }
        return {
            name: plan for name, plan in plans.items() if self._only is None or name in self._only
        }

    def _preempt(self, name: str, plan: dict[int, Preemption]) -> _Restart:
        disk = Disk.private(self._settings, self._scratch)
        trial = Trial(disk, Printer(holds_back=True), steps={}, preemptions=plan)

        def cause(then: str) -> str:
            # Under a library's loop, all points have the same line of the script.
            first = min(plan.values())
            states = {}
            for rank, frames in trial.preempted.items():
                when = "first" if plan[rank] == first else "a little later"
                states[rank] = [("gets", "get", f"it {when}{words.place(frames[:1])}")]
            after = f" after {words.count(first[0], 'step')}" * bool(first[0])
            return f"{then} SIGTERM{after}{words.listing(states)}\nThen"

        try:
            self._run(trial, self._trace_of(trial))
        except RankFailed:
            pass  # That is how many handlers end a job.
        except Error as error:
            # A rank that is blocked cannot run its handler, and is ended once another has exited.
            is_cut_off = trial.has_returned and len(trial.preempted) < len(plan)
            if not (isinstance(error, Deadlock) and is_cut_off):
                error._surround(after=_AGREE)
                return _Restart(trial, Looks(), lambda: cause("it gets"), [name], error=error)
        restart = self._restart(disk, lambda: cause("it restarts, having got"), name)
        is_too_early = not any(
            0 < each.kept <= trial.count_steps() for each in self._restarts.values()
        )
        if (
            self._has_resume_args
            and is_too_early
            and not restart.looks.has_read
            and isinstance(restart.error, RankFailed)
        ):
            restart.error = None
        elif not restart.error:
            self._judge_restart(restart, trial.count_steps())
        return restart

    def _chosen_states(self) -> list[State]:
        assert self._only is not None
        names = [name for name in self._only if not name.startswith("s")]
        states = [State(int(name.rstrip("a")), name.endswith("a")) for name in names]
        if any(state.changes > len(self._changes) for state in states) or len(names) + len(
            self._preemptions()
        ) < len(self._only):
            raise InvalidInput(f"{VARIABLE} names a crash that this program does not have")
        return states


_REAL_FILES = "A restart finds real_files as earlier runs left them, so keep no checkpoint there."
_SAME_STEP = (
    "After a restart, that happens if ranks resume from different steps. Let one rank choose the "
    "checkpoint, and broadcast it if the nodes share no disk."
)
_AGREE = (
    "A signal reaches each rank at another point. Let the handler only set a flag, and all_reduce "
    "that flag in each step, so that all ranks save and stop together."
)


def _chosen() -> list[str] | None:
    text = os.environ.get(VARIABLE, "").strip()
    if text and not re.fullmatch(r"(([1-9][0-9]{0,9}a?|0|s[0-9]),)+", text + ","):
        raise InvalidInput(f"{VARIABLE} is {text!r}; it must be as a failed search gives it")
    return list(dict.fromkeys(text.split(","))) if text else None
