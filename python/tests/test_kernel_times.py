"""Kernels take time on streams, and calls take theirs beside them."""

import json
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest
import torch
import torch.distributed as dist
from programs.common import join_nccl
from torch.nn import functional

from trainyard_torch import Cluster, Deadlock, InvalidInput, RankFailed, TimeLimit, spend

# On this GPU an operation takes a picosecond, and bytes take next to nothing.
SIMPLE: Any = dict(peak=1e12, matrix_share=1, attention_share=0.5, memory_bandwidth=1e15)
with_and_without_values = pytest.mark.parametrize("dry_run", [False, True])


def half(*shape: int) -> torch.Tensor:
    return torch.zeros(shape, dtype=torch.bfloat16, device="cuda")


def compute(tenths: int = 1) -> None:
    """On the simple GPU, it takes so many tenths of a second. Only a dry run can afford it."""
    half(5000 * tenths, 2500) @ half(2500, 4000)


def timed(work: Callable[[], object]) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    work()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1000


def attend(is_causal: bool) -> None:
    query = half(2, 8, 4096, 128).requires_grad_()
    output = functional.scaled_dot_product_attention(query, query, query, is_causal=is_causal)
    output.sum().backward()


def convolve() -> None:
    images = half(64, 32, 100, 100).requires_grad_()
    functional.conv2d(images, half(128, 32, 3, 3).requires_grad_(), padding=1).sum().backward()


def in_tf32() -> None:
    for precision in ("highest", "high"):
        torch.set_float32_matmul_precision(precision)
        half(4000, 4000).float() @ half(4000, 4000).float()


OPERATIONS: dict[str, tuple[Callable[[], object], float]] = {
    "product": (compute, 1e11),
    "batched": (lambda: half(10, 1000, 2000) @ half(10, 2000, 3000), 10 * 2 * 6e9),
    "linear": (lambda: functional.linear(half(4000, 3000), half(5000, 3000), half(5000)), 1.2e11),
    "float32": (lambda: half(2000, 2000).float() @ half(2000, 2000).float(), 16 * 1.6e10),
    "tf32": (in_tf32, (16 + 2) * 1.28e11),
    "attention": (lambda: attend(False), 2 * 3.5 * 4 * 16 * 4096**2 * 128),
    "causal": (lambda: attend(True), 3.5 * 4 * 16 * 4096**2 * 128),
    "convolution": (convolve, 3 * 2 * 64 * 128 * 100**2 * 32 * 9),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_a_kernel_takes_its_operations_at_the_gpus_rate(name: str) -> None:
    work, operations = OPERATIONS[name]
    run = Cluster(1, dry_run=True, **SIMPLE).run(timed, work)
    assert run.outputs[0] == pytest.approx(operations / 1e12, rel=0.01)
    assert run.elapsed == pytest.approx(run.ranks[0].computing, rel=0.01)


def test_other_kernels_take_the_time_of_their_bytes() -> None:
    def program() -> list[float]:
        large = half(1 << 30)
        indices = torch.zeros(8, dtype=torch.int64, device="cuda")
        works = [lambda: large + large, large.sum, large.zero_, lambda: large[indices], large.cpu]
        return [timed(work) for work in works]

    times = Cluster(1, dry_run=True, memory_bandwidth="8Tbit/s").run(program).outputs[0]
    once = 2**31 / 0.76e12
    assert times == pytest.approx([3 * once, once, once, 0, 2**31 / 50e9], rel=0.01, abs=2e-5)


def test_streams_run_side_by_side_until_one_waits_for_another() -> None:
    def program() -> list[float]:
        side = torch.cuda.Stream()
        start = time.perf_counter()
        compute(2)
        with torch.cuda.stream(side):
            compute(3)
        times = [time.perf_counter() - start]
        torch.cuda.current_stream().synchronize()
        times.append(time.perf_counter() - start)
        assert not side.query()
        torch.cuda.current_stream().wait_stream(side)
        compute(1)
        half(1).item()
        return [*times, time.perf_counter() - start]

    times = Cluster(1, dry_run=True, **SIMPLE).run(program).outputs[0]
    assert times == pytest.approx([0, 0.2, 0.4], abs=0.002)


@pytest.mark.parametrize("how, seconds", [("before", 0.3), ("after", 0.5), ("side stream", 0.3)])
def test_a_call_hides_behind_the_kernels_that_need_not_wait_for_it(
    how: str, seconds: float
) -> None:
    def program() -> None:
        join_nccl()
        # Two ranks reduce it in 0.2 s.
        gradients = half(100_000_000)
        if how == "before":
            work = dist.all_reduce(gradients, async_op=True)
            compute(3)
            return work.wait()
        with torch.cuda.stream(torch.cuda.Stream() if how == "side stream" else None):
            dist.all_reduce(gradients)
        compute(3)

    run = Cluster(2, dry_run=True, network=(0, 1e9), **SIMPLE).run(program)
    assert run.elapsed == pytest.approx(seconds, abs=0.002)
    assert run.ranks[0].bytes_sent == 200_000_000


def test_the_host_runs_only_so_far_ahead_of_its_gpu() -> None:
    def program() -> float:
        factor = half(500, 1000), half(1000, 1000)
        start = time.time()
        for _ in range(3000):
            torch.mm(*factor)
        return time.time() - start

    seconds = Cluster(1, dry_run=True, **SIMPLE).run(program).outputs[0]
    assert seconds == pytest.approx((3000 - 1024) * 1e-3, rel=0.01)


@with_and_without_values
def test_a_wait_holds_up_only_the_stream(dry_run: bool) -> None:
    def program(reads: bool) -> float:
        rank, _ = join_nccl(binds_device=True)
        on_cpu = dist.new_group(backend="gloo")
        total = torch.ones(1)
        with torch.cuda.stream(torch.cuda.Stream()):
            if rank:
                dist.barrier(on_cpu)
            dist.all_reduce(total)
            if reads:
                total.item()
        if not rank:
            dist.barrier(on_cpu)
        torch.cuda.synchronize()
        return total.item()

    cluster = Cluster(2, dry_run=dry_run)
    assert cluster.run(program, reads=False).outputs == [2, 2]
    with pytest.raises(Deadlock, match="rank 0 +waits in all_reduce"):
        cluster.run(program, reads=True)


def steps(count: int = 4, size: int = 256) -> list[float]:
    join_nccl()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(size, size))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    logged = []
    for _ in range(count):
        start = time.time()
        model(torch.randn(size, size)).sum().backward()
        optimizer.step()
        torch.cuda.synchronize()
        logged.append(time.time() - start)
    return logged


