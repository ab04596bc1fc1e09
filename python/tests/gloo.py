"""The reference: a program on real gloo, in forked processes on the loopback interface."""

import multiprocessing
import os
import pickle
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch


def run(size: int, program: Callable[[], object], timeout: float = 300) -> list[Any]:
    """What the ranks return. `programs.common.join` finds the others through INIT_METHOD."""
    with tempfile.TemporaryDirectory() as folder:
        context = multiprocessing.get_context("fork")
        end = context.Barrier(size)
        ranks = [
            context.Process(target=_rank, args=(rank, size, program, folder, end))
            for rank in range(size)
        ]
        deadline = time.monotonic() + timeout
        try:
            for rank in ranks:
                rank.start()
            for rank in ranks:
                rank.join(max(0, deadline - time.monotonic()))
                assert rank.exitcode == 0, f"a rank on gloo ended with {rank.exitcode}"
        finally:
            for rank in filter(lambda rank: rank.is_alive(), ranks):
                rank.kill()
                rank.join()
        return [pickle.loads(Path(folder, f"output {r}").read_bytes()) for r in range(size)]


def _rank(rank: int, size: int, program: Callable[[], object], folder: str, end: Any) -> None:
    os.environ.update(dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank)))
    os.environ.update(dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(size)))
    os.environ.update(GLOO_SOCKET_IFNAME="lo", INIT_METHOD=f"file://{folder}/rendezvous")
    os.environ.update(TRAINYARD_DIR=folder, TORCHELASTIC_RUN_ID="none", GROUP_RANK="0")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="29500", OMP_NUM_THREADS="1")
    torch.set_num_threads(1)
    Path(folder, f"output {rank}").write_bytes(pickle.dumps(program()))
    # A rank that leaves early would close its sockets under the others.
    end.wait()
    os._exit(0)
