"""How long a step takes when the weights are streamed. `benchmarks/fit_estimate.py` fits the constants.

Each layer has a turn on the wafer for each micro-batch and pass. However small the micro-batch, it pays a floor and
waits for its weights. Its arithmetic overlaps that, so a turn takes the root of the sum of the two times' squares: the
longer one, and somewhat more where they are close. Activations cross the link meanwhile, and count only if it falls behind
over a whole micro-batch.
"""

from collections import Counter
from dataclasses import fields
from typing import NamedTuple

import numpy as np

from modelzoo.device.emulator.compiler.target import Target
from modelzoo.device.emulator.compiler.turns import Turn, layer_group


class Constants(NamedTuple):
    """With the CS-3's `kernel_speed`, these are all the figures that come from published runs. None belongs to a model."""

    efficiency: float = 0.346  # the share of the cores' peak that a very wide matmul sustains
    # The next three are costs, as the FLOPs that the whole wafer could do in that time.
    operand_flops: float = 1360  # of moving one activation into or out of a matmul, which slows narrow ones
    score_flops: float = 4900  # of one score's softmax in training, which slows attention with small heads
    floor_flops: float = 3.79e12  # of a matmul with a weight however few its rows, and so a floor for each layer
    full_tokens: float = 262_144  # that keep the wafer busy: the most that the real compiler has chosen at once
    pipeline_step_seconds: float = 0.00175  # the fixed cost of a pipelined step


FITTED = Constants()
_DEMANDS = [field.name for field in fields(Turn) if field.name not in ("layer", "backward", "positions")]


class Times(NamedTuple):
    """Seconds, by what they are spent on. Where two things overlap, the longer one gets more of the time."""

    compute: np.ndarray
    link: np.ndarray
    floor: np.ndarray

    @property
    def total(self) -> np.ndarray:
        return self.compute + self.link + self.floor


class TurnTable:
    """A step's turns as columns of numbers, with equal turns of equal layers in one row."""

    def __init__(self, turns: list[Turn], tokens_per_row: float, sample_bytes: float) -> None:
        keys = [(layer_group(turn.layer), *(getattr(turn, name) for name in _DEMANDS)) for turn in turns]
        repeats = Counter(keys)
        rows = {key: row for row, key in enumerate(repeats)}
        self.row_of_turn = [rows[key] for key in keys]
        self.groups = [key[0] for key in repeats]
        self.repeats = np.array(list(repeats.values()))
        self._demands = dict(zip(_DEMANDS, np.array([key[1:] for key in repeats], float).T, strict=True))
        self._tokens_per_row = tokens_per_row
        self._fed_bytes = sample_bytes / len(turns)  # the batch comes over the same link
        self._trains = any(turn.backward for turn in turns)

    def peak_seconds(self, rows: int, target: Target) -> float:
        """What the arithmetic for so many rows would take at the cores' peak."""
        return float(rows * self._demands["flops"] @ self.repeats / target.peak_flops)

    def link_seconds(self, rows: np.ndarray, offloads: np.ndarray, target: Target) -> np.ndarray:
        """[sizes, rows of the table]. A layer's outputs go out in the forward pass, and come back in the backward one."""
        activations = self._fed_bytes + offloads[:, None] * self._demands["passed_bytes"]
        return self._weight_seconds(target) + rows[:, None] * activations / target.system.link_bytes_per_sec

    def _weight_seconds(self, target: Target) -> np.ndarray:
        numbers = self._demands["parameters"] + self._demands["gradients"]
        return numbers * target.number_bytes / target.system.link_bytes_per_sec

    def times(self, rows: np.ndarray, offloads: np.ndarray, target: Target, constants: Constants = FITTED) -> Times:
        """[sizes, rows of the table]: one turn, for a micro-batch of each size in `rows`."""
        demands = self._demands
        score_flops = constants.score_flops * (1 if self._trains else 1 / 3)  # the forward pass is a third of a step
        flops_per_row = (
            demands["flops"] / constants.efficiency
            + demands["operands"] * constants.operand_flops
            + demands["scores"] * score_flops
        )
        # A micro-batch with more tokens than keep the wafer busy goes through in waves, and so is no faster.
        waves = np.maximum(1, rows * self._tokens_per_row / constants.full_tokens)[:, None]
        compute = (rows[:, None] * flops_per_row + waves * demands["fixed_flops"]) / target.peak_flops
        wafer_flops = target.system.cores * target.system.core_flops(mixed_precision=True)
        floor = waves * demands["matmuls"] * constants.floor_flops / wafer_flops
        weights = waves * self._weight_seconds(target)

        waiting = floor + weights
        seconds = np.maximum(np.hypot(compute, waiting), np.finfo(float).tiny)
        link = self.link_seconds(rows, offloads, target)
        link_total = np.maximum(link @ self.repeats, np.finfo(float).tiny)
        link_behind = link * np.maximum(1 - seconds @ self.repeats / link_total, 0)[:, None]
        return Times(compute**2 / seconds, weights * waiting / seconds + link_behind, floor * waiting / seconds)
