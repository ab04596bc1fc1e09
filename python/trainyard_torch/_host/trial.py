"""What one run of a program is given, and what a search notes of it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from .._frames import Frame
from .._protocol import Preemption, Update
from .files.disk import Disk
from .output import Printer

# For each rank, the updates of each of its steps.
Steps = dict[int, list[list[Update]]]


@dataclass
class Trial:
    """The ranks that a script starts share the script's."""

    disk: Disk
    printer: Printer
    # Runs with different salts give their ranks' generators different seeds.
    salt: int = 0
    # Whether it goes on from the files of a run that has crashed.
    is_restart: bool = False
    # With None, they are not recorded.
    steps: Steps | None = None
    preemptions: Mapping[int, Preemption] = field(default_factory=dict)
    # Where each rank was when it got that SIGTERM, and whether any rank has returned.
    preempted: dict[int, tuple[Frame, ...]] = field(default_factory=dict)
    has_returned: bool = False
    # Whether the program is a script that has started ranks of its own.
    has_launched: bool = False
    # The script's files as they were when it started ranks, for each further run of those.
    pristine: Disk | None = None

    def note_update(self, rank: int, update: Update) -> None:
        assert self.steps is not None
        steps = self.steps.setdefault(rank, [])
        if update.begins_step or not steps:
            steps.append([])
        steps[-1].append(update)

    def count_steps(self) -> int:
        return max(map(len, list((self.steps or {}).values())), default=0)
