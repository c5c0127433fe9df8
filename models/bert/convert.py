"""BERT's weights and settings in other formats, for pre-training and every head."""

from collections.abc import Mapping
from typing import Any

from modelzoo.errors import InputError
from modelzoo.kit.config import TRANSFORMER_KEYS
from modelzoo.kit.convert import (
    VENDOR_ACTIVATIONS,
    VENDOR_POSITIONS,
    VENDOR_SPELLINGS,
    Architecture,
    Conversion,
    Names,
    VendorModel,
    refuse_for_vendor,
    vendor_block,
)

from . import hugging_face as hf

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
    also=VENDOR_POSITIONS | {r"^bert\.": "bert_encoder."},
)


def _implied(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Pre-training without sentence pairs has no segment table, and a head by default has one."""
    return {"num_segments": 0} if stored.get("disable_nsp") and stored.get("num_segments") is None else {}


ARCHITECTURE = Architecture(
    keys=(
        *TRANSFORMER_KEYS,
        "max_position_embeddings",
        "num_segments",
        "encoder_nonlinearity",
        "pooler_nonlinearity",
        "mlm_nonlinearity",
        "norm_first",
        "use_final_layer_norm",
        "pad_token_id",
        "mask_padding_in_positional_embed",
        "use_ffn_bias_in_mlm",
        "use_output_bias_in_mlm",
        "hugging_face_type",
    ),
    defaults=(
        "disable_nsp",
        "dropout_rate",
        "attention_dropout_rate",
        "task_dropout",
        "encoder_output_dropout_rate",
        "initializer_range",
    ),
    vocabulary="vocab_size",
    token_tables=("bert.embedding.word_embeddings.", "mlm_head."),
    class_keys=("num_labels", "num_classes"),
    class_layer=("classifier.",),
    head_keys=("problem_type", "positive_label", "allow_empty_answer", "empty_answer_margin"),
    implied=_implied,
)
# For each task: a key that only it has, and the vendor's model, its loader and the keys that it requires.
_VENDOR_TASKS = {
    "disable_nsp": ("bert", "BertCSVDynamicMaskDataProcessor", ()),
    "num_labels": ("bert/classifier", "SST2DataProcessor", ("problem_type", "task_dropout")),
    "num_classes": ("bert/token_classifier", "BertTokenClassifierDataProcessor", ("encoder_output_dropout_rate",)),
    "max_answer_length": ("bert/qa", "BertQADataProcessor", ()),
}


def to_vendor(config: Any) -> VendorModel:
    task = next((task for key, task in _VENDOR_TASKS.items() if hasattr(config, key)), None)
    if task is None:
        raise InputError("The vendor has no model for an encoder alone. Train it for a task, and export that run.")
    name, processor, required = task
    segments = 0 if getattr(config, "disable_nsp", False) else 2
    refuse_for_vendor(config, {"num_segments": (None, segments), "encoder_nonlinearity": VENDOR_ACTIVATIONS})
    encoder = "bert_encoder" if name == "bert" else "bert"
    parts = [f"embedding_layer.{table}_embeddings" for table in ("word", "position", "segment")]
    parts += ["embed_ln_f", "transformer_encoder.layers", "transformer_encoder.norm", "pooler"]
    mlm_head = [f"bert_mlm_head.{part}." for part in ("mlm_transform.ffn", "mlm_transform.ln", "classifier")]
    settings = {key: getattr(config, key) for key in ("max_position_embeddings", *required)}
    if "problem_type" in settings and settings["problem_type"] is None:
        settings["problem_type"] = "regression" if config.num_labels == 1 else "single_label_classification"
    return VendorModel(
        name,
        order=(*(f"{encoder}.{part}." for part in parts), "bert_cls_head.", *mlm_head, "classifier."),
        processor=processor,
        settings=settings,
        own_keys=("num_segments", "hugging_face_type", "saved_class", *ARCHITECTURE.head_keys[1:], "max_answer_length"),
        respelt=VENDOR_POSITIONS | {r"^bert\.": f"{encoder}."},
        remark="Release 2.10 has no bert/qa, which ended with 1.9. Its class must be registered there."
        * (name == "bert/qa"),
    )


CONVERSION = Conversion(
    VENDOR,
    hf.BERT_NAMES,
    "bert",
    hf.bert_from_config,
    hf.bert_to_config,
    ARCHITECTURE,
    relatives=[
        Conversion(VENDOR, hf.ROBERTA_NAMES, "roberta", hf.roberta_from_config, hf.roberta_to_config),
        Conversion(VENDOR, hf.ROBERTA_NAMES, "xlm-roberta", hf.roberta_from_config, hf.xlm_roberta_to_config),
        Conversion(VENDOR, hf.DISTILBERT_NAMES, "distilbert", hf.distilbert_from_config, hf.distilbert_to_config),
    ],
    exported_type=hf.exported_type,
    to_vendor=to_vendor,
)
