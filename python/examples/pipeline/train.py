"""A pipeline with one stage on each rank: torchrun --nproc-per-node 4 train.py"""

import argparse
import os
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

LAYERS = 4
WIDTH = 8
ROWS = 32
LEARNING_RATE = 0.5


def make_layer(index: int) -> nn.Module:
    """Its weights do not depend on which rank makes it."""
    torch.manual_seed(index)
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh())


def make_batch(step: int) -> tuple[Tensor, Tensor]:
    inputs = torch.randn(ROWS, WIDTH, generator=torch.Generator().manual_seed(step))
    return inputs, inputs.flip(1).tanh()


def main(arguments: Sequence[str] | None = None) -> list[float]:
    """The last rank gives the loss of each step."""
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--micro-batches", type=int, default=4)
    options = parser.parse_args(arguments)

    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", device_id=device)
    rank, stages = dist.get_rank(), dist.get_world_size()
    own_layers = range(rank * LAYERS // stages, (rank + 1) * LAYERS // stages)
    module = nn.Sequential(*map(make_layer, own_layers)).to(device)
    stage = PipelineStage(module, rank, stages, device)
    schedule = Schedule1F1B(stage, options.micro_batches, loss_fn=nn.functional.mse_loss)
    optimizer = torch.optim.SGD(module.parameters(), lr=LEARNING_RATE)

    history = []
    for step in range(options.steps):
        inputs, targets = (each.to(device) for each in make_batch(step))
        optimizer.zero_grad()
        if stage.is_first:
            schedule.step(inputs)
        elif stage.is_last:
            losses: list[Tensor] = []
            schedule.step(target=targets, losses=losses)
            history.append(torch.stack(losses).mean().item())
            print(f"step {step}: loss {history[-1]:.3f}")
        else:
            schedule.step()
        optimizer.step()
    dist.destroy_process_group()
    return history


if __name__ == "__main__":
    main()
