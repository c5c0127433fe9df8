"""GPT-2: a stack of pre-norm causal blocks that predicts the next token. GPT-3 is the same, larger."""

import torch
from torch import Tensor, nn

from modelzoo.common.pytorch.generation import NextLogits
from modelzoo.common.pytorch.heads import VocabularyHead, mean_over
from modelzoo.common.pytorch.layers import (
    Dropout,
    EmbeddingLayer,
    KVCache,
    TransformerDecoder,
    TransformerDecoderLayer,
    create_norm,
)
from modelzoo.kit.config import Params, block_groups, reads, scaled, truncated_normal

from .config import GPTConfig
from .convert import CONVERSION


@reads(GPTConfig)
class GPT2Model(nn.Module):
    """Embeddings, causal blocks and an output layer that may share the token table. Every weight starts as in GPT-2."""

    conversion = CONVERSION
    lr_groups = block_groups("decoder")

    def __init__(self, params: GPTConfig | Params) -> None:
        super().__init__()
        config = self.config = GPTConfig.read(params, "model")
        self.lr_factors = config.mup_factors("decoder")
        self.logits_scale = config.output_logits_scale or config.logits_scale

        normal = truncated_normal(config.initializer_range)
        inner = config.initializer or normal
        # Each block adds to the residual stream twice, so those two matrices start smaller in a deeper model.
        shrink = 1 if config.initializer and not config.mup_base_hidden_size else (2 * config.num_hidden_layers) ** -0.5
        outer = config.output_layer_initializer or scaled(inner, shrink)

        self.embedding = EmbeddingLayer(
            config.vocab_size,
            config.hidden_size,
            embeddings_initializer=config.embedding_initializer or normal,
            position_embeddings_initializer=config.embedding_initializer or normal,
            max_position_embeddings=config.max_position_embeddings,
            position_embedding_type=config.positions,
            num_heads=config.num_heads,
            num_relative_attention_buckets=config.num_relative_attention_buckets,
            rotary_dim=config.rotary_dim or max(2, config.hidden_size // config.num_heads // 8 * 2),
        )
        self.dropout = Dropout(config.embedding_dropout)
        block = TransformerDecoderLayer(
            activation=config.nonlinearity,
            norm_first=True,
            norm_layer=config.norm_type,
            add_cross_attention=False,
            **config.block_arguments(inner, outer),
        )
        final_norm = create_norm(config.norm_type, config.hidden_size, config.layer_norm_epsilon)
        self.decoder = TransformerDecoder(block, config.num_hidden_layers, final_norm)
        self.lm_head = VocabularyHead(
            config.hidden_size,
            config.vocab_size,
            bias=config.use_bias_in_output,
            tied_to=self.embedding.word_embeddings if config.share_embedding_weights else None,
            initializer={"name": "normal", "std": config.initializer_range},
            metric_names=("eval/accuracy", "eval/lm_perplexity") if config.compute_eval_metrics else None,
        )

    def hidden_states(self, input_ids: Tensor, cache: KVCache | None = None) -> Tensor:
        past, length = cache.length if cache else 0, input_ids.shape[1]
        x = self.embedding(input_ids, past_length=past)  # [B, L, hidden]
        if self.config.embeddings_scale != 1:
            x = x * self.config.embeddings_scale
        x = self.decoder(
            self.dropout(x),
            tgt_is_causal=True,
            self_attn_position_bias=self.embedding.compute_position_bias(length, past + length),
            rotary_position_embedding_helper=self.embedding.get_rope_helper(),
            past_kv=cache,
        )
        return x if self.logits_scale == 1 else x * self.logits_scale

    def logits(self, input_ids: Tensor) -> Tensor:
        return self.lm_head(self.hidden_states(input_ids))  # [B, L, vocabulary]

    def forward(self, batch: dict[str, Tensor]) -> Tensor:
        """The labels come already shifted. Despite its name, `attention_mask` says which of them count."""
        mask = batch["attention_mask"]
        scale = mean_over(mask) if self.config.loss_scaling == "num_tokens" else self.config.loss_weight / len(mask)
        return self.lm_head(self.hidden_states(batch["input_ids"]), batch["labels"], mask, scale)

    def loss_count(self, batch: dict[str, Tensor]) -> Tensor | None:
        return batch["attention_mask"].sum() if self.config.loss_scaling == "num_tokens" else None

    def predict(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        return {"next_token_ids": self.logits(batch["input_ids"]).argmax(-1)}

    def decoding(self) -> NextLogits:
        """A function from the newest tokens to the next one's logits, which remembers those before."""
        cache, window, seen = KVCache(), self.config.max_position_embeddings, []

        def next_logits(tokens: Tensor) -> Tensor:
            nonlocal cache
            seen.append(tokens)
            if cache.length + tokens.shape[1] > window:  # the positions have run out: start again from the latest text
                keep = window if not cache.length else max(1, window * 3 // 4)
                cache, tokens = KVCache(), torch.cat(seen[-window:], 1)[:, -keep:]
            return self.lm_head(self.hidden_states(tokens, cache)[:, -1])

        return next_logits


build_model = GPT2Model
