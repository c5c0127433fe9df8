"""UNet's keys."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import Field, model_validator

from modelzoo.kit.config import (
    ActivationName,
    Auto,
    Count,
    DataConfig,
    InitializerSpec,
    Invalid,
    Lower,
    Params,
    Positive,
    Probability,
    Section,
    fill_auto,
    sample_folder,
)

Convolution = Literal["3x3_conv", "3x3_dw_conv", "1x1_conv"]
Norm = Literal["batchnorm2d", "batchnorm3d", "group", "group_instance", "instance2d", "instance3d"]


class UNetConfig(Section):
    """The `model` section, for images or volumes."""

    auto_by_default = ("num_classes", "input_channels")
    fixed_on_resume = ("downscale_method", "downscale_first_conv", "residual_blocks")

    encoder_filters: Annotated[list[Positive], Field(min_length=2, max_length=12)]
    """Channels at each level; the last is the bottleneck."""
    decoder_filters: list[Positive]
    """One fewer."""
    num_classes: Auto
    """By default `train_input.num_classes`, else the data's."""
    input_channels: Auto
    """By default from `image_shape`, else the data's."""
    use_conv3d: bool = False
    convs_per_block: Annotated[list[Convolution], Field(min_length=1)] = ["3x3_conv", "3x3_conv"]
    nonlinearity: ActivationName = "relu"
    norm_layer: Annotated[Norm | None, Lower] = None
    norm_kwargs: dict[str, Any] | None = None
    """Arguments for the norm. `num_groups` may be `all`."""
    enable_bias: bool | None = None
    """By default on only without a norm."""
    downscale_method: Literal["max_pool", "strided_conv"] = "max_pool"
    downscale_first_conv: bool = False
    """Put a block's stride on its first convolution, not its last."""
    downscale_encoder_blocks: bool | list[bool] = True
    """Which blocks have a stride."""
    downscale_bottleneck: bool = False
    skip_connect: bool = True
    residual_blocks: bool = False
    """Add a block's first convolution to its last."""
    dropout_rate: Probability = 0.0
    initial_conv_filters: Positive | None = None
    """A convolution in front of the encoder."""
    initializer: InitializerSpec = "glorot_uniform"
    bias_initializer: InitializerSpec = "zeros"
    loss: Literal["bce", "multilabel_bce", "ssce", "ssce_dice"]
    ignore_background_class: bool = True
    """Leave class 0 out of the Dice term."""
    eval_metrics: list[Literal["mIOU", "DSC", "Acc"]] = ["mIOU", "DSC", "Acc"]
    eval_ignore_classes: list[Count] = []
    compute_eval_metrics: bool = True
    predict_tile: Positive = 1024
    """Larger images are predicted in overlapping tiles of this size; volumes in an eighth of it."""

    @model_validator(mode="before")
    @classmethod
    def _defaults_from_data(cls, section: dict[str, Any]) -> dict[str, Any]:
        return dict.fromkeys(cls.auto_by_default, "auto") | section

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        levels = len(self.encoder_filters) - 1
        if len(self.decoder_filters) != levels:
            raise Invalid("decoder_filters", f"expected {levels} entries, one fewer than encoder_filters.")
        first = self.downscale_first_conv
        if self.downscale_method == "strided_conv" and self.strided != [not first, *[True] * (levels - 1), first]:
            fix = (
                "the first block has no stride, and the other blocks and the bottleneck have"
                if first
                else "every block has a stride, and the bottleneck has none"
            )
            raise Invalid("downscale_encoder_blocks", f"the decoder restores the size only if {fix}.")
        if self.residual_blocks and self.downscale_method != "max_pool":
            raise Invalid("residual_blocks", "it needs downscale_method: max_pool.")
        if self.loss == "bce" and self.num_classes > 2:
            raise Invalid("loss", f"bce is for 2 classes, and there are {self.num_classes}. Use ssce or ssce_dice.")
        if max(self.eval_ignore_classes, default=0) >= self.num_classes > 1:  # 1 stands in for an unread `auto`
            raise Invalid("eval_ignore_classes", f"expected ids from 0 to {self.num_classes - 1}.")
        groups = (self.norm_kwargs or {}).get("num_groups")
        if (
            self.norm_layer == "group"
            and groups != "all"
            and (
                not isinstance(groups, int)
                or groups < 1
                or any(size % groups for size in self.encoder_filters + self.decoder_filters)
            )
        ):
            raise Invalid("norm_kwargs", "group norm needs a num_groups that divides every filter count, or `all`.")
        return self

    @classmethod
    def complete(cls, section: dict[str, Any], params: Params, name: str) -> None:
        data = params.get("train_input", {})
        shape = None if section.get("use_conv3d") else data.get("image_shape")
        section.setdefault("num_classes", data.get("num_classes") or "auto")
        section.setdefault("input_channels", shape[-1] if shape else "auto")
        fill_auto(section, {"num_classes": "num_classes", "input_channels": "channels"}, UNetData, params)

    @property
    def strided(self) -> list[bool]:
        """For each encoder block and then the bottleneck."""
        blocks, levels = self.downscale_encoder_blocks, len(self.encoder_filters) - 1
        chosen = [*(blocks if isinstance(blocks, list) else [blocks] * levels), self.downscale_bottleneck]
        return chosen if self.downscale_method == "strided_conv" else [False] * (levels + 1)


class UNetData(DataConfig):
    """The data sections, with cropping and augmentation."""

    processors = (
        "Hdf5DataProcessor",
        "SeverstalBinaryClassDataProcessor",
        "InriaAerialDataProcessor",
        "CityscapesDataProcessor",
        "SkmDataProcessor",
    )
    no_effect = (
        *DataConfig.no_effect,
        "use_fast_dataloader",
        "class_id",
        "train_test_split",
        "echo_type",
        "aggregate_cartilage",
    )

    image_shape: Annotated[list[Positive], Field(min_length=3, max_length=3)] | None = None
    """[height, width, channels], or a volume's three sizes. By default the data's."""
    num_classes: Positive | None = None
    crop_size: list[Positive] | None = None
    """Take a random crop of this size from each image."""
    augment_data: bool | None = None
    """Flips, quarter turns and brightness. By default on for training."""
    normalize_data_method: Literal["zero_centered", "zero_one", "standard_score"] | None = None

    def sample_folder(self, name: str) -> Path:
        return sample_folder(name, "images")

    def example_batch(self, params: Params) -> Any:
        model = UNetConfig.read(params, "model")
        size = self.crop_size or (self.image_shape or [256] * 3)[: 3 if model.use_conv3d else 2]
        masks = torch.zeros(self.batch_size, *size, dtype=torch.int32)
        return torch.zeros(self.batch_size, model.input_channels, *size), masks
