"""What a program is compiled for."""

from collections.abc import Mapping
from dataclasses import dataclass

from modelzoo.device.emulator.compiler.systems import System


@dataclass(frozen=True)
class Target:
    """A system, and the way in which a run is to use it."""

    system: System
    mixed_dtype: str | None = None  # the 16-bit dtype of mixed precision; None is float32 throughout
    strategy: str = "weight_streaming"
    num_csx: int = 1
    multireplica: bool = False
    optimizer_slots: float = 0  # the numbers of optimizer state for each weight

    @property
    def pipelined(self) -> bool:
        return self.strategy == "pipeline"

    @property
    def number_bytes(self) -> int:
        """Of a weight or an activation on the wafer."""
        return 2 if self.mixed_dtype else 4

    @property
    def peak_flops(self) -> float:
        """Of one system."""
        return self.system.cores * self.system.core_flops(bool(self.mixed_dtype))


_SLOTS = {
    "Adagrad": 1,
    "Adafactor": 0,
    "T5Adafactor": 0,
    "ASGD": 1,
    "Lion": 1,
    "Muon": 0,
    "RMSprop": 1,
    "SGD": 0,
    "SGDM": 0,
}


def optimizer_slots(name: str, arguments: Mapping[str, object]) -> int:
    """The numbers of state that this optimizer keeps for each weight. Adafactor's sums are small enough to leave out."""
    extras = sum(bool(arguments.get(key)) for key in ("momentum", "centered", "amsgrad", "beta1"))
    return _SLOTS.get(name, 2) + extras
