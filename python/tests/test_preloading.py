"""A script's libraries are imported once, unless the ranks could tell."""

import sys
from pathlib import Path

import pytest

from trainyard_torch._launcher import main

MEET = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
dist.all_reduce(torch.ones(1))
"""
# All ranks show the same number if one process has imported the library for all.
WHO = "import os\nIMPORTER = os.getpid()\n"


@pytest.fixture(autouse=True)
def project(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    (tmp_path / "site-packages").mkdir()
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    monkeypatch.chdir(tmp_path)


def install(**libraries: str) -> None:
    for name, source in libraries.items():
        Path("site-packages", f"{name}.py").write_text(WHO + source)


def printed(
    script: str, capsys: pytest.CaptureFixture[str], flags: str = "--nnodes 2"
) -> list[list[str]]:
    """The words that each rank has printed."""
    Path("train.py").write_text(script + MEET)
    assert main([*flags.split(), "train.py"]) == 0
    words: dict[str, list[str]] = {}
    for line in capsys.readouterr().out.splitlines():
        rank, _, text = line.partition("] ")
        words.setdefault(rank, []).extend(text.split())
    return [words[rank] for rank in sorted(words)]


@pytest.mark.parametrize(
    "start",
    [
        "import heavy",
        '"""Trains."""\nimport os\ndef f(): pass\nfrom heavy import IMPORTER\nimport heavy',
        "import own.models\nimport heavy",
    ],
)
def test_a_library_is_imported_once(start: str, capsys: pytest.CaptureFixture[str]) -> None:
    install(heavy="import ctypes.util\nctypes.util.find_library('m')")
    Path("own").mkdir()
    Path("own/models.py").write_text("import heavy, os\nprint(os.environ['RANK'])")
    first, second = printed(f"{start}\nimport os\nprint(heavy.IMPORTER, os.getpid())", capsys)
    assert first[-2] == second[-2] and len({first[-2], first[-1], second[-1]}) == 3
    assert (first[:-2], second[:-2]) == ((["0"], ["1"]) if "own" in start else ([], []))
    assert "heavy" not in sys.modules


@pytest.mark.parametrize(
    "source",
    [
        "VALUE = os.environ['RANK']",
        "VALUE = dict(os.environ)['RANK']",
        "import socket\nVALUE = socket.gethostname()",
        "import platform\nVALUE = platform.node()",
        "import random\nVALUE = random.random()",
        "import torch\nVALUE = torch.rand(()).item()",
        "import random\nown = random.Random()\ndef __getattr__(name): return own.random()",
        "import numpy\nown = numpy.random.default_rng()\ndef __getattr__(_): return own.random()",
        "VALUE = f'log.{os.getpid()}'",
        "from inner import VALUE",
        "import beside\nVALUE = beside.PID",
    ],
)
def test_what_differs_between_real_ranks_differs_here(
    source: str, capsys: pytest.CaptureFixture[str]
) -> None:
    install(heavy="", particular=source, inner="VALUE = os.getenv('RANK')")
    Path("beside.py").write_text("import os\nPID = os.getpid()")
    script = "import particular, heavy\nprint(heavy.IMPORTER, particular.VALUE)"
    first, second = printed(script, capsys)
    assert first[0] == second[0] and first[1] != second[1]


@pytest.mark.parametrize("start", [b"\xef\xbb\xbf", b"# coding: latin-1\r\n# \xe9\r\n", b"'\\d'\n"])
def test_a_script_is_read_as_python_reads_it(start, capsys):
    install(heavy="")
    Path("train.py").write_bytes(start + b"import heavy\r\nprint(heavy.IMPORTER)" + MEET.encode())
    assert main("--nnodes 2 train.py".split()) == 0
    output, errors = capsys.readouterr()
    first, second = (line.split()[-1] for line in output.splitlines())
    assert first == second and "<unknown>" not in errors


def test_a_library_sees_what_the_script_has_set_before(capsys: pytest.CaptureFixture[str]) -> None:
    install(heavy="MODE = os.environ.get('MODE')")
    script = "import os\nos.environ['MODE'] = 'quick'\nimport heavy\nprint(heavy.MODE)"
    assert printed(script, capsys) == [["quick"]] * 2


def test_a_library_sees_what_one_that_is_left_to_the_ranks_has_set_before(
    capsys: pytest.CaptureFixture[str],
) -> None:
    install(
        heavy="MODE = os.environ.get('MODE')",
        particular="os.environ['RANK']\nos.environ['MODE'] = 'quick'\nimport heavy",
    )
    assert printed("import particular, heavy\nprint(heavy.MODE)", capsys) == [["quick"]] * 2


def test_each_rank_gets_the_output_and_the_variables_of_the_import(
    capsys: pytest.CaptureFixture[str],
) -> None:
    install(heavy="print('hello', os.environ['WORLD_SIZE'])\nos.environ['MODE'] = 'quick'")
    script = "import heavy, os\nprint(os.environ['MODE'], heavy.IMPORTER)"
    first, second = printed(script, capsys)
    assert first == second and first[:3] == ["hello", "2", "quick"]


def test_each_rank_has_the_thread_that_the_import_starts(
    capsys: pytest.CaptureFixture[str],
) -> None:
    waits = "threading.Thread(target=threading.Event().wait, daemon=True)"
    install(heavy=f"import threading\nthread = {waits}\nthread.start()")
    assert printed("import heavy\nprint(heavy.thread.is_alive())", capsys) == [["True"]] * 2


def test_a_search_keeps_the_files_of_an_import_private(capsys: pytest.CaptureFixture[str]) -> None:
    install(heavy="open(f'cache {os.getpid()}', 'w').close()")
    script = "import heavy, os\nprint(os.path.exists(f'cache {os.getpid()}'))"
    assert printed(script, capsys, "--nnodes 2 --explore 2") == [["True"]] * 2
    assert not list(Path().glob("cache*"))


@pytest.mark.parametrize(
    "source, complaint",
    [
        ("raise OSError('no driver')", "OSError: no driver"),
        ("os.abort()", "SIGABRT"),
        ("while True: pass", "wall_limit"),
    ],
)
def test_an_import_that_fails_is_a_ranks_failure(
    source: str, complaint: str, capsys: pytest.CaptureFixture[str]
) -> None:
    install(heavy=source)
    Path("train.py").write_text("import heavy")
    assert main("--nnodes 2 --wall-limit 2 train.py".split()) == 1
    diagnosis = capsys.readouterr().err
    assert complaint in diagnosis and "rank 0" in diagnosis


def test_the_ranks_that_a_script_spawns_share_its_libraries(
    capsys: pytest.CaptureFixture[str],
) -> None:
    install(heavy="")
    Path("train.py").write_text(
        "import heavy, torch, torch.distributed as dist\n"
        "def train(rank):\n"
        "    dist.init_process_group('gloo', 'tcp://localhost:1', rank=rank, world_size=2)\n"
        "    dist.all_reduce(total := torch.tensor(heavy.IMPORTER))\n"
        "    print(int(total) == 2 * heavy.IMPORTER)\n"
        "if __name__ == '__main__':\n"
        "    torch.multiprocessing.spawn(train, nprocs=2)\n"
    )
    assert main(["train.py"]) == 0
    assert capsys.readouterr().out.count("True") == 2
