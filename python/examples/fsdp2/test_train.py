import pytest
from train import main

import trainyard_torch as trainyard

FULL_SIZE = "--layers 8 --width 8192 --rows 16384 --steps 3 --save-every 1000".split()


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_it_resumes_exactly_after_any_crash():
    assert trainyard.Cluster(2).crash_everywhere(main, []).runs > 3


def test_it_resumes_on_more_ranks():
    trainyard.Cluster(2).run(main, ["--steps", "2"])
    assert trainyard.Cluster(4).run(main, ["--steps", "5"]).steps == 3


def test_the_full_size_fits_on_128_gpus_and_not_on_one():
    cluster = trainyard.Cluster(128, ranks_per_node=8, gpu="h100", dry_run=True)
    assert cluster.run(main, FULL_SIZE).peak_reserved_bytes < 40 * 2**30
    with pytest.raises(trainyard.RankFailed, match="out of memory"):
        trainyard.Cluster(1, gpu="h100", dry_run=True).run(main, FULL_SIZE)
