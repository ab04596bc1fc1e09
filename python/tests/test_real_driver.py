"""On a machine with a GPU, nothing touches that. A mock driver notes the calls."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from programs import gpu, training
from programs.common import on_gpu, programs_of

from trainyard_torch import Cluster

FOLDER = Path(__file__).parent


@pytest.mark.skipif(not torch.version.cuda, reason="only a build for CUDA could call the driver")
def test_only_the_profiler_calls_the_driver_and_is_shown_no_gpu(tmp_path: Path) -> None:
    for library in ("libcuda.so.1", "libnvidia-ml.so.1"):
        source = FOLDER / "programs/mock_driver.c"
        subprocess.run(["cc", "-shared", "-fPIC", "-o", tmp_path / library, source], check=True)
    variables = {"LD_LIBRARY_PATH": str(tmp_path), "DRIVER_LOG": str(tmp_path / "log")}
    variables["CUDA_VISIBLE_DEVICES"] = "0"
    subprocess.run([sys.executable, __file__], env=os.environ | variables, check=True)
    of_runs, of_profiler, of_pytorch = (tmp_path / "log").read_text().split("next\n")
    assert of_runs == ""
    assert "GPUs visible" not in of_profiler
    assert "cuInit, with GPUs visible" in of_pytorch, "PyTorch does not use the mock"


def use_all_of_a_gpu() -> None:
    for program in programs_of(gpu):
        if program is not gpu.the_profiler_sees_the_cpu:
            program()
    for module in (torch.cuda, torch.cuda.memory, torch.backends.cuda, torch.backends.cudnn):
        for name in dir(module):
            if name.startswith(("get_", "is_", "current_", "mem", "max_", "preferred_", "version")):
                with contextlib.suppress(Exception):
                    getattr(module, name)()


def profile() -> None:
    os.environ["CUDA_VISIBLE_DEVICES"] = "0"
    gpu.the_profiler_sees_the_cpu()


if __name__ == "__main__":
    with open(os.environ["DRIVER_LOG"], "a") as log:
        Cluster(1, gpus_per_node=2).run(use_all_of_a_gpu)
        Cluster(2).run(on_gpu, programs_of(training)[0])
        print("next", file=log, flush=True)
        Cluster(1).run(profile)
        print("next", file=log, flush=True)
    torch.cuda.is_available()
