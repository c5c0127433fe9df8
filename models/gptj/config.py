"""GPT-J's and GPT-NeoX's keys."""

from typing import Any, Self

from pydantic import model_validator

from modelzoo.kit.config import (
    Count,
    DecoderData,
    InitializerSpec,
    Invalid,
    Params,
    Probability,
    RotaryDecoderConfig,
    truncated_normal,
)


class GPTJConfig(RotaryDecoderConfig):
    """The `model` section, for GPT-J and GPT-NeoX."""

    fixed_on_resume = (*RotaryDecoderConfig.fixed_on_resume, "use_parallel_residual")

    use_untied_layer_norm: bool = False
    """Give the MLP a norm of its own, as NeoX does."""
    use_parallel_residual: bool = True
    """If false, the MLP also reads attention's result, as in some NeoX models."""
    use_ffn_bias: bool = False
    residual_dropout_rate: Probability | None = None
    """The Cerebras Model Zoo's name for `dropout_rate` in this model. It wins if both are set."""
    embedding_dropout_rate: Probability | None = 0.1
    attention_sink_tokens: Count | None = None
    """The first so many tokens of a document stay in sight beyond the sliding window."""
    initializer: InitializerSpec = None
    """For q, k and v."""
    output_layer_initializer: InitializerSpec = None
    """For attention's output and the MLP's matrices."""

    @model_validator(mode="after")
    def _parts_exist(self) -> Self:
        if self.attention_sink_tokens and not self.attention_sliding_window_length:
            raise Invalid("attention_sink_tokens", "it needs attention_sliding_window_length. Set that, or remove it.")
        if not (self.use_parallel_residual or self.use_untied_layer_norm):
            raise Invalid("use_parallel_residual", "without it the MLP needs its own norm. Set use_untied_layer_norm.")
        return self

    @classmethod
    def complete(cls, section: dict[str, Any], params: Params, name: str) -> None:
        super().complete(section, params, name)
        residual = section.get("residual_dropout_rate")
        if residual is not None and section.get("dropout_rate", residual) != residual:
            params.problems.no_effect.append("model.dropout_rate (residual_dropout_rate is set)")

    @classmethod
    def data_config(cls) -> type[DecoderData]:
        return GPTJData

    @property
    def residual_dropout(self) -> float:
        return self.dropout_rate if self.residual_dropout_rate is None else self.residual_dropout_rate

    @property
    def block_initializers(self) -> tuple[Any, Any]:
        """Unlike GPT-2's, they do not depend on the depth."""
        normal = truncated_normal(self.initializer_range)
        return self.initializer or normal, self.output_layer_initializer or normal

    @property
    def mlp_initializers(self) -> tuple[Any, Any]:
        _, output = self.block_initializers
        return output, output


class GPTJData(DecoderData):
    """The data sections."""

    def example_batch(self, params: Params) -> Any:
        return self.example_rows(GPTJConfig.read(params, "model"))
