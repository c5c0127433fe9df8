"""Choosing tokens one at a time."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from modelzoo.errors import InputError

__all__ = ["Sampling", "generate_tokens"]

_LOWEST_TEMPERATURE = 1e-30  # a lower one is 0 in float32

NextLogits = Callable[[Tensor], Tensor]  # takes the new [batch, n] tokens, and gives [batch, vocabulary]


@dataclass(frozen=True)
class Sampling:
    """How the next token is chosen from the logits."""

    temperature: float = 0.0  # 0 always takes the likeliest token
    top_k: int | None = None
    top_p: float = 1.0
    min_p: float = 0.0  # leave out the tokens whose chance is below this share of the likeliest one's

    def __post_init__(self) -> None:
        if not (0 <= self.temperature < math.inf and 0 < self.top_p <= 1 and (self.top_k or 0) >= 0):
            raise InputError("temperature and top_k must be at least 0, and top_p above 0 and at most 1.")
        if not 0 <= self.min_p <= 1:
            raise InputError("min_p must be from 0 to 1.")

    def choose(self, logits: Tensor) -> Tensor:
        if self.temperature == 0:
            return logits.argmax(-1, keepdim=True)
        best, tokens = logits.float().topk(min(self.top_k or logits.shape[-1], logits.shape[-1]))
        chances = ((best - best[:, :1]) / max(self.temperature, _LOWEST_TEMPERATURE)).softmax(-1)
        if self.top_p < 1:  # keep the fewest tokens whose chances reach top_p
            chances[chances.cumsum(-1) - chances >= self.top_p] = 0
        if self.min_p:
            chances[chances < self.min_p * chances[:, :1]] = 0
        return tokens.gather(-1, torch.multinomial(chances, 1))


@torch.no_grad()
def generate_tokens(
    next_logits: NextLogits,
    tokens: Tensor,
    max_new_tokens: int,
    eos_id: int | Sequence[int] | None,
    sampling: Sampling | None = None,
) -> Iterator[Tensor]:
    """Yield [batch, 1] tokens until every row has ended in `eos_id`, or in one of several. It then repeats that token."""
    stop_ids = torch.tensor([] if eos_id is None else eos_id, dtype=torch.long, device=tokens.device)
    ended = torch.zeros_like(tokens[:, :1], dtype=torch.bool)
    for _ in range(max_new_tokens):
        chosen = (sampling or Sampling()).choose(next_logits(tokens))
        tokens = torch.where(ended, tokens[:, -1:], chosen)
        ended = torch.isin(tokens, stop_ids)
        yield tokens
        if ended.all():
            return
