"""The patches through which the checks see a program's training. They change nothing of it."""

import collections
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.algorithms.ddp_comm_hooks.post_localSGD_hook import post_localSGD_hook
from torch.distributed.tensor import DTensor

from ... import _frames
from ..patching import Patch, Replacement

Function = Callable[..., Any]

# This function of distributed checkpoints makes a step that changes no weight.
STEPS_TO_MAKE_STATE = "_init_optim_state"

# How many groups of parameters FSDP has made of each class of module on each mesh.
_sharded = collections.Counter[tuple[str, str]]()


def table() -> list[Patch]:
    from ..checks import loaders, passes, replicas, steps

    ddp = "torch.nn.parallel.DistributedDataParallel"
    iterator = "torch.utils.data.dataloader._BaseDataLoaderIter"
    fsdp1 = "torch.distributed.fsdp._runtime_utils"
    fsdp2 = "torch.distributed.fsdp._fully_shard"
    group = f"{fsdp2}._fsdp_param_group.FSDPParamGroup"

    def at_fsdp1s_root(_: object, state: Any, module: Any, *inputs: object) -> None:
        if state._is_root:
            passes.note_fsdp(module, inputs)

    def at_fsdp2s_root(state: Any, module: Any, *inputs: object) -> None:
        if state._is_root is not False:
            passes.note_fsdp(module, inputs)

    def drawing(draw: Function) -> Function:
        @functools.wraps(draw)
        def next_batch(batches: Any) -> Any:
            try:
                batch = draw(batches)
            except StopIteration:
                loaders.note_end(batches)
                raise
            loaders.note_batch(batches, batch)
            return batch

        return next_batch

    def sampling(sample: Function) -> Function:
        @functools.wraps(sample)
        def iterate(sampler: Any) -> Any:
            if _frames.owner_of_caller() == _frames.Owner.USER:
                loaders.note_sampling(sampler)
            return sample(sampler)

        return iterate

    return [
        Patch(
            f"{ddp}.__init__",
            _after(lambda _, wrapper, *args, **kwargs: replicas.note_wrapper(wrapper)),
            "`replicas` compares the parameters that it wraps.",
        ),
        Patch(
            "torch.optim.Optimizer.__init__",
            _after(lambda _, optimizer, *args, **kwargs: steps.note_optimizer(optimizer)),
            "`steps` should not end a rank before each optimizer has made one.",
        ),
        Patch(
            f"{ddp}._pre_forward",
            _before(passes.note_ddp),
            "Every forward pass comes here, even that of the composable `replicate`.",
        ),
        Patch(
            f"{ddp}._sync_final_model",
            _before(lambda wrapper, *args, **kwargs: replicas.note_join(wrapper)),
            "It ends a `join`.",
        ),
        Patch(
            f"{fsdp1}._root_pre_forward",
            _after(at_fsdp1s_root),
            "`same-data` compares what reaches the model.",
        ),
        Patch(
            f"{fsdp2}._fsdp_state.FSDPState._root_pre_forward",
            _before(at_fsdp2s_root),
            "The same holds for this.",
        ),
        Patch(
            f"{fsdp1}._unshard {fsdp1}._reduce_grad {fsdp1}._reduce_grad_no_shard",
            _for_module(_module_of_handle),
            "`order` and the diagnoses need to know whose shards a call moves.",
        ),
        Patch(
            f"{group}.unshard {group}.post_backward",
            _for_module(lambda group, *_: group._module_fqn or group._name_as_root),
            "The same holds for these.",
        ),
        Patch(f"{group}.__init__", _after(_name_as_root), "FSDP has no name for a root."),
        Patch(f"{iterator}.__next__", drawing, "The checks on data follow a loader's batches."),
        Patch(
            f"{iterator}._next_index",
            _after(lambda indices, it: loaders.note_indices(it, it._index_sampler, indices)),
            "They need the indices too.",
        ),
        Patch(
            f"{iterator}._reset",
            _before(lambda batches, *args, **kwargs: loaders.note_start(batches)),
            "With workers that persist, one iterator serves all epochs.",
        ),
        Patch(
            "torch.utils.data.DistributedSampler.__iter__",
            sampling,
            "A program may do without a loader.",
        ),
    ]


def local_part(parameter: Tensor) -> Tensor:
    return parameter._local_tensor if isinstance(parameter, DTensor) else parameter


def has_own_hook(ddp: Any) -> bool:
    """Whether a hook decides what becomes of the gradients, and may not average them."""
    modules = [getattr(hook, "__module__", "") for hook, _ in ddp._comm_hooks]
    return any(module != default_hooks.__name__ for module in modules)


def has_hook_for_local_sgd(ddp: Any) -> bool:
    return any(hook is post_localSGD_hook for hook, _ in ddp._comm_hooks)


def _before(note: Function) -> Replacement:
    """`note` gets the original's arguments."""

    def replace(original: Function) -> Function:
        @functools.wraps(original)
        def noting(*args: Any, **kwargs: Any) -> Any:
            note(*args, **kwargs)
            return original(*args, **kwargs)

        return torch.compiler.disable(noting)

    return replace


def _after(note: Function) -> Replacement:
    """`note` gets the original's result, and then its arguments."""

    def replace(original: Function) -> Function:
        @functools.wraps(original)
        def noting(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            note(result, *args, **kwargs)
            return result

        return noting

    return replace


def _for_module(name_of: Function) -> Replacement:
    def replace(original: Function) -> Function:
        @functools.wraps(original)
        def moving(*args: Any, **kwargs: Any) -> Any:
            with _frames.moving_shards_of(name_of(*args)):
                return original(*args, **kwargs)

        return moving

    return replace


def _name_as_root(_: None, group: Any, *args: Any, **kwargs: Any) -> None:
    """Modules that are sharded under no common root are numbered, as experts may be."""
    kind = type(group.modules[0]).__name__.removeprefix("FSDP")
    key = kind, str(group.mesh_info.mesh.mesh.tolist())
    _sharded[key] += 1
    group._name_as_root = kind if _sharded[key] == 1 else f"{kind} #{_sharded[key]}"


def _module_of_handle(state: Any, handle: Any, *_: object) -> str:
    """The first FSDP knows only the names of parameters."""
    if not handle:
        return ""
    flat = handle.flat_param
    names = state._exec_order_data.param_to_fqn
    first = names.get(flat) or names.get((flat._params or [None])[0]) or flat._fqns
    return f"the unit of {first[0]}"
