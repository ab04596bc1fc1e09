"""A program written for GPUs gives what its twin for the processor gives."""

import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pytest
import torch
import torch.distributed as dist
from programs import training
from programs.common import WIDTH, join, network, own, parameters, sgd, train
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from trainyard_torch import Cluster, RankFailed


def on_gpus() -> Any:
    rank = int(os.environ["LOCAL_RANK"])
    assert torch.cuda.is_available() and torch.cuda.device_count() == 2
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl", device_id=torch.device(f"cuda:{rank}"))
    model = DistributedDataParallel(network().to(rank), [rank], output_device=rank)
    compiled = torch.compile(model)
    train(lambda batch: compiled(batch.cuda(non_blocking=True)), sgd(model), rank, steps=4)
    dist.barrier(device_ids=[torch.cuda.current_device()])
    return parameters(model)


def test_ddp_gives_the_processors_bits() -> None:
    expected = Cluster(2).run(training.ddp).outputs
    found = Cluster(2, fake_cuda=True).run(on_gpus).outputs
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    if not torch.cuda.is_available():
        with pytest.raises(RankFailed):
            Cluster(2).run(on_gpus)


def test_every_way_to_name_a_gpu_means_the_processor() -> None:
    outside = torch.device("cuda", 1)

    def program() -> None:
        one, file = torch.ones(1), os.environ["TRAINYARD_DIR"] + "/file"
        torch.save(one, file)
        made = []
        for device in (0, "cuda", "cuda:1", outside, torch.device(1), torch.device("cuda")):
            made += [one.to(device), one.to(device=device), one.to(device, torch.half)]
            made += [torch.zeros(1, device=device), one.new_ones(1, device=device)]
            made += [nn.Linear(1, 1, device=device).weight, nn.Linear(1, 1).to(device).weight]
            made += [nn.Linear(1, 1).to(device=device).weight, nn.Linear(1, 1).cuda(device).weight]
            made += [torch.rand(1, generator=torch.Generator(device=device))]
            made += [torch.load(file, map_location=device)]
            with torch.cuda.device(device), torch.cuda.stream(torch.cuda.Stream()):
                made += [one.pin_memory(), torch.empty(1, pin_memory=True)]
        made += [next(iter(torch.utils.data.DataLoader(one, pin_memory=True)))]
        made += [ThreadPoolExecutor().submit(lambda: one.cuda()).result()]
        with outside:
            made += [torch.ones(1)]
        torch.set_default_device("cuda")
        made += [torch.ones(1)]
        assert {tensor.device.type for tensor in made} == {"cpu"}
        assert one.to("meta").is_meta and one.to(torch.int8).dtype == torch.int8
        assert isinstance(torch.default_generator, torch.Generator)

    Cluster(1, fake_cuda=True).run(program)


def test_mixed_precision_and_recomputation() -> None:
    def program() -> list[Any]:
        model, dtypes = network(1).cuda(), []
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        for scaler, autocast in [
            (torch.amp.GradScaler(init_scale=4), torch.autocast("cuda")),
            (torch.cuda.amp.GradScaler(4), torch.cuda.amp.autocast()),
            (torch.amp.GradScaler("cuda", 4), torch.autocast("cuda", torch.bfloat16)),
        ]:
            with autocast:
                output = checkpoint(lambda x: model(x.to(0)), own(2, WIDTH), use_reentrant=False)
            scaler.scale(output.float().mean()).backward()
            scaler.step(optimizer)
            scaler.update()
            dtypes.append((output.dtype, scaler.get_scale()))
        return dtypes

    (found,) = Cluster(1, fake_cuda=True).run(program).outputs
    assert found == [(torch.float16, 4), (torch.float16, 4), (torch.bfloat16, 4)]


def test_sharding_on_a_mesh_of_gpus() -> None:
    def program(device: str | None) -> Any:
        rank, size = join("nccl")
        model = fully_shard(network(1), mesh=device and init_device_mesh(device, (size,)))
        train(model, sgd(model), rank)
        return parameters(model)

    expected = Cluster(2).run(program, "cpu").outputs
    for device in ("cuda", None):
        found = Cluster(2, fake_cuda=True).run(program, device).outputs
        torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_the_first_fsdp_takes_a_gpu() -> None:
    def program(device: Any) -> Any:
        rank, _ = join("nccl")
        model = FullyShardedDataParallel(network(1), device_id=device)
        train(model, sgd(model), rank)
        return parameters(model)

    expected = Cluster(2).run(program, torch.device("cpu")).outputs
    torch.testing.assert_close(Cluster(2, fake_cuda=True).run(program, 0).outputs, expected)


def test_synchronize_lands_results() -> None:
    def program() -> float:
        join("nccl")
        dist.all_reduce(total := torch.ones(1, device="cuda"), async_op=True)
        torch.cuda.synchronize()
        return total.item()

    assert Cluster(2, fake_cuda=True).run(program).outputs == [2, 2]


def test_sync_batch_norm_equals_batch_norm_of_all_rows() -> None:
    torch.manual_seed(0)
    rows, weights = torch.randn(2, 6, 3, 4)

    def step(norm: Any, part: slice) -> list[Any]:
        output = norm(inputs := rows[part].clone().requires_grad_())
        (output * weights[part]).sum().backward()
        return [output.detach(), inputs.grad, norm.running_mean, norm.running_var]

    def program() -> list[Any]:
        rank, _ = join("nccl")
        model = nn.SyncBatchNorm.convert_sync_batchnorm(nn.BatchNorm1d(3)).cuda()
        DistributedDataParallel(model, device_ids=[rank])
        return step(model, slice(2, 6) if rank else slice(2))

    first, second = Cluster(2, fake_cuda=True).run(program).outputs
    found = [torch.cat([first[0], second[0]]), torch.cat([first[1], second[1]]), *second[2:]]
    torch.testing.assert_close(found, step(nn.BatchNorm1d(3), slice(6)))
