"""SQuAD's exact match and F1, on the text of each question's best span over all its windows."""

import re
import string
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from modelzoo.common.pytorch.metrics import CBMetric


def _words(text: str) -> list[str]:
    bare = text.lower().translate(str.maketrans("", "", string.punctuation))
    return re.sub(r"\b(a|an|the)\b", " ", bare).split()


def score_answer(guess: str, answers: Sequence[str]) -> tuple[float, float]:
    """Exact match and word F1 against the closest of the answers, ignoring case, punctuation and articles."""
    guessed, truths = _words(guess), [_words(answer) for answer in answers or [""]]
    overlaps = ((Counter(guessed) & Counter(truth)).total() / (len(guessed + truth) or 1) for truth in truths)
    return (1.0, 1.0) if guessed in truths else (0.0, 2 * max(overlaps))


def best_spans(windows: Iterable[Sequence[float]]) -> dict[int, tuple[float, int, int]]:
    """From rows of (record, score, first character, end) to each record's best."""
    best: dict[int, tuple[float, int, int]] = {}
    for record, score, start, end in windows:
        span = (score, int(start), int(end))
        best[int(record)] = max(best.get(int(record), span), span)
    return best


class AnswerScores(CBMetric):
    """Keeps one line for each window, so that the ranks' tables add up. The data sets `sources`."""

    spans: Tensor
    sources: list[Any] = []

    def init_state(self) -> None:
        self.register_state("spans", torch.zeros(max(map(len, self.sources), default=0), 5))

    def update_on_host(self, rows: Tensor, records: Tensor, scores: Tensor, characters: Tensor, source: Tensor) -> None:
        columns = (source[:, None] + 1, records[:, None], scores[:, None], characters)
        self.spans[rows] = torch.cat([column.double() for column in columns], 1)

    def compute(self) -> dict[str, float]:
        seen = self.spans[self.spans[:, 0] > 0]
        records = self.sources[int(seen[0, 0]) - 1].records
        best = best_spans(seen[:, 1:].tolist())
        scores = [
            score_answer(records[at]["context"][start:end], records[at]["answers"])
            for at, (_, start, end) in best.items()
        ]
        return dict(zip(("exact_match", "f1"), torch.tensor(scores).mean(0).tolist(), strict=True))
