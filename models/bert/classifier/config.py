"""The classifier's keys."""

from typing import Any, Literal

from modelzoo.kit.config import Auto, Params, Probability, data_states

from ..config import EncoderConfig, EncoderData


class ClassifierData(EncoderData):
    """The classifier's data sections."""

    task, processors = "classify", ("SST2DataProcessor", "MNLIDataProcessor")

    is_training: bool | None = None
    """In a folder of GLUE's TSV files, whether to read `train.tsv` or the development sets."""

    def example_batch(self, params: Params) -> Any:
        config = ClassifierConfig.read(params, "model")
        return self.example_inputs(
            params, labels=(config.num_labels,) if config.problem_type == "multi_label_classification" else ()
        )


class ClassifierConfig(EncoderConfig):
    """The encoder's keys, and those of the classification head."""

    data, facts = ClassifierData, EncoderConfig.facts | {"num_labels": "num_labels"}

    num_labels: Auto
    """`auto` takes it from the data."""
    problem_type: Literal["single_label_classification", "multi_label_classification", "regression"] | None = None
    """By default several labels if the data has them, regression for one output, and else a single label."""
    positive_label: str | None = None
    """Of two classes, the one that `positive_f1` scores. By default one called positive, true, yes or 1, else the second."""
    task_dropout: Probability = 0.1

    @classmethod
    def complete(cls, section: dict[str, Any], params: Params, name: str) -> None:
        super().complete(section, params, name)
        if section.get("problem_type") is None and params.trains and data_states("multi_label", cls.data, params):
            section["problem_type"] = "multi_label_classification"

    @property
    def task(self) -> str:
        """`problem_type`, with its default filled in."""
        return self.problem_type or ("regression" if self.num_labels == 1 else "single_label_classification")
