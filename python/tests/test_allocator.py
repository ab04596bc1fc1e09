"""A GPU's memory is that of PyTorch's caching allocator."""

import os
import random
from collections.abc import Callable
from typing import Any

import pytest
import torch
import torch.distributed as dist
from programs.common import join_nccl

from trainyard_torch import Cluster, RankFailed
from trainyard_torch._native import CachingAllocator

MIB = 1 << 20
GIB = 1 << 30


def alone(program: Callable[[], Any], **settings: Any) -> Any:
    return Cluster(1, dry_run=True, **settings).run(program).outputs[0]


def take(size: float) -> torch.Tensor:
    return torch.empty(int(size), dtype=torch.uint8, device="cuda")


def reserved() -> float:
    return torch.cuda.memory_reserved() / MIB


class Naive:
    """Each segment is a list of blocks, and each block is its size and whether it is in use."""

    def __init__(self) -> None:
        self.segments: list[tuple[tuple[int, bool], list[list[Any]]]] = []

    def take(self, size: int, stream: int) -> list[Any]:
        size = -(-size // 512) * 512
        pool = stream, size <= MIB
        fitting = [
            (block, blocks)
            for own, blocks in self.segments
            for block in blocks
            if own == pool and not block[1] and block[0] >= size
        ]
        if not fitting:
            whole = 2 if size <= MIB else 20 if size < 10 * MIB else -(-size // (2 * MIB)) * 2
            self.segments.append((pool, [[whole * MIB, False]]))
            return self.take(size, stream)
        block, blocks = min(fitting, key=lambda pair: pair[0][0])
        rest = block[0] - size
        if rest > (0 if size <= MIB else MIB):
            blocks.insert([id(each) for each in blocks].index(id(block)) + 1, [rest, False])
            block[0] = size
        block[1] = True
        return block

    def give_back(self, block: list[Any]) -> None:
        block[1] = False
        for _, blocks in self.segments:
            for at in range(len(blocks) - 1, 0, -1):
                if not blocks[at][1] and not blocks[at - 1][1]:
                    blocks[at - 1][0] += blocks.pop(at)[0]

    def release(self) -> None:
        self.segments = [each for each in self.segments if any(used for _, used in each[1])]

    def totals(self) -> tuple[int, int]:
        blocks = [block for _, blocks in self.segments for block in blocks]
        return sum(size for size, used in blocks if used), sum(size for size, _ in blocks)


def totals(cache: CachingAllocator) -> tuple[int, int]:
    found = cache.statistics()
    return found["allocated_bytes"]["current"], found["reserved_bytes"]["current"]


@pytest.mark.parametrize("seed", range(5))
def test_random_requests_take_what_a_naive_allocator_takes(seed: int) -> None:
    draw = random.Random(seed)
    cache, naive = CachingAllocator(), Naive()
    cache.limit(2**60, 2**60)
    live: list[Any] = []
    most = 0
    for _ in range(1000):
        if live and draw.random() < 0.45:
            naive.give_back(live.pop(draw.randrange(len(live)))[1])
        elif draw.random() < 0.02:
            cache.release([])
            naive.release()
        else:
            size, stream = int(2 ** draw.uniform(0, 27)), draw.randrange(2)
            live.append((cache.take(size, stream, "", None, 0), naive.take(size, stream)))
        assert totals(cache) == naive.totals()
        most = max(most, naive.totals()[0])
    assert cache.peaks()[0] == most == sum(size for size, *_ in cache.holders(at_peak=True))


@pytest.mark.parametrize("seed", range(5))
def test_expandable_segments_keep_only_the_pages_that_are_in_use(seed: int) -> None:
    draw = random.Random(seed)
    cache = CachingAllocator()
    cache.limit(2**60, 2 * GIB)
    cache.configure(True, None)
    live: list[Any] = []
    for _ in range(2000):
        if live and draw.random() < 0.48:
            live.pop(draw.randrange(len(live)))
        elif draw.random() < 0.1:
            cache.release([])
            allocated, mapped = totals(cache)
            # A block wastes at most a page at each end.
            assert allocated <= mapped <= allocated + 2 * 20 * MIB * len(live)
        else:
            live += filter(None, [cache.take(int(2 ** draw.uniform(0, 28)), 0, "", None, 0)])
        assert totals(cache)[0] <= totals(cache)[1] <= 2 * GIB
    live.clear()
    cache.release([])
    assert totals(cache) == (0, 0)


def growing_tensors() -> float:
    for size in range(100, 1001, 100):
        take(size * MIB)
    return reserved()


@pytest.mark.parametrize("variable", ["PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"])
def test_a_segment_that_expands_serves_growing_tensors(variable: str) -> None:
    def expanding() -> float:
        os.environ[variable] = "max_split_size_mb:64,expandable_segments:True"
        return growing_tensors()

    assert (alone(growing_tensors), alone(expanding)) == (5500, 1000)


def test_a_full_cache_is_emptied_before_memory_runs_out() -> None:
    run = Cluster(1, dry_run=True, gpu_memory="3GiB").run(growing_tensors)
    assert run.peak_allocated_bytes == 1000 * MIB < run.peak_reserved_bytes < 2.5 * GIB


def test_a_fragmented_gpu_runs_out_though_it_has_the_bytes() -> None:
    def program() -> None:
        take(2 * GIB)
        kept = [take(20 * MIB)]
        kept.append(take(2.01 * GIB))

    with pytest.raises(RankFailed, match="1.98 GiB is reserved by PyTorch but unallocated"):
        alone(program, gpu_memory="4GiB")


def test_a_block_is_reused_only_on_its_stream() -> None:
    def program() -> list[float]:
        found = []
        side = torch.cuda.Stream()
        for stream in (None, None, side, side):
            with torch.cuda.stream(stream):
                take(100 * MIB)
            found.append(reserved())
        torch.cuda.empty_cache()
        return [*found, reserved()]

    assert alone(program) == [100, 100, 200, 200, 0]


def test_a_block_that_another_stream_uses_waits_for_that_stream() -> None:
    def program() -> list[float]:
        side = torch.cuda.Stream()
        shared = take(GIB)
        with torch.cuda.stream(side):
            shared.add_(1)
        shared.record_stream(side)
        del shared
        found = [torch.cuda.memory_allocated()]
        kept = take(GIB)
        found.append(reserved())
        side.synchronize()
        return [*found, len([kept, take(GIB)]) and reserved()]

    assert alone(program) == [0, 2048, 2048]


def test_the_context_and_nccls_buffers_count_though_pytorch_does_not_see_them() -> None:
    def program(size: float) -> None:
        join_nccl()
        dist.barrier()
        take(size * GIB)

    cluster = Cluster(2, dry_run=True, gpu_memory="10GiB")
    run = cluster.run(program, 8.9)
    assert run.memory_by_kind["NCCL's buffers"] == 24 * 2 * (4096 + 4800 + 512) * 1024
    with pytest.raises(RankFailed, match=r"(?s)OutOfMemoryError.*take\(size.*NCCL's buffers"):
        cluster.run(program, 9.2)


def test_the_peak_is_the_fullest_gpus_whatever_the_program_resets() -> None:
    def program() -> None:
        rank, _ = join_nccl()
        dist.barrier()
        small = take(100 * MIB)
        large = take((1 + rank % 2) * GIB)
        del small, large
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        take(300 * MIB)

    run = Cluster(3, dry_run=True).run(program)
    assert run.peak_allocated_bytes == run.peak_reserved_bytes == 2 * GIB + 100 * MIB
    assert [(line.split()[2], size) for line, size in run.memory_by_line.items()] == [
        ("take:", run.peak_allocated_bytes)
    ]


def test_the_peak_is_told_by_kind() -> None:
    def program() -> None:
        model = torch.nn.Linear(8192, 8192, bias=False, device="cuda")
        optimizer = torch.optim.Adam(model.parameters(), fused=True)
        inputs = torch.empty(2048, 8192, device="cuda")
        for _ in range(2):
            outputs = model(inputs)
            outputs.sum().backward()
            optimizer.step()
            optimizer.zero_grad()

    kinds = Cluster(1, dry_run=True).run(program).memory_by_kind
    expected = {"weights": 256, "gradients": 256, "the optimizer's state": 512}
    expected |= {"activations": 64, "other tensors": 64}
    assert {kind: kinds[kind] // MIB for kind in expected} == expected
