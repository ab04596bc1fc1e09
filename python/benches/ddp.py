"""Five DDP steps without GPUs, in the simulator and on gloo: python benches/ddp.py

Both sides fork their ranks from this process, which has imported everything. It also gives the
memory that a rank shares with no other process after those steps.
"""

import re
import sys
from functools import partial
from pathlib import Path

import torch
from common import Bounds, medians
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from trainyard_torch import Cluster

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import gloo  # noqa: E402
from programs.common import join  # noqa: E402

# By the number of ranks, the least for gloo's processor time over ours.
LEAST_RATIOS = {8: 0.6, 64: 0.9}
MOST_PRIVATE_MB = 22


def five_steps() -> float:
    rank, _ = join()
    torch.manual_seed(0)
    layers = [nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 64)) for _ in range(4)]
    model = DistributedDataParallel(nn.Sequential(*layers))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    torch.manual_seed(rank)
    for _ in range(5):
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(torch.randn(8, 64)), torch.randn(8, 64))
        loss.backward()
        optimizer.step()
    return loss.item()


def private_megabytes() -> float:
    five_steps()
    usage = Path("/proc/self/smaps_rollup").read_text()
    return int(re.findall(r"Private_Dirty: +(\d+) kB", usage)[0]) * 1024 / 1e6


def main() -> int:
    bounds = Bounds()
    print(f"PyTorch {torch.__version__}")
    memory = max(Cluster(8).run(private_megabytes).outputs)
    bounds.at_most("a rank's private memory, in MB", memory, MOST_PRIVATE_MB)
    for size, least in LEAST_RATIOS.items():
        simulate = partial(Cluster(size, fake_cuda=False).run, five_steps)
        ours, theirs = (
            each.processor for each in medians(simulate, partial(gloo.run, size, five_steps))
        )
        what = f"{size} ranks: gloo's {theirs:.2f} s of processor time over our {ours:.2f} s"
        bounds.at_least(what, theirs / ours, least)
    return bounds.exit_status


if __name__ == "__main__":
    sys.exit(main())
