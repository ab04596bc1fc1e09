"""DDP with clipping, an exact evaluation and a resume: torchrun --nproc-per-node 8 train.py"""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


def make_data(rows: int, seed: int) -> TensorDataset:
    inputs = torch.randn(rows, 8, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(inputs, inputs[:, :1] - 2 * inputs[:, 1:2])


@torch.no_grad()
def evaluate(model: nn.Module, data: TensorDataset, device: torch.device) -> float:
    # A DistributedSampler would pad the rows to a multiple of the ranks, and count some twice.
    inputs, targets = data[dist.get_rank() :: dist.get_world_size()]
    total = (model(inputs.to(device)) - targets.to(device)).square().sum()
    dist.all_reduce(total)
    return total.item() / len(data)


def main(arguments: Sequence[str] | None = None) -> float:
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--batch", type=int, default=32, help="rows in a step, over all ranks")
    parser.add_argument("--checkpoint", type=Path, default="checkpoint.pt")
    options = parser.parse_args(arguments)

    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", device_id=device)
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1)).to(device)
    model = DistributedDataParallel(network)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)

    first_epoch = 0
    if options.checkpoint.exists():
        first_epoch, weights, state = torch.load(options.checkpoint, map_location=device)
        network.load_state_dict(weights)
        optimizer.load_state_dict(state)

    data = make_data(128, seed=1)
    sampler = DistributedSampler(data)
    loader = DataLoader(data, options.batch // dist.get_world_size(), sampler=sampler)
    for epoch in range(first_epoch, options.epochs):
        sampler.set_epoch(epoch)
        for inputs, targets in loader:
            optimizer.zero_grad()
            nn.functional.mse_loss(model(inputs.to(device)), targets.to(device)).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
        if dist.get_rank() == 0:
            # A crash must leave either the old checkpoint or the new one.
            draft = options.checkpoint.with_suffix(".new")
            torch.save((epoch + 1, network.state_dict(), optimizer.state_dict()), draft)
            draft.replace(options.checkpoint)

    loss = evaluate(network, make_data(50, seed=2), device)
    if dist.get_rank() == 0:
        print(f"test loss {loss:.2f}")
    dist.destroy_process_group()
    return loss


if __name__ == "__main__":
    main()
