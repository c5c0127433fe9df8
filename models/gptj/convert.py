"""GPT-J's and GPT-NeoX's weights and settings in other formats."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import Tensor

from modelzoo.kit.config import ROTARY_DECODER_KEYS
from modelzoo.kit.convert import (
    GPT_ALIASES,
    NO_MUP,
    PLAIN_ACTIVATIONS,
    ROTARY_DECODER_VENDOR,
    Architecture,
    Conversion,
    Names,
    VendorModel,
    activation_from,
    add_zero_biases,
    in_pairing,
    refuse_for_vendor,
    refuse_unless,
    rope_from_config,
    rope_parameters,
    rope_to_config,
    vendor_decoder,
)

GPTJ_NAMES = Names(
    {
        "embedding.*": "transformer.wte.*",
        "blocks.#.attention_norm.*": "transformer.h.#.ln_1.*",
        "blocks.#.attention.o_proj.*": "transformer.h.#.attn.out_proj.*",
        "blocks.#.attention.*": "transformer.h.#.attn.*",
        "blocks.#.mlp.up_proj.*": "transformer.h.#.mlp.fc_in.*",
        "blocks.#.mlp.down_proj.*": "transformer.h.#.mlp.fc_out.*",
        "norm.*": "transformer.ln_f.*",
        "lm_head.*": "lm_head.*",
    },
    tidy={r"^(?!transformer\.|lm_head\.)": "transformer."},
    ignored=r"\.attn\.(masked_)?bias$",
)
NEOX_NAMES = Names(
    {
        "embedding.*": "gpt_neox.embed_in.*",
        "blocks.#.attention_norm.*": "gpt_neox.layers.#.input_layernorm.*",
        **{f"blocks.#.attention.{x}_proj.*": "gpt_neox.layers.#.attention.query_key_value.*" for x in "qkv"},
        "blocks.#.attention.o_proj.*": "gpt_neox.layers.#.attention.dense.*",
        "blocks.#.mlp_norm.*": "gpt_neox.layers.#.post_attention_layernorm.*",
        "blocks.#.mlp.up_proj.*": "gpt_neox.layers.#.mlp.dense_h_to_4h.*",
        "blocks.#.mlp.down_proj.*": "gpt_neox.layers.#.mlp.dense_4h_to_h.*",
        "norm.*": "gpt_neox.final_layer_norm.*",
        "lm_head.*": "embed_out.*",
    },
    tidy={r"^lm_head\.": "embed_out.", r"^(?!gpt_neox\.|embed_out\.)": "gpt_neox."},
    ignored=r"\.attention\.(masked_)?bias$|\.rotary_emb\.",
    heads="num_attention_heads",
)
# Our key, then theirs with its default.
GPTJ_SETTINGS = {
    "vocab_size": ("vocab_size", 50_400),
    "max_position_embeddings": ("n_positions", 2048),
    "hidden_size": ("n_embd", 4096),
    "num_hidden_layers": ("n_layer", 28),
    "num_heads": ("n_head", 16),
    "filter_size": ("n_inner", None),
    "layer_norm_epsilon": ("layer_norm_epsilon", 1e-5),
    "share_embedding_weights": ("tie_word_embeddings", False),
    "initializer_range": ("initializer_range", 0.02),
}
NEOX_SETTINGS = {
    "vocab_size": ("vocab_size", 50_432),
    "max_position_embeddings": ("max_position_embeddings", 2048),
    "hidden_size": ("hidden_size", 6144),
    "num_hidden_layers": ("num_hidden_layers", 44),
    "num_heads": ("num_attention_heads", 64),
    "filter_size": ("intermediate_size", 24_576),
    "layer_norm_epsilon": ("layer_norm_eps", 1e-5),
    "share_embedding_weights": ("tie_word_embeddings", False),
    "initializer_range": ("initializer_range", 0.02),
    "use_parallel_residual": ("use_parallel_residual", True),
}
# What both of transformers' models assume.
PLAIN = NO_MUP | {
    "attention_type": "scaled_dot_product",
    "norm_type": "layernorm",
    "nonlinearity": PLAIN_ACTIVATIONS,
    "attention_sliding_window_length": None,
}
NO_IDS = {"bos_token_id": None, "eos_token_id": None}


def gptj_from_config(config: dict[str, Any], weights: Mapping[str, Any]) -> dict[str, Any]:
    config = config | {key: config[alias] for key, alias in GPT_ALIASES.items() if alias in config}
    ours = {key: config.get(*theirs) for key, theirs in GPTJ_SETTINGS.items()}
    return ours | {
        "filter_size": ours["filter_size"] or 4 * ours["hidden_size"],
        "nonlinearity": activation_from(config, "activation_function", "gelu_new"),
        "rotary_dim": config.get("rotary_dim", 64) or ours["hidden_size"] // ours["num_heads"],
        "use_projection_bias_in_attention": False,
        "use_ffn_bias_in_attention": False,
        "use_ffn_bias": True,
        "use_bias_in_output": True,
        "dropout_rate": config.get("resid_pdrop", 0.0),
        "attention_dropout_rate": config.get("attn_pdrop", 0.0),
        "embedding_dropout_rate": config.get("embd_pdrop", 0.0),
    }


def gptj_to_config(model: Any, tensors: dict[str, Tensor]) -> dict[str, Any]:
    config = model.config
    own = {
        "num_kv_heads": config.num_heads,
        "use_projection_bias_in_attention": False,
        "use_ffn_bias_in_attention": False,
        "rope_theta": 10_000,
        "pos_scaling_type": "linear",
        "pos_scaling_factor": 1,
    }
    refuse_unless(config, PLAIN | own, "GPT-J")
    add_zero_biases(tensors, r"\.mlp\.")
    tensors.setdefault("lm_head.bias", model.lm_head.weight.new_zeros(config.vocab_size))
    return {
        "architectures": ["GPTJForCausalLM"],
        **{name: getattr(config, key) for key, (name, _) in GPTJ_SETTINGS.items()},
        **NO_IDS,
        "activation_function": config.nonlinearity,
        "rotary_dim": config.rotated_width,
        "resid_pdrop": config.residual_dropout,
        "attn_pdrop": config.attention_dropout,
        "embd_pdrop": config.embedding_dropout,
    }


def neox_from_config(config: dict[str, Any], weights: Mapping[str, Any]) -> dict[str, Any]:
    ours = {key: config.get(*theirs) for key, theirs in NEOX_SETTINGS.items()}
    own_spellings = {
        "rope_theta": config.get("rotary_emb_base", 10_000.0),
        "partial_rotary_factor": config.get("rotary_pct", 0.25),
        "max_position_embeddings": ours["max_position_embeddings"],
    }
    rope, has_bias = rope_parameters(config | own_spellings), config.get("attention_bias", True)
    return {
        **ours,
        **rope_from_config(rope, ours["max_position_embeddings"]),
        "nonlinearity": activation_from(config, "hidden_act", "gelu"),
        "rotary_dim": int(ours["hidden_size"] // ours["num_heads"] * rope["partial_rotary_factor"]),
        "rotary_pairing": "halves",
        "use_untied_layer_norm": True,
        "use_projection_bias_in_attention": has_bias,
        "use_ffn_bias_in_attention": has_bias,
        "use_ffn_bias": True,
        "dropout_rate": config.get("hidden_dropout", 0.0),
        "attention_dropout_rate": config.get("attention_dropout", 0.0),
        "embedding_dropout_rate": config.get("hidden_dropout", 0.0),
    }


def neox_to_config(model: Any, tensors: dict[str, Tensor]) -> dict[str, Any]:
    config = model.config
    refuse_unless(config, PLAIN | {"num_kv_heads": config.num_heads, "use_bias_in_output": False}, "GPT-NeoX")
    has_bias = config.use_projection_bias_in_attention or config.use_ffn_bias_in_attention
    add_zero_biases(tensors, r"\.mlp\.|\.attention\." if has_bias else r"\.mlp\.")
    rope = rope_to_config(config.rope_scaling, config.rope_theta, config.max_position_embeddings)
    share = config.rotated_width / config.head_dim
    if int(config.head_dim * share) < config.rotated_width:  # transformers rounds this product down
        share += 1e-9
    return {
        "architectures": ["GPTNeoXForCausalLM"],
        **{name: getattr(config, key) for key, (name, _) in NEOX_SETTINGS.items()},
        **NO_IDS,
        "rotary_emb_base": rope["rope_theta"],
        "rope_scaling": rope["rope_scaling"],
        "rotary_pct": share,
        "hidden_act": config.nonlinearity,
        "attention_bias": has_bias,
        "hidden_dropout": config.residual_dropout,
        "attention_dropout": config.attention_dropout,
    }


ARCHITECTURE = Architecture(
    keys=(*ROTARY_DECODER_KEYS, "use_untied_layer_norm", "use_parallel_residual", "attention_sink_tokens"),
    defaults=("dropout_rate", "residual_dropout_rate", "attention_dropout_rate", "embedding_dropout_rate"),
    vocabulary="vocab_size",
    token_tables=("embedding.", "lm_head."),
    off_when_null=("attention_sliding_window_length", "attention_sink_tokens"),
)


def to_vendor(config: Any) -> VendorModel:
    refuse_for_vendor(config, {"use_parallel_residual": (True,), "pos_scaling_type": ("linear", "yarn", "longrope")})
    return vendor_decoder("gptj", config)


NEOX = Conversion(
    ROTARY_DECODER_VENDOR,
    NEOX_NAMES,
    "gpt_neox",
    neox_from_config,
    neox_to_config,
    export_weight=partial(in_pairing, "halves"),
)
CONVERSION = Conversion(
    ROTARY_DECODER_VENDOR,
    GPTJ_NAMES,
    "gptj",
    gptj_from_config,
    gptj_to_config,
    ARCHITECTURE,
    relatives=[NEOX],
    exported_type=lambda config: "gpt_neox" if config.use_untied_layer_norm else "gptj",
    export_weight=partial(in_pairing, "adjacent"),
    to_vendor=to_vendor,
)
