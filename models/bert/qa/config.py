"""The question-answering head's keys."""

from typing import Any

from modelzoo.kit.config import Params, Positive, data_states

from ..config import EncoderConfig, EncoderData


class QAData(EncoderData):
    """Question answering's data sections."""

    task, processors = "qa", ("BertQADataProcessor",)

    def example_batch(self, params: Params) -> Any:
        return self.example_inputs(params, labels=(2,))


class QAConfig(EncoderConfig):
    """The encoder's keys, and how an answer is chosen."""

    data = QAData

    max_answer_length: Positive = 30
    """The most tokens in a predicted answer."""
    allow_empty_answer: bool | None = None
    """Answer nothing where that scores highest, as in SQuAD 2.0. By default on if the data has such questions."""
    empty_answer_margin: float = 0.0
    """By how much the empty answer's score must beat the best span's."""

    @classmethod
    def complete(cls, section: dict[str, Any], params: Params, name: str) -> None:
        super().complete(section, params, name)
        if section.get("allow_empty_answer") is None and data_states("has_unanswerable", cls.data, params):
            section["allow_empty_answer"] = True
