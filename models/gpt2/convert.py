"""GPT's weights and settings in other formats."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import Tensor

from modelzoo.kit.config import TRANSFORMER_KEYS
from modelzoo.kit.convert import (
    GPT_ALIASES,
    NO_MUP,
    PLAIN_ACTIVATIONS,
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
    vendor_decoder,
)

VENDOR = Names(
    {
        **vendor_block("decoder", "transformer_decoder"),
        "embedding.position_bias.*": "embedding_layer.position_embed_helper.*",
        "embedding.*": "embedding_layer.*",
        "decoder.norm.*": "transformer_decoder.norm.*",
    },
    tidy=VENDOR_SPELLINGS | {r"^ln_f\.": "transformer_decoder.norm."},
    ignored=r"\.fpe$|\.slopes$",
    also=VENDOR_POSITIONS,
)
HUGGING_FACE = Names(
    {
        "embedding.word_embeddings.weight": "transformer.wte.weight",
        "embedding.position_embeddings.weight": "transformer.wpe.weight",
        "decoder.layers.#.norm1.*": "transformer.h.#.ln_1.*",
        "decoder.layers.#.self_attn.in_proj_*": "transformer.h.#.attn.c_attn.*",
        "decoder.layers.#.self_attn.out_proj.*": "transformer.h.#.attn.c_proj.*",
        "decoder.layers.#.norm3.*": "transformer.h.#.ln_2.*",
        "decoder.layers.#.linear1.*": "transformer.h.#.mlp.c_fc.*",
        "decoder.layers.#.linear2.*": "transformer.h.#.mlp.c_proj.*",
        "decoder.norm.*": "transformer.ln_f.*",
        "lm_head.weight": "lm_head.weight",
    },
    transposed=r"\.c_\w+\.weight$",
    tidy={r"^(?!transformer\.|lm_head\.)": "transformer."},
    ignored=r"\.attn\.(masked_)?bias$",
)
# Our key, then theirs with its default.
SETTINGS = {
    "vocab_size": ("vocab_size", 50257),
    "max_position_embeddings": ("n_positions", 1024),
    "hidden_size": ("n_embd", 768),
    "num_hidden_layers": ("n_layer", 12),
    "num_heads": ("n_head", 12),
    "filter_size": ("n_inner", None),
    "nonlinearity": ("activation_function", "gelu_new"),
    "layer_norm_epsilon": ("layer_norm_epsilon", 1e-5),
    "dropout_rate": ("resid_pdrop", 0.1),
    "attention_dropout_rate": ("attn_pdrop", 0.1),
    "embedding_dropout_rate": ("embd_pdrop", 0.1),
    "share_embedding_weights": ("tie_word_embeddings", True),
    "initializer_range": ("initializer_range", 0.02),
}


def from_config(config: dict[str, Any], weights: Mapping[str, Any]) -> dict[str, Any]:
    refuse_settings(config, {"scale_attn_by_inverse_layer_idx": False, "add_cross_attention": False})
    config = config | {key: config[alias] for key, alias in GPT_ALIASES.items() if alias in config}
    ours = {key: config.get(*theirs) for key, theirs in SETTINGS.items()}
    return ours | {
        "filter_size": ours["filter_size"] or 4 * ours["hidden_size"],
        "nonlinearity": activation_from(config, *SETTINGS["nonlinearity"]),
        "attention_type": "scaled_dot_product" if config.get("scale_attn_weights", True) else "dot_product",
    }


def to_config(model: Any, tensors: dict[str, Tensor]) -> dict[str, Any]:
    config = model.config
    plain = {
        "position_embedding_type": "learned",
        "use_position_embedding": True,
        "norm_type": "layernorm",
    }
    refuse_unless(config, plain | NO_MUP | {"nonlinearity": PLAIN_ACTIVATIONS, "use_bias_in_output": False}, "GPT-2")
    add_zero_biases(tensors, r"\.c_", axis=1)
    theirs = {name: getattr(config, key) for key, (name, _) in SETTINGS.items()}
    rates = {name: config.dropout_rate for name in ("attn_pdrop", "embd_pdrop") if theirs[name] is None}
    fixed = {"architectures": ["GPT2LMHeadModel"], "bos_token_id": None, "eos_token_id": None}
    return theirs | rates | fixed | {"scale_attn_weights": config.attention_type == "scaled_dot_product"}


ARCHITECTURE = Architecture(
    keys=(
        *TRANSFORMER_KEYS,
        "max_position_embeddings",
        "position_embedding_type",
        "use_position_embedding",
        "rotary_dim",
        "num_relative_attention_buckets",
        "nonlinearity",
        "norm_type",
        "use_bias_in_output",
        "output_logits_scale",
    ),
    defaults=("dropout_rate", "attention_dropout_rate", "embedding_dropout_rate"),
    vocabulary="vocab_size",
    token_tables=("embedding.word_embeddings.", "lm_head."),
)
CONVERSION = Conversion(
    VENDOR, HUGGING_FACE, "gpt2", from_config, to_config, ARCHITECTURE, to_vendor=partial(vendor_decoder, "gpt2")
)
