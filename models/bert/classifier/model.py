"""BERT with a head that classifies, or scores, a text or a pair of texts."""

import torch.nn.functional as F
from torch import Tensor

from modelzoo.common.pytorch.layers import Dropout
from modelzoo.common.pytorch.metrics import AccuracyMetric, CBMetric, CorrelationMetric, FBetaScoreMetric
from modelzoo.errors import InputError, suggest
from modelzoo.kit.config import Params, reads
from modelzoo.kit.data import DataInfo, log

from ..model import Batch, BertBase, output_layer
from .config import ClassifierConfig
from .metrics import ClassScores, LabelSetScores

POSITIVE_NAMES = ("positive", "pos", "true", "yes", "1")


@reads(ClassifierConfig)
class BertClassifier(BertBase):
    """A linear layer on the pooled first token, for one label, several labels or a number."""

    architecture = "BertForSequenceClassification"
    _announced = ""  # the positive class, once the run has said which it is

    def __init__(self, params: ClassifierConfig | Params) -> None:
        config = ClassifierConfig.read(params, "model")
        super().__init__(config, pooled=True)
        self.config = config
        self.problem_type = config.task
        self.dropout = Dropout(config.task_dropout)
        self.classifier = output_layer(config, config.num_labels)
        self.accuracy = AccuracyMetric("eval/accuracy")
        self.f1 = FBetaScoreMetric(2, name="eval/f1_score") if config.num_labels == 2 else None
        self.by_part = {f"is_{part}": AccuracyMetric(f"eval/accuracy_{part}") for part in ("matched", "mismatched")}
        self.scores: CBMetric
        if self.problem_type == "regression":
            self.scores = CorrelationMetric("eval")
        elif self.problem_type == "multi_label_classification":
            self.scores = LabelSetScores(config.num_labels)
        else:
            self.scores = ClassScores(config.num_labels)

    def use_data(self, info: DataInfo) -> None:
        if not isinstance(self.scores, ClassScores) or self.config.num_labels != 2:
            return
        names, wanted = info.labels or ["0", "1"], self.config.positive_label
        if wanted is None:
            self.scores.positive = 0 if names[0].lower() in POSITIVE_NAMES else 1
        elif wanted in names:
            self.scores.positive = names.index(wanted)
        else:
            raise InputError(f"model.positive_label is {wanted!r}, which is no label. {suggest(wanted, names)}")
        chosen = names[self.scores.positive] if len(names) == 2 else "1"
        if wanted is None and chosen.lower() not in POSITIVE_NAMES and chosen != self._announced:
            log.info("eval/positive_f1 is that of %r. To score the other class, set model.positive_label.", chosen)
            self._announced = chosen

    def logits(self, batch: Batch) -> Tensor:
        return self.classifier(self.dropout(self.bert.pooler(self.bert(batch)[:, 0])))  # [B, labels]

    def forward(self, batch: Batch) -> Tensor:
        logits, labels = self.logits(batch), batch["labels"]
        is_scored = not self.training and self.config.compute_eval_metrics
        if self.problem_type == "single_label_classification":
            labels = labels.flatten().long()
            if is_scored:
                self._score(labels, logits.argmax(-1), batch)
            return F.cross_entropy(logits, labels)
        labels = labels.reshape(logits.shape)
        if is_scored:
            self.scores(labels, logits)
        loss = F.mse_loss if self.problem_type == "regression" else F.binary_cross_entropy_with_logits
        return loss(logits, labels.to(logits.dtype))

    def _score(self, labels: Tensor, guesses: Tensor, batch: Batch) -> None:
        for metric in filter(None, (self.accuracy, self.f1, self.scores)):
            metric(labels, guesses)
        for feature, accuracy in self.by_part.items():
            if feature in batch:
                accuracy(labels, guesses, batch[feature])

    def predict(self, batch: Batch) -> Tensor:
        logits = self.logits(batch).float()
        return {"regression": logits, "multi_label_classification": logits.sigmoid()}.get(
            self.problem_type, logits.softmax(-1)
        )


build_model = BertClassifier
