"""In a search, a run's files behave as real ones do, and the user's stay as they were."""

import ctypes
import mmap
import os
import random
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest
import torch
import torch.distributed as dist
from programs.common import join

from trainyard_torch import Cluster, Error, InvalidInput, Run
from trainyard_torch._launcher import main


def tree(folder: Path) -> dict[str, object]:
    found: dict[str, object] = {}
    for parent, folders, files in os.walk(folder):
        for path in (Path(parent, name) for name in folders + files):
            contents = (
                os.readlink(path) if path.is_symlink() else path.is_dir() or path.read_bytes()
            )
            found[str(path.relative_to(folder))] = (contents, path.lstat().st_mode)
    return found


def populate(folder: Path) -> Path:
    (folder / "a/b").mkdir(parents=True)
    for name in ("c", "a/c", "a/b/c", "a/b/a"):
        (folder / name).write_text(name)
    (folder / "b").symlink_to("a/b")
    return folder


def privately(function: Callable[[], Any], size: int = 1, **settings: Any) -> list[Any]:
    runs: list[Run[Any]] = []
    Cluster(size, fake_cuda=False, **settings).explore(1, function, runs.append)
    return runs[0].outputs


def at_random(folder: Path, seed: int) -> list[object]:
    """What each of many operations gives, and then all files."""
    draw = random.Random(seed)

    def write(path: str, mode: str) -> int:
        with open(path, mode) as file:
            return file.write("x" * draw.randrange(9))

    operations: list[Callable[[str, str], object]] = [
        *(lambda p, _, mode=mode: write(p, mode) for mode in ("w", "w", "a", "x", "r+")),
        lambda p, _: Path(p).read_text(),
        lambda p, _: sorted((e.name, e.is_dir(), e.is_symlink()) for e in os.scandir(p)),
        lambda p, _: os.path.isdir(p) or os.stat(p).st_size,
        lambda p, _: (os.access(p, os.R_OK), os.path.islink(p) and os.readlink(p)),
        lambda p, _: os.mkdir(p),
        lambda p, _: os.makedirs(p, exist_ok=True),
        lambda p, _: os.rmdir(p),
        lambda p, _: os.unlink(p),
        lambda p, _: shutil.rmtree(p),
        lambda p, _: os.truncate(p, 1),
        lambda p, _: os.chmod(p, 0o600) if os.path.isfile(p) else None,
        lambda p, q: os.symlink(os.path.basename(q), p),
        lambda p, q: bool(shutil.copy2(p, q)),
        os.rename,
        os.rename,
    ]
    os.chdir(folder)
    results: list[object] = []
    for _ in range(60):
        start = draw.choice(["", f"{folder}/"])
        one, other = (start + "/".join(draw.choices("abc", k=draw.randint(1, 3))) for _ in "12")
        index = draw.randrange(len(operations))
        try:
            result = operations[index](one, other)
        except OSError:
            result = "an error"
        results.append((index, one.removeprefix(start), other.removeprefix(start), result))
    return [*results, tree(folder)]


def test_private_files_behave_as_real_ones(tmp_path: Path) -> None:
    seeds = range(60)
    real, private = ([populate(tmp_path / f"{kind}{seed}") for seed in seeds] for kind in "rp")
    before = tree(tmp_path)
    found = privately(lambda: list(map(at_random, private, seeds)))[0]
    assert tree(tmp_path) == before
    expected = Cluster(1).run(lambda: list(map(at_random, real, seeds))).outputs[0]
    for seed in seeds:
        assert found[seed] == expected[seed], seed
    assert tree(tmp_path) != before


def test_native_writers_children_and_the_callers_open_files_are_private(tmp_path: Path) -> None:
    populate(tmp_path)

    def program() -> object:
        seen = tree(tmp_path)
        torch.save(torch.ones(3), tmp_path / "c")
        libc = ctypes.CDLL(None)
        assert libc.unlink(os.fsencode(tmp_path / "a/c")) == 0
        command = "mkdir new && echo child > new/file && mv a/b new && ls new && cat new/b/c"
        printed = subprocess.run(command, shell=True, cwd=tmp_path, capture_output=True).stdout
        os.chdir(tmp_path / "new")
        with tempfile.TemporaryFile(dir=".") as nameless, open("../log") as log:
            print("rank", file=callers, flush=True)
            return seen, printed, os.getcwd(), torch.load("../c"), log.read(), nameless.write(b"")

    with open(tmp_path / "log", "w") as callers:
        print("caller", file=callers, flush=True)
        before = tree(tmp_path)

        def check(run: Run[Any]) -> None:
            seen, printed, folder, loaded, log, _ = run.outputs[0]
            assert (seen, printed, log) == (before, b"b\nfile\na/b/c", "caller\nrank\n")
            assert folder == str(tmp_path / "new") and loaded.sum() == 3

        assert Cluster(1).explore(3, program, check).runs == 3
    assert tree(tmp_path) == before


