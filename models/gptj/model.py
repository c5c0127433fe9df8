"""GPT-J and GPT-NeoX: blocks whose attention and MLP run side by side, with rotary positions on part of each head."""

from torch import Tensor, nn

from modelzoo.common.pytorch.heads import VocabularyHead
from modelzoo.common.pytorch.language_model import LanguageModel
from modelzoo.common.pytorch.layers import MLP, Attention, Dropout, KVCache, Rotary, Rotation, create_norm
from modelzoo.kit.config import ROTARY_DECODER_GROUPS, Params, reads

from .config import GPTJConfig
from .convert import CONVERSION


class Block(nn.Module):
    """Both branches read the block's input. GPT-J norms it once for the two, and NeoX once for each."""

    def __init__(self, config: GPTJConfig) -> None:
        super().__init__()
        norm = (config.norm_type, config.hidden_size, config.layer_norm_epsilon)
        self.attention_norm = create_norm(*norm)
        self.attention = Attention(
            config.hidden_size,
            config.num_heads,
            config.num_kv_heads,
            window=config.attention_sliding_window_length,
            sinks=config.attention_sink_tokens or 0,
            scale=config.attention_scale,
            dropout=config.attention_dropout,
            qkv_bias=config.use_projection_bias_in_attention,
            output_bias=config.use_ffn_bias_in_attention,
        )
        self.mlp_norm = create_norm(*norm) if config.use_untied_layer_norm else None
        self.mlp = MLP(config.hidden_size, config.filter_size, config.nonlinearity, bias=config.use_ffn_bias)
        self.dropout = Dropout(config.residual_dropout)
        self.is_parallel = config.use_parallel_residual

    def forward(self, x: Tensor, rotate: Rotation, attention_span: Tensor | None, cache: KVCache | None) -> Tensor:
        normed = self.attention_norm(x)
        attended = self.dropout(self.attention(normed, rotate, attention_span, cache))
        if self.mlp_norm is not None:
            normed = self.mlp_norm(x if self.is_parallel else x + attended)
        return x + attended + self.dropout(self.mlp(normed))


@reads(GPTJConfig)
class GPTJModel(LanguageModel):
    """A token table, a stack of parallel blocks, a last norm and a head. `LanguageModel` adds the loss and decoding."""

    conversion = CONVERSION  # to and from Hugging Face's and the vendor's weights
    lr_groups = ROTARY_DECODER_GROUPS  # names for sets of weights, to give each a learning rate

    def __init__(self, params: GPTJConfig | Params) -> None:
        super().__init__()
        config = self.config = GPTJConfig.read(params, "model")
        self.embedding = nn.Embedding(config.vocab_size, config.hidden_size)
        self.dropout = Dropout(config.embedding_dropout)
        self.rotary = Rotary(
            config.rotated_width, theta=config.rope_theta, pairing=config.rotary_pairing, scaling=config.rope_scaling
        )
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.num_hidden_layers))
        self.norm = create_norm(config.norm_type, config.hidden_size, config.layer_norm_epsilon)
        self.lm_head = VocabularyHead(
            config.hidden_size,
            config.vocab_size,
            bias=config.use_bias_in_output,
            tied_to=self.embedding if config.share_embedding_weights else None,
            metric_names=config.metric_names,
        )
        self.initialize_weights(config.initializers)
        self.vendor_classes = config.vendor_classes(block="GPTJDecoderLayer")  # for LoRA's target_modules

    def hidden_states(
        self,
        input_ids: Tensor,
        cache: KVCache | None = None,
        position_ids: Tensor | None = None,
        attention_span: Tensor | None = None,
    ) -> Tensor:
        if position_ids is None:
            position_ids = self.next_positions(input_ids, cache)
        rotate = self.rotary(position_ids)

        x = self.dropout(self.embedding(input_ids) * self.config.embeddings_scale)  # [B, L, hidden]
        for block in self.blocks:
            x = self.run_block(block, x, rotate, attention_span, cache=cache)
        return self.norm(x) * self.config.logits_scale  # both scales are 1 without muP


build_model = GPTJModel
