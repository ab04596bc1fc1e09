"""`trainyard plan`, from Python."""

import json
import numbers
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from . import _arguments as arguments
from ._errors import InvalidInput
from ._native import search_layouts

_MOST_CONFIG_BYTES = 16 << 20
_MOST_COUNT = 2**63
_COUNTS = """batch sequence layers hidden heads kv_heads ffn vocabulary tensor context expert
    pipeline interleave micro_batch sites sync_every""".split()
_NUMBERS = """measured_step tokens crash_every checkpoint_time restart_delay site_latency
    site_bandwidth noise""".split()
_KINDS: list[tuple[list[str], type, str]] = [
    (_NUMBERS, numbers.Real, "a number"),
    (["flash", "sequence_parallel"], bool, "True or False"),
    (["framework", "precision", "sharding", "recompute"], str, "a name"),
]


class Row(dict[str, Any]):
    """An object of `trainyard plan --json`. Its fields can also be read as attributes."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


class Plan(list[Row]):
    """The layouts that were simulated, best first. It is empty if none fits.

    Attributes:
        shortfalls: For each size of cluster on which nothing fits: `gpus`, `needed_bytes`, the
            `frameworks` under which something would, and layouts that are `remedies`.
        accuracy: The `median` error of such steps, the error that `nine_in_ten` stay within, and
            the `runs` on which those were measured.
    """

    shortfalls: list[Row]
    accuracy: Row


def plan(
    config: Any = None,
    *,
    gpus: int | Sequence[int],
    batch: int,
    sequence: int,
    gpu: str | None = None,
    framework: str | None = None,
    precision: str = "bf16",
    flash: bool = True,
    measured_step: float | None = None,
    layers: int | None = None,
    hidden: int | None = None,
    heads: int | None = None,
    kv_heads: int | None = None,
    ffn: int | None = None,
    vocabulary: int | None = None,
    tensor: int | None = None,
    sequence_parallel: bool | None = None,
    context: int | None = None,
    expert: int | None = None,
    pipeline: int | None = None,
    interleave: int | None = None,
    sharding: str | None = None,
    micro_batch: int | None = None,
    recompute: str | None = None,
    peak: float | str | None = None,
    memory: float | str | None = None,
    memory_bandwidth: float | str | None = None,
    matrix_share: float | None = None,
    attention_share: float | None = None,
    network: str | os.PathLike[str] | tuple[float, float] | None = None,
    sites: int = 1,
    site_latency: float = 0.025,
    site_bandwidth: float = 1.25e8,
    sync_every: int = 1,
    stragglers: Mapping[int, float] | None = None,
    noise: float | None = None,
    seed: int = 0,
    tokens: float | None = None,
    crash_every: float | None = None,
    checkpoint_time: float | None = None,
    restart_delay: float = 1.0,
) -> Plan:
    """Finds the quickest layouts of a transformer that fit on a cluster of GPUs.

    The arguments are the flags of `trainyard plan`, with times in seconds and rates in bytes a
    second. `network`, `stragglers` and `noise` are as for `Cluster`.

    Args:
        config: A `config.json` or its folder, a dict, or a configuration of transformers.

    Raises:
        InvalidInput: An argument makes no sense, or no layout suits the GPUs.
    """
    request = dict(locals())
    _check_types(request)
    if gpu is None and None in (peak, memory, memory_bandwidth):
        raise InvalidInput("give gpu, or describe a device with peak, memory and memory_bandwidth")
    if (crash_every is None) != (checkpoint_time is None):
        raise InvalidInput("crash_every and checkpoint_time need each other")
    shares = {"matrix_share": matrix_share, "attention_share": attention_share}
    device, usual = arguments.gpu(
        gpu, memory, peak=peak, memory_bandwidth=memory_bandwidth, **shares
    )
    listed = gpus if isinstance(gpus, Sequence) and len(gpus) else [gpus]
    sizes = [arguments.whole("gpus", size, 1, _MOST_COUNT) for size in listed]
    request.update(
        config=_text_of(config),
        gpus=list(dict.fromkeys(sizes)),
        gpu=device.model,
        figures=device,
        attention_share=None if attention_share is None else device.attention_share,
        network=network or ("ethernet-10g" if gpu is None else usual),
        sync_every=sync_every if sites > 1 else 1,
        stragglers=arguments.stragglers(stragglers, max(sizes)),
        seed=arguments.whole("seed", seed, 0, 2**64 - 1),
    )
    try:
        answer = json.loads(search_layouts(request), object_hook=Row)
    except (TypeError, ValueError) as error:
        raise InvalidInput(str(error)) from None
    found = Plan(answer.rows)
    found.shortfalls = answer.shortfalls
    found.accuracy = answer.accuracy
    return found


def _check_types(request: Mapping[str, Any]) -> None:
    for name, value in request.items():
        if value is not None and name in _COUNTS:
            arguments.whole(name, value, 1, _MOST_COUNT)
        for names, kind, expected in _KINDS:
            if value is not None and name in names and not isinstance(value, kind):
                raise InvalidInput(f"{name} is {value!r}; it must be {expected}")


def _text_of(config: Any) -> str | None:
    if config is None:
        return None
    if not isinstance(config, str | os.PathLike):
        fields = config.to_dict() if hasattr(config, "to_dict") else config
        return json.dumps(fields, default=str)
    path = Path(config)
    try:
        with (path / "config.json" if path.is_dir() else path).open("rb") as file:
            contents = file.read(_MOST_CONFIG_BYTES + 1)
        if len(contents) > _MOST_CONFIG_BYTES:
            raise ValueError("it is over the limit of 16 MiB; give config.json, not the weights")
        return json.dumps(json.loads(contents))
    except (OSError, ValueError, RecursionError) as error:
        raise InvalidInput(f"{path}: {error}") from None
