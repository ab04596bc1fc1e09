"""How long a user waits for a verdict: python benches/verdict.py

It times `trainyard-run` on a DDP script that hangs on 8 ranks, beside torchrun on the same script
without the bug, from the start of each command to its end. If transformers is installed, it does
so again with an import of that. Then it counts the schedules that `explore` tries in a second.
"""

import importlib.util
import os
import socket
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from common import Bounds, medians

from trainyard_torch import Cluster, script

RANKS = 8
SCHEDULES = 20
SCRIPT = """
import sys, torch, torch.distributed as dist
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64))
optimizer = torch.optim.AdamW(model.parameters())
torch.manual_seed(dist.get_rank())
for _ in range(6 if "--hang" in sys.argv and dist.get_rank() == 3 else 5):
    model(torch.randn(8, 64)).square().mean().backward()
    optimizer.step()
dist.destroy_process_group()
"""
# The first line of the script, and the least for torchrun's time over ours and for the schedules.
CASES = {"torch": ("", 4.0, 2.5)}
if importlib.util.find_spec("transformers"):
    CASES["transformers"] = ("from transformers import LlamaForCausalLM", 3.5, 1.4)


def diagnose(file: Path) -> None:
    command = [sys.executable, "-m", "trainyard_torch", f"--nproc-per-node={RANKS}"]
    run = subprocess.run([*command, str(file), "--hang"], capture_output=True, text=True)
    assert run.returncode == 1 and "deadlock" in run.stderr, run.stderr


def finish_under_torchrun(file: Path) -> None:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={RANKS}"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}", str(file)]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run(command, capture_output=True, check=True, env=environment)


def main() -> int:
    bounds = Bounds()
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "train.py")
        for name, (first_line, least_ratio, least_rate) in CASES.items():
            file.write_text(first_line + SCRIPT)
            ours, theirs = medians(partial(diagnose, file), partial(finish_under_torchrun, file))
            what = f"{name}: torchrun's {theirs.wall:.1f} s over {ours.wall:.1f} s to a diagnosis"
            bounds.at_least(what, theirs.wall / ours.wall, least_ratio)
            [search] = medians(partial(Cluster(4).explore, SCHEDULES, script(str(file))))
            what = f"{name}: schedules a second on 4 ranks"
            bounds.at_least(what, SCHEDULES / search.wall, least_rate)
    return bounds.exit_status


if __name__ == "__main__":
    sys.exit(main())
