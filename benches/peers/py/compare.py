"""Runs both sides of each group in turn, and prints the best peer's time over trainyard's."""

import os
import re
import statistics
import subprocess
import sys
from collections import defaultdict

from jobs import GROUPS, ROOT

RUNS = int(os.environ.get("RUNS", "3"))
OURS = "trainyard"
NO_PEERS = {OURS, "numpy-local-floor"}
OUR_COMMAND = ["cargo", "bench", "-q", "--no-default-features", "--bench", "speed", "--"]
LEAST_FOR_A_KERNEL, LEAST_KERNEL_MEAN = 0.55, 1.3

# The least ratio of each case is about two thirds of what it has, since a shared machine's figures
# move by that much. The first pattern that matches a whole case counts; the rest are kernels.
BOUNDS = [
    (r"allreduce/w2/4|barrier/w2", 0.13),
    (r"allreduce/w2/4096", 0.55),
    (r"allreduce/w2/.*", 1.2),
    (r"broadcast/w2/.*", 0.75),
    (r"allreduce/w8/4096", 7),
    (r"allreduce/w8/67108864", 1.4),
    (r"allreduce/w8/.*|barrier/w8", 3),
    (r"broadcast/w8/.*", 1.7),
    (r"table/get_rows/.*/1", 0.18),
    (r"table/add_rows/.*/1", 0.28),
    (r"table/.*", 0.7),
    (r"sim/allreduce/w64", 30),
    (r"sim/allreduce/w1024", 200),
    (r"startup/.*", 9),
]

Times = dict[str, dict[str, list[float]]]


def measure(groups: list[str]) -> Times:
    """Each case's seconds in each run, by library."""
    times: Times = defaultdict(lambda: defaultdict(list))
    for group in groups * RUNS:
        for command in [str(ROOT / "run")], OUR_COMMAND:
            output = subprocess.check_output([*command, group], cwd=ROOT, text=True)
            for library, case, seconds in (line.split(",") for line in output.splitlines()):
                if library != "peer":
                    times[case][library].append(float(seconds))
    return times


def duration(seconds: float) -> str:
    size, unit = next((u for u in [(1, "s"), (1e-3, "ms")] if seconds >= u[0]), (1e-6, "µs"))
    return f"{seconds / size:.3g} {unit}"


def main(groups: list[str]) -> None:
    rows, kernel_ratios, is_met = [], [], True
    for case, runs in measure(groups or list(GROUPS)).items():
        medians = {library: statistics.median(times) for library, times in runs.items()}
        peers = [(time, library) for library, time in medians.items() if library not in NO_PEERS]
        if not peers:
            sys.exit(f"no peer measured {case}")
        best, peer = min(peers)
        if OURS not in medians:
            rows.append(f"| `{case}` | | {duration(best)} | {peer} | | |")
            continue
        ratio = best / medians[OURS]
        least = next((goal for pattern, goal in BOUNDS if re.fullmatch(pattern, case)), None)
        if least is None:
            least = LEAST_FOR_A_KERNEL
            kernel_ratios.append(ratio)
        is_met &= ratio >= least
        ours, goal = duration(medians[OURS]), f"{least}{'' if ratio >= least else ', missed'}"
        rows.append(f"| `{case}` | {ours} | {duration(best)} | {peer} | {ratio:.3g} | {goal} |")
    print("| Case | trainyard | Best peer | Which | Ratio | At least |\n|---|--:|--:|---|--:|--:|")
    print("\n".join(rows))
    if kernel_ratios:
        mean = statistics.geometric_mean(kernel_ratios)
        is_met &= mean >= LEAST_KERNEL_MEAN
        print(f"\nGeometric mean of the kernels: {mean:.2f} (at least {LEAST_KERNEL_MEAN})")
    sys.exit(not is_met)


if __name__ == "__main__":
    main(sys.argv[1:])
