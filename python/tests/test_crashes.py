"""`crash_everywhere` finds checkpoints that are lost or incomplete, and passes their fixes."""

import glob
import os
import random
import re
import shutil
import signal
import sys
import threading
from pathlib import Path
from typing import Any

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from programs.common import WIDTH, join, network, own, parameters, sgd, train
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import trainyard_torch as trainyard
from trainyard_torch import CheckFailed, Cluster, Deadlock, Diverged, Error, Mismatch, RankFailed
from trainyard_torch._launcher import main


@pytest.fixture(autouse=True)
def folder(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.chdir(tmp_path)


def cluster(size: int = 2, **settings: Any) -> Cluster:
    return Cluster(size, fake_cuda=False, **settings)


def job(*bugs: str, steps: int = 4, every: int = 1) -> None:
    """It resumes exactly, but for the `bugs`."""
    rank, _ = join()
    model = DistributedDataParallel(network(1))
    optimizer = sgd(model)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    parts = {"weights": model, "optimizer": optimizer, "schedule": schedule}
    torch.manual_seed(rank)
    stops = []

    def on_sigterm(*_: object) -> None:
        if "exits" in bugs:
            sys.exit(0)
        if "delays" in bugs:
            for seconds, act in [(3, lambda: stops.append(1)), (25, lambda: os._exit(1))]:
                timer = threading.Timer(seconds, act)
                timer.daemon = True
                timer.start()
        else:
            stops.append(1)

    if "preempted" in bugs:
        signal.signal(signal.SIGTERM, on_sigterm)

    def checkpoints() -> list[str]:
        number: Any = str if "by name" in bugs else lambda name: int(name[5:-3])
        return sorted(glob.glob("step-*.pt"), key=number)

    def save(step: int) -> None:
        states = [None] * 2
        dist.all_gather_object(states, torch.get_rng_state())
        if rank == 0:
            state = {name: part.state_dict() for name, part in parts.items()}
            name = f"step-{step}.pt"
            for old in checkpoints() if "removes first" in bugs else []:
                os.remove(old)
            torch.save(state | {"step": step, "rng": states}, name if "in place" in bugs else "new")
            if "in place" not in bugs:
                os.replace("new", name)

    first = 0
    if saved := [name for name in checkpoints() if os.path.getsize(name)]:
        state = torch.load(saved[-1])
        first = state["step"] - ("repeats a step" in bugs)
        for name, part in parts.items():
            if name not in bugs:
                part.load_state_dict(state[name])
        if "generator" not in bugs:
            torch.set_rng_state(state["rng"][rank])
    dist.barrier()
    for index, step in enumerate(range(first, steps)):
        data = own(8, WIDTH) * (
            0 if "repeats a step" in bugs else index if "data" in bugs else step
        )
        noise = torch.randn(WIDTH) * ("data" not in bugs) + random.random() * ("unseeded" in bugs)
        optimizer.zero_grad()
        model(data + noise).square().mean().backward()
        optimizer.step()
        schedule.step()
        with open(f"log{rank}", "a") as log:
            print(step, file=log)
        stop = torch.tensor(len(stops))
        if "stops alone" not in bugs:
            dist.all_reduce(stop)
        if stop or (step + 1) % every == 0:
            save(step + 1)
        if stop:
            return


@pytest.mark.parametrize(
    ("bug", "kind", "pattern"),
    [
        ("in place", RankFailed, "half-way through writing step-1.pt.*torch.save.*torch.load"),
        ("removes first", Diverged, "has removed step-1.pt.*os.remove.*from the start.*1 step"),
        ("weights", Diverged, "begins with the starting weights|begins with other weights"),
        ("optimizer", Diverged, "after step 1,.*step 2 is the first.*another optimizer state"),
        ("schedule", CheckFailed, "step 3 is the first.*learning rate is 0.05, and not 0.025"),
        ("generator", CheckFailed, "step 2 is the first.*generator of PyTorch on the CPU"),
        ("unseeded", CheckFailed, "step 2 is the first.*generator of Python"),
        ("data", CheckFailed, "step 2 is the first.*the model gets other data"),
        ("repeats a step", CheckFailed, "after step 4, .*it makes 1 more step, and not 0"),
    ],
)
def test_a_bug_fails_with_its_cause_and_a_line(bug: str, kind: type[Error], pattern: str) -> None:
    with pytest.raises(kind, match="(?s)" + pattern) as failure:
        cluster().crash_everywhere(job, bug)
    assert re.search(r"test_crashes.py:\d+ in ", str(failure.value))
    assert os.listdir() == []


def test_each_generator_that_differs_is_named() -> None:
    with pytest.raises(CheckFailed, match="CPU is in another state, as is that of Python"):
        cluster().crash_everywhere(job, "generator", "unseeded")


def test_the_latest_checkpoint_by_name_is_an_earlier_one() -> None:
    with pytest.raises(Diverged, match="(?s)resumes after step 5, from step-5.pt, though step-10"):
        cluster().crash_everywhere(job, "by name", steps=15, every=5)


def test_an_inexact_resume_needs_only_weights_and_the_optimizers_state() -> None:
    inexact = cluster(allow=["inexact-resume"])
    inexact.crash_everywhere(job, "generator", "schedule", steps=3)
    with pytest.raises(Diverged, match="another optimizer state"):
        inexact.crash_everywhere(job, "optimizer")


def test_the_runs_depend_on_the_checkpoints_and_not_on_the_steps() -> None:
    short, long = (cluster().crash_everywhere(job, steps=2 * n, every=n).runs for n in (1, 10))
    assert short == long < 10


def test_a_file_that_the_caller_has_open_adds_no_run() -> None:
    runs = cluster().crash_everywhere(job, steps=2).runs
    with open("log", "w"):
        assert cluster().crash_everywhere(job, steps=2).runs == runs


def test_the_variable_repeats_one_crash(monkeypatch: pytest.MonkeyPatch) -> None:
    with pytest.raises(Diverged) as failure:
        cluster().crash_everywhere(job, "removes first")
    name, value = str(failure.value).splitlines()[-1].split("=")
    monkeypatch.setenv(name, value)
    with pytest.raises(Diverged, match="from the start"):
        cluster().crash_everywhere(job, "removes first")
    for bad in ("99999", "s3", "-1", "0a"):
        monkeypatch.setenv(name, bad)
        with pytest.raises(trainyard.InvalidInput, match=name):
            cluster().crash_everywhere(job, steps=1)


def test_sigterm_reaches_each_rank_at_a_point_of_its_own() -> None:
    pattern = "(?s)gets SIGTERM after 2 steps.*rank 0  gets it first.*rank 1 .*little later.*flag"
    with pytest.raises((Deadlock, Mismatch), match=pattern):
        cluster().crash_everywhere(job, "preempted", "stops alone", every=2)
    # Without SIGTERM, this job would never resume.
    assert cluster().crash_everywhere(job, "preempted", every=9).runs > 2
    cluster().crash_everywhere(job, "preempted", "exits", every=2)


def test_a_handler_may_set_its_flag_by_a_timer() -> None:
    with pytest.raises(Deadlock, match="gets SIGTERM"):
        cluster().crash_everywhere(job, "preempted", "delays", "stops alone", every=2)
    # The longer timer would end this job before its only save.
    cluster().crash_everywhere(job, "preempted", "delays", every=9)


def test_a_mismatch_after_sigterm_is_reported_before_a_wait_for_a_rank_that_has_exited() -> None:
    def program(goes_on: bool) -> None:
        join()
        model = DistributedDataParallel(network(1))
        optimizer = sgd(model)
        stops = []
        signal.signal(signal.SIGTERM, lambda *_: stops.append(1))
        for step in range(4):
            train(model, optimizer, 10 * step + dist.get_rank(), steps=1)
            if stops:
                return
            dist.barrier()
            if stops:
                if goes_on:
                    dist.barrier()
                return

    with pytest.raises(Deadlock, match="(?s)gets SIGTERM.*has returned"):
        cluster().crash_everywhere(program, goes_on=False)
    with pytest.raises(Mismatch, match="gets SIGTERM"):
        cluster().crash_everywhere(program, goes_on=True)


def test_a_further_step_passes_only_if_it_changes_nothing() -> None:
    def program(last_rate: float) -> None:
        model = network(1)
        optimizer, step = torch.optim.SGD(model.parameters()), 0
        if os.path.exists("last"):
            step, weights = torch.load("last")
            model.load_state_dict(weights)
        while True:
            optimizer.param_groups[0]["lr"] = 0.1 if step < 2 else last_rate
            train(model, optimizer, step, steps=1)
            step += 1
            torch.save((step, model.state_dict()), "new")
            os.replace("new", "last")
            if step >= 2:
                return

    cluster(1).crash_everywhere(program, 0.0)
    with pytest.raises(CheckFailed, match="it makes 1 more step, and not 0"):
        cluster(1).crash_everywhere(program, 0.1)


def test_a_file_of_safetensors_is_private_and_its_copy_is_torn() -> None:
    safetensors = pytest.importorskip("safetensors.torch")

    def program(copies: bool) -> None:
        model = network(1)
        optimizer, first = torch.optim.SGD(model.parameters(), lr=0.1), 0
        if os.path.exists("last") and os.path.getsize("last"):
            state = safetensors.load_file("last")
            first = int(state.pop("step"))
            model.load_state_dict(state)
        for step in range(first, 3):
            train(model, optimizer, step, steps=1)
            safetensors.save_file(model.state_dict() | {"step": torch.tensor(step + 1)}, "new")
            (shutil.copyfile if copies else os.replace)("new", "last")

    assert cluster(1).crash_everywhere(program, copies=False).runs == 4
    with pytest.raises(RankFailed, match="(?s)half-way through writing last.*SafetensorError"):
        cluster(1).crash_everywhere(program, copies=True)
    assert os.listdir() == []


def sharded(waits_for_all: bool) -> None:
    rank, _ = join()
    model = fully_shard(network(1))
    optimizer = torch.optim.AdamW(model.parameters())
    done = sorted(int(Path(marker).parent.name) for marker in glob.glob("*/done"))
    if done:
        state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
        dcp.load(state, checkpoint_id=str(done[-1]))
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
        torch.load(f"{done[-1]}/loader{rank}")
    dist.barrier()
    for step in range(max(done, default=0), 2):
        train(model, optimizer, 10 * step + rank, steps=1)
        state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
        dcp.save(state, checkpoint_id=str(step + 1))
        # Rank 0 is the last to get here, so no plain run shows that it does not wait.
        trainyard.spend(1 - rank)
        torch.save(step, f"{step + 1}/loader{rank}")
        if waits_for_all:
            dist.barrier()
        if rank == 0:
            Path(f"{step + 1}/done").touch()


def test_a_crash_finds_a_rank_that_is_ahead_of_the_others() -> None:
    with pytest.raises(RankFailed, match="(?s)the other ranks are behind.*loader1"):
        cluster().crash_everywhere(sharded, waits_for_all=False)


def test_a_loop_with_distributed_checkpoints_passes() -> None:
    assert cluster().crash_everywhere(sharded, waits_for_all=True).runs > 3


def test_two_files_of_one_checkpoint_can_be_of_different_steps() -> None:
    def program() -> Any:
        rank, _ = join()
        model = DistributedDataParallel(network(1))
        optimizer = sgd(model)
        first = 0
        if os.path.exists("rest"):
            model.load_state_dict(torch.load("weights"))
            first, state = torch.load("rest")
            optimizer.load_state_dict(state)
        dist.barrier()
        for step in range(first, 3):
            train(model, optimizer, 10 * step + rank, steps=1)
            saved = {"weights": model.state_dict(), "rest": (step + 1, optimizer.state_dict())}
            for name, value in saved.items() if rank == 0 else ():
                torch.save(value, "new")
                os.replace("new", name)
        return parameters(model)

    pattern = "(?s)renamed new to weights, after 2 steps.*optimizer state.*changes the output"
    with pytest.raises(Diverged, match=pattern):
        cluster().crash_everywhere(program)


def test_a_search_that_has_nothing_to_compare_fails() -> None:
    def only_meets() -> None:
        join()
        dist.barrier()

    for search, program in [
        (cluster().crash_everywhere, lambda: job(every=9)),
        (cluster().crash_everywhere, only_meets),
        (cluster().check_determinism, only_meets),
    ]:
        with pytest.raises(CheckFailed) as failure:
            search(program)
        assert failure.value.check == "nothing-tested"


def test_check_determinism_compares_the_steps_of_a_program_that_returns_nothing() -> None:
    def program() -> None:
        model = network(1)
        train(model, sgd(model), random.randrange(2**30))

    with pytest.raises(Diverged, match="step 1 is the first to differ"):
        cluster(1).check_determinism(program)


def test_a_function_without_steps_is_judged_by_its_outputs() -> None:
    def counts(is_atomic: bool) -> int:
        file = Path(os.environ["TRAINYARD_DIR"], "count")
        total = int(file.read_text() or 10) if file.exists() else 0
        while total < 2:
            total += 1
            (new := file.with_name("new") if is_atomic else file).write_text(str(total))
            new.replace(file)
        return total

    cluster(1).crash_everywhere(counts, True)
    with pytest.raises(Diverged, match="(?s)changes the output of rank 0.*without it  2.*10"):
        cluster(1).crash_everywhere(counts, False)
    with pytest.raises(Diverged, match="before it has written anything"):
        cluster(1).crash_everywhere(random.random)


SCRIPT = """
import os, sys, torch, torch.distributed as dist

def work(rank, resumes):
    dist.init_process_group("gloo", "tcp://localhost:1", rank=rank, world_size=2)
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
    optimizer, first = torch.optim.SGD(model.parameters(), lr=0.1), 0
    if resumes:
        first, weights = torch.load("last")
        model.load_state_dict(weights)
    dist.barrier()
    for step in range(first, 3):
        optimizer.zero_grad()
        model(torch.full((2,), step + rank / 2)).square().sum().backward()
        optimizer.step()
        if rank == 0:
            torch.save((step + 1, model.state_dict()), sys.argv[1])
            os.replace(sys.argv[1], "last")

if __name__ == "__main__":
    if "spawns" in sys.argv:
        torch.multiprocessing.spawn(work, ("--resume" in sys.argv,), 2)
        assert torch.load("last")[0] == 3
    else:
        work(int(os.environ["RANK"]), "--resume" in sys.argv)
"""


@pytest.mark.parametrize(("flags", "how"), [("--nproc-per-node 2", ""), ("", "spawns")])
def test_a_script_is_searched_from_the_command_line(
    flags: str, how: str, capsys: pytest.CaptureFixture[str]
) -> None:
    Path("train.py").write_text(SCRIPT)

    def status(search: str, file: str) -> int:
        return main(f"--no-fake-cuda {flags} {search} train.py {file} {how}".split())

    assert status("--crash-everywhere --resume-args --resume", "new") == 0
    assert re.search("passed . restarts.*\n.*\n.*\n.*inexact-resume", capsys.readouterr().err)
    assert status("--crash-everywhere", "new") == 1
    assert "--resume-args" in capsys.readouterr().err
    assert status("--crash-everywhere --resume-args --resume", "last") == 1
    last = capsys.readouterr().err.splitlines()[-1]
    assert re.fullmatch(r"TRAINYARD_CRASH=\d+ trainyard-run .* train.py last ?(spawns)?", last)
    assert status("--explore 3", "new") == 0
    assert not how or status("--check-determinism", "new") == 0
    assert os.listdir() == ["train.py"]


def test_a_script_is_a_function_for_pytest() -> None:
    Path("train.py").write_text(SCRIPT)
    script = trainyard.script("train.py", "new", resume_args=["--resume"])
    assert cluster().crash_everywhere(script).runs == 4
    assert cluster(crash=(1, 7)).run(script).restarts == 1
    assert torch.load("last")[0] == 3
    with pytest.raises(trainyard.InvalidInput, match="no script missing.py"):
        trainyard.script("missing.py")
