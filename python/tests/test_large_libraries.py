"""DeepSpeed and Megatron-Core train on their paths for GPUs, and agree with one process."""

# mypy: disable-error-code="import-not-found"

import copy
import importlib.util
import os
from typing import Any

import pytest
import torch
import torch.distributed as dist
from programs.common import WIDTH, network

from trainyard_torch import Cluster


def needs(package: str) -> Any:
    """Only ranks import these, as they look for a GPU when they are imported."""
    return pytest.mark.skipif(not importlib.util.find_spec(package), reason=f"needs {package}")


def zero_3() -> None:
    import deepspeed

    rank = int(os.environ["RANK"])
    torch.cuda.set_device(rank)
    deepspeed.init_distributed()
    assert dist.get_backend() == "nccl"
    alone = network(2)
    batches = torch.randn(3, 2, 4, WIDTH)
    settings = {"lr": 0.01, "weight_decay": 0.1}
    for kind, offload, name in [
        (torch.optim.AdamW, "none", "FusedAdam"),
        (torch.optim.Adam, "cpu", "DeepSpeedCPUAdam"),
    ]:
        decay = {"adam_w_mode": kind is torch.optim.AdamW}
        zero = {"stage": 3, "offload_optimizer": {"device": offload}}
        # These would keep all of a small model whole, and take gigabytes.
        zero |= {"param_persistence_threshold": 0, "reduce_bucket_size": 1000}
        configuration = {
            "train_micro_batch_size_per_gpu": 4,
            "optimizer": {"type": "Adam", "params": settings | decay},
            "zero_optimization": zero,
            "gradient_clipping": 0,
        }
        model = copy.deepcopy(alone)
        engine, optimizer, *_ = deepspeed.initialize(model=model, config=configuration)
        assert type(optimizer.optimizer).__name__ == name and engine.device.type == "cuda"
        reference = kind(alone.parameters(), **settings)
        for batch in batches:
            engine.backward(engine(batch[rank].cuda()).square().mean())
            engine.step()
            reference.zero_grad()
            alone(batch).square().mean().backward()
            reference.step()
        assert not any(parameter.numel() for parameter in model.parameters())
        with deepspeed.zero.GatheredParameters(list(model.parameters())):
            found = [parameter.cpu() for parameter in model.parameters()]
        torch.testing.assert_close(found, list(alone.parameters()), rtol=1e-4, atol=1e-5)


@needs("deepspeed")
def test_deepspeeds_zero_3() -> None:
    Cluster(2, fake_cuda=True, wall_limit=300).run(zero_3)


def gpt(tensor: int, stages: int) -> list[float]:
    """The losses of three steps, on the last stage."""
    from megatron.core import parallel_state, tensor_parallel
    from megatron.core.distributed import (
        DistributedDataParallel,
        DistributedDataParallelConfig,
        finalize_model_grads,
    )
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
    from megatron.core.pipeline_parallel import get_forward_backward_func
    from megatron.core.transformer import TransformerConfig

    parallel_state.initialize_model_parallel(tensor, stages)
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    torch.manual_seed(0)
    config = TransformerConfig(
        num_layers=2,
        hidden_size=16,
        num_attention_heads=4,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        tensor_model_parallel_size=tensor,
        pipeline_model_parallel_size=stages,
        pipeline_dtype=torch.float32,
        use_cpu_initialization=True,
        finalize_model_grads_func=finalize_model_grads,
    )
    is_first = parallel_state.is_pipeline_first_stage()
    is_last = parallel_state.is_pipeline_last_stage()
    model = GPTModel(config, get_gpt_layer_local_spec(), 32, 8, is_first, is_last).cuda()
    sharding = {"use_distributed_optimizer": True}
    overlap = DistributedDataParallelConfig(overlap_grad_reduce=True, **sharding)
    model = DistributedDataParallel(config, overlap, model)
    config.no_sync_func = model.no_sync
    optimizer = get_megatron_optimizer(OptimizerConfig(lr=0.01, **sharding), [model])
    positions = torch.arange(8).expand(2, 8).cuda()
    tokens = positions * 3
    hidden = torch.ones(1, 1, 8, 8).triu(1).bool().cuda()

    def forward(data: object, model: Any) -> Any:
        output = model(tokens, positions, hidden, labels=tokens + 1)
        return output, lambda losses: (losses.mean(), {"loss": losses.mean().item()})

    losses = []
    for _ in range(3):
        model.zero_grad_buffer()
        optimizer.zero_grad()
        results = get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=None,
            model=model,
            num_microbatches=2,
            seq_length=8,
            micro_batch_size=2,
        )
        optimizer.step()
        losses += [result["loss"] for result in results[:1]]
    parallel_state.destroy_model_parallel()
    return losses


@needs("megatron")
def test_megatron_cores_three_kinds_of_parallelism() -> None:
    def program() -> list[list[float]]:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("nccl")
        return [gpt(1, 1), gpt(2, 1), gpt(1, 2)]

    data, tensor, pipeline = Cluster(2, fake_cuda=True, wall_limit=300).run(program).outputs[1]
    assert tensor == pytest.approx(data, rel=1e-4)
    # Each stage draws its own weights, so these losses are others.
    for losses in (data, pipeline):
        assert losses[0] > losses[1] > losses[2]
