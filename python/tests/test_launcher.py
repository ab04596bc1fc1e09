"""`trainyard-run` takes torchrun's place."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import trainyard_torch
from trainyard_torch._flags import Parser
from trainyard_torch._launcher import main

SCRIPT = """
import os, sys, torch, torch.distributed as dist
import beside
if __name__ == "__main__":
    dist.init_process_group("gloo")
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
        "--nproc_per 2 --nnode=2 --master-p 7 train.py --",
        "--nproc-per-node gpu --nnodes 2 --master-port 7 train.py",
    ],
)
def test_a_script_gets_its_arguments(command: str, capsys: pytest.CaptureFixture[str]) -> None:
    assert main([*command.split(), "--seed", "x", "--n", "-m"]) == 0
    lines = sorted(capsys.readouterr().out.splitlines())
    assert lines == [f"[rank {rank}] 4 {rank % 2} 7 --seed x --n -m" for rank in range(4)]


def test_variables_stand_for_flags_that_are_not_given(
    monkeypatch: pytest.MonkeyPatch, capsys: pytest.CaptureFixture[str]
) -> None:
    variables = dict(NNODES=2, NPROC_PER_NODE=5, MODULE=1, NO_PYTHON=0, LOCAL_RANKS_FILTER=1)
    for name, value in variables.items():
        monkeypatch.setenv(f"PET_{name}", str(value))
    assert main("--nproc-per-node 2 train x -- y".split()) == 0
    lines = sorted(capsys.readouterr().out.splitlines())
    assert lines == [f"[rank {rank}] 4 1 29500 x -- y" for rank in (1, 3)]


@pytest.mark.parametrize("command", ["saves.py", "-m saves", "folder"])
def test_the_script_is_still_main_at_exit(command: str, capsys: pytest.CaptureFixture[str]) -> None:
    Path("folder").mkdir()
    for file in ("saves.py", "folder/__main__.py"):
        Path(file).write_text(
            "import atexit, pickle, sys\n"
            "class State: pass\n"
            "atexit.register(lambda: print(type(pickle.loads(pickle.dumps(State()))), sys.argv))"
        )
    assert main([*command.split(), "x"]) == 0
    name = Path("saves.py").absolute() if "-m" in command else command
    assert capsys.readouterr().out == f"[rank 0] <class '__main__.State'> ['{name}', 'x']\n"


def test_nodes_reach_the_network(capsys: pytest.CaptureFixture[str]) -> None:
    def microseconds(flags: str) -> float:
        assert main(f"{flags} train.py".split()) == 0
        return float(capsys.readouterr().err.split(" after ")[1].split()[0])

    one_node = microseconds("--network dgx-h100 --nproc-per-node 4")
    assert microseconds("--network dgx-h100 --nnodes 4") > 1.5 * one_node
    assert microseconds("--gpu h100 --nproc-per-node 4") == one_node


@pytest.mark.parametrize("search", ["", "--explore 2"])
def test_a_pass_says_what_was_tested(search: str, capsys: pytest.CaptureFixture[str]) -> None:
    Path("ddp.py").write_text(
        "import os, torch, torch.distributed as dist\n"
        "torch.cuda.set_device(int(os.environ['LOCAL_RANK']))\n"
        "dist.init_process_group('nccl')\n"
        "model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1).cuda())\n"
        "optimizers = [torch.optim.SGD([each], lr=0.1) for each in model.parameters()]\n"
        "for _ in range(3):\n"
        "    model(torch.rand(2).cuda()).backward()\n"
        "    [optimizer.step() for optimizer in optimizers]\n"
    )
    assert main(f"--nnodes 2 --nproc-per-node 2 --allow tags {search} ddp.py".split()) == 0
    rows = [" ".join(row.split()) for row in capsys.readouterr().err.splitlines()[-5:]]
    assert re.fullmatch(r"tested 3 steps, \d+ collectives, no messages", rows.pop(1))
    assert rows == [
        "cluster 4 ranks on 2 nodes, nccl",
        "checks passed replicas, other-gpu, nothing-tested",
        "nothing to check in-flight, same-data, same-order, order, file-race, inexact-resume",
        "turned off tags",
    ]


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
        ("--nproc-per-node tpu train.py", "number of ranks"),
        ("--nproc-per-node gpu --no-fake-cuda train.py", "cannot be used with"),
        ("--local-ranks-filter first train.py", "as 0,1"),
        ("--shutdown-timeout -1 train.py", "0 or more seconds"),
        ("--allow tags,all train.py", "no check 'all'"),
        ("--straggler 1:2 train.py", "straggler's rank is 1"),
        ("accelerate launch train.py", "-m accelerate.commands.launch"),
        ("--node-rank 1 train.py", "simulates all nodes"),
        ("--no-python train.py", "not supported"),
        ("--explore 0 train.py", "number of schedules"),
        ("--explore -1 train.py", "number of schedules"),
        ("--explore many train.py", "number of schedules"),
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


def test_a_bad_number_of_schedules_is_refused_before_the_script_runs(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["--explore", "0", "train.py"])
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize(("text", "number"), [("1000", 1000), ("1_000", 1000), ("+5", 5)])
def test_a_number_of_schedules_is_written_as_in_python(text, number):
    assert Parser().parse(["--explore", text, "train.py"]).explore == number


def test_the_command_starts_without_pytorch() -> None:
    check = "import sys, trainyard_torch._launcher; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", check], check=True)


def test_both_commands_and_the_package_give_the_crates_version():
    manifest = (Path(__file__).parents[2] / "Cargo.toml").read_text()
    version = re.findall(r'(?m)^version = "(.*)"', manifest)[0]
    assert trainyard_torch.__version__ == version
    for name in ("trainyard", "trainyard-run"):
        command = [Path(sys.executable).with_name(name), "--version"]
        assert subprocess.check_output(command, text=True) == f"{name} {version}\n"
