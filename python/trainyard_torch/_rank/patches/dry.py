"""The patches for a dry run."""

import dataclasses
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from ..patching import Patch, by

Function = Callable[..., Any]


def table() -> list[Patch]:
    from ..dry import blanks, saving
    from ..gpu.disguise import around

    return [
        Patch(
            "torch.nn.Parameter.__new__",
            blanks.making_parameters,
            "A model that is built on the CPU must not fill this machine's memory.",
        ),
        Patch(
            "torch.Tensor.mul_ torch.Tensor.div_ torch.Tensor.add_",
            around(lambda run, *args, **kwargs: blanks.skipping(run)(*args, **kwargs)),
            "They scale weights, and a kernel in Python cannot pass their numbers on.",
        ),
        Patch(
            "torch.UntypedStorage.copy_",
            saving.copying_storages,
            "`torch.save` and `torch.load` move a GPU's storages with it.",
        ),
        Patch(
            "torch._C.PyTorchFileWriter.write_record",
            saving.writing_records,
            "It would write made-up weights at their full size.",
        ),
        Patch(
            "torch._C.PyTorchFileReader.get_storage_from_record",
            saving.reading_records,
            "It has to find what that has left out.",
        ),
        Patch("torch.load", around(saving.loading_without_maps), "The same holds for this."),
        Patch(
            "torch.distributed.fsdp._fully_shard._fsdp_common._chunk_with_empty",
            by(_Chunks),
            "FSDP takes two of a parameter's shards, and would make those of all ranks.",
        ),
    ]


def of_libraries() -> dict[str, list[Patch]]:
    planner = "torch.distributed.checkpoint.default_planner"
    return {
        "safetensors.torch": [
            Patch(
                "safetensors.torch.save_file",
                _saving_shapes,
                "It would write made-up weights at their full size.",
            )
        ],
        planner: [
            Patch(
                f"{planner}._validate_global_plan",
                _sparing_twins,
                "A twin's plan is a copy of another rank's, so shards seem to be missing.",
            ),
            Patch(
                f"{planner}.dedup_save_plans",
                _emptying_twins_plans,
                "It would leave some of a rank's shards for its twins to write.",
            ),
        ],
    }


class _Chunks(Sequence[Tensor]):
    def __init__(self, tensor: Tensor, num_chunks: int, dim: int) -> None:
        self._tensor = tensor
        self._count = num_chunks
        self._axis = dim

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> Any:
        length = self._tensor.shape[self._axis]
        step = -(-length // self._count)
        start = range(self._count)[index] * step
        if length and start >= length:
            return self._tensor.new_empty(0)
        return self._tensor.narrow(self._axis, start, min(step, length - start))


def _saving_shapes(save: Function) -> Function:
    from ..dry import memory, saving

    @functools.wraps(save)
    def save_file(tensors: Any, filename: Any, metadata: Any = None) -> None:
        if all(map(memory.is_known, tensors.values())):
            return save(tensors, filename, metadata)
        library = sys.modules["safetensors.torch"]
        if check := getattr(library, "_evaluate_tensors_for_save", None):
            check(tensors)
        names = {dtype: name for name, dtype in library._TYPES.items()}
        saving.write_safetensors(tensors, filename, metadata, names)

    return save_file


def _sparing_twins(validate: Function) -> Function:
    from .. import scheduler

    def run(plans: Any, metadata: Any) -> Any:
        has_twins = scheduler.current().setup.running
        return validate([], type(metadata)({})) if has_twins else validate(plans, metadata)

    return run


def _emptying_twins_plans(deduplicate: Function) -> Function:
    from .. import scheduler

    def run(plans: list[Any], *args: Any, **kwargs: Any) -> Any:
        setup = scheduler.current().setup
        if setup.running and len(plans) == setup.size:
            plans = [
                plan if rank in setup.running else dataclasses.replace(plan, items=[])
                for rank, plan in enumerate(plans)
            ]
        return deduplicate(plans, *args, **kwargs)

    return run
