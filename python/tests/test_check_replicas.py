"""The check `replicas`: each bug is named with its cause, and correct programs pass."""

import contextlib
import functools
import gc
from collections.abc import Callable
from typing import Any

import pytest
import torch
import torch.distributed as dist
from programs.common import WIDTH, device, join, network, on_gpu, own, sgd, train
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook as local_sgd
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import PostLocalSGDOptimizer, ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel as DDP

from trainyard_torch import CheckFailed, Cluster


def wrapped(**options: Any) -> tuple[Any, Any, int]:
    model = DDP(network(1), **options)
    return model, sgd(model), dist.get_rank()


def backward(model: Any) -> None:
    model(own(4, WIDTH)).square().mean().backward()


def goes_round_the_wrapper() -> None:
    model, optimizer, rank = wrapped()
    train(model, optimizer, rank, steps=2)
    train(model.module, optimizer, rank, steps=1)


def drops_the_wrapper() -> None:
    model = network(1)
    DDP(model)
    train(model, sgd(model), dist.get_rank())


def never_synchronises() -> None:
    model, optimizer, rank = wrapped()
    with model.no_sync():
        train(model, optimizer, rank)
    dist.all_reduce(torch.ones(1000, device=device()))


def loads_on_one_rank() -> None:
    model, _, rank = wrapped()
    model.module[0][0].requires_grad_(False)
    if rank == 0:
        nn.init.zeros_(model.module[0][0].bias)
    train(model, sgd(model.module[0][2]), rank, steps=1)


def unfreezes_later() -> None:
    inner = network(1)
    inner[0][2].requires_grad_(False)
    model = DDP(inner)
    inner.requires_grad_(True)
    train(model, sgd(model), dist.get_rank())


def schedules_on_one_rank() -> None:
    model, optimizer, rank = wrapped()
    train(model, optimizer, rank, steps=1)
    optimizer.param_groups[0]["lr"] /= 1 + rank
    train(model, optimizer, rank, steps=1)


def skips_a_step() -> None:
    model, optimizer, rank = wrapped()
    for step in range(3):
        backward(model)
        if (step, rank) != (1, 1):
            optimizer.step()


def scales_by_its_own_count() -> None:
    model, optimizer, rank = wrapped()
    backward(model)
    model.module[0][2].bias.grad /= 3 + rank
    optimizer.step()


