"""Drop-in replacements for torch's transformer layers, and the other parts that the reference models are built from."""

from modelzoo.common.pytorch.layers.activations import get_activation
from modelzoo.common.pytorch.layers.attention import MultiheadAttention, padding_mask
from modelzoo.common.pytorch.layers.blocks import TransformerDecoderLayer, TransformerEncoderLayer
from modelzoo.common.pytorch.layers.cache import KVCache
from modelzoo.common.pytorch.layers.decoder_parts import MLP, Attention
from modelzoo.common.pytorch.layers.dropout import Dropout
from modelzoo.common.pytorch.layers.embedding import EmbeddingLayer
from modelzoo.common.pytorch.layers.feed_forward import FeedForwardNetwork
from modelzoo.common.pytorch.layers.initializers import Initializer, create_initializer
from modelzoo.common.pytorch.layers.norms import BiaslessLayerNorm, RMSNorm, create_norm
from modelzoo.common.pytorch.layers.positions import (
    AlibiPositionEmbeddingLayer,
    RelativePositionEmbeddingLayer,
    RotaryPositionEmbeddingHelper,
)
from modelzoo.common.pytorch.layers.rotary import (
    LinearScaling,
    Llama3Scaling,
    LongRopeScaling,
    Rotary,
    Rotation,
    YarnScaling,
)
from modelzoo.common.pytorch.layers.stacks import Transformer, TransformerDecoder, TransformerEncoder
from modelzoo.device.kernels import linear_cross_entropy
from modelzoo.device.kernels.layout import for_convolutions

__all__ = [
    "MLP",
    "AlibiPositionEmbeddingLayer",
    "Attention",
    "BiaslessLayerNorm",
    "Dropout",
    "EmbeddingLayer",
    "FeedForwardNetwork",
    "Initializer",
    "KVCache",
    "LinearScaling",
    "Llama3Scaling",
    "LongRopeScaling",
    "MultiheadAttention",
    "RMSNorm",
    "RelativePositionEmbeddingLayer",
    "Rotary",
    "RotaryPositionEmbeddingHelper",
    "Rotation",
    "Transformer",
    "TransformerDecoder",
    "TransformerDecoderLayer",
    "TransformerEncoder",
    "TransformerEncoderLayer",
    "YarnScaling",
    "create_initializer",
    "create_norm",
    "for_convolutions",
    "get_activation",
    "linear_cross_entropy",
    "padding_mask",
]
