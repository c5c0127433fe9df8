"""T5: an encoder reads the source, and a causal decoder writes the target. The original Transformer is a configuration."""

from typing import Any

import torch
from torch import Tensor, nn

import modelzoo.common.pytorch.layers as layers
from modelzoo.common.pytorch.generation import NextLogits, generate_tokens
from modelzoo.common.pytorch.heads import VocabularyHead, mean_over
from modelzoo.kit.config import GenerationConfig, Params, block_groups, reads, truncated_normal
from modelzoo.kit.data import DataInfo

from .config import T5Config
from .convert import CONVERSION

Batch = dict[str, Tensor]


def normal(std: float) -> dict[str, Any]:
    return {"name": "normal", "std": std}


def block_initializers(config: T5Config) -> dict[str, Any]:
    if config.use_transformer_initialization:
        uniform = {"name": "variance_scaling", "mode": "fan_avg", "distribution": "uniform"}
        return {
            "attention_initializer": uniform | {"scale": 1 / 9},
            "attention_q_initializer": uniform | {"scale": 1 / (9 * config.d_kv)},
            "ffn_initializer": "xavier_uniform",
        }
    std = config.initializer_factor * config.d_model**-0.5
    return {
        "attention_initializer": normal(std),
        "attention_q_initializer": normal(std * config.d_kv**-0.5),  # in place of scaling the scores
        "ffn_initializer": normal(std),
        "ffn_output_layer_initializer": normal(config.initializer_factor * config.d_ff**-0.5),
    }


def stack(config: T5Config, side: str) -> nn.Module:
    by_width = getattr(config, f"scale_{side}_qk_dot_by_d")
    block: Any = (layers.TransformerEncoderLayer if side == "encoder" else layers.TransformerDecoderLayer)(
        config.d_model,
        config.num_heads,
        config.d_ff,
        config.dropout_rate,
        getattr(config, f"{side}_nonlinearity") or config.encoder_nonlinearity,
        config.layer_norm_epsilon,
        batch_first=True,
        norm_first=config.use_pre_encoder_decoder_layer_norm,
        norm_layer=config.norm_type,
        attention_inner_dim=config.d_kv * config.num_heads,
        attention_type="scaled_dot_product" if config.use_transformer_initialization or by_width else "dot_product",
        scale_qk_dot_by_d=by_width,
        attention_logits_alpha=getattr(config, f"{side}_attention_logits_alpha"),
        use_projection_bias_in_attention=config.use_projection_bias_in_attention,
        use_ffn_bias_in_attention=False,
        use_ffn_bias=config.use_ffn_bias,
        activation_checkpointing=config.activation_checkpointing,
        **block_initializers(config),
    )
    if config.relu_dropout_rate is not None:
        block.dropout.p = config.relu_dropout_rate
    depth = getattr(config, f"{side}_num_hidden_layers") or config.encoder_num_hidden_layers
    final_norm = layers.create_norm(config.norm_type, config.d_model, config.layer_norm_epsilon)
    return (layers.TransformerEncoder if side == "encoder" else layers.TransformerDecoder)(block, depth, final_norm)


def embedding(config: T5Config, rows: int, positions: int | None, bidirectional: bool) -> layers.EmbeddingLayer:
    std = config.initializer_factor * (config.d_model**-0.5 if config.mup_base_d_model else 1)
    initializer = truncated_normal(1.0) if config.use_transformer_initialization else normal(std)
    return layers.EmbeddingLayer(
        rows,
        config.d_model,
        embeddings_initializer=initializer,
        position_embeddings_initializer=initializer,
        position_embedding_type=config.position_embedding_type.removesuffix("_absolute"),
        max_position_embeddings=positions or 512,
        num_heads=config.num_heads,
        num_relative_attention_buckets=config.relative_attention_num_buckets,
        bidirectional=bidirectional,
    )


