"""`torch.nn.TransformerEncoderLayer` and `TransformerDecoderLayer`, with opt-in extras."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypedDict, Unpack

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from modelzoo.common.pytorch.layers import checks
from modelzoo.common.pytorch.layers.activations import Activation, get_activation, is_gated
from modelzoo.common.pytorch.layers.attention import AttentionScale, MultiheadAttention
from modelzoo.common.pytorch.layers.cache import KVCache
from modelzoo.common.pytorch.layers.dropout import Dropout
from modelzoo.common.pytorch.layers.feed_forward import Linear, activate
from modelzoo.common.pytorch.layers.initializers import Initializer, initialize
from modelzoo.common.pytorch.layers.norms import NormLayer, create_norm
from modelzoo.common.pytorch.layers.positions import RotaryPositionEmbeddingHelper
from modelzoo.errors import ArgumentError


class _Attention(AttentionScale, total=False):
    attention_inner_dim: int | None
    attention_dropout_rate: float | None  # on the attention weights
    use_projection_bias_in_attention: bool
    use_ffn_bias_in_attention: bool
    attention_initializer: Initializer | None
    attention_q_initializer: Initializer | None
    attention_output_layer_initializer: Initializer | None


class _FeedForward(TypedDict, total=False):
    use_ffn_bias: bool
    ffn_dropout_rate: float | None
    use_ff_layer1_dropout: bool  # between the two matrices
    use_ff_layer2_dropout: bool  # after the second
    ffn_initializer: Initializer | None
    ffn_output_layer_initializer: Initializer | None


class LayerExtras(_Attention, _FeedForward, total=False):
    norm_layer: NormLayer
    activation_checkpointing: bool


# A layer's name for an extra of its attention, where the two differ.
_IN_ATTENTION = {
    "attention_inner_dim": "inner_dim",
    "use_projection_bias_in_attention": "use_projection_bias",
    "use_ffn_bias_in_attention": "use_ffn_bias",
    "attention_output_layer_initializer": "output_layer_initializer",
}


class _Block(nn.Module):
    """Attention sublayers, then a feed-forward one; sublayer i has `norm{i}` and `dropout{i}`, as in torch."""

    self_attn: MultiheadAttention

    def __init__(
        self,
        attentions: tuple[str, ...],
        last: int,
        d_model: int,
        nhead: int,
        dim_feedforward: int,
        dropout: float,
        activation: str | Activation,
        layer_norm_eps: float,
        batch_first: bool,
        norm_first: bool,
        bias: bool,
        device: Any,
        dtype: Any,
        extras: Any,
    ) -> None:
        super().__init__()
        checks.keywords(self, extras, LayerExtras.__annotations__)
        checks.positive(d_model=d_model, nhead=nhead, dim_feedforward=dim_feedforward)
        rates = {name: extras.get(name) for name in ("attention_dropout_rate", "ffn_dropout_rate")}
        rates = {name: dropout if rate is None else rate for name, rate in rates.items()}
        checks.probability(dropout=dropout, **rates)
        if d_model % nhead and not extras.get("attention_inner_dim"):
            raise ArgumentError("d_model", f"expected a multiple of nhead ({nhead}), got {d_model}")
        self.norm_first, self.extras = norm_first, extras
        self.activation_checkpointing = extras.get("activation_checkpointing", False)
        factory = {"device": device, "dtype": dtype}

        passed = (_Attention.__annotations__.keys() - rates.keys()) & extras.keys()
        options = {_IN_ATTENTION.get(name, name): extras[name] for name in passed} | factory
        for name in attentions:
            rate = rates["attention_dropout_rate"]
            self.add_module(name, MultiheadAttention(d_model, nhead, rate, bias, batch_first=batch_first, **options))

        linear: Any = partial(Linear, bias=extras.get("use_ffn_bias", bias), **factory)
        self.linear1 = linear(d_model, dim_feedforward)
        self.linear_gate = linear(d_model, dim_feedforward) if is_gated(activation) else None
        self.dropout = Dropout(rates["ffn_dropout_rate"] if extras.get("use_ff_layer1_dropout", True) else 0.0)
        self.linear2 = linear(dim_feedforward, d_model)
        sublayers = dict.fromkeys(range(1, len(attentions) + 1), dropout)
        sublayers[last] = rates["ffn_dropout_rate"] if extras.get("use_ff_layer2_dropout", True) else 0.0
        for index in sublayers:
            norm = create_norm(extras.get("norm_layer", "layernorm"), d_model, layer_norm_eps, bias, **factory)
            self.add_module(f"norm{index}", norm)
        for index, rate in sublayers.items():
            self.add_module(f"dropout{index}", Dropout(rate))
        self.activation = get_activation(activation)
        self._initialize_feed_forward()

    def _initialize_feed_forward(self) -> None:
        first = self.extras.get("ffn_initializer")
        second = self.extras.get("ffn_output_layer_initializer") or first
        for linear, initializer in ((self.linear1, first), (self.linear_gate, first), (self.linear2, second)):
            if linear is not None and initializer is not None:
                initialize(linear.weight, initializer)
                initialize(linear.bias, "zeros")

    @property
    def has_initializers(self) -> bool:
        return any(name.endswith("initializer") and value for name, value in self.extras.items())

    def initialize_again(self) -> None:
        """Draw new weights where an initializer was given, so that the copies in a stack differ."""
        for module in self.children():
            if isinstance(module, MultiheadAttention):
                module._reset_parameters()
        self._initialize_feed_forward()

    def _run(self, x: Tensor, cached: bool, sublayers: dict[int, Callable[[Tensor], Tensor]]) -> Tensor:
        def block(x: Tensor) -> Tensor:
            for index, sublayer in sublayers.items():
                norm, dropout = getattr(self, f"norm{index}"), getattr(self, f"dropout{index}")
                x = x + dropout(sublayer(norm(x))) if self.norm_first else norm(x + dropout(sublayer(x)))
            return x

        if self.activation_checkpointing and torch.is_grad_enabled() and not cached:
            return checkpoint(block, x, use_reentrant=False)
        return block(x)

    def _feed_forward(self, x: Tensor) -> Tensor:
        return self.linear2(self.dropout(activate(x, self.linear1, self.linear_gate, self.activation)))


def _attend(
    attention: Any, memory: Tensor | None, names: tuple[str, str], **options: Any
) -> Callable[[Tensor], Tensor]:
    """A sublayer that attends to `memory`, or else to its input. `names` are the caller's for the two masks."""
    # Extras that are off are left out, so that torch's attention may stand in for ours.
    options = {name: value for name, value in options.items() if value is not None}

    def sublayer(x: Tensor) -> Tensor:
        source = x if memory is None else memory
        try:
            return attention(x, source, source, need_weights=False, **options)[0]
        except ArgumentError as error:
            ours = {"attn_mask": names[0], "key_padding_mask": names[1], "key": "memory"}.get(error.argument)
            if ours is None:
                raise
            raise ArgumentError(ours, error.problem) from None

    return sublayer


