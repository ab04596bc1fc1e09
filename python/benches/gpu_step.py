"""The CPU time of a DDP step on 2 ranks: python benches/gpu_step.py [width ...]

It compares the simulated GPU with the same step on the CPU. To compare releases, run it with each.
The time is that of the ranks and the simulator together, without the start of a run.
"""

import itertools
import math
import os
import statistics
import sys
import time

import torch
import torch.distributed as dist
from common import Bounds
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from trainyard_torch import Cluster

BATCH = 32
REPEATS = 5
# By width. The first steps are left out, as DDP builds its buckets in them.
STEPS = {16: 100, 512: 5}
FIRST_STEPS = 3
# By width, the most for the time on the GPU over that on the CPU.
MOST_RATIOS = {16: 4.5, 512: 1.9}


def host_time() -> float:
    """The CPU seconds of the process that runs the simulator."""
    # This is how Linux numbers the CPU clock of another process.
    return time.clock_gettime(~int(os.environ["HOST_PID"]) << 3 | 2)


def steps(width: int, has_gpu: bool) -> float:
    """This rank's CPU seconds for its median step. Rank 0 adds the simulator's."""
    rank = int(os.environ["RANK"])
    device = torch.device(f"cuda:{rank}" if has_gpu else "cpu")
    if has_gpu:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if has_gpu else "gloo")
    blocks = [
        nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))
        for _ in range(4)
    ]
    model = DistributedDataParallel(nn.Sequential(*blocks).to(device))
    optimizer = torch.optim.AdamW(model.parameters())
    count = STEPS.get(width, 10)
    times = []
    for _ in range(FIRST_STEPS + count):
        inputs, targets = torch.randn(2, BATCH, width).to(device)
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()
        times.append(time.process_time() + (0 if rank else host_time()))
    return statistics.median(b - a for a, b in itertools.pairwise(times[FIRST_STEPS - 1 :]))


def main() -> int:
    bounds = Bounds()
    os.environ["HOST_PID"] = str(os.getpid())
    print(f"PyTorch {torch.__version__}; ms of CPU time for a step, median of {REPEATS} runs")
    for width in [int(each) for each in sys.argv[1:]] or STEPS:
        samples: dict[bool, list[float]] = {True: [], False: []}
        for _ in range(REPEATS):
            for has_gpu, found in samples.items():
                found.append(sum(Cluster(2, fake_cuda=has_gpu).run(steps, width, has_gpu).outputs))
        gpu, cpu = (1000 * statistics.median(found) for found in samples.values())
        what = f"width {width}: {gpu:.1f} on the GPU over {cpu:.1f} on the CPU"
        bounds.at_most(what, gpu / cpu, MOST_RATIOS.get(width, math.inf))
    return bounds.exit_status


if __name__ == "__main__":
    sys.exit(main())
