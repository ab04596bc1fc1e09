"""The checks `same-data` and `same-order`."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import pytest
import torch
import torch.distributed as dist
from programs.common import WIDTH, device, join, network, on_gpu, sgd
from torch import Tensor, nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from trainyard_torch import CheckFailed, Cluster

ROWS = torch.randn(48, WIDTH, generator=torch.Generator().manual_seed(0))


def fit(batches: Iterable[Tensor], model: Any = None, optimizer: Any = None) -> None:
    model = DDP(network(1)) if model is None else model
    optimizer = optimizer or sgd(model)
    for batch in batches:
        optimizer.zero_grad()
        model(batch.to(device())).square().mean().backward()
        optimizer.step()


def sharded(rows: Any = ROWS, workers: int = 0, **options: Any) -> Any:
    sampler = DistributedSampler(rows, **options)
    return DataLoader(rows, 4, sampler=sampler, num_workers=workers, persistent_workers=workers > 0)


def epochs(loader: Any, count: int = 2, sets_epoch: bool = True) -> Iterator[Tensor]:
    for epoch in range(count):
        if sets_epoch:
            loader.sampler.set_epoch(epoch)
        yield from loader


class Stream(IterableDataset[Any]):
    def __iter__(self) -> Iterator[Any]:
        return ({"text": "words", "row": row} for row in ROWS)


def has_no_sampler() -> None:
    fit(DataLoader(ROWS, 4))


def trains_one_step() -> None:
    fit(itertools.islice(DataLoader(ROWS, 4), 1))


def does_not_shard_its_stream() -> None:
    model = fully_shard(network(1))
    fit((batch["row"] for batch in DataLoader(Stream(), 4)), model)


def adds_noise_of_its_own() -> None:
    model = FullyShardedDataParallel(network(1))
    fit((batch + dist.get_rank() for batch in DataLoader(ROWS, 4, num_workers=1)), model)


def fit_by_hand(batches: Iterable[Tensor]) -> None:
    model = network(1)
    optimizer = sgd(model)
    for batch in batches:
        optimizer.zero_grad()
        model(batch.to(device())).square().mean().backward()
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad, dist.ReduceOp.AVG)
        optimizer.step()


def averages_by_hand() -> None:
    fit_by_hand(DataLoader(ROWS, 4))


def leaves_its_wrapper_in_eval_mode() -> None:
    model = FullyShardedDataParallel(network(1)).eval()
    model.module.train()
    fit((batch + dist.get_rank() for batch in DataLoader(ROWS, 4)), model)


def replays_a_graph() -> None:
    model = fully_shard(network(1))
    optimizer, static = sgd(model), torch.zeros(4, WIDTH).cuda()
    model(static).sum().backward()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        model(static).sum().backward()
    for batch in DataLoader(ROWS, 4):
        static.copy_(batch)
        graph.replay()
        optimizer.step()


def never_sets_the_epoch() -> None:
    fit(epochs(sharded(), sets_epoch=False))


def keeps_its_workers() -> None:
    fit(epochs(sharded(workers=1), sets_epoch=False))


def makes_a_new_sampler_and_cuts_epochs_short() -> None:
    fit(batch for _ in range(2) for batch in itertools.islice(sharded(), 3))


def has_no_loader() -> None:
    sampler = DistributedSampler(ROWS)
    fit(ROWS[index] for _ in range(2) for index in sampler)


BUGS = {
    **dict.fromkeys(
        [has_no_sampler, trains_one_step, does_not_shard_its_stream, adds_noise_of_its_own],
        "same-data",
    ),
    **dict.fromkeys([never_sets_the_epoch, keeps_its_workers, has_no_loader], "same-order"),
    **dict.fromkeys([averages_by_hand, replays_a_graph], "same-data"),
    leaves_its_wrapper_in_eval_mode: "same-data",
    makes_a_new_sampler_and_cuts_epochs_short: "same-order",
}


def run(*programs: Any, size: int = 2, **settings: Any) -> Any:
    def each() -> None:
        join()
        for program in programs:
            program()

    return Cluster(size, **settings).run(on_gpu, each)


@pytest.mark.parametrize("bug", BUGS)
def test_a_bug_fails_its_check_with_a_line(bug: Any) -> None:
    with pytest.raises(CheckFailed, match=bug.__name__) as failure:
        run(bug)
    assert failure.value.check == BUGS[bug]


def test_each_check_can_be_turned_off() -> None:
    passed = run(has_no_sampler, never_sets_the_epoch, allow=["same-data", "same-order"])
    assert not {"same-data", "same-order"} & set(passed.checked)


def test_two_nodes_that_shard_by_the_local_rank_have_the_same_data() -> None:
    with pytest.raises(CheckFailed, match="ranks (0 and 2|1 and 3) average their gradients"):
        run(lambda: fit(sharded(rank=dist.get_rank() % 2)), size=4, ranks_per_node=2)


def validates_and_peeks() -> None:
    model = DDP(network(1))
    optimizer, loader, validation = sgd(model), sharded(), sharded(ROWS[:24])
    for epoch in range(3):
        next(iter(loader))
        loader.sampler.set_epoch(epoch)
        fit(loader, model, optimizer)
        for batch in itertools.chain(validation, DataLoader(ROWS, 4)):
            with torch.no_grad():
                model(batch.to(device()))


def slices_a_global_batch() -> None:
    fit(batch.chunk(2)[dist.get_rank()] for batch in DataLoader(ROWS, 8))


def slices_and_averages_by_hand() -> None:
    fit_by_hand(batch.chunk(2)[dist.get_rank()] for batch in DataLoader(ROWS, 8))


def picks_one_of_each_pair_of_batches() -> None:
    batches = iter(DataLoader(ROWS, 4))
    fit(pair[dist.get_rank()] for pair in zip(batches, batches, strict=True))


def splits_the_sequence() -> None:
    fit(batch.chunk(2, 1)[dist.get_rank()] for batch in DataLoader(ROWS.view(-1, 2, WIDTH), 4))


def splits_the_sequence_inside_the_model() -> None:
    class Exchanging(nn.Linear):
        def forward(self, batch: Tensor) -> Tensor:
            part = batch.chunk(2)[dist.get_rank()]
            others = torch.empty_like(part)
            dist.all_to_all_single(others, part)
            return super().forward(part + others)

    fit(DataLoader(ROWS, 4), DDP(Exchanging(WIDTH, 1).cuda()))


def has_constant_data() -> None:
    fit(sharded(torch.ones_like(ROWS)))


def warms_up_and_then_trains_another_model() -> None:
    loader = sharded()
    fit(itertools.chain(itertools.islice(loader, 3), epochs(loader)))
    fit(epochs(loader))


def goes_through_shards_without_shuffling() -> None:
    fit(batch for shard in range(3) for batch in sharded(ROWS + shard))
    fit(epochs(sharded(shuffle=False), sets_epoch=False))


def goes_back_to_a_checkpoint() -> None:
    model = DDP(network(1))
    optimizer, loader = sgd(model), sharded()
    state = optimizer.state_dict()
    for _ in range(2):
        optimizer.load_state_dict(state)
        fit(loader, model, optimizer)


@pytest.mark.parametrize(
    "program",
    [
        validates_and_peeks,
        slices_a_global_batch,
        slices_and_averages_by_hand,
        picks_one_of_each_pair_of_batches,
        splits_the_sequence,
        splits_the_sequence_inside_the_model,
        has_constant_data,
        warms_up_and_then_trains_another_model,
        goes_through_shards_without_shuffling,
        goes_back_to_a_checkpoint,
    ],
)
def test_a_correct_program_passes(program: Any) -> None:
    assert "same-data" in run(program).checked


def test_ranks_that_share_a_batch_outside_their_data_parallel_group_pass() -> None:
    def program() -> None:
        group, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
        loader = sharded(num_replicas=2, rank=dist.get_rank() // 2)
        fit(epochs(loader), DDP(network(1), process_group=group))

    assert {"same-data", "same-order"} <= set(run(program, size=4).checked)


def test_an_ensemble_that_reduces_only_its_statistics_may_share_batches() -> None:
    def counted() -> Iterator[Tensor]:
        for batch in DataLoader(ROWS, 4):
            dist.all_reduce(batch.sum(0).cuda())
            yield batch

    assert "same-data" not in run(lambda: fit(counted(), network(1))).checked


def test_tensor_parallelism_alone_leaves_nothing_to_check() -> None:
    class Summing(nn.Linear):
        def forward(self, batch: Tensor) -> Tensor:
            dist.all_reduce(batch)
            return super().forward(batch)

    passed = run(lambda: fit(DataLoader(ROWS, 4), Summing(WIDTH, 1).cuda()))
    assert "same-data" not in passed.checked
