#!/usr/bin/env python3
"""Follows the guide's two pages on Rust in a new crate, and compares the output with theirs."""

import doctest
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
TARGET = ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "guide"

# The bugs that the reader is asked to make, in the page's order, as replacements in its code.
BUGS = [
    {"for _ in 0..100 {\n": "for _ in 0..100 {\nif w.rank() == 0 { return Ok(slope); }\n"},
    {"w.barrier().await?;": ""},
    {
        "(mut slope, mut velocity)": "mut slope",
        "unwrap_or(((0.0, 0.0), ()));": "unwrap_or((0.0, ())); let mut velocity = 0.0;",
        "&(slope, velocity)": "&slope",
    },
]


def blocks(page: str, language: str) -> list[str]:
    return re.findall(
        rf"(?s)```{language}\b.*?\n(.*?)```", (ROOT / "docs/guide" / page).read_text()
    )


def run(commands: str, folder: Path, *, fails: bool = False, shown: str = "") -> None:
    """Runs the commands, whose output must contain `shown`. In that, `...` stands for any text."""
    done = subprocess.run(
        ["bash", "-ec", commands],
        cwd=folder,
        # Optimising would only make the build longer.
        env=os.environ | {"CARGO_TARGET_DIR": str(TARGET), "CARGO_PROFILE_RELEASE_OPT_LEVEL": "0"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    if (done.returncode != 0) != fails:
        sys.exit(f"{done.stdout}\n`{commands}` should have {'failed' if fails else 'passed'}")
    if not doctest.OutputChecker().check_output(f"...{shown}...", done.stdout, doctest.ELLIPSIS):
        sys.exit(f"{done.stdout}\nThat is the output of `{commands}`. The guide shows:\n{shown}")


def write_a_trainer(folder: Path) -> Path:
    page = "rust-trainer.md"
    (set_up,) = blocks(page, "sh")
    run(set_up, folder)
    crate = folder / "my-trainer"
    shutil.copy(ROOT / "Cargo.lock", crate)
    main = crate / "src/main.rs"

    serial, *trainers = blocks(page, "rust")
    main.write_text(serial)
    run("cargo run", crate)
    for code, bug, shown in zip(trainers, BUGS, blocks(page, "text"), strict=True):
        main.write_text(code)
        run("cargo test", crate)
        for right, wrong in bug.items():
            code = code.replace(right, wrong)
        main.write_text(code)
        run("cargo test", crate, fails=True, shown=shown)
    return crate


def take_it_to_mpi(crate: Path) -> None:
    (feature,), (code,), (commands,), (shown,) = (
        blocks("mpi.md", language) for language in ("toml", "rust", "sh", "text")
    )
    with (crate / "Cargo.toml").open("a") as manifest:
        manifest.write(feature)
    (crate / "src/main.rs").write_text(code)
    (crate / "target").symlink_to(TARGET)
    commands = commands.replace("mpirun -n", shlex.quote(str(ROOT / ".ci/mpirun")))
    run(commands, crate, shown=shown)
    # The job has finished, so this time its result comes from the checkpoint.
    run(commands, crate, shown=shown)


with tempfile.TemporaryDirectory() as work:
    (Path(work) / "trainyard").symlink_to(ROOT)
    take_it_to_mpi(write_a_trainer(Path(work)))
print("the guide's pages on Rust print what they show")
