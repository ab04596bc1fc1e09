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
KERNEL_TARGET, KERNEL_MEAN_TARGET = 0.9, 1.4

# The first pattern that matches the whole of a case gives its target; the rest are kernels.
TARGETS = [
    (r"allreduce/w8/4|barrier/w8", 5),
    (r"allreduce/w8/.*", 2.5),
    (r"broadcast/w8/.*", 2),
    (r"allreduce/w2/4096", 1.2),
    (r"allreduce/w2/4|barrier/w2", 0.35),
    (r"allreduce/w2/.*", 1.5),
    (r"broadcast/w2/.*", 1),
    (r"table/get_rows/.*/1", 0.4),
    (r"table/add_rows/.*/1", 0.6),
    (r"table/.*", 1),
    (r"sim/allreduce/w64", 50),
    (r"sim/allreduce/w1024", 300),
    (r"startup/.*", 5),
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
        target = next((goal for pattern, goal in TARGETS if re.fullmatch(pattern, case)), None)
        if target is None:
            target = KERNEL_TARGET
            kernel_ratios.append(ratio)
        is_met &= ratio >= target
        ours, goal = duration(medians[OURS]), f"{target}{'' if ratio >= target else ', missed'}"
        rows.append(f"| `{case}` | {ours} | {duration(best)} | {peer} | {ratio:.3g} | {goal} |")
    print("| Case | trainyard | Best peer | Which | Ratio | Target |\n|---|--:|--:|---|--:|--:|")
    print("\n".join(rows))
    if kernel_ratios:
        mean = statistics.geometric_mean(kernel_ratios)
        is_met &= mean >= KERNEL_MEAN_TARGET
        print(f"\nGeometric mean of the kernels: {mean:.2f} (target {KERNEL_MEAN_TARGET})")
    sys.exit(not is_met)


if __name__ == "__main__":
    main(sys.argv[1:])
