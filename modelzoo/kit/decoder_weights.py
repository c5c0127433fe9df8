"""What the decoders' conversions share."""

import re
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from modelzoo.common.checkpoints.conversion import VENDOR_POSITIONS, VENDOR_SPELLINGS, Names
from modelzoo.common.checkpoints.vendor_model import ACTIVATIONS, VendorModel, refuse_for_vendor
from modelzoo.common.pytorch.layers.activations import PLAIN

_BLOCK = "transformer_decoder.layers.#"
ROTARY_DECODER_VENDOR = Names(
    {
        "embedding.*": "embedding_layer.word_embeddings.*",
        "blocks.#.attention_norm.*": f"{_BLOCK}.norm1.*",
        **{f"blocks.#.attention.{x}_proj.*": f"{_BLOCK}.self_attn.proj_{x}_dense_layer.*" for x in "qkv"},
        "blocks.#.attention.o_proj.*": f"{_BLOCK}.self_attn.proj_output_dense_layer.*",
        "blocks.#.mlp_norm.*": f"{_BLOCK}.norm3.*",
        "blocks.#.mlp.gate_proj.*": f"{_BLOCK}.ffn.ffn.0.linear_layer_for_glu.*",
        "blocks.#.mlp.up_proj.*": f"{_BLOCK}.ffn.ffn.0.linear_layer.*",
        "blocks.#.mlp.down_proj.*": f"{_BLOCK}.ffn.ffn.1.linear_layer.*",
        "norm.*": "transformer_decoder.norm.*",
        "lm_head.*": "lm_head.*",
    },
    tidy=VENDOR_SPELLINGS | {r"^ln_f\.": "transformer_decoder.norm."},
)

# In GPT-2's and GPT-J's config.json, transformers takes the second spelling as well.
GPT_ALIASES = {
    "n_embd": "hidden_size",
    "n_positions": "max_position_embeddings",
    "n_head": "num_attention_heads",
    "n_layer": "num_hidden_layers",
}
PLAIN_ACTIVATIONS = tuple(PLAIN)  # transformers has each of them under the same name
# For `refuse_unless`: transformers has none of these factors.
NO_MUP = {
    "mup_base_hidden_size": None,
    "output_logits_scale": (None, 1),
    "scale_qk_dot_by_d": (None, False),
    "embeddings_scale": 1,
    "attention_logits_alpha": 1,
}


def in_pairing(pairing: str, model: Any, name: str, tensor: Tensor) -> Tensor:
    """For `Conversion.export_weight`: the rows of q and k in the order that a model with this rotary pairing needs.

    A score is a sum over a head's elements, so it stays the same when q and k are reordered alike.
    """
    config = model.config
    if config.rotary_pairing == pairing or not re.search(r"\.[qk]_proj\.", name):
        return tensor
    rotated, rest = torch.arange(config.head_dim).tensor_split([config.rotated_width])
    order = torch.cat([rotated.view((-1, 2) if pairing == "halves" else (2, -1)).T.flatten(), rest])
    return tensor.unflatten(0, (-1, config.head_dim))[:, order].flatten(0, 1)


def vendor_decoder(name: str, config: Any) -> VendorModel:
    """For `Conversion.to_vendor`. All the vendor's decoders are laid out alike, and pair adjacent elements in rotary."""
    refuse_for_vendor(config, {"nonlinearity": ACTIVATIONS})
    positions = config.position_embedding_type if config.use_position_embedding else None
    embeddings = [f"embedding_layer.{table}_embeddings." for table in ("word", "position")]
    form = VendorModel(
        name,
        order=(*embeddings, "ln_f.", "transformer_decoder.layers.", "transformer_decoder.norm.", "lm_head."),
        processor="GptHDF5MapDataProcessor",
        settings={"position_embedding_type": positions},
        own_keys=("rotary_pairing", "use_parallel_residual"),
        respelt=VENDOR_POSITIONS,
        copies={r"^transformer_decoder\.norm\.": "ln_f."},
        has_constants=positions in ("fixed", "alibi"),
    )
    return replace(form, reorder=partial(in_pairing, "adjacent")) if hasattr(config, "rotary_pairing") else form
