"""transformers' BERT, and its relatives RoBERTa, XLM-R and DistilBERT, which are the same network under other names.

Where they differ, a key of ours says so. RoBERTa's positions start after its padding id, and DistilBERT has no
segments. Neither pools as BERT does, but the first layer of each one's classifier is a pooler in all but name.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import Tensor

from modelzoo.kit.convert import Names, activation_from, add_zero_biases, refuse_settings, refuse_unless

Settings = Mapping[str, tuple[str, Any]]  # our key, then theirs with its default


def _encoder_names(prefix: str) -> dict[str, str | tuple[str, ...]]:
    ours, theirs = "bert.encoder.layers.#", f"{prefix}.encoder.layer.#"
    return _embedding_names(prefix) | {
        f"{ours}.self_attn.in_proj_*": tuple(f"{theirs}.attention.self.{x}.*" for x in ("query", "key", "value")),
        f"{ours}.self_attn.out_proj.*": f"{theirs}.attention.output.dense.*",
        f"{ours}.norm1.*": f"{theirs}.attention.output.LayerNorm.*",
        f"{ours}.linear1.*": f"{theirs}.intermediate.dense.*",
        f"{ours}.linear2.*": f"{theirs}.output.dense.*",
        f"{ours}.norm2.*": f"{theirs}.output.LayerNorm.*",
    }


def _embedding_names(prefix: str) -> dict[str, str | tuple[str, ...]]:
    return {
        "bert.embedding.word_embeddings.weight": f"{prefix}.embeddings.word_embeddings.weight",
        "bert.embedding.position_embeddings.weight": f"{prefix}.embeddings.position_embeddings.weight",
        "bert.embedding.segment_embeddings.weight": f"{prefix}.embeddings.token_type_embeddings.weight",
        "bert.embedding_norm.*": f"{prefix}.embeddings.LayerNorm.*",
    }


_SPELLINGS = {
    r"\.gamma$": ".weight",
    r"\.beta$": ".bias",
    r"^qa_outputs\.": "classifier.",
    r"\.decoder\.bias$": ".bias",
}
BERT_NAMES = Names(
    {
        **_encoder_names("bert"),
        "bert.pooler.stages.0.linear.*": "bert.pooler.dense.*",
        "nsp_head.*": "cls.seq_relationship.*",
        "mlm_dense.stages.0.linear.*": "cls.predictions.transform.dense.*",
        "mlm_norm.*": "cls.predictions.transform.LayerNorm.*",
        "mlm_head.bias": "cls.predictions.bias",
        "mlm_head.weight": "cls.predictions.decoder.weight",
        "classifier.*": "classifier.*",
    },
    tidy={r"^(?=embeddings\.|encoder\.|pooler\.)": "bert."} | _SPELLINGS,
    ignored=r"\.position_ids$",
)
ROBERTA_NAMES = Names(
    {
        **_encoder_names("roberta"),
        "bert.pooler.stages.0.linear.*": "classifier.dense.*",
        "mlm_dense.stages.0.linear.*": "lm_head.dense.*",
        "mlm_norm.*": "lm_head.layer_norm.*",
        "mlm_head.bias": "lm_head.bias",
        "mlm_head.weight": "lm_head.decoder.weight",
        "classifier.*": "classifier.*",
    },
    tidy={r"^(?=embeddings\.|encoder\.)": "roberta.", r"^pooler\.": "classifier.", r"\.out_proj\.": "."} | _SPELLINGS,
    ignored=r"\.position_ids$|^roberta\.pooler\.",  # beside a head, RoBERTa's pooler is stored and never used
)
DISTILBERT_NAMES = Names(
    {
        **_embedding_names("distilbert"),
        "bert.encoder.layers.#.self_attn.in_proj_*": tuple(
            f"distilbert.transformer.layer.#.attention.{x}_lin.*" for x in "qkv"
        ),
        "bert.encoder.layers.#.self_attn.out_proj.*": "distilbert.transformer.layer.#.attention.out_lin.*",
        "bert.encoder.layers.#.norm1.*": "distilbert.transformer.layer.#.sa_layer_norm.*",
        "bert.encoder.layers.#.linear1.*": "distilbert.transformer.layer.#.ffn.lin1.*",
        "bert.encoder.layers.#.linear2.*": "distilbert.transformer.layer.#.ffn.lin2.*",
        "bert.encoder.layers.#.norm2.*": "distilbert.transformer.layer.#.output_layer_norm.*",
        "bert.pooler.stages.0.linear.*": "pre_classifier.*",
        "mlm_dense.stages.0.linear.*": "vocab_transform.*",
        "mlm_norm.*": "vocab_layer_norm.*",
        "mlm_head.*": "vocab_projector.*",
        "classifier.*": "classifier.*",
    },
    tidy={r"^(?=embeddings\.|transformer\.)": "distilbert."} | _SPELLINGS,
    ignored=r"\.position_ids$",
)

_SHARED: Settings = {
    "vocab_size": ("vocab_size", 30522),
    "max_position_embeddings": ("max_position_embeddings", 512),
    "share_embedding_weights": ("tie_word_embeddings", True),
    "initializer_range": ("initializer_range", 0.02),
}
BERT_SETTINGS: Settings = {
    **_SHARED,
    "num_segments": ("type_vocab_size", 2),
    "hidden_size": ("hidden_size", 768),
    "num_hidden_layers": ("num_hidden_layers", 12),
    "num_heads": ("num_attention_heads", 12),
    "filter_size": ("intermediate_size", 3072),
    "encoder_nonlinearity": ("hidden_act", "gelu"),
    "layer_norm_epsilon": ("layer_norm_eps", 1e-12),
    "dropout_rate": ("hidden_dropout_prob", 0.1),
    "attention_dropout_rate": ("attention_probs_dropout_prob", 0.1),
}
DISTILBERT_SETTINGS: Settings = {
    **_SHARED,
    "hidden_size": ("dim", 768),
    "num_hidden_layers": ("n_layers", 6),
    "num_heads": ("n_heads", 12),
    "filter_size": ("hidden_dim", 3072),
    "encoder_nonlinearity": ("activation", "gelu"),
    "dropout_rate": ("dropout", 0.1),
    "attention_dropout_rate": ("attention_dropout", 0.1),
}
_POOLERS = ("pooler.dense.weight", "classifier.dense.weight", "pre_classifier.weight")
CLASS_NAMES = {"bert": "Bert", "roberta": "Roberta", "xlm-roberta": "XLMRoberta", "distilbert": "DistilBert"}


# Import: from config.json and the weights' shapes to our keys.


def bert_from_config(config: dict[str, Any], weights: Mapping[str, Any]) -> dict[str, Any]:
    ours = _from_config(config, weights, BERT_SETTINGS, config.get("classifier_dropout"))
    return ours | {"pooler_nonlinearity": "tanh", "disable_nsp": "cls.seq_relationship.weight" not in weights}


def roberta_from_config(config: dict[str, Any], weights: Mapping[str, Any]) -> dict[str, Any]:
    defaults = {"vocab_size": 50265} if config["model_type"] == "roberta" else {}
    ours, pad_id = bert_from_config(defaults | config, weights), config.get("pad_token_id", 1)
    return ours | {
        "mask_padding_in_positional_embed": True,
        "pad_token_id": pad_id,
        "max_position_embeddings": ours["max_position_embeddings"] - (pad_id + 1),
        "mlm_nonlinearity": "gelu",  # whatever the encoder's is
    }


def distilbert_from_config(config: dict[str, Any], weights: Mapping[str, Any]) -> dict[str, Any]:
    """`sinusoidal_pos_embds` only says how the stored table of positions was first filled."""
    aliases = {"dim": "hidden_size", "n_heads": "num_attention_heads", "n_layers": "num_hidden_layers"}
    config = config | {key: config[alias] for key, alias in aliases.items() if alias in config}
    head_dropout = config.get("seq_classif_dropout", 0.2) if "pre_classifier.weight" in weights else None
    ours = _from_config(config, weights, DISTILBERT_SETTINGS, head_dropout)
    return ours | {"num_segments": 0, "layer_norm_epsilon": 1e-12, "pooler_nonlinearity": "relu", "disable_nsp": True}


def _from_config(
    config: dict[str, Any], weights: Mapping[str, Any], settings: Settings, head_dropout: float | None
) -> dict[str, Any]:
    refuse_settings(config, {"position_embedding_type": "absolute", "is_decoder": False, "add_cross_attention": False})
    ours = {key: config.get(*theirs) for key, theirs in settings.items()}
    ours["encoder_nonlinearity"] = activation_from(config, *settings["encoder_nonlinearity"])
    ours["hugging_face_type"] = None if config["model_type"] == "bert" else config["model_type"]
    ours["has_pooler"] = any("pooler.dense." in name for name in weights)

    # Each task has its own key for the number of classes, and that tells whose head this is.
    task = _task(config, weights)
    ours["saved_class"] = CLASS_NAMES[config["model_type"]] + task
    rate = ours["dropout_rate"] if head_dropout is None else head_dropout
    shape = weights.get("classifier.weight") or weights.get("classifier.out_proj.weight")
    if shape is None or not task.endswith("Classification"):
        return ours
    if task == "ForTokenClassification":
        return ours | {"num_classes": shape[0], "encoder_output_dropout_rate": rate}
    problem_type = config.get("problem_type")
    return ours | {
        "num_labels": shape[0],
        "problem_type": None if problem_type == "single_label_classification" else problem_type,
        "task_dropout": rate,
    }


def _task(config: Mapping[str, Any], weights: Mapping[str, Any]) -> str:
    """How the name of the saved class ends. Older configs do not name it, and then the weights tell."""
    named = "".join(config.get("architectures") or ())
    if "For" in named:
        return named[named.index("For") :]
    if "qa_outputs.weight" in weights:
        return "ForQuestionAnswering"
    if any(name.startswith("classifier.") for name in weights):
        has_tags = any(str(label).startswith(("B-", "I-")) for label in (config.get("id2label") or {}).values())
        is_pooled = any(name.endswith(_POOLERS) for name in weights)  # an older tagger has one too, unused
        return "ForSequenceClassification" if is_pooled and not has_tags else "ForTokenClassification"
    has_masked_lm = any(name.startswith(("cls.predictions.", "lm_head.", "vocab_")) for name in weights)
    return "ForMaskedLM" if has_masked_lm and not named else "Model"


# Export: each returns config.json, and completes the tensors.


def exported_type(config: Any) -> str:
    return config.hugging_face_type or ("roberta" if config.mask_padding_in_positional_embed else "bert")


def bert_to_config(model: Any, tensors: dict[str, Tensor]) -> dict[str, Any]:
    config = model.config
    needed = {"mask_padding_in_positional_embed": False} | _head_activations(model, "tanh", config.encoder_nonlinearity)
    theirs = _to_config(model, tensors, "bert", BERT_SETTINGS, needed, ("cls.predictions.", "cls.predictions.decoder."))
    theirs |= {"type_vocab_size": _segments(tensors, "bert", 2), "classifier_dropout": _head_dropout(config)}
    _name_for_task(model, tensors, "bert")
    return theirs


def _roberta_to_config(model_type: str, model: Any, tensors: dict[str, Tensor]) -> dict[str, Any]:
    config = model.config
    needed = {"mask_padding_in_positional_embed": True} | _head_activations(model, "tanh", "gelu") | _no_nsp(model)
    theirs = _to_config(model, tensors, model_type, BERT_SETTINGS, needed, ("lm_head.", "lm_head.decoder."))
    theirs |= {
        "type_vocab_size": _segments(tensors, "roberta", 1),
        "classifier_dropout": _head_dropout(config),
        "pad_token_id": config.pad_token_id,
        "max_position_embeddings": config.max_position_embeddings + config.pad_token_id + 1,
    }
    if model.architecture == "BertForSequenceClassification":
        _rename(tensors, "classifier", "classifier.out_proj")
    elif model.architecture == "BertModel":
        _rename(tensors, "classifier.dense", "pooler.dense")
    _name_for_task(model, tensors, "roberta")
    return theirs


roberta_to_config = partial(_roberta_to_config, "roberta")
xlm_roberta_to_config = partial(_roberta_to_config, "xlm-roberta")


def distilbert_to_config(model: Any, tensors: dict[str, Tensor]) -> dict[str, Any]:
    config = model.config
    needed = {"mask_padding_in_positional_embed": False, "num_segments": 0, "layer_norm_epsilon": 1e-12}
    needed |= _head_activations(model, "relu", config.encoder_nonlinearity) | _no_nsp(model)
    theirs = _to_config(model, tensors, "distilbert", DISTILBERT_SETTINGS, needed, ("vocab_projector.",) * 2)
    if hasattr(config, "task_dropout"):
        theirs["seq_classif_dropout"] = config.task_dropout
    _name_for_task(model, tensors, "distilbert")
    return theirs


def _to_config(
    model: Any,
    tensors: dict[str, Tensor],
    model_type: str,
    settings: Settings,
    needed: Mapping[str, Any],
    output_layers: tuple[str, str],
) -> dict[str, Any]:
    """`output_layers` are where the vocabulary's bias is kept when the output layer is tied, and when it is not."""
    config, class_name = model.config, CLASS_NAMES[model_type]
    plain = {
        "norm_first": False,
        "use_final_layer_norm": False,
        "mup_base_hidden_size": None,
        "scale_qk_dot_by_d": (None, False),
        "attention_type": "scaled_dot_product",
        "embeddings_scale": 1,
        "attention_logits_alpha": 1,
        "encoder_nonlinearity": ("gelu", "gelu_new", "gelu_fast", "quick_gelu", "relu", "silu", "swish", "mish"),
    }
    refuse_unless(config, plain | dict(needed), class_name)
    add_zero_biases(tensors, r"\.(query|key|value|dense|\w+_lin|lin\d)\.|^(vocab_transform|pre_classifier)\.")

    theirs = {name: getattr(config, key) for key, (name, _) in settings.items()}
    if config.attention_dropout_rate is None:
        theirs[settings["attention_dropout_rate"][0]] = config.dropout_rate
    theirs["architectures"] = [model.architecture.replace("Bert", class_name)]
    if hasattr(model, "mlm_head"):
        tied, untied = (f"{layer}bias" for layer in output_layers)
        bias = tensors.setdefault(tied, model.mlm_head.weight.new_zeros(config.vocab_size))
        if not config.share_embedding_weights:
            tensors[untied] = bias.clone()
    if "Classification" in model.architecture:
        theirs["id2label"] = {index: f"LABEL_{index}" for index in range(model.classifier.out_features)}
        theirs["problem_type"] = getattr(model, "problem_type", None)
    return theirs


