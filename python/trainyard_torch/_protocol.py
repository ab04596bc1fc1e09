"""What a rank and its host say to each other. The host is the process that runs the simulator.

A rank runs until it has to wait, sends a `Turn`, and blocks until the host answers with a `Resume`.
In between it may send a `StoreRequest`, a `Fetch`, an `Update`, `Needs` or `Preempted`, which
are answered at once. Its last message is `Returned`, `Raised` or a `CheckFailed`.

Tensors are not in these messages. They pass through one file in memory, which the host shares with
all ranks, and which belongs to the rank that is running.
"""

import signal
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from ._frames import Frame, Origin
from ._measures import Launch, Measures
from ._observations import Observation, Progress
from ._settings import Node

# A rank that gets this signal writes the stacks of its threads to its socket, as text.
DUMP_STACKS = signal.SIGRTMIN + 7
# A thread that gets this one appends its own stack to a file. Other programs ignore it.
DUMP_STACK = signal.SIGURG

# Calls with these verbs only let time pass while a rank waits for something.
IDLE_VERBS = ("sleep", "poll")
# A "compute", which has this name, lets the time pass that a rank's kernels take.
TIMER_VERBS = (*IDLE_VERBS, "compute")
KERNELS = "its kernels"

# The world that has only the rank itself. `src/calls.rs` makes it where there are twins.
ALONE = 2**64 - 1

# The name of a poll of a send or a receive on gloo, which gives False however long it goes on.
BLIND_POLL = "is_completed"

# PyTorch's default timeouts are this long or longer. Where no rank can go on, a deadlock is
# reported in place of them. Programs set shorter ones in order to catch them.
LONG_TIMEOUT = 300.0


class Watching(NamedTuple):
    """The host is to see the rank's system calls on files."""

    # The file for `DUMP_STACK`.
    stacks: str
    # Whether it may send them elsewhere, and so must see them all.
    redirects: bool


class Preemption(NamedTuple):
    """After some steps, a rank gets SIGTERM at one of the points of `_rank/preemption.py`."""

    steps: int
    point: int


class Setup(NamedTuple):
    """What a rank is told when it starts."""

    rank: int
    size: int
    node: Node
    environment: dict[str, str]
    # For the global generators of Python, NumPy and PyTorch.
    seed: int
    # The simulated time, which is above 0 after a restart.
    now: float
    is_exploring: bool
    # Whether it hands over at each call, so that a crash there finds its files as they are then.
    stops_at_calls: bool
    # Whether it is a script's own process, which may send the messages of `_launch.py`.
    may_launch: bool
    # The path of the pipe for `_host/refusals.py`.
    refusals: str
    wall_limit: float
    watching: Watching | None
    # Whether it tells the host of each `Update`.
    records: bool
    preemption: Preemption | None
    # As in `Settings`.
    running: tuple[int, ...] | None
    steps: int | None
    # The factor on the times of its kernels, and the sigma of their noise.
    slowdown: float
    noise: float
    traces_kernels: bool
    has_real_files: bool


class GroupInfo(NamedTuple):
    """A process group, as all its members know it."""

    members: Sequence[int]
    # Tells groups with the same members apart.
    serial: int
    label: str
    backend: str
    # If some members are twins, the others. The simulator's world then has only these.
    running: tuple[int, ...] | None = None

    @property
    def present(self) -> Sequence[int]:
        return self.running or self.members


class Call(NamedTuple):
    """One operation for the simulator. `src/calls.rs` reads the fields up to `signal`."""

    id: int
    verb: str
    # Members of a collective must give the same name, so it holds all that they must agree on.
    name: str
    # The id of the call that made the group, or 0 for the default group.
    world: int = 0
    # The parts that it sends lie in the shared memory from this offset on, with these sizes.
    offset: int = 0
    sizes: Sequence[int] = ()
    dtype: str = ""
    op: str = ""
    # A root, a receiver or a sender, by its place among the members that are present.
    peer: int | None = None
    tag: int = 0
    seconds: float = 0.0
    members: Sequence[int] = ()
    # Those of the members of a new group that run, if not all do.
    running: Sequence[int] | None = None
    # In a dry run, the bytes whose time it takes. `members` may then stand for its world's.
    traffic: int | None = None
    # What stands for a reduction's line and variable in the library's rule on opposite orders.
    order_keys: tuple[int, int] | None = None
    # The host sets this for a wait on `key`.
    signal: Any = None

    # The operation and its arguments in PyTorch's words.
    title: str = ""
    arguments: str = ""
    origin: Origin = Origin()
    group: GroupInfo | None = None
    # A collective's place among those of its group.
    number: int | None = None
    # The bytes of each part that the rank expects, where `name` cannot ensure them.
    expected: Sequence[int] | None = None
    # In a dry run, the true bytes of each part that it sends, and of all that it receives.
    true_sizes: Sequence[int] | None = None
    true_received: int = 0
    # Whether what it sends only stands in for unknown values.
    is_unknown: bool = False
    # How a message lies in memory, if it is not contiguous.
    layout: str = ""
    # The program's tag, where the backend ignores it and `tag` stands for the communicator.
    ignored_tag: int | None = None
    # The verb of the call for which the rank waits at `key` until its communicator is made.
    connects_for: str = ""
    # A store and a key in it.
    key: tuple[str, str] | None = None
    # The host sets this where `check_determinism` must not compare the bytes as they are.
    digest: int | None = None

    @property
    def is_crash_point(self) -> bool:
        """Sleeps and waits for a key are left out, as their number differs from run to run."""
        return self.verb not in (*TIMER_VERBS, "store")

    @property
    def is_collective(self) -> bool:
        """A wait for a communicator is described as the call that needs it, but is none."""
        return self.number is not None and self.number >= 0 and not self.key

    @property
    def site(self) -> tuple[str, int]:
        frames = self.origin.frames
        return (frames[0].file, frames[0].line) if frames else ("", 0)


