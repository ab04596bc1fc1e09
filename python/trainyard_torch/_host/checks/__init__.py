"""The checks that compare ranks, and the count of what a run has tested."""

from dataclasses import dataclass, field

from ... import _checks
from ..._observations import Replica
from ..._protocol import Call, Report, StoreRequest
from ..._settings import Settings
from .order import GroupOrder, ShardPairs
from .replicas import Replicas
from .same_data import SameData

# The names of the stores that programs use begin with these. The others are trainyard's own.
_PROGRAMS_STORES = ("port ", "file ", "rendezvous ")


@dataclass
class Tested:
    """Totals over all attempts of a run."""

    steps: int = 0
    collectives: int = 0
    messages: int = 0
    backends: set[str] = field(default_factory=set)
    # The checks that have had something to check.
    checked: set[str] = field(default_factory=set)
    has_contact: bool = False
    # Whether any call has carried data.
    has_data: bool = False
    # The ranks that have spent time, or launched a kernel.
    computing: set[int] = field(default_factory=set)


class Checks:
    """Those of one attempt. Each method raises `CheckFailed` as soon as a check fails."""

    def __init__(self, settings: Settings, tested: Tested) -> None:
        self._settings = settings
        self._tested = tested
        self._earlier_steps = tested.steps
        self._replicas = Replicas(tested.checked)
        self._same_data = SameData(tested.checked)
        self._group_order = GroupOrder(tested.checked)
        self._shard_pairs = ShardPairs(tested.checked)

    def note_report(self, rank: int, report: Report) -> None:
        tested = self._tested
        tested.steps = max(tested.steps, self._earlier_steps + report.progress.steps)
        for observation in report.observations:
            if isinstance(observation, Replica):
                self._replicas.note(rank, observation)
            else:
                self._same_data.note(rank, observation)
        if "order" not in self._settings.allow:
            for call in report.queued:
                self._group_order.note(rank, call)

    def note_start(self, rank: int, call: Call) -> None:
        if call.name == "spend" and call.seconds:
            self._tested.computing.add(rank)
        if call.group is None or not (call.is_collective or call.verb == "send"):
            return
        tested = self._tested
        tested.backends.add(call.group.backend)
        tested.has_contact |= len(call.group.members) > 1
        tested.has_data |= any(call.true_sizes or call.sizes)
        tested.messages += call.verb == "send"
        tested.collectives += call.is_collective and rank == call.group.present[0]
        if call.ignored_tag is not None:
            tested.checked.add("tags")
        if call.origin.module and "order" not in self._settings.allow:
            self._shard_pairs.note(rank, call)

    def note_store_request(self, request: StoreRequest) -> None:
        self._tested.has_contact |= request.store.startswith(_PROGRAMS_STORES)

    def finish(self, has_outputs: bool, may_be_idle: bool) -> None:
        """All ranks have returned. With `has_outputs`, they have given the caller something."""
        self._replicas.finish()
        tested = self._tested
        # A function that only computes a rank's share of something is tested by what it returns.
        if self._settings.size == 1 or may_be_idle or has_outputs and not tested.steps:
            return
        tested.checked.add("nothing-tested")
        if not tested.has_contact:
            what = (
                f"{self._settings.size} ranks have finished without one call between them, so "
                "nothing distributed was tested\n"
                "Each has run as a lone process. Check that the program calls init_process_group "
                "and wraps its model, and that it has not taken a branch for a single device."
            )
            _checks.fail("nothing-tested", what, self._settings.allow)
