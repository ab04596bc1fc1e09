"""Small kernels that CUDA has, and that the CPU lacks or has in another form."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor


def dropout(
    values: Tensor, share: float, is_training: bool | None, *, generator: Any
) -> tuple[Tensor, Tensor]:
    """The CPU's kernel takes no generator."""
    if is_training is False:
        return values.clone(), torch.ones_like(values, dtype=torch.bool)
    kept = torch.empty_like(values, dtype=torch.bool).bernoulli_(1 - share, generator=generator)
    return values * kept * (1 / (1 - share) if share < 1 else 0), kept


def histogram(values: Tensor, *bins_and_bounds: Any) -> Tensor:
    """Mixtures of experts count tokens with it, and the CPU's kernel takes no integers."""
    counted = values if values.is_floating_point() else values.double()
    return torch.histc(counted, *bins_and_bounds).to(values.dtype)


def refuse_histogram(*args: Any, **kwargs: Any) -> NoReturn:
    """Unlike `histc`, `torch.histogram` has a kernel only for the CPU."""
    raise NotImplementedError(
        "Could not run 'aten::histogram' with arguments from the 'CUDA' backend."
    )


def wide_product(
    multiply: Callable[..., Tensor], *args: Any, out: Tensor | None = None, **kwargs: Any
) -> Tensor:
    """A product of matrices that is given an `out_dtype`."""
    *factors, dtype = args
    return multiply(*[each.to(dtype) for each in factors], out=out, **kwargs)


def in_float32(multiply: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Tensor cores sum 16-bit products in float32 too, and most CPUs are many times faster so."""
    dtype = args[0].dtype
    if dtype is not torch.bfloat16 and dtype is not torch.float16:
        return multiply(*args, **kwargs)
    if any(isinstance(each, Tensor) and each.dtype != dtype for each in args):
        return multiply(*args, **kwargs)  # It refuses the mixture.
    widened = [each.float() if isinstance(each, Tensor) else each for each in args]
    result = multiply(*widened, **kwargs)
    if isinstance(result, Tensor):
        return result.to(dtype)
    return tuple(None if each is None else each.to(dtype) for each in result)


def lstm_cell(
    of_input: Tensor,
    of_hidden: Tensor,
    cell: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Its last result is a workspace for CUDA's backward kernel, which is not needed here."""
    gates = _biased(of_input, input_bias) + _biased(of_hidden, hidden_bias)
    admit, forget, candidate, emit = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell, cell.new_empty(0)


def gru_cell(
    of_input: Tensor,
    of_hidden: Tensor,
    hidden: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    inputs = _biased(of_input, input_bias).chunk(3, 1)
    hiddens = _biased(of_hidden, hidden_bias).chunk(3, 1)
    reset = (inputs[0] + hiddens[0]).sigmoid()
    update = (inputs[1] + hiddens[1]).sigmoid()
    candidate = (inputs[2] + reset * hiddens[2]).tanh()
    return (hidden - candidate) * update + candidate, hidden.new_empty(0)


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias
