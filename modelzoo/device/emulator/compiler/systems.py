"""The machines that a run can be planned for."""

from dataclasses import dataclass, fields, replace

KIB, TB = 1024, 10**12


@dataclass(frozen=True)
class System:
    """The figures of one wafer-scale machine."""

    name: str
    fabric_width: int
    fabric_height: int
    core_memory_bytes: int
    clock_hz: float
    lanes: int  # 16-bit multiply-adds that a core does in a cycle
    link_bytes_per_sec: float  # between the wafer and everything else
    weight_store_bytes: float
    usable_memory_share: float  # the rest of a core's memory holds code and buffers
    offloads_activations: bool  # whether activations can wait for the backward pass off the wafer
    kernel_speed: float  # what kernels get out of the nominal arithmetic, relative to a CS-2's
    checkpoint_seconds_per_billion: float  # of parameters
    assumed: tuple[str, ...] = ()  # the figures above that the vendor does not confirm

    @property
    def cores(self) -> int:
        return self.fabric_width * self.fabric_height

    @property
    def usable_core_bytes(self) -> int:
        return max(1, int(self.core_memory_bytes * self.usable_memory_share))

    @property
    def memory_bytes(self) -> int:
        return self.cores * self.usable_core_bytes

    def core_flops(self, mixed_precision: bool) -> float:
        return self.kernel_speed * self.clock_hz * self.lanes * (2 if mixed_precision else 1)


FIGURES = tuple(field.name for field in fields(System))[1:-1]

CS3_KERNEL_SPEED = 0.634  # fitted together with the constants in rate.py

_CS2 = System(
    name="cs2",
    fabric_width=757,
    fabric_height=996,
    core_memory_bytes=48 * KIB,
    clock_hz=1.1e9,
    lanes=4,
    link_bytes_per_sec=150e9,
    weight_store_bytes=12 * TB,
    usable_memory_share=0.75,
    offloads_activations=True,
    kernel_speed=1.0,
    checkpoint_seconds_per_billion=60.0,
    assumed=("link_bytes_per_sec", "usable_memory_share", "checkpoint_seconds_per_billion"),
)
SYSTEMS = {
    "cs1": replace(
        _CS2,
        name="cs1",
        fabric_width=602,
        fabric_height=595,
        offloads_activations=False,
        assumed=tuple(name for name in FIGURES if name != "lanes"),
    ),
    "cs2": _CS2,
    "cs3": replace(
        _CS2,
        name="cs3",
        fabric_width=762,
        fabric_height=1172,
        lanes=8,
        kernel_speed=CS3_KERNEL_SPEED,
        assumed=("clock_hz", *_CS2.assumed),
    ),
}
