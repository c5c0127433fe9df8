"""For a model's `convert.py`: its weights' names and its settings in other formats."""

from modelzoo.common.checkpoints.conversion import (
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

__all__ = [
    "VENDOR_SPELLINGS",
    "Architecture",
    "Conversion",
    "Names",
    "activation_from",
    "add_zero_biases",
    "refuse_settings",
    "refuse_unless",
    "vendor_block",
]
