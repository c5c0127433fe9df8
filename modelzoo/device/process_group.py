"""The ranks that torchrun has started."""

import itertools
import secrets
import time
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from modelzoo.device.ranks import Ranks
from modelzoo.errors import InputError, RunError

_JOIN_SECONDS = 600


class Group(Ranks):
    """Counts, metrics and stop requests go over gloo on the CPU, so that they never wait for a GPU."""

    def __init__(self, host: torch.device) -> None:
        self._ours = not dist.is_initialized()
        if self._ours:
            try:
                store, rank, size = next(dist.rendezvous("env://"))
            except ValueError as error:
                raise InputError(
                    f"WORLD_SIZE is set, but not by torchrun ({error}). Use torchrun, or unset it."
                ) from error
            backend = "cpu:gloo,cuda:nccl" if host.type == "cuda" else "gloo"
            dist.init_process_group(backend, store=_fresh(store, rank, size), rank=rank, world_size=size)
        self.rank, self.size = dist.get_rank(), dist.get_world_size()

    def sum(self, tensor: Tensor) -> Tensor:
        total = tensor.detach().to("cpu", copy=True)
        dist.all_reduce(total)
        return total.to(tensor.device)

    def gather(self, data: bytes) -> list[bytes]:
        lengths = torch.zeros(self.size, dtype=torch.int64)
        lengths[self.rank] = len(data)
        ends = [0, *self.sum(lengths).cumsum(0).tolist()]
        if not ends[-1]:
            return [b""] * self.size
        joined = torch.zeros(ends[-1], dtype=torch.uint8)
        joined[ends[self.rank] : ends[self.rank + 1]] = torch.tensor(list(data), dtype=torch.uint8)
        whole = self.sum(joined).numpy().tobytes()
        return [whole[start:end] for start, end in itertools.pairwise(ends)]

    def close(self) -> None:
        if self._ours and dist.is_initialized():
            dist.destroy_process_group()


def _fresh(store: Any, rank: int, size: int) -> Any:
    """torchrun keeps its store across a restart, with the dead ranks' addresses in it, so agree on new key names."""
    if rank:
        prefix = store.get(f"modelzoo/reply/{store.add('modelzoo/asked', 1)}").decode()
        store.add(f"{prefix}/joined", 1)
        return dist.PrefixStore(prefix, store)
    prefix, answered, deadline = secrets.token_hex(8), 0, time.monotonic() + _JOIN_SECONDS
    while store.add(f"{prefix}/joined", 0) < size - 1:
        if time.monotonic() > deadline:
            raise RunError(
                f"Not all {size} ranks joined within {_JOIN_SECONDS} seconds. Look at the other nodes' logs."
            )
        while answered < store.add("modelzoo/asked", 0):
            store.set(f"modelzoo/reply/{(answered := answered + 1)}", prefix)
        time.sleep(0.01)
    return dist.PrefixStore(prefix, store)
