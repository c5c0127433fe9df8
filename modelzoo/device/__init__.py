"""The device core: every run goes through one `Device`, whether CPU, GPU or the emulated wafer."""

from modelzoo.device.base import Compiled, Device, Workload
from modelzoo.device.choice import open_device
from modelzoo.device.emulator.compiler.cache import PlanCache
from modelzoo.device.emulator.compiler.report import Report
from modelzoo.device.emulator.compiler.target import optimizer_slots
from modelzoo.device.host import on_host
from modelzoo.device.loss_scale import LossScaling
from modelzoo.device.options import DeviceOptions, EmulatorOptions
from modelzoo.device.publishing import publish_numerics, publish_report, write_report
from modelzoo.device.stepper import Stepper, Update
from modelzoo.device.transforms import ClipByValue, Site, UpdateTransform, register_transform

__all__ = [
    "ClipByValue",
    "Compiled",
    "Device",
    "DeviceOptions",
    "EmulatorOptions",
    "LossScaling",
    "PlanCache",
    "Report",
    "Site",
    "Stepper",
    "Update",
    "UpdateTransform",
    "Workload",
    "on_host",
    "open_device",
    "optimizer_slots",
    "publish_numerics",
    "publish_report",
    "register_transform",
    "write_report",
]
