"""One rank's simulated GPUs do what CUDA does, and refuse what it refuses."""

import ctypes
import os
import sys
import traceback
from collections.abc import Callable
from typing import Any
from uuid import UUID

import pytest
import torch
from programs import gpu
from programs.common import programs_of

from trainyard_torch import Cluster, RankFailed


def run_all() -> dict[str, str]:
    failures = {}
    for program in programs_of(gpu):
        try:
            program()
            failures[program.__name__] = ""
        except BaseException:
            failures[program.__name__] = traceback.format_exc()
    return failures


@pytest.fixture(scope="module")
def failures() -> Any:
    return Cluster(1, fake_cuda=True, gpus_per_node=2).run(run_all).outputs[0]


@pytest.mark.parametrize("program", programs_of(gpu))
def test_on_a_gpu(program: Callable[[], object], failures: dict[str, str]) -> None:
    if failure := failures[program.__name__]:
        pytest.fail(failure, pytrace=False)


def test_an_error_in_a_backward_pass_survives_a_tracer() -> None:
    def program() -> None:
        # Debuggers and coverage.py do this.
        sys.settrace(lambda *event: None)
        gpu.an_error_in_a_backward_pass_reaches_the_caller()

    Cluster(1, fake_cuda=True, gpus_per_node=2).run(program)


def test_without_fake_cuda_a_node_has_no_gpu() -> None:
    def program() -> None:
        assert not torch.cuda.is_available() and torch.cuda.device_count() == 0
        torch.ones(1).cuda()

    with pytest.raises(RankFailed, match=r"(?s)ones\(1\)\.cuda.*(CUDA|NVIDIA)"):
        Cluster(1, fake_cuda=False).run(program)


def test_the_settings_describe_the_gpus() -> None:
    def program() -> Any:
        kept = torch.empty(900_000, dtype=torch.uint8, device="cuda")
        with pytest.raises(torch.OutOfMemoryError):
            kept.clone()
        return torch.cuda.device_count(), torch.cuda.get_device_capability(), kept[:1].fill_(7)

    cluster = Cluster(1, fake_cuda=True, gpus_per_node=3, gpu="a100", gpu_memory=1_000_000)
    ((count, capability, returned),) = cluster.run(program).outputs
    assert (count, capability) == (3, (8, 0))
    assert returned.is_cpu and returned.tolist() == [7]


def test_cuda_is_initialized_by_its_first_use_and_keeps_an_earlier_seed() -> None:
    def program() -> None:
        torch.manual_seed(5)
        assert torch.cuda.is_available() and not torch.cuda.is_initialized()
        drawn = torch.rand(4, device="cuda")
        assert torch.cuda.is_initialized() and torch.cuda.initial_seed() == 5
        torch.cuda.manual_seed(5)
        assert torch.rand(4, device="cuda").equal(drawn)

    Cluster(1, fake_cuda=True).run(program)


def test_unseeded_generators_differ_between_ranks_and_repeat_between_runs() -> None:
    cluster = Cluster(2, fake_cuda=True)
    first, second = (cluster.run(lambda: torch.rand(1, device=0).item()).outputs for _ in range(2))
    assert first == second and first[0] != first[1]


@pytest.mark.parametrize("is_fresh", [False, True])
def test_a_program_may_hide_simulated_gpus_and_cannot_uncover_real_ones(
    is_fresh: bool, monkeypatch: pytest.MonkeyPatch
) -> None:
    def program() -> None:
        assert "CUDA_VISIBLE_DEVICES" not in os.environ and torch.cuda.device_count() == 4
        os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
        by_uuid = f"GPU-{UUID(int=3)}"
        for visible, count in [("", 0), ("1,7,2", 1), ("-1", 0), (by_uuid, 1), ("3,0", 2)]:
            os.environ["CUDA_VISIBLE_DEVICES"] = visible
            assert (torch.cuda.device_count(), torch.cuda.is_available()) == (count, count > 0)
        torch.cuda.init()
        del os.environ["CUDA_VISIBLE_DEVICES"]
        assert torch.cuda.device_count() == 2
        getenv = ctypes.CDLL(None).getenv
        getenv.restype = ctypes.c_char_p
        assert getenv(b"CUDA_VISIBLE_DEVICES") == b""

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    Cluster(1, fake_cuda=True, gpus_per_node=4, fresh_interpreters=is_fresh).run(program)
