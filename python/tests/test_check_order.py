"""The checks `order` and `nothing-tested`."""

import os
import random
from http import HTTPStatus
from typing import Any

import numpy
import pytest
import torch
import torch.distributed as dist
from programs.common import WIDTH, join, join_nccl, network, on_gpu, sgd, train
from torch import Tensor, nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

from trainyard_torch import CheckFailed, Cluster
from trainyard_torch._host.checks.order import GroupOrder
from trainyard_torch._protocol import Call, GroupInfo


def total(tensor: Tensor) -> None:
    dist.all_reduce(tensor)


def in_branches(rank: int, loss: Tensor, accuracy: Tensor) -> None:
    if rank == 0:
        dist.all_reduce(loss)
        dist.all_reduce(accuracy)
    else:
        first = dist.all_reduce(accuracy, async_op=True)
        dist.all_reduce(loss, dist.ReduceOp.SUM)
        first.wait()


def through_a_helper(rank: int, loss: Tensor, accuracy: Tensor) -> None:
    for turn in range(2):
        if turn == rank:
            total(loss)
        else:
            total(accuracy)


def by_key(metrics: dict[str, Tensor]) -> None:
    for name in metrics:
        dist.all_reduce(metrics[name])


def as_new_tensors(metrics: dict[str, Tensor]) -> None:
    for name, value in metrics.items():
        summed = torch.tensor([value.item()])
        dist.all_reduce(summed)
        metrics[name] = summed


def in_a_comprehension(metrics: dict[str, Tensor]) -> object:
    reduce_mean: Any = total
    return {name: reduce_mean(value) for name, value in metrics.items()}


def reduces_dict(loop: Any, names: list[list[Any]]) -> None:
    loop({name: torch.ones(1) for name in names[dist.get_rank()]})


@pytest.mark.parametrize("loop", [by_key, as_new_tensors, in_a_comprehension])
def test_a_dict_that_is_reduced_in_different_orders(loop: Any) -> None:
    def program() -> None:
        join()
        reduces_dict(loop, [["loss", "top1"], ["top1", "loss"]])

    with pytest.raises(CheckFailed, match="(?s)for 'loss'.*for 'top1'.*sort the keys"):
        Cluster(2).run(program)


@pytest.mark.parametrize(
    "keys",
    [[0, 1], [0.5, 0.75], [("val", 1), ("val", 5)], list(HTTPStatus)[:2], list(numpy.arange(2))],
    ids=["integers", "floats", "tuples", "enums", "numpy"],
)
def test_keys_that_are_no_strings(keys: list[Any]) -> None:
    def program(other_order: list[Any]) -> None:
        join()
        reduces_dict(by_key, [keys, other_order])

    Cluster(2).run(program, keys)
    with pytest.raises(CheckFailed, match="sort the keys"):
        Cluster(2).run(program, keys[::-1])


def test_a_large_dict_that_one_rank_begins_elsewhere() -> None:
    classes = list(range(100))

    def program() -> None:
        join()
        reduces_dict(by_key, [classes, classes[1:] + classes[:1]])

    with pytest.raises(CheckFailed, match="and then 96 more") as failure:
        Cluster(2).run(program)
    assert len(str(failure.value).splitlines()) < 40


def test_a_key_that_the_loop_takes_apart() -> None:
    def loop(metrics: dict[tuple[str, int], Tensor]) -> None:
        for (_split, _top), value in metrics.items():
            dist.all_reduce(value)

    def program() -> None:
        join()
        reduces_dict(loop, [[("val", 1), ("val", 5)], [("val", 5), ("val", 1)]])

    with pytest.raises(CheckFailed, match=r"for \('val', 1\)"):
        Cluster(2).run(program)


def test_keys_that_are_addresses_may_come_in_any_order() -> None:
    things = [object(), object()]

    def program() -> None:
        join()
        for keys in (things, list(map(id, things))):
            reduces_dict(by_key, [keys, keys[::-1]])

    assert "order" in Cluster(2).run(program).checked


def test_keys_of_a_ranks_own_and_tasks_in_its_own_order_pass() -> None:
    def trains_on_tasks(batches: dict[str, Tensor]) -> None:
        for task, batch in batches.items():
            loss = len(task) * batch
            dist.all_reduce(loss)

    def program() -> None:
        join()
        reduces_dict(by_key, [["0/loss", "0/top1"], ["1/loss", "1/top1"]])
        reduces_dict(trains_on_tasks, [["en", "de"], ["de", "en"]])

    assert "order" in Cluster(2).run(program).checked


@pytest.mark.parametrize("bug", [in_branches, through_a_helper])
def test_two_reductions_in_opposite_order(bug: Any) -> None:
    def program() -> None:
        bug(join()[0], torch.ones(1), torch.ones(1))

    pattern = r"(?s)opposite order.*rank 0 .*\(loss.*\(accuracy.*rank 1 .*\(accuracy.*\(loss"
    with pytest.raises(CheckFailed, match=pattern) as failure:
        Cluster(2).run(program)
    assert failure.value.check == "order"
    Cluster(2, allow=["order"]).run(program)


def test_branches_in_one_order_and_turns_from_step_to_step_pass() -> None:
    def program() -> None:
        rank, _ = join()
        model = network(1)
        optimizer = sgd(model)
        for step in range(4):
            loss, nothing = torch.ones(1), torch.zeros(1)
            if step % 2 == rank:
                dist.all_reduce(loss)
                dist.broadcast(loss, rank)
            else:
                dist.all_reduce(nothing)
                dist.broadcast(nothing, 1 - rank)
            train(model, optimizer, 0, steps=1)

    assert "order" in Cluster(2).run(program).checked


