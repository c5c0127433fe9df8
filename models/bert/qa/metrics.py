"""SQuAD's exact match and F1, on the text of each question's best span over all its windows."""

import math
import re
import string
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from modelzoo.common.pytorch.metrics import CBMetric
from modelzoo.kit.data import Texts


def _words(text: str) -> list[str]:
    bare = text.lower().translate(str.maketrans("", "", string.punctuation))
    return re.sub(r"\b(a|an|the)\b", " ", bare).split()


def score_answer(guess: str, answers: Sequence[str]) -> tuple[float, float]:
    """Exact match and word F1 against the closest of the answers, ignoring case, punctuation and articles."""
    guessed, truths = _words(guess), [_words(answer) for answer in answers or [""]]
    overlaps = ((Counter(guessed) & Counter(truth)).total() / (len(guessed + truth) or 1) for truth in truths)
    return (1.0, 1.0) if guessed in truths else (0.0, 2 * max(overlaps))


def best_spans(windows: Iterable[Sequence[float]]) -> dict[int, tuple[float, int, int]]:
    """From rows of (record, score, first character, end, the empty answer's score) to each record's best answer.

    A window that misses the answer rightly finds none, so the empty answer wins only by its lowest score.
    """
    best: dict[int, tuple[float, int, int]] = {}
    empty: dict[int, float] = {}
    for number, score, start, end, empty_score in windows:
        record, span = int(number), (score, int(start), int(end))
        best[record] = max(best.get(record, span), span)
        empty[record] = min(empty.get(record, math.inf), empty_score)
    return {record: (empty[record], 0, 0) if empty[record] > span[0] else span for record, span in best.items()}


class AnswerScores(CBMetric):
    """Exact match and F1. A question's windows may be on different ranks, so each window has a line of its own in
    two tables that add up over the ranks."""

    windows: Tensor  # the rows that `best_spans` takes, summed over the visits
    visits: Tensor  # a mixture may repeat a window
    texts: Mapping[int, Texts] = {}

    def use_texts(self, texts: Mapping[int, Texts]) -> None:
        self.texts = texts
        self.init_state()

    def init_state(self) -> None:
        self.first_lines = dict(zip(self.texts, accumulate(map(len, self.texts.values()), initial=0), strict=False))
        lines = sum(map(len, self.texts.values()))
        self.register_state("windows", torch.zeros(lines, 5))
        self.register_state("visits", torch.zeros(lines))

    def update_on_host(
        self, rows: Tensor, records: Tensor, scores: Tensor, characters: Tensor, source: Tensor, empty: Tensor
    ) -> None:
        lines = rows + torch.tensor([self.first_lines[folder] for folder in source.tolist()])
        columns = (records[:, None], scores[:, None], characters, empty[:, None])
        self.windows.index_add_(0, lines, torch.cat([column.double() for column in columns], 1))
        self.visits.index_add_(0, lines, torch.ones(len(lines), dtype=self.visits.dtype))

    def compute(self) -> dict[str, float]:
        scores = []
        for source, text in self.texts.items():
            lines = slice(self.first_lines[source], self.first_lines[source] + len(text))
            visits = self.visits[lines]
            seen = (self.windows[lines] / visits[:, None])[visits > 0]
            for index, (_, start, end) in best_spans(seen.tolist()).items():
                record = text.records[index]
                scores.append(score_answer(record["context"][start:end], record["answers"]))
        return dict(zip(("exact_match", "f1"), torch.tensor(scores).mean(0).tolist(), strict=True))
