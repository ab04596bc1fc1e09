"""What a rank observes of its training, for the host to compare with the other ranks'."""

import enum
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

from ._frames import Frame


class Progress(NamedTuple):
    """How far a rank has got. A diagnosis chooses its advice by this."""

    steps: int = 0
    # The batches in the last epoch of training whose loader has run out.
    epoch_length: int | None = None
    # The most batches that any one epoch of training has drawn so far.
    most_batches: int = 0
    # Whether the last forward pass through DDP or FSDP was without gradients or in `eval` mode.
    is_evaluating: bool = False


class Synchronising(enum.Enum):
    """What became of the gradients of a step."""

    DTENSOR = enum.auto()
    DDP = enum.auto()
    # The program gives each gradient to an `all_reduce` of its own.
    BY_HAND = enum.auto()
    # No forward pass went through DDP.
    BYPASSED = enum.auto()
    # Local SGD does these two on purpose.
    TURNED_OFF = enum.auto()
    OWN_HOOK = enum.auto()


class Replica(NamedTuple):
    """A rank's copy of parameters after an optimizer's step."""

    members: Sequence[int]
    # It tells apart the models, or the optimizers of DTensors, that have these members.
    serial: tuple[str, int]
    # How often optimizers have changed these parameters. With 0, they are about to.
    updates: int
    step: int
    frames: tuple[Frame, ...]
    # For each name, the values just after the step, and when they were next used.
    digests: Mapping[str, tuple[int, int | None]]
    synchronising: Synchronising
    # Whether calls have moved enough in between to have made the copies equal.
    may_be_averaged: bool = False
    # The parameters for which DDP reduces no gradient.
    unknown_to_ddp: frozenset[str] = frozenset()
    forward_passes: int = 0
    learning_rates: Sequence[float] = ()


class Batches(NamedTuple):
    """A stretch of batches on which a rank has trained."""

    # Each rank counts its stretches from 0.
    number: int
    digest: int
    length: int
    # Where the first of them was drawn.
    frames: tuple[Frame, ...]
    # The groups in which the rank's gradients are averaged.
    data_parallel: Sequence[Sequence[int]]
    # The groups in which it shares the work on one batch.
    model_parallel: Sequence[Sequence[int]]


Observation: TypeAlias = Replica | Batches
