"""Llama: pre-norm blocks with rotary positions, grouped-query attention and a gated MLP. Mistral adds a sliding window.

Shapes are in B rows of L tokens, D = `hidden_size`.
"""

from torch import Tensor, nn

from modelzoo.common.pytorch.heads import VocabularyHead
from modelzoo.common.pytorch.language_model import LanguageModel
from modelzoo.common.pytorch.layers import MLP, Attention, Dropout, KVCache, Rotary, Rotation, create_norm
from modelzoo.kit.config import ROTARY_DECODER_GROUPS, Params, reads

from .config import LlamaConfig
from .convert import CONVERSION


class Block(nn.Module):
    """Attention mixes the tokens, then the MLP works on each alone. Both read a normed copy of the stream, and add to it."""

    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.attention_norm = create_norm(config.norm_type, config.hidden_size, config.layer_norm_epsilon)
        self.attention = Attention(
            config.hidden_size,
            config.num_heads,
            config.num_kv_heads,
            head_dim=config.head_dim,
            window=config.attention_sliding_window_length,
            scale=config.attention_scale,
            dropout=config.attention_dropout,
            qkv_bias=config.use_projection_bias_in_attention,
            output_bias=config.use_ffn_bias_in_attention,
        )
        self.mlp_norm = create_norm(config.norm_type, config.hidden_size, config.layer_norm_epsilon)
        self.mlp = MLP(config.hidden_size, config.filter_size, config.nonlinearity, bias=config.use_ffn_bias)
        self.dropout = Dropout(config.dropout_rate)

    def forward(self, x: Tensor, rotate: Rotation, attention_span: Tensor | None, cache: KVCache | None) -> Tensor:
        x = x + self.dropout(self.attention(self.attention_norm(x), rotate, attention_span, cache))
        x = x + self.dropout(self.mlp(self.mlp_norm(x)))
        return x


@reads(LlamaConfig)
class LlamaModel(LanguageModel):
    """A token table, a stack of blocks, a last norm, and a head that may share the table.

    Nothing is added to the tokens for their positions. Instead, every block rotates its queries and keys by them.
    `LanguageModel` turns the hidden states into logits, the loss and generated text.
    """

    conversion = CONVERSION  # to and from Hugging Face's and the vendor's weights
    lr_groups = ROTARY_DECODER_GROUPS  # names for sets of weights, to give each a learning rate

    def __init__(self, params: LlamaConfig | Params) -> None:
        super().__init__()
        config = self.config = LlamaConfig.read(params, "model")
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
        self.vendor_classes = config.vendor_classes(block="TransformerDecoderLayer")  # for LoRA's target_modules

    def hidden_states(
        self,
        input_ids: Tensor,
        cache: KVCache | None = None,
        position_ids: Tensor | None = None,
        attention_span: Tensor | None = None,
    ) -> Tensor:
        """From [B, L] ids to [B, L, D].

        A `cache` holds the keys and values of earlier tokens. Packed documents bring `position_ids` that restart with
        each of them, and an `attention_span` that keeps them from seeing each other.
        """
        if position_ids is None:
            position_ids = self.next_positions(input_ids, cache)
        rotate = self.rotary(position_ids)

        x = self.dropout(self.embedding(input_ids) * self.config.embeddings_scale)  # [B, L, D]
        for block in self.blocks:
            x = self.run_block(block, x, rotate, attention_span, cache=cache)
        return self.norm(x) * self.config.logits_scale  # both scales are 1 without muP


build_model = LlamaModel
