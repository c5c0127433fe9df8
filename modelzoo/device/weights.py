"""Reading and writing weights and optimizer state as whole tensors, wherever a device keeps them."""

from contextlib import AbstractContextManager, nullcontext

from torch import Tensor

from modelzoo.device.store import Store
from modelzoo.device.transforms import Site


class Weights:
    """Access for checkpoints and optimizers. This base class is for whole tensors in the memory of a CPU or GPU."""

    def read(self, tensor: Tensor) -> Tensor:
        """The whole value of a weight or of optimizer state, on the CPU."""
        return tensor.detach().cpu()

    def write(self, tensor: Tensor, value: Tensor) -> None:
        """Set a weight from its whole value."""
        tensor.detach().copy_(value)

    def place(self, value: Tensor, weight: Tensor) -> Tensor:
        """Put a whole tensor of optimizer state where the state of `weight` is kept."""
        return value.to(weight.device)

    def placing(self) -> AbstractContextManager[None]:
        """Inside, tensors made in the likeness of a weight, as an optimizer's are, go where the weights are kept."""
        return nullcontext()

    def put_away(self, site: Site) -> None:
        """A transform has finished with this weight, and may have given it new state."""


class StoredWeights(Weights):
    """The emulator's weights, which leave memory again after each access if the store is on disk."""

    def __init__(self, store: Store) -> None:
        self.store = store

    def read(self, tensor: Tensor) -> Tensor:
        value = tensor.detach().clone() if self.store.on_disk else tensor.detach()
        self.store.release(tensor)
        return value

    def write(self, tensor: Tensor, value: Tensor) -> None:
        super().write(tensor, value)
        self.store.release(tensor)

    def place(self, value: Tensor, weight: Tensor) -> Tensor:
        return self.store.keep(value)

    def placing(self) -> AbstractContextManager[None]:
        return self.store.placing()

    def put_away(self, site: Site) -> None:
        self.store.put_away(site.state)
        self.store.release(site.weight, *site.optimizer_state.values())
