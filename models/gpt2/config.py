"""GPT's keys."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import Field, model_validator

from modelzoo.kit.config import (
    ActivationName,
    Auto,
    DataConfig,
    InitializerSpec,
    Invalid,
    Lower,
    NormName,
    OldSwitch,
    Params,
    Positive,
    Probability,
    Rate,
    TransformerConfig,
    fill_auto,
    sample_folder,
)


class GPTConfig(TransformerConfig):
    """The `model` section, for GPT-2 and GPT-3."""

    fixed_on_resume = ("num_heads", "position_embedding_type", "rotary_dim")
    old_spellings = {"use_rms_norm": OldSwitch(True, "norm_type", "rmsnorm")}

    vocab_size: Auto = 50257
    """`auto` takes it from the data."""
    max_position_embeddings: Auto = 1024
    """`auto` takes the data's sequence length."""
    position_embedding_type: Annotated[Literal["learned", "fixed", "relative", "rotary", "alibi"] | None, Lower] = (
        "learned"
    )
    use_position_embedding: bool = True
    rotary_dim: Positive | None = None
    """By default a quarter of a head."""
    num_relative_attention_buckets: Positive = 32
    nonlinearity: ActivationName = "gelu"
    """`gelu` is exact; OpenAI's GPT-2 uses `gelu_new`."""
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
    output_logits_scale: Annotated[float, Field(gt=0)] | None = None
    """Hand-set muP: a factor on the logits."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.mup_base_hidden_size and self.output_logits_scale:
            raise Invalid("output_logits_scale", "it cannot be combined with mup_base_hidden_size. Keep one.")
        if self.rotary_dim and (self.rotary_dim % 2 or self.rotary_dim > self.hidden_size // self.num_heads):
            raise Invalid(
                "rotary_dim", f"it must be even, and at most a head's width ({self.hidden_size // self.num_heads})."
            )
        return self

    @classmethod
    def complete(cls, section: dict[str, Any], params: Params, name: str) -> None:
        fill_auto(section, {"vocab_size": "vocab_size", "max_position_embeddings": "max_seq_length"}, GPTData, params)
        if section.get("loss_scaling", "num_tokens") == "num_tokens" and section.get("loss_weight", 1) != 1:
            params.problems.no_effect.append("model.loss_weight (loss_scaling is num_tokens)")

    @property
    def positions(self) -> str | None:
        return self.position_embedding_type if self.use_position_embedding else None


class GPTData(DataConfig):
    """The data sections, for a corpus or for ready-made rows."""

    processors = ("GptHDF5DataProcessor", "GptHDF5MapDataProcessor")

    max_sequence_length: Positive | None = None
    """By default the data's. A corpus can be cut to any length."""
    pad_last: bool | None = None
    """Pad a corpus's last window and keep it. By default on for our shards."""
    use_vsl: Literal[False] = False
    """Variable-length packing is not supported."""

    def sample_folder(self, name: str) -> Path:
        return sample_folder(name, "lm")

    def example_batch(self, params: Params) -> Any:
        length = self.max_sequence_length or GPTConfig.read(params, "model").max_position_embeddings
        return {
            name: torch.ones(self.batch_size, length, dtype=torch.int32)
            for name in ("input_ids", "attention_mask", "labels")
        }
