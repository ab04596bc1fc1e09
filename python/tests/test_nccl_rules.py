"""Correct programs for NCCL, and what it refuses. `test_diagnoses.py` has those that hang."""

import copy
import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from programs.common import WIDTH, join_nccl, network
from torch import Tensor
from torch.distributed import P2POp, ReduceOp, pipelining
from torch.distributed.device_mesh import init_device_mesh

from trainyard_torch import CheckFailed, Cluster, spend

# Without GPUs, tensors on the CPU stand in.
with_and_without_gpus = pytest.mark.parametrize("fake_cuda", [False, True])


def chained_calls() -> None:
    """A shard's sum is gathered, summed again and passed on, with one wait at the end."""
    rank, size = join_nccl()
    share, whole, passed = torch.zeros(2), torch.zeros(2 * size), torch.zeros(2 * size)
    apart = torch.ones(1)
    dist.all_reduce(apart, async_op=True)
    dist.reduce_scatter_tensor(share, torch.arange(2.0 * size) + rank, async_op=True)
    dist.all_gather_into_tensor(whole, share, async_op=True)
    dist.all_reduce(whole, async_op=True)
    ring = [
        P2POp(dist.isend, whole, (rank + 1) % size),
        P2POp(dist.irecv, passed, (rank - 1) % size),
    ]
    (work,) = dist.batch_isend_irecv(ring)
    spend(1)
    # On a GPU, to look would fail the check `in-flight`.
    assert passed.is_cuda or not passed.any()
    work.wait()
    expected = [size * (size * index + sum(range(size))) for index in range(2 * size)]
    assert passed.tolist() == whole.tolist() == expected and apart.item() == size


@with_and_without_gpus
def test_asynchronous_calls_chain(fake_cuda: bool) -> None:
    run = Cluster(3, fake_cuda=fake_cuda).run(chained_calls)
    assert (run.collectives, run.messages, run.backends) == (4, 3, ("nccl",))
    assert 1 <= run.elapsed < 1.001


def test_no_schedule_and_no_crash_breaks_a_chain() -> None:
    cluster = Cluster(2, fake_cuda=False)
    cluster.explore(3, chained_calls)
    assert Cluster(2, fake_cuda=False, crash=(1, 2)).run(chained_calls).restarts == 1


def test_a_communicator_runs_one_call_at_a_time() -> None:
    def program(backend: str) -> None:
        dist.init_process_group(backend)
        rank = dist.get_rank()
        works = [(dist.isend if rank else dist.irecv)(torch.ones(1), 1 - rank) for _ in range(3)]
        for work in works:
            work.wait()

    cluster = Cluster(2, network=(1, 1e12), fake_cuda=False)
    at_once, in_turn = [cluster.run(program, name).elapsed for name in ("gloo", "nccl")]
    assert in_turn == pytest.approx(3 * at_once)


@pytest.mark.parametrize("backend", ["nccl-legacy", "nccl-lazy"])
def test_a_pairs_messages_do_not_hold_up_the_groups_calls(backend: str) -> None:
    def program() -> None:
        rank, _ = join_nccl(backend=backend)
        # The first message makes the pair's communicator.
        (dist.send if rank else dist.recv)(torch.ones(1), 1 - rank)
        letter = torch.full((1,), 7.0 * rank)
        work = None if rank else dist.irecv(letter, 1)
        dist.barrier()
        (work or dist.isend(letter, 0)).wait()
        own = torch.zeros(1)
        to_itself = [P2POp(dist.isend, letter, rank), P2POp(dist.irecv, own, rank)]
        dist.batch_isend_irecv(to_itself)[0].wait()
        assert letter.item() == own.item() == 7
        with dist._coalescing_manager(device=own.device):
            dist.send(letter + rank, 1 - rank)
            dist.recv(own, 1 - rank)
        assert own.item() == 8 - rank

    Cluster(2, fake_cuda=True).run(program)


