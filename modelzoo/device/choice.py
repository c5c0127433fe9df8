"""Choosing a device by name."""

import torch

from modelzoo.device.base import Device, DeviceOptions
from modelzoo.device.eager import CPU, GPU


def open_device(name: str | None, options: DeviceOptions | None = None) -> Device:
    """`CPU`, `GPU` or `CSX`; None is the GPU if there is one, else the CPU."""
    options = options or DeviceOptions()
    if name == "CSX" and options.cs_ip:
        from modelzoo.device.emulator.remote.client import RemoteEmulator

        return RemoteEmulator(options)
    if name == "CSX":
        from modelzoo.device.emulator.device import Emulator

        return Emulator(options)
    if name == "GPU" or (name is None and torch.cuda.is_available()):
        return GPU(options)
    return CPU(options)
