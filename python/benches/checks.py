"""The cost of the checks: python benches/checks.py [width ...]

It exits with status 1 if they add over 15% to the CPU time of 20 DDP steps on 8 ranks.
"""

import os
import statistics
import sys

import torch
import torch.distributed as dist
from ddp import processor_time
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

from trainyard_torch import Cluster
from trainyard_torch._checks import NAMES

RANKS = 8
REPEATS = 5
MOST = 1.15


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
    Cluster(2).run(twenty_steps, 8)
    print(f"PyTorch {torch.__version__}; seconds of CPU time, median of {REPEATS} runs")
    ratios = []
    for width in map(int, sys.argv[1:] or ["16", "512"]):
        samples: dict[tuple[str, ...], list[float]] = {(): [], NAMES: []}
        for _ in range(REPEATS):
            for allowed, found in samples.items():
                before = processor_time()
                Cluster(RANKS, allow=allowed).run(twenty_steps, width)
                found.append(processor_time() - before)
        on, off = map(statistics.median, samples.values())
        print(f"width {width:4}: checks on {on:.2f}, off {off:.2f}, ratio {on / off:.2f}")
        ratios.append(on / off)
    return int(max(ratios) > MOST)


if __name__ == "__main__":
    sys.exit(main())
