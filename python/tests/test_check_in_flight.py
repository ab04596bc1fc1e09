"""The check `in-flight`."""

from typing import Any

import pytest
import torch
import torch.distributed as dist
from programs.common import join, join_nccl, network, own, sgd
from torch.distributed import P2POp

from trainyard_torch import CheckFailed, Cluster, spend


def reuses_a_send_buffer(rank: int) -> list[float]:
    buffer, works, received = torch.zeros(1), [], []
    for number in range(3):
        if rank == 0:
            buffer.fill_(number)
            works.append(dist.isend(buffer, 1))
            spend(1)  # The message has arrived by then, but the rank cannot know that.
        else:
            dist.recv(buffer, 0)
            received.append(buffer.item())
    for work in works:
        work.wait()
    return received


def divides_too_early(rank: int) -> None:
    total = torch.ones(4)
    work = dist.all_reduce(total, async_op=True)
    total[1:3].div_(2)
    work.wait()


def writes_to_a_receive_buffer(rank: int) -> None:
    buffer = torch.zeros(4)
    if rank == 0:
        return dist.send(buffer, 1)
    work = dist.irecv(buffer, 0)
    buffer += 1
    work.wait()


def sends_and_receives_one_buffer(rank: int) -> None:
    buffer = torch.zeros(4)
    calls = [P2POp(dist.isend, buffer, 1 - rank), P2POp(dist.irecv, buffer, 1 - rank)]
    for work in dist.batch_isend_irecv(calls):
        work.wait()


def steps_before_the_gradients_have_come(rank: int) -> None:
    model = network(1).to(torch.get_default_device())
    model(torch.ones(16)).sum().backward()
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad, async_op=True)
    sgd(model).step()
    dist.barrier()


def never_waits(rank: int) -> None:
    dist.all_reduce(torch.ones(1), async_op=True)


def receives_what_nobody_sends(rank: int) -> None:
    dist.send(torch.ones(1), 1) if rank == 0 else dist.recv(torch.ones(1), 0)
    if rank == 1:
        dist.irecv(torch.ones(1), 0)


BUGS = {
    reuses_a_send_buffer: "rank 0 .*change.* during its isend",
    divides_too_early: r"change.* torch.float32\[4\] during its all_reduce #0",
    writes_to_a_receive_buffer: "rank 1 .*change.* during its irecv",
    sends_and_receives_one_buffer: "has given .* to .*recv .* during its .*send",
    steps_before_the_gradients_have_come: "reads .* during its all_reduce",
    never_waits: "has never waited for its all_reduce",
    receives_what_nobody_sends: "(?s)rank 1 has never waited for its irecv.*Nothing has come",
}


@pytest.mark.parametrize("backend", ["gloo", "nccl"])
@pytest.mark.parametrize("bug", BUGS)
def test_a_bug_fails_with_the_line_of_its_call(bug: Any, backend: str) -> None:
    def program() -> None:
        bug((join() if backend == "gloo" else join_nccl(binds_device=True))[0])

    with pytest.raises(CheckFailed, match=BUGS[bug]) as failure:
        Cluster(2).run(program)
    assert failure.value.check == "in-flight"
    assert f"in {bug.__name__}: " in str(failure.value)


def test_on_a_gpu_a_result_that_is_read_too_early_is_found_at_that_line() -> None:
    def program() -> None:
        join_nccl()
        loss = torch.ones(1)
        work = dist.all_reduce(loss, async_op=True)
        print(loss.item())
        work.wait()

    with pytest.raises(CheckFailed, match=r"(?s)reads .* now at .*print\(loss.item"):
        Cluster(2).run(program)


def test_with_the_check_off_a_buffer_is_read_at_the_call() -> None:
    run = Cluster(2, allow=["in-flight"]).run(lambda: reuses_a_send_buffer(join()[0]))
    assert run.outputs[1] == [0, 1, 2]


def uses_slices_of_one_buffer(rank: int) -> None:
    flat, works = torch.zeros(8), []
    for part in flat.chunk(4):
        part.fill_(1)
        works.append(dist.all_reduce(part, async_op=True))
    for work, part in zip(works, flat.chunk(4), strict=True):
        work.wait()
        part.div_(3)
    assert flat.eq(1).all()


def reads_what_it_sends(rank: int) -> None:
    buffer = torch.ones(4)
    if rank:
        return dist.recv(buffer, 0)
    works = [dist.isend(buffer, peer) for peer in (1, 2)]
    assert buffer.sum() == 4
    for work in works:
        work.wait()


def reuses_a_buffer_once_a_third_rank_has_heard(rank: int) -> None:
    buffer = torch.zeros(1)
    if rank == 0:
        work = dist.isend(buffer, 1)
        dist.recv(torch.zeros(1), 2)
        buffer += 1
        work.wait()
    else:
        dist.recv(buffer, rank - 1)
        dist.send(buffer, (rank + 1) % 3)


def lets_a_barrier_wait(rank: int) -> None:
    total = torch.ones(1)
    dist.all_reduce(total, async_op=True)
    dist.barrier()
    assert total.div_(3) == 1


def gathers_in_place_and_uses_a_future(rank: int) -> None:
    whole = torch.full((3,), float(rank))
    future = dist.all_gather_into_tensor(whole, whole[rank : rank + 1], async_op=True).get_future()
    assert future.then(lambda _: whole.add_(1)).wait().tolist() == [1, 2, 3]


@pytest.mark.parametrize("backend", ["gloo", "nccl-legacy"])
def test_correct_programs_pass(backend: str) -> None:
    def program() -> None:
        rank, _ = join() if backend == "gloo" else join_nccl(backend=backend)
        uses_slices_of_one_buffer(rank)
        reads_what_it_sends(rank)
        reuses_a_buffer_once_a_third_rank_has_heard(rank)
        lets_a_barrier_wait(rank)
        gathers_in_place_and_uses_a_future(rank)

    assert "in-flight" in Cluster(3).run(program).checked


def test_a_broadcast_tells_its_root_nothing_of_a_send() -> None:
    def program() -> None:
        rank, _ = join()
        buffer = own(1)
        work = dist.recv(buffer, 0) if rank else dist.isend(buffer, 1)
        dist.broadcast(torch.zeros(1), 0)
        if rank == 0:
            buffer += 1
            work.wait()

    with pytest.raises(CheckFailed, match="during its isend"):
        Cluster(2).run(program)
