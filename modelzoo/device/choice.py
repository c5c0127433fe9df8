"""Choosing a device by name."""

import os

import torch

from modelzoo.device.base import Device, DeviceOptions
from modelzoo.device.eager import CPU, GPU
from modelzoo.errors import InputError


def open_device(name: str | None, options: DeviceOptions | None = None) -> Device:
    """`CPU`, `GPU` or `CSX`; None is the GPU if there is one, else the CPU."""
    options = options or DeviceOptions()
    shared = int(os.environ.get("WORLD_SIZE", "1")) > 1  # torchrun sets it
    if name == "CSX" and shared:
        raise InputError(
            "The emulator runs in one process. Start it without torchrun; --num_csx plans for several systems."
        )
    if name == "CSX" and options.cs_ip:
        from modelzoo.device.emulator.remote.client import RemoteEmulator

        return RemoteEmulator(options)
    if name == "CSX":
        from modelzoo.device.emulator.device import Emulator

        return Emulator(options)
    local = GPU(options) if name == "GPU" or (name is None and torch.cuda.is_available()) else CPU(options)
    if not shared:
        return local
    from modelzoo.device.distributed import Replicated, Sharded

    return (Sharded if options.distributed_strategy == "fsdp" else Replicated)(local)
