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
from modelzoo.common.checkpoints.vendor_model import ACTIVATIONS as VENDOR_ACTIVATIONS
from modelzoo.common.checkpoints.vendor_model import VendorModel, refuse_for_vendor
from modelzoo.kit.decoder_weights import (
    GPT_ALIASES,
    NO_MUP,
    PLAIN_ACTIVATIONS,
    ROTARY_DECODER_VENDOR,
    in_pairing,
    vendor_decoder,
)
from modelzoo.kit.rope_keys import rope_from_config, rope_parameters, rope_to_config

__all__ = [
    "GPT_ALIASES",
    "NO_MUP",
    "PLAIN_ACTIVATIONS",
    "ROTARY_DECODER_VENDOR",
    "VENDOR_ACTIVATIONS",
    "VENDOR_POSITIONS",
    "VENDOR_SPELLINGS",
    "Architecture",
    "Conversion",
    "Names",
    "VendorModel",
    "activation_from",
    "add_zero_biases",
    "in_pairing",
    "refuse_for_vendor",
    "refuse_settings",
    "refuse_unless",
    "rope_from_config",
    "rope_parameters",
    "rope_to_config",
    "vendor_block",
    "vendor_decoder",
]