def _head_activations(model: Any, pooler: str, masked_lm: str) -> dict[str, Any]:
    """Left unset, either is the encoder's."""

    def spellings(name: str) -> tuple[str | None, ...]:
        return (name, None) if name == model.config.encoder_nonlinearity else (name,)

    needed = {"pooler_nonlinearity": spellings(pooler)} if model.bert.pooler else {}
    return needed | ({"mlm_nonlinearity": spellings(masked_lm)} if hasattr(model, "mlm_head") else {})


def _no_nsp(model: Any) -> dict[str, Any]:
    return {"disable_nsp": True} if hasattr(model, "mlm_head") else {}


def _head_dropout(config: Any) -> float | None:
    return getattr(config, "task_dropout", getattr(config, "encoder_output_dropout_rate", None))


def _segments(tensors: dict[str, Tensor], prefix: str, usual: int) -> int:
    """transformers' model always has the table, and one of zeros is as good as none."""
    words = tensors[f"{prefix}.embeddings.word_embeddings.weight"]
    name = f"{prefix}.embeddings.token_type_embeddings.weight"
    return len(tensors.setdefault(name, words.new_zeros(usual, words.shape[1])))


def _name_for_task(model: Any, tensors: dict[str, Tensor], prefix: str) -> None:
    if model.architecture == "BertForQuestionAnswering":
        _rename(tensors, "classifier", "qa_outputs")
    elif model.architecture == "BertModel":
        for name in list(tensors):
            tensors[name.removeprefix(f"{prefix}.")] = tensors.pop(name)


def _rename(tensors: dict[str, Tensor], old: str, new: str) -> None:
    for part in ("weight", "bias"):
        if f"{old}.{part}" in tensors:
            tensors[f"{new}.{part}"] = tensors.pop(f"{old}.{part}")
