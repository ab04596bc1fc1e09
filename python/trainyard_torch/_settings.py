"""The settings of a cluster that concern its processes. The simulator holds the others."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Settings:
    size: int
    seed: int
    ranks_per_node: int
    wall_limit: float
    max_restarts: int
    fake_cuda: bool
    fresh_interpreters: bool
    # A script has no output, so any exit with status 0 is a good end.
    is_script: bool = False
    # These take the place of the defaults in `environment`.
    variables: dict[str, str] = field(default_factory=dict)

    def environment(self, rank: int, restarts: int) -> dict[str, str]:
        """The variables that torchrun sets, and one that hides real GPUs."""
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
            "CUDA_VISIBLE_DEVICES": "",
            "OMP_NUM_THREADS": 1,
            "TORCHELASTIC_RUN_ID": "none",
            "TORCHELASTIC_RESTART_COUNT": restarts,
            "TORCHELASTIC_MAX_RESTARTS": self.max_restarts,
            "TORCHELASTIC_USE_AGENT_STORE": False,
        }
        return {name: str(value) for name, value in variables.items()} | self.variables
