"""Checks what a `Cluster` is given. Each function gives a setting, or raises `InvalidInput`."""

import dataclasses
import numbers
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

from . import _checks
from ._errors import InvalidInput
from ._native import KernelTimes, find_gpu
from ._settings import Gpu, Outage

_NUMBER = r"([0-9]*\.?[0-9]+(?:e\+?[0-9]{1,2})?)"


def gpu(name: Any, memory: Any, **figures: Any) -> tuple[Gpu, str]:
    """Also gives the network that it brings. A figure that is None is the model's own."""
    try:
        model, network, own = find_gpu("h100" if name is None else str(name))
    except ValueError as error:
        raise InvalidInput(str(error)) from None
    for what, figure in figures.items():
        if figure is not None:
            own[what] = _figure(what, figure)
    # A card of 80 GiB shows a program about 79.2.
    withheld = own["memory"] // 100 if memory is None else 0
    if memory is not None:
        own["memory"] = _bytes("gpu_memory", memory)
    device = Gpu(model, withheld=withheld, **own)
    try:
        KernelTimes(device)
    except ValueError as error:
        raise InvalidInput(str(error)) from None
    return device, network


def _figure(what: str, given: Any) -> float:
    """As in `trainyard plan`, a small b is a bit."""
    units, example = {
        "peak": ("(?i:flops|flop/s)?", '"989TFLOPS"'),
        "memory_bandwidth": ("(?:(i?)(B|bit|b(?=[/p]))(?:/s|ps)?)?", '"3.35TB/s"'),
    }.get(what, ("", "0.7"))
    if not (match := re.fullmatch(f"{_NUMBER} *([kmgtpKMGTP]?){units}", str(given).strip())):
        raise InvalidInput(f"{what} is {given!r}; it must be a figure such as {example}")
    number, prefix, is_binary, unit = (*match.groups(), None, None)[:4]
    return _scaled(number, prefix, is_binary) / (8 if unit in ("bit", "b") else 1)


def _scaled(number: Any, prefix: str | None, is_binary: object) -> float:
    power = "kmgtp".index(prefix.lower()) + 1 if prefix else 0
    return float(number) * (1024 if is_binary else 1000) ** power


def _bytes(what: str, size: Any) -> int:
    """As in `trainyard plan`, a GB is 1000³ bytes and a GiB is 1024³."""
    if match := re.fullmatch(f"{_NUMBER} *(?:([kmgtp])(i?)b|b?)", str(size).strip().lower()):
        count = _scaled(*match.groups())
        if 1 <= count <= 1e15:
            return round(count)
    raise InvalidInput(f'{what} is {size!r}; it must be a size from 1B to 1PB, such as "24GiB"')


def allowed(names: Any) -> frozenset[str]:
    if isinstance(names, str) or not isinstance(names, Iterable):
        raise InvalidInput(f'allow is {names!r}; it must be a list such as ["other-gpu"]')
    names = list(names)
    for name in names:
        if name not in _checks.NAMES:
            known = ", ".join(_checks.NAMES)
            raise InvalidInput(f"there is no check {name!r} to allow; the checks are {known}")
    return frozenset(names)


def paths(what: str, given: Any) -> tuple[str, ...]:
    is_list = isinstance(given, Iterable) and not isinstance(given, str)
    listed: list[Any] = list(given) if is_list else [None]
    if not all(
        isinstance(path, str | os.PathLike) and str(path) and "\0" not in str(path)
        for path in listed
    ):
        raise InvalidInput(f'{what} is {given!r}; it must be a list of paths, such as ["/scratch"]')
    return tuple(dict.fromkeys(os.path.realpath(os.path.expanduser(path)) for path in listed))


def local_disks(given: Any) -> tuple[str, ...]:
    disks = paths("local_disks", given)
    for disk in disks:
        if not os.path.isdir(disk):
            raise InvalidInput(f"the local disk {disk} must be a folder that exists")
        if disk == "/" or any(disk.startswith(other + "/") for other in disks):
            raise InvalidInput(f"the local disk {disk} must not be the root, or lie in another")
    return disks


def stragglers(given: Any, size: int) -> list[tuple[int, float]]:
    if not isinstance(given, Mapping | None):
        raise InvalidInput(f"stragglers is {given!r}; it must be a dict such as {{3: 2.0}}")
    return [
        (whole("a straggler's rank", rank, 0, size - 1), factor)
        for rank, factor in (given or {}).items()
    ]


def outages(given: Any, size: int) -> list[Outage]:
    checked = []
    for outage in given if isinstance(given, Iterable) else [None]:
        if not (isinstance(outage, Outage) and isinstance(outage.ranks, Iterable)):
            raise InvalidInput(
                f"outages is {given!r}; it must be a list such as [Outage([2, 3], 10, 20)]"
            )
        ranks = [whole("a rank of an outage", rank, 0, size - 1) for rank in outage.ranks]
        checked.append(dataclasses.replace(outage, ranks=ranks))
    return checked


def crash(given: Any, size: int) -> tuple[int, int, bool]:
    match given:
        case [rank, call] | [rank, call, "after"]:
            rank = whole("the rank of the crash", rank, 0, size - 1)
            return rank, whole("the call of the crash", call, 0, 2**63), len(given) == 3
    raise InvalidInput(
        f'crash is {given!r}; it must be a rank and a call\'s number, and may end with "after"'
    )


def whole(what: str, value: Any, least: int, most: int) -> int:
    is_whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if not is_whole or not least <= value <= most:
        bounds = f"from {least} to {most}" if most < 2**31 else f"of {least} or more"
        raise InvalidInput(f"{what} is {value!r}; it must be a whole number {bounds}")
    return int(value)
