"""The runs of a search for crashes: python benches/crashes.py

A DDP job on 4 ranks keeps a log, and writes 4 checkpoints. This exits with status 1 if 20 steps
take over 30 runs, or if ten times the steps take more.
"""

import glob
import os
import sys
import time

import torch
import torch.distributed as dist
from common import Bounds
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from trainyard_torch import Cluster

MOST_RUNS = 30


def job(steps: int) -> None:
    rank = int(os.environ["RANK"])
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl")
    os.chdir(os.environ["TRAINYARD_DIR"])
    torch.manual_seed(0)
    model = DistributedDataParallel(nn.Linear(16, 16).cuda())
    optimizer = torch.optim.AdamW(model.parameters())
    first = 0
    if saved := sorted(glob.glob("*.pt")):
        first, weights, state = torch.load(saved[-1], map_location=f"cuda:{rank}")
        model.load_state_dict(weights)
        optimizer.load_state_dict(state)
    for step in range(first, steps):
        torch.manual_seed(4 * step + rank)
        optimizer.zero_grad()
        loss = model(torch.randn(8, 16).cuda()).square().mean()
        loss.backward()
        optimizer.step()
        with open("log", "a") as log:
            print(rank, step, loss.item(), file=log)
        if rank == 0 and (step + 1) % (steps // 4) == 0:
            torch.save((step + 1, model.state_dict(), optimizer.state_dict()), "new")
            os.replace("new", f"{step + 1:06}.pt")


def main() -> int:
    runs = []
    for steps in (20, 200):
        start = time.perf_counter()
        # The run without a crash counts too.
        runs.append(1 + Cluster(4).crash_everywhere(job, steps).runs)
        print(f"{steps:3} steps: {runs[-1]} runs in {time.perf_counter() - start:.1f} s")
    bounds = Bounds()
    bounds.at_most("runs for 20 steps", runs[0], MOST_RUNS)
    bounds.at_most("runs for 200 steps", runs[1], runs[0])
    return bounds.exit_status


if __name__ == "__main__":
    sys.exit(main())
