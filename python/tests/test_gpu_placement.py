"""Mistakes of placement and memory fail with their lines, and their mended twins pass."""

import os
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pytest
import torch
import torch.distributed as dist
from programs.common import join
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import trainyard_torch as trainyard
from trainyard_torch import CheckFailed, Cluster, RankFailed


def start(backend: str = "nccl") -> int:
    index = int(os.environ["LOCAL_RANK"])
    torch.cuda.set_device(index)
    join(backend)
    return index


def step(model: Any) -> None:
    model(torch.ones(2, 4, device="cuda")).sum().backward()


def loads_onto_the_first_gpu(is_mended: bool, backend: str = "nccl") -> None:
    start(backend)
    model, file = (
        DistributedDataParallel(nn.Linear(4, 1).cuda()),
        os.environ["TRAINYARD_DIR"] + "/f",
    )
    if dist.get_rank() == 0:
        torch.save(model.state_dict(), file)
    dist.barrier()
    model.load_state_dict(torch.load(file, map_location="cuda" if is_mended else None))
    step(model)


def loads_onto_the_first_gpu_under_gloo(is_mended: bool) -> None:
    loads_onto_the_first_gpu(is_mended, "gloo")


def moves_before_it_chooses(is_mended: bool) -> None:
    table = torch.ones(8) if is_mended else torch.ones(8).cuda()
    start()
    dist.all_reduce(table.cuda())


def names_gpu_0_and_makes_no_call(is_mended: bool) -> None:
    index = start()
    if index == 1:
        torch.zeros(1, device=index if is_mended else 0)


def prefetches_in_a_thread(is_mended: bool) -> None:
    index = start()
    model = DistributedDataParallel(nn.Linear(4, 1).cuda())
    with ThreadPoolExecutor() as pool:
        batch = pool.submit(lambda: torch.ones(4).cuda(index if is_mended else None)).result()
    model(batch.to(index)).sum().backward()


def gathers_tensors_as_objects(is_mended: bool) -> None:
    start()
    loss = torch.ones(1, device="cuda")
    dist.all_gather_object([None, None], loss.cpu() if is_mended else loss)


def takes_the_global_rank_for_a_gpu(is_mended: bool) -> None:
    torch.cuda.set_device(int(os.environ["LOCAL_RANK" if is_mended else "RANK"]))


def has_a_mask_that_is_no_buffer(is_mended: bool) -> None:
    start()
    model = nn.Linear(4, 4)
    model.mask = nn.Buffer(torch.ones(4)) if is_mended else torch.ones(4)
    model.register_forward_hook(lambda module, _, output: output * module.mask)
    step(DistributedDataParallel(model.cuda()))


def loads_the_optimizer_before_it_moves(is_mended: bool) -> None:
    start()
    model = nn.Linear(4, 1)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(4)).backward()
    optimizer.step()
    step(model.cuda())
    if is_mended:
        optimizer.load_state_dict(optimizer.state_dict())
    optimizer.step()  # The moments are on the CPU.


def keeps_the_graphs_of_its_losses(is_mended: bool) -> None:
    start()
    model, losses = nn.Linear(4, 4).cuda(), []
    for _ in range(40):
        loss = model(torch.ones(2000, 4, device="cuda")).tanh().sum()
        losses.append(loss.detach() if is_mended else loss)


def skips_alone_when_memory_is_short(is_mended: bool) -> None:
    rank = start()
    model = DistributedDataParallel(nn.Linear(4, 64).cuda())
    for rows in (10, 10_000 if rank else 10):
        try:
            loss = model(torch.ones(rows, 4, device="cuda")).sum()
        except torch.OutOfMemoryError:
            loss = None
        skips = torch.tensor(int(loss is None), device="cuda")
        if is_mended:
            dist.all_reduce(skips)
        if loss is not None and not skips:
            loss.backward()
    dist.barrier()


def asks_before_it_hides(is_mended: bool) -> None:
    assert torch.cuda.device_count() if is_mended else torch.cuda.is_available()
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ["LOCAL_RANK"]
    dist.init_process_group("nccl", device_id=torch.device(0))


def waits_for_the_first_gpu(is_mended: bool) -> None:
    index, _ = join("nccl")
    dist.all_reduce(torch.ones(1, device=index))
    torch.cuda.synchronize(index if is_mended else None)


def finds_a_free_port_on_each_rank(is_mended: bool) -> None:
    os.environ["MASTER_PORT"] = "1234" + ("0" if is_mended else os.environ["RANK"])
    dist.init_process_group("gloo")


