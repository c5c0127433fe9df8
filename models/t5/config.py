"""T5's keys."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import AliasChoices, Field, model_validator

from modelzoo.kit.config import (
    ActivationName,
    Auto,
    Count,
    DataConfig,
    Depth,
    Invalid,
    NormName,
    OldSwitch,
    Params,
    Positive,
    Probability,
    Rate,
    Section,
    fill_auto,
    sample_folder,
)


class T5Config(Section):
    """The `model` section, for T5 and the original Transformer."""

    no_effect = ("attention_softmax_fp32",)
    fixed_on_resume = ("num_heads", "use_pre_encoder_decoder_layer_norm")
    old_spellings = {"use_t5_layer_norm": OldSwitch(False, "norm_type", "layernorm")}

    src_vocab_size: Auto = 32128
    """`auto` takes it from the data."""
    tgt_vocab_size: Positive | None = None
    """By default the source's."""
    extra_ids: Count = 0
    """Further rows in the tables, for sentinels that the tokenizer lacks."""
    d_model: Positive = 512
    d_kv: Positive = 64
    """The width of a head."""
    d_ff: Positive = 2048
    num_heads: Positive = 8
    encoder_num_hidden_layers: Depth = 6
    decoder_num_hidden_layers: Depth | None = None
    """By default the encoder's."""
    encoder_nonlinearity: ActivationName = "relu"
    """Gated ones too; T5 1.1 uses `geglu_new`."""
    decoder_nonlinearity: ActivationName | None = None
    norm_type: NormName = "rmsnorm"
    layer_norm_epsilon: Rate = 1e-5
    use_pre_encoder_decoder_layer_norm: bool = True
    """Pre-norm blocks. Each stack ends in a norm either way."""
    position_embedding_type: Literal["relative", "fixed", "learned_absolute"] = "relative"
    relative_attention_num_buckets: Annotated[int, Field(ge=4, lt=256)] = 32
    src_max_position_embeddings: Positive | None = None
    """By default `train_input`'s length, else 512."""
    tgt_max_position_embeddings: Positive | None = None
    dropout_rate: Probability = 0.1
    relu_dropout_rate: Probability | None = None
    """Inside the feed-forward; by default `dropout_rate`."""
    use_dropout_outside_residual_path: bool = True
    """After each stack."""
    use_pre_encoder_decoder_dropout: bool = False
    """A second dropout on the embeddings."""
    share_embedding_weights: bool = True
    """Tie the output layer to the decoder's table."""
    scale_decoder_outputs: bool | None = None
    """Divide the output layer's input by the root of `d_model`. By default, when it is tied."""
    share_encoder_decoder_embedding: bool = True
    decoder_start_token_id: Count | None = None
    """The decoder's first input. By default the tokenizer's start token, else its padding."""
    use_projection_bias_in_attention: bool = False
    use_ffn_bias: bool = False
    use_transformer_initialization: bool = False
    """The original Transformer's initialisation, and its scaling of attention scores."""
    initializer_factor: Rate = 1.0
    mlm_loss_scaling: Literal["batch_size", "num_masked", "precomputed_num_masked"] = "batch_size"
    """Divide the summed loss by the rows, or by the target tokens."""
    lm_loss_weight: Rate = 1.0
    """A factor on the loss, with `batch_size` scaling."""
    label_smoothing: Probability = 0.0
    activation_checkpointing: bool = False
    compute_eval_metrics: bool = True
    mup_base_d_model: Positive | None = None
    """With `mup_base_d_ff`, switches on muP."""
    mup_base_d_ff: Positive | None = None
    mup_base_d_kv: Positive | None = None
    embeddings_alpha: float = 1.0
    output_logits_alpha: float = 1.0
    scale_output_logits_by_d: bool = True
    encoder_attention_logits_alpha: float = 1.0
    decoder_attention_logits_alpha: float = 1.0
    scale_encoder_qk_dot_by_d: bool = False
    scale_decoder_qk_dot_by_d: bool = False

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.share_encoder_decoder_embedding and self.tgt_vocab_size not in (None, self.src_vocab_size):
            raise Invalid("tgt_vocab_size", "one shared table needs it to equal src_vocab_size.")
        if bool(self.mup_base_d_model) != bool(self.mup_base_d_ff) or (
            self.mup_base_d_model and self.use_transformer_initialization
        ):
            raise Invalid(
                "mup_base_d_model", "muP needs mup_base_d_ff too, and excludes use_transformer_initialization."
            )
        return self

    @classmethod
    def complete(cls, section: dict[str, Any], params: Params, name: str) -> None:
        fill_auto(section, {"src_vocab_size": "vocab_size"}, T5Data, params)
        for side in ("src", "tgt"):
            if length := params.get("train_input", {}).get(f"{side}_max_sequence_length"):
                section.setdefault(f"{side}_max_position_embeddings", length)

    @property
    def table_rows(self) -> tuple[int, int]:
        return self.src_vocab_size + self.extra_ids, (self.tgt_vocab_size or self.src_vocab_size) + self.extra_ids


class T5Data(DataConfig):
    """The data sections, for a corpus or for sentence pairs."""

    processors = ("T5DynamicDataProcessor", "TransformerDynamicDataProcessor", "T5HDF5DataProcessor")
    no_effect = (
        *DataConfig.no_effect,
        "tgt_data_dir",
        "tgt_vocab_file",
        "extra_ids",
        "pack_sequences",
        "num_documents_to_concatenate",
    )

    data_dir: str | list[str] | None = Field(None, validation_alias=AliasChoices("data_dir", "src_data_dir"))
    """Also `src_data_dir`. By default the training data's."""
    src_max_sequence_length: Positive | None = None
    """By default the shards'."""
    tgt_max_sequence_length: Positive | None = None
    """By default what span corruption needs, or the shards'."""
    dynamic_loss_weight: bool = True
    """Supply the feature that `precomputed_num_masked` needs."""
    src_vocab_file: str | None = None
    """For a folder of text that is already tokenized."""
    do_lower: bool = False
    oov_token: str = "<unk>"
    sos_token: str = "<s>"
    eos_token: str = "</s>"
    pad_token: str = "<pad>"

    def sample_folder(self, name: str) -> Path:
        return sample_folder(name, "t5")

    def example_batch(self, params: Params) -> Any:
        source = self.src_max_sequence_length or 512
        lengths = dict.fromkeys(("input_ids", "attention_mask"), source)
        lengths |= dict.fromkeys(
            ("decoder_input_ids", "decoder_attention_mask", "labels"), self.tgt_max_sequence_length or source
        )
        batch = {name: torch.ones(self.batch_size, length, dtype=torch.int32) for name, length in lengths.items()}
        return batch | ({"loss_weight": torch.ones(self.batch_size, 1)} if self.dynamic_loss_weight else {})