def test_odd_links_names_and_rights_behave_as_real_ones(tmp_path: Path) -> None:
    def program(folder: Path) -> object:
        os.chdir(folder)
        for name, device in (("c", "/dev/null"), ("log", "/dev/stdout")):
            Path(name).unlink(missing_ok=True)
            os.symlink(device, name)
            Path(name).write_text("\n")
        errors = []
        for name in ("new/", "a/c/", "missing/../new", "a/c/../new"):
            with pytest.raises(OSError) as error:
                open(name, "w")
            errors.append(type(error.value))
        Path("a/b/c").write_text("in place")
        os.rename("a", "moved")
        for mask in (0, 0o077):
            os.umask(mask)
            os.mkdir(f"under{mask}")
            Path(f"under{mask}/file").touch()
        os.chdir("old (deleted)")
        Path("file").touch()
        return errors, tree(folder), os.stat(folder / "moved/b").st_mtime

    real, private = (populate(tmp_path / name) for name in ("real", "private"))
    for folder in (real, private):
        (folder / "old (deleted)").mkdir(0o750)
        (folder / "a/b").chmod(0o555)
        os.utime(folder / "a/b", (5, 5))
    before = tree(private)
    found = privately(lambda: program(private))
    assert tree(private) == before
    assert found == Cluster(1).run(lambda: program(real)).outputs


def test_a_restart_finds_the_link_that_has_replaced_a_folder(tmp_path: Path) -> None:
    before = tree(populate(tmp_path))

    def program() -> list[str]:
        os.chdir(tmp_path)
        if not os.path.exists("done"):
            if os.path.islink("latest"):
                os.unlink("latest")
            os.makedirs("latest/b", exist_ok=True)
            shutil.rmtree("latest")
            os.symlink(tmp_path / "a", "latest")
            Path("done").touch()
        return sorted(os.listdir("latest/b"))

    assert Cluster(1).crash_everywhere(program).runs > 1
    assert tree(tmp_path) == before


