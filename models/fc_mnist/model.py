"""A fully connected network that classifies digits."""

from itertools import pairwise

import torch.nn.functional as F
from torch import Tensor, nn

from modelzoo.common.pytorch.layers import Dropout, get_activation
from modelzoo.common.pytorch.metrics import AccuracyMetric
from modelzoo.errors import InputError
from modelzoo.kit.config import Params, reads
from modelzoo.kit.data import DataInfo

from .config import MnistConfig
from .convert import CONVERSION


@reads(MnistConfig)
class MNISTModel(nn.Module):
    """Linear layers, each with an activation and dropout, and a last one that scores the classes."""

    conversion = CONVERSION

    def __init__(self, params: MnistConfig | Params) -> None:
        super().__init__()
        config = self.config = MnistConfig.read(params, "model")
        widths = [config.input_size, *config.widths]
        self.fc_layers = nn.ModuleList(
            nn.Linear(inputs, outputs, config.use_bias) for inputs, outputs in pairwise(widths)
        )
        self.last_layer = nn.Linear(widths[-1], config.num_classes, config.use_bias)
        self.activation = get_activation(config.activation_fn)
        self.dropout = Dropout(config.dropout)
        self.accuracy = AccuracyMetric("accuracy")

    def use_data(self, info: DataInfo) -> None:
        pixels = info.sizes.get("input_size", self.config.input_size)
        classes = info.sizes.get("num_classes", 0)
        if pixels != self.config.input_size:
            raise InputError(
                f"model.input_size is {self.config.input_size}, but the data needs {pixels}. Set it to that."
            )
        if classes > self.config.num_classes:
            raise InputError(
                f"model.num_classes is {self.config.num_classes}, but the data needs {classes}. Set it to that."
            )

    def logits(self, images: Tensor) -> Tensor:
        x = images.flatten(1)
        for layer in self.fc_layers:
            x = self.dropout(self.activation(layer(x)))
        return self.last_layer(x)

    def forward(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        images, labels = batch
        logits = self.logits(images)
        if not self.training and self.config.compute_eval_metrics:
            self.accuracy(labels, logits.argmax(-1))
        return F.nll_loss(logits if self.config.disable_softmax else logits.log_softmax(-1), labels.long())

    def predict(self, batch: tuple[Tensor, Tensor]) -> dict[str, Tensor]:
        probability, label = self.logits(batch[0]).softmax(-1).max(-1)
        return {"label": label, "probability": probability}


build_model = MNISTModel
