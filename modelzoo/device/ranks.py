"""The processes that share a run. This base class is a run with one."""

import torch
from torch import Tensor


class Ranks:
    """This process's place among the run's, and the collectives on small host values. Every rank must make each call."""

    rank = 0
    size = 1

    @property
    def leads(self) -> bool:
        """Whether this process logs and writes files."""
        return self.rank == 0

    def sum(self, tensor: Tensor) -> Tensor:
        return tensor

    def gather(self, data: bytes) -> list[bytes]:
        return [data]

    def rows(self, own: Tensor) -> Tensor:
        """Each rank's tensor, all of one shape, stacked by a single all-reduce."""
        table = own.new_zeros(self.size, *own.shape)
        table[self.rank] = own
        return self.sum(table)

    def max(self, number: int) -> int:
        return number if self.size == 1 else int(self.rows(torch.tensor(number)).max())

    def min(self, number: int) -> int:
        return -self.max(-number)

    def wait(self) -> None:
        """Until every rank is here."""
        self.max(0)

    def share(self, rows: int) -> slice:
        """This rank's rows of a global batch; it may have none."""
        each, extra = divmod(rows, self.size)
        start = self.rank * each + min(self.rank, extra)
        return slice(start, start + each + (self.rank < extra))
