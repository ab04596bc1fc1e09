"""What a rank measures of its time and of its GPU's memory. Sizes are in bytes."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

from ._frames import Frame

# A kernel's kind, such as "matrix products", and its operator.
Label: TypeAlias = tuple[str, str]
# A kernel in a trace: its GPU and stream, its label, its start and its seconds.
Launch: TypeAlias = tuple[tuple[int, int], Label, float, float]


class Holder(NamedTuple):
    """The storage of a tensor."""

    size: int
    kind: str
    line: Frame
    # The type and the shape with which it was made.
    tensor: str


class Holdings(NamedTuple):
    """What holds a GPU's memory at one moment. Each has the largest first."""

    by_kind: Mapping[str, int]
    by_line: Mapping[Frame, int]
    largest: Sequence[Holder]


class MemoryUse(NamedTuple):
    gpu: int
    # These are the peaks of the whole run, whatever statistics the program resets.
    allocated: int
    reserved: int
    # What PyTorch does not count, such as NCCL's buffers.
    overheads: Mapping[str, int]
    at_peak: Holdings
    # How often the cache had to be emptied to make room.
    retries: int
    # For the last step: the seconds of the kernels so far, and what is allocated and reserved.
    curve: Sequence[tuple[float, int, int]]


class StepTime(NamedTuple):
    seconds: float
    # These two are of the busiest stream.
    by_kernel: Mapping[Label, float]
    waiting: float
    # Those of matrix products and of attention.
    operations: float


class Measures(NamedTuple):
    # The steady step, if there was any step.
    step: StepTime | None = None
    # That of the rank's fullest GPU.
    memory: MemoryUse | None = None
    kernel_seconds: float = 0.0
    # The lines that have read an unknown value, each with what it was given.
    unknown_reads: Mapping[Frame, str] = {}
    # Each of these operators says whether it may have been large.
    ops_without_rule: Mapping[str, bool] = {}
    is_compiled: bool = False
    # Whether it has made collectives on a group of which no other member runs.
    was_alone: bool = False
    # Whether `steps` has ended it before one of its optimizers had made any.
    has_idle_optimizer: bool = False
