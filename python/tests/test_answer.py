"""What `trainyard-run` says of a dry run: as text, as JSON and as a page."""

import html.parser
import json
from pathlib import Path

import pytest

from trainyard_torch._launcher import main

SCRIPT = """\
import os, sys, torch, torch.distributed as dist
torch.cuda.set_device(int(os.environ['LOCAL_RANK']))
dist.init_process_group('nccl')
model = torch.nn.Linear(8192, 8192, bias=False).cuda()
model = torch.compile(torch.nn.parallel.DistributedDataParallel(model))
optimizer = torch.optim.SGD(model.parameters())
while True:
    loss = model(torch.randn(int(sys.argv[1]), 8192, device='cuda')).sum()  # <script>&amp;
    loss.backward()
    optimizer.step()
    open('log', 'a').write(str(loss.item()))
"""
FLAGS = "--dry-run --nnodes 64 --nproc-per-node 8 --steps 3 --json a.json --report a.html".split()


@pytest.fixture(autouse=True)
def script(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.chdir(tmp_path)
    Path("train.py").write_text(SCRIPT)


class Page(html.parser.HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.tags: list[str] = []
        self.text = ""
        self.feed(Path("a.html").read_text())

    def handle_starttag(self, tag: str, attrs: object) -> None:
        self.tags.append(tag)

    def handle_data(self, data: str) -> None:
        self.text += data


def test_all_forms_give_the_same_answer(capsys: pytest.CaptureFixture[str]) -> None:
    assert main([*FLAGS, "--allow", "file-race", "train.py", "65536"]) == 0
    answer = json.loads(Path("a.json").read_text())
    assert [answer[name] for name in ("passed", "ranks", "ranks_run", "steps")] == [True, 512, 5, 3]
    assert answer["collectives"] > 3 and 4 << 30 < answer["peak_allocated_bytes"] < 8 << 30
    assert sum(answer["seconds_by_kind"].values()) == pytest.approx(answer["step_seconds"])
    page = Page()
    for form in (capsys.readouterr().err, page.text):
        assert f"{answer['peak_reserved_bytes'] / 2**30:.2f} GiB reserved" in form
        assert "5 of 512" in form and "1.0 at train.py:11" in form and "Compiled code" in form
        assert "train.py:8" in form and "# <script>&amp;" in form
    assert "script" not in page.tags and page.tags.count("polyline") >= 2
    assert "torch.float32[65536, 8192]" in page.text
    assert not Path("log").exists()


def test_a_failure_replaces_an_earlier_answer(capsys: pytest.CaptureFixture[str]) -> None:
    Path("a.json").write_text('{"passed": true}')
    assert main([*FLAGS, "train.py", "2000000"]) == 1
    answer = json.loads(Path("a.json").read_text())
    assert (answer["passed"], answer["error"]) == (False, "RankFailed")
    for form in (capsys.readouterr().err, answer["message"], Page().text):
        assert "OutOfMemoryError" in form and "256.00 MiB  weights" in form
        assert "61.04 GiB  train.py:8" in form


@pytest.mark.parametrize("flag", ["--json", "--report"])
@pytest.mark.parametrize("file", ["missing/answer", ".", ""])
def test_a_wrong_path_is_refused_at_once(
    flag: str, file: str, capsys: pytest.CaptureFixture[str]
) -> None:
    with pytest.raises(SystemExit, match="2"):
        main([flag, file, "train.py"])
    assert "cannot be written" in capsys.readouterr().err
