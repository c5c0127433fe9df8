"""GPT-2: a stack of pre-norm causal blocks that predicts the next token. GPT-3 is the same, larger."""

import math

import torch
from torch import Tensor

from modelzoo.common.pytorch.heads import VocabularyHead
from modelzoo.common.pytorch.language_model import LanguageModel
from modelzoo.common.pytorch.layers import (
    Dropout,
    EmbeddingLayer,
    KVCache,
    TransformerDecoder,
    TransformerDecoderLayer,
    create_norm,
)
from modelzoo.kit.config import Params, block_groups, reads, truncated_normal

from .config import GPTConfig
from .convert import CONVERSION


@reads(GPTConfig)
class GPT2Model(LanguageModel):
    """Embeddings, causal blocks and an output layer that may share the token table. Every weight starts as in GPT-2."""

    conversion = CONVERSION
    lr_groups = block_groups("decoder")

    def __init__(self, params: GPTConfig | Params) -> None:
        super().__init__()
        config = self.config = GPTConfig.read(params, "model")
        self.logits_scale = config.logits_scale

        normal = truncated_normal(config.initializer_range)

        self.embedding = EmbeddingLayer(
            config.vocab_size,
            config.hidden_size,
            embeddings_initializer=config.embedding_initializer or normal,
            position_embeddings_initializer=config.embedding_initializer or normal,
            max_position_embeddings=config.max_position_embeddings,
            position_embedding_type=config.positions,
            num_heads=config.num_heads,
            num_relative_attention_buckets=config.num_relative_attention_buckets,
            rotary_dim=config.rotated_width,
        )
        self.dropout = Dropout(config.embedding_dropout)
        block = TransformerDecoderLayer(
            activation=config.nonlinearity,
            norm_first=True,
            norm_layer=config.norm_type,
            add_cross_attention=False,
            **config.block_arguments(*config.block_initializers),
        )
        final_norm = create_norm(config.norm_type, config.hidden_size, config.layer_norm_epsilon)
        self.decoder = TransformerDecoder(block, config.num_hidden_layers, final_norm)
        self.lm_head = VocabularyHead(
            config.hidden_size,
            config.vocab_size,
            bias=config.use_bias_in_output,
            tied_to=self.embedding.word_embeddings if config.share_embedding_weights else None,
            initializer={"name": "normal", "std": config.initializer_range},
            metric_names=config.metric_names,
        )

    def hidden_states(
        self,
        input_ids: Tensor,
        cache: KVCache | None = None,
        position_ids: Tensor | None = None,
        attention_span: Tensor | None = None,
    ) -> Tensor:
        past, length = cache.length if cache else 0, input_ids.shape[1]
        x = self.embedding(input_ids, past_length=past, position_ids=position_ids)  # [B, L, hidden]
        if self.config.embeddings_scale != 1:
            x = x * self.config.embeddings_scale
        # Rotary positions and the biases depend only on distances, so they need not restart with each document.
        x = self.decoder(
            self.dropout(x),
            tgt_mask=None if attention_span is None else document_mask(attention_span, length, x),
            tgt_is_causal=attention_span is None,
            self_attn_position_bias=self.embedding.compute_position_bias(length, past + length),
            rotary_position_embedding_helper=self.embedding.get_rope_helper(),
            past_kv=cache,
        )
        return x if self.logits_scale == 1 else x * self.logits_scale


def document_mask(attention_span: Tensor, queries: int, like: Tensor) -> Tensor:
    """[B, 1, queries, keys] for torch's kind of layer, which takes no spans: 0 where a query sees a key, else -inf."""
    keys = torch.arange(attention_span.shape[1], device=like.device)
    distance = keys[-queries:, None] - keys
    hidden = (distance < 0) | (distance > attention_span[:, None, None])
    return like.new_zeros(hidden.shape).masked_fill(hidden, -math.inf)


build_model = GPT2Model
