"""Settings, simulated time, and what a rank's process is like."""

import atexit
import collections
import json
import math
import os
import random
import re
import sys
import threading
import time
from datetime import timedelta
from pathlib import Path
from time import sleep
from typing import Any

import pytest
import torch
import torch.distributed as dist
from programs.common import join, own

from trainyard_torch import Cluster, Deadlock, Error, InvalidInput, Outage, spend
from trainyard_torch._host.folding import Lines
from trainyard_torch._host.output import Printer

ROOT = Path(__file__).parents[2]


def has_python_without_commands(page):
    """On a page with commands, the Python is their scripts, and test_guide.py runs them."""
    return "```python\n" in page.read_text() and "```console\n" not in page.read_text()


PAGES = sorted(filter(has_python_without_commands, ROOT.glob("docs/**/*.md")))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_manuals_examples_pass(page: Path, tmp_path: Path) -> None:
    names: dict[str, Any] = {}
    # Some checks read the program's lines, so it needs a file.
    file = tmp_path / "example.py"
    file.write_text("\n".join(re.findall(r"(?s)```python\n(.*?)```", page.read_text())))
    exec(compile(file.read_text(), file, "exec"), names)
    tests = [test for name, test in names.items() if name.startswith("test_")]
    assert tests
    for test in tests:
        test()


def test_arguments_and_closures_reach_the_ranks() -> None:
    base = 100
    run = Cluster(3).run(lambda step, function: base + step * join()[0] + function, 10, function=1)
    assert run.outputs == [101, 111, 121]
    assert not dist.is_initialized() and "RANK" not in os.environ


def test_a_message_takes_its_latency_and_its_size_over_the_bandwidth() -> None:
    def program() -> None:
        rank, _ = join()
        spend(0.5)
        dist.broadcast(torch.zeros(1000), 0)

    run = Cluster(2, network=(0.01, 1e5), stragglers={1: 3}).run(program)
    assert run.elapsed == pytest.approx(3 * 0.5 + 0.01 + 4000 / 1e5)
    assert run.ranks[0].computing == 0.5 and run.ranks[0].waiting == pytest.approx(1.05)
    assert run.ranks[1].bytes_received == 4000


def test_an_asynchronous_call_overlaps_computing() -> None:
    def program() -> None:
        join()
        work = dist.all_reduce(torch.zeros(1000), async_op=True)
        spend(1)
        work.wait()

    assert Cluster(2, network=(0.1, 1e6)).run(program).elapsed == 1


def test_a_run_is_a_function_of_the_seed() -> None:
    def program() -> tuple[float, float]:
        spend(1)
        return random.random(), torch.rand(1).item()

    one, same, other = (Cluster(2, seed=seed, noise=0.5).run(program) for seed in (1, 1, 2))
    assert one == same and one.elapsed != other.elapsed
    assert len({*one.outputs, *other.outputs}) == 4


def test_sleep_is_simulated_and_shows_on_the_clock() -> None:
    def program() -> float:
        file, start = Path(os.environ["TRAINYARD_DIR"], "ready"), time.monotonic()
        if os.environ["RANK"] == "1":
            time.sleep(7150)
            file.touch()
        while not file.exists():
            sleep(100)
        return time.monotonic() - start

    run = Cluster(2).run(program)
    assert run.elapsed == 7200 and run.outputs[0] >= 7200
    spend(1e9)  # Outside a rank it does nothing.


def test_timeouts_are_simulated() -> None:
    def program() -> None:
        rank, _ = join()
        if rank == 0:
            with pytest.raises(dist.DistStoreError):
                dist.TCPStore("nowhere", 1, timeout=timedelta(seconds=100)).get("key")
            with pytest.raises(RuntimeError, match="Rank 1 failed to pass monitoredBarrier"):
                dist.monitored_barrier(timeout=timedelta(seconds=200))

    assert Cluster(2).run(program).elapsed == pytest.approx(300)


def test_any_backend_and_address_mean_the_simulator() -> None:
    def program(backend: str | None) -> tuple[str, float]:
        dist.init_process_group(backend, "tcp://localhost:1")
        dist.all_reduce(total := torch.ones(1))
        name = dist.get_backend()
        dist.destroy_process_group()
        return name, total.item()

    backends = ["nccl", "mpi", "cpu:gloo,cuda:nccl", None]
    run = Cluster(2, fake_cuda=False).run(lambda: [program(backend) for backend in backends])
    assert run.outputs[1] == [(backend or "gloo", 2) for backend in backends]