class TransformerEncoderLayer(_Block):
    """Self-attention and a feed-forward network, as torch's."""

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | Activation = F.relu,
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
        **extras: Unpack[LayerExtras],
    ) -> None:
        sizes = (d_model, nhead, dim_feedforward, dropout, activation, layer_norm_eps)
        super().__init__(("self_attn",), 2, *sizes, batch_first, norm_first, bias, device, dtype, extras)

    def forward(
        self,
        src: Tensor,
        src_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool = False,
        *,
        self_attn_position_bias: Tensor | None = None,
        rotary_position_embedding_helper: RotaryPositionEmbeddingHelper | None = None,
        past_kv: KVCache | None = None,
    ) -> Tensor:
        checks.sequence("src", src, self.self_attn.embed_dim)
        attend = _attend(
            self.self_attn,
            None,
            ("src_mask", "src_key_padding_mask"),
            attn_mask=src_mask,
            key_padding_mask=src_key_padding_mask,
            is_causal=is_causal,
            position_bias=self_attn_position_bias,
            rotary_position_embedding_helper=rotary_position_embedding_helper,
            past_kv=past_kv,
        )
        return self._run(src, past_kv is not None, {1: attend, 2: self._feed_forward})


class TransformerDecoderLayer(_Block):
    """With `add_cross_attention=False` it takes no memory, and has no `multihead_attn`, `norm2` or `dropout2`."""

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | Activation = F.relu,
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        add_cross_attention: bool = True,
        **extras: Unpack[LayerExtras],
    ) -> None:
        attentions = ("self_attn", "multihead_attn") if add_cross_attention else ("self_attn",)
        sizes = (d_model, nhead, dim_feedforward, dropout, activation, layer_norm_eps)
        super().__init__(attentions, 3, *sizes, batch_first, norm_first, bias, device, dtype, extras)
        self.add_cross_attention = add_cross_attention

    def forward(
        self,
        tgt: Tensor,
        memory: Tensor | None = None,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        tgt_key_padding_mask: Tensor | None = None,
        memory_key_padding_mask: Tensor | None = None,
        tgt_is_causal: bool = False,
        memory_is_causal: bool = False,
        *,
        self_attn_position_bias: Tensor | None = None,
        cross_attn_position_bias: Tensor | None = None,
        rotary_position_embedding_helper: RotaryPositionEmbeddingHelper | None = None,
        past_kv: KVCache | None = None,
    ) -> Tensor:
        checks.sequence("tgt", tgt, self.self_attn.embed_dim)
        sublayers = {
            1: _attend(
                self.self_attn,
                None,
                ("tgt_mask", "tgt_key_padding_mask"),
                attn_mask=tgt_mask,
                key_padding_mask=tgt_key_padding_mask,
                is_causal=tgt_is_causal,
                position_bias=self_attn_position_bias,
                rotary_position_embedding_helper=rotary_position_embedding_helper,
                past_kv=past_kv,
            )
        }
        if self.add_cross_attention:
            checks.sequence("memory", memory, self.self_attn.embed_dim)
            if past_kv and memory_is_causal and memory_mask is None:
                raise ArgumentError(
                    "memory_is_causal", "expected a memory_mask beside it when past_kv is given, got None"
                )
            sublayers[2] = _attend(
                self.multihead_attn,
                memory,
                ("memory_mask", "memory_key_padding_mask"),
                attn_mask=memory_mask,
                key_padding_mask=memory_key_padding_mask,
                is_causal=memory_is_causal,
                position_bias=cross_attn_position_bias,
                past_kv=past_kv,
                past_kv_self_attn=False if past_kv else None,
            )
        elif memory is not None:
            raise ArgumentError("memory", "expected None, since the layer was made with add_cross_attention=False")
        return self._run(tgt, past_kv is not None, sublayers | {3: self._feed_forward})
