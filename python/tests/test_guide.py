"""The manual's commands print what it shows, and the projects to copy pass their tests."""

import doctest
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def for_each_page_with(language):
    pages = [page for page in ROOT.glob("docs/**/*.md") if f"```{language}\n" in page.read_text()]
    return pytest.mark.parametrize("page", sorted(pages), ids=lambda page: page.name)


def shell(command, folder):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    own = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    return subprocess.run(
        ["bash", "-c", command],
        cwd=folder,
        env=own | {"PATH": path},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


@for_each_page_with("console")
def test_the_commands_of_a_page_print_what_it_shows(page, tmp_path):
    """A block of Python is the file that its first line names, and `cat` shows a file to make.

    In a command's output, `...` stands for any text.
    """
    for language, text in re.findall(r"(?s)```(\w+)\n(.*?)```", page.read_text()):
        if language == "python":
            (tmp_path / text.split()[1]).write_text(text)
        elif language == "json":
            (tmp_path / "config.json").write_text(text)
        elif language == "console":
            for exchange in re.split(r"(?m)^\$ ", text)[1:]:
                command, _, shown = exchange.partition("\n")
                if command.startswith("cat "):
                    (tmp_path / command.removeprefix("cat ")).write_text(shown)
                    continue
                printed = shell(command, tmp_path).stdout
                flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
                assert doctest.OutputChecker().check_output(shown, printed, flags), printed


@for_each_page_with("pycon")
def test_python_reads_stored_files_as_a_page_shows(page, monkeypatch):
    pytest.importorskip("safetensors")
    monkeypatch.chdir(ROOT)
    (session,) = re.findall(r"(?s)```pycon\n(.*?)```", page.read_text())
    test = doctest.DocTestParser().get_doctest(session, {}, page.name, str(page), 0)
    assert doctest.DocTestRunner().run(test).failed == 0


@pytest.mark.parametrize("project", ["ddp", "fsdp2", "pipeline"])
def test_a_copy_of_a_project_passes_its_tests(project, tmp_path):
    shutil.copytree(ROOT / "python/examples" / project, tmp_path, dirs_exist_ok=True)
    run = shell("pytest -q", tmp_path)
    assert run.returncode == 0, run.stdout
