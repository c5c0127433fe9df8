"""UNet: an encoder halves the resolution level by level, and a decoder restores it, helped by the encoder's maps."""

from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from modelzoo.common.pytorch.heads import mean_over
from modelzoo.common.pytorch.layers import Dropout, create_initializer, for_convolutions, get_activation
from modelzoo.common.pytorch.metrics import AccuracyMetric, DiceCoefficientMetric, MeanIOUMetric
from modelzoo.common.pytorch.summaries import summarize_image
from modelzoo.kit.config import Params, reads

from .config import UNetConfig
from .convert import CONVERSION

Batch = tuple[Tensor, Tensor]


def layer(config: UNetConfig, kind: str) -> Any:
    """torch's class of that kind for images, or for volumes."""
    return getattr(nn, f"{kind}{3 if config.use_conv3d else 2}d")


def norm(config: UNetConfig, channels: int) -> nn.Module:
    options = dict(config.norm_kwargs or {})
    groups = options.pop("num_groups", "all")
    if config.norm_layer is None:
        return nn.Identity()
    if config.norm_layer.startswith("group"):
        return nn.GroupNorm(
            channels if groups == "all" or config.norm_layer != "group" else groups, channels, **options
        )
    return layer(config, "BatchNorm" if config.norm_layer.startswith("batch") else "InstanceNorm")(channels, **options)


