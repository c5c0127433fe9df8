"""GPT's keys."""

from typing import Annotated, Any, Literal

from modelzoo.kit.config import DecoderConfig, DecoderData, Lower, Params, Positive

Positions = Literal["learned", "fixed", "relative", "rotary", "alibi"]


class GPTConfig(DecoderConfig):
    """The `model` section, for GPT-2 and GPT-3."""

    fixed_on_resume = ("num_heads", "position_embedding_type", "rotary_dim")

    position_embedding_type: Annotated[Positions | None, Lower] = "learned"
    use_position_embedding: bool = True
    num_relative_attention_buckets: Positive = 32

    @classmethod
    def data_config(cls) -> type[DecoderData]:
        return GPTData

    @property
    def positions(self) -> str | None:
        return self.position_embedding_type if self.use_position_embedding else None

    @property
    def longest_row(self) -> int | None:
        return self.max_position_embeddings if self.positions == "learned" else None


class GPTData(DecoderData):
    """The data sections."""

    def example_batch(self, params: Params) -> Any:
        return self.example_rows(GPTConfig.read(params, "model"))
