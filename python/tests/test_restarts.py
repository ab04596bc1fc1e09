"""Crashes, restarts and outages: what they do to the ranks, and what they cost."""

import atexit
import json
import os
import signal
import sys
import threading
import time
from datetime import timedelta
from pathlib import Path
from typing import Any

import pytest
import torch
import torch.distributed as dist
from programs.common import join

from trainyard_torch import Cluster, Diverged, InvalidInput, Outage, RankFailed, TimeLimit, spend


def restarts() -> int:
    return int(os.environ["TORCHELASTIC_RESTART_COUNT"])


def log(word: str) -> list[str]:
    """Adds to the rank's file, and gives all that it holds."""
    file = Path(os.environ["TRAINYARD_DIR"], os.environ["RANK"])
    with file.open("a") as stream:
        print(word, file=stream)
    return file.read_text().split()


def starts_of_spends(trace: Path) -> set[float]:
    events = json.loads(trace.read_text())["traceEvents"]
    return {event["ts"] / 1e6 for event in events if "spend" in event["name"]}


def two_steps() -> int:
    join()
    for _ in range(2):
        spend(10)
        dist.barrier()
    return restarts()


def test_a_failed_job_restarts_as_often_as_it_may(capfd: pytest.CaptureFixture[str]) -> None:
    def fails_twice() -> str:
        join()
        assert os.environ["TORCHELASTIC_RESTART_COUNT"] == "2"
        return "done"

    run = Cluster(2, max_restarts=2).run(fails_twice)
    assert run.outputs == ["done", "done"] and run.restarts == 2
    warnings = capfd.readouterr().err
    assert warnings.count("raised AssertionError") == warnings.count("All ranks start again") == 2
    with pytest.raises(RankFailed):
        Cluster(2, max_restarts=1).run(fails_twice)


def test_explore_does_not_restart() -> None:
    with pytest.raises(RankFailed, match="TRAINYARD_SEED"):
        Cluster(1, max_restarts=1, shrink_budget=0).explore(1, lambda: 1 / restarts())


@pytest.mark.parametrize(
    ("settings", "lost"),
    [
        ({}, 10),
        ({"restart_delay": 60}, 10 + 60),
        ({"failure_timeout": 30, "restart_delay": 60}, 10 + 30 + 60),
    ],
)
def test_a_restart_costs_the_lost_work_the_timeout_and_the_delay(settings: Any, lost: int) -> None:
    run = Cluster(2, network="ideal", crash=(1, 1), **settings).run(two_steps)
    assert (run.outputs, run.restarts, run.elapsed) == ([1, 1], 1, lost + 20)
    assert run.ranks[0].computing == 30


def test_the_clock_of_a_restarted_rank_does_not_jump() -> None:
    def times_a_step() -> float:
        start = time.monotonic()
        spend(10)
        return time.monotonic() - start

    (seconds,) = Cluster(1, crash=(0, 0), restart_delay=10**6).run(times_a_step).outputs
    assert 10 <= seconds < 1000


@pytest.mark.parametrize(
    ("crash", "first_attempt"),
    [
        ((0, 0), ["a"]),
        ((0, 0, "after"), ["a"]),
        ((0, 1), ["a", "b"]),
        ((0, 2), ["a", "b", "c"]),
    ],
)
def test_a_crash_finds_the_files_as_they_are_at_its_call(crash: Any, first_attempt: Any) -> None:
    def program() -> list[str]:
        join()
        log("a")
        work = dist.barrier(async_op=True)
        log("b")
        work.wait()
        spend(1)
        return log("c")

    assert Cluster(2, crash=crash).run(program).outputs[0] == [*first_attempt, "a", "b", "c"]


def test_after_a_crash_just_after_a_call_the_others_get_its_result() -> None:
    def program() -> list[str]:
        join()
        dist.all_reduce(total := torch.ones(1))
        return log(str(int(total)))

    def outputs(crash: Any) -> list[list[str]]:
        return Cluster(2, crash=crash, failure_timeout=5).run(program).outputs

    assert outputs((1, 0)) == [["2"], ["2"]]
    assert outputs((1, 0, "after")) == [["2", "2"], ["2"]]


def test_a_crashed_rank_is_dead_before_the_others_notice() -> None:
    def program() -> bool:
        rank, _ = join()
        pids = [0, 0]
        dist.all_gather_object(pids, os.getpid())
        threading.Thread(target=threading.Event().wait, daemon=True).start()
        spend(1)
        if rank == 0 and not restarts():
            log(str(os.path.exists(f"/proc/{pids[1]}")))
        return log("end")[0] == "False"

    assert Cluster(2, crash=(1, 2), failure_timeout=5).run(program).outputs[0]


@pytest.mark.parametrize("cause", ["raise", "crash"])
def test_survivors_get_sigterm_and_thirty_seconds(cause: str) -> None:
    def program() -> list[str]:
        rank, _ = join()
        if restarts():
            return log("again")[:-1]
        stops: list[int] = []

        def handle(number: int, frame: object) -> None:
            log("handled")
            stops.append(number)
            if rank == 0:
                time.sleep(1)
                atexit.register(log, "exited")
                sys.exit(0)

        signal.signal(signal.SIGTERM, handle if rank < 5 else signal.SIG_DFL)
        if rank in (2, 3):
            while not stops:
                spend(0.3)
            time.sleep(29 if rank == 2 else 31)
            return log("saved")
        if rank == 1:
            time.sleep(1)
            spend(1)
            raise ValueError
        try:
            dist.barrier()
        finally:
            log("unwound")
        return []

    settings: Any = {"crash": (1, 0)} if cause == "crash" else {"max_restarts": 1}
    assert Cluster(6, **settings).run(program).outputs == [
        ["handled", "unwound", "exited"],
        [],
        ["handled", "saved"],
        ["handled"],
        ["handled"],
        [],
    ]


