"""Test unchanged `torch.distributed` programs in a deterministic simulator.

For example::

    import trainyard_torch as trainyard

    run = trainyard.Cluster(8).run(train)

Each rank is a process that computes real values. A hang is an exception that names the ranks and
their lines.
"""

import importlib.metadata

from ._cluster import Cluster
from ._errors import (
    CheckFailed,
    Deadlock,
    Diverged,
    Error,
    InvalidInput,
    Mismatch,
    RankFailed,
    TimeLimit,
)
from ._planning import Plan, plan
from ._rank.clock import spend
from ._results import Explored, RankStats, Run
from ._script import script
from ._settings import Outage

__version__ = importlib.metadata.version("trainyard-torch")

__all__ = [
    "CheckFailed",
    "Cluster",
    "Deadlock",
    "Diverged",
    "Error",
    "Explored",
    "InvalidInput",
    "Mismatch",
    "Outage",
    "Plan",
    "RankFailed",
    "RankStats",
    "Run",
    "TimeLimit",
    "plan",
    "script",
    "spend",
]

# Tracebacks and `help` then give the names that users write.
for _name in __all__:
    globals()[_name].__module__ = __name__
