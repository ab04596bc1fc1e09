"""Training on the simulated GPUs gives what it gives on the CPU and real gloo."""

import os
from collections.abc import Callable
from typing import Any

import gloo
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from programs import training
from programs.common import device, join, network, on_gpu, parameters, programs_of, sgd, train
from torch import nn
from torch.distributed import fsdp, tensor
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.nn.parallel import DistributedDataParallel

from trainyard_torch import Cluster

# NCCL takes no sparse tensors.
PROGRAMS = [p for p in programs_of(training) if p is not training.ddp_with_sparse_gradients]


@pytest.mark.parametrize("program", PROGRAMS)
def test_two_gpus_give_gloos_bits(program: Callable[[], object]) -> None:
    found = Cluster(2, fake_cuda=True, wall_limit=300).run(on_gpu, program).outputs
    for ours, theirs in zip(found, gloo.run(2, program), strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_ddp_moves_its_inputs_without_set_device() -> None:
    def program() -> Any:
        rank = int(os.environ["LOCAL_RANK"])
        dist.init_process_group("nccl", device_id=torch.device(f"cuda:{rank}"))
        model = DistributedDataParallel(network().to(rank), [rank], output_device=rank)
        compiled = torch.compile(model)
        train(lambda batch: compiled(batch).cpu(), sgd(model), rank, steps=4)
        dist.barrier(device_ids=[rank])
        return parameters(model)

    expected = Cluster(2, fake_cuda=False).run(training.ddp).outputs
    found = Cluster(2, fake_cuda=True).run(program).outputs
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_a_mesh_chooses_the_gpu_and_fsdp_shards_its_memory() -> None:
    def program() -> None:
        rank, _ = join("nccl")
        model = network(4)
        whole = sum(parameter.nbytes for parameter in model.parameters())
        policy = fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32)
        for module in (*model, model):
            fsdp.fully_shard(module, mp_policy=policy)
        assert {parameter.device for parameter in model.parameters()} == {torch.device(rank)}
        assert torch.cuda.memory_allocated() < whole
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        train(lambda batch: model(batch.cuda()).cpu(), optimizer, rank)
        assert nn.utils.clip_grad_norm_(model.parameters(), 1.0).full_tensor() > 0
        options = StateDictOptions(full_state_dict=True, cpu_offload=True)
        assert len(get_model_state_dict(model, options=options)) == (0 if rank else 16)

        mesh = model[0][0].weight.device_mesh
        shards = tensor.randn(2, 8, device_mesh=mesh, placements=[tensor.Shard(0)]).full_tensor()
        assert not shards[0].equal(shards[1])

    Cluster(2, fake_cuda=True).run(program)


def test_offloading_and_the_first_fsdps_sharded_checkpoints() -> None:
    def program() -> None:
        rank, _ = join("cpu:gloo,cuda:nccl")
        model = fsdp.fully_shard(network(1).cpu(), offload_policy=fsdp.CPUOffloadPolicy())
        train(model, sgd(model), rank)
        assert all(parameter.device.type == "cpu" for parameter in model.parameters())

        wrapper = fsdp.FullyShardedDataParallel
        model = wrapper(network(1), use_orig_params=True, sync_module_states=True)
        wrapper.set_state_dict_type(model, fsdp.StateDictType.SHARDED_STATE_DICT)
        before = [parameter.clone() for parameter in parameters(model)]
        dcp.save(model.state_dict(), checkpoint_id=os.environ["TRAINYARD_DIR"])
        train(model, sgd(model), rank)
        dcp.load(state := model.state_dict(), checkpoint_id=os.environ["TRAINYARD_DIR"])
        model.load_state_dict(state)
        torch.testing.assert_close(parameters(model), before, rtol=0, atol=0)

    Cluster(2, fake_cuda=True).run(on_gpu, program)


def test_synchronize_lands_results() -> None:
    def program() -> float:
        join()
        dist.all_reduce(total := torch.ones(1, device="cuda"), async_op=True)
        torch.cuda.synchronize()
        return total.item()

    assert Cluster(2, fake_cuda=True).run(on_gpu, program).outputs == [2, 2]


def test_sync_batch_norm_equals_batch_norm_of_all_rows() -> None:
    torch.manual_seed(0)
    rows, weights = torch.randn(2, 6, 3, 4)

    def step(norm: Any, part: slice) -> list[Any]:
        output = norm(inputs := rows[part].to(device(), copy=True).requires_grad_())
        (output * weights[part].to(device())).sum().backward()
        gradients = torch.stack([norm.weight.grad, norm.bias.grad])
        return [output.detach(), inputs.grad, gradients, norm.running_mean, norm.running_var]

    def program() -> list[Any]:
        rank, _ = join()
        model = nn.SyncBatchNorm.convert_sync_batchnorm(nn.BatchNorm1d(3)).cuda()
        DistributedDataParallel(model, device_ids=[rank])
        return step(model, slice(2, 6) if rank else slice(2))

    first, second = Cluster(2, fake_cuda=True).run(on_gpu, program).outputs
    found = [torch.cat([first[0], second[0]]), torch.cat([first[1], second[1]])]
    found += [first[2] + second[2], *second[3:]]
    torch.testing.assert_close(found, step(nn.BatchNorm1d(3), slice(6)))
