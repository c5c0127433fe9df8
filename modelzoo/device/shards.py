"""Working on a tensor that may be FSDP's `DTensor`, without importing that class: it takes a second."""

from torch import Tensor


def local_shard(tensor: Tensor) -> Tensor:
    """This rank's part, which shares the tensor's memory."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def gathered(tensor: Tensor) -> Tensor:
    """All of it. Every rank must ask for the same tensors in the same order."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def sharded_like(weight: Tensor, whole: Tensor) -> Tensor:
    """From a tensor of the weight's shape that every rank has, one that is shared out as the weight is."""
    whole = whole.to(weight.device)
    if not (hasattr(weight, "device_mesh") and hasattr(weight, "placements")):
        return whole
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(whole, weight.device_mesh, weight.placements, src_data_rank=None).clone()
