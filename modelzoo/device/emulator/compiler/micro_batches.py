"""Cutting one system's share of a batch into micro-batches: which sizes fit on the wafer, and which is fastest."""

import math

import numpy as np

from modelzoo.device.emulator.compiler.occupancy import Occupancy
from modelzoo.device.emulator.compiler.rate import FITTED, Constants, Times
from modelzoo.device.emulator.compiler.step_profile import StepProfile
from modelzoo.device.emulator.compiler.target import Target
from modelzoo.device.emulator.program import MicroBatchSize


class MicroBatches:
    """The sizes that one batch can be cut into on one target, with the memory and the time of each."""

    def __init__(self, profile: StepProfile, target: Target, batch_size: int, constants: Constants = FITTED) -> None:
        self._profile, self._target, self._constants = profile, target, constants
        self.share = math.ceil(batch_size / target.num_csx)  # the rows for each system
        ways, memory = profile.occupancies, target.system.memory_bytes
        self._resident_rows = ways.resident.most_rows(memory, self.share)
        self._offloaded = ways.resident
        self.tiles_finely = False
        if target.system.offloads_activations:
            self.tiles_finely = not ways.tiled.most_rows(memory, 1)
            self._offloaded = ways.finely_tiled if self.tiles_finely else ways.tiled
        self.most_rows = self._offloaded.most_rows(memory, 1 if self.tiles_finely else self.share)

    def offloads(self, rows: int) -> bool:
        """Whether the layers' outputs wait for the backward pass off the wafer."""
        return rows > self._resident_rows and self._target.system.offloads_activations

    def occupancy(self, rows: int) -> Occupancy:
        ways = self._profile.occupancies
        if not self.offloads(rows):
            return ways.resident
        return self._offloaded if rows == 1 else ways.tiled

    def choose(self, setting: MicroBatchSize) -> int:
        """The size for a `micro_batch_size` of the params. It may not fit: if it is the whole batch, or if none does."""
        if setting == "disable":
            return self.share
        if isinstance(setting, int) and min(setting, self.share) <= self.most_rows:
            return min(setting, self.share)
        if not self.most_rows:
            return 1
        sizes = _divisors(self.share) if setting == "auto" else _even_sizes(self.share)
        fitting = np.array(sorted(size for size in sizes if size <= self.most_rows))
        seconds = self.step_times(fitting).total.sum(1)
        return int(
            fitting[np.argmax(seconds <= seconds.min() * (1 + 1e-9))]
        )  # of equals, the one that needs least memory

    def turn_times(self, sizes: np.ndarray) -> Times:
        """[sizes, rows of the turn table]: one turn of one micro-batch."""
        offloads = (sizes > self._resident_rows) & self._target.system.offloads_activations
        return self._profile.table.times(sizes, offloads, self._target, self._constants)

    def step_times(self, sizes: np.ndarray) -> Times:
        """[sizes, rows of the turn table]: all the turns of a step, with a last micro-batch for the rows left over."""
        whole, left_over = np.divmod(self.share, sizes)
        repeats = self._profile.table.repeats
        return Times(
            *(
                (full * whole[:, None] + last * (left_over > 0)[:, None]) * repeats
                for full, last in zip(self.turn_times(sizes), self.turn_times(left_over), strict=True)
            )
        )

    def seconds(self, rows: int) -> float:
        """Of a step."""
        return float(self.step_times(np.array([rows])).total.sum())


def _divisors(number: int) -> set[int]:
    small = [divisor for divisor in range(1, math.isqrt(number) + 1) if number % divisor == 0]
    return {*small, *(number // divisor for divisor in small)}


def _even_sizes(rows: int) -> set[int]:
    """For each count of micro-batches, the size that cuts the rows most evenly. Any other only makes the last emptier."""
    small = range(1, math.isqrt(rows) + 2)
    return {*small, *(math.ceil(rows / pieces) for pieces in small)}