# The call's id, the sender if it was a receive, and the bytes that the host keeps for a `Fetch`.
Reply: TypeAlias = tuple[int, int | None, int]


class Wait(NamedTuple):
    """A thread that goes on when any one of these calls has finished."""

    calls: list[Call]
    origin: Origin
    # The call that the thread waits for, if that cannot start before all those have finished.
    held: Call | None = None


class Timeout(NamedTuple):
    seconds: float
    # Whether it ends the rank, as NCCL's watchdog does. Otherwise the call raises.
    is_fatal: bool = False


class Deadline(NamedTuple):
    """When a call's timeout passes, in simulated seconds."""

    time: float
    timeout: Timeout
    call: Call


class Expiry(NamedTuple):
    """The news that a call's timeout has passed."""

    call: int
    # It says where all ranks stood at that time.
    message: str


class Report(NamedTuple):
    """What a rank tells the checks whenever it hands over, and at its end."""

    progress: Progress = Progress()
    # These are new since the last report.
    observations: Sequence[Observation] = ()
    # So are these collectives of NCCL, in the order of their making. Some may not have started.
    queued: Sequence[Call] = ()
    # For a trace, the kernels whose times have become known.
    kernels: Sequence[Launch] = ()


class Turn(NamedTuple):
    """A rank that waits for nothing goes on at once."""

    calls: list[Call]
    cancelled: list[int]
    waits: list[Wait]
    # The rank is also woken when one of these has finished, to start the calls behind it.
    watched: Sequence[int] = ()
    # The earliest of the rank's deadlines.
    deadline: Deadline | None = None
    report: Report = Report()
    # The host sets this to a signal and that time. `src/trainer.rs` reads it.
    alarm: tuple[Any, float] | None = None

    @property
    def is_only_computing(self) -> bool:
        return bool(self.calls) and all(call.verb == "compute" for call in self.calls)

    @property
    def awaited(self) -> list[int]:
        calls = [call.id for wait in self.waits for call in wait.calls]
        return [*calls, *self.watched] if calls else []


class Resume(NamedTuple):
    """The answer to a `Turn`."""

    # The simulated time.
    now: float
    replies: Sequence[Reply] = ()
    expiry: Expiry | None = None
    # The sends that must have arrived, as the rank has since heard from their receivers.
    delivered: Sequence[int] = ()


class StoreRequest(NamedTuple):
    """A call of a method of `torch.distributed.Store` that does not block."""

    store: str
    method: str
    arguments: tuple[Any, ...]


class Fetch(NamedTuple):
    """Has the host write the parts that a call has received to the shared memory, in a row."""

    call: int
    offset: int


class Need(NamedTuple):
    """Some members of a group should run, and so should those of the groups beside it."""

    members: Sequence[int]
    places: Sequence[int]
    # Whether their values are needed. Otherwise, a rank needs only a partner to compare calls with.
    is_for_values: bool = True


class Needs(NamedTuple):
    """If more ranks can run, the host starts the job again with them. Otherwise it answers None."""

    needs: tuple[Need, ...]


class Returned(NamedTuple):
    pickled: bytes
    coverage: bytes | None
    report: Report = Report()
    # The checks that have had something to check in the rank itself.
    checked: frozenset[str] = frozenset()
    measures: Measures = Measures()


class Raised(NamedTuple):
    summary: str
    traceback: str
    # The user's asynchronous calls that had not been waited for.
    unwaited: list[Call]
    coverage: bytes | None
    # What else may explain it, with each line after a line break.
    remarks: str = ""


class Terminate(NamedTuple):
    """Comes in place of the answer to a `Turn`, and has the rank send itself SIGTERM."""


class Survived(NamedTuple):
    """The rank's handler for SIGTERM has returned, and it waits for that answer again."""


class Update(NamedTuple):
    """An optimizer's step, in hashes, for a search to compare with another run's."""

    # Whether it is the first of a step of the job.
    begins_step: bool
    frames: tuple[Frame, ...]
    # These three are as they were before it.
    weights: int
    optimizer_state: int
    learning_rates: tuple[float, ...]
    data: int
    # The state of each generator by its name, and those that were used since the last update.
    generators: dict[str, int]
    used_generators: frozenset[str]
    gradients: int
    new_weights: int
    # If the rank handles SIGTERM, at how many points it could have come since the last step.
    preemption_points: int


class Preempted(NamedTuple):
    """The rank is about to get the SIGTERM of its `Preemption`."""

    frames: tuple[Frame, ...]