def test_calls_that_only_nccl_has() -> None:
    def program() -> None:
        rank, size = join("nccl")
        parts = [torch.zeros(other + 1) for other in range(size)]
        dist.all_gather(parts, torch.full((rank + 1,), float(rank)))
        assert torch.cat(parts).tolist() == [0, 1, 1, 2, 2, 2]
        dist.reduce_scatter(share := torch.zeros(rank + 1), parts)
        assert share.tolist() == [3 * rank] * (rank + 1)
        dist.all_to_all(parts, [torch.full((rank + 1,), 10.0 * to) for to in range(size)])
        assert torch.cat(parts).tolist() == [10 * rank] * 6
        dist.all_reduce(mean := torch.tensor([rank * rank]), dist.ReduceOp.AVG)
        assert mean.item() == 5 // 3
        dist.all_reduce(half := torch.ones(1), dist._make_nccl_premul_sum(0.5))
        assert half.item() == 1.5

    Cluster(3, fake_cuda=False).run(program)


def test_ranks_share_a_store_of_their_own_making() -> None:
    def program() -> tuple[bytes, bytes]:
        rank = int(os.environ["RANK"])
        store = dist.TCPStore("localhost", 1234, 2, is_master=rank == 0)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
        winner = store.compare_set("leader", "", str(rank))
        store.queue_push(f"to {1 - rank}", f"from {rank}")
        return winner, store.queue_pop(f"to {rank}")

    assert Cluster(2).run(program).outputs == [(b"0", b"from 1"), (b"0", b"from 0")]


def test_ranks_fill_nodes() -> None:
    names = ["RANK", "LOCAL_RANK", "GROUP_RANK", "LOCAL_WORLD_SIZE", "WORLD_SIZE"]
    run = Cluster(6, ranks_per_node=2).run(lambda: [int(os.environ[name]) for name in names])
    assert run.outputs[5] == [5, 1, 2, 2, 6]


def test_a_network_from_a_file_gets_the_clusters_nodes(tmp_path: Path) -> None:
    def program() -> None:
        if (rank := join()[0]) == 0:
            dist.send(torch.ones(1), 2)
        elif rank == 2:
            dist.recv(torch.ones(1), 0)

    def link(seconds: int) -> dict[str, float]:
        return {"latency_us": seconds * 1e6, "bytes_per_second": 1e15}

    table = {"pattern": "allreduce", "nodes": 1, "workers_per_node": 4, "us_by_bytes": {"8": 1}}
    nodes = {"workers_per_node": 4, "inside": link(1), "between": link(10), "measured": [table]}
    sites = {"workers_per_site": 8, "uplink": link(100)}
    file = tmp_path / "network.json"
    file.write_text(json.dumps({"version": 1, "nodes": nodes, "sites": sites}))
    runs = [Cluster(4, network=file, ranks_per_node=each).run(program) for each in (None, 2, 1)]
    assert [round(math.log10(run.elapsed)) for run in runs] == [0, 1, 2]


def test_lines_of_output_carry_their_rank(capsys: pytest.CaptureFixture[str]) -> None:
    def program() -> None:
        print("one", end="", flush=True)
        spend(1)
        print(" line\n" + "x" * 200_000)
        os.write(2, b"\xff without an end")

    Cluster(2, allow=["nothing-tested"]).run(program)
    printed = capsys.readouterr()
    assert printed.out == "".join(
        f"[rank {r}] one line\n[rank {r}] {'x' * 200_000}\n" for r in (0, 1)
    )
    assert printed.err == "".join(f"[rank {r}] \\xff without an end\n" for r in (0, 1))


def test_lines_that_many_ranks_print_alike_are_folded(
    capsys: pytest.CaptureFixture[str], monkeypatch: pytest.MonkeyPatch
) -> None:
    # On a busy machine, lines would be shown before all ranks have printed them.
    monkeypatch.setattr("trainyard_torch._host.folding._MOST_DELAY", 3600)

    def program() -> None:
        rank, _ = join()
        print("hello\nhello")
        for step in range(20):
            if rank % 3 == 0:
                print(f"step {step}")
            dist.barrier()
        print(f"I am {rank}")
        assert rank != 5

    with pytest.raises(Error, match="rank 5 raised"):
        Cluster(6).run(program)
    lines = capsys.readouterr().out.splitlines()
    steps = [f"[ranks 0, 3] step {step}" for step in range(20)]
    assert lines[:22] == ["[ranks 0-5] hello"] * 2 + steps
    assert "[rank 5] I am 5" in lines[22:]


def test_folding_loses_no_line_and_makes_up_none(capsys: pytest.CaptureFixture[str]) -> None:
    draw, printed = random.Random(0), collections.Counter[tuple[int, str]]()
    lines = Lines(range(5), Printer(holds_back=False))
    for _ in range(5000):
        rank, text = draw.randrange(5), draw.choice("abc")
        printed[rank, text] += 1
        lines.print(rank, "stdout", text + "\n")
        if draw.random() < 0.3:
            lines.end_turn(rank, is_last=False)
    lines.release_all()
    shown = re.findall(r"\[ranks? (.*)\] (.)", capsys.readouterr().out)
    for ranks, text in shown:
        for first, last in re.findall(r"(\d)-?(\d?)", ranks):
            printed.subtract((rank, text) for rank in range(int(first), int(last or first) + 1))
    assert set(printed.values()) == {0} and len(shown) < 2500


