"""Llama's and Mistral's keys."""

from typing import Any, Self

from pydantic import model_validator

from modelzoo.kit.config import DecoderData, Invalid, Params, Positive, RotaryDecoderConfig

# The Cerebras Model Zoo's defaults are GPT-2's whatever the model's name, and a params file means the same here.
LLAMAS_VALUES = {
    "rotary_dim": "a head's width",
    "norm_type": "rmsnorm",
    "nonlinearity": "swiglu",
    "use_projection_bias_in_attention": "false",
    "use_ffn_bias_in_attention": "false",
    "use_ffn_bias": "false",
    "dropout_rate": "0",
    "attention_dropout_rate": "0",
}


class LlamaConfig(RotaryDecoderConfig):
    """The `model` section, for Llama and Mistral."""

    # The vendor's Llama accepts sink tokens and never applies them, so its weights were trained without.
    no_effect = (*RotaryDecoderConfig.no_effect, "attention_sink_tokens")

    attention_inner_dim: Positive | None = None
    """The width of all query heads together; by default `hidden_size`."""

    @model_validator(mode="after")
    def _is_a_llama(self) -> Self:
        if "position_embedding_type" not in self.model_fields_set:
            raise Invalid(
                "position_embedding_type",
                "set it to rotary. Without it the Cerebras Model Zoo builds GPT-2 under any name; for that, run gpt2.",
            )
        if (self.attention_inner_dim or 0) % self.num_heads:
            raise Invalid("attention_inner_dim", f"it must be a multiple of num_heads ({self.num_heads}).")
        return self

    @classmethod
    def complete(cls, section: dict[str, Any], params: Params, name: str) -> None:
        super().complete(section, params, name)
        if unset := [f"{key} ({value})" for key, value in LLAMAS_VALUES.items() if key not in section]:
            params.problems.warnings.append(
                "Keys that are left out take GPT-2's defaults, such as biases and a dropout of 0.1, as in the Cerebras "
                f"Model Zoo. For Llama's values, set {', '.join(unset)} under `model`."
            )

    @classmethod
    def data_config(cls) -> type[DecoderData]:
        return LlamaData

    @property
    def head_dim(self) -> int:
        return (self.attention_inner_dim or self.hidden_size) // self.num_heads


class LlamaData(DecoderData):
    """The data sections."""

    def example_batch(self, params: Params) -> Any:
        return self.example_rows(LlamaConfig.read(params, "model"))
