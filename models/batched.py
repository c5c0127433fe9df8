"""Scoring and continuing many texts of different lengths with a decoder, a batch at a time. Texts are token ids."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from modelzoo.common.pytorch.generation import NextLogits, Sampling, generate_tokens
from modelzoo.common.pytorch.generation_config import GenerationConfig
from modelzoo.common.pytorch.language_model import LanguageModel
from modelzoo.common.pytorch.layers import KVCache

TOKENS_IN_BATCH = 8192  # long texts make smaller batches, which bounds the memory
LOGITS_AT_ONCE = 256  # positions

Ids = Sequence[int]


def batches_by_length(lengths: Sequence[int], batch_size: int) -> Iterator[list[int]]:
    """The texts' indices. The longest come first, so that a lack of memory shows at once."""
    order = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    start = 0
    while start < len(order):
        rows = max(1, min(batch_size, TOKENS_IN_BATCH // lengths[order[start]]))
        yield order[start : start + rows]
        start += rows


@torch.no_grad()
def score_endings(
    model: LanguageModel, inputs: Sequence[Ids], endings: Sequence[Sequence[Ids]]
) -> list[list[tuple[float, bool]]]:
    """For each input and each of its endings: the ending's log-probability, and whether greedy decoding would write it.

    An ending holds the labels of the input's last positions. Padding goes on the right, where no real token sees it.
    """
    padded = pad_sequence([torch.tensor(ids) for ids in inputs], batch_first=True)
    hidden = model.hidden_states(padded.to(model.lm_head.weight.device))
    return [
        [_score(model, states[len(ids) - len(ending) : len(ids)], ending) for ending in own]
        for states, ids, own in zip(hidden, inputs, endings, strict=True)
    ]


def _score(model: LanguageModel, hidden: Tensor, ending: Ids) -> tuple[float, bool]:
    labels = torch.tensor(ending, device=hidden.device)
    total, is_greedy = 0.0, True
    for states, wanted in zip(hidden.split(LOGITS_AT_ONCE), labels.split(LOGITS_AT_ONCE), strict=True):
        logits = model.lm_head(states).float()
        total += float(logits.log_softmax(-1).gather(1, wanted[:, None]).sum())
        is_greedy &= logits.argmax(-1).equal(wanted)
    return total, is_greedy


@torch.no_grad()
def continue_prompts(
    model: LanguageModel,
    prompts: Sequence[Ids],
    max_new_tokens: int,
    settings: GenerationConfig,
    stop_ids: list[int],
    has_ended: Callable[[Ids], bool],
) -> list[list[int]]:
    """The tokens that follow each prompt, up to and with the first stop token, or until they `has_ended`."""
    device, longest = model.lm_head.weight.device, max(map(len, prompts))
    padding = [longest - len(ids) for ids in prompts]
    # Padding repeats the first token, so that a repetition penalty sees only the prompt's own.
    tokens = torch.tensor([[ids[0]] * count + list(ids) for ids, count in zip(prompts, padding, strict=True)])
    next_logits = _left_padded_decoding(model, torch.tensor(padding, device=device))
    next_logits = settings.constrained(next_logits, max_new_tokens, stop_ids)
    sampling = Sampling(
        settings.temperature if settings.do_sample else 0, settings.top_k, settings.top_p, settings.min_p
    )

    written: list[list[int]] = [[] for _ in prompts]
    unfinished = list(range(len(prompts)))
    for step in generate_tokens(next_logits, tokens.to(device), max_new_tokens, stop_ids, sampling):
        chosen = step.flatten().tolist()
        for row in unfinished:
            written[row].append(chosen[row])
        unfinished = [row for row in unfinished if chosen[row] not in stop_ids and not has_ended(written[row])]
        if not unfinished:
            break
    return written


def _left_padded_decoding(model: LanguageModel, padding: Tensor) -> NextLogits:
    """Each row is packed as documents: one for each token of its padding, and then the text."""
    cache = KVCache()

    def next_logits(tokens: Tensor) -> Tensor:
        columns = torch.arange(cache.length + tokens.shape[1], device=tokens.device)
        positions = columns - padding[:, None]
        attention_span = torch.where(positions < 0, 0, columns[-1] - columns)
        position_ids = positions[:, -tokens.shape[1] :].clamp(min=0)
        return model.lm_head(model.hidden_states(tokens, cache, position_ids, attention_span)[:, -1])

    return next_logits
