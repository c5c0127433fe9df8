"""For a model's `config.py`: declaring its keys, and those of its data."""

from modelzoo.common.data.auto_sizes import data_states, fill_auto
from modelzoo.common.data.config import DataConfig
from modelzoo.common.params import Params, Section, reads
from modelzoo.common.params.load import as_params
from modelzoo.common.params.section import Auto, Count, Invalid, OldSwitch, Positive, Probability, Rate
from modelzoo.common.pytorch.generation_config import GenerationConfig
from modelzoo.data_preprocessing.samples import DIGITS, sample_folder
from modelzoo.kit.decoder import DecoderConfig, DecoderData
from modelzoo.kit.rotary_decoder import ROTARY_DECODER_GROUPS, ROTARY_DECODER_KEYS, RotaryDecoderConfig
from modelzoo.kit.transformer import (
    TRANSFORMER_KEYS,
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
    "DIGITS",
    "ROTARY_DECODER_GROUPS",
    "ROTARY_DECODER_KEYS",
    "TRANSFORMER_KEYS",
    "ActivationName",
    "Auto",
    "Count",
    "DataConfig",
    "DecoderConfig",
    "DecoderData",
    "Depth",
    "GenerationConfig",
    "InitializerSpec",
    "Invalid",
    "Lower",
    "NormName",
    "OldSwitch",
    "Params",
    "Positive",
    "Probability",
    "Rate",
    "RotaryDecoderConfig",
    "Section",
    "TransformerConfig",
    "as_params",
    "block_groups",
    "data_states",
    "fill_auto",
    "reads",
    "sample_folder",
    "scaled",
    "truncated_normal",
]
