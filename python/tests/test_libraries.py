"""Libraries take their paths for GPUs, and compute there what they do on the CPU with real gloo."""

import functools
import os
from pathlib import Path
from typing import Any

import gloo
import pytest
import torch

from trainyard_torch import Cluster
from trainyard_torch._launcher import main

DRIVERS = ["accelerate", "hugging_face_trainer", "lightning_trainer"]


@pytest.fixture
def libraries() -> Any:
    for library in ("accelerate", "lightning", "transformers"):
        pytest.importorskip(library)
    from programs import libraries

    return libraries


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("name", DRIVERS)
def test_a_library_computes_what_it_does_on_gloo(name: str, size: int, libraries: Any) -> None:
    driver = getattr(libraries, name)
    expected = gloo.run(size, driver)

    def compare(program: Any, fake_cuda: bool, tolerance: float) -> None:
        found = Cluster(size, fake_cuda=fake_cuda, wall_limit=300).run(program).outputs
        torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)

    # A sum has one order only on 2 ranks.
    compare(driver, fake_cuda=True, tolerance=0 if size == 2 else 1e-5)
    if size == 2:
        compare(driver, fake_cuda=False, tolerance=0)
    if size == 2 and name != "accelerate":
        compare(functools.partial(driver, is_sharded=True), fake_cuda=True, tolerance=1e-5)


def test_accelerate_launch_starts_a_rank_on_each_gpu(
    libraries: Any, tmp_path: Path, capsys: pytest.CaptureFixture[str]
) -> None:
    script = tmp_path / "train.py"
    script.write_text(
        "import accelerate\n"
        "a = accelerate.Accelerator()\n"
        "a.wait_for_everyone()\n"
        "print(a.device, a.distributed_type.value, a.num_processes, a.mixed_precision)"
    )
    # With port 0, Accelerate asks only whether a port that it has just been given is free.
    flags = "--mixed_precision bf16 --main_process_port 0".split()
    assert main(["-m", "accelerate.commands.launch", *flags, str(script)]) == 0
    lines = sorted(capsys.readouterr().out.splitlines())
    assert lines == [f"[rank {rank}] cuda:{rank} MULTI_GPU 2 bf16" for rank in range(2)]
    alone = ["-m", "accelerate.commands.launch", "--num_processes", "1", *flags, str(script)]
    assert main(alone) == 0
    assert capsys.readouterr().out == "[rank 0] cuda NO 1 bf16\n"
    script.write_text("1 / 0")
    assert main(alone) == 1
    assert "rank 0 raised ZeroDivisionError" in capsys.readouterr().err


def test_lightning_can_spawn_its_ranks(
    libraries: Any, tmp_path: Path, capsys: pytest.CaptureFixture[str]
) -> None:
    script = tmp_path / "train.py"
    script.write_text(
        "import lightning\n"
        "def work(fabric):\n"
        "    print(fabric.device, int(fabric.all_reduce(1.0, reduce_op='sum')))\n"
        "if __name__ == '__main__':\n"
        "    lightning.Fabric(devices=2, strategy='ddp_spawn').launch(work)"
    )
    assert main([str(script)]) == 0
    lines = sorted(capsys.readouterr().out.splitlines())
    assert lines == [f"[rank {rank}] cuda:{rank} 2" for rank in range(2)]


def test_transformers_is_kept_from_compiled_kernels(libraries: Any) -> None:
    def program() -> tuple[bool, str]:
        from transformers.utils import is_triton_available

        return is_triton_available(), os.environ["USE_HUB_KERNELS"]

    assert Cluster(1).run(program).outputs == [(False, "NO")]
