"""Weight sparsity for your own code: the algorithms, and their base classes."""

from modelzoo.device.sparsity.algorithms import GMP, SET, DynamicSparsityAlgorithm, RigL, SparsityAlgorithm, Static

__all__ = ["GMP", "SET", "DynamicSparsityAlgorithm", "RigL", "SparsityAlgorithm", "Static"]
