"""Llama's and Mistral's weights and settings in other formats."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from modelzoo.errors import InputError
from modelzoo.kit.config import ROTARY_DECODER_KEYS
from modelzoo.kit.convert import (
    NO_MUP,
    ROTARY_DECODER_VENDOR,
    Architecture,
    Conversion,
    Names,
    activation_from,
    add_zero_biases,
    in_pairing,
    refuse_settings,
    refuse_unless,
    rope_from_config,
    rope_parameters,
    rope_to_config,
    vendor_decoder,
)

HUGGING_FACE = Names(
    {
        "embedding.*": "model.embed_tokens.*",
        "blocks.#.attention_norm.*": "model.layers.#.input_layernorm.*",
        "blocks.#.attention.*": "model.layers.#.self_attn.*",
        "blocks.#.mlp_norm.*": "model.layers.#.post_attention_layernorm.*",
        "blocks.#.mlp.*": "model.layers.#.mlp.*",
        "norm.*": "model.norm.*",
        "lm_head.*": "lm_head.*",
    },
    tidy={r"^(?!model\.|lm_head\.)": "model."},
    ignored=r"\.rotary_emb\.",
)
# Our key, then theirs.
SETTINGS = {
    "vocab_size": "vocab_size",
    "max_position_embeddings": "max_position_embeddings",
    "hidden_size": "hidden_size",
    "num_hidden_layers": "num_hidden_layers",
    "num_heads": "num_attention_heads",
    "filter_size": "intermediate_size",
    "layer_norm_epsilon": "rms_norm_eps",
    "share_embedding_weights": "tie_word_embeddings",
    "initializer_range": "initializer_range",
}
# What transformers assumes where config.json is silent.
LLAMA_DEFAULTS = {
    "vocab_size": 32_000,
    "max_position_embeddings": 2048,
    "hidden_size": 4096,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "intermediate_size": 11_008,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
    "initializer_range": 0.02,
}
MISTRAL_DEFAULTS = LLAMA_DEFAULTS | {
    "max_position_embeddings": 131_072,
    "intermediate_size": 14_336,
    "num_key_value_heads": 8,
    "sliding_window": 4096,
}
GATED = {"silu": "swiglu", "gelu": "geglu", "gelu_new": "geglu_new", "relu": "reglu", "linear": "liglu"}
GATED_SYNONYMS = {"swish": "swiglu", "gelu_fast": "geglu_new"}


def from_config(config: dict[str, Any], weights: Mapping[str, Any]) -> dict[str, Any]:
    is_mistral = config["model_type"] == "mistral"
    config = (MISTRAL_DEFAULTS if is_mistral else LLAMA_DEFAULTS) | config
    refuse_settings(config, {"layer_types": None})
    heads, width = config["num_attention_heads"], config["hidden_size"]
    kv_heads, head_dim = config.get("num_key_value_heads") or heads, config.get("head_dim") or width // heads
    if (activation := activation_from(config, "hidden_act", "silu")) not in GATED | GATED_SYNONYMS:
        raise InputError(f"The model's config.json has hidden_act: {activation}. We can gate {', '.join(GATED)}.")
    rope = rope_parameters(config)
    refuse_settings(rope, {"partial_rotary_factor": 1})
    attention_bias = not is_mistral and bool(config.get("attention_bias"))
    return {
        **{ours: config[theirs] for ours, theirs in SETTINGS.items()},
        **rope_from_config(rope, config["max_position_embeddings"]),
        "position_embedding_type": "rotary",
        "rotary_dim": head_dim,
        "rotary_pairing": "halves",
        "norm_type": "rmsnorm",
        "nonlinearity": (GATED | GATED_SYNONYMS)[activation],
        "attention_module": "aiayn_attention" if kv_heads == heads else "multiquery_attention",
        "extra_attention_params": None if kv_heads == heads else {"num_kv_groups": kv_heads},
        "attention_inner_dim": None if heads * head_dim == width else heads * head_dim,
        "attention_sliding_window_length": config["sliding_window"] if is_mistral else None,
        "use_projection_bias_in_attention": attention_bias,
        "use_ffn_bias_in_attention": attention_bias,
        "use_ffn_bias": not is_mistral and bool(config.get("mlp_bias")),
        "dropout_rate": 0.0,
        "attention_dropout_rate": config.get("attention_dropout") or 0.0,
    }


def exported_type(config: Any) -> str:
    """A Mistral without a window is a Llama."""
    return "mistral" if config.attention_sliding_window_length else "llama"


def to_config(model: Any, tensors: dict[str, Tensor]) -> dict[str, Any]:
    config = model.config
    needed = NO_MUP | {
        "attention_type": "scaled_dot_product",
        "norm_type": "rmsnorm",
        "nonlinearity": tuple(GATED.values()),
        "rotary_dim": config.head_dim,
        "use_bias_in_output": False,
    }
    own: dict[str, Any]
    if exported_type(config) == "mistral":
        biases = ("use_projection_bias_in_attention", "use_ffn_bias_in_attention", "use_ffn_bias")
        refuse_unless(config, needed | dict.fromkeys(biases, False), "Mistral")
        own = {"architectures": ["MistralForCausalLM"], "sliding_window": config.attention_sliding_window_length}
    else:
        refuse_unless(config, needed, "Llama")
        if attention_bias := config.use_projection_bias_in_attention or config.use_ffn_bias_in_attention:
            add_zero_biases(tensors, r"\.self_attn\.")
        own = {"architectures": ["LlamaForCausalLM"], "attention_bias": attention_bias, "mlp_bias": config.use_ffn_bias}
    return {
        **own,
        **{theirs: getattr(config, ours) for ours, theirs in SETTINGS.items()},
        **rope_to_config(config.rope_scaling, config.rope_theta, config.max_position_embeddings),
        "num_key_value_heads": config.num_kv_heads,
        "head_dim": config.head_dim,
        "hidden_act": next(plain for plain, gated in GATED.items() if gated == config.nonlinearity),
        "attention_dropout": config.attention_dropout,
        "bos_token_id": None,
        "eos_token_id": None,
    }


ARCHITECTURE = Architecture(
    keys=(*ROTARY_DECODER_KEYS, "attention_inner_dim"),
    defaults=("dropout_rate", "attention_dropout_rate"),
    vocabulary="vocab_size",
    token_tables=("embedding.", "lm_head."),
    off_when_null=("attention_sliding_window_length",),
)
LLAMA = Conversion(
    ROTARY_DECODER_VENDOR,
    HUGGING_FACE,
    "llama",
    from_config,
    to_config,
    ARCHITECTURE,
    export_weight=partial(in_pairing, "halves"),
    to_vendor=partial(vendor_decoder, "llama"),
)
CONVERSION = replace(LLAMA, relatives=[replace(LLAMA, model_type="mistral")], exported_type=exported_type)
