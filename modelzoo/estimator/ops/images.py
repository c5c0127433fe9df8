"""Convolution, pooling and batch normalisation. torch's kernels take channels first, and pad both sides alike."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from modelzoo.estimator.ops.registry import AsGiven, Static, Unsupported, lowers

aten = torch.ops.aten


def _channels_first(x: Tensor, data_format: str) -> Tensor:
    return x.movedim(-1, 1) if data_format.endswith("C") else x


def _in_format(x: Tensor, data_format: str) -> Tensor:
    """A copy, since later views count on its layout, and the kernels choose theirs only when they run."""
    x = x.movedim(1, -1) if data_format.endswith("C") else x
    return x.clone(memory_format=torch.contiguous_format)


def _spatial(per_axis: Sequence[int], data_format: str) -> list[int]:
    return [per_axis[data_format.index(axis)] for axis in "HW"]


class _Window:
    """How a kernel slides over an image of `size`. Everything is for the height and then the width."""

    def __init__(
        self,
        size: Sequence[int],
        kernel: Sequence[int],
        strides: list[int],
        padding: str,
        data_format: str,
        dilations: Sequence[int] = (1, 1, 1, 1),
        explicit_paddings: Sequence[int] = (),
    ) -> None:
        self.size = list(size)
        self.kernel = list(kernel)
        self.strides = _spatial(strides, data_format)
        self.dilations = _spatial(dilations, data_format)
        self.before = [0, 0]
        self.after = [0, 0]
        if padding == "EXPLICIT":
            self.before = _spatial(explicit_paddings[0::2], data_format)
            self.after = _spatial(explicit_paddings[1::2], data_format)
        elif padding == "SAME":
            for axis, stride in enumerate(self.strides):
                reach = (kernel[axis] - 1) * self.dilations[axis] + 1
                steps = math.ceil(size[axis] / stride)
                total = max(0, (steps - 1) * stride + reach - size[axis])
                self.before[axis] = total // 2
                self.after[axis] = total - total // 2

    def pad(self, x: Tensor, value: float = 0) -> Tensor:
        amounts = [self.before[1], self.after[1], self.before[0], self.after[0]]
        return F.pad(x, amounts, value=value) if any(amounts) else x

    def padded_zeros(self, like: Tensor, channels: int) -> Tensor:
        """Stands for the padded input, where a gradient's kernel wants only its shape."""
        return like.new_zeros([len(like), channels, *map(sum, zip(self.before, self.size, self.after, strict=True))])

    def unpad(self, x: Tensor) -> Tensor:
        return x.narrow(2, self.before[0], self.size[0]).narrow(3, self.before[1], self.size[1])


@lowers("Conv2D")
def convolve(
    x: Tensor,
    filters: Tensor,
    *,
    strides: list[int],
    padding: str,
    data_format: str,
    dilations: list[int],
    explicit_paddings: list[int],
) -> Tensor:
    x = _channels_first(x, data_format)
    window = _Window(x.shape[2:], filters.shape[:2], strides, padding, data_format, dilations, explicit_paddings)
    weight = filters.permute(3, 2, 0, 1)
    groups = x.shape[1] // weight.shape[1]
    return _in_format(F.conv2d(window.pad(x), weight, None, window.strides, 0, window.dilations, groups), data_format)


@lowers("Conv2DBackpropInput")
def convolution_input_gradient(
    input_shape: Static,
    filters: Tensor,
    grad: Tensor,
    *,
    strides: list[int],
    padding: str,
    data_format: str,
    dilations: list[int],
    explicit_paddings: list[int],
) -> Tensor:
    """This is also the transposed convolution. `input_shape` may be the height and width alone."""
    is_whole = len(input_shape) == 4
    size = _spatial(input_shape, data_format) if is_whole else input_shape
    channels = input_shape[data_format.index("C")] if is_whole else filters.shape[2]
    window = _Window(size, filters.shape[:2], strides, padding, data_format, dilations, explicit_paddings)
    grad = _channels_first(grad, data_format)
    x = window.padded_zeros(grad, channels)
    x_grad, _, _ = _convolution_backward(grad, x, filters.permute(3, 2, 0, 1), window, wanted=[True, False, False])
    return _in_format(window.unpad(x_grad), data_format)


@lowers("Conv2DBackpropFilter")
def convolution_filter_gradient(
    x: Tensor,
    filter_shape: Static,
    grad: Tensor,
    *,
    strides: list[int],
    padding: str,
    data_format: str,
    dilations: list[int],
    explicit_paddings: list[int],
) -> Tensor:
    x, grad = _channels_first(x, data_format), _channels_first(grad, data_format)
    height, width, inputs, outputs = filter_shape
    window = _Window(x.shape[2:], (height, width), strides, padding, data_format, dilations, explicit_paddings)
    weight = x.new_zeros(outputs, inputs, height, width)
    _, weight_grad, _ = _convolution_backward(grad, window.pad(x), weight, window, wanted=[False, True, False])
    return weight_grad.permute(2, 3, 1, 0).clone(memory_format=torch.contiguous_format)


def _convolution_backward(
    grad: Tensor, x: Tensor, weight: Tensor, window: _Window, wanted: list[bool]
) -> tuple[Tensor, Tensor, Tensor]:
    groups = x.shape[1] // weight.shape[1]
    return aten.convolution_backward(
        grad, x, weight, None, window.strides, [0, 0], window.dilations, False, [0, 0], groups, wanted
    )


