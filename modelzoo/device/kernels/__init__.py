"""Fused kernels. Each is one registered op, so one node of a captured graph, and has a plain version to test it by."""

from modelzoo.device.kernels.attention import attention, plain_attention
from modelzoo.device.kernels.cross_entropy import linear_cross_entropy, plain_linear_cross_entropy
from modelzoo.device.kernels.dropout import dropout

__all__ = ["attention", "dropout", "linear_cross_entropy", "plain_attention", "plain_linear_cross_entropy"]
