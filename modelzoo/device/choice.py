"""Choosing a device by name."""

import os

import torch

from modelzoo.device.base import Device
from modelzoo.device.eager import CPU, GPU
from modelzoo.device.options import DeviceOptions
from modelzoo.errors import InputError


def open_device(name: str | None, options: DeviceOptions | None = None) -> Device:
    """`CPU`, `GPU` or `CSX`; None is the GPU if there is one, else the CPU. Close the device when the run ends."""
    options = options or DeviceOptions()
    under_torchrun = int(os.environ.get("WORLD_SIZE", "1")) > 1
    if name == "CSX" and under_torchrun:
        raise InputError(
            "The emulator runs in one process. Start it without torchrun; --num_csx plans for several systems."
        )
    if name == "CSX":
        from modelzoo.device.csx import Emulator

        return Emulator(options)

    local = GPU(options) if name == "GPU" or (name is None and torch.cuda.is_available()) else CPU(options)
    if not under_torchrun:
        return local
    if options.distributed_strategy == "fsdp":
        from modelzoo.device.sharded import Sharded

        return Sharded(local)
    from modelzoo.device.distributed import Replicated

    return Replicated(local)
