"""The question-answering head's keys."""

from typing import Any

from modelzoo.kit.config import Params, Positive

from ..config import EncoderConfig, EncoderData


class QAData(EncoderData):
    """Question answering's data sections."""

    task, processors = "qa", ("BertQADataProcessor",)

    def example_batch(self, params: Params) -> Any:
        return self.example_inputs(params, labels=(2,))


class QAConfig(EncoderConfig):
    """The encoder's keys, and the limit on a predicted answer."""

    data = QAData

    max_answer_length: Positive = 30
    """The most tokens in a predicted answer."""
