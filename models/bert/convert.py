"""BERT's weights and settings in other formats, for pre-training and every head."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from modelzoo.errors import InputError
from modelzoo.kit.convert import (
    VENDOR_SPELLINGS,
    Conversion,
    Names,
    add_zero_biases,
    refuse_unless,
    vendor_block,
)

VENDOR = Names(
    {
        **vendor_block("bert.encoder", "bert.transformer_encoder"),
        "bert.encoder.norm.*": "bert.transformer_encoder.norm.*",
        "bert.embedding.*": "bert.embedding_layer.*",
        "bert.embedding_norm.*": "bert.embed_ln_f.*",
        "bert.pooler.stages.0.linear.*": "bert.pooler.pooler.ffn.0.linear_layer.*",
        "nsp_head.*": "bert_cls_head.classifier.ffn.0.linear_layer.*",
        "mlm_dense.stages.0.linear.*": "bert_mlm_head.mlm_transform.ffn.ffn.0.linear_layer.*",
        "mlm_norm.*": "bert_mlm_head.mlm_transform.ln.*",
        "mlm_head.*": "bert_mlm_head.classifier.ffn.0.linear_layer.*",
    },
    tidy=VENDOR_SPELLINGS
    | {r"^bert_encoder\.": "bert.", r"^bert\.(ln_f|final_ln_f)\.": "bert.transformer_encoder.norm."},
)
HUGGING_FACE = Names(
    {
        "bert.embedding.word_embeddings.weight": "bert.embeddings.word_embeddings.weight",
        "bert.embedding.position_embeddings.weight": "bert.embeddings.position_embeddings.weight",
        "bert.embedding.segment_embeddings.weight": "bert.embeddings.token_type_embeddings.weight",
        "bert.embedding_norm.*": "bert.embeddings.LayerNorm.*",
        "bert.encoder.layers.#.self_attn.in_proj_*": tuple(
            f"bert.encoder.layer.#.attention.self.{x}.*" for x in ("query", "key", "value")
        ),
        "bert.encoder.layers.#.self_attn.out_proj.*": "bert.encoder.layer.#.attention.output.dense.*",
        "bert.encoder.layers.#.norm1.*": "bert.encoder.layer.#.attention.output.LayerNorm.*",
        "bert.encoder.layers.#.linear1.*": "bert.encoder.layer.#.intermediate.dense.*",
        "bert.encoder.layers.#.linear2.*": "bert.encoder.layer.#.output.dense.*",
        "bert.encoder.layers.#.norm2.*": "bert.encoder.layer.#.output.LayerNorm.*",
        "bert.pooler.stages.0.linear.*": "bert.pooler.dense.*",
        "nsp_head.*": "cls.seq_relationship.*",
        "mlm_dense.stages.0.linear.*": "cls.predictions.transform.dense.*",
        "mlm_norm.*": "cls.predictions.transform.LayerNorm.*",
        "mlm_head.bias": "cls.predictions.bias",
        "mlm_head.weight": "cls.predictions.decoder.weight",
        "classifier.*": "classifier.*",
    },
    tidy={
        r"^(?=embeddings\.|encoder\.|pooler\.)": "bert.",
        r"\.gamma$": ".weight",
        r"\.beta$": ".bias",
        r"^qa_outputs\.": "classifier.",
        r"\.decoder\.bias$": ".bias",
    },
    ignored=r"\.position_ids$",
)
# Our key, then theirs with its default.
SETTINGS = {
    "vocab_size": ("vocab_size", 30522),
    "max_position_embeddings": ("max_position_embeddings", 512),
    "num_segments": ("type_vocab_size", 2),
    "hidden_size": ("hidden_size", 768),
    "num_hidden_layers": ("num_hidden_layers", 12),
    "num_heads": ("num_attention_heads", 12),
    "filter_size": ("intermediate_size", 3072),
    "encoder_nonlinearity": ("hidden_act", "gelu"),
    "layer_norm_epsilon": ("layer_norm_eps", 1e-12),
    "dropout_rate": ("hidden_dropout_prob", 0.1),
    "attention_dropout_rate": ("attention_probs_dropout_prob", 0.1),
    "share_embedding_weights": ("tie_word_embeddings", True),
}


def from_config(config: dict[str, Any], weights: Mapping[str, Any]) -> dict[str, Any]:
    if config.get("position_embedding_type", "absolute") != "absolute" or config.get("is_decoder"):
        raise InputError("This BERT is a decoder or has relative positions, which ours does not support.")
    ours = {key: config.get(*theirs) for key, theirs in SETTINGS.items()}
    ours |= {"pooler_nonlinearity": "tanh", "disable_nsp": "cls.seq_relationship.weight" not in weights}
    if "classifier.weight" in weights:
        size, rate = weights["classifier.weight"][0], config.get("classifier_dropout")
        rate = ours["dropout_rate"] if rate is None else rate
        ours |= {"num_labels": size, "problem_type": config.get("problem_type"), "task_dropout": rate}
        ours |= {"num_classes": size, "encoder_output_dropout_rate": rate}
    return ours


def to_config(model: Any, tensors: dict[str, Tensor]) -> dict[str, Any]:
    config, pretraining = model.config, hasattr(model, "mlm_head")
    needed: dict[str, Any] = dict.fromkeys(
        ("norm_first", "use_final_layer_norm", "mask_padding_in_positional_embed"), False
    )
    needed |= {"mup_base_hidden_size": None, "scale_qk_dot_by_d": (None, False), "attention_type": "scaled_dot_product"}
    needed |= {
        "embeddings_scale": 1,
        "attention_logits_alpha": 1,
        "encoder_nonlinearity": ("gelu", "gelu_new", "gelu_fast", "relu", "silu"),
    }
    needed |= {"pooler_nonlinearity": "tanh"} if model.bert.pooler else {}
    needed |= {"mlm_nonlinearity": (None, config.encoder_nonlinearity)} if pretraining else {}
    refuse_unless(config, needed, "BERT")

    add_zero_biases(tensors, r"\.(query|key|value|dense)\.")
    words = tensors["bert.embeddings.word_embeddings.weight"]
    segments = tensors.setdefault("bert.embeddings.token_type_embeddings.weight", words.new_zeros(2, words.shape[1]))
    theirs = {name: getattr(config, key) for key, (name, _) in SETTINGS.items()} | {"type_vocab_size": len(segments)}
    if config.attention_dropout_rate is None:
        theirs["attention_probs_dropout_prob"] = config.dropout_rate
    if pretraining:
        bias = tensors.setdefault("cls.predictions.bias", words.new_zeros(len(words)))
        if not config.share_embedding_weights:
            tensors["cls.predictions.decoder.bias"] = bias.clone()
        return theirs | {"architectures": ["BertForMaskedLM" if config.disable_nsp else "BertForPreTraining"]}
    labels = {index: f"LABEL_{index}" for index in range(len(tensors["classifier.bias"]))}
    if model.architecture == "BertForQuestionAnswering":
        tensors |= {f"qa_outputs.{part}": tensors.pop(f"classifier.{part}") for part in ("weight", "bias")}
    return theirs | {
        "architectures": [model.architecture],
        "id2label": labels,
        "problem_type": getattr(model, "problem_type", None),
    }


CONVERSION = Conversion(VENDOR, HUGGING_FACE, "bert", from_config, to_config)