def _pooling_window(
    size: Sequence[int],
    ksize: list[int],
    strides: list[int],
    padding: str,
    data_format: str,
    explicit_paddings: Sequence[int] = (),
) -> _Window:
    kernel = _spatial(ksize, data_format)
    if math.prod(kernel) != math.prod(ksize):
        raise Unsupported("pools across channels, and the device pools only across height and width")
    return _Window(size, kernel, strides, padding, data_format, explicit_paddings=explicit_paddings)


@lowers("MaxPool")
def max_pool(
    x: Tensor, *, ksize: list[int], strides: list[int], padding: str, data_format: str, explicit_paddings: list[int]
) -> Tensor:
    x = _channels_first(x, data_format)
    window = _pooling_window(x.shape[2:], ksize, strides, padding, data_format, explicit_paddings)
    pooled, _ = aten.max_pool2d_with_indices(window.pad(x, -math.inf), window.kernel, window.strides)
    return _in_format(pooled, data_format)


@lowers("MaxPoolGrad")
def max_pool_gradient(
    x: Tensor,
    pooled: AsGiven,
    grad: Tensor,
    *,
    ksize: list[int],
    strides: list[int],
    padding: str,
    data_format: str,
    explicit_paddings: list[int],
) -> Tensor:
    x, grad = _channels_first(x, data_format), _channels_first(grad, data_format)
    window = _pooling_window(x.shape[2:], ksize, strides, padding, data_format, explicit_paddings)
    padded = window.pad(x, -math.inf)
    _, places = aten.max_pool2d_with_indices(padded, window.kernel, window.strides)
    x_grad = aten.max_pool2d_with_indices_backward(
        grad, padded, window.kernel, window.strides, [0, 0], [1, 1], False, places
    )
    return _in_format(window.unpad(x_grad), data_format)


@lowers("AvgPool")
def average_pool(x: Tensor, *, ksize: list[int], strides: list[int], padding: str, data_format: str) -> Tensor:
    x = _channels_first(x, data_format)
    window = _pooling_window(x.shape[2:], ksize, strides, padding, data_format)
    means = F.avg_pool2d(window.pad(x), window.kernel, window.strides)
    return _in_format(_without_padding(means, window), data_format)


@lowers("AvgPoolGrad")
def average_pool_gradient(
    input_shape: Static, grad: Tensor, *, ksize: list[int], strides: list[int], padding: str, data_format: str
) -> Tensor:
    grad = _channels_first(grad, data_format)
    window = _pooling_window(_spatial(input_shape, data_format), ksize, strides, padding, data_format)
    x = window.padded_zeros(grad, channels=grad.shape[1])
    x_grad = aten.avg_pool2d_backward(
        _without_padding(grad, window), x, window.kernel, window.strides, [0, 0], False, True, None
    )
    return _in_format(window.unpad(x_grad), data_format)


def _without_padding(means: Tensor, window: _Window) -> Tensor:
    """TensorFlow's average counts only the part of a window that lies on the image."""
    if not any(window.before + window.after):
        return means
    on_image = window.pad(means.new_ones([1, 1, *window.size]))
    return means / F.avg_pool2d(on_image, window.kernel, window.strides)


@lowers("FusedBatchNormV3")
def batch_norm(
    x: Tensor,
    scale: Tensor,
    offset: Tensor,
    moving_mean: Tensor,
    moving_variance: Tensor,
    *,
    epsilon: float,
    exponential_avg_factor: float,
    data_format: str,
    is_training: bool,
) -> tuple[Tensor, ...]:
    """The result; the mean and variance to keep; those that were used, for the gradient; and an unused scalar."""
    x = _channels_first(x, data_format)
    unused = scale.new_zeros(())
    if not is_training:
        y, _, _ = aten.native_batch_norm(x, scale, offset, moving_mean, moving_variance, False, 0, epsilon)
        return _in_format(y, data_format), moving_mean, moving_variance, moving_mean, moving_variance, unused

    y, _, _ = aten.native_batch_norm(x, scale, offset, None, None, True, 0, epsilon)
    variance, mean = torch.var_mean(x.to(scale.dtype), [0, *range(2, x.dim())], correction=0)
    samples = x.numel() // x.shape[1]
    kept_mean, kept_variance = mean, variance * (samples / max(1, samples - 1))
    if exponential_avg_factor != 1:
        kept_mean = moving_mean.lerp(kept_mean, exponential_avg_factor)
        kept_variance = moving_variance.lerp(kept_variance, exponential_avg_factor)
    return _in_format(y, data_format), kept_mean, kept_variance, mean, variance, unused


@lowers("FusedBatchNormGradV3")
def batch_norm_gradients(
    grad: Tensor,
    x: Tensor,
    scale: Tensor,
    mean: Tensor,
    variance: Tensor,
    unused: AsGiven,
    *,
    epsilon: float,
    data_format: str,
    is_training: bool,
) -> tuple[Tensor, ...]:
    """For the input, the scale and the offset. The last two results are empty."""
    x, grad = _channels_first(x, data_format), _channels_first(grad, data_format)
    inverse_deviation = (variance + epsilon).rsqrt()
    x_grad, scale_grad, offset_grad = aten.native_batch_norm_backward(
        grad, x, scale, mean, variance, mean, inverse_deviation, is_training, epsilon, [True, True, True]
    )
    return _in_format(x_grad, data_format), scale_grad, offset_grad, scale.new_zeros(0), scale.new_zeros(0)
