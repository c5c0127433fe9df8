"""The tensors that a model holds, by the names that a graph knows them by."""

from typing import Any

from torch import Tensor, nn

from modelzoo.device.torch_internals import tensor_holders


def tensor_slots(model: nn.Module) -> dict[str, tuple[dict[str, Any], str]]:
    """For each parameter, buffer and plain tensor attribute: the dict that holds it, and its key there."""
    return {
        f"{path}.{key}".lstrip("."): (holder, key)
        for path, module in model.named_modules()
        for holder in tensor_holders(module)
        for key, tensor in holder.items()
        if isinstance(tensor, Tensor)
    }


def named_tensors(model: nn.Module) -> dict[str, Tensor]:
    return {name: holder[key] for name, (holder, key) in tensor_slots(model).items()}
