"""However a run ends, it leaves no process, file, descriptor or thread."""

import contextlib
import gc
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from programs.common import join

from trainyard_torch import Cluster, Error


def is_alive(pid: int) -> bool:
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


@pytest.fixture
def temporary(monkeypatch: pytest.MonkeyPatch) -> Iterator[Path]:
    """A folder for temporary files. The path of `tmp_path` may be too long for sockets."""
    with tempfile.TemporaryDirectory() as folder:
        monkeypatch.setattr(tempfile, "tempdir", folder)
        yield Path(folder)


@pytest.mark.parametrize("ending", ["return", "raise", "exit", "kill", "hang", "loop", "interrupt"])
def test_nothing_is_left(ending: str, tmp_path: Path, temporary: Path) -> None:
    caller = os.getpid()

    def program() -> None:
        rank, _ = join()
        daemon = subprocess.Popen(["sleep", "1000"], start_new_session=True)
        batches = iter(torch.utils.data.DataLoader(torch.ones(99), num_workers=1))
        next(batches)
        pids = [os.getpid(), os.getppid(), daemon.pid, batches._workers[0].pid]
        (tmp_path / f"pids {rank}").write_text(" ".join(map(str, pids)))
        Path(os.environ["TRAINYARD_DIR"], "file").touch()
        dist.barrier()
        if rank == 0:
            return
        if ending == "raise":
            raise ValueError
        if ending == "exit":
            os._exit(3)
        if ending == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if ending == "hang":
            dist.barrier()
        if ending == "interrupt":
            os.kill(caller, signal.SIGINT)
        while ending != "return":
            pass

    expected = KeyboardInterrupt if ending == "interrupt" else Error
    # A test runner in the background may have been started with Ctrl-C ignored.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with contextlib.nullcontext() if ending == "return" else pytest.raises(expected):
        Cluster(2, wall_limit=5 if ending == "loop" else 60).run(program)
    signal.signal(signal.SIGINT, handler)
    pids = [int(pid) for file in tmp_path.glob("pids *") for pid in file.read_text().split()]
    assert len(pids) == 8 and not any(os.path.exists(f"/proc/{pid}") for pid in pids)
    # LLVM's OpenMP makes a file for each process. A rank that ends its own loader's worker leaves
    # that worker's, as it does outside the simulator.
    ended_by_us = pids[::4]
    if ending not in ("return", "raise"):
        ended_by_us.append(int((tmp_path / "pids 1").read_text().split()[3]))
    assert not [file for pid in ended_by_us for file in Path("/dev/shm").glob(f"__KMP_*_{pid}_*")]
    assert not [left for left in temporary.iterdir() if not left.name.startswith("torchinductor")]


def test_nothing_is_left_when_the_caller_is_killed(tmp_path: Path) -> None:
    script = (
        "import os\nprint(os.getpid(), os.getppid(), os.environ['TRAINYARD_DIR'])\nwhile 1: pass"
    )
    (tmp_path / "script.py").write_text(script)
    command = [sys.executable, "-m", "trainyard_torch", str(tmp_path / "script.py")]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as caller:
        assert caller.stdout
        *_, rank, server, folder = caller.stdout.readline().split()
        caller.kill()
    deadline = time.monotonic() + 60
    while is_alive(int(server)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not is_alive(int(server)) and not is_alive(int(rank)) and not os.path.exists(folder)


def test_two_hundred_runs_leak_nothing() -> None:
    def program(fails: bool) -> None:
        join()
        dist.all_reduce(torch.ones(2 if fails and dist.get_rank() else 1))

    def run(times: int) -> tuple[int, int, int]:
        for index in range(times):
            with pytest.raises(Error) if index % 2 else contextlib.nullcontext():
                Cluster(2).run(program, index % 2 == 1)
        gc.collect()
        return len(os.listdir("/proc/self/fd")), threading.active_count(), len(gc.get_objects())

    before, after = run(4), run(200)
    assert after[0] <= before[0] and after[1] <= before[1] and after[2] - before[2] < 100
    with pytest.raises(ChildProcessError):
        os.waitpid(-1, os.WNOHANG)


def test_coverage_sees_the_lines_that_ranks_run(tmp_path: Path) -> None:
    coverage = pytest.importorskip("coverage")
    (tmp_path / "script.py").write_text(
        "import os, trainyard_torch\n"
        "def program():\n"
        "    if os.environ['RANK'] == '1':\n"
        "        return 1\n"
        "    if os.environ['RANK'] == '2':\n"
        "        return 2\n"
        "trainyard_torch.Cluster(2).run(program)\n"
    )
    command = [sys.executable, "-m", "coverage", "run", "--branch", "--source=.", "script.py"]
    subprocess.run(command, cwd=tmp_path, check=True)
    data = coverage.CoverageData(str(tmp_path / ".coverage"))
    data.read()
    assert sorted(data.lines(str(tmp_path / "script.py"))) == [1, 2, 3, 4, 5, 7]
