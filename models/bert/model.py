"""BERT: a bidirectional encoder, pre-trained to fill in masked tokens and to tell whether two texts follow."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from modelzoo.common.pytorch.heads import VocabularyHead, mean_over
from modelzoo.common.pytorch.layers import (
    Dropout,
    EmbeddingLayer,
    FeedForwardNetwork,
    TransformerEncoder,
    TransformerEncoderLayer,
    padding_mask,
)
from modelzoo.common.pytorch.metrics import AccuracyMetric
from modelzoo.kit.config import Params, block_groups, reads, scaled, truncated_normal

from .config import BertConfig, EncoderConfig
from .convert import CONVERSION

Batch = dict[str, Tensor]


def dense(config: EncoderConfig, activation: str | None, bias: bool = True) -> FeedForwardNetwork:
    initializer = scaled(truncated_normal(config.initializer_range), config.width_ratios[0] ** -0.5)
    width = config.hidden_size
    return FeedForwardNetwork(width, [width], [activation or config.encoder_nonlinearity], None, bias, initializer)


def output_layer(config: EncoderConfig, size: int) -> nn.Linear:
    layer = nn.Linear(config.hidden_size, size)
    nn.init.normal_(layer.weight, std=config.initializer_range)
    nn.init.zeros_(layer.bias)
    return layer


class Encoder(nn.Module):
    """Token, position and segment embeddings, then a stack of bidirectional blocks."""

    def __init__(self, config: EncoderConfig, pooled: bool, segments: int) -> None:
        super().__init__()
        self.config, normal = config, truncated_normal(config.initializer_range)
        self.first_position = config.pad_token_id + 1 if config.mask_padding_in_positional_embed else 0
        self.embedding = EmbeddingLayer(
            config.vocab_size,
            config.hidden_size,
            max_position_embeddings=self.first_position + config.max_position_embeddings,
            num_segments=segments,
            embeddings_initializer=normal,
            position_embeddings_initializer=normal,
            segment_embeddings_initializer=normal,
        )
        self.embedding_norm = nn.LayerNorm(config.hidden_size, config.layer_norm_epsilon)
        self.dropout = Dropout(config.embedding_dropout)
        outer = scaled(normal, (2 * config.num_hidden_layers) ** -0.5 if config.mup_base_hidden_size else 1)
        block = TransformerEncoderLayer(
            activation=config.encoder_nonlinearity,
            norm_first=config.norm_first,
            **config.block_arguments(normal, outer),
        )
        final_norm = (
            nn.LayerNorm(config.hidden_size, config.layer_norm_epsilon) if config.use_final_layer_norm else None
        )
        self.encoder = TransformerEncoder(block, config.num_hidden_layers, final_norm)
        self.pooler = dense(config, config.pooler_nonlinearity) if pooled else None

    def forward(self, batch: Batch) -> Tensor:
        ids, real = batch["input_ids"], batch["attention_mask"]
        segments = positions = None
        if self.embedding.segment_embeddings is not None:
            tells_segments = "token_type_ids" in batch and self.config.num_segments != 1
            segments = batch["token_type_ids"] if tells_segments else torch.zeros_like(ids)
        if self.first_position:
            positions = real.cumsum(1) * real + self.config.pad_token_id
        x = self.embedding(ids, segments, position_ids=positions)  # [B, L, hidden]
        if self.config.embeddings_scale != 1:
            x = x * self.config.embeddings_scale
        return self.encoder(self.dropout(self.embedding_norm(x)), src_key_padding_mask=padding_mask(real))


class BertBase(nn.Module):
    """The encoder with room for a task's head. Pre-training and every head name it `bert`, so they share weights."""

    conversion = CONVERSION
    head_prefixes = ("bert.pooler.", "mlm_", "nsp_head.", "classifier.")
    lr_groups = block_groups("encoder") | {"pooler": ["bert.pooler.*weight"]}
    vendor_classes = dict.fromkeys(("mlm_head", "nsp_head"), ("FeedForwardNetwork", "SingleFeedForwardLayer"))
    bert: Any

    def __init__(self, config: EncoderConfig, pooled: bool = False, segments: int = 2) -> None:
        super().__init__()
        self.bert = Encoder(config, pooled, segments if config.num_segments is None else config.num_segments)
        self.lr_factors = config.mup_factors("encoder")
        if self.lr_factors and pooled:
            self.lr_factors["pooler"] = self.lr_factors["encoder_attention"]


