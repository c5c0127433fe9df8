"""BERT's weights and settings in other formats, for pre-training and every head."""

from collections.abc import Mapping
from typing import Any

from modelzoo.kit.config import TRANSFORMER_KEYS
from modelzoo.kit.convert import VENDOR_POSITIONS, VENDOR_SPELLINGS, Architecture, Conversion, Names, vendor_block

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
)
