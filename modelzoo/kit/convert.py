"""For a model's `convert.py`: its weights' names and its settings in other formats."""

from modelzoo.common.checkpoints.conversion import (
    VENDOR_POSITIONS,
    VENDOR_SPELLINGS,
    Architecture,
    Conversion,
    Names,
    activation_from,
    add_zero_biases,
    refuse_settings,
    refuse_unless,
    vendor_block,
)
from modelzoo.kit.decoder_weights import GPT_ALIASES, NO_MUP, PLAIN_ACTIVATIONS, ROTARY_DECODER_VENDOR, in_pairing
from modelzoo.kit.rope_keys import rope_from_config, rope_parameters, rope_to_config

__all__ = [
    "GPT_ALIASES",
    "NO_MUP",
    "PLAIN_ACTIVATIONS",
    "ROTARY_DECODER_VENDOR",
    "VENDOR_POSITIONS",
    "VENDOR_SPELLINGS",
    "Architecture",
    "Conversion",
    "Names",
    "activation_from",
    "add_zero_biases",
    "in_pairing",
    "refuse_settings",
    "refuse_unless",
    "rope_from_config",
    "rope_parameters",
    "rope_to_config",
    "vendor_block",
]
