"""FC-MNIST's keys."""

from pathlib import Path
from typing import Any, Self

import torch
from pydantic import AliasChoices, Field, model_validator

from modelzoo.errors import InputError
from modelzoo.kit.config import (
    DIGITS,
    ActivationName,
    Count,
    DataConfig,
    Invalid,
    Params,
    Positive,
    Probability,
    Section,
)


class MnistConfig(Section):
    """The `model` section."""

    no_effect = ("to_float16",)

    depth: Count | None = Field(None, le=10_000)
    """Hidden layers."""
    hidden_size: Positive | None = None
    """Their width."""
    hidden_sizes: list[Positive] | None = None
    """A width for each layer, in place of the two above."""
    input_size: Positive = 784
    """Pixels in an image."""
    num_classes: Positive = 10
    activation_fn: ActivationName | None = None
    """Null is none."""
    dropout: Probability = 0.0
    use_bias: bool = True
    disable_softmax: bool = False
    """Take the logits as log-probabilities."""
    compute_eval_metrics: bool = True
    """Report `accuracy`."""

    @model_validator(mode="after")
    def _has_layers(self) -> Self:
        if self.hidden_sizes is None and (self.depth is None or self.hidden_size is None):
            raise Invalid(
                "depth" if self.depth is None else "hidden_size", "give depth and hidden_size, or hidden_sizes."
            )
        return self

    @property
    def widths(self) -> list[int]:
        return [self.hidden_size or 0] * (self.depth or 0) if self.hidden_sizes is None else self.hidden_sizes


class MnistData(DataConfig):
    """The data sections, for MNIST's IDX files."""

    processors = ("MNISTDataProcessor",)
    no_effect = (*DataConfig.no_effect, "to_float16")

    drop_last: bool | None = Field(None, validation_alias=AliasChoices("drop_last", "drop_last_batch"))
    """Also `drop_last_batch`. By default on for training, and off for evaluation."""
    download: bool = False
    """Fetch MNIST into `data_dir` with torchvision if it is not there."""
    use_fake_data: bool = False
    """Blank images, for timing."""
    max_shift: Count = Field(0, le=8)
    """Move each image by up to this many pixels, at random."""

    def folder(self, source: str, training: bool, inherited: bool = False) -> Path:
        if source.startswith("sample://") and source != "sample://digits":
            raise InputError(f"This model has no {source}. Its sample is sample://digits.")
        return DIGITS if source == "sample://digits" else Path(source).expanduser()

    def folders(self, params: Params, name: str) -> list[Path]:
        return [Path()] if self.use_fake_data else super().folders(params, name)

    def example_batch(self, params: Params) -> Any:
        pixels = MnistConfig.read(params, "model").input_size
        return torch.zeros(self.batch_size, pixels), torch.zeros(self.batch_size, dtype=torch.int32)
