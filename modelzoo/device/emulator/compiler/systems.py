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
        return self.clock_hz * self.lanes * (2 if mixed_precision else 1)


FIGURES = tuple(field.name for field in fields(System))[1:-1]

_CS2 = System(
    "cs2", 757, 996, 48 * KIB, 1.1e9, 4, 150e9, 12 * TB, 0.75, True, ("link_bytes_per_sec", "usable_memory_share")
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
        _CS2, name="cs3", fabric_width=762, fabric_height=1172, lanes=8, assumed=("clock_hz", *_CS2.assumed)
    ),
}
