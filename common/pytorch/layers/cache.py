"""The key/value cache for decoding a few tokens at a time."""

import torch
from torch import Tensor, nn

from modelzoo.errors import ArgumentError


class KVCache:
    """Pass one as `past_kv` to a layer or a whole stack, and the same one with each later piece of the sequence."""

    def __init__(self) -> None:
        self._growing: dict[nn.Module, tuple[Tensor, Tensor, int]] = {}
        self.fixed: dict[nn.Module, tuple[Tensor, Tensor]] = {}  # cross-attention projects its memory once

    @property
    def length(self) -> int:
        """How many positions have passed through the whole stack: the position of the next token."""
        return min((length for _, _, length in self._growing.values()), default=0)

    def seen_by(self, layer: nn.Module) -> int:
        return self._growing[layer][2] if layer in self._growing else 0

    def extend(self, layer: nn.Module, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Append [batch, heads, new, width] keys and values, and return all of this layer's."""
        keys, values, start = self._growing.get(layer, (k[:, :, :0], v[:, :, :0], 0))
        if len(keys) != len(k):
            raise ArgumentError("past_kv", f"expected the batch size it was started with, {len(keys)}, got {len(k)}")
        end = start + k.shape[2]
        if k.requires_grad or keys.requires_grad:  # autograd needs the earlier tensors left as they were
            keys, values = torch.cat([keys[:, :, :start], k], 2), torch.cat([values[:, :, :start], v], 2)
        else:
            if end > keys.shape[2]:  # doubling keeps the copying linear in the length
                keys, values = (nn.functional.pad(x[:, :, :start], (0, 0, 0, 2 * end - start)) for x in (keys, values))
            keys[:, :, start:end], values[:, :, start:end] = k, v
        self._growing[layer] = keys, values, end
        return keys[:, :, :end], values[:, :, :end]