OTHER_GPU = "rank 1 works on cuda:1, and has put memory on cuda:0, the GPU of rank 0"
MISTAKES: list[tuple[Callable[[bool], None], type[Exception], str, str]] = [
    (loads_onto_the_first_gpu, CheckFailed, OTHER_GPU, "torch.load(file"),
    (loads_onto_the_first_gpu_under_gloo, CheckFailed, OTHER_GPU, "torch.load(file"),
    (moves_before_it_chooses, CheckFailed, OTHER_GPU, "torch.ones(8).cuda()"),
    (names_gpu_0_and_makes_no_call, CheckFailed, OTHER_GPU, "torch.zeros(1, device"),
    (prefetches_in_a_thread, CheckFailed, OTHER_GPU, "torch.ones(4).cuda(index"),
    (gathers_tensors_as_objects, CheckFailed, "has put memory on", "dist.all_gather_object("),
    (waits_for_the_first_gpu, CheckFailed, OTHER_GPU, "torch.cuda.synchronize("),
    (asks_before_it_hides, RankFailed, "Duplicate GPU.*too late", "device_id="),
    (finds_a_free_port_on_each_rank, RankFailed, "port 12341, and rank 0 has 12340", '("gloo")'),
    (has_a_mask_that_is_no_buffer, RankFailed, "cuda:0 and cpu|cuda:1 and cpu", "* module.mask"),
    (loads_the_optimizer_before_it_moves, RankFailed, "same device", "# The moments"),
    (keeps_the_graphs_of_its_losses, RankFailed, "CUDA out of memory", ".tanh().sum()"),
    (skips_alone_when_memory_is_short, trainyard.Mismatch, "disagree", "loss.backward()"),
]


@pytest.mark.parametrize(("program", "error", "words", "line"), MISTAKES)
def test_a_mistake_fails_with_its_line_and_its_twin_passes(
    program: Callable[[bool], None], error: type[Exception], words: str, line: str
) -> None:
    cluster = Cluster(2, gpu_memory="1MB", allow=["nothing-tested"])
    with pytest.raises(error) as caught:
        cluster.run(program, False)
    assert re.search(words, str(caught.value)) and line in str(caught.value)
    cluster.run(program, True)


def test_a_second_node_lacks_the_gpu_of_a_global_rank() -> None:
    cluster = Cluster(2, ranks_per_node=1, allow=["nothing-tested"])
    with pytest.raises(RankFailed, match="(?s)rank 1.*set_device.*invalid device ordinal"):
        cluster.run(takes_the_global_rank_for_a_gpu, False)
    cluster.run(takes_the_global_rank_for_a_gpu, True)


def test_groups_that_only_their_members_make_need_names_of_their_own() -> None:
    def program(is_mended: bool) -> None:
        first = start("gloo") // 2 * 2
        pair = dist.new_group([first, first + 1], use_local_synchronization=is_mended)
        dist.all_reduce(torch.ones(1, device="cuda"), group=pair)

    with pytest.raises(RankFailed, match=r"(?s)dist.new_group.*group '1'.*mix up"):
        Cluster(4).run(program, False)
    Cluster(4).run(program, True)


def test_the_check_gives_its_name_and_can_be_allowed() -> None:
    with pytest.raises(CheckFailed, match="other-gpu") as caught:
        Cluster(2, fake_cuda=True).run(moves_before_it_chooses, False)
    assert caught.value.check == "other-gpu"
    Cluster(2, fake_cuda=True, allow=["other-gpu"]).run(moves_before_it_chooses, False)


def test_a_rank_may_spread_its_model_over_gpus_that_nobody_else_has() -> None:
    def program() -> None:
        first = 2 * int(os.environ["LOCAL_RANK"])
        second = first + 1
        torch.cuda.set_device(first)
        dist.init_process_group("nccl", device_id=torch.device(first))
        lower, upper = nn.Linear(4, 4).to(first), nn.Linear(4, 1).to(second)
        upper(lower(torch.ones(4, device=first)).to(second)).backward()
        dist.all_reduce(lower.weight.grad)

    Cluster(2, fake_cuda=True, gpus_per_node=4).run(program)


def test_ranks_that_each_see_one_gpu_do_not_collide() -> None:
    def program() -> None:
        os.environ["CUDA_VISIBLE_DEVICES"] = os.environ["LOCAL_RANK"]
        join("nccl")
        step(DistributedDataParallel(nn.Linear(4, 1).cuda()))

    Cluster(2, fake_cuda=True).run(program)


def test_ranks_may_share_a_gpu_under_gloo() -> None:
    def program() -> None:
        torch.cuda.set_device(0)
        join("gloo")
        step(DistributedDataParallel(nn.Linear(4, 1).cuda()))

    Cluster(2, fake_cuda=True).run(program)
