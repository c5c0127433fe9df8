"""The wrapper around a user's input function, and two helpers for writing one."""

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Sized
from functools import cached_property
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor
from torch.utils import data

from modelzoo.device.torch_internals import tree_map
from modelzoo.errors import InputError, RunError


@runtime_checkable
class RestartableDataLoader(Protocol):
    """A loader whose place can be saved. On a cluster each worker has a state, and these methods join and share them."""

    def state_dict(self) -> Any: ...

    def load_state_dict(self, state_dict: Any, strict: bool = True) -> None: ...

    def aggregate_state_dict(self, worker_states: list[Any]) -> Any: ...

    def deaggregate_state_dict(self, aggregated_state_dict: Any, strict: bool = True) -> Any: ...


class DataLoader:
    """Calls `input_fn` once, when it is first needed, on copies of the arguments. That returns any iterable of batches."""

    def __init__(self, input_fn: Callable[..., Iterable[Any]], *args: Any, **kwargs: Any) -> None:
        if not callable(input_fn):
            raise TypeError("cstorch's DataLoader takes a function that returns a loader, and then its arguments.")
        self._input_fn = input_fn
        self._arguments = copy.deepcopy((args, kwargs))

    @cached_property
    def dataloader(self) -> Any:
        args, kwargs = self._arguments
        loader = self._input_fn(*args, **kwargs)
        if isinstance(loader, data.DataLoader):  # as upstream; workers would also read ahead of a saved state
            vars(loader).update(num_workers=0, persistent_workers=False, prefetch_factor=None)
        return loader

    def __iter__(self) -> Iterator[Any]:
        return iter(self.dataloader)

    def __len__(self) -> int:
        return len(self.dataloader)

    @property
    def is_restartable(self) -> bool:
        return isinstance(self.dataloader, RestartableDataLoader)

    def _restartable(self) -> RestartableDataLoader:
        if not self.is_restartable:
            raise RunError(
                "The loader has no state. Give it state_dict, load_state_dict, aggregate_state_dict and "
                "deaggregate_state_dict."
            )
        return self.dataloader

    def state_dict(self) -> Any:
        loader = self._restartable()
        return loader.aggregate_state_dict([loader.state_dict()])

    def load_state_dict(self, state_dict: Any, strict: bool = True) -> None:
        loader = self._restartable()
        loader.load_state_dict(loader.deaggregate_state_dict(state_dict, strict=strict), strict=strict)


class SyntheticDataset(data.IterableDataset[Any]):
    """Samples from a nest of tensors, which are repeated, and of functions, which are given the sample's number."""

    def __init__(self, sample_spec: Any, num_samples: int | None = None) -> None:
        self._spec, self._count = sample_spec, num_samples

    def __iter__(self) -> Iterator[Any]:
        for number in itertools.islice(itertools.count(), self._count):
            yield tree_map(
                lambda leaf, number=number: leaf.clone() if isinstance(leaf, Tensor) else leaf(number), self._spec
            )

    def __len__(self) -> int:
        if self._count is None:
            raise TypeError("A SyntheticDataset without num_samples has no length.")
        return self._count


class DistributedSampler(data.Sampler[Any]):
    """Indices, or with `batch_size` lists of them. Each pass is shuffled anew, and the first begins at `start_index`."""

    def __init__(
        self,
        data_source: Sized,
        shuffle: bool = True,
        seed: int | None = None,
        start_index: int = 0,
        shard: bool = True,
        batch_size: int | None = None,
        drop_last: bool = True,
        num_samples: int | None = None,
        pad_last: bool = False,
    ) -> None:
        if pad_last:
            raise InputError("DistributedSampler's pad_last is not available in modelzoo. Use drop_last.")
        self._size, self._count = len(data_source), num_samples or len(data_source)
        self._shuffle, self._seed = shuffle, torch.initial_seed() if seed is None else seed
        self._batch_size, self._drop_last = batch_size, drop_last
        self.set_state(start_index)

    def set_state(self, start_index: int) -> None:
        self._epoch, self._start = divmod(start_index, self._count)

    def _batched(self, indices: Any) -> Any:
        return data.BatchSampler(indices, self._batch_size, self._drop_last) if self._batch_size else indices

    def __iter__(self) -> Iterator[Any]:
        order = torch.arange(self._count)
        if self._shuffle:
            order = torch.randperm(
                self._count, generator=torch.Generator().manual_seed((self._seed + self._epoch) % 2**63)
            )
        indices = (order[self._start :] % self._size).tolist()
        self._epoch, self._start = self._epoch + 1, 0
        return iter(self._batched(indices))

    def __len__(self) -> int:
        return len(self._batched(range(self._start, self._count)))
