"""One start of all ranks. It runs each rank's process when the simulator says so."""

import collections
import contextlib
import functools
import hashlib
import os
import time

import cloudpickle

from .. import _checks, _twins
from .. import _comparison as comparison
from .._errors import CheckFailed, Error, RankFailed
from .._launch import Join, Spawn, Torchrun
from .._native import MemoryFile, Outcome
from .._observations import Progress
from .._protocol import (
    TIMER_VERBS,
    Call,
    Fetch,
    Needs,
    Preempted,
    Raised,
    Report,
    Resume,
    Returned,
    Setup,
    StoreRequest,
    Turn,
    Update,
    Wait,
)
from .._settings import Settings
from . import diagnosis, findings, survivors, traces
from .causality import Causality
from .checks import Checks
from .files.watch import Watch
from .folding import Lines
from .plan import Output, Plan
from .rank_process import RankProcess, parse_stacks
from .refusals import Refusals
from .stores import Stores
from .timeouts import Timeouts
from .unknowns import Unknowns
from .watchdog import Watchdog

_NOTHING = cloudpickle.dumps(None)


class Attempt:
    def __init__(self, plan: Plan, restarts: int) -> None:
        self.restarts = restarts
        self.memory = MemoryFile()
        self.running = plan.settings.running
        # What each rank said that its threads wait for, when it last handed over.
        self._waits: dict[int, list[Wait]] = {}
        self._progress = dict.fromkeys(plan.settings.present, Progress())
        self.scene = diagnosis.Scene(self._waits, self._progress)
        # The message of the first rank that has failed, which is shown if a restart follows.
        self.failure = ""
        # Whether a rank is dead. The others run on until that is noticed.
        self.is_restart_due = False
        self._plan = plan
        self._processes: dict[int, RankProcess] = {}
        self._refusals = Refusals(plan.scratch)
        # The last turn of each rank that is alive and waits for the answer.
        self._turns: dict[int, Turn] = {}
        self._launch_failure: RankFailed | None = None
        self._stores = Stores()
        self._causality = Causality(plan.settings.size)
        # The thread that watches the files uses the clocks too.
        self._lock = plan.trial.disk.lock
        self._watch = Watch(
            plan.settings, plan.trial.disk, plan.scratch, self._causality, self._counts_of
        )
        self._checks = Checks(plan.settings, plan.tested)
        self._lines = Lines(plan.settings.present, plan.trial.printer)
        self._unknowns = Unknowns()
        # The real seconds for which each rank has run since it last waited for more than its GPU.
        self._busy = collections.defaultdict[int, float](float)
        self._returned = 0
        self._has_outputs = False
        self._watchdog = Watchdog(plan.settings, self._waits)
        self._timeouts = Timeouts(plan.settings, self._waits)
        self._now = 0.0
        self._last_calls: dict[int, Call] = {}
        self._crash_points = collections.Counter[int]()
        self._outputs: dict[int, Output] = {}
        # The outcomes that have data and have not been fetched, by rank and call.
        self._outcomes: dict[tuple[int, int], Outcome] = {}

    def resume(self, rank: int, now: float, finished: list[tuple[Call, Outcome]]) -> Turn | None:
        """Runs a rank until it has to wait, or with None until it has returned."""
        self._now = now
        before = self._turns.pop(rank, None)
        try:
            expiry = self._timeouts.expiry(rank, now, [call.id for call, _ in finished])
        except RankFailed as error:
            raise self._failed(error) from None
        replies = []
        for call, outcome in finished:
            _check_fit(rank, call, outcome, self._plan.settings)
            with self._lock:
                self._causality.note_end(rank, call, outcome)
            if call.verb not in TIMER_VERBS:
                self._watchdog.note_progress()
            if call.verb != "compute":
                self._busy[rank] = 0.0
            is_unknown = self._unknowns.note_end(call, outcome)
            if received_bytes := 0 if is_unknown else sum(outcome.sizes):
                self._outcomes[rank, call.id] = outcome
            replies.append((call.id, outcome.sender, received_bytes))
        if rank in self._processes:
            self._processes[rank].send(
                Resume(now, replies, expiry, self._causality.take_delivered(rank))
            )
        else:
            self._start(rank)
        message = self._next_message(rank)
        self._lines.end_turn(rank, is_last=not isinstance(message, Turn))
        # A race or a refusal may be the cause of an exception.
        self._watch.check(rank)
        if not isinstance(message, Raised):
            self._progress[rank] = message.report.progress
            self._checks.note_report(rank, message.report)
            if message.report.kernels:
                self._plan.gauges.kernels.setdefault(rank, []).extend(message.report.kernels)
        if isinstance(message, Turn):
            self._turns[rank] = survivors.with_calls_of(before, message)
            return self._accept(rank, message)
        if message.coverage:
            self._plan.coverage.add(message.coverage)
        if isinstance(message, Raised):
            deadlock = self._timeouts.deadlock_behind(message.traceback)
            raise deadlock or self._failed(diagnosis.raised(rank, message))
        self._waits[rank] = []
        number = self._crash_points[rank]
        if self._plan.settings.crash == (rank, number, False) and not self.restarts:
            # The library strikes only at a call, so an empty one stands for the return.
            return Turn([Call(0, "spend", "return")], [], [])
        self._note_return(rank, message)
        return None

    def _note_return(self, rank: int, message: Returned) -> None:
        plan = self._plan
        self._outputs[rank] = Output(rank, message.pickled, plan.trial, plan.tested, plan.gauges)
        self._watchdog.note_progress()
        plan.tested.checked |= message.checked
        plan.gauges.measures[rank] = message.measures
        if message.measures.kernel_seconds:
            plan.tested.computing.add(rank)
        self._returned += 1
        self._has_outputs |= message.pickled != _NOTHING
        plan.trial.has_returned = True
        if self._watch.has_checked:
            plan.tested.checked.add("file-race")
        if self._returned == len(plan.settings.present):
            # A restart may well find nothing left to do.
            self._checks.finish(self._has_outputs, may_be_idle=plan.trial.is_restart)
            trial = plan.trial
            is_launcher = plan.settings.launch and trial.has_launched
            if not (is_launcher or trial.is_restart or trial.preemptions):
                findings.require_effect(plan.settings, plan.tested.computing)

    def check_progress(self, rank: int) -> None:
        """This comes once the simulator has the calls of the rank's turn."""
        self._watchdog.check(rank, self._now)

    def output(self, rank: int) -> Output:
        return self._outputs.pop(rank)

    def kill(self, rank: int) -> None:
        """The simulator has dropped the rank: it has crashed or failed, or another has."""
        is_survivor = (self.is_restart_due or self.failure) and rank in self._turns
        self.is_restart_due = True
        self._watchdog.note_crash(rank)
        self._timeouts.note_crash()
        if rank in self._processes and not is_survivor:
            self._turns.pop(rank, None)
            self._processes[rank].stop()

    def terminate_survivors(self) -> None:
        for rank, turn in sorted(self._turns.items()):
            process = self._processes[rank]
            survivors.terminate(process, turn, self._stores, self._now, self._plan.settings)
            process.stop()

    def close(self) -> None:
        """An exception may keep this object alive, so it lets go of all that is large or scarce."""
        del self.memory
        self._outcomes.clear()
        self._refusals.close()
        try:
            # An interrupted server stops the ranks by itself.
            with contextlib.suppress(Error):
                for process in self._processes.values():
                    process.stop()
        finally:
            for process in self._processes.values():
                process.close()
            self._watch.close()
            self._lines.release_all()

    def _start(self, rank: int) -> None:
        plan = self._plan
        settings = plan.settings
        trial = plan.trial
        restarts = self.restarts + trial.is_restart
        seed = hashlib.sha256(repr((settings.seed, trial.salt, restarts, rank)).encode()).digest()[
            :4
        ]
        setup = Setup(
            rank,
            settings.size,
            settings.node(rank),
            {"TRAINYARD_DIR": trial.disk.folder} | settings.environment(rank, restarts),
            int.from_bytes(seed, "little"),
            self._now,
            is_exploring=plan.method == "explore",
            stops_at_calls=settings.crash is not None,
            may_launch=settings.launch is not None,
            refusals=self._refusals.path,
            wall_limit=settings.wall_limit,
            watching=self._watch.prepare(rank),
            records=trial.steps is not None,
            preemption=trial.preemptions.get(rank),
            running=settings.running,
            steps=settings.steps,
            slowdown=dict(settings.stragglers).get(rank, 1.0),
            noise=settings.noise or 0.0,
            traces_kernels=plan.method == "run" and traces.has_kernels_of(settings, rank),
            has_real_files=bool(settings.real_files),
        )
        lines = self._lines if settings.is_shown(rank) else None
        # In a twin run, each rank gets another hash seed if there are several.
        server = plan.servers[(rank + trial.salt * len(plan.servers) // 2) % len(plan.servers)]
        try:
            process = RankProcess(server, setup, self.memory.descriptor, lines, self._refusals)
        except OSError as error:
            raise Error(
                f"rank {rank} cannot be started: {error}. Each rank takes a process and four "
                "open files; see `ulimit -a`."
            ) from None
        self._processes[rank] = process
        if setup.watching:
            # A rank that dies meanwhile is reported when it is next read.
            with contextlib.suppress(EOFError):
                self._watch.attach(rank, process)

    def _counts_of(self, rank: int) -> tuple[int, int]:
        return self._plan.trial.count_steps(), self._crash_points[rank]

    def _next_message(self, rank: int) -> Turn | Returned | Raised:
        process = self._processes[rank]
        settings = self._plan.settings
        start = time.monotonic()
        deadline = start + settings.wall_limit - self._busy[rank]
        try:
            while True:
                message = process.receive(deadline)
                if isinstance(message, Turn | Returned | Raised):
                    is_computing = isinstance(message, Turn) and message.is_only_computing
                    self._busy[rank] += (time.monotonic() - start) * is_computing
                    return message
                if isinstance(message, CheckFailed):
                    raise message
                if isinstance(message, Spawn | Torchrun):
                    self._launch(process, message)
                    start = time.monotonic()
                    deadline = start + settings.wall_limit
                    continue
                process.send(self._answer(rank, message))
                if time.monotonic() > deadline:
                    raise TimeoutError
        except RankFailed as refusal:
            raise self._failed(refusal) from None
        except TimeoutError:
            is_busy = process.is_busy()
            stacks = process.stacks()
            raise diagnosis.endless_computing(rank, stacks, is_busy, settings.wall_limit) from None
        except EOFError:
            status = process.stop()
        if status == 0 and settings.is_script:
            return Returned(_NOTHING, None, Report(self._progress[rank]))
        last_words, _, fatal = process.last_errors().partition("Fatal Python error")
        last_call = self._last_calls.get(rank)
        stacks = parse_stacks(fatal)
        last_words = last_words if fatal else ""
        raise self._failed(diagnosis.died(rank, last_call, status, stacks, last_words))

    def _failed(self, error: RankFailed) -> RankFailed:
        self.failure = self.failure or str(error)
        return error

    def _launch(self, process: RankProcess, request: Spawn | Torchrun) -> None:
        """The script's process runs on meanwhile, as its ranks may be waiting for its queue."""
        launch = self._plan.settings.launch
        assert launch
        process.send(None)
        count = request.descriptor_count if isinstance(request, Spawn) else 0
        descriptors = process.receive_descriptors(count)
        try:
            self._watch.look()
            run = functools.partial(launch, request, descriptors, self._plan.trial)
            self._launch_failure = self._plan.on_callers_thread(run)
        finally:
            for descriptor in descriptors:
                os.close(descriptor)
        self._watchdog.note_progress()

    def _answer(
        self, rank: int, request: StoreRequest | Fetch | Join | Update | Needs | Preempted
    ) -> object:
        if isinstance(request, Needs):
            _twins.consider(self._plan.settings, request.needs)
            return None
        if isinstance(request, Update):
            self._watch.look(is_thorough=True)
            self._plan.trial.note_update(rank, request)
            return None
        if isinstance(request, Preempted):
            self._plan.trial.preempted[rank] = request.frames
            return None
        if isinstance(request, Join):
            return self._launch_failure
        if isinstance(request, StoreRequest):
            self._checks.note_store_request(request)
            self._watch.look()
            with self._lock:
                self._causality.note_store_request(rank, request)
            return self._stores.serve(request)
        self.memory.write(self._outcomes.pop((rank, request.call)), request.offset)
        return None

    def _accept(self, rank: int, turn: Turn) -> Turn:
        self._waits[rank] = turn.waits
        self._watchdog.note_turn(rank, turn)
        for index, call in enumerate(turn.calls):
            with self._lock:
                self._causality.note_start(rank, call)
            if call.name == "time.sleep":
                self._watch.note_sleep(rank)
            self._checks.note_start(rank, call)
            self._crash_points[rank] += call.is_crash_point
            self._unknowns.note_start(call)
            self._plan.gauges.note_call(rank, call)
            if call.verb not in TIMER_VERBS:
                self._last_calls[rank] = call
            if call.key:
                turn.calls[index] = call._replace(signal=self._stores.signal_for(*call.key))
            elif self._plan.method == "check_determinism" and "object" in call.origin.api:
                pickled = os.pread(self.memory.descriptor, sum(call.sizes), call.offset)
                turn.calls[index] = call._replace(digest=comparison.of_objects(call, pickled))
        return self._timeouts.note_turn(rank, turn, self._now)


def _check_fit(rank: int, call: Call, outcome: Outcome, settings: Settings) -> None:
    """The simulator sees only bytes here, so it cannot tell whether they fit their tensor."""
    if call.group is None or call.expected is None or call.verb == "store":
        return
    members = call.group.present
    senders = members if outcome.sender is None else [members[outcome.sender]]
    parts = zip(senders, outcome.sources, outcome.sizes, call.expected, strict=True)
    for sender, source, size, expected in parts:
        if source.true_sizes is not None:
            size = source.true_sizes[members.index(rank) if outcome.sender is None else 0]
        if source.ignored_tag != call.ignored_tag:
            _checks.fail("tags", diagnosis.other_tags({sender: source, rank: call}), settings.allow)
        if size != expected or (source.dtype, source.layout) != (call.dtype, call.layout):
            raise diagnosis.wrong_size({sender: source, rank: call})
