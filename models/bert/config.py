"""BERT's keys."""

import math
from pathlib import Path
from typing import Any, ClassVar, Literal

import torch
from pydantic import AliasChoices, Field

from modelzoo.kit.config import (
    ActivationName,
    Auto,
    Count,
    DataConfig,
    Params,
    Positive,
    Probability,
    Rate,
    TransformerConfig,
    fill_auto,
    sample_folder,
)


class EncoderData(DataConfig):
    """What pre-training and the heads share."""

    task: ClassVar[str] = "bert"  # the preprocessing task that makes its shards

    max_sequence_length: Positive | None = None
    """By default the shards'. CSV and TSV folders need it."""
    vocab_file: str | None = None
    """For data that has no tokenizer of its own."""
    do_lower: bool = False
    """Whether `vocab_file` is for lowercased text."""

    def sample_folder(self, name: str) -> Path:
        return sample_folder(name, self.task)

    def example_inputs(self, params: Params, **others: tuple[int, ...]) -> dict[str, torch.Tensor]:
        """`others` gives further features' shapes, without the batch axis; -1 is the length."""
        length = self.max_sequence_length or params["model"].get("max_position_embeddings", 512)
        shapes = dict.fromkeys(("input_ids", "attention_mask", "token_type_ids"), (-1,)) | others
        return {
            name: torch.ones(self.batch_size, *(length if size < 0 else size for size in shape), dtype=torch.int32)
            for name, shape in shapes.items()
        }


class EncoderConfig(TransformerConfig):
    """The encoder's keys, which pre-training and every head share. `facts` names the sizes that may be `auto`."""

    fixed_on_resume = ("num_heads", "norm_first")
    data: ClassVar[type[EncoderData]]
    facts: ClassVar[dict[str, str]] = {"vocab_size": "vocab_size", "max_position_embeddings": "max_seq_length"}

    vocab_size: Auto = 50257
    """`auto` takes it from the data."""
    max_position_embeddings: Auto = 512
    """`auto` takes the data's sequence length. Left out, it is `train_input.max_sequence_length` if that is set."""
    num_segments: Count | None = None
    """Rows of the segment table: by default 2, and none with `disable_nsp`."""
    encoder_nonlinearity: ActivationName = "gelu"
    pooler_nonlinearity: ActivationName | None = None
    """By default the encoder's. Google's BERT uses `tanh`."""
    norm_first: bool = False
    use_final_layer_norm: bool = False
    pad_token_id: Count = 0
    mask_padding_in_positional_embed: bool = False
    """RoBERTa's positions: they start after `pad_token_id`, which padding takes."""
    hugging_face_type: Literal["bert", "roberta", "xlm-roberta", "distilbert"] | None = None
    """What `modelzoo convert` exports it as. By default what it was imported as, else BERT or RoBERTa by its positions."""

    @classmethod
    def complete(cls, section: dict[str, Any], params: Params, name: str) -> None:
        fill_auto(section, cls.facts, cls.data, params)
        if "max_position_embeddings" not in section and (
            length := params.get("train_input", {}).get("max_sequence_length")
        ):
            section["max_position_embeddings"] = length


class BertData(EncoderData):
    """Pre-training's data sections, which also say how tokens are masked."""

    processors = ("BertCSVDataProcessor", "BertCSVDynamicMaskDataProcessor", "BertHDF5DataProcessor")
    no_effect = (
        *DataConfig.no_effect,
        "input_pad_id",
        "attn_mask_pad_id",
        "segment_pad_id",
        "labels_pad_id",
        "disable_nsp",
    )

    masked_lm_prob: Probability = 0.15
    """The share of tokens to predict. They are chosen afresh in each epoch."""
    max_predictions_per_seq: Positive | None = None
    """By default enough for a full row."""
    mask_whole_word: bool = Field(False, validation_alias=AliasChoices("mask_whole_word", "whole_word_masking"))
    """Mask all pieces of a word together."""
    gather_mlm_labels: bool = True
    """Off, `labels` is [B, L] with -100 where nothing is masked, and the head runs on every position."""
    dynamic_mlm_scale: bool = False
    """Make the masked loss a mean over masked tokens, in place of `mlm_loss_weight`."""

    def predictions(self, length: int) -> int:
        return self.max_predictions_per_seq or max(1, math.ceil(self.masked_lm_prob * length))

    def example_batch(self, params: Params) -> Any:
        masked = (self.predictions(self.example_inputs(params)["input_ids"].shape[1]),)
        batch = self.example_inputs(
            params, labels=masked, masked_lm_positions=masked, masked_lm_mask=masked, next_sentence_label=(1,)
        )
        return batch | ({"mlm_loss_scale": torch.ones(self.batch_size, 1)} if self.dynamic_mlm_scale else {})


class BertConfig(EncoderConfig):
    """The encoder's keys, and those of the two pre-training heads."""

    data = BertData

    disable_nsp: bool = False
    """Leave out next-sentence prediction, the pooler and the segment table."""
    mlm_loss_weight: Rate = 1.0
    """The masked loss is this times its sum, divided by the rows."""
    mlm_nonlinearity: ActivationName | None = None
    """By default the encoder's."""
    use_ffn_bias_in_mlm: bool = True
    use_output_bias_in_mlm: bool = True
    label_smoothing: Probability = 0.0
