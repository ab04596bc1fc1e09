"""`explore`, `check_determinism` and `crash_everywhere` find their bugs, and pass the fixes."""

import importlib.util
import os
import random
import re
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from programs import training
from programs.common import join, network, parameters, sgd, train
from torch.nn.parallel import DistributedDataParallel

from trainyard_torch import (
    Cluster,
    Deadlock,
    Diverged,
    Error,
    InvalidInput,
    Run,
    TimeLimit,
)


def arrivals() -> list[int]:
    rank, size = join()
    if rank:
        dist.send(torch.ones(1), 0)
        return []
    return [dist.recv(torch.ones(1)) for _ in range(1, size)]


def in_order(run: Run[list[int]]) -> None:
    assert run.outputs[0] == [1, 2], f"came as {run.outputs[0]}"


def test_explore_finds_a_race_and_its_seed_repeats_it(monkeypatch: pytest.MonkeyPatch) -> None:
    in_order(Cluster(3).run(arrivals))
    with pytest.raises(Error, match=r"the check failed: AssertionError: came as \[2, 1\]") as first:
        Cluster(3).explore(50, arrivals, in_order)
    assert isinstance(first.value.__cause__, AssertionError)
    monkeypatch.setenv("TRAINYARD_SEED", str(first.value).rpartition("TRAINYARD_SEED=")[2])
    with pytest.raises(Error) as again:
        Cluster(3, seed=1000).explore(1, arrivals, in_order)
    assert str(again.value) == str(first.value)


def test_explore_shrinks_a_schedule_within_its_budget(tmp_path: Path) -> None:
    def search(**settings: Any) -> tuple[int, str]:
        runs = []

        def check(run: Run[list[int]]) -> None:
            runs.append(run)
            in_order(run)

        with pytest.raises(Error) as failure:
            # With real files the runs come one at a time, and so can be counted.
            Cluster(3, real_files=[tmp_path], **settings).explore(50, arrivals, check)
        return len(runs), str(failure.value)

    runs, message = search(shrink_budget=0)
    assert "needs only this" not in message
    runs_with_2, message = search(shrink_budget=2)
    assert runs_with_2 == runs + 3 + 2 and "has used its budget" in message
    _, message = search()
    line = arrivals.__code__.co_firstlineno + 3
    assert re.search(rf"needs only this:\n  rank 1's send .*py:{line} arrives .* late\nTo", message)


def test_explore_does_not_shrink_a_run_that_passes_the_wall_limit(tmp_path: Path) -> None:
    def loops_for_ever() -> None:
        (tmp_path / str(os.getpid())).touch()
        sum(range(10**18))

    with pytest.raises(TimeLimit, match="TRAINYARD_SEED=0"):
        Cluster(1, wall_limit=2, real_files=[tmp_path]).explore(5, loops_for_ever)
    assert len(list(tmp_path.iterdir())) == 1


def test_explore_diagnoses_and_shows_the_run_that_failed(
    capsys: pytest.CaptureFixture[str],
) -> None:
    def hangs_if_late() -> None:
        if arrivals() == [2, 1]:
            print("late")
            dist.barrier()

    with pytest.raises(Deadlock, match=r"(?s)rank 0 +waits in barrier.*TRAINYARD_SEED=\d+$"):
        Cluster(3).explore(50, hangs_if_late)
    assert capsys.readouterr().out == "[rank 0] late\n"


def test_explore_shows_a_later_run_that_fails_once(capsys: pytest.CaptureFixture[str]) -> None:
    def prints_its_order() -> list[int]:
        if order := arrivals():
            print(order)
        return order

    def passes(seed: int) -> bool:
        try:
            Cluster(3, seed=seed, shrink_budget=0).explore(1, arrivals, in_order)
        except Error:
            return False
        return True

    with pytest.raises(Error, match="needs only this"):
        Cluster(3, seed=next(filter(passes, range(50)))).explore(50, prints_its_order, in_order)
    assert capsys.readouterr().out == "[rank 0] [1, 2]\n[rank 0] [2, 1]\n"


def test_each_run_of_a_search_has_a_new_folder() -> None:
    def claims_a_file() -> None:
        Path(os.environ["TRAINYARD_DIR"], os.environ["RANK"]).touch(exist_ok=False)

    assert Cluster(2, allow=["nothing-tested"]).explore(3, claims_a_file).runs == 3


@pytest.mark.parametrize(
    "draw", [random.random, random.SystemRandom().random, lambda: torch.rand(1).item()]
)
def test_check_determinism_finds_a_generator_without_a_seed(draw: Callable[[], float]) -> None:
    def sends_noise() -> None:
        join()
        dist.all_reduce(torch.tensor([draw()]))

    with pytest.raises(Diverged, match=r"(?s)first in data.*all_reduce.*in sends_noise"):
        Cluster(2).check_determinism(sends_noise)
    with pytest.raises(Diverged, match=r"output of rank 0, at \['noise'\]"):
        Cluster(2).check_determinism(lambda: {"nan": float("nan"), "noise": draw()})


@pytest.mark.filterwarnings("error:.*could not look")
@pytest.mark.parametrize("program", [training.ddp, training.zero, training.fsdp_with_checkpoints])
def test_check_determinism_passes_seeded_programs(program: Callable[[], object]) -> None:
    Cluster(2).check_determinism(program)


def test_check_determinism_looks_into_objects() -> None:
    def program(value: Callable[[], float]) -> None:
        join()
        # Allocations of a random size move the tensor to another address.
        padding = [torch.ones(1) for _ in range(random.randrange(100))]
        dist.all_gather_object([None, None], {"tensor": torch.tensor(value()), "set": set("abcd")})
        padding.clear()

    Cluster(2).check_determinism(program, float)
    with pytest.raises(Diverged, match="all_gather_object"):
        Cluster(2).check_determinism(program, random.random)