def two_groups(backend: str, is_swapped: bool) -> None:
    rank, _ = join() if backend == "gloo" else join_nccl(binds_device=True)
    groups = [dist.new_group(), dist.new_group()]
    first = dist.all_reduce(torch.ones(1), group=groups[0], async_op=True)
    # On one rank the next call waits behind that one, and on the other it does not.
    if rank:
        first.wait()
    if rank and is_swapped:
        groups.reverse()
    works = [dist.all_reduce(torch.ones(1), group=group, async_op=True) for group in groups]
    for work in [first, *works]:
        work.wait()


def test_two_groups_in_opposite_order_fail_only_on_nccl() -> None:
    Cluster(2).run(two_groups, "gloo", is_swapped=True)
    assert "order" in Cluster(2).run(two_groups, "nccl", is_swapped=False).checked
    with pytest.raises(CheckFailed, match="(?s)NCCL groups in opposite order.* in two_groups"):
        Cluster(2).run(two_groups, "nccl", is_swapped=True)
    Cluster(2, allow=["order"]).run(two_groups, "nccl", is_swapped=True)


def can_run_one_at_a_time(queues: list[list[Any]]) -> bool:
    queues = [list(queue) for queue in queues]
    while heads := [queue[0] for queue in queues if queue]:
        ready = [c for c in heads if all(queues[r][0] == c for r in c.group.members)]
        if not ready:
            return False
        for rank in ready[0].group.members:
            queues[rank].pop(0)
    return True


def test_the_order_of_groups_fails_exactly_where_blocking_calls_would_hang() -> None:
    draw, verdicts = random.Random(0), []
    for _ in range(2000):
        groups = [
            GroupInfo(tuple(sorted(draw.sample(range(4), draw.choice([2, 2, 4])))), n, "", "nccl")
            for n in range(3)
        ]
        plan = [draw.choice(groups) for _ in range(6)]
        queues = []
        for rank in range(4):
            own = [group for group in plan if rank in group.members]
            if len(own) > 1 and draw.random() < 0.3:
                at = draw.randrange(len(own) - 1)
                own[at : at + 2] = own[at + 1], own[at]
            queues.append(
                [Call(0, "", "", group=g, number=own[:i].count(g)) for i, g in enumerate(own)]
            )
        turns = [rank for rank, queue in enumerate(queues) for _ in queue]
        draw.shuffle(turns)
        check, rest, has_passed = GroupOrder(set()), list(map(iter, queues)), True
        try:
            for rank in turns:
                check.note(rank, next(rest[rank]))
        except CheckFailed:
            has_passed = False
        assert has_passed == can_run_one_at_a_time(queues)
        verdicts.append(has_passed)
    assert 200 < sum(verdicts) < 1800


@pytest.mark.parametrize(
    "kind, names",
    [
        ("under a root", r"for experts\.0.*for experts\.1"),
        ("without a root", "for Linear\n.*for Linear #2"),
        ("first FSDP", r"for the unit of experts\.0\.weight.*experts\.1\.weight"),
    ],
)
def test_fsdp_pairs_the_shards_of_different_experts(kind: str, names: str) -> None:
    class Mixture(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            wrap = FullyShardedDataParallel if kind == "first FSDP" else fully_shard
            self.experts = nn.ModuleList(wrap(nn.Linear(WIDTH, WIDTH).cuda()) for _ in range(2))

        def forward(self, tokens: Tensor, chosen: list[int]) -> Tensor:
            return sum(self.experts[index](tokens) for index in chosen)

    def program() -> None:
        rank, _ = join()
        model: Any = Mixture()
        if kind != "without a root":
            model = (FullyShardedDataParallel if kind == "first FSDP" else fully_shard)(model)
        for chosen in ([0, 1], [rank]):
            model(torch.ones(1, WIDTH).cuda(), chosen).sum().backward()

    with pytest.raises(CheckFailed, match=f"(?s)FSDP pairs .*{names}.* empty batch") as failure:
        Cluster(2).run(on_gpu, program)
    assert failure.value.check == "order"


def trains_alone(joins: bool) -> float:
    if joins:
        join()
        dist.barrier(dist.new_subgroups(1)[0])
    model = network(1)
    train(model, sgd(model), 0)
    return 1.0


@pytest.mark.parametrize(
    "program", [lambda: trains_alone(True), lambda: trains_alone(False), print]
)
def test_ranks_without_a_call_between_them_have_tested_nothing(program: Any) -> None:
    with pytest.raises(CheckFailed, match="2 ranks have finished without one call") as failure:
        Cluster(2).run(program)
    assert failure.value.check == "nothing-tested"
    Cluster(2, allow=["nothing-tested"]).run(program)


def test_one_rank_a_plain_result_and_a_store_are_something() -> None:
    def uses_a_store() -> None:
        store = dist.TCPStore("localhost", 1234)
        store.set(os.environ["RANK"], "")
        store.wait(["0", "1"])

    Cluster(1).run(trains_alone, True)
    assert Cluster(2).run(lambda: os.environ["RANK"]).checked == ()
    assert Cluster(2).run(uses_a_store).checked == ("nothing-tested",)
