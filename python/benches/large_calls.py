"""The real time of a call on a large tensor, on 4 ranks: python benches/large_calls.py [MiB]"""

import statistics
import sys
import time

import torch
import torch.distributed as dist

from trainyard_torch import Cluster

SIZE = 4
REPEATS = 5


def seconds(name: str, mebibytes: int) -> float:
    dist.init_process_group()
    tensor = torch.zeros(mebibytes << 18)
    call = dist.all_reduce if name == "all_reduce" else lambda tensor: dist.broadcast(tensor, 0)
    samples = []
    for _ in range(REPEATS):
        dist.barrier()
        # The other clocks of a rank have simulated time in them.
        start = time.clock_gettime(time.CLOCK_MONOTONIC)
        call(tensor)
        dist.barrier()
        samples.append(time.clock_gettime(time.CLOCK_MONOTONIC) - start)
    return statistics.median(samples)


def main() -> None:
    mebibytes = int(sys.argv[1]) if sys.argv[1:] else 64
    for name in ("all_reduce", "broadcast"):
        found = max(Cluster(SIZE).run(seconds, name, mebibytes).outputs)
        print(f"{name} of {mebibytes} MiB: {found:.2f} s")


if __name__ == "__main__":
    main()
