"""What a dry run costs: python benches/dry_run.py SCRIPT [ARGUMENT ...]

The bounds are for Llama 3 8B under FSDP2. This exits with status 1 if three steps pass one.
"""

import resource
import subprocess
import sys
import time
from pathlib import Path

from common import Bounds

# The most seconds of CPU time for each number of ranks.
MOST_SECONDS = {512: 60, 16384: 180}
MOST_GIB = 3


def descendants(process: int) -> list[int]:
    files = Path(f"/proc/{process}/task").glob("*/children")
    children = [int(child) for file in files for child in file.read_text().split()]
    return [process, *(each for child in children for each in descendants(child))]


def memory(process: int) -> int:
    """Pages that the processes share count once."""
    try:
        texts = [Path(f"/proc/{each}/smaps_rollup").read_text() for each in descendants(process)]
    except OSError:
        return 0  # One has just ended.
    return sum(int(text.partition("\nPss:")[2].split()[0]) << 10 for text in texts if text)


def cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def main() -> int:
    bounds = Bounds()
    for ranks, most_seconds in MOST_SECONDS.items():
        flags = f"--dry-run --nnodes {ranks // 8} --nproc-per-node 8 --steps 3".split()
        command = [sys.executable, "-m", "trainyard_torch", *flags, *sys.argv[1:]]
        before, peak = cpu_seconds(), 0
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as run:
            while run.poll() is None:
                peak = max(peak, memory(run.pid))
                time.sleep(0.5)
        bounds.at_most(f"{ranks} ranks: exit status", abs(run.returncode), 0)
        bounds.at_most(f"{ranks} ranks: seconds of CPU time", cpu_seconds() - before, most_seconds)
        bounds.at_most(f"{ranks} ranks: GiB", peak / 2**30, MOST_GIB)
    return bounds.exit_status


if __name__ == "__main__":
    sys.exit(main())
