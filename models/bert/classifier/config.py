"""The classifier's keys."""

from typing import Any, Literal

from modelzoo.kit.config import Auto, Params, Probability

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
    """By default regression for one label, else a single label."""
    task_dropout: Probability = 0.1
