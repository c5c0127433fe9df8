"""LoRA (Hu et al., 2021): a model's weights are frozen, and chosen layers learn a low-rank update. See docs/lora.md."""

from modelzoo.common.pytorch.lora.adapters import Adapter, adapters_of, is_adapter_weight
from modelzoo.common.pytorch.lora.merging import merge_lora, remove_lora
from modelzoo.common.pytorch.lora.selection import VendorClasses
from modelzoo.common.pytorch.lora.transform import add_lora

__all__ = ["Adapter", "VendorClasses", "adapters_of", "add_lora", "is_adapter_weight", "merge_lora", "remove_lora"]
