"""What a device is opened with."""

from dataclasses import dataclass
from pathlib import Path

from modelzoo.device.emulator.compiler.systems import System

# The settings of a run that only one kind of device heeds, for `Device.idle_options`.
EMULATOR_OPTIONS = (
    "system",
    "execution_strategy",
    "num_csx",
    "multireplica",
    "compile_dir",
    "precision_opt_level",
    "weight_store",
)
GPU_OPTIONS = ("allow_tf32", "cudnn_benchmark")
EAGER_OPTIONS = ("torch_compile", *GPU_OPTIONS, "distributed_strategy", "sync_batchnorm")


@dataclass(frozen=True)
class EmulatorOptions:
    """The system to plan for, and where the emulation runs."""

    system: System | None = None  # by default cs2, or with `cs_ip` the server's
    execution_strategy: str = "weight_streaming"
    num_csx: int = 1
    multireplica: bool = False
    precision_opt_level: int = 1
    optimizer_slots: float = 0  # the numbers of optimizer state for each weight, which a plan makes room for
    weight_store: str | None = None  # a folder, to keep the weights on disk
    cs_ip: str | None = None  # a server, to run the graphs there


@dataclass(frozen=True)
class DeviceOptions:
    """The options of every device. Each device ignores those that its `idle_options` names."""

    mixed_dtype: str | None = None  # the 16-bit dtype of mixed precision; None is float32 throughout
    torch_compile: bool = False
    allow_tf32: bool = True
    distributed_strategy: str = "ddp"
    sync_batchnorm: bool = False
    scratch_dir: Path | None = None  # where FSDP builds the model before it is sharded; by default the system's
    emulator: EmulatorOptions = EmulatorOptions()
    cudnn_benchmark: bool = False
