"""The device core: every run goes through one `Device`, whether CPU, GPU or the emulated wafer."""

from modelzoo.device.base import Device, DeviceOptions, Workload
from modelzoo.device.choice import open_device
from modelzoo.device.host import on_host

__all__ = ["Device", "DeviceOptions", "Workload", "on_host", "open_device"]
