"""Working on a tensor that may be FSDP's `DTensor`, without importing that class: it takes a second."""

from torch import Tensor


def local_shard(tensor: Tensor) -> Tensor:
    """This rank's part, which shares the tensor's memory."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def first_own_row(tensor: Tensor) -> int | None:
    """Where this rank's shard starts, for a tensor that is sharded by rows. The last ranks may have fewer, or none."""
    if not (hasattr(tensor, "device_mesh") and hasattr(tensor, "placements") and tensor.placements[0].is_shard(0)):
        return None
    rows_each = -(-len(tensor) // tensor.device_mesh.size())
    return min(tensor.device_mesh.get_local_rank() * rows_each, len(tensor))


def is_whole(tensor: Tensor) -> bool:
    """Whether every rank has all of it."""
    return all(placement.is_replicate() for placement in getattr(tensor, "placements", ()))


def gathered(tensor: Tensor) -> Tensor:
    """All of it. Every rank must ask for the same tensors in the same order."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def sharded_like(weight: Tensor, whole: Tensor) -> Tensor:
    """From a tensor of the weight's shape that every rank has, one that is shared out as the weight is."""
    if not (hasattr(weight, "device_mesh") and hasattr(weight, "placements")):
        return whole.to(weight.device)
    from torch.distributed.tensor import DTensor, distribute_tensor

    if (start := first_own_row(weight)) is None:
        whole = whole.to(weight.device)
        return distribute_tensor(whole, weight.device_mesh, weight.placements, src_data_rank=None).clone()
    own = whole[start : start + len(local_shard(weight))].contiguous().to(weight.device, copy=True)
    return DTensor.from_local(own, weight.device_mesh, weight.placements, shape=weight.shape, stride=weight.stride())
