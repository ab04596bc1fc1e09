"""Of a large dry run only a few ranks run, and the others are their twins."""

from pathlib import Path
from typing import Any

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from programs import full_size
from programs.common import join_nccl
from torch.distributed import P2POp
from torch.distributed.device_mesh import init_device_mesh

from trainyard_torch import Cluster, Deadlock, Mismatch


def cluster(size: int, **settings: Any) -> Cluster:
    settings.setdefault("ranks_per_node", 8)
    return Cluster(size, dry_run=True, **settings)


@pytest.mark.parametrize("layout", ["ddp", "fsdp"])
def test_twins_give_the_answer_of_all_ranks(layout: str) -> None:
    few, all_ = (
        cluster(8, ranks_per_node=2, ranks_run=most).run(full_size.job, layout, 2048)
        for most in (3, 8)
    )
    assert (few.ranks_run, all_.ranks_run, len(few.ranks), len(few.outputs)) == (3, 8, 8, 8)
    assert (few.collectives, few.peak_reserved_bytes) == (
        all_.collectives,
        all_.peak_reserved_bytes,
    )
    assert few.step_seconds == pytest.approx(all_.step_seconds, rel=1e-3)


def test_a_call_takes_the_time_of_its_whole_group() -> None:
    def program() -> None:
        join_nccl()
        dist.all_gather_into_tensor(torch.empty(16384, 10**5), torch.empty(10**5))

    run = cluster(16384, network=(0, 1e9)).run(program)
    assert run.ranks_run == 5
    assert run.elapsed == pytest.approx(16383 * 4e5 / 1e9, rel=1e-3)


def test_a_straggler_runs_and_holds_up_all() -> None:
    usual, slowed = (
        cluster(512, network="ideal", stragglers=each).run(full_size.job, "ddp", 2048)
        for each in ({}, {300: 2.0})
    )
    assert usual.step_seconds
    assert slowed.step_seconds == pytest.approx(2 * usual.step_seconds, rel=0.01)


@pytest.mark.parametrize("guilty", [0, 511])
def test_a_stray_collective_on_the_first_or_the_last_rank_is_caught(guilty: int) -> None:
    def program(is_followed: bool) -> None:
        full_size.job("fsdp", 1024, steps=1)
        if dist.get_rank() == guilty:
            dist.all_reduce(torch.ones(1, device="cuda"))
        if is_followed:
            dist.barrier()

    line = r"[^\n]*\n[^\n]*dist.all_reduce\(torch.ones"
    with pytest.raises(Mismatch, match=f"rank {guilty} +calls all_reduce{line}"):
        cluster(512).run(program, is_followed=True)
    with pytest.raises(Deadlock, match=f"rank {guilty} +waits in all_reduce{line}"):
        cluster(512).run(program, is_followed=False)


@pytest.mark.parametrize("guilty, axis", [(0, 0), (511, 0), (511, 1), (0, 2)])
def test_a_stray_collective_on_a_line_of_a_mesh_is_caught(guilty: int, axis: int) -> None:
    def program() -> None:
        rank, _ = join_nccl()
        mesh = init_device_mesh("cuda", (8, 8, 8))
        if rank == guilty:
            dist.all_reduce(torch.ones(1), group=mesh.get_group(axis))
        dist.barrier()

    # If the group's communicator is there already, the host runs on into the barrier.
    behind = "(barrier.*\n.*\n +behind )?"
    with pytest.raises(Deadlock, match=f"rank {guilty} +waits in {behind}all_reduce"):
        cluster(512).run(program)
    assert "only one rank has run" in str(cluster(512, ranks_run=2).run(program)._details)


def test_a_number_on_the_cpu_that_a_twin_broadcasts_is_real_or_is_listed() -> None:
    def program() -> float:
        dist.init_process_group("gloo")
        number = torch.tensor(float(dist.get_rank()))
        dist.broadcast(number, 5)
        return number.item()

    assert cluster(128).run(program).outputs[0] == 5
    few = cluster(128, ranks_run=2).run(program)
    assert (few.outputs[0], list(few.unknown_reads.values())) == (1, ["1.0"])


