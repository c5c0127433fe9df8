"""The token classifier's keys."""

from typing import Any

from modelzoo.kit.config import Auto, Params, Probability, Rate

from ..config import EncoderConfig, EncoderData


class TaggerData(EncoderData):
    """The tagger's data sections."""

    task, processors = "tokens", ("BertTokenClassifierDataProcessor",)

    label_vocab_file: str | None = None
    """For a CSV folder: a JSON map from label to id."""

    def example_batch(self, params: Params) -> Any:
        return self.example_inputs(params, labels=(-1,), loss_mask=(-1,))


class TaggerConfig(EncoderConfig):
    """The encoder's keys, and those of the tagging head."""

    data, facts = TaggerData, EncoderConfig.facts | {"num_classes": "num_labels"}

    num_classes: Auto
    """`auto` takes it from the data."""
    dropout_rate: Probability = 0.0
    encoder_output_dropout_rate: Probability = 0.0
    include_padding_in_loss: bool = False
    """Count every position, and divide by the length."""
    loss_weight: Rate = 1.0
    """The loss is this times its sum, divided by the rows."""
    label_vocab_file: str | None = None
    """For a CSV folder: a JSON map from label to id."""
