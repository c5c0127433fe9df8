"""What every decoder does with its hidden states: the loss, predictions and decoding."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from modelzoo.common.pytorch.generation import NextLogits
from modelzoo.common.pytorch.heads import VocabularyHead, mean_over
from modelzoo.common.pytorch.layers import Initializer, KVCache
from modelzoo.common.pytorch.layers.initializers import initialize

__all__ = ["LanguageModel"]

Batch = Mapping[str, Tensor]


class LanguageModel(nn.Module):
    """The base of the models that predict the next token. A subclass has `config`, `lm_head` and `hidden_states`.

    A batch has `input_ids`, `labels` that are already shifted, and `attention_mask`, which despite its name says which
    labels count. A batch of packed documents also has `position_ids` and `attention_span`.
    """

    config: Any  # a `DecoderConfig`
    lm_head: VocabularyHead

    def hidden_states(
        self,
        input_ids: Tensor,
        cache: KVCache | None = None,
        position_ids: Tensor | None = None,
        attention_span: Tensor | None = None,
    ) -> Tensor:
        """[batch, length, hidden], ready for the head."""
        raise NotImplementedError

    def logits(
        self, input_ids: Tensor, position_ids: Tensor | None = None, attention_span: Tensor | None = None
    ) -> Tensor:
        """[batch, length, vocabulary]."""
        return self.lm_head(self.hidden_states(input_ids, **_packing(position_ids, attention_span)))

    def forward(self, batch: Batch) -> Tensor:
        """The loss."""
        packing = _packing(batch.get("position_ids"), batch.get("attention_span"))
        hidden, mask = self.hidden_states(batch["input_ids"], **packing), batch["attention_mask"]
        scale = mean_over(mask) if self.config.loss_scaling == "num_tokens" else self.config.loss_weight / len(mask)
        return self.lm_head(hidden, batch["labels"], mask, scale)

    @cached_property
    def lr_factors(self) -> dict[str, float]:
        """muP's factors on the learning rate, for the groups in `lr_groups`."""
        return self.config.mup_factors("decoder")

    def loss_count(self, batch: Batch) -> Tensor | None:
        return batch["attention_mask"].sum() if self.config.loss_scaling == "num_tokens" else None

    def predict(self, batch: Batch) -> dict[str, Tensor]:
        packing = _packing(batch.get("position_ids"), batch.get("attention_span"))
        return {"next_token_ids": self.logits(batch["input_ids"], **packing).argmax(-1)}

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

    @staticmethod
    def next_positions(input_ids: Tensor, cache: KVCache | None) -> Tensor:
        """[length]: the positions of tokens that follow those in the cache."""
        past = cache.length if cache else 0
        return torch.arange(past, past + input_ids.shape[1], device=input_ids.device)

    def run_block(self, block: nn.Module, *inputs: Any, cache: KVCache | None) -> Tensor:
        """Call the block. With `activation_checkpointing` it keeps no activations, and runs again in the backward pass."""
        if self.config.activation_checkpointing and torch.is_grad_enabled() and cache is None:
            return checkpoint(block, *inputs, None, use_reentrant=False)
        return block(*inputs, cache)

    def initialize_weights(self, initializers: Mapping[str, Initializer]) -> None:
        """Draw each weight from the initializer of the first glob that its name matches. Others stay as they are."""
        for name, weight in self.named_parameters():
            initialize(weight, next((one for glob, one in initializers.items() if fnmatchcase(name, glob)), None))


def _packing(position_ids: Tensor | None, attention_span: Tensor | None) -> dict[str, Any]:
    """Those of the two that are given, so that a subclass that knows nothing of packing works on other data."""
    given = {"position_ids": position_ids, "attention_span": attention_span}
    return {name: value for name, value in given.items() if value is not None}