def test_survivors_get_sigterm_when_no_restart_follows(tmp_path: Path) -> None:
    def program() -> None:
        signal.signal(signal.SIGTERM, lambda *_: (tmp_path / os.environ["RANK"]).touch())
        assert join()[0] == 0
        dist.barrier()

    with pytest.raises(RankFailed, match="rank 1 raised AssertionError"):
        Cluster(2).run(program)
    assert os.listdir(tmp_path) == ["0"]


def test_a_timeout_that_a_crash_causes_is_no_second_failure() -> None:
    def program() -> int:
        join()
        dist.monitored_barrier(timeout=timedelta(seconds=5))
        return restarts()

    run = Cluster(3, network="ideal", crash=(1, 0), failure_timeout=30).run(program)
    assert (run.outputs, run.elapsed) == ([1, 1, 1], 30)


def test_one_trace_has_all_attempts(tmp_path: Path) -> None:
    trace = tmp_path / "trace.json"
    Cluster(2, network="ideal", crash=(1, 3), restart_delay=1, trace=trace).run(two_steps)
    assert starts_of_spends(trace) == {0, 10, 21, 31}


def test_a_trace_has_the_attempts_before_a_rank_fails_for_good(tmp_path: Path) -> None:
    def fails() -> None:
        spend(10)
        raise ValueError

    trace = tmp_path / "trace.json"
    with pytest.raises(RankFailed):
        Cluster(1, max_restarts=2, restart_delay=5, trace=trace).run(fails)
    assert starts_of_spends(trace) == {0, 15, 30}


def test_crash_everywhere_traces_the_restart_that_fails(tmp_path: Path) -> None:
    trace = tmp_path / "trace.json"

    def is_slower_after_a_restart() -> str:
        spend(1 + int(restarts := os.environ["TORCHELASTIC_RESTART_COUNT"]))
        spend(1)
        return restarts

    with pytest.raises(Diverged, match="before it has written anything"):
        Cluster(1, trace=trace).crash_everywhere(is_slower_after_a_restart)
    assert starts_of_spends(trace) == {0, 2}


def test_many_calls_without_a_wait_are_each_a_place_to_crash() -> None:
    def program() -> int:
        join()
        tensors = [torch.full((1,), index) for index in range(300)]
        for work in [dist.all_reduce(tensor, async_op=True) for tensor in tensors]:
            work.wait()
        return int(sum(tensors))

    run = Cluster(2, crash=(1, 299)).run(program)
    assert (run.outputs, run.restarts) == ([2 * sum(range(300))] * 2, 1)


def test_sleeps_and_waits_for_a_store_are_no_places_to_crash() -> None:
    def program() -> None:
        join()
        time.sleep(1)
        dist.barrier()

    with pytest.raises(InvalidInput, match="never happened: rank 0 made 1 call\\."):
        Cluster(2, crash=(0, 2)).run(program)


def test_the_time_limit_is_for_all_attempts() -> None:
    with pytest.raises(TimeLimit, match=r"ranks 0-1 +are not running"):
        Cluster(2, crash=(1, 1), restart_delay=100, time_limit=50).run(two_steps)
    with pytest.raises(TimeLimit, match=r"(?s)wait in spend.*for all 2 attempts"):
        Cluster(2, crash=(1, 1), time_limit=25).run(two_steps)


def test_a_cut_holds_calls_up_until_it_ends() -> None:
    run = Cluster(3, network="ideal", outages=[Outage([2], 5, 100)]).run(two_steps)
    assert (run.elapsed, run.restarts) == (110, 0)


def test_a_slow_link_takes_that_many_times_longer() -> None:
    def program() -> None:
        join()
        dist.broadcast(torch.zeros(1000), 0)

    run = Cluster(2, network=(0, 1000), outages=[Outage([1], 0, 100, slowdown=3)]).run(program)
    assert run.elapsed == pytest.approx(3 * 4000 / 1000)


def test_a_rank_that_is_cut_off_for_the_failure_timeout_restarts_the_job() -> None:
    outages = [Outage([2], 5, 100)]
    run = Cluster(3, network="ideal", outages=outages, failure_timeout=30).run(two_steps)
    assert (run.outputs, run.elapsed) == ([1, 1, 1], 100 + 20)


def test_polling_through_a_long_outage_is_no_deadlock() -> None:
    def program() -> None:
        dist.init_process_group("gloo", timeout=timedelta(hours=2))
        work = dist.barrier(async_op=True)
        while not work.is_completed():
            pass

    assert Cluster(2, outages=[Outage([1], 0, 5000)]).run(program).elapsed >= 5000


def test_an_outage_that_no_traffic_meets_is_refused() -> None:
    outages = [Outage([0], 5, 15), Outage([1], 100, 200)]
    with pytest.raises(InvalidInput, match=r"no traffic met Outage\(ranks=\[1\], start=100,"):
        Cluster(2, outages=outages).run(two_steps)


def test_the_searches_meet_outages_too() -> None:
    cluster = Cluster(2, outages=[Outage([1], 0, 100)])
    seconds: list[float] = []
    cluster.explore(2, two_steps, lambda run: seconds.append(run.elapsed))
    assert len(seconds) == 2 and min(seconds) > 100
    cluster.check_determinism(two_steps)
    with pytest.raises(InvalidInput, match="no traffic met"):
        Cluster(2, outages=[Outage([1], 100, 200)]).check_determinism(two_steps)
