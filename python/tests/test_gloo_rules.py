"""On "gloo", a call is refused here if and only if the real gloo refuses or scrambles it."""

import itertools
import warnings
from collections.abc import Callable
from typing import Any

import gloo
import pytest
import torch
import torch.distributed as dist
from programs.common import join
from torch import Tensor

from trainyard_torch import Cluster

# It gives a tensor of the same values, in some dtype or layout.
Form = Callable[[Tensor], Tensor]


def values(rank: int, rows: int = 2) -> Tensor:
    return torch.arange(rows * 6.0).view(rows, 6) + 30 * rank


def with_gaps(tensor: Tensor) -> Tensor:
    return torch.zeros(len(tensor), 12)[:, ::2].copy_(tensor)


def by_columns(tensor: Tensor) -> Tensor:
    return tensor.t().contiguous().t()


FORMS: dict[str, Form] = {
    "float32": torch.clone,
    "int16": Tensor.short,
    "uint32": lambda tensor: tensor.to(torch.uint32),
    "complex64": Tensor.cfloat,
    "gaps": with_gaps,
    "by columns": by_columns,
}


def is_right(name: str, form: Form) -> bool:
    """Makes a call on 2 ranks, and says whether it has given the values that it should."""
    rank = dist.get_rank()
    own = form(values(rank))
    long = form(values(rank, 4))
    pair = [form(values(2)), form(values(3))]
    both = torch.cat([values(0), values(1)])
    total = values(0) + values(1)
    found, expected = [own], total
    if name == "all_reduce":
        dist.all_reduce(own)
    elif name == "all_reduce_coalesced":
        dist.all_reduce_coalesced([own])
    elif name == "reduce":
        dist.reduce(own, 0)
        found = [total] if rank else found
    elif name == "broadcast":
        dist.broadcast(own, 1)
        expected = values(1)
    elif name == "all_gather":
        dist.all_gather(pair, own)
        found, expected = pair, both
    elif name == "all_gather_into_tensor":
        dist.all_gather_into_tensor(long, own)
        found, expected = [long], both
    elif name == "reduce_scatter":
        dist.reduce_scatter(own, pair)
        expected = 2 * values(2 + rank)
    elif name == "reduce_scatter_tensor":
        dist.reduce_scatter_tensor(own, long)
        expected = (values(0, 4) + values(1, 4)).chunk(2)[rank]
    elif name == "gather":
        dist.gather(own, None if rank else pair, 0)
        found, expected = [both] if rank else pair, both
    elif name == "scatter":
        dist.scatter(own, pair if rank else None, 1)
        expected = values(2 + rank)
    elif name == "all_to_all_single":
        dist.all_to_all_single(pair[0], own)
        found, expected = pair[:1], both[rank::2]
    elif name == "all_to_all":
        dist.all_to_all(pair, [own, own])
        found, expected = pair, both
    else:
        (dist.send if rank else dist.recv)(own, 1 - rank)
        expected = values(1)
    return torch.equal(torch.cat([tensor.float() for tensor in found]), expected)


COLLECTIVES = (
    "all_reduce all_reduce_coalesced reduce broadcast all_gather all_gather_into_tensor "
    "reduce_scatter reduce_scatter_tensor gather scatter all_to_all_single all_to_all"
).split()

ones = torch.ones
OTHERS: dict[str, Callable[[int], object]] = {
    "AVG of integers": lambda _: dist.all_reduce(ones(2).int(), dist.ReduceOp.AVG),
    "PREMUL_SUM": lambda _: dist.all_reduce(ones(2), dist._make_nccl_premul_sum(0.5)),
    "float8": lambda _: dist.broadcast(ones(2).to(torch.float8_e4m3fn), 0),
    "uneven all_gather": lambda rank: dist.all_gather([ones(1), ones(2)], ones(rank + 1)),
    "all_gather into other shapes": lambda _: dist.all_gather(list(ones(2, 3, 1)), ones(3)),
    "all_gather into a stack": lambda _: dist.all_gather_into_tensor(ones(2, 3), ones(3)),
    "reduce_scatter of a stack": lambda _: dist.reduce_scatter_tensor(ones(3), ones(2, 3)),
    "uneven reduce_scatter": lambda rank: dist.reduce_scatter(ones(rank + 1), [ones(1), ones(2)]),
    "uneven all_to_all": lambda rank: dist.all_to_all([ones(rank + 1)] * 2, [ones(1), ones(2)]),
    "a send to oneself": lambda rank: dist.isend(ones(1), rank),
    "coalescing": lambda _: dist.group.WORLD._start_coalescing(torch.device("cpu")),
}


def outcomes() -> dict[str, bool]:
    """Whether each case works."""
    warnings.simplefilter("ignore")
    rank, _ = join()
    works = {}
    for name, form in itertools.product([*COLLECTIVES, "send"], FORMS):
        try:
            works[f"{name} of {form}"] = is_right(name, FORMS[form])
        except (RuntimeError, ValueError):
            works[f"{name} of {form}"] = False
    for name, call in OTHERS.items():
        try:
            call(rank)
            works[name] = True
        except (RuntimeError, ValueError):
            works[name] = False
    return works


def test_the_same_calls_work() -> None:
    def failing(outputs: list[dict[str, bool]]) -> set[str]:
        return {name for works in outputs for name in works if not works[name]}

    expected = failing(gloo.run(2, outcomes))
    assert {"all_reduce of gaps", "broadcast of int16", "uneven all_gather"} < expected
    assert not {"all_reduce of by columns", "all_gather of gaps", "send of int16"} & expected
    assert failing(Cluster(2, fake_cuda=False).run(outcomes).outputs) == expected


def test_results_land_as_on_gloo() -> None:
    def program() -> Any:
        rank, _ = join()
        total, share, large = ones(2), torch.zeros(2), torch.full((2,), 60000.0).half()
        works = [
            dist.all_reduce(total, async_op=True),
            dist.reduce_scatter_tensor(share, ones(4), async_op=True),
        ]
        # A receive holds up no collective.
        works += [] if rank else [dist.irecv(ones(1), 1)]
        dist.barrier()
        at_barrier = total.tolist(), share.tolist()
        works += [dist.isend(ones(1), 0)] if rank else []
        dist.group.WORLD.barrier(dist.BarrierOptions()).wait()
        assert not works[-1].is_completed()
        with pytest.raises(RuntimeError, match="getFuture not implemented"):
            works[-1].get_future()
        for work in works:
            work.wait()
        assert works[-1].is_completed()
        dist.all_reduce(large, dist.ReduceOp.AVG)
        return at_barrier, large.tolist()

    expected = [(([2, 2], [0, 0]), [torch.inf] * 2)] * 2
    assert Cluster(2, fake_cuda=False).run(program).outputs == gloo.run(2, program) == expected


def test_reduce_leaves_gloos_partial_sums_if_the_ranks_have_the_same_values() -> None:
    def program() -> list[Tensor]:
        join()
        found = []
        for root, length in itertools.product((0, 2), (1, 7, 13, 1001)):
            for op in ("SUM", "AVG", "PRODUCT", "MAX"):
                dist.reduce(tensor := torch.full((length,), 3.0), root, getattr(dist.ReduceOp, op))
                found.append(tensor)
        return found

    torch.testing.assert_close(Cluster(3).run(program).outputs, gloo.run(3, program))