@reads(BertConfig)
class BertForPretraining(BertBase):
    """The encoder with a head that predicts masked tokens, and one that tells whether the second text follows."""

    def __init__(self, params: BertConfig | Params) -> None:
        config = BertConfig.read(params, "model")
        super().__init__(config, pooled=not config.disable_nsp, segments=0 if config.disable_nsp else 2)
        self.config = config
        self.architecture = "BertForMaskedLM" if config.disable_nsp else "BertForPreTraining"
        self.mlm_dense = dense(config, config.mlm_nonlinearity, config.use_ffn_bias_in_mlm)
        self.mlm_norm = nn.LayerNorm(config.hidden_size, config.layer_norm_epsilon)
        self.mlm_head = VocabularyHead(
            config.hidden_size,
            config.vocab_size,
            bias=config.use_output_bias_in_mlm,
            tied_to=self.bert.embedding.word_embeddings if config.share_embedding_weights else None,
            initializer=truncated_normal(config.initializer_range),
            label_smoothing=config.label_smoothing,
            metric_names=("eval/accuracy_masked_lm", "eval/mlm_perplexity") if config.compute_eval_metrics else None,
        )
        self.nsp_head = None if config.disable_nsp else output_layer(config, 2)
        self.nsp_accuracy = AccuracyMetric("eval/accuracy_cls")

    def masked_states(self, hidden: Tensor, batch: Batch) -> Tensor:
        """Only the masked positions go on to the vocabulary, which is most of the work in a small model."""
        if "masked_lm_positions" in batch:
            hidden = hidden.gather(1, batch["masked_lm_positions"].long()[..., None].expand(-1, -1, hidden.shape[-1]))
        x = self.mlm_norm(self.mlm_dense(hidden))  # [B, predictions, hidden]
        return x if self.config.logits_scale == 1 else x * self.config.logits_scale

    def logits(self, batch: Batch) -> Tensor:
        return self.mlm_head(self.masked_states(self.bert(batch), batch))

    def forward(self, batch: Batch, shares: Tensor | None = None) -> Tensor:
        """`shares` weights the two terms when the batch is part of a step; see `loss_count`."""
        hidden, mask = self.bert(batch), _predicted(batch)
        scale = mean_over(mask) if "mlm_loss_scale" in batch else self.config.mlm_loss_weight / len(mask)
        loss = self.mlm_head(
            self.masked_states(hidden, batch), batch["labels"], mask, scale if shares is None else scale * shares[0]
        )
        if self.nsp_head is None:
            return loss
        logits, labels = self.nsp_head(self.bert.pooler(hidden[:, 0])), batch["next_sentence_label"].flatten().long()
        if not self.training and self.config.compute_eval_metrics:
            self.nsp_accuracy(labels, logits.argmax(-1))
        return loss + F.cross_entropy(logits, labels) * (1 if shares is None else shares[1])

    def loss_count(self, batch: Batch) -> tuple[Tensor, int] | None:
        """With `dynamic_mlm_scale` one term is a mean over masked tokens, and the other over rows."""
        return (_predicted(batch).sum(), len(batch["input_ids"])) if "mlm_loss_scale" in batch else None

    def predict(self, batch: Batch) -> dict[str, Tensor]:
        return {"masked_token_ids": self.logits(batch).argmax(-1).masked_fill(_predicted(batch) == 0, -100)}


def _predicted(batch: Batch) -> Tensor:
    return batch["masked_lm_mask"] if "masked_lm_mask" in batch else batch["labels"] >= 0


build_model = BertForPretraining