def reduces_in_the_order_of(arrange: Callable[[set[str]], Any], unpicklable: object = None) -> None:
    join()
    for name in arrange({"loss", "accuracy", "perplexity", "tokens"}):
        dist.all_reduce(torch.tensor([len(name)]))


def test_check_determinism_finds_the_order_of_a_set_by_default() -> None:
    with pytest.raises(Diverged, match="(?s)order of a set.*in reduces_in_the_order_of.*sorted"):
        Cluster(2).check_determinism(reduces_in_the_order_of, list)


def test_check_determinism_tries_hash_seeds_on_a_module_that_was_loaded_by_file(
    tmp_path: Path,
) -> None:
    file = tmp_path / "test_metrics.py"
    file.write_text("def order():\n    return list(set('abcdefghijklmnop'))\n")
    # pytest's `--import-mode=importlib` does this, whatever package has the same name.
    spec: Any = importlib.util.spec_from_file_location("programs.test_metrics", file)
    module = importlib.util.module_from_spec(spec)
    with mock.patch.dict(sys.modules, {spec.name: module}):
        spec.loader.exec_module(module)
        with pytest.raises(Diverged, match="order of a set"):
            Cluster(1).check_determinism(module.order)


def test_check_determinism_says_when_it_cannot_try_other_hash_seeds() -> None:
    with pytest.warns(UserWarning, match="could not look .*cannot pickle"):
        Cluster(2).check_determinism(reduces_in_the_order_of, list, threading.Lock())

    def needs_the_callers_state() -> None:
        assert sys.modules["a module that the caller has made"]
        reduces_in_the_order_of(sorted)

    with mock.patch.dict(sys.modules, {"a module that the caller has made": sys}):
        with pytest.warns(UserWarning, match="could not look .*raised KeyError"):
            Cluster(2).check_determinism(needs_the_callers_state)


def test_fresh_interpreters_find_dependence_on_the_order_of_a_set() -> None:
    def order() -> list[str]:
        join()
        dist.barrier()
        return list(set("abcdefghijklmnop"))

    forked = Cluster(2).run(order).outputs
    fresh = Cluster(2, fresh_interpreters=True, wall_limit=300).run(order).outputs
    assert forked[0] == forked[1] and fresh[0] != fresh[1]


def resumable(saves_optimizer: bool) -> Any:
    rank, _ = join()
    file = Path(os.environ["TRAINYARD_DIR"], "checkpoint.pt")
    model = DistributedDataParallel(network(1))
    optimizer, first = sgd(model), 0
    if file.exists():
        saved = torch.load(file)
        first = saved["steps"]
        model.load_state_dict(saved["model"])
        if saves_optimizer:
            optimizer.load_state_dict(saved["optimizer"])
    dist.barrier()
    for step in range(first, 2):
        train(model, optimizer, 10 * step + rank, steps=1)
        if rank == 0:
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            torch.save(state | {"steps": step + 1}, file.with_name("new"))
            file.with_name("new").replace(file)
    return parameters(model)


def test_a_planned_crash_falls_before_or_just_after_a_call_or_at_the_return() -> None:
    def counts_its_steps() -> int:
        rank, _ = join()
        file = Path(os.environ["TRAINYARD_DIR"], "steps")
        if rank == 0:
            dist.send(torch.ones(1), 1)
            return 0
        dist.recv(torch.ones(1), 0)
        file.write_text(file.read_text() + "." if file.exists() else ".")
        return len(file.read_text())

    # The receiver has to run on for a while before the sender's death is noticed.
    crashes: list[Any] = [(0, 0), (0, 0, "after"), (1, 1)]
    runs = [Cluster(2, failure_timeout=1, crash=each).run(counts_its_steps) for each in crashes]
    assert [run.outputs[1] for run in runs] == [1, 2, 2]
    with pytest.raises(InvalidInput, match="never happened: rank 1 made 1 call"):
        Cluster(2, crash=(1, 3)).run(counts_its_steps)


def test_crash_everywhere_gives_a_planned_crash_that_does_the_same() -> None:
    with pytest.raises(Diverged, match=r"output of rank 0, at \[0\]\[0, 0\]") as failure:
        Cluster(2).crash_everywhere(resumable, False)
    found = re.search(r"crash=\((\d+), (\d+)\)", str(failure.value))
    assert found
    crashed = Cluster(2, crash=(int(found[1]), int(found[2]))).run(resumable, False)
    assert crashed.restarts == 1
    assert not torch.equal(crashed.outputs[0][0], Cluster(2).run(resumable, False).outputs[0][0])
    Cluster(2).crash_everywhere(resumable, True)


def test_crash_everywhere_shows_the_first_run_and_the_one_that_fails(
    capsys: pytest.CaptureFixture[str],
) -> None:
    def saves_in_two_parts() -> bool:
        weights = Path(os.environ["TRAINYARD_DIR"], "weights")
        momenta = weights.with_name("momenta")
        is_whole = weights.exists() == momenta.exists()
        print("whole" if is_whole else "torn")
        weights.touch()
        momenta.touch()
        return is_whole

    with pytest.raises(Diverged, match=r"(?s)\$TRAINYARD_DIR/weights.*weights.touch"):
        Cluster(1).crash_everywhere(saves_in_two_parts)
    assert capsys.readouterr().out == "[rank 0] whole\n[rank 0] torn\n"
