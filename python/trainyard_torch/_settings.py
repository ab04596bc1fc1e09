"""The settings of a cluster, once they have been checked."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ._errors import RankFailed
from ._launch import Spawn, Torchrun

if TYPE_CHECKING:
    from ._host.trial import Trial
    from ._protocol import Need


@dataclass(frozen=True)
class Outage:
    """A fault of the network between these ranks and all others, in simulated seconds.

    Without a `slowdown`, whatever has to cross stands still from `start` to `end`, and then goes
    on. With one, it moves that many times more slowly.
    """

    ranks: Sequence[int]
    start: float
    end: float
    slowdown: float | None = None


@dataclass(frozen=True)
class Gpu:
    """`src/gpu.rs` reads the figures, which are those of `trainyard plan`."""

    # Its usual name, such as "h100".
    model: str
    peak: float
    memory: int
    memory_bandwidth: float
    matrix_share: float
    attention_share: float
    # The bytes of `memory` that the driver keeps for itself.
    withheld: int


@dataclass(frozen=True)
class Node:
    """The machine that a rank runs on."""

    index: int
    # How many the cluster has.
    count: int
    # The ranks that run on it. A rank's place among them is its LOCAL_RANK.
    ranks: range
    # It is 0 without `fake_cuda`.
    gpu_count: int
    gpu: Gpu
    # The checks that are turned off.
    allow: frozenset[str]
    is_dry: bool

    @property
    def name(self) -> str:
        return f"node-{self.index}"


@dataclass(frozen=True)
class Start:
    """How the ranks of a script start, as far as that decides what its imports do."""

    # A path, or the name of a module.
    script: str
    is_module: bool
    folder: str = os.curdir
    # Ranks that a script has started get its variables, and perhaps only some of torchrun's.
    environment: dict[str, str] | None = None
    kept_variables: tuple[str, ...] | None = None


@dataclass(frozen=True)
class Settings:
    """`Cluster` explains these. `src/simulator.rs` reads those up to `running`."""

    size: int
    seed: int
    network: str | os.PathLike[str] | tuple[float, float]
    # With None, the network keeps its own nodes.
    ranks_per_network_node: int | None
    noise: float | None
    stragglers: Sequence[tuple[int, float]]
    outages: Sequence[Outage]
    time_limit: float | None
    trace: str | os.PathLike[str] | None
    # A rank, the number of a call, and whether the crash comes after that call.
    crash: tuple[int, int, bool] | None
    max_restarts: int
    restart_delay: float
    failure_timeout: float | None
    shrink_budget: int
    parallel_runs: int
    # If the other ranks are their twins, those that run, in rising order.
    running: tuple[int, ...] | None
    # The most ranks that may run, if the user has said.
    ranks_run: int | None
    dry_run: bool
    steps: int | None
    ranks_per_node: int
    wall_limit: float
    fake_cuda: bool
    gpus_per_node: int
    gpu: Gpu
    allow: frozenset[str]
    fresh_interpreters: bool
    # These two have absolute paths with no link in them.
    real_files: tuple[str, ...]
    local_disks: tuple[str, ...]
    # What has made more ranks run than at first.
    needs: "tuple[Need, ...]" = ()
    # A script has no output, so any exit with status 0 is a good end.
    is_script: bool = False
    start: Start | None = None
    # These take the place of the defaults in `environment`.
    variables: dict[str, str] = field(default_factory=dict)
    # The local ranks whose output is shown, or None for all.
    shown_local_ranks: frozenset[int] | None = None
    # The seconds from SIGTERM to SIGKILL.
    shutdown_timeout: float = 30.0
    # Simulates the ranks that a script starts, whose arguments hold these descriptors. It gives a
    # failure that the script is to hear of.
    launch: Callable[[Spawn | Torchrun, list[int], "Trial"], RankFailed | None] | None = None
    # For those ranks, the script's own run.
    parent: "Trial | None" = None
    # Whether even a plain run has private files, as that of a script whose ranks are searched.
    is_private: bool = False

    @property
    def present(self) -> Sequence[int]:
        return self.running or range(self.size)

    def is_shown(self, rank: int) -> bool:
        shown = self.shown_local_ranks
        return shown is None or rank % self.ranks_per_node in shown

    def node(self, rank: int) -> Node:
        index = rank // self.ranks_per_node
        ranks = range(index * self.ranks_per_node, (index + 1) * self.ranks_per_node)
        count = self.size // self.ranks_per_node
        return Node(index, count, ranks, self.gpus_per_node, self.gpu, self.allow, self.dry_run)

    def environment(self, rank: int, restarts: int) -> dict[str, str]:
        """The variables that torchrun sets, and those that keep a rank from a real GPU."""
        node, local_rank = divmod(rank, self.ranks_per_node)
        variables = {
            "RANK": rank,
            "WORLD_SIZE": self.size,
            "LOCAL_RANK": local_rank,
            "LOCAL_WORLD_SIZE": self.ranks_per_node,
            "GROUP_RANK": node,
            "GROUP_WORLD_SIZE": self.size // self.ranks_per_node,
            "ROLE_NAME": "default",
            "ROLE_RANK": rank,
            "ROLE_WORLD_SIZE": self.size,
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": 29500,
            "OMP_NUM_THREADS": 1,
            "TORCH_NCCL_ASYNC_ERROR_HANDLING": os.getenv("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1"),
            "TORCHELASTIC_RUN_ID": "none",
            "TORCHELASTIC_RESTART_COUNT": restarts,
            "TORCHELASTIC_MAX_RESTARTS": self.max_restarts,
            "TORCHELASTIC_USE_AGENT_STORE": False,
        }
        if self.size > self.ranks_per_node:
            variables["HOSTNAME"] = self.node(rank).name
        if self.fake_cuda:
            # On a GPU, transformers would download compiled kernels, which cannot run here.
            variables["USE_HUB_KERNELS"] = os.getenv("USE_HUB_KERNELS", "NO")
        else:
            # With simulated GPUs, the variable is the program's, and the rank hides real ones.
            variables["CUDA_VISIBLE_DEVICES"] = ""
        return {name: str(value) for name, value in variables.items()} | self.variables
