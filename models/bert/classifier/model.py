"""BERT with a head that classifies, or scores, a text or a pair of texts."""

import torch.nn.functional as F
from torch import Tensor

from modelzoo.common.pytorch.layers import Dropout
from modelzoo.common.pytorch.metrics import AccuracyMetric, FBetaScoreMetric
from modelzoo.kit.config import Params, reads

from ..model import Batch, BertBase, output_layer
from .config import ClassifierConfig


@reads(ClassifierConfig)
class BertClassifier(BertBase):
    """A linear layer on the pooled first token, for one label, several labels or a number."""

    architecture = "BertForSequenceClassification"

    def __init__(self, params: ClassifierConfig | Params) -> None:
        config = ClassifierConfig.read(params, "model")
        super().__init__(config, pooled=True)
        self.config = config
        self.problem_type = config.problem_type or (
            "regression" if config.num_labels == 1 else "single_label_classification"
        )
        self.dropout = Dropout(config.task_dropout)
        self.classifier = output_layer(config, config.num_labels)
        self.accuracy = AccuracyMetric("eval/accuracy")
        self.f1 = FBetaScoreMetric(2, name="eval/f1_score") if config.num_labels == 2 else None
        self.by_part = {f"is_{part}": AccuracyMetric(f"eval/accuracy_{part}") for part in ("matched", "mismatched")}

    def logits(self, batch: Batch) -> Tensor:
        return self.classifier(self.dropout(self.bert.pooler(self.bert(batch)[:, 0])))  # [B, labels]

    def forward(self, batch: Batch) -> Tensor:
        logits, labels = self.logits(batch), batch["labels"]
        if self.problem_type == "regression":
            return F.mse_loss(logits, labels.reshape(logits.shape).to(logits.dtype))
        if self.problem_type == "multi_label_classification":
            return F.binary_cross_entropy_with_logits(logits, labels.to(logits.dtype))
        labels = labels.flatten().long()
        if not self.training and self.config.compute_eval_metrics:
            guesses = logits.argmax(-1)
            self.accuracy(labels, guesses)
            if self.f1:
                self.f1(labels, guesses)
            for feature, accuracy in self.by_part.items():
                if feature in batch:
                    accuracy(labels, guesses, batch[feature])
        return F.cross_entropy(logits, labels)

    def predict(self, batch: Batch) -> Tensor:
        logits = self.logits(batch).float()
        return {"regression": logits, "multi_label_classification": logits.sigmoid()}.get(
            self.problem_type, logits.softmax(-1)
        )


build_model = BertClassifier
