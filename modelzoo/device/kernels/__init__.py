"""Fast kernels, each with a plain version to test it by. A fused one is a registered op, so one node of a graph."""

from modelzoo.device.kernels.adam import adam_update_, plain_adam_update_
from modelzoo.device.kernels.attention import attention, plain_attention
from modelzoo.device.kernels.causal_attention import causal_attention, plain_causal_attention
from modelzoo.device.kernels.cross_entropy import linear_cross_entropy, plain_linear_cross_entropy
from modelzoo.device.kernels.dropout import dropout
from modelzoo.device.kernels.gelu import gelu_tanh
from modelzoo.device.kernels.linear import linear
from modelzoo.device.kernels.products import fast_products

__all__ = [
    "adam_update_",
    "attention",
    "causal_attention",
    "dropout",
    "fast_products",
    "gelu_tanh",
    "linear",
    "linear_cross_entropy",
    "plain_adam_update_",
    "plain_attention",
    "plain_causal_attention",
    "plain_linear_cross_entropy",
]
