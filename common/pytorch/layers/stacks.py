"""`torch.nn.TransformerEncoder`, `TransformerDecoder` and `Transformer`. Keyword extras go on to each layer."""

import copy
import math
from typing import Any, Unpack

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from modelzoo.common.pytorch.layers import checks
from modelzoo.common.pytorch.layers.activations import Activation
from modelzoo.common.pytorch.layers.blocks import LayerExtras, TransformerDecoderLayer, TransformerEncoderLayer
from modelzoo.common.pytorch.layers.norms import create_norm
from modelzoo.device.kernels.choice import kernels_for
from modelzoo.device.kernels.chunked_loss import product_dtype
from modelzoo.errors import ArgumentError


class _Stack(nn.Module):
    def __init__(self, layer: nn.Module, num_layers: int, norm: nn.Module | None) -> None:
        """The copies start identical, as in torch, unless the layer was given an initializer."""
        super().__init__()
        if not hasattr(num_layers, "__index__") or num_layers < 0:
            raise ArgumentError("num_layers", f"expected a count, got {num_layers!r}")
        self.layers = nn.ModuleList()
        for index in range(num_layers):
            clone: Any = copy.deepcopy(layer)
            if index and getattr(layer, "has_initializers", False):
                clone.initialize_again()
            self.layers.append(clone)
        self.num_layers, self.norm = num_layers, norm

    def _run(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        for layer in self.layers:
            x = layer(x, *args, **kwargs)
        return x if self.norm is None else self.norm(x)


class TransformerEncoder(_Stack):
    """`enable_nested_tensor` and `mask_check` choose a fast path in torch; here they change nothing."""

    def __init__(
        self,
        encoder_layer: nn.Module,
        num_layers: int,
        norm: nn.Module | None = None,
        enable_nested_tensor: bool = True,
        mask_check: bool = True,
    ) -> None:
        super().__init__(encoder_layer, num_layers, norm)
        self.enable_nested_tensor, self.mask_check = enable_nested_tensor, mask_check

    def forward(
        self,
        src: Tensor,
        mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool | None = None,
        **extras: Any,
    ) -> Tensor:
        bias = extras.get("self_attn_position_bias")
        if kernels_for(src).merged_masks and _can_merge(src, bias, src_key_padding_mask):
            assert bias is not None and src_key_padding_mask is not None
            hidden = src_key_padding_mask[:, None, None]
            extras["self_attn_position_bias"] = bias.to(product_dtype(src)).masked_fill(hidden, -math.inf)
            src_key_padding_mask = None
        return self._run(
            src, src_mask=mask, src_key_padding_mask=src_key_padding_mask, is_causal=bool(is_causal), **extras
        )


def _can_merge(src: Tensor, bias: Tensor | None, padding: Tensor | None) -> bool:
    """Anything unusual is left to the layers, which check it."""
    if bias is None or padding is None or src.dim() != 3 or bias.dim() < 3:
        return False
    return padding.dtype == torch.bool and padding.shape == src.shape[:2] and bias.shape[-1] == padding.shape[1]


class TransformerDecoder(_Stack):
    """A stack of copies of a decoder layer, as torch's."""

    def __init__(self, decoder_layer: nn.Module, num_layers: int, norm: nn.Module | None = None) -> None:
        super().__init__(decoder_layer, num_layers, norm)

    def forward(
        self,
        tgt: Tensor,
        memory: Tensor | None = None,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        tgt_key_padding_mask: Tensor | None = None,
        memory_key_padding_mask: Tensor | None = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
        **extras: Any,
    ) -> Tensor:
        return self._run(
            tgt,
            memory,
            tgt_mask=tgt_mask,
            memory_mask=memory_mask,
            tgt_key_padding_mask=tgt_key_padding_mask,
            memory_key_padding_mask=memory_key_padding_mask,
            tgt_is_causal=bool(tgt_is_causal),
            memory_is_causal=memory_is_causal,
            **extras,
        )


class Transformer(nn.Module):
    """An encoder and a decoder, as torch's."""

    generate_square_subsequent_mask = staticmethod(nn.Transformer.generate_square_subsequent_mask)

    def __init__(
        self,
        d_model: int = 512,
        nhead: int = 8,
        num_encoder_layers: int = 6,
        num_decoder_layers: int = 6,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | Activation = F.relu,
        custom_encoder: Any = None,
        custom_decoder: Any = None,
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
        **extras: Unpack[LayerExtras],
    ) -> None:
        super().__init__()
        checks.keywords(self, extras, LayerExtras.__annotations__)
        self.d_model, self.nhead, self.batch_first = d_model, nhead, batch_first
        sizes = (d_model, nhead, dim_feedforward, dropout, activation, layer_norm_eps)

        def stack(kind: Any, layer: Any, depth: int) -> nn.Module:
            first = layer(*sizes, batch_first, norm_first, bias, device, dtype, **extras)
            norm = extras.get("norm_layer", "layernorm")
            return kind(first, depth, create_norm(norm, d_model, layer_norm_eps, bias, device=device, dtype=dtype))

        self.encoder = custom_encoder
        if custom_encoder is None:
            self.encoder = stack(TransformerEncoder, TransformerEncoderLayer, num_encoder_layers)
        self.decoder = custom_decoder
        if custom_decoder is None:
            self.decoder = stack(TransformerDecoder, TransformerDecoderLayer, num_decoder_layers)
        if not any(name.endswith("initializer") and value for name, value in extras.items()):
            self._reset_parameters()

    def _reset_parameters(self) -> None:
        for weight in self.parameters():
            if weight.dim() > 1:
                nn.init.xavier_uniform_(weight)

    def forward(
        self,
        src: Tensor,
        tgt: Tensor,
        src_mask: Tensor | None = None,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        tgt_key_padding_mask: Tensor | None = None,
        memory_key_padding_mask: Tensor | None = None,
        src_is_causal: bool | None = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
    ) -> Tensor:
        checks.sequence("src", src, self.d_model)
        checks.sequence("tgt", tgt, self.d_model)
        expected, axis = list(src.shape), -2 if self.batch_first else 0
        expected[axis] = tgt.shape[axis]
        checks.shape("tgt", tgt, tuple(expected))
        memory = self.encoder(src, mask=src_mask, src_key_padding_mask=src_key_padding_mask, is_causal=src_is_causal)
        return self.decoder(
            tgt,
            memory,
            tgt_mask=tgt_mask,
            memory_mask=memory_mask,
            tgt_key_padding_mask=tgt_key_padding_mask,
            memory_key_padding_mask=memory_key_padding_mask,
            tgt_is_causal=tgt_is_causal,
            memory_is_causal=memory_is_causal,
        )