class Block(nn.Module):
    """Convolutions, each followed by the norm and the activation."""

    def __init__(self, config: UNetConfig, inputs: int, outputs: int, strided: bool = False) -> None:
        super().__init__()
        self.activation, self.residual = get_activation(config.nonlinearity), config.residual_blocks
        self.stride_at = (0 if config.downscale_first_conv else len(config.convs_per_block) - 1) if strided else None
        self.skips_before_stride = strided and not config.downscale_first_conv
        bias = config.norm_layer is None if config.enable_bias is None else config.enable_bias
        self.layers = nn.ModuleList()
        for index, kind in enumerate(config.convs_per_block):
            size, groups = int(kind[0]), inputs if "dw" in kind else 1
            convolution = layer(config, "Conv")(
                inputs, outputs, size, 2 if index == self.stride_at else 1, size // 2, groups=groups, bias=bias
            )
            self.layers.append(nn.Sequential(convolution, norm(config, outputs)))
            inputs = outputs

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The output, and the map that the decoder gets."""
        maps = [x]
        for stage in self.layers:
            maps.append(self.activation(stage(maps[-1])))
        x = maps[-1] + maps[1] if self.residual else maps[-1]
        return x, maps[-2] if self.skips_before_stride else x


@reads(UNetConfig)
class UNet(nn.Module):
    """Segments images or volumes. Its `forward` gives one of four losses, and `predict` a class for each pixel."""

    conversion = CONVERSION

    def __init__(self, params: UNetConfig | Params) -> None:
        super().__init__()
        config = self.config = UNetConfig.read(params, "model")
        first = config.initial_conv_filters
        self.initial_conv = (
            nn.Sequential(layer(config, "Conv")(config.input_channels, first, 3, padding=1), nn.ReLU())
            if first
            else nn.Identity()
        )
        widths = [first or config.input_channels, *config.encoder_filters]
        blocks = [
            Block(config, widths[level], widths[level + 1], strided) for level, strided in enumerate(config.strided)
        ]
        self.encoder, self.bottleneck = nn.ModuleList(blocks[:-1]), blocks[-1]
        self.pool = layer(config, "MaxPool")(2) if config.downscale_method == "max_pool" else nn.Identity()
        self.upsample, self.decoder, below = nn.ModuleList(), nn.ModuleList(), widths[-1]
        for width, skipped in zip(config.decoder_filters, widths[-2:0:-1], strict=True):
            self.upsample.append(layer(config, "ConvTranspose")(below, width, 2, 2))
            self.decoder.append(Block(config, width + skipped * config.skip_connect, below := width))
        self.dropout = Dropout(config.dropout_rate)
        self.final_conv = layer(config, "Conv")(below, 1 if config.loss == "bce" else config.num_classes, 1)
        for module in self.modules():
            if isinstance(module, layer(config, "Conv") | layer(config, "ConvTranspose")):
                create_initializer(config.initializer)(module.weight)
                if module.bias is not None:
                    create_initializer(config.bias_initializer)(module.bias)

        classes = (config.num_classes, config.eval_ignore_classes)
        metrics = {
            "mIOU": MeanIOUMetric(*classes, "eval/mean_iou"),
            "DSC": DiceCoefficientMetric(*classes, "eval/dice_coefficient"),
            "Acc": AccuracyMetric("eval/accuracy"),
        }
        self.metrics = [metrics[name] for name in config.eval_metrics if config.compute_eval_metrics]

    def logits(self, images: Tensor) -> Tensor:
        """[B, channels, *size] to [B, classes, *size]. A size that does not halve evenly is padded, and cut back."""
        size, multiple = images.shape[2:], 2 ** len(self.encoder)
        padding = [side for length in reversed(size) for side in (0, -length % multiple)]
        x = for_convolutions(F.pad(images, padding) if any(padding) else images)
        x, skips = self.initial_conv(x), []
        for block in self.encoder:
            x, skip = block(x)
            x = self.pool(x)
            skips.append(skip)
        x = self.dropout(self.bottleneck(x)[0])
        for upsample, block in zip(self.upsample, self.decoder, strict=True):
            x = block(torch.cat([upsample(x), skips.pop()], 1) if self.config.skip_connect else upsample(x))[0]
        return self.final_conv(x)[(..., *map(slice, size))]

    def forward(self, batch: Batch) -> Tensor:
        """A mask value that is no class, such as 255, does not count."""
        images, masks = batch
        logits, classes = self.logits(images).float(), self.config.num_classes
        masks = masks.reshape(len(images), *images.shape[2:]).long()
        counted = masks < classes
        if not self.training:
            guesses = self._classes(logits)
            for metric in self.metrics:
                metric(masks, guesses, counted)
            summarize_image("image, truth, prediction", _picture(images[0], masks[0], guesses[0], classes))
        masks = masks * counted
        if self.config.loss == "bce":
            return (
                F.binary_cross_entropy_with_logits(logits[:, 0], masks.float(), reduction="none") * counted
            ).sum() * mean_over(counted)
        one_hot = (masks[..., None] == torch.arange(classes, device=masks.device)).movedim(-1, 1) * counted[:, None]
        if self.config.loss == "multilabel_bce":
            losses = F.binary_cross_entropy_with_logits(logits, one_hot.float(), reduction="none").mean(1)
            return (losses * counted).sum() * mean_over(counted)
        entropy = -(logits.log_softmax(1) * one_hot).sum() * mean_over(counted)
        if self.config.loss == "ssce":
            return entropy
        first = int(self.config.ignore_background_class)
        chances, truth = ((x * counted[:, None])[:, first:].flatten(2) for x in (logits.softmax(1), one_hot))
        dice = 2 * (chances * truth).sum(2) / (chances.sum(2) + truth.sum(2) + 1e-6)
        return (entropy + 1 - dice.mean()) / 2

    def loss_count(self, batch: Batch) -> Tensor | None:
        return None if self.config.loss == "ssce_dice" else (batch[1] < self.config.num_classes).sum()

    def _classes(self, logits: Tensor) -> Tensor:
        return (logits[:, 0] > 0).long() if self.config.loss == "bce" else logits.argmax(1)

    def predict(self, batch: Batch) -> Tensor:
        """Each pixel's class, for images of any size. A tile is seen with a margin, which is then thrown away."""
        images, multiple = batch[0], 2 ** len(self.encoder)
        tile = -(-self.config.predict_tile // (8 if self.config.use_conv3d else 1) // multiple) * multiple
        margin, classes = 8 * multiple, torch.empty_like(images[:, 0], dtype=torch.uint8)
        for corner in product(*(range(0, length, tile) for length in images.shape[2:])):
            seen = images[:, :, *(slice(max(0, at - margin), at + tile + margin) for at in corner)]
            inner = [slice(min(at, margin), min(at, margin) + tile) for at in corner]
            classes[:, *(slice(at, at + tile) for at in corner)] = self._classes(self.logits(seen))[:, *inner]
        return classes


def _picture(image: Tensor, truth: Tensor, guess: Tensor, classes: int) -> Tensor:
    """The three side by side; of a volume, the middle slice."""
    grey = image.mean(0) - image.amin()
    panels = [grey / (grey.amax() + 1e-6), truth / (classes - 1), guess / (classes - 1)]
    return torch.cat([panel[len(panel) // 2] if panel.dim() == 3 else panel for panel in panels], 1)[None]


build_model = UNet