@reads(T5Config)
class T5Model(nn.Module):
    """An encoder and a decoder that attends to it, usually with one token table between them and the output layer."""

    conversion = CONVERSION
    lr_groups = block_groups("encoder") | block_groups("decoder") | {"lm_head": ["lm_head.weight"]}
    eos_id: int | None = None  # where predictions end
    generation = GenerationConfig()  # further stop tokens and rules, if the weights came with some

    def __init__(self, params: T5Config | Params) -> None:
        super().__init__()
        config = self.config = T5Config.read(params, "model")
        source_rows, target_rows = config.table_rows
        shared = config.share_encoder_decoder_embedding
        self.encoder_embedding = embedding(config, source_rows, config.src_max_position_embeddings, True)
        self.decoder_embedding = embedding(
            config, 1 if shared else target_rows, config.tgt_max_position_embeddings, False
        )
        if shared:
            self.decoder_embedding.set_input_embeddings(self.encoder_embedding.word_embeddings)
        self.encoder, self.decoder = stack(config, "encoder"), stack(config, "decoder")
        twice = config.use_pre_encoder_decoder_dropout
        self.input_dropout = layers.Dropout(1 - (1 - config.dropout_rate) ** (2 if twice else 1))
        self.output_dropout = layers.Dropout(config.dropout_rate if config.use_dropout_outside_residual_path else 0.0)
        self.lm_head = VocabularyHead(
            config.d_model,
            target_rows,
            tied_to=self.decoder_embedding.word_embeddings if config.share_embedding_weights else None,
            initializer=normal(config.initializer_factor),
            label_smoothing=config.label_smoothing,
            metric_names=("eval/accuracy_lm", "eval/perplexity_lm") if config.compute_eval_metrics else None,
        )
        scales = (
            config.share_embedding_weights if config.scale_decoder_outputs is None else config.scale_decoder_outputs
        )
        self.input_scale, self.output_scale = 1.0, config.d_model**-0.5 if scales else 1.0
        if config.mup_base_d_model and config.mup_base_d_ff:
            width, feed_forward = config.d_model / config.mup_base_d_model, config.d_ff / config.mup_base_d_ff
            heads = config.d_kv / config.mup_base_d_kv if config.mup_base_d_kv else width
            self.input_scale = config.embeddings_alpha * config.d_model**0.5
            self.output_scale = config.output_logits_alpha / width ** (1 if config.scale_output_logits_by_d else 0.5)
            ratios = {
                "qkv_projection": width,
                "output_projection": heads,
                "input_ffn": width,
                "output_ffn": feed_forward,
            }
            self.lr_factors = {
                f"{side}_{name}": 1 / ratio for side in ("encoder", "decoder") for name, ratio in ratios.items()
            }

    def use_data(self, info: DataInfo) -> None:
        self.eos_id = info.eos_id
        self.generation = GenerationConfig.from_assets(info.assets, info.source)

    def _embed(self, table: layers.EmbeddingLayer, ids: Tensor, past: int = 0) -> tuple[Tensor, Tensor | None]:
        x = table(ids, past_length=past)
        x = x if self.input_scale == 1 else x * self.input_scale
        return self.input_dropout(x), table.compute_position_bias(ids.shape[1], past + ids.shape[1])

    def encode(self, input_ids: Tensor, padding: Tensor | None) -> Tensor:
        x, bias = self._embed(self.encoder_embedding, input_ids)
        return self.output_dropout(self.encoder(x, src_key_padding_mask=padding, self_attn_position_bias=bias))

    def decode(
        self, ids: Tensor, memory: Tensor, padding: Tensor | None, cache: layers.KVCache | None = None
    ) -> Tensor:
        x, bias = self._embed(self.decoder_embedding, ids, cache.length if cache else 0)
        x = self.decoder(
            x, memory, memory_key_padding_mask=padding, tgt_is_causal=True, self_attn_position_bias=bias, past_kv=cache
        )
        return self.output_dropout(x) * self.output_scale  # [B, target length, d_model]

    def hidden_states(self, batch: Batch) -> Tensor:
        padding = layers.padding_mask(batch["attention_mask"])
        return self.decode(batch["decoder_input_ids"], self.encode(batch["input_ids"], padding), padding)

    def logits(self, batch: Batch) -> Tensor:
        return self.lm_head(self.hidden_states(batch))

    def forward(self, batch: Batch) -> Tensor:
        mask = batch["decoder_attention_mask"]
        scale = mean_over(mask) if self._by_tokens(batch) else self.config.lm_loss_weight / len(mask)
        return self.lm_head(self.hidden_states(batch), batch["labels"], mask, scale)

    def _by_tokens(self, batch: Batch) -> bool:
        scaling = self.config.mlm_loss_scaling
        return scaling == "num_masked" or (scaling == "precomputed_num_masked" and "loss_weight" in batch)

    def loss_count(self, batch: Batch) -> Tensor | None:
        return batch["decoder_attention_mask"].sum() if self._by_tokens(batch) else None

    def decoding(self, input_ids: Tensor, attention_mask: Tensor) -> NextLogits:
        """A function from the newest target tokens to the next one's logits, which remembers those before."""
        padding, cache = attention_mask == 0, layers.KVCache()
        memory = self.encode(input_ids, padding)
        return lambda tokens: self.lm_head(self.decode(tokens, memory, padding, cache)[:, -1])

    def predict(self, batch: Batch) -> Tensor:
        """The likeliest token at each step, for as many steps as the labels have room for."""
        length, stop_ids = batch["labels"].shape[1], self.generation.stop_ids(self.eos_id)
        next_logits = self.generation.constrained(
            self.decoding(batch["input_ids"], batch["attention_mask"]), length, stop_ids
        )
        return torch.cat(list(generate_tokens(next_logits, batch["decoder_input_ids"][:, :1], length, stop_ids)), 1)


build_model = T5Model
