"""Scripts that start their own ranks, and children that would make a real process group."""

import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import textwrap
from collections.abc import Callable
from pathlib import Path

import pytest
import torch.distributed as dist

from trainyard_torch import Cluster, RankFailed
from trainyard_torch._launcher import main

HEAD = """\
import os, sys, time, torch, torch.distributed as dist, torch.multiprocessing as mp
def join(rank, size):
    dist.init_process_group("gloo", "tcp://localhost:1", rank=rank, world_size=size)
"""

# It takes the rest of a script and the flags, and gives the status, the output and the errors.
Runner = Callable[[str, str], tuple[int, list[str], str]]


@pytest.fixture
def run(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch, capsys: pytest.CaptureFixture[str]
) -> Runner:
    monkeypatch.chdir(tmp_path)

    def run(script: str, flags: str) -> tuple[int, list[str], str]:
        Path("train.py").write_text(HEAD + textwrap.dedent(script).lstrip())
        status = main([*flags.split(), "train.py"])
        printed = capsys.readouterr()
        return status, printed.out.splitlines(), printed.err

    return run


def test_spawned_processes_are_ranks_and_the_script_runs_once(run: Runner) -> None:
    script = """
        LEVEL = "imported"
        def work(rank, size, results, shared):
            join(rank, size)
            dist.all_reduce(total := torch.ones(1))
            time.sleep(3600)
            shared[rank] += size
            results.put((int(total), LEVEL, os.getenv("RANK"), os.getenv("WORLD_SIZE")))
        if __name__ == "__main__":
            LEVEL = "set by the script"
            os.mkdir("once")
            results, shared = mp.get_context("spawn").SimpleQueue(), torch.zeros(3).share_memory_()
            for size in (torch.cuda.device_count(), 3):
                mp.spawn(work, (size, results, shared), size)
                print(*{results.get() for _ in range(size)}, shared.tolist())
                os.environ["WORLD_SIZE"] = "3"
    """
    status, lines, errors = run(script, "--trace trace.json")
    assert (status, lines) == (
        0,
        [
            "[rank 0] (2, 'imported', None, None) [2.0, 2.0, 0.0]",
            "[rank 0] (3, 'imported', None, '3') [5.0, 5.0, 3.0]",
        ],
    ), errors
    assert "2 ranks finished after 3600 s" in errors and "3 ranks finished" in errors
    assert "all_reduce" in Path("trace.json").read_text()


@pytest.mark.parametrize(
    ("line", "flags", "port"),
    [
        ("pass", "", None),
        ("os.environ.update(MASTER_ADDR='a', MASTER_PORT='29500')", "", 29500),
        ("'MASTER_ADDR' in os.environ; os.environ.setdefault('MASTER_PORT', '7')", "", 7),
        ("assert dist.is_torchelastic_launched()", "--master-port 6", 6),
        ("pass", "--master-addr a --master-port 8", 8),
        ("pass", "from the shell", 9),
    ],
)
def test_spawned_ranks_have_an_address_only_if_they_would_on_a_cluster(
    line: str, flags: str, port: int | None, run: Runner, monkeypatch: pytest.MonkeyPatch
) -> None:
    script = f"""
        def work(rank):
            dist.init_process_group("gloo", rank=rank, world_size=1)
            print(os.environ["MASTER_PORT"])
        if __name__ == "__main__":
            assert os.environ["MASTER_ADDR"]
            {line}
            mp.spawn(work)
    """
    if flags == "from the shell":
        monkeypatch.setenv("MASTER_ADDR", "a")
        monkeypatch.setenv("MASTER_PORT", "9")
        flags = ""
    status, lines, errors = run(script, flags)
    assert (status, lines) == ((0, [f"[rank 0] {port}"]) if port else (1, [])), errors
    assert ("MASTER_ADDR expected, but not set" in errors) == (port is None)


def test_a_script_that_does_not_join_at_once_can_talk_to_its_ranks(run: Runner) -> None:
    script = """
        def work(rank, pipe):
            join(rank, 2)
            if rank:
                pipe.send(pipe.recv() * 10**6)
        if __name__ == "__main__":
            ours, theirs = mp.Pipe()
            context = mp.spawn(work, (theirs,), 2, join=False)
            ours.send("x")
            print(len(ours.recv()), context.join())
    """
    assert run(script, "--allow nothing-tested")[:2] == (0, ["[rank 0] 1000000 True"])


def test_a_hang_of_spawned_ranks_ends_the_script_with_their_lines(run: Runner) -> None:
    script = """
        def work(rank):
            join(rank, 2)
            if rank:
                dist.barrier()
        if __name__ == "__main__":
            try:
                mp.spawn(work, nprocs=2)
            except BaseException:
                pass
    """
    status, _, errors = run(script, "--max-restarts 1")
    assert status == 1 and errors.count("at train.py:7 in work: dist.barrier()") == 1


def test_spawn_raises_a_ranks_exception(run: Runner) -> None:
    script = """
        def work(rank):
            1 / (1 - rank)
        if __name__ == "__main__":
            try:
                mp.spawn(work, nprocs=2)
            except mp.ProcessRaisedException as error:
                print(error.error_index)
                raise
    """
    status, lines, errors = run(script, "")
    assert (status, lines) == (1, ["[rank 0] 1"])
    assert errors.startswith("trainyard-run: rank 1 raised ZeroDivisionError")