def test_only_bytecode_is_real_under_the_prefix_for_it(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    def program() -> None:
        (tmp_path / "c").write_text("new")
        shutil.rmtree(tmp_path / "a")

    before = tree(populate(tmp_path))
    monkeypatch.setattr(sys, "pycache_prefix", str(tmp_path))
    privately(program)
    assert before.items() <= tree(tmp_path).items()


def test_what_cannot_be_private_is_refused_unless_it_is_under_real_files(tmp_path: Path) -> None:
    for name in ("real", "other"):
        (tmp_path / name).mkdir()

    def makes_a_pipe(name: str) -> None:
        (tmp_path / name / "file").touch()
        try:
            os.mkfifo(tmp_path / name / "pipe")
        except OSError:
            pass

    real = [tmp_path / "real"]
    with pytest.raises(Error, match="(?s)makes the pipe .*other/pipe.*os.mkfifo.*--real-files"):
        privately(lambda: makes_a_pipe("other"), real_files=real)
    with pytest.raises(Error, match="makes the socket"):
        privately(lambda: socket.socket(socket.AF_UNIX).bind(str(tmp_path / "other/s")))
    privately(lambda: makes_a_pipe("real"), real_files=real)
    assert os.listdir(tmp_path / "other") == []
    assert sorted(os.listdir(tmp_path / "real")) == ["file", "pipe"]


def test_a_search_names_the_lines_of_ranks_that_the_script_spawns(
    tmp_path: Path, capsys: pytest.CaptureFixture[str]
) -> None:
    (script := tmp_path / "train.py").write_text(
        "import torch\n"
        "def work(rank):\n"
        "    torch.save(rank, __file__ + '.pt')\n"
        "if __name__ == '__main__':\n"
        "    torch.multiprocessing.spawn(work, nprocs=2)\n"
    )
    assert main(["--no-fake-cuda", "--crash-everywhere", str(script)]) == 1
    assert re.search("(?s)file-race.*train.py:3 in work", capsys.readouterr().err)


def test_a_huge_file_is_not_copied(tmp_path: Path) -> None:
    with open(tmp_path / "huge", "w") as file:
        file.truncate(5 << 30)
    assert privately(lambda: open(tmp_path / "huge", "rb").read(1)) == [b"\0"]
    with pytest.raises(Error, match="5.0 GiB is over the limit"):
        privately(lambda: open(tmp_path / "huge", "r+b"))


def test_a_search_that_is_killed_leaves_the_files_as_they_were(tmp_path: Path) -> None:
    project = populate(tmp_path / "project")
    (project / "helper.py").write_text("")
    (project / "train.py").write_text(
        "import os, shutil, torch, helper\n"
        "shutil.rmtree('a')\n"
        "print('writing', flush=True)\n"
        "while True:\n"
        "    try: torch.save(torch.ones(9), 'c'); os.replace('c', 'b')\n"
        "    except Exception: pass\n"
    )
    before = tree(project)
    (tmp_path / "temporary").mkdir()
    command = [sys.executable, "-m", "trainyard_torch", "--crash-everywhere", "train.py"]
    environment = os.environ | {"TMPDIR": str(tmp_path / "temporary")}
    with subprocess.Popen(command, cwd=project, env=environment, stdout=subprocess.PIPE) as search:
        assert search.stdout and search.stdout.readline() == b"[rank 0] writing\n"
        search.send_signal(signal.SIGKILL)
    while list((tmp_path / "temporary").glob("trainyard-*")):
        time.sleep(0.05)
    assert tree(project) == before


@pytest.mark.parametrize("is_search", [False, True])
def test_each_node_has_a_disk_and_a_name_of_its_own(is_search: bool, tmp_path: Path) -> None:
    (tmp_path / "data").write_text("all have this")

    def program() -> object:
        rank, _ = join()
        os.chdir(tmp_path)
        if rank == 0:
            torch.save(1, "checkpoint")
        dist.barrier()
        name = socket.gethostname()
        assert name == os.uname().nodename and socket.gethostbyname(name).startswith("127.")
        return name, os.getcwd(), sorted(os.listdir(tmp_path)), Path("data").read_text()

    settings: Any = dict(ranks_per_node=2, local_disks=[tmp_path])
    found = (
        privately(program, 4, **settings)
        if is_search
        else Cluster(4, **settings).run(program).outputs
    )
    first = ("node-0", str(tmp_path), ["checkpoint", "data"], "all have this")
    second = ("node-1", str(tmp_path), ["data"], "all have this")
    assert found == [first, first, second, second]
    assert (tmp_path / "node-0/checkpoint").exists() != is_search


def test_a_restart_has_what_its_node_had_before_the_run(tmp_path: Path) -> None:
    (tmp_path / "data").write_text("all have this")

    def program() -> str:
        (tmp_path / "done").exists()
        (tmp_path / "done").touch()
        return (tmp_path / "data").read_text()

    assert Cluster(1, local_disks=[tmp_path]).crash_everywhere(program).runs == 2
    assert os.listdir(tmp_path) == ["data"]


def test_without_a_filter_a_search_is_refused_and_a_plain_run_is_not(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    def program() -> int:
        (tmp_path / "file").write_text("")
        return 0

    monkeypatch.setattr("trainyard_torch._syscalls.IS_KNOWN_MACHINE", False)
    with pytest.raises(InvalidInput, match="seccomp.*--real-files /"):
        privately(program)
    assert os.listdir(tmp_path) == []
    assert "file-race" not in Cluster(2).run(program).checked
    assert privately(program, real_files=["/"]) == [0]
    with pytest.raises(InvalidInput, match="dry runs.*seccomp"):
        Cluster(1, dry_run=True).run(program)
    assert Cluster(1, dry_run=True, real_files=["/"]).run(program).outputs == [0]


def test_a_file_that_the_caller_has_mapped_for_writing_is_refused(tmp_path: Path) -> None:
    (tmp_path / "file").write_bytes(b"old")
    with open(tmp_path / "file", "r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
        with pytest.raises(Error, match="has mapped .*file for writing"):
            privately(lambda: mapped.write(b"new"))
    assert (tmp_path / "file").read_bytes() == b"old"


def test_a_terminal_shows_the_progress_of_a_search(
    capsys: pytest.CaptureFixture[str], monkeypatch: pytest.MonkeyPatch
) -> None:
    Cluster(1).explore(3, int)
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    Cluster(1).explore(3, int)
    assert capsys.readouterr().err.endswith("explore: run 3 of 3\x1b[K\r\x1b[K\r")


@pytest.mark.parametrize(
    "settings", [{"real_files": "/tmp"}, {"real_files": [3]}, {"local_disks": ["/no/such/folder"]}]
)
def test_bad_paths_are_refused(settings: Any) -> None:
    with pytest.raises(InvalidInput):
        Cluster(2, **settings)