def reduces_a_copy() -> None:
    def hook(_: None, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        work = dist.all_reduce(bucket.buffer().clone(), async_op=True)
        return work.get_future().then(lambda _: bucket.buffer())

    model, optimizer, rank = wrapped()
    model.register_comm_hook(None, hook)
    train(model, optimizer, rank)


def hybrid(seed: int = 0) -> Any:
    mesh = init_device_mesh("cuda", (2, 1), mesh_dim_names=("replicate", "shard"))
    torch.manual_seed(seed)
    return fully_shard(nn.Sequential(nn.Linear(WIDTH, WIDTH)), mesh=mesh)


def seeds_replicas_apart() -> None:
    model = hybrid(dist.get_rank())
    train(model, sgd(model), dist.get_rank())


def changes_a_replicated_gradient() -> None:
    model = hybrid()
    optimizer = sgd(model)
    backward(model)
    model[0].bias.grad.to_local().add_(dist.get_rank())
    optimizer.step()


def replaces_a_layer() -> None:
    model, _, rank = wrapped(find_unused_parameters=True)
    model.module[0][2] = nn.Linear(2 * WIDTH, WIDTH).cuda()
    train(model, sgd(model), rank, steps=1)


def with_master_weights(synchronises: bool = True) -> None:
    model = DDP(network(1))
    masters = {each: each.detach().double() for each in reversed(list(model.parameters()))}
    optimizer = torch.optim.SGD(masters.values(), lr=0.1)
    for _ in range(2):
        model.zero_grad()
        backward(model if synchronises else model.module)
        for parameter, master in masters.items():
            master.grad = parameter.grad.double()
        optimizer.step()
        for parameter, master in masters.items():
            parameter.data.copy_(master)


def steps_copies_of_gradients_of_its_own() -> None:
    with_master_weights(synchronises=False)


def by_hand(model: Any, optimizer: Any, averages: bool = True) -> None:
    model.zero_grad()
    backward(model)
    for parameter in model.parameters() if averages else ():
        dist.all_reduce(parameter.grad.data)
    optimizer.step()


def does_not_broadcast_by_hand() -> None:
    model = network(1)
    nn.init.constant_(model[0][2].bias, dist.get_rank())
    by_hand(model, sgd(model))


def schedules_by_hand_on_one_rank() -> None:
    model = network(1)
    optimizer = sgd(model)
    for _ in range(2):
        by_hand(model, optimizer)
        optimizer.param_groups[0]["lr"] /= 1 + dist.get_rank()


BUGS = {
    replaces_a_layer: "0.2.weight and 1 more .* replaced",
    steps_copies_of_gradients_of_its_own: "after step 1, .* went round",
    does_not_broadcast_by_hand: "before step 1, the parameter 0.2.bias .* Broadcast",
    schedules_by_hand_on_one_rank: "after step 2, .* rates differ",
    goes_round_the_wrapper: "after step 3, the parameter 0.0.weight and 3 more .* went round",
    drops_the_wrapper: "after step 1, .* went round",
    never_synchronises: "after step 1, .* Synchronising was left off",
    loads_on_one_rank: "before step 1, the parameter 0.0.bias differs .* starting weights",
    unfreezes_later: "0.2.weight and 1 more .* unfrozen after",
    schedules_on_one_rank: r"after step 2, .* rates differ: \[0.05\] and \[0.025\]",
    skips_a_step: "after step 2, .* skipped a step",
    scales_by_its_own_count: "0.2.bias differs .* changing gradients",
    reduces_a_copy: "communication hook",
    seeds_replicas_apart: "before step 1, the parameter 0.weight .* one seed",
    changes_a_replicated_gradient: "after step 1, the parameter 0.bias differs .* Replicate",
}


def joined(*programs: Callable[[], object]) -> None:
    join()
    for program in programs:
        program()


@pytest.mark.parametrize("bug", BUGS)
def test_a_bug_is_named_with_its_step_its_parameter_and_its_cause(bug: Any) -> None:
    with pytest.raises(CheckFailed, match="(?s)" + BUGS[bug].replace(" .* ", ".*")) as failure:
        Cluster(2).run(on_gpu, lambda: joined(bug))
    assert failure.value.check == "replicas"
    assert f"in {bug.__name__}: " in str(failure.value)


def test_the_last_of_many_ranks_is_compared_and_the_check_can_be_turned_off() -> None:
    def program() -> None:
        join()
        model, optimizer, rank = wrapped()
        train(model, optimizer, rank, steps=1)
        if rank == 4:
            optimizer.state.clear()
        train(model, optimizer, rank, steps=1)

    with pytest.raises(CheckFailed, match="after step 2, .* and 4"):
        Cluster(5).run(program)
    assert "replicas" not in Cluster(5, allow=["replicas"]).run(program).checked


def local_sgd_by_pytorchs_hook() -> None:
    model, optimizer, rank = wrapped()
    alone, _ = dist.new_subgroups(1)
    state = local_sgd.PostLocalSGDState(None, alone, start_localSGD_iter=1)
    model.register_comm_hook(state, local_sgd.post_localSGD_hook)
    train(model, PostLocalSGDOptimizer(optimizer, PeriodicModelAverager(9, 9)), rank)


def local_sgd_by_hand() -> None:
    model, optimizer, rank = wrapped()
    with model.no_sync():
        train(model, optimizer, rank)
        for parameter in model.parameters():
            dist.all_reduce(parameter.data, dist.ReduceOp.AVG)
        train(model, optimizer, rank, steps=2)


def diloco_in_a_hook_of_the_optimizer() -> None:
    model, inner, rank = wrapped()
    outer_weights = [each.detach().clone() for each in model.parameters()]
    outer = torch.optim.SGD(outer_weights, lr=0.7, momentum=0.9)
    steps: list[None] = []

    @torch.no_grad()
    def every_second_step(*_: object) -> None:
        steps.append(None)
        if len(steps) % 2:
            return
        for weight, parameter in zip(outer_weights, model.parameters(), strict=True):
            weight.grad = weight - parameter
            dist.all_reduce(weight.grad, dist.ReduceOp.AVG)
        outer.step()
        for weight, parameter in zip(outer_weights, model.parameters(), strict=True):
            parameter.copy_(weight)

    inner.register_step_post_hook(every_second_step)
    with model.no_sync():
        train(model, inner, rank, steps=5)


def overflows() -> None:
    model, optimizer, rank = wrapped()
    scaler = torch.amp.GradScaler()
    for step in range(3):
        optimizer.zero_grad()
        loss = model(own(4, WIDTH)).mean() * (torch.inf if (step, rank) == (1, 1) else 1)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()


def joins_in_each_epoch() -> None:
    model, optimizer, rank = wrapped()
    for epoch in range(3):
        with model.join():
            train(model, optimizer, rank, steps=1 + (rank + epoch) % 2)


def ignores_a_parameter() -> None:
    inner = network(1)
    DDP._set_params_and_buffers_to_ignore_for_model(inner, ["0.2.bias"])
    train(DDP(inner), sgd(inner), dist.get_rank())


def zero() -> None:
    model = DDP(network(1))
    train(model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam), dist.get_rank())