@with_and_without_values
def test_a_straggler_slows_the_step_and_the_scripts_own_log(dry_run: bool) -> None:
    settings: Any = SIMPLE | {"dry_run": dry_run, "network": "ideal", "peak": 1e10}
    usual = Cluster(2, **settings).run(steps)
    slowed = Cluster(2, stragglers={1: 3}, **settings).run(steps)
    # It has two products in float32.
    assert usual.step_seconds == pytest.approx(2 * 16 * 2 * 256**3 / 1e10, rel=0.01)
    assert usual.step_seconds and usual.peak_share == pytest.approx(1 / 16, rel=0.01)
    assert slowed.step_seconds == pytest.approx(3 * usual.step_seconds, rel=0.01)
    assert slowed.outputs[0][1:] == pytest.approx([slowed.step_seconds] * 3, rel=0.01)


def test_noise_varies_the_steps_and_repeats_with_its_seed() -> None:
    def logged(seed: int) -> list[float]:
        run = Cluster(2, dry_run=True, noise=0.3, seed=seed, **SIMPLE).run(steps, 8, 4096)
        return [round(seconds, 3) for seconds in run.outputs[0]]

    first = logged(0)
    assert first == logged(0) != logged(1) and max(first[1:]) > 1.2 * min(first[1:])


@pytest.mark.parametrize("setting", [{"stragglers": {1: 2.0}}, {"noise": 0.1}])
def test_a_straggler_or_a_noise_without_effect_is_refused(setting: Any) -> None:
    def program(seconds: float) -> None:
        dist.init_process_group("gloo")
        spend(seconds)
        dist.barrier()

    assert Cluster(2, **setting).run(program, 1).elapsed > 0.5
    with pytest.raises(InvalidInput, match="has had no effect"):
        Cluster(2, **setting).run(program, 0)


def test_long_kernels_pass_a_groups_timeout_and_the_time_limit() -> None:
    def program() -> None:
        rank, _ = join_nccl(binds_device=True)
        for _ in range(700 * rank):
            compute(10)
        torch.cuda.synchronize()
        dist.barrier()

    with pytest.raises(RankFailed, match="watchdog has ended rank 0"):
        Cluster(2, dry_run=True, **SIMPLE).run(program)
    with pytest.raises(TimeLimit):
        Cluster(2, dry_run=True, time_limit=100, **SIMPLE).run(program)


def test_an_endless_loop_of_kernels_ends_in_the_wall_limit() -> None:
    def program() -> None:
        while True:
            compute()
            torch.cuda.synchronize()

    with pytest.raises(TimeLimit, match="has run for 1 s of real time"):
        Cluster(1, dry_run=True, wall_limit=1).run(program)


def test_a_loop_that_waits_for_real_time_still_sees_its_deadline() -> None:
    def program() -> None:
        half(1)
        deadline = time.monotonic() + 0.5
        while time.monotonic() < deadline:
            threading.Event().wait(0.1)

    assert Cluster(1, wall_limit=20).run(program).elapsed < 0.001


def test_a_graph_takes_the_time_of_its_kernels_only_when_it_is_replayed() -> None:
    def program() -> list[float]:
        graph = torch.cuda.CUDAGraph()
        counter = torch.zeros((), device="cuda")
        start = time.time()
        with torch.cuda.graph(graph):
            compute(2)
            counter += 1
        torch.cuda.synchronize()
        return [time.time() - start, timed(graph.replay), timed(graph.replay), counter.item()]

    found = Cluster(1, dry_run=True, **SIMPLE).run(program).outputs[0]
    assert found == pytest.approx([0, 0.2, 0.2, 2], abs=0.002)


@pytest.mark.parametrize("size, claims_share", [(8, True), (2048, False)])
def test_an_operator_without_a_rule_is_listed(size: int, claims_share: bool) -> None:
    def program() -> None:
        weight = torch.ones(size, size, device="cuda", requires_grad=True)
        optimizer = torch.optim.SGD([weight])
        for _ in range(2):
            torch.fft.rfft(weight @ weight)
            optimizer.step()

    run = Cluster(1, dry_run=True).run(program)
    assert run.ops_without_rule == ("fft_r2c",) and bool(run.peak_share) == claims_share


@with_and_without_values
def test_a_trace_has_kernels_beside_the_calls(dry_run: bool, tmp_path: Path) -> None:
    run = Cluster(2, dry_run=dry_run, trace=tmp_path / "trace.json").run(steps)
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    own = [event for event in events if event["pid"] == 2 and event["ph"] != "M"]
    kernels = [event for event in own if event["tid"] != 2]
    assert sum(event["dur"] for event in kernels) == pytest.approx(
        1e6 * run.ranks[1].computing, rel=0.001
    )
    assert sum(event["name"] == "addmm" for event in kernels) == 4
    assert {event["cat"] for event in own if event["tid"] == 2} == {"call"}
    assert any("all_reduce" in event["name"] for event in own)
