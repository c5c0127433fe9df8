"""BERT with a head that tags each word."""

import torch
import torch.nn.functional as F
from torch import Tensor

from modelzoo.common.pytorch.layers import Dropout
from modelzoo.kit.config import Params, reads
from modelzoo.kit.data import DataInfo

from ..model import Batch, BertBase, output_layer
from .config import TaggerConfig
from .metrics import TagF1


@reads(TaggerConfig)
class BertTagger(BertBase):
    """A linear layer on every token. Only the positions in `loss_mask` count."""

    architecture = "BertForTokenClassification"

    def __init__(self, params: TaggerConfig | Params) -> None:
        config = TaggerConfig.read(params, "model")
        super().__init__(config)
        self.config = config
        self.dropout = Dropout(config.encoder_output_dropout_rate)
        self.classifier = output_layer(config, config.num_classes)
        self.f1 = TagF1(config.num_classes)

    def use_data(self, info: DataInfo) -> None:
        names = info.labels[: len(self.f1.tags)]
        self.f1.tags[: len(names)] = names

    def logits(self, batch: Batch) -> Tensor:
        return self.classifier(self.dropout(self.bert(batch)))  # [B, L, classes]

    def forward(self, batch: Batch) -> Tensor:
        logits, labels, mask = self.logits(batch), batch["labels"].long(), batch["loss_mask"]
        if not self.training and self.config.compute_eval_metrics:
            self.f1(labels, logits.argmax(-1), mask * batch["attention_mask"])
        if self.config.include_padding_in_loss:
            mask = torch.full_like(logits[..., 0], 1 / labels.shape[1])
        losses = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none")
        return (losses * mask.flatten()).sum() * (self.config.loss_weight / len(labels))

    def predict(self, batch: Batch) -> Tensor:
        return self.logits(batch).argmax(-1)


build_model = BertTagger
