"""A chain of dense layers."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from modelzoo.common.pytorch.layers import checks
from modelzoo.common.pytorch.layers.activations import Activation, get_activation, is_gated
from modelzoo.common.pytorch.layers.dropout import Dropout
from modelzoo.common.pytorch.layers.initializers import Initializer, initialize
from modelzoo.device import kernels
from modelzoo.errors import ArgumentError


class Linear(nn.Linear):
    """`nn.Linear`, faster on a CPU for a single row."""

    def forward(self, input: Tensor) -> Tensor:
        return kernels.linear(input, self.weight, self.bias)


def activate(x: Tensor, linear: nn.Module, gate: nn.Module | None, activation: Activation) -> Tensor:
    return activation(linear(x)) if gate is None else activation(gate(x)) * linear(x)


class _Stage(nn.Module):
    def __init__(self, inputs: int, outputs: int, activation: Any, dropout: float, **options: Any) -> None:
        super().__init__()
        self.linear = nn.Linear(inputs, outputs, **options)
        self.gate = nn.Linear(inputs, outputs, **options) if is_gated(activation) else None
        self.activation = get_activation(activation)
        self.dropout = Dropout(dropout)

    def forward(self, x: Tensor) -> Tensor:
        return self.dropout(activate(x, self.linear, self.gate, self.activation))


class FeedForwardNetwork(nn.Module):
    """Each stage is linear, then activation (which may be gated), then dropout."""

    def __init__(
        self,
        input_unit: int,
        layers_units: Sequence[int],
        layers_activation: Sequence[str | Activation | None] | None = None,
        layers_dropout_rates: Sequence[float | None] | None = None,
        use_bias: bool = False,
        kernel_initializer: Initializer = "xavier_uniform",
        bias_initializer: Initializer = "zeros",
        output_layer_initializer: Initializer | None = None,
        device: Any = None,
    ) -> None:
        super().__init__()
        checks.positive(input_unit=input_unit, **{f"layers_units[{i}]": n for i, n in enumerate(layers_units)})
        depth = len(layers_units)
        activations, rates = layers_activation or [None] * depth, layers_dropout_rates or [None] * depth
        for name, values in (("layers_activation", activations), ("layers_dropout_rates", rates)):
            if isinstance(values, str) or len(values) != depth:
                raise ArgumentError(name, f"expected a list of {depth}, one for each of layers_units, got {values!r}")
        self.input_unit = input_unit
        self.stages = nn.Sequential()
        for index, inputs in enumerate([input_unit, *layers_units][:depth]):
            stage = _Stage(
                inputs, layers_units[index], activations[index], rates[index] or 0, bias=use_bias, device=device
            )
            last = output_layer_initializer if index == depth - 1 else None
            for linear in filter(None, (stage.linear, stage.gate)):
                initialize(linear.weight, last or kernel_initializer)
                initialize(linear.bias, bias_initializer)
            self.stages.append(stage)

    def forward(self, inputs: Tensor) -> Tensor:
        checks.shape("inputs", inputs, (*inputs.shape[:-1], self.input_unit))
        return self.stages(inputs)