def test_a_rank_ends_as_an_interpreter_does(tmp_path: Path) -> None:
    def program() -> None:
        vars(sys)["kept_open"] = file = open(tmp_path / "log", "w")
        atexit.register(file.write, "at exit")
        threading.Timer(0.1, file.write, ["thread, "]).start()
        sys.exit(0)

    atexit.register(callers_own := (tmp_path / "caller").touch)
    assert Cluster(1).run(program).outputs == [None]
    atexit.unregister(callers_own)
    assert (tmp_path / "log").read_text() == "thread, at exit"
    assert not (tmp_path / "caller").exists()


def test_the_callers_threads_and_modes_do_not_reach_a_rank() -> None:
    def program() -> bool:
        assert torch.get_num_threads() == 1
        torch.set_num_threads(2)
        return (own(1000, 1000).requires_grad_() * 2).requires_grad

    torch.ones(1000, 1000).exp()
    with torch.no_grad():
        assert Cluster(1).run(program).outputs == [True]


@pytest.mark.parametrize("fake_cuda", [False, True])
def test_fake_tensors_leave_autograd_without_device_threads(fake_cuda: bool) -> None:
    def program() -> int:
        with torch._subclasses.FakeTensorMode():
            torch.ones(1)
        before = len(os.listdir("/proc/self/task"))
        torch.ones((), requires_grad=True).backward()
        return len(os.listdir("/proc/self/task")) - before

    assert Cluster(1, fake_cuda=fake_cuda).run(program).outputs == [0]


def test_a_failed_run_is_traced_with_its_lines(tmp_path: Path) -> None:
    def program() -> None:
        rank, _ = join()
        dist.all_reduce(torch.ones(4))
        if rank:
            dist.barrier()

    with pytest.raises(Deadlock):
        Cluster(2, trace=tmp_path / "trace.json").run(program)
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    spans = [event for event in events if "all_reduce(SUM, torch.float32[4])" in event["name"]]
    line = program.__code__.co_firstlineno + 2
    assert {span["args"]["site"] for span in spans} == {f"{__file__}:{line}"}
    assert any("barrier" in event["name"] for event in events)


@pytest.mark.parametrize(
    ("settings", "phrase"),
    [
        ({"size": 0}, "number of ranks is 0"),
        ({"size": 2.0}, "whole number"),
        ({"size": 10**6}, "from 1 to 4096"),
        ({"seed": -1}, "seed is -1"),
        ({"network": "dgx"}, "dgx-h100"),
        ({"network": __file__}, "test_cluster.py"),
        ({"network": (0, 0)}, "bandwidth"),
        ({"network": 5}, "network"),
        ({"stragglers": {2: 1.5}}, "straggler's rank is 2"),
        ({"stragglers": {1: math.nan}}, "slowdown"),
        ({"noise": -1}, "sigma"),
        ({"time_limit": -1}, "time_limit"),
        ({"restart_delay": -1}, "restart_delay is -1"),
        ({"restart_delay": "soon"}, "restart_delay"),
        ({"failure_timeout": math.nan}, "failure_timeout is NaN"),
        ({"shrink_budget": -1}, "shrink_budget is -1"),
        ({"crash": (0, 1, "before")}, 'may end with "after"'),
        ({"outages": Outage([1], 0, 1)}, "must be a list such as"),
        ({"outages": [Outage([2], 0, 1)]}, "rank of an outage is 2"),
        ({"outages": [Outage([], 0, 1)]}, "names no"),
        ({"outages": [Outage([1], 2, 1)]}, "must end after it begins"),
        ({"outages": [Outage([1], 0, math.inf)]}, "outage's end is inf"),
        ({"outages": [Outage([1], 0, 1, 0.5)]}, "at least 1"),
        ({"wall_limit": 0}, "wall_limit"),
        ({"size": 3, "ranks_per_node": 2}, "do not fill"),
        ({"gpu": "v100"}, "one of a100, a100-40gb, h100, h200, b200, gb200"),
        ({"gpu_memory": "80Gi"}, 'such as "24GiB"'),
        ({"gpu_memory": 0}, "gpu_memory is 0"),
        ({"gpus_per_node": 0}, "gpus_per_node is 0"),
        ({"fake_cuda": False, "gpu": "h100"}, "gpu needs fake_cuda"),
        ({"allow": "tags"}, "must be a list"),
        ({"allow": ["tag"]}, "no check 'tag'"),
        ({"trace": "/no/such/folder/trace.json"}, "cannot be written"),
    ],
)
def test_a_bad_setting_is_named(settings: Any, phrase: str) -> None:
    with pytest.raises(InvalidInput, match=phrase):
        Cluster(settings.pop("size", 2), **settings).run(print)


def test_an_untested_version_gets_a_warning(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(torch, "__version__", "2.99.0")
    with pytest.warns(UserWarning, match="not with 2.99.0") as warned:
        Cluster(1).run(int)
    assert warned[0].filename == __file__
