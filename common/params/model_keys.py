"""The place from which older forks import these names. New code takes them from `modelzoo.kit.config`."""

from modelzoo.kit.transformer import (
    ActivationName,
    Depth,
    InitializerSpec,
    Lower,
    NormName,
    TransformerConfig,
    block_groups,
    scaled,
    truncated_normal,
)

__all__ = [
    "ActivationName",
    "Depth",
    "InitializerSpec",
    "Lower",
    "NormName",
    "TransformerConfig",
    "block_groups",
    "scaled",
    "truncated_normal",
]
