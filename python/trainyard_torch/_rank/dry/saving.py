"""Files of tensors that have no values. They have only the shapes, and are the run's own."""

import json
import struct
import zipfile
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from .. import scheduler
from ..gpu.memory import memory_of
from . import blanks, memory

Function = Callable[..., Any]

# In a file of `torch.save`, a record whose name has this ending says that another is left out.
_LEFT_OUT = ".unknown"


def copying_storages(copy: Function) -> Function:
    def run(target: Any, source: Any, *args: Any, **kwargs: Any) -> Any:
        own = memory_of(source)
        if own and own.awaited:
            own.settle()
        is_known = own.is_known if own else not blanks.is_blank(source)
        if not is_known and memory_of(target):
            target.memory.forget()
        elif not is_known:
            blanks.mark_storage(target)
        elif own or memory_of(target):
            _as_tensor(target).copy_(_as_tensor(source))
        else:
            copy(target, source, *args, **kwargs)
        return target

    return run


def _as_tensor(storage: Any) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def writing_records(write: Function) -> Function:
    def run(writer: Any, name: str, contents: Any, size: int) -> None:
        if not blanks.is_blank(contents):
            return write(writer, name, contents, size)
        _require_private_files()
        write(writer, name, "", 0)
        write(writer, name + _LEFT_OUT, "", 0)

    return run


def reading_records(read: Function) -> Function:
    def run(reader: Any, name: str, size: int, *rest: Any) -> Tensor:
        if not reader.has_record(name + _LEFT_OUT):
            return read(reader, name, size, *rest)
        tensor = torch.empty(size, dtype=torch.uint8, device="cpu")
        blanks.mark(tensor)
        return tensor

    return run


def loading_without_maps(load: Function, *args: Any, **kwargs: Any) -> Any:
    """A record that is left out has no place in the file. Other files may well be mapped."""
    if kwargs.get("mmap") and zipfile.is_zipfile(file := args[0] if args else kwargs["f"]):
        with zipfile.ZipFile(file) as archive:
            kwargs["mmap"] = not any(name.endswith(_LEFT_OUT) for name in archive.namelist())
    return load(*args, **kwargs)


def write_safetensors(
    tensors: Mapping[str, Tensor],
    file: Any,
    metadata: Mapping[str, str] | None,
    type_names: Mapping[torch.dtype, str],
) -> None:
    """The file has holes in place of the values that are unknown."""
    _require_private_files()
    header: dict[str, Any] = {"__metadata__": metadata} if metadata else {}
    end = 0
    # So each tensor is aligned.
    names = sorted(tensors, key=lambda name: -tensors[name].itemsize)
    for name in names:
        tensor = tensors[name]
        offsets = [end, end := end + tensor.nbytes]
        header[name] = dict(
            dtype=type_names[tensor.dtype], shape=tensor.shape, data_offsets=offsets
        )
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with open(file, "wb") as out:
        start = out.write(struct.pack("<Q", len(text)) + text)
        for name in names:
            if memory.is_known(tensors[name]):
                values = memory.values_of(tensors[name]).detach().reshape(-1).view(torch.uint8)
                out.seek(start + header[name]["data_offsets"][0])
                out.write(values.numpy().tobytes())
        out.truncate(start + end)


def _require_private_files() -> None:
    if scheduler.current().setup.has_real_files:
        raise RuntimeError(
            "This dry run would save weights that have no values, and with real_files "
            "(--real-files) they might reach your disk. Leave that out, or save nothing."
        )
