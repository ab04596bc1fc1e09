"""FSDP2 that resumes from distributed checkpoints: torchrun --nproc-per-node 8 train.py"""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard


def make_model(layers: int, width: int) -> nn.Module:
    blocks = [
        nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
        for _ in range(layers)
    ]
    model = nn.Sequential(*blocks)
    for module in (*blocks, model):
        fully_shard(module, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    return model


def save(model: nn.Module, optimizer: torch.optim.Optimizer, folder: Path) -> None:
    weights, state = get_state_dict(model, optimizer)
    dcp.save({"model": weights, "optimizer": state}, checkpoint_id=folder)


def resume(model: nn.Module, optimizer: torch.optim.Optimizer, checkpoints: Path) -> int:
    """Loads the newest whole checkpoint, and gives the number of steps that it has made."""
    # A folder gets its .metadata last, so one without it was cut short.
    step = max((int(file.parent.name) for file in checkpoints.glob("*/.metadata")), default=0)
    if step:
        weights, state = get_state_dict(model, optimizer)
        dcp.load({"model": weights, "optimizer": state}, checkpoint_id=checkpoints / str(step))
        set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state)
    return step


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--width", type=int, default=8)
    parser.add_argument("--rows", type=int, default=4, help="rows in a step, on each rank")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--save-every", type=int, default=2)
    parser.add_argument("--checkpoints", type=Path, default="checkpoints")
    options = parser.parse_args(arguments)

    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", device_id=device)
    torch.manual_seed(0)
    model = make_model(options.layers, options.width)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

    for step in range(resume(model, optimizer, options.checkpoints), options.steps):
        # The batch follows from the step, so a checkpoint needs no place in the data.
        torch.manual_seed(step * dist.get_world_size() + dist.get_rank())
        inputs = torch.randn(options.rows, options.width, device=device, dtype=torch.bfloat16)
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs), inputs).backward()
        optimizer.step()
        if (step + 1) % options.save_every == 0:
            save(model, optimizer, options.checkpoints / str(step + 1))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
