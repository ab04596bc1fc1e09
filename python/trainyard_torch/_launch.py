"""What a script's own process tells its host when it starts ranks."""

from typing import NamedTuple


class Spawn(NamedTuple):
    """A call of `torch.multiprocessing.spawn`."""

    ranks_per_node: int
    environment: dict[str, str]
    # Two pickles in a row: how `multiprocessing` prepares a child, and the function with its
    # arguments.
    pickled: bytes
    # The files that the arguments hold open, as queues and shared tensors do. Their descriptors
    # follow this message.
    descriptor_count: int
    # Whether the script does nothing but wait for the ranks.
    is_joined: bool
    # The variables that each rank is to have as under torchrun.
    torchrun_variables: tuple[str, ...] = ()


class Torchrun(NamedTuple):
    """A call of torchrun's agent, which `accelerate launch` makes."""

    ranks_per_node: int
    environment: dict[str, str]
    nodes: int
    folder: str
    # A script or a module, and its arguments.
    command: list[str]
    is_module: bool
    max_restarts: int
    # As in `Settings`.
    variables: dict[str, str]
    shown_local_ranks: frozenset[int] | None


class Join(NamedTuple):
    """The host answers this when the ranks have ended, with a `RankFailed` or with None."""


class Ended(Exception):
    """Carries the failure of a script's ranks past the script, and past its restarts."""
