"""A group's timeout passes in simulated time."""

import os
import subprocess
import sys
import time
from datetime import timedelta
from pathlib import Path
from typing import Any

import pytest
import torch
import torch.distributed as dist

from trainyard_torch import Cluster, Deadlock, Outage, RankFailed, spend


def cluster(**settings: Any) -> Cluster:
    settings.setdefault("network", "ideal")
    return Cluster(2, fake_cuda=False, **settings)


def start(backend: str, seconds: float | None = None) -> int:
    dist.init_process_group(backend, timeout=timedelta(seconds=seconds) if seconds else None)
    dist.barrier()
    return dist.get_rank()


def evaluate_alone(backend: str, minutes: float) -> None:
    if start(backend) == 0 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        spend(60 * minutes)
    dist.barrier()


@pytest.mark.parametrize(("backend", "minutes"), [("nccl", 10), ("gloo", 30)])
def test_the_default_timeout_names_the_late_ranks_line(backend: str, minutes: int) -> None:
    assert cluster().run(evaluate_alone, backend, minutes - 0.1).restarts == 0
    line = evaluate_alone.__code__.co_firstlineno + 2
    with pytest.raises(RankFailed, match=rf"rank 0 +waits in spend\s+at \S+py:{line} ") as failure:
        cluster().run(evaluate_alone, backend, minutes + 0.1)
    assert failure.value.rank == 1 and f"Timed out waiting {minutes * 60000}ms" in str(
        failure.value
    )
    assert cluster(max_restarts=1).run(evaluate_alone, backend, 100).elapsed == 60 * minutes


def test_no_timeout_passes_under_explore() -> None:
    assert cluster().explore(2, lambda: evaluate_alone("nccl", 100)).runs == 2


def test_gloos_timeout_can_be_caught_and_that_of_a_message_counts_from_its_wait() -> None:
    def program() -> None:
        if start("gloo", 1000):
            time.sleep(1500)
            dist.send(torch.ones(1), 0)
            time.sleep(5000)
            return
        work = dist.irecv(torch.ones(1), 1)
        spend(900)
        work.wait()
        began = time.monotonic()
        work = dist.all_reduce(torch.ones(1), async_op=True)
        spend(400)
        with pytest.raises(RuntimeError, match="Timed out"):
            work.wait()
        assert 1000 <= time.monotonic() - began < 1100

    cluster().run(program)


def test_nccls_watchdog_needs_no_wait_and_cannot_be_caught() -> None:
    def program() -> None:
        if start("nccl", 100):
            time.sleep(150)
        work = dist.all_reduce(torch.ones(1), async_op=True)
        try:
            spend(200)
            work.wait()
        except RuntimeError:
            assert os.environ["TORCH_NCCL_BLOCKING_WAIT"]

    def with_blocking_wait() -> None:
        os.environ["TORCH_NCCL_BLOCKING_WAIT"] = "1"
        program()

    with pytest.raises(RankFailed, match="watchdog has ended rank 0.* at 100 s.* all_reduce"):
        cluster().run(program)
    cluster().run(with_blocking_wait)


def test_a_call_that_has_finished_unseen_does_not_time_out() -> None:
    def program() -> None:
        start("nccl", 100)
        works = [dist.all_reduce(torch.ones(1), async_op=True) for _ in range(2)]
        spend(1000)
        works[1].wait()

    assert cluster(network=(1, 1e9), noise=1.0).run(program).restarts == 0


def test_a_timeout_can_be_changed() -> None:
    def program() -> None:
        rank = start("nccl", 100)
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=300))
        spend(200 * rank)
        dist.barrier()
        spend(400 * rank)
        dist.barrier()

    with pytest.raises(RankFailed, match="300000ms: at 500 s"):
        cluster().run(program)


@pytest.mark.parametrize("backend", ["gloo", "nccl"])
@pytest.mark.parametrize("settings", [{"outages": [Outage([1], 1, 5000)]}, {"network": (0, 1)}])
def test_a_transfer_can_time_out(backend: str, settings: Any) -> None:
    def program() -> None:
        start(backend, 100)
        spend(2)
        dist.broadcast(torch.ones(1000), 0)

    with pytest.raises(RankFailed, match="(?s)Timed out.*ranks 0-1 +wait in broadcast"):
        cluster(**settings).run(program)


def test_a_late_start_and_a_late_key_time_out() -> None:
    def starts_late() -> None:
        time.sleep(700 * int(os.environ["RANK"]))
        start("nccl")

    def sets_late() -> None:
        store = dist.TCPStore("localhost", 1)
        if os.environ["RANK"] == "0":
            store.get("key")
        time.sleep(301)
        store.set("key", "")

    for program in (starts_late, sets_late):
        with pytest.raises(RankFailed, match="(?s)DistStoreError.*rank 1 +waits in time.sleep"):
            cluster().run(program)


@pytest.mark.parametrize("backend", ["gloo", "nccl"])
def test_a_deadlock_stays_one_whatever_the_timeout(backend: str) -> None:
    def program() -> None:
        if start(backend, 5):
            dist.barrier()

    with pytest.raises(Deadlock, match="(?s)rank 0 +has returned.*early return"):
        cluster().run(program)


def test_a_loop_that_waits_for_a_child_does_not_outrun_it(tmp_path: Path) -> None:
    def program() -> None:
        if start("nccl", 60) == 0:
            idle = subprocess.Popen(["sleep", "0.5"])
            while idle.poll() is None:
                time.sleep(1)
            code = "import sys; sum(range(10**7)); open(sys.argv[1], 'w')"
            subprocess.Popen([sys.executable, "-c", code, tmp_path / "data"])
            while not (tmp_path / "data").exists():
                time.sleep(1)
        dist.barrier()

    assert cluster().run(program).elapsed < 60


@pytest.mark.parametrize("is_polled", [False, True])
def test_a_child_that_never_ends_does_not_hold_up_a_timeout(is_polled: bool) -> None:
    def program() -> None:
        if start("nccl") == 0:
            service = subprocess.Popen(["sleep", "1000"])
            while not is_polled or service.poll() is None:
                time.sleep(30)
        dist.barrier()

    began = time.monotonic()
    with pytest.raises(RankFailed, match="Timed out waiting 600000ms"):
        cluster(wall_limit=5 if is_polled else 200).run(program)
    assert time.monotonic() - began < 40