@pytest.mark.parametrize(
    ("script", "phrase"),
    [
        ("mp.spawn(join, (2,), 2)", "finished its bootstrapping phase"),
        ("if __name__ == '__main__': mp.spawn(lambda rank: 0)", "Can't pickle"),
    ],
)
def test_what_a_real_spawn_refuses_is_refused(script: str, phrase: str, run: Runner) -> None:
    status, _, errors = run(script, "")
    assert status == 1 and phrase in errors


def test_flags_apply_to_the_spawned_ranks(run: Runner) -> None:
    script = """
        import trainyard_torch
        def work(rank):
            join(rank, 3)
            trainyard_torch.spend(rank)
            if rank:
                dist.send(torch.ones(1), 0)
            else:
                assert [dist.recv(torch.ones(1)) for _ in range(2)] == [1, 2]
        if __name__ == "__main__":
            mp.spawn(work, nprocs=3)
    """
    assert "3 ranks finished after 10 s" in run(script, "--straggler 2:5")[2]
    status, _, errors = run(script, "--explore 100 --shrink-budget 0")
    assert status == 1 and "TRAINYARD_SEED" in errors


def test_the_ranks_of_torchruns_agent_are_simulated(run: Runner) -> None:
    script = """
        dist.init_process_group("gloo")
        dist.all_reduce(total := torch.ones(1))
        assert os.environ["TORCHELASTIC_RESTART_COUNT"] == "1"
        print(int(total), os.environ["GROUP_RANK"], os.environ["ROLE_NAME"], *sys.argv[1:])
    """
    flags = "--nnodes 2 --nproc-per-node 2 --max-restarts 1 --role a --local-ranks-filter 1"
    status, lines, errors = run(script, f"-m torch.distributed.launch {flags} --log-dir logs")
    assert (status, sorted(lines)) == (
        0,
        ["[rank 1] 4 0 a --local-rank=1", "[rank 3] 4 1 a --local-rank=1"],
    ), errors
    status, _, errors = run(script, "--nproc-per-node 2 -m torch.distributed.run --log-dir logs")
    assert status == 1 and "without --nproc-per-node" in errors


@pytest.mark.parametrize("start", ["fork", "subprocess"])
def test_a_child_that_makes_a_group_fails_the_run_before_it_opens_a_port(start: str) -> None:
    # A child that tried to listen on this port would fail in other words.
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"tcp://127.0.0.1:{taken.getsockname()[1]}"

        def child() -> None:
            dist.init_process_group("gloo", address, rank=0, world_size=1)

        def program() -> None:
            if os.environ["RANK"] == "1" and start == "fork":
                multiprocessing.get_context("fork").Process(target=child).start()
            elif os.environ["RANK"] == "1":
                code = f"import torch; torch.distributed.init_process_group('gloo', '{address}')"
                own = os.environ | {"PYTHONPATH": ""}
                subprocess.run([sys.executable, "-c", code], env=own)

        with pytest.raises(RankFailed, match="(?s)rank 1 has started.*trainyard-run --nproc") as e:
            Cluster(2).run(program)
    assert ("in child: dist.init_process_group" in str(e.value)) == (start == "fork")


def test_a_new_interpreter_that_uses_a_gpu_fails_the_run() -> None:
    command = [sys.executable, "-c", "import torch; torch.cuda.set_device(0)"]
    with pytest.raises(RankFailed, match="rank 0 has started a process that uses a GPU"):
        Cluster(1).run(subprocess.call, command)


def test_a_new_interpreter_may_import_the_compiler_and_ask_about_the_gpu() -> None:
    """Libraries do both when they are imported, and a spawned worker imports them again."""
    code = """import torch._dynamo
print(torch.cuda.get_device_name(torch.cuda.current_device()), torch.cuda.get_device_capability())
"""
    run = Cluster(1, gpu="a100").run(subprocess.check_output, [sys.executable, "-c", code])
    assert run.outputs == [b"NVIDIA A100-SXM4-80GB (8, 0)\n"]


def test_ctrl_c_ends_spawned_ranks(run: Runner) -> None:
    script = f"""
        def work(rank):
            print(os.getpid())
            time.sleep(1)
            os.kill({os.getpid()}, {signal.SIGINT})
            while True:
                pass
        if __name__ == "__main__":
            print(os.getpid())
            mp.spawn(work, nprocs=2)
    """
    # A test runner in the background may have been started with Ctrl-C ignored.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        status, lines, _ = run(script, "")
    finally:
        signal.signal(signal.SIGINT, handler)
    assert (status, len(lines)) == (130, 3)
    assert not any(os.path.exists(f"/proc/{line.split()[-1]}") for line in lines)


def test_other_children_run_with_their_own_sitecustomize_and_see_no_gpu(tmp_path: Path) -> None:
    (tmp_path / "sitecustomize.py").write_text("print('customized')")

    def program() -> bytes:
        own = os.environ | {"PYTHONPATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": "0"}
        code = "import os; print([os.environ['CUDA_VISIBLE_DEVICES']])"
        return subprocess.check_output([sys.executable, "-c", code], env=own)

    assert Cluster(1).run(program).outputs == [b"customized\n['']\n"]
