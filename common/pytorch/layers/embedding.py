"""Token, position and segment embeddings."""

from typing import Any

import torch
from torch import Tensor, nn

from modelzoo.common.pytorch.layers import checks, positions
from modelzoo.common.pytorch.layers.initializers import Initializer, initialize
from modelzoo.errors import ArgumentError

POSITION_TYPES = ("learned", "fixed", "relative", "rotary", "alibi")


class EmbeddingLayer(nn.Module):
    """Sums the tables, with no norm, scale or dropout.

    Relative, ALiBi and rotary positions add nothing here. They act in attention, which takes the results of
    `compute_position_bias` and `get_rope_helper`.
    """

    def __init__(
        self,
        vocab_size: int,
        embedding_size: int,
        pad_token_id: int | None = None,
        *,
        embeddings_initializer: Initializer = "uniform",
        max_position_embeddings: int | None = None,
        position_embedding_type: str | None = "learned",
        position_embeddings_initializer: Initializer = "uniform",
        min_timescale: float = 1.0,
        max_timescale: float = 1e4,
        num_segments: int | None = None,
        segment_embeddings_initializer: Initializer = "uniform",
        num_heads: int | None = None,
        num_relative_attention_buckets: int = 32,
        bidirectional: bool = False,
        rotary_dim: int | None = None,
        device: Any = None,
    ) -> None:
        super().__init__()
        checks.positive(vocab_size=vocab_size, embedding_size=embedding_size)
        kind = self.position_embedding_type = position_embedding_type and position_embedding_type.lower()
        if kind is not None:
            checks.one_of("position_embedding_type", kind, POSITION_TYPES)
        self.timescales = (min_timescale, max_timescale)

        def table(rows: Any, initializer: Initializer, padding: int | None = None) -> nn.Embedding:
            undrawn = torch.empty(rows, embedding_size, device=device)
            made = nn.Embedding.from_pretrained(undrawn, freeze=False, padding_idx=padding)
            initialize(made.weight, initializer)
            if padding is not None:
                made.weight.detach()[padding] = 0
            return made

        self.word_embeddings = table(vocab_size, embeddings_initializer, pad_token_id)
        self.position_embeddings = self.segment_embeddings = None
        self.position_bias: nn.Module | None = None
        self._rotary = None
        if kind == "learned":
            checks.positive(max_position_embeddings=max_position_embeddings)
            self.position_embeddings = table(max_position_embeddings, position_embeddings_initializer)
        elif kind == "relative":
            self.position_bias = positions.RelativePositionEmbeddingLayer(
                num_heads or 0, None, num_relative_attention_buckets, bidirectional, device=device
            )
        elif kind == "alibi":
            self.position_bias = positions.AlibiPositionEmbeddingLayer(num_heads or 0, device=device)
        elif kind == "rotary":
            self._rotary = positions.RotaryPositionEmbeddingHelper(rotary_dim or 0)
        if num_segments:
            self.segment_embeddings = table(num_segments, segment_embeddings_initializer)

    def forward(
        self,
        input_ids: Tensor,
        segment_ids: Tensor | None = None,
        past_length: int = 0,
        *,
        position_ids: Tensor | None = None,
    ) -> Tensor:
        if input_ids.dtype not in (torch.int32, torch.int64):
            raise ArgumentError("input_ids", f"expected int32 or int64, got {input_ids.dtype}")
        x = self.word_embeddings(input_ids)
        end = past_length + input_ids.shape[-1]
        if position_ids is None:
            position_ids = torch.arange(past_length, end, device=input_ids.device)
        if self.position_embeddings is not None:
            if end > (rows := self.position_embeddings.num_embeddings):
                raise ArgumentError(
                    "input_ids", f"expected at most max_position_embeddings ({rows}) positions, got {end}"
                )
            x = x + self.position_embeddings(position_ids)
        elif self.position_embedding_type == "fixed":
            x = x + positions.sinusoids(position_ids, x.shape[-1], *self.timescales).to(x.dtype)
        if segment_ids is not None:
            if self.segment_embeddings is None:
                raise ArgumentError("segment_ids", "expected None, since the layer was made without num_segments")
            checks.shape("segment_ids", segment_ids, input_ids.shape)
            x = x + self.segment_embeddings(segment_ids)
        return x

    def compute_position_bias(self, seq_length: int, key_length: int) -> Tensor | None:
        return None if self.position_bias is None else self.position_bias(seq_length, key_length)

    def get_rope_helper(self) -> positions.RotaryPositionEmbeddingHelper | None:
        return self._rotary

    def get_input_embeddings(self) -> nn.Embedding:
        return self.word_embeddings

    def set_input_embeddings(self, embeddings: nn.Embedding) -> None:
        self.word_embeddings = embeddings
