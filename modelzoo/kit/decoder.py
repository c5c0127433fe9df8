"""The keys that the models which predict the next token share."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import Field, model_validator

from modelzoo.common.data.auto_sizes import fill_auto
from modelzoo.common.data.config import DataConfig
from modelzoo.common.params import Params, Section
from modelzoo.common.params.section import Above0, Auto, Count, Invalid, OldSwitch, Positive, Probability, Rate
from modelzoo.data_preprocessing.packed_rows import row_features
from modelzoo.data_preprocessing.samples import sample_folder
from modelzoo.kit.transformer import (
    ActivationName,
    InitializerSpec,
    Lower,
    NormName,
    TransformerConfig,
    scaled,
    truncated_normal,
)


class DecoderConfig(TransformerConfig):
    """The `model` keys of GPT-2, Llama and GPT-J alike."""

    old_spellings = {"use_rms_norm": OldSwitch(True, "norm_type", "rmsnorm")}

    vocab_size: Auto = 50257
    """`auto` takes it from the data."""
    max_position_embeddings: Auto = 1024
    """`auto` takes the data's sequence length."""
    rotary_dim: Positive | None = None
    """How much of a head rotary positions turn; by default a quarter."""
    nonlinearity: ActivationName = "gelu"
    """`gelu` is exact; OpenAI's GPT-2 uses `gelu_new`, and Llama `swiglu`."""
    norm_type: NormName = "layernorm"
    attention_dropout_rate: Probability | None = 0.1
    """Null follows `dropout_rate`."""
    use_bias_in_output: bool = False
    fixed_sparse_attention: None = None
    """Only null is supported."""
    embedding_initializer: InitializerSpec = None
    initializer: InitializerSpec = None
    """For q, k, v and the first feed-forward matrix."""
    output_layer_initializer: InitializerSpec = None
    """For the two matrices that write to the residual stream."""
    loss_scaling: Annotated[Literal["num_tokens", "batch_size"], Lower] = "num_tokens"
    """Divide the summed loss by the tokens, or by the rows."""
    loss_weight: Rate = 1.0
    """A factor on the loss, with `batch_size` scaling only."""
    output_logits_scale: Above0 | None = None
    """Hand-set muP: a factor on the logits."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.mup_base_hidden_size and self.output_logits_scale:
            raise Invalid("output_logits_scale", "it cannot be combined with mup_base_hidden_size. Keep one.")
        if self.rotary_dim and (self.rotary_dim % 2 or self.rotary_dim > self.head_dim):
            raise Invalid("rotary_dim", f"it must be even, and at most a head's width ({self.head_dim}).")
        return self

    @classmethod
    def complete(cls, section: dict[str, Any], params: Params, name: str) -> None:
        sizes = {"vocab_size": "vocab_size", "max_position_embeddings": "max_seq_length"}
        fill_auto(section, sizes, cls.data_config(), params)
        if section.get("loss_scaling", "num_tokens") == "num_tokens" and section.get("loss_weight", 1) != 1:
            params.problems.no_effect.append("model.loss_weight (loss_scaling is num_tokens)")

    @classmethod
    def data_config(cls) -> type["DecoderData"]:
        """The type of the model's data sections, which `auto` sizes come from."""
        return DecoderData

    @property
    def head_dim(self) -> int:
        return self.hidden_size // self.num_heads

    @property
    def rotated_width(self) -> int:
        return self.rotary_dim or max(2, self.hidden_size // self.num_heads // 8 * 2)

    @property
    def longest_row(self) -> int | None:
        """The most tokens that the model takes at once, if there is a limit."""
        return self.max_position_embeddings

    @property
    def logits_scale(self) -> float:
        return self.output_logits_scale or super().logits_scale

    @property
    def metric_names(self) -> tuple[str, str] | None:
        return ("eval/accuracy", "eval/lm_perplexity") if self.compute_eval_metrics else None

    @property
    def block_initializers(self) -> tuple[Any, Any]:
        """For the matrices that read the residual stream, and for those that write to it."""
        inner = self.initializer or truncated_normal(self.initializer_range)
        # Each block adds to the residual stream twice, so those two matrices start smaller in a deeper model.
        shrink = 1 if self.initializer and not self.mup_base_hidden_size else (2 * self.num_hidden_layers) ** -0.5
        return inner, self.output_layer_initializer or scaled(inner, shrink)


class SinkTokens(Section):
    """Copies of one token in front of each row, outside the loss."""

    name: Literal["add_sink_tokens"]
    sink_token_id: Count
    num_sink_tokens: Annotated[Positive, Field(le=1 << 20)]
    truncate_to_original_length: bool = False


class DecoderData(DataConfig):
    """The data sections, for a corpus or for ready-made rows."""

    processors = ("GptHDF5DataProcessor", "GptHDF5MapDataProcessor")

    max_sequence_length: Positive | None = None
    """By default the data's. A corpus can be cut to any length."""
    pad_last: bool | None = None
    """Pad a corpus's last window and keep it. By default on for our shards."""
    use_vsl: bool = False
    """Whether rows hold several documents, which do not see each other. If the key is left out, the shards decide."""
    data_transforms: list[SinkTokens] | None = None
    """`[{name: add_sink_tokens, sink_token_id, num_sink_tokens, truncate_to_original_length}]` puts that token in
    front of each row."""

    @model_validator(mode="after")
    def _transforms_suit(self) -> Self:
        if self.use_vsl and self.data_transforms:
            raise Invalid("data_transforms", "sink tokens cannot be added to packed rows. Leave out this or use_vsl.")
        return self

    @property
    def added_tokens(self) -> int:
        """How much longer the transforms make each row."""
        return sum(one.num_sink_tokens for one in self.data_transforms or () if not one.truncate_to_original_length)

    def sample_folder(self, name: str) -> Path:
        return sample_folder(name, "lm")

    def example_rows(self, model: DecoderConfig) -> dict[str, torch.Tensor]:
        """For `example_batch`."""
        stated = self.max_sequence_length and self.max_sequence_length + self.added_tokens
        shape = (self.batch_size, stated or model.max_position_embeddings)
        return {name: torch.ones(shape, dtype=torch.int32) for name in row_features(self.use_vsl)}
