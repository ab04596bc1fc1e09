"""Compares the steps of dry runs with measured ones of MPT under FSDP.

    python python/benches/measured_steps.py FILE.csv [EVERY]

The file has the columns gpu, gpus, hidden, layers, sequence, microbatch, accumulation,
checkpointing and seconds. The GPUs' shares were fitted to its odd rows, so this takes one in EVERY
of the even ones.
"""

import csv
import os
import statistics
import sys

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import trainyard_torch as trainyard

VOCABULARY = 50368
GPUS = {"h100_80gb": "h100", "a100_80gb": "a100", "a100_40gb": "a100-40gb"}


class Layer(nn.Module):
    def __init__(self, hidden: int, recomputes: bool) -> None:
        super().__init__()
        self.recomputes = recomputes
        self.head_width = 128 if hidden >= 2048 else 64
        self.norms = nn.ModuleList(nn.LayerNorm(hidden) for _ in range(2))
        self.to_heads = nn.Linear(hidden, 3 * hidden)
        self.from_heads = nn.Linear(hidden, hidden)
        self.feed = nn.Sequential(
            nn.Linear(hidden, 4 * hidden), nn.GELU(), nn.Linear(4 * hidden, hidden)
        )

    def forward(self, stream: Tensor) -> Tensor:
        if self.recomputes:
            return checkpoint(self.compute, stream, use_reentrant=False)
        return self.compute(stream)

    def compute(self, stream: Tensor) -> Tensor:
        heads = self.to_heads(self.norms[0](stream)).unflatten(-1, (3, -1, self.head_width))
        attended = functional.scaled_dot_product_attention(
            *(part.transpose(1, 2) for part in heads.unbind(2)), is_causal=True
        )
        stream = stream + self.from_heads(attended.transpose(1, 2).flatten(2))
        return stream + self.feed(self.norms[1](stream))


class Mpt(nn.Module):
    def __init__(self, hidden: int, layers: int, recomputes: bool) -> None:
        super().__init__()
        self.words = nn.Embedding(VOCABULARY, hidden)
        self.layers = nn.Sequential(*(Layer(hidden, recomputes) for _ in range(layers)))
        self.norm = nn.LayerNorm(hidden)

    def forward(self, tokens: Tensor) -> Tensor:
        logits = functional.linear(self.norm(self.layers(self.words(tokens))), self.words.weight)
        return functional.cross_entropy(logits.flatten(0, 1), tokens.flatten())


def train(row: dict[str, str]) -> None:
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    with torch.device("meta"):
        model = Mpt(int(row["hidden"]), int(row["layers"]), row["checkpointing"] == "True")
    for module in (*model.layers, model):
        fully_shard(module, mp_policy=MixedPrecisionPolicy(param_dtype=torch.bfloat16))
    model.to_empty(device="cuda")
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    shape = int(row["microbatch"]), int(row["sequence"])
    while True:
        for _ in range(int(row["accumulation"])):
            model(torch.randint(VOCABULARY, shape, device="cuda")).backward()
        optimizer.step()
        optimizer.zero_grad()


def main(file: str, every: str = "1") -> None:
    with open(file, encoding="utf-8-sig", newline="") as lines:
        rows = list(csv.DictReader(lines))[1::2][:: int(every)]
    errors = []
    for row in rows:
        name = " ".join(row[each] for each in ("gpu", "gpus", "hidden", "sequence", "microbatch"))
        cluster = trainyard.Cluster(
            int(row["gpus"]),
            ranks_per_node=8,
            gpu=GPUS[row["gpu"]],
            dry_run=True,
            ranks_run=2,
            steps=2,
        )
        try:
            run = cluster.run(train, row)
        except trainyard.RankFailed as error:
            if "OutOfMemoryError" not in error.traceback:
                raise
            print(f"{name}: out of memory", flush=True)
            continue
        assert run.step_seconds
        errors.append(run.step_seconds / float(row["seconds"]) - 1)
        reserved = f"{run.peak_reserved_bytes / 2**30:.1f} GiB"
        print(f"{name}: {row['seconds']} s, {errors[-1]:+.1%}, {reserved}", flush=True)
    sizes = sorted(map(abs, errors))
    print(
        f"{len(errors)} of {len(rows)} rows fit. Their median error is "
        f"{statistics.median(sizes):.1%}, and the worst is {sizes[-1]:.1%}."
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
