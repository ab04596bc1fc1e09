"""The patches for CUDA. They apply only with `fake_cuda`."""

import torch
import torch.distributed.fsdp  # The caller imports this target once, and so no run has to.

from ..patching import Patch, by


def table() -> list[Patch]:
    from .. import fake_cuda, sync_batch_norm, work
    from ..fake_cuda import answering, for_user, rewriting

    ddp = "torch.nn.parallel.DistributedDataParallel"
    return [
        # What the user's code is told about GPUs.
        Patch(
            "torch.cuda.is_available torch.accelerator.is_available",
            answering(lambda: True, others=False),
            "The script takes its path for GPUs, and libraries take theirs for the CPU.",
        ),
        Patch(
            "torch.cuda.device_count torch.accelerator.device_count",
            answering(fake_cuda.device_count, others=0),
            "The script sees a GPU for each rank of its node, and libraries see none.",
        ),
        Patch(
            "torch.distributed.is_nccl_available torch.cuda.is_bf16_supported",
            answering(lambda: True),
            "Scripts choose their backend and their dtype by these.",
        ),
        Patch(
            "torch.accelerator.current_accelerator",
            answering(lambda: fake_cuda.CPU),
            "Scripts put their tensors on the device that it gives.",
        ),
        Patch(
            "torch.cuda.current_device torch.accelerator.current_device_index",
            answering(fake_cuda.current_device),
            "They give back what `set_device` was given.",
        ),
        Patch(
            "torch.cuda.get_device_name",
            answering(lambda: fake_cuda.PROPERTIES.name),
            "There is no driver to ask.",
        ),
        Patch(
            "torch.cuda.get_device_capability",
            answering(lambda: (fake_cuda.PROPERTIES.major, fake_cuda.PROPERTIES.minor)),
            "There is no driver to ask.",
        ),
        Patch(
            "torch.cuda.get_device_properties",
            answering(lambda: fake_cuda.PROPERTIES),
            "There is no driver to ask.",
        ),
        Patch(
            "torch.cuda.mem_get_info",
            answering(lambda: (fake_cuda.PROPERTIES.total_memory,) * 2),
            "Nothing counts a GPU's memory, so all of it is free.",
        ),
        Patch(
            "torch.cuda.memory_allocated torch.cuda.max_memory_allocated "
            "torch.cuda.memory_reserved torch.cuda.max_memory_reserved",
            answering(lambda: 0),
            "Nothing counts a GPU's memory.",
        ),
        Patch("torch.cuda.memory_summary", answering(str), "Nothing counts a GPU's memory."),
        # What is done to GPUs.
        Patch(
            "torch.cuda.set_device torch.accelerator.set_device_index",
            by(fake_cuda.set_device),
            "There is no GPU to choose, so the choice is only remembered.",
        ),
        Patch("torch.cuda.device", by(fake_cuda.Device), "There is no GPU to choose."),
        Patch(
            "torch.cuda.synchronize torch.accelerator.synchronize",
            by(lambda device=None: work.wait_for_all()),
            "On a GPU, these wait for the rank's asynchronous calls too.",
        ),
        Patch(
            "torch.cuda.init torch.cuda.empty_cache torch.cuda.reset_peak_memory_stats "
            "torch.cuda.reset_max_memory_allocated torch.cuda.set_per_process_memory_fraction "
            "torch.cuda.nvtx.range_push torch.cuda.nvtx.range_pop torch.cuda.nvtx.mark",
            by(fake_cuda.nothing),
            "They would reach the driver, and have no effect on values.",
        ),
        # Streams and events.
        Patch("torch.cuda.Event", by(fake_cuda.Event), "A kernel has ended when it returns."),
        Patch("torch.cuda.Stream", by(fake_cuda.Stream), "A kernel has ended when it returns."),
        Patch("torch.cuda.stream", by(fake_cuda.on_stream), "All streams are the same."),
        Patch(
            "torch.cuda.current_stream torch.cuda.default_stream",
            answering(fake_cuda.Stream),
            "All streams are the same.",
        ),
        # Generators.
        Patch("torch.Generator", by(fake_cuda.Generator), "It takes a device."),
        Patch(
            "torch.cuda.manual_seed torch.cuda.manual_seed_all",
            for_user(fake_cuda.manual_seed, others=None),
            "The CPU's generator is the GPU's. `torch.manual_seed` calls these, and has seeded it.",
        ),
        Patch(
            "torch.cuda.get_rng_state",
            by(lambda device=None: torch.get_rng_state()),
            "The CPU's generator is the GPU's.",
        ),
        Patch(
            "torch.cuda.get_rng_state_all",
            answering(lambda: [torch.get_rng_state()]),
            "The CPU's generator is the GPU's.",
        ),
        Patch(
            "torch.cuda.set_rng_state",
            by(lambda new_state, device=None: torch.set_rng_state(new_state)),
            "The CPU's generator is the GPU's.",
        ),
        Patch(
            "torch.cuda.set_rng_state_all",
            by(lambda new_states: torch.set_rng_state(list(new_states)[0])),
            "The CPU's generator is the GPU's.",
        ),
        # Where the mode that rewrites devices would be off.
        Patch(
            "threading.Thread.start",
            fake_cuda.starting_in_mode,
            "A mode holds only in the thread that has entered it.",
        ),
        Patch(
            "torch.autograd._engine_run_backward",
            fake_cuda.in_mode,
            "A mode is off inside the calls that it passes on, and this runs the user's hooks.",
        ),
        # Arguments that the mode does not see, or sees too late.
        Patch(
            "torch.utils._device.DeviceContext.__init__",
            rewriting(fake_cuda.converted("device")),
            "It is behind `torch.set_default_device` and `with torch.device(...)`.",
        ),
        Patch(
            f"{ddp}.__init__",
            rewriting(fake_cuda.without("device_ids", "output_device")),
            "DDP refuses GPUs for a model on the CPU.",
        ),
        Patch(
            "torch.distributed.fsdp.FullyShardedDataParallel.__init__",
            rewriting(lambda given: given.update(device_id=fake_cuda.CPU)),
            "FSDP runs on the CPU only if it is told to.",
        ),
        Patch(
            "torch.distributed.init_process_group torch.distributed.barrier",
            rewriting(fake_cuda.without("device_id", "device_ids")),
            "They check that the GPU exists.",
        ),
        Patch(
            "torch.distributed.device_mesh.init_device_mesh torch.distributed.DeviceMesh.__init__",
            rewriting(fake_cuda.converted("device_type")),
            "A mesh decides where DTensors are.",
        ),
        Patch(
            "torch.amp.GradScaler.__init__",
            rewriting(fake_cuda.converted("device", "cuda")),
            "A scaler for CUDA turns itself off without it.",
        ),
        Patch(
            "torch.autocast.__init__",
            rewriting(fake_cuda.autocast_on_cpu),
            "Autocast for CUDA leaves tensors on the CPU alone.",
        ),
        Patch(
            "torch.utils.data.DataLoader.__init__",
            rewriting(fake_cuda.without("pin_memory", "pin_memory_device")),
            "Pinned memory needs a driver.",
        ),
        Patch(
            "torch.nn.Module.to",
            rewriting(fake_cuda.first_on_cpu),
            "It parses its device before any tensor sees it.",
        ),
        Patch(
            "torch.load",
            rewriting(fake_cuda.load_on_cpu),
            "Both `map_location` and the file may name a GPU.",
        ),
        # SyncBatchNorm.
        Patch(
            "torch.nn.SyncBatchNorm.forward",
            by(sync_batch_norm.forward),
            "PyTorch has its kernels only for GPUs.",
        ),
        Patch(
            f"{ddp}._passing_sync_batchnorm_handle",
            by(fake_cuda.nothing),
            "It refuses a SyncBatchNorm on the CPU.",
        ),
    ]
