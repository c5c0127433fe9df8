"""BERT with a head that points at where an answer starts and ends in its context."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from modelzoo.kit.config import Params, reads
from modelzoo.kit.data import DataInfo

from ..model import Batch, BertBase, output_layer
from .config import QAConfig
from .metrics import AnswerScores


@reads(QAConfig)
class BertQA(BertBase):
    """A linear layer that scores each token as an answer's start and as its end."""

    architecture = "BertForQuestionAnswering"

    def __init__(self, params: QAConfig | Params) -> None:
        config = QAConfig.read(params, "model")
        super().__init__(config)
        self.config = config
        self.classifier = output_layer(config, 2)
        self.scores = AnswerScores("eval")

    def use_data(self, info: DataInfo) -> None:
        self.scores.use_texts(info.texts)

    def logits(self, batch: Batch) -> Tensor:
        return self.classifier(self.bert(batch))  # [B, L, 2]

    def forward(self, batch: Batch) -> Tensor:
        """The sum of the start's and the end's cross-entropy. A label past the row's end does not count."""
        logits, labels = self.logits(batch), batch["labels"].long()
        if not self.training and self.config.compute_eval_metrics and self.scores.texts and "source" in batch:
            scores, characters = self.best_span(logits, batch["offsets"])
            self.scores(batch["row"], batch["record"], scores, characters, batch["source"], self.empty_score(logits))
        labels = labels.masked_fill(labels >= logits.shape[1], -100)
        return F.cross_entropy(logits.transpose(1, 2).flatten(0, 1), labels.flatten(), reduction="sum") / len(labels)

    def best_span(self, logits: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
        """Each window's best score [B], and that span's characters [B, 2]. `offsets` is -1 outside the context."""
        starts, ends = logits.float().masked_fill(offsets < 0, -math.inf).unbind(-1)
        at = torch.arange(starts.shape[1], device=starts.device)
        impossible = (at < at[:, None]) | (at >= at[:, None] + self.config.max_answer_length)
        score, pair = (starts[:, :, None] + ends[:, None]).masked_fill(impossible, -math.inf).flatten(1).max(1)
        return score, offsets.gather(1, torch.stack([pair // len(at), pair % len(at)], 1)[:, None])[:, 0]

    def empty_score(self, logits: Tensor) -> Tensor:
        """Each window's score [B] for having no answer, which is that of the span on its first token."""
        score = logits[:, 0].float().sum(-1) - self.config.empty_answer_margin
        return score if self.config.allow_empty_answer else torch.full_like(score, -math.inf)

    def predict(self, batch: Batch) -> tuple[Tensor, ...]:
        """The results of `best_span`, and with `allow_empty_answer` that of `empty_score`."""
        logits = self.logits(batch)
        best = self.best_span(logits, batch["offsets"])
        return (*best, self.empty_score(logits)) if self.config.allow_empty_answer else best


build_model = BertQA
