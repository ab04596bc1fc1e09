"""`trainyard.plan`, and its reading of configurations against the classes of transformers."""

import json
import os
import re
from pathlib import Path
from typing import Any

import pytest
import torch
import torch.distributed as dist

import trainyard_torch as trainyard

JOB: Any = dict(gpu="h100", gpus=1, batch=1, sequence=16384)
PLAIN: Any = dict(tensor=1, pipeline=1, sharding="none", micro_batch=1, recompute="none")
SMALL: Any = dict(layers=4, hidden=1024, gpu="a100", gpus=4, batch=8, sequence=1024)
SIZES: Any = dict(
    num_hidden_layers=30,
    hidden_size=2048,
    num_attention_heads=64,
    intermediate_size=384,
    vocab_size=1000,
    pad_token_id=0,
)
ALTERNATING = ["full_attention", "sliding_attention", "full_attention"] * 10
FAMILIES = """llama mistral qwen2 qwen3 gemma gemma2 gemma3_text gpt_neox mixtral qwen3_moe gpt_oss
    deepseek_v3""".split()
CONFIGS = [
    *({"model_type": family} for family in FAMILIES),
    *({"model_type": family, "attention_bias": True, "head_dim": 16} for family in FAMILIES[:-1]),
    {"model_type": "llama", "num_key_value_heads": 8, "mlp_bias": True},
    {"model_type": "qwen2", "num_key_value_heads": None, "use_sliding_window": True},
    {"model_type": "mistral", "sliding_window": None},
    {"model_type": "qwen3", "use_sliding_window": True, "layer_types": ALTERNATING},
    {"model_type": "gemma2", "layer_types": ALTERNATING, "tie_word_embeddings": False},
    {"model_type": "gemma3_text", "sliding_window_pattern": 4, "sliding_window": 512},
    {"model_type": "gpt_oss", "layer_types": ALTERNATING, "attention_bias": False},
    {"model_type": "mixtral", "num_local_experts": 4, "sliding_window": 1024},
    {"model_type": "qwen3_moe", "decoder_sparse_step": 2, "mlp_only_layers": [1, 2]},
    {"model_type": "qwen3_moe", "num_experts": 16, "use_sliding_window": True},
    {"model_type": "deepseek_v3", "q_lora_rank": None, "first_k_dense_replace": 0},
    {"model_type": "deepseek_v3", "attention_bias": True, "n_shared_experts": 2},
]


@pytest.mark.parametrize(
    "fields", CONFIGS, ids=lambda fields: " ".join(map(str, fields.values()))[:40]
)
def test_a_config_means_the_model_that_transformers_builds(fields: dict[str, Any]) -> None:
    transformers = pytest.importorskip("transformers")
    sparse = SIZES | fields
    config = transformers.AutoConfig.for_model(**sparse)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    [row] = trainyard.plan(sparse, **JOB, **PLAIN, expert=1)
    assert row.parameters == sum(each.numel() for each in model.parameters())
    # What transformers saves has every default, and the kind of each layer.
    [saved] = trainyard.plan(config, **JOB, **PLAIN, expert=1)
    assert (saved.parameters, saved.step_seconds) == (row.parameters, row.step_seconds)


def test_the_rows_are_those_of_the_search_best_first() -> None:
    rows = trainyard.plan(**SMALL | {"gpus": [2, 4]}, framework="megatron", tokens=1e9)
    assert len(rows) == 16 and rows[0].gpus == 4 and rows[0].close_to_best
    for row in rows:
        assert row.data * row.tensor * row.pipeline == row["gpus"]
        assert sum(row.seconds.values()) == pytest.approx(row.step_seconds)
        assert row.days == pytest.approx(1e9 / row.tokens_per_second / 86400)
    assert "Megatron" in rows.accuracy.runs


def test_a_measured_step_sets_the_level() -> None:
    [predicted] = trainyard.plan(**SMALL, **PLAIN)
    rows = trainyard.plan(**SMALL, **PLAIN, measured_step=3 * predicted.step_seconds)
    [measured] = [row for row in rows if row.measured]
    assert measured.step_seconds == pytest.approx(3 * predicted.step_seconds)
    assert rows[0].step_seconds == pytest.approx(3 * trainyard.plan(**SMALL)[0].step_seconds)


def test_what_does_not_fit_comes_with_a_remedy() -> None:
    job = SMALL | {"gpus": 1, "memory": "3.5GB"}
    rows = trainyard.plan(**job)
    [shortfall] = rows.shortfalls
    assert not rows and shortfall.needed_bytes > 3.5e9
    assert trainyard.plan(**job | {"gpus": shortfall.remedies[0].gpus})[0].fits


def test_gradients_cross_the_uplink_once() -> None:
    job = SMALL | {"gpus": 16, "batch": 16}
    [row] = trainyard.plan(**job, **PLAIN, sites=2, site_latency=0, site_bandwidth=1e7)
    assert row.seconds.data == pytest.approx(2 * row.parameters / 1e7, rel=0.01)


def test_a_dry_run_has_the_new_gpus_and_nvlink_joins_the_hosts_of_a_rack() -> None:
    def program() -> str:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("nccl")
        dist.all_reduce(torch.empty(1 << 30, device="cuda"))
        return torch.cuda.get_device_name()

    apart, in_rack = (
        trainyard.Cluster(2, ranks_per_node=1, gpu=gpu, dry_run=True).run(program)
        for gpu in ("b200", "gb200")
    )
    assert (apart.outputs[0], in_rack.outputs[0]) == ("NVIDIA B200", "NVIDIA GB200")
    assert apart.elapsed == pytest.approx(2**32 / 48.1e9, rel=0.1)
    assert in_rack.elapsed < apart.elapsed / 5


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_or_its_folder_is_read_however_it_was_saved(tmp_path: Path, encoding: str) -> None:
    fields = SIZES | {"model_type": "llama"}
    (tmp_path / "config.json").write_text(json.dumps(fields), encoding)
    expected = trainyard.plan(fields, **JOB, **PLAIN)
    assert trainyard.plan(tmp_path, **JOB, **PLAIN) == expected
    assert trainyard.plan(str(tmp_path / "config.json"), **JOB, **PLAIN) == expected


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"gpu": None}, "give gpu"),
        ({"gpus": []}, "gpus is []"),
        ({"gpus": 2**40}, "from 1 to 131072"),
        ({"tensor": 3}, "tensor 3"),
        ({"batch": 1.5}, "batch is 1.5"),
        ({"flash": "no"}, "True or False"),
        ({"sharding": "zero"}, "none, optimizer, full, hybrid"),
        ({"framework": "jax"}, "megatron, torchtitan"),
        ({"precision": "fp8"}, "this GPU does not have"),
        ({"measured_step": 1}, "add tensor, pipeline"),
        ({"measured_step": "1s"}, "must be a number"),
        ({"crash_every": 10}, "checkpoint_time"),
        ({"network": "dgx"}, "dgx-h100"),
        ({"config": "no such folder"}, "no such folder"),
        ({"config": {"model_type": "bert"}}, "bert"),
    ],
)
def test_a_bad_argument_is_refused_by_name(given: dict[str, Any], cause: str) -> None:
    with pytest.raises(trainyard.InvalidInput, match=re.escape(cause)):
        trainyard.plan(**SMALL | given)