def test_messages_pair_by_their_order_and_other_tags_fail_a_check() -> None:
    def program() -> list[float]:
        rank, _ = join_nccl()
        letters = {tag: torch.full((1,), float(tag * rank)) for tag in (1, 2)}
        for tag in (1, 2) if rank else (2, 1):
            (dist.send if rank else dist.recv)(letters[tag], 1 - rank, tag=tag)
        return [letters[1].item(), letters[2].item()]

    line = program.__code__.co_firstlineno + 4
    with pytest.raises(CheckFailed, match=rf"(?s)tag=2.*py:{line} .*tag=1.*py:{line} ") as failure:
        Cluster(2, fake_cuda=False).run(program)
    assert failure.value.check == "tags"
    assert Cluster(2, fake_cuda=False, allow=["tags"]).run(program).outputs[0] == [2, 1]


def channels_last(*shape: int) -> Tensor:
    return torch.ones(shape).contiguous(memory_format=torch.channels_last)


ones = torch.ones
REFUSED: list[tuple[str, Callable[[], object]]] = [
    ("must be contiguous", lambda: dist.all_reduce(ones(2, 3).t())),
    ("must be contiguous", lambda: dist.broadcast(ones(4)[::2], 0)),
    ("must be contiguous", lambda: dist.all_gather([ones(2), ones(2)], ones(4)[::2])),
    ("must be contiguous", lambda: dist.all_gather_into_tensor(ones(8)[::2], ones(2))),
    ("non-overlapping and dense", lambda: dist.isend(ones(4)[::2], 1 - dist.get_rank())),
    ("would scramble", lambda: dist.reduce_scatter_tensor(ones(2), ones(8)[::2])),
    (
        "would scramble",
        lambda: dist.all_gather_into_tensor(ones(2, 2, 3, 3), channels_last(1, 2, 3, 3)),
    ),
    ("not supported for NCCL", lambda: dist.all_reduce(ones(1).short())),
    ("not supported for NCCL", lambda: dist.broadcast(ones(1).to(torch.uint32), 0)),
    ("not supported for NCCL", lambda: dist.isend(ones(1).short(), 1 - dist.get_rank())),
    ("BOR with NCCL", lambda: dist.all_reduce(ones(1).int(), ReduceOp.BOR)),
    ("sparse tensors", lambda: dist.all_reduce(ones(1, device="cpu").to_sparse())),
    ("recvAnysource", lambda: dist.recv(ones(1))),
    ("to self", lambda: dist.isend(ones(1), dist.get_rank())),
    ("GLOO", dist.monitored_barrier),
    ("trainyard does not", lambda: dist.all_reduce(ones(1).to(torch.float8_e5m2))),
]


@with_and_without_gpus
def test_types_and_layouts(fake_cuda: bool) -> None:
    def program() -> None:
        rank, _ = join_nccl()
        for phrase, call in REFUSED:
            with pytest.raises((RuntimeError, TypeError, ValueError), match=f"{phrase}|type cpu"):
                call()
        dist.all_reduce(large := torch.full((2,), 60000.0).half(), ReduceOp.AVG)
        assert large.tolist() == [60000] * 2
        dist.all_reduce(images := channels_last(2, 2, 3, 3))
        dist.all_gather_into_tensor(both := channels_last(4, 2, 3, 3), images)
        assert (both == 2).all()
        columns = torch.zeros(3, 2)
        dist.all_gather(list(columns.t()), torch.arange(3.0) + rank)
        assert columns.tolist() == [[0, 1], [1, 2], [2, 3]]
        turned = (torch.arange(6.0) * rank).view(2, 3).t()
        (dist.send if rank else dist.recv)(turned, 1 - rank)
        assert turned.tolist() == [[0, 3], [1, 4], [2, 5]]
        dist.broadcast(ones(2).to(torch.float8_e4m3fn), 0)

    Cluster(2, fake_cuda=fake_cuda).run(program)


@with_and_without_gpus
def test_options_and_checkpoints(fake_cuda: bool) -> None:
    def program() -> list[float]:
        rank, _ = join_nccl()
        options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
        options.config.max_ctas = 8
        group = dist.new_group(pg_options=copy.deepcopy(options))
        state = {f"of {rank}": torch.full((2,), rank + 1.0)}
        backend = group._get_backend(state[f"of {rank}"].device)
        assert (backend.name(), backend.options.config.max_ctas) == ("nccl", 8)
        assert backend.options._timeout == timedelta(minutes=10)
        dcp.save(state, checkpoint_id=os.environ["TRAINYARD_DIR"], process_group=group)
        state = {f"of {1 - rank}": torch.zeros(2)}
        dcp.load(state, checkpoint_id=os.environ["TRAINYARD_DIR"])
        return state[f"of {1 - rank}"].tolist()

    assert Cluster(2, fake_cuda=fake_cuda).run(program).outputs == [[2, 2], [1, 1]]


