"""The check `file-race`."""

import fcntl
import functools
import inspect
import os
import re
import shutil
import subprocess
import time
from pathlib import Path
from typing import Any

import pytest
import torch
import torch.distributed as dist
from programs.common import join

from trainyard_torch import CheckFailed, Cluster, RankFailed, spend


def save_atomically(path: str, rank: int) -> None:
    torch.save(rank, f"{path}.{rank}")
    os.replace(f"{path}.{rank}", path)


def all_write(rank: int) -> None:
    torch.save(rank, "file")  # here


def reads_without_a_barrier(rank: int) -> None:
    # Python speeds up code that has run often, and its stacks then look different.
    for _ in range(20):
        torch.save(0, f"own{rank}")
        torch.load(f"own{rank}")
    if rank == 0:
        torch.save(0, "file")  # here
    else:
        spend(1)
        torch.load("file")  # here


def polls_for_a_file_that_is_written_in_place(rank: int) -> None:
    if rank == 0:
        spend(1)
        Path("file").write_text("ready")  # here
    while not os.path.exists("file"):
        time.sleep(0.1)
    Path("file").read_text()  # here


def reads_what_may_be_the_old_version(rank: int) -> None:
    for _ in range(2):
        dist.barrier()
        if rank == 0:
            save_atomically("file", rank)  # here
    spend(rank)
    torch.load("file")  # here


def removes_what_another_reads(rank: int) -> None:
    if rank == 0:
        torch.save(0, "file")
    dist.barrier()
    torch.load("file")  # here
    if rank == 0:
        spend(1)
        os.remove("file")  # here


def renames_a_folder_too_early(rank: int) -> None:
    os.makedirs("partial", exist_ok=True)
    torch.save(rank, f"partial/{rank}")  # here
    if rank == 0:
        spend(1)
        os.rename("partial", "whole")  # here


def trusts_a_broadcast_that_it_sends(rank: int) -> None:
    if rank == 1:
        torch.save(0, "file")  # here
    dist.broadcast(torch.ones(1), 0)
    if rank == 0:
        torch.load("file")  # here


def is_ordered_only_within_its_group(rank: int) -> None:
    pair = dist.new_group([0, 1])
    if rank == 0:
        subprocess.run(["sh", "-c", "echo data > file"], check=True)
    dist.barrier(pair) if rank < 2 else spend(1)
    Path("file").read_text()  # here


def empties_the_output_folder(rank: int, delay: int) -> None:
    os.makedirs("out/logs", exist_ok=True)
    dist.barrier()
    spend(abs(delay - rank))
    if rank == 0:
        shutil.rmtree("out")  # here
    os.makedirs("out/logs", exist_ok=True)
    open(f"out/logs/{rank}", "a").close()  # here


def merges_without_a_barrier(rank: int) -> None:
    spend(rank)
    Path(f"result{rank}").write_text("1")  # here
    if rank == 0:
        for path in Path().glob("result*"):  # here
            path.read_text()


@pytest.fixture(autouse=True)
def folder(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "bug",
    [
        all_write,
        reads_without_a_barrier,
        polls_for_a_file_that_is_written_in_place,
        reads_what_may_be_the_old_version,
        removes_what_another_reads,
        renames_a_folder_too_early,
        trusts_a_broadcast_that_it_sends,
        is_ordered_only_within_its_group,
        functools.partial(empties_the_output_folder, delay=0),
        functools.partial(empties_the_output_folder, delay=3),
        merges_without_a_barrier,
    ],
)
def test_a_race_fails_with_both_lines(bug: Any) -> None:
    with pytest.raises(CheckFailed) as failure:
        Cluster(3).run(lambda: bug(join()[0]))
    assert failure.value.check == "file-race"
    lines, first = inspect.getsourcelines(getattr(bug, "func", bug))
    for number, line in enumerate(lines, first):
        assert f".py:{number} in" in str(failure.value) or not line.endswith("# here\n")


def is_ordered_by_a_chain_of_messages(rank: int) -> None:
    if rank:
        dist.recv(torch.ones(1), rank - 1)
    Path("chain").write_text(str(rank))
    if rank < 2:
        dist.send(torch.ones(1), rank + 1)


def is_ordered_by_a_store(rank: int) -> None:
    store = dist.TCPStore("localhost", 1234)
    if rank == 2:
        Path("stored").write_text("data")
        store.set("ready", "")
    store.get("ready")
    Path("stored").read_text()


