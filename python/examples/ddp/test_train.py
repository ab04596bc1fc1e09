import pytest
from train import main

import trainyard_torch as trainyard


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_four_ranks_learn_what_one_does():
    alone = trainyard.Cluster(1).run(main, ["--checkpoint", "alone.pt"])
    together = trainyard.Cluster(4).run(main, ["--checkpoint", "together.pt"])
    assert together.outputs == pytest.approx(alone.outputs * 4, rel=1e-4)
    # Before training, the loss is about 5.
    assert alone.outputs[0] < 1
    assert {"replicas", "same-data", "same-order"} <= set(together.checked)


def test_no_late_rank_breaks_it():
    assert trainyard.Cluster(2).explore(4, lambda: main([])).runs == 4


def test_it_resumes_exactly_after_any_crash():
    assert trainyard.Cluster(2).crash_everywhere(main, []).runs > 3
