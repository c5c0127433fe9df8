"""Weight sparsity for your own code: the algorithms, their base classes, and `sparsify` for a `Stepper`."""

from modelzoo.common.sparsity.selection import sparsify
from modelzoo.device.sparsity.algorithms import GMP, SET, DynamicSparsityAlgorithm, RigL, SparsityAlgorithm, Static

__all__ = ["GMP", "SET", "DynamicSparsityAlgorithm", "RigL", "SparsityAlgorithm", "Static", "sparsify"]
