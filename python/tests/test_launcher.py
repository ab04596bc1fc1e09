"""`trainyard-run` takes torchrun's place."""

from pathlib import Path

import pytest

from trainyard_torch._launcher import main

SCRIPT = """
import os, sys, torch, torch.distributed as dist
import beside
if __name__ == "__main__":
    dist.init_process_group("nccl")
    dist.all_reduce(total := torch.tensor(beside.ONE))
    print(int(total), os.environ["LOCAL_RANK"], os.environ["MASTER_PORT"], *sys.argv[1:])
    if "--hang" in sys.argv and dist.get_rank():
        dist.barrier()
"""


@pytest.fixture(autouse=True)
def project(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    (tmp_path / "train.py").write_text(SCRIPT)
    (tmp_path / "beside.py").write_text("ONE = 1")
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "command",
    [
        "--nproc-per-node 2 --nnodes 2 --master-port 7 train.py",
        "--standalone --nproc_per_node=2 --nnodes=1:2 --master_port=7 --node_rank=0 -m train",
        "--nproc-per-node 2 --nnodes 2 --master-port 7 --rdzv_backend c10d --tee 3 -- train.py",
        "--nproc-per-node 2 --nnodes 2 --master-port 7 --explore 2 --network dgx-h100 train.py",
    ],
)
def test_a_script_gets_its_arguments(command: str, capsys: pytest.CaptureFixture[str]) -> None:
    assert main([*command.split(), "--seed", "x", "--n", "-m"]) == 0
    lines = sorted(capsys.readouterr().out.splitlines())
    assert lines == [f"[rank {rank}] 4 {rank % 2} 7 --seed x --n -m" for rank in range(4)]


def test_a_failure_is_status_1_with_the_diagnosis(capsys: pytest.CaptureFixture[str]) -> None:
    assert main("--nproc-per-node 2 --trace trace.json train.py --hang".split()) == 1
    assert "at train.py:9 in <module>: dist.barrier()" in capsys.readouterr().err
    assert "barrier" in Path("trace.json").read_text()


@pytest.mark.parametrize(
    ("flags", "seconds"),
    [
        ("--outage 0,1:0:40", 40),
        ("--outage 2:0:40 --failure-timeout 5 --restart-delay 60", 65),
    ],
)
def test_flags_plan_faults(flags: str, seconds: int, capsys: pytest.CaptureFixture[str]) -> None:
    assert main(f"--nproc-per-node 3 --network ideal {flags} train.py".split()) == 0
    assert f"finished after {seconds} s" in capsys.readouterr().err


@pytest.mark.parametrize(("budget", "is_shrunk"), [(0, False), (1, True)])
def test_a_flag_bounds_shrinking(
    budget: int, is_shrunk: bool, capsys: pytest.CaptureFixture[str]
) -> None:
    command = f"--nproc-per-node 2 --explore 1 --shrink-budget {budget} train.py --hang"
    assert main(command.split()) == 1
    assert ("needs only this" in capsys.readouterr().err) == is_shrunk


def test_any_exit_with_status_0_is_a_good_end() -> None:
    Path("exits.py").write_text("import os, sys; os._exit(int(sys.argv[1]))")
    assert [main(["exits.py", status]) for status in "03"] == [0, 1]


@pytest.mark.parametrize(
    ("command", "phrase"),
    [
        ("", "name a script"),
        ("missing.py", "no script missing.py"),
        ("--nproc-per-node gpu train.py", "number of ranks"),
        ("--node-rank 1 train.py", "simulates all nodes"),
        ("--no-python train.py", "not supported"),
        ("--explore 0 train.py", "number of schedules"),
        ("--outage 0:5 train.py", "as 2,3:10:20"),
        ("--shrink-budget -1 train.py", "shrink_budget is -1"),
        ("--network fast train.py", "neither a file"),
    ],
)
def test_a_bad_command_is_status_2(
    command: str, phrase: str, capsys: pytest.CaptureFixture[str]
) -> None:
    with pytest.raises(SystemExit, match="2"):
        main(command.split())
    assert phrase in capsys.readouterr().err
