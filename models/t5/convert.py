"""T5's weights and settings in other formats."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from modelzoo.errors import InputError
from modelzoo.kit.convert import (
    VENDOR_POSITIONS,
    VENDOR_SPELLINGS,
    Architecture,
    Conversion,
    Names,
    VendorModel,
    activation_from,
    refuse_for_vendor,
    refuse_settings,
    refuse_unless,
    vendor_block,
)

VENDOR = Names(
    {
        **vendor_block("encoder", "encoder"),
        **vendor_block("decoder", "decoder"),
        "encoder_embedding.position_bias.*": "encoder_embeddings.position_embed_helper.*",
        "decoder_embedding.position_bias.*": "decoder_embeddings.position_embed_helper.*",
        "encoder_embedding.*": "encoder_embeddings.*",
        "decoder_embedding.*": "decoder_embeddings.*",
    },
    tidy=VENDOR_SPELLINGS | {r"^relative_position_(encoder|decoder)\.": r"\1_embeddings.position_embed_helper."},
    ignored=r"\.fpe$",
    also=VENDOR_POSITIONS,
)


def _stack(side: str, attentions: dict[str, str]) -> dict[str, Any]:
    ours, theirs, last = f"{side}.layers.#", f"{side}.block.#.layer", len(attentions)
    rows: dict[str, Any] = {
        f"{side}_embedding.position_bias.relative_attention_bias.weight": (
            f"{side}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
        ),
        f"{side}.norm.weight": f"{side}.final_layer_norm.weight",
        f"{ours}.linear1.weight": f"{theirs}.{last}.DenseReluDense.wi.weight",
        f"{ours}.linear_gate.weight": f"{theirs}.{last}.DenseReluDense.wi_0.weight",
        f"{ours}.linear2.weight": f"{theirs}.{last}.DenseReluDense.wo.weight",
        f"{ours}.norm{last + 1}.weight": f"{theirs}.{last}.layer_norm.weight",
    }
    for index, (own, other) in enumerate(attentions.items()):
        rows[f"{ours}.{own}.in_proj_weight"] = tuple(f"{theirs}.{index}.{other}.{x}.weight" for x in "qkv")
        rows[f"{ours}.{own}.out_proj.weight"] = f"{theirs}.{index}.{other}.o.weight"
        rows[f"{ours}.norm{index + 1}.weight"] = f"{theirs}.{index}.layer_norm.weight"
    return rows


HUGGING_FACE = Names(
    {
        "encoder_embedding.word_embeddings.weight": "shared.weight",
        "lm_head.weight": "lm_head.weight",
        **_stack("encoder", {"self_attn": "SelfAttention"}),
        **_stack("decoder", {"self_attn": "SelfAttention", "multihead_attn": "EncDecAttention"}),
    },
    tidy={r"^(en|de)coder\.embed_tokens\.": "shared.", r"\.wi_1\.": ".wi."},
    ignored=r"EncDecAttention\.relative_attention_bias",
)
# Our key, then theirs with its default.
SETTINGS = {
    "d_model": ("d_model", 512),
    "d_kv": ("d_kv", 64),
    "d_ff": ("d_ff", 2048),
    "num_heads": ("num_heads", 8),
    "encoder_num_hidden_layers": ("num_layers", 6),
    "decoder_num_hidden_layers": ("num_decoder_layers", None),
    "relative_attention_num_buckets": ("relative_attention_num_buckets", 32),
    "layer_norm_epsilon": ("layer_norm_epsilon", 1e-6),
    "dropout_rate": ("dropout_rate", 0.1),
}
FEED_FORWARD = {
    "relu": "relu",
    "gelu": "gelu",
    "gelu_new": "gelu_new",
    "silu": "silu",
    "swish": "swish",
    "geglu": "gated-gelu_python",
    "geglu_new": "gated-gelu",
    "reglu": "gated-relu",
    "swiglu": "gated-silu",
}


# transformers takes the second spelling as well.
ALIASES = {
    "d_model": "hidden_size",
    "num_heads": "num_attention_heads",
    "num_layers": "num_hidden_layers",
    "d_kv": "head_dim",
}
GATED = {"gelu": "geglu", "gelu_new": "geglu_new", "relu": "reglu", "silu": "swiglu", "swish": "swiglu"}


def _activation(config: dict[str, Any]) -> str:
    """transformers derives two keys from `feed_forward_proj`, and where they are saved too, they win."""
    kind = config.get("feed_forward_proj", "relu")
    name = config.get("dense_act_fn", "gelu_new" if kind == "gated-gelu" else kind.removeprefix("gated-"))
    if (name := activation_from({"feed_forward_proj": name}, "feed_forward_proj", "relu")) not in GATED:
        raise InputError(f"The model's config.json has feed_forward_proj: {kind} ({name}), which is unsupported.")
    return GATED[name] if config.get("is_gated_act", kind.startswith("gated-")) else name


def from_config(config: dict[str, Any], weights: Mapping[str, Any]) -> dict[str, Any]:
    refuse_settings(config, {"relative_attention_max_distance": 128})
    config = config | {key: config[alias] for key, alias in ALIASES.items() if alias in config}
    scaled = config.get("scale_decoder_outputs", config.get("tie_word_embeddings", True))
    return {key: config.get(*theirs) for key, theirs in SETTINGS.items()} | {
        "src_vocab_size": config.get("vocab_size", 32128),
        "encoder_nonlinearity": _activation(config),
        "decoder_start_token_id": config.get("decoder_start_token_id"),
        "share_embedding_weights": "lm_head.weight" not in weights
        or (scaled and config.get("tie_word_embeddings", True)),
        "scale_decoder_outputs": scaled,
        "mlm_loss_scaling": "num_masked",
    }


def to_config(model: Any, tensors: dict[str, Tensor]) -> dict[str, Any]:
    config = model.config
    on = ("use_pre_encoder_decoder_layer_norm", "share_encoder_decoder_embedding")
    off = (
        "use_projection_bias_in_attention",
        "use_ffn_bias",
        "use_transformer_initialization",
        "scale_encoder_qk_dot_by_d",
        "scale_decoder_qk_dot_by_d",
    )
    needed: dict[str, Any] = dict.fromkeys(on, True) | dict.fromkeys(off, False)
    needed |= {"norm_type": "rmsnorm", "position_embedding_type": "relative", "mup_base_d_model": None}
    needed |= {"encoder_attention_logits_alpha": 1, "decoder_attention_logits_alpha": 1}
    needed |= {"encoder_nonlinearity": tuple(FEED_FORWARD), "decoder_nonlinearity": (None, config.encoder_nonlinearity)}
    refuse_unless(config, needed, "T5")
    kind = FEED_FORWARD[config.encoder_nonlinearity]
    if kind.startswith("gated"):
        tensors |= {name.replace(".wi.", ".wi_1."): tensors.pop(name) for name in list(tensors) if ".wi." in name}
    scaled = model.output_scale != 1
    if not (config.share_embedding_weights and scaled):  # for transformers, tied and scaled are one switch
        tensors["lm_head.weight"] = model.lm_head.weight.detach() * model.output_scale
    return {name: getattr(config, key) for key, (name, _) in SETTINGS.items()} | {
        "architectures": ["T5ForConditionalGeneration"],
        "vocab_size": config.table_rows[0],
        "feed_forward_proj": kind,
        "tie_word_embeddings": "lm_head.weight" not in tensors,
        "decoder_start_token_id": config.decoder_start_token_id,
    }


ARCHITECTURE = Architecture(
    keys=(
        *(key for key in SETTINGS if key != "dropout_rate"),
        "tgt_vocab_size",
        "encoder_nonlinearity",
        "decoder_nonlinearity",
        "norm_type",
        "use_pre_encoder_decoder_layer_norm",
        "position_embedding_type",
        "src_max_position_embeddings",
        "tgt_max_position_embeddings",
        "share_embedding_weights",
        "scale_decoder_outputs",
        "share_encoder_decoder_embedding",
        "decoder_start_token_id",
        "use_projection_bias_in_attention",
        "use_ffn_bias",
        "use_transformer_initialization",
        "mup_base_d_model",
        "mup_base_d_ff",
        "mup_base_d_kv",
        "embeddings_alpha",
        "output_logits_alpha",
        "scale_output_logits_by_d",
        "encoder_attention_logits_alpha",
        "decoder_attention_logits_alpha",
        "scale_encoder_qk_dot_by_d",
        "scale_decoder_qk_dot_by_d",
    ),
    defaults=("dropout_rate",),
    vocabulary="src_vocab_size",
    spare_rows="extra_ids",
    token_tables=("encoder_embedding.word_embeddings.", "decoder_embedding.word_embeddings.", "lm_head."),
)


def to_vendor(config: Any) -> VendorModel:
    activations = ("relu", "gelu", "reglu", "geglu", "swiglu")
    needed = {"encoder_nonlinearity": activations, "decoder_nonlinearity": (None, *activations)}
    refuse_for_vendor(config, needed | {"scale_decoder_outputs": (None, config.share_embedding_weights)})
    tables = ("word_embeddings", "position_embeddings", "position_embed_helper")
    sides = ("encoder", "decoder")
    return VendorModel(
        "t5",
        order=(
            *(f"{side}_embeddings.{table}." for side in sides for table in tables),
            *(f"{side}.{part}." for side in sides for part in ("layers", "norm")),
            "lm_head.",
        ),
        processor="T5DynamicDataProcessor",
        settings={
            key: getattr(config, key) or 512 for key in ("src_max_position_embeddings", "tgt_max_position_embeddings")
        },
        own_keys=("scale_decoder_outputs", "decoder_start_token_id"),
        respelt=VENDOR_POSITIONS,
        has_constants=config.position_embedding_type == "fixed",
    )


CONVERSION = Conversion(VENDOR, HUGGING_FACE, "t5", from_config, to_config, ARCHITECTURE, to_vendor=to_vendor)
