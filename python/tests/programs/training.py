"""PyTorch's ways to train on many ranks."""

import os
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed import pipelining
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

from .common import WIDTH, device, join, network, own, parameters, sgd, train


def _data_parallel(*hook: Any, bucket_cap_mb: float = 0.004, **options: Any) -> object:
    rank, _ = join()
    model = DistributedDataParallel(network(), bucket_cap_mb=bucket_cap_mb, **options)
    if hook:
        model.register_comm_hook(*hook)
    train(model, sgd(model), rank, steps=4)
    return parameters(model)


def ddp() -> object:
    return _data_parallel()


def ddp_with_unused_parameters() -> object:
    return _data_parallel(find_unused_parameters=True, gradient_as_bucket_view=True)


def ddp_with_static_graph() -> object:
    return _data_parallel(static_graph=True)


def ddp_with_compression() -> object:
    return _data_parallel(None, default_hooks.fp16_compress_hook)


def ddp_with_built_in_compression() -> object:
    rank, _ = join()
    model = DistributedDataParallel(network())
    model._register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS)
    train(model, sgd(model), rank)
    return parameters(model)


def ddp_with_power_sgd() -> object:
    """Its callbacks make further collectives. Those of several buckets would race on gloo."""
    state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2)
    return _data_parallel(state, powerSGD_hook.powerSGD_hook, bucket_cap_mb=25)


def ddp_with_uneven_batches() -> object:
    rank, _ = join()
    model = DistributedDataParallel(network())
    with model.join():
        train(model, sgd(model), rank, steps=1 + rank)
    return parameters(model)


def ddp_with_sparse_gradients() -> object:
    rank, _ = join()
    torch.manual_seed(0)
    model = DistributedDataParallel(nn.Embedding(9, 3, sparse=True))
    (model(torch.tensor([8, rank, 8])) * own(3)).sum().backward()
    return model.module.weight.grad.to_dense()


def ddp_with_loader_and_buffers() -> object:
    join()
    model = DistributedDataParallel(nn.Sequential(network(1), nn.BatchNorm1d(WIDTH)).to(device()))
    rows, optimizer = torch.randn(32, WIDTH), sgd(model)
    for batch in DataLoader(rows, 4, sampler=DistributedSampler(rows), num_workers=1):
        batch = batch.to(device())
        with model.no_sync():
            model(batch).abs().mean().backward()
        (model(batch) - batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return parameters(model), model.module[1].running_mean


def ddp_compiled() -> object:
    rank, _ = join()
    model = DistributedDataParallel(network(1))
    train(torch.compile(model, backend="eager"), sgd(model), rank)
    return parameters(model)


def zero() -> object:
    rank, _ = join()
    model = DistributedDataParallel(network())
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1, momentum=0.5)
    train(model, optimizer, rank)
    optimizer.consolidate_state_dict()
    return parameters(model), optimizer.state_dict()["state"] if rank == 0 else None


def first_fsdp() -> object:
    rank, _ = join()
    policy = ModuleWrapPolicy([nn.Linear])
    model = FullyShardedDataParallel(network(2), auto_wrap_policy=policy, device_id=device())
    train(model, torch.optim.AdamW(model.parameters()), rank)
    return parameters(model)


def _fully_sharded() -> Any:
    mesh, model = init_device_mesh(device().type, (dist.get_world_size(),)), network(2)
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    return model


def fsdp_with_checkpoints() -> object:
    rank, _ = join()
    folder = os.environ["TRAINYARD_DIR"]
    model = _fully_sharded()
    train(model, optimizer := sgd(model), rank)
    state = dict(zip(["model", "optimizer"], get_state_dict(model, optimizer), strict=True))
    dcp.save({"model": state["model"]}, checkpoint_id=f"{folder}/now")
    # It saves from the CPU, which NCCL cannot.
    group = dist.new_group(backend="gloo")
    later = {"optimizer": state["optimizer"]}
    dcp.async_save(later, checkpoint_id=f"{folder}/later", process_group=group).result()

    model = _fully_sharded()
    of_model, of_optimizer = get_state_dict(model, optimizer := sgd(model))
    dcp.load({"model": of_model}, checkpoint_id=f"{folder}/now")
    dcp.load({"optimizer": of_optimizer}, checkpoint_id=f"{folder}/later")
    set_state_dict(model, optimizer, model_state_dict=of_model, optim_state_dict=of_optimizer)
    train(model, optimizer, rank + 10)
    return parameters(model)


def tensor_parallel_and_sharded() -> object:
    _, size = join()
    mesh = init_device_mesh(device().type, (size // 2, 2), mesh_dim_names=("data", "tensor"))
    model = network(2)
    for block in model:
        parallelize_module(block, mesh["tensor"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    fully_shard(model, mesh=mesh["data"])
    train(model, sgd(model), mesh["data"].get_local_rank())
    return parameters(model)


def pipeline() -> object:
    rank, size = join()
    block = network(size)[rank]
    stage = pipelining.PipelineStage(block, rank, size, device())
    schedule = pipelining.Schedule1F1B(stage, size, loss_fn=nn.functional.mse_loss)
    inputs, targets = torch.randn(2, 2 * size, WIDTH).to(device())
    schedule.step(*[inputs] * (rank == 0), target=targets if rank == size - 1 else None)
    return [parameter.grad for parameter in block.parameters()]
