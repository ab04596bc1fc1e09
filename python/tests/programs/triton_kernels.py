"""A module as libraries write them. Only a rank can import it where Triton is not installed."""

# mypy: disable-error-code="import-not-found"

from typing import Any

import triton
import triton.language as tl
from triton.language.extra import libdevice

FACTOR = tl.constexpr(2)
TYPES = {"float32": tl.float32}


@triton.autotune([triton.Config({"BLOCK": 64}, num_warps=2)], key=["size"])
@triton.heuristics({"IS_EVEN": lambda arguments: arguments["size"] % 64 == 0})
@triton.jit
def double(values: Any, size: Any, BLOCK: tl.constexpr, IS_EVEN: tl.constexpr) -> None:
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    doubled = libdevice.abs(tl.load(values + offsets, offsets < size)) * FACTOR
    tl.store(values + offsets, doubled, offsets < size)


def launch(values: Any) -> None:
    double[(triton.cdiv(triton.next_power_of_2(len(values)), 64),)](values, len(values))
