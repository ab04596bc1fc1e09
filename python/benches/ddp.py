"""Five DDP steps in the simulator and on gloo: python benches/ddp.py [ranks ...]

Both sides fork their ranks from this process, which has imported everything. Processor time is
that of this process and all its descendants.
"""

import resource
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from trainyard_torch import Cluster

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import gloo  # noqa: E402
from programs.common import join  # noqa: E402

REPEATS = 3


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


def processor_time() -> float:
    usages = map(resource.getrusage, [resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN])
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def measure(run: Callable[[], object]) -> tuple[float, float]:
    """The median seconds of processor time and of wall time."""
    samples = []
    for _ in range(REPEATS):
        processor, wall = processor_time(), time.perf_counter()
        run()
        samples.append((processor_time() - processor, time.perf_counter() - wall))
    processors, walls = zip(*samples, strict=True)
    return statistics.median(processors), statistics.median(walls)


def main() -> None:
    Cluster(2).run(five_steps)
    print(f"PyTorch {torch.__version__}; seconds of processor time (of wall time)")
    for size in map(int, sys.argv[1:] or ["2", "8", "64"]):
        ours = measure(partial(Cluster(size).run, five_steps))
        theirs = measure(partial(gloo.run, size, five_steps))
        print(
            f"{size:4} ranks: trainyard {ours[0]:.2f} ({ours[1]:.2f}), "
            f"gloo {theirs[0]:.2f} ({theirs[1]:.2f}), ratio {ours[0] / theirs[0]:.2f}"
        )


if __name__ == "__main__":
    main()
