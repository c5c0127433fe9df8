"""How well predicted numbers follow the true ones."""

from collections.abc import Callable

import numpy as np
from torch import Tensor

from modelzoo.common.pytorch.metrics.base import CBMetric


class CorrelationMetric(CBMetric):
    """Pearson's and Spearman's coefficients, averaged over the outputs. Either is 0 where one side is constant.

    Ranks cannot be kept as a running total, so this metric holds every pair, and the processes exchange theirs.
    """

    def init_state(self) -> None:
        self._pairs: list[np.ndarray] = []  # each [rows, 2, outputs]

    def update_on_host(self, labels: Tensor, predictions: Tensor) -> None:
        sides = [side.double().reshape(len(labels), -1).numpy() for side in (labels, predictions)]
        self._pairs.append(np.stack(sides, 1))

    def gather(self, gather_from_ranks: Callable[[bytes], list[bytes]]) -> None:
        """Replace this process's pairs with those of all."""
        own_outputs = self._pairs[0].shape[2] if self._pairs else 1  # a process may have had no rows
        outputs = max(map(int, gather_from_ranks(str(own_outputs).encode())))
        shares = gather_from_ranks(b"+" + b"".join(pairs.tobytes() for pairs in self._pairs))  # never empty
        self._pairs = [np.frombuffer(share[1:]).reshape(-1, 2, outputs) for share in shares]

    def compute(self) -> dict[str, float]:
        columns = np.concatenate(self._pairs).T  # [outputs, 2, rows]
        return {
            "pearson": float(np.mean([_pearson(truth, guess) for truth, guess in columns])),
            "spearman": float(np.mean([_pearson(_ranks(truth), _ranks(guess)) for truth, guess in columns])),
        }


def _pearson(first: np.ndarray, second: np.ndarray) -> float:
    return float(np.corrcoef(first, second)[0, 1]) if np.ptp(first) and np.ptp(second) else 0.0


def _ranks(values: np.ndarray) -> np.ndarray:
    """Equal values share the mean of their ranks."""
    _, groups, sizes = np.unique(values, return_inverse=True, return_counts=True)
    return (sizes.cumsum() - (sizes - 1) / 2)[groups]