def zero_by_hand() -> None:
    model, optimizer, rank = wrapped()
    for _ in range(2):
        backward(model)
        for index, parameter in enumerate(model.parameters()):
            parameter.grad = parameter.grad if index % 2 == rank else None
        optimizer.step()
        for index, parameter in enumerate(model.parameters()):
            dist.broadcast(parameter.data, index % 2)


def accumulates_and_changes_its_copy_at_the_end() -> None:
    model, optimizer, rank = wrapped()
    for part in range(4):
        with model.no_sync() if part % 2 == 0 else contextlib.nullcontext():
            backward(model)
        if part % 2:
            optimizer.step()
    dist.barrier()
    nn.init.constant_(model.module[0][0].weight, rank)


def goes_on_alone_after_ddp() -> None:
    model, optimizer, rank = wrapped()
    train(model, optimizer, rank)
    model = model.module
    gc.collect()
    train(model, optimizer, rank)


def stops_averaging_by_hand() -> None:
    model = network(1)
    optimizer = sgd(model)
    for averages in (True, False, True):
        by_hand(model, optimizer, averages)


def hybrid_sharding() -> None:
    model = hybrid()
    train(model, sgd(model), dist.get_rank())


def test_correct_programs_pass() -> None:
    programs = [local_sgd_by_pytorchs_hook, local_sgd_by_hand, diloco_in_a_hook_of_the_optimizer]
    programs += [overflows, joins_in_each_epoch, ignores_a_parameter, zero, zero_by_hand]
    programs += [accumulates_and_changes_its_copy_at_the_end, goes_on_alone_after_ddp]
    programs += [with_master_weights, stops_averaging_by_hand]
    for program in [*programs, hybrid_sharding]:
        run = Cluster(2).run(on_gpu, functools.partial(joined, program))
        assert "replicas" in run.checked or program is local_sgd_by_pytorchs_hook, program


def test_ranks_may_step_different_parameters_of_one_name() -> None:
    def program() -> None:
        torch.manual_seed(0)
        layers = [nn.Linear(WIDTH, WIDTH) for _ in range(2)]
        layers[1](layers[0](own(WIDTH))).sum().backward()
        for layer in layers:
            dist.all_reduce(layer.weight.grad)
        sgd(layers[dist.get_rank()]).step()

    assert Cluster(2).run(joined, program).steps == 1


def test_a_wrapper_may_be_collected_at_another_time_on_each_rank() -> None:
    def program() -> None:
        earlier, model = [DDP(network(1))], hybrid()
        optimizer = sgd(model)
        for step in range(4):
            train(model, optimizer, dist.get_rank(), steps=1)
            if step == dist.get_rank():
                earlier.clear()
                gc.collect()

    assert "replicas" in Cluster(2).run(on_gpu, lambda: joined(program)).checked


def test_the_check_keeps_no_memory_and_lets_a_model_move() -> None:
    def program() -> None:
        model = hybrid()
        train(model, sgd(model), dist.get_rank())
        model.cpu()
        before = torch.cuda.memory_allocated()
        model, optimizer, rank = wrapped()
        train(model, optimizer, rank)
        del model, optimizer
        gc.collect()
        assert torch.cuda.memory_allocated() <= before

    Cluster(2).run(on_gpu, lambda: joined(program))