@pytest.mark.parametrize("backend", ["nccl", "gloo"])
def test_twins_give_the_values_of_an_ordinary_rank(backend: str) -> None:
    def program() -> list[Any]:
        rank, size = join_nccl(backend=backend)
        own = 100 if rank == 0 else 7 if rank == size - 1 else 1
        total, mean, highest = (torch.tensor([float(own)]) for _ in range(3))
        dist.all_reduce(total)
        dist.all_reduce(mean, dist.ReduceOp.AVG)
        dist.all_reduce(highest, dist.ReduceOp.MAX)
        share, dealt = torch.tensor([0]), torch.empty(size, dtype=torch.int64)
        dist.reduce_scatter_tensor(share, torch.arange(size))
        dist.all_to_all_single(dealt, own * torch.arange(size))
        gathered: list[Any] = [None] * size
        dist.all_gather_object(gathered, str(own))
        scattered: list[Any] = [None]
        dist.scatter_object_list(scattered, list(range(size)), src=0)
        sums = [each.item() for each in (total, mean, highest)]
        return [*sums, share.item(), dealt.tolist(), gathered, scattered]

    values = [100, *[1] * 126, 7]
    assert cluster(128).run(program).outputs[127] == [
        *(233, 233 / 128, 100, 127 * 128),
        [127 * value for value in values],
        [str(value) for value in values],
        [127],
    ]


def test_the_root_of_a_broadcast_of_objects_is_made_to_run() -> None:
    def program() -> Any:
        rank, _ = join_nccl()
        group = init_device_mesh("cuda", (64, 8)).get_group(1)
        batch = [f"from {rank}"]
        dist.broadcast_object_list(batch, group=group, group_src=2)
        return batch[0]

    run = cluster(512).run(program)
    assert (run.outputs[0], run.outputs[511]) == ("from 2", "from 506")


@pytest.mark.parametrize("has_own_group", [True, False])
def test_all_stages_of_a_pipeline_run(has_own_group: bool) -> None:
    def program() -> int:
        rank, _ = join_nccl()
        group = init_device_mesh("cuda", (4, 128)).get_group(0) if has_own_group else None
        stages = torch.zeros((), dtype=torch.int64)
        if rank >= 128:
            dist.recv(stages, rank - 128, group)
        stages += 1
        if rank < 384:
            dist.send(stages, rank + 128, group)
        return int(stages)

    run = cluster(512).run(program)
    assert (run.outputs[0], run.outputs[511], run.ranks_run % 4) == (1, 4, 0)


def test_a_ring_of_too_many_ranks_takes_its_time_without_values() -> None:
    def program() -> float:
        rank, size = join_nccl()
        dist.barrier()
        sent, received = torch.empty(2, 10**8)
        ring = [P2POp(dist.isend, sent, (rank + 1) % size)]
        ring.append(P2POp(dist.irecv, received, (rank - 1) % size))
        for work in dist.batch_isend_irecv(ring):
            work.wait()
        return received[0].item()

    run = cluster(512, network=(0, 1e9)).run(program)
    assert run.ranks_run == 5 and 0.4 <= run.elapsed < 1.3 and run.outputs[0] == 1.0


def test_a_distributed_checkpoint_is_saved_and_loaded(tmp_path: Path) -> None:
    def program() -> None:
        model, _ = full_size.train("fsdp", 1024, steps=1)
        dcp.save(model.state_dict(), checkpoint_id=tmp_path)
        dcp.load(model.state_dict(), checkpoint_id=tmp_path)

    assert cluster(128).run(program).ranks_run == 5


def test_a_failure_says_that_there_were_twins() -> None:
    def program() -> None:
        join_nccl()
        dist.TCPStore("localhost", 1234).get("from rank 77")

    with pytest.raises(Deadlock, match="Of 512 ranks, 5 ran"):
        cluster(512).run(program)