def pipelines(**options: Any) -> None:
    rank, size = join_nccl(**options)
    device = torch.get_default_device()
    for kind, each in [
        (pipelining.ScheduleGPipe, 1),
        (pipelining.Schedule1F1B, 1),
        (pipelining.ScheduleInterleaved1F1B, 2),
    ]:
        blocks, alone = network(each * size).to(device), network(each * size).to(device)
        inputs, targets = torch.randn(2, 4 * size, WIDTH)
        indices = range(rank, each * size, size)
        group = dist.new_group()
        stages = [
            pipelining.PipelineStage(blocks[index], index, each * size, device, group=group)
            for index in indices
        ]
        schedule = kind(stages if each > 1 else stages[0], 2 * size, torch.nn.functional.mse_loss)
        schedule.step(*[inputs] * (rank == 0), target=targets if rank == size - 1 else None)
        torch.nn.functional.mse_loss(alone(inputs), targets).backward()
        for index in indices:
            torch.testing.assert_close(blocks[index][0].weight.grad, alone[index][0].weight.grad)


@pytest.mark.parametrize("binds_device", [False, True])
def test_pytorchs_pipelines_keep_nccls_rules(binds_device: bool) -> None:
    Cluster(3, fake_cuda=True).run(pipelines, binds_device=binds_device)


def test_groups_are_split() -> None:
    def program() -> list[float]:
        rank, _ = join_nccl(binds_device=True)
        three = dist.split_group(split_ranks=[[0, 1, 3]])
        sums = []
        if rank != 2:
            for group in (three, dist.split_group(three, [[0, 2], [1]])):
                dist.all_reduce(total := torch.tensor([10.0**rank]), group=group)
                sums.append(total.item())
        else:
            assert not isinstance(three, dist.ProcessGroup)
        return sums

    def mesh() -> list[float]:
        rank, _ = join_nccl(binds_device=True)
        totals = torch.full((2,), 10.0**rank)
        for total, group in zip(
            totals, init_device_mesh("cuda", (2, 2)).get_all_groups(), strict=True
        ):
            dist.all_reduce(total, group=group)
        return totals.tolist()

    cluster = Cluster(4, fake_cuda=True)
    assert cluster.run(program).outputs == [[1011, 1001], [1011, 10], [], [1011, 1001]]
    assert cluster.run(mesh).outputs == [[101, 11], [1010, 11], [101, 1100], [1010, 1100]]


def test_the_device_of_a_tensor_chooses_the_backend() -> None:
    def program() -> None:
        rank, _ = join_nccl(binds_device=True)
        on_cpu = ones(1, device="cpu")
        with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
            dist.all_reduce(on_cpu)
        with pytest.raises(ValueError, match="same device"):
            dist.all_gather_into_tensor(ones(2), on_cpu)
        with pytest.raises(RuntimeError, match="cuda:2 but backend constrained to"):
            dist.all_reduce(ones(1, device="cuda:2"))
        with pytest.raises(RuntimeError, match="gloo cannot send a tensor that is on a GPU"):
            dist.send(ones(1), 1 - rank, dist.new_group(backend="gloo"))
        # Each backend of a group has an order of its own.
        both = dist.new_group(backend="cpu:gloo,cuda:nccl")
        tensors = [on_cpu, ones(3)]
        works = [
            dist.all_reduce(each, group=both, async_op=True) for each in tensors[:: 2 * rank - 1]
        ]
        torch.cuda.synchronize()
        assert [each.sum().item() for each in tensors] == [1, 6]
        for work in works:
            work.wait()
        assert on_cpu.item() == 2

    Cluster(2, fake_cuda=True, gpus_per_node=3).run(program)
