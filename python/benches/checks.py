"""The cost of the checks: python benches/checks.py [width ...]

It exits with status 1 if they add over 25% to the CPU time of 20 DDP steps on 8 ranks.
"""

import os
import sys
from functools import partial

import torch
import torch.distributed as dist
from common import Bounds, medians
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

from trainyard_torch import Cluster
from trainyard_torch._checks import NAMES

RANKS = 8
REPEATS = 5
MOST = 1.25


def twenty_steps(width: int) -> None:
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    torch.manual_seed(0)
    rows = torch.randn(10 * 32 * RANKS, width)
    sampler = DistributedSampler(rows)
    blocks = [nn.Sequential(nn.Linear(width, width), nn.GELU()) for _ in range(8)]
    model = DistributedDataParallel(nn.Sequential(*blocks).cuda())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for epoch in range(2):
        sampler.set_epoch(epoch)
        for batch in DataLoader(rows, 32, sampler=sampler):
            optimizer.zero_grad()
            loss = model(batch.cuda()).square().mean()
            loss.backward()
            optimizer.step()
            dist.all_reduce(loss.detach(), async_op=True).wait()


def main() -> int:
    bounds = Bounds()
    Cluster(2).run(twenty_steps, 8)
    print(f"PyTorch {torch.__version__}; CPU time, median of {REPEATS} runs")
    for width in map(int, sys.argv[1:] or ["16", "512"]):
        clusters = (Cluster(RANKS, allow=allowed) for allowed in ((), NAMES))
        runs = (partial(cluster.run, twenty_steps, width) for cluster in clusters)
        on, off = (each.processor for each in medians(*runs, repeats=REPEATS))
        what = f"width {width}: {on:.2f} s with the checks over {off:.2f} s without"
        bounds.at_most(what, on / off, MOST)
    return bounds.exit_status


if __name__ == "__main__":
    sys.exit(main())