def appends_to_one_log(rank: int) -> None:
    os.makedirs("logs/today", exist_ok=True)
    with open("logs/today/log", "a") as log:
        print(rank, file=log)
    Path("logs/started").touch()


def takes_a_lock(rank: int) -> None:
    with open("lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        count = int(Path("count").read_text()) if Path("count").exists() else 0
        Path("count").write_text(str(count + 1))


def polls_for_a_renamed_file(rank: int) -> None:
    if rank == 1:
        spend(1)
        save_atomically("renamed", rank)
    while not os.path.exists("renamed"):
        time.sleep(0.1)
    torch.load("renamed")


def polls_for_markers(rank: int) -> None:
    spend(3 - rank)
    Path(f"part{rank}").write_text("data")
    Path(f"done{rank}").write_text("yes")
    while len(list(Path().glob("done*"))) < 3:
        time.sleep(0.1)
    assert [Path(f"part{other}").read_text() for other in range(3)] == ["data"] * 3


def polls_a_status(rank: int) -> None:
    if rank == 0:
        save_atomically("status", 0)
    dist.barrier()
    if rank == 0:
        spend(1)
        save_atomically("status", 1)
    while not torch.load("status"):
        time.sleep(0.1)


def fills_a_cache(rank: int) -> None:
    if not os.path.exists("cache"):
        spend(rank)
        save_atomically("cache", rank)
    torch.load("cache")


def writes_its_part_of_one_file(rank: int) -> None:
    if rank == 0:
        Path("parts").write_bytes(bytes(3))
    dist.barrier()
    with open("parts", "r+b") as file:
        os.pwrite(file.fileno(), b"x", rank)


def takes_a_folder_as_a_lock(rank: int) -> None:
    while True:
        try:
            os.mkdir("held")
            break
        except FileExistsError:
            time.sleep(0.1)
    Path("held/owner").write_text(str(rank))
    Path("guarded").write_text(str(rank))
    shutil.rmtree("held")


def polls_until_a_file_is_gone(rank: int) -> None:
    Path("busy").touch()
    dist.barrier()
    if rank == 0:
        spend(1)
        Path("prepared").write_text("data")
        os.remove("busy")
    while os.path.exists("busy"):
        time.sleep(0.1)
    Path("prepared").read_text()


def collects_files_as_they_come_and_removes_their_folder(rank: int) -> None:
    os.makedirs("inbox", exist_ok=True)
    spend(rank)
    save_atomically(f"mail{rank}", rank)
    os.rename(f"mail{rank}", f"inbox/{rank}")
    if rank == 0:
        while len([torch.load(path) for path in Path("inbox").iterdir()]) < 3:
            time.sleep(0.1)
        shutil.rmtree("inbox")


def lists_its_own_files(rank: int) -> None:
    os.makedirs("shards", exist_ok=True)
    spend(rank)
    Path(f"shards/{rank}-0").write_text("data")
    assert [path.read_text() for path in Path("shards").glob(f"{rank}-*")] == ["data"]


def test_correct_programs_pass_and_write_for_real() -> None:
    def program() -> None:
        rank, _ = join()
        for each in (is_ordered_by_a_chain_of_messages, is_ordered_by_a_store, appends_to_one_log):
            each(rank)
        for each in (takes_a_lock, polls_for_a_renamed_file, polls_for_markers, polls_a_status):
            each(rank)
        fills_a_cache(rank)
        writes_its_part_of_one_file(rank)
        for each in (takes_a_folder_as_a_lock, polls_until_a_file_is_gone, lists_its_own_files):
            each(rank)
        collects_files_as_they_come_and_removes_their_folder(rank)

    Cluster(3, shrink_budget=0).explore(4, program)
    assert "file-race" in Cluster(3).run(program).checked
    assert Path("count").read_text() == "3" and Path("parts").read_text() == "xxx"


@pytest.mark.parametrize("is_after_joining", [False, True])
def test_explore_delays_ranks_at_their_start(is_after_joining: bool) -> None:
    def program() -> None:
        if is_after_joining:
            join()
        if os.environ["RANK"] == "0":
            Path("vocabulary").write_text("words")
        Path("vocabulary").read_text()
        if not is_after_joining:
            join()
        dist.barrier()

    cluster = Cluster(2, allow=["file-race"], shrink_budget=5)
    with pytest.raises(RankFailed, match="FileNotFoundError") as failure:
        cluster.explore(20, program)
    assert re.search(r"rank 0's spend .* at .*(test_check_file_race|common).py", str(failure.value))
