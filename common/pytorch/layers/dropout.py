"""Dropout on the device core's kernel."""

from torch import Tensor, nn

from modelzoo.device import kernels


class Dropout(nn.Dropout):
    """`nn.Dropout`, several times faster on a CPU. There it draws other random numbers, and never works in place."""

    def forward(self, input: Tensor) -> Tensor:
        return kernels.dropout(input, self.p, self.training)
