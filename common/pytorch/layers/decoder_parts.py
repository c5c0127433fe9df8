"""The two halves of a modern decoder block. The block itself, with its norms and residuals, is the model's to write."""

from torch import Tensor, nn

from modelzoo.common.pytorch.layers import checks
from modelzoo.common.pytorch.layers.activations import Activation, get_activation, is_gated
from modelzoo.common.pytorch.layers.cache import KVCache
from modelzoo.common.pytorch.layers.feed_forward import Linear, activate
from modelzoo.common.pytorch.layers.rotary import Rotation
from modelzoo.device import kernels
from modelzoo.errors import ArgumentError


class Attention(nn.Module):
    """Causal self-attention over [batch, length, width].

    With fewer `num_kv_heads` than `num_heads`, neighbouring query heads share a key and value head. With a `window`, a
    token sees only that many tokens, itself included, and the first `sinks` tokens of its document. `scale` multiplies
    the scores, and is `head_dim ** -0.5` by default.
    """

    def __init__(
        self,
        width: int,
        num_heads: int,
        num_kv_heads: int | None = None,
        *,
        head_dim: int | None = None,
        window: int | None = None,
        sinks: int = 0,
        scale: float | None = None,
        dropout: float = 0.0,
        qkv_bias: bool = False,
        output_bias: bool = False,
    ) -> None:
        super().__init__()
        num_kv_heads = num_heads if num_kv_heads is None else num_kv_heads
        checks.positive(width=width, num_heads=num_heads, num_kv_heads=num_kv_heads)
        if head_dim is None and width % num_heads:
            raise ArgumentError("width", f"expected a multiple of num_heads ({num_heads}), got {width}")
        head_dim = width // num_heads if head_dim is None else head_dim
        checks.positive(head_dim=head_dim, window=1 if window is None else window)
        checks.probability(dropout=dropout)
        if num_heads % num_kv_heads:
            raise ArgumentError("num_kv_heads", f"expected a divisor of num_heads ({num_heads}), got {num_kv_heads}")
        if sinks < 0 or (sinks and window is None):
            raise ArgumentError("sinks", f"expected 0, or a positive number beside a window, got {sinks}")

        self.width, self.num_heads, self.num_kv_heads, self.head_dim = width, num_heads, num_kv_heads, head_dim
        self.window, self.sinks, self.dropout = window, sinks, dropout
        self.scale = head_dim**-0.5 if scale is None else scale
        self.q_proj = Linear(width, num_heads * head_dim, qkv_bias)
        self.k_proj = Linear(width, num_kv_heads * head_dim, qkv_bias)
        self.v_proj = Linear(width, num_kv_heads * head_dim, qkv_bias)
        self.o_proj = Linear(num_heads * head_dim, width, output_bias)

    def forward(
        self,
        x: Tensor,
        rotate: Rotation | None = None,
        attention_span: Tensor | None = None,
        cache: KVCache | None = None,
    ) -> Tensor:
        """`attention_span` keeps packed documents apart.

        It is [batch, keys], the cached ones included, and counts for each token the later ones of its document.
        """
        if x.dim() != 3 or x.shape[-1] != self.width:
            raise ArgumentError("x", f"expected shape [batch, length, {self.width}], got {list(x.shape)}")
        q, k, v = self._heads(self.q_proj(x)), self._heads(self.k_proj(x)), self._heads(self.v_proj(x))
        if rotate is not None:
            q, k = rotate(q), rotate(k)
        if cache is not None:
            k, v = cache.extend(self, k, v)
        if attention_span is not None:
            checks.shape("attention_span", attention_span, (len(k), k.shape[2]))
        dropout = self.dropout if self.training else 0.0
        out = kernels.causal_attention(q, k, v, attention_span, self.window, self.sinks, dropout, self.scale)
        return self.o_proj(out.transpose(1, 2).flatten(2))

    def _heads(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (-1, self.head_dim)).transpose(1, 2)  # [batch, heads, length, head width]


class MLP(nn.Module):
    """`down(f(up(x)))`, or with a gated activation such as `swiglu`, `down(f(gate(x)) * up(x))`."""

    def __init__(
        self, width: int, inner_width: int, activation: str | Activation = "swiglu", *, bias: bool = False
    ) -> None:
        super().__init__()
        checks.positive(width=width, inner_width=inner_width)
        self.gate_proj = Linear(width, inner_width, bias) if is_gated(activation) else None
        self.up_proj = Linear(width, inner_width, bias)
        self.down_proj = Linear(inner_width, width, bias)
        self.activation = get_activation(activation)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(activate(x, self.up_proj, self.gate_proj, self.activation))
