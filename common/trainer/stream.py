"""Any loader as an endless stream of batches that can stop and resume at exactly the same place.

A map-style `DataLoader` is taken apart and put together again so that skipping costs only indices, and so that the
random numbers drawn for a batch depend on its position alone, not on the worker that makes it.
"""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, get_worker_info

from modelzoo.common.trainer import randomness
from modelzoo.common.trainer.batches import Batch, count_rows, make_nestable, take_rows
from modelzoo.console import log
from modelzoo.device.ranks import Ranks
from modelzoo.errors import InputError, ModelZooError, RunError

_INDEX_BATCHES_AT_ONCE = 256
_ORDER, _CONTENT, _EPOCH = 1, 2, 3  # keep the kinds of draws apart


def length_of(loader: Any) -> int | None:
    try:
        return len(loader)
    except TypeError:
        return None


def _set_epoch(epoch: int, *targets: Any) -> None:
    for target in targets:
        if hasattr(target, "set_epoch"):
            target.set_epoch(epoch)


def _start_worker(users: Callable[[int], None] | None, worker: int) -> None:
    """Leave signals meant for the job to the trainer, which saves first and then ends its workers itself."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if hasattr(signal, "sigwaitinfo"):
        parent = os.getppid()
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM, signal.SIGUSR1])

        def obey_parent_only() -> None:
            while signal.sigwaitinfo([signal.SIGTERM]).si_pid != parent:
                pass
            os._exit(0)

        threading.Thread(target=obey_parent_only, daemon=True).start()
    info: Any = get_worker_info()
    if isinstance(info.dataset, _Fetcher):  # the user's code looks for its own dataset here
        object.__setattr__(info, "dataset", info.dataset.dataset)
    if users:
        users(worker)


def _unchanged(item: Any) -> Any:
    return item


class _Fetcher(Dataset[Any]):
    """Makes one whole batch for each request."""

    def __init__(self, loader: DataLoader[Any], seed: int) -> None:
        self.dataset, self.collate, self.seed = loader.dataset, loader.collate_fn, seed
        self.batched = loader.batch_sampler is not None
        self.epoch: int | None = None
        self.generators = randomness.generators_in(self.dataset, self.collate)

    def __getitem__(self, request: Any) -> Any:
        epoch, offset, indices, rows, samples = request
        if epoch != self.epoch:
            with randomness.seeded(self.seed, _EPOCH, epoch, also=self.generators):
                _set_epoch(epoch, self.dataset)
            self.epoch = epoch
        try:
            if getattr(self.dataset, "seeds_itself", False):
                return self._fetch(indices), rows, samples
            with randomness.seeded(self.seed, _CONTENT, epoch, offset, also=self.generators):
                return self._fetch(indices), rows, samples
        except ModelZooError as error:  # returned, since torch would bury its message in a worker's traceback
            return error

    def _fetch(self, indices: Any) -> Any:
        if not self.batched:
            return self.collate(self.dataset[indices])
        many = getattr(self.dataset, "__getitems__", None)
        return self.collate(many(indices) if many else [self.dataset[index] for index in indices])


class _Requests:
    def __init__(self, make: Callable[[], Iterator[Any]]) -> None:
        self.make = make

    def __iter__(self) -> Iterator[Any]:
        return self.make()


class BatchStream:
    """A loader's batches, with a position that can be saved. `next` goes on across epochs; `one_pass` ends with one.

    A map-style `DataLoader` is read by index: the position is the epoch and the samples taken from it, and the random
    draws for a batch are seeded from that position. Any other loader is read as it comes. Its position is its own
    `state_dict` if it has one; otherwise a resume reads the epoch again up to the place. Under several ranks each
    takes its share of every batch's rows.
    """

    def __init__(
        self, loader: Any, seed: int, ranks: Ranks, epoch_batches: int | None = None, pin: bool = False
    ) -> None:
        if not hasattr(loader, "__iter__"):
            raise InputError(
                f"A data function must return a DataLoader or another iterable, not {type(loader).__name__}."
            )
        self.loader, self.seed, self.ranks, self.epoch_batches = loader, seed, ranks, epoch_batches
        self.epoch = self.batches = self.samples = 0  # the last two count within the epoch
        plain = type(loader) is DataLoader
        self._indexed = plain and not isinstance(loader.dataset, IterableDataset)
        holders = [loader, *([loader.dataset] if plain and not self._indexed and not loader.num_workers else [])]
        self._stateful = next((holder for holder in holders if hasattr(holder, "load_state_dict")), None)
        self._rebuilt = self._rebuild(loader, pin) if plain else loader
        ordering = (loader.generator, loader.sampler, loader.batch_sampler) if self._indexed else (loader,)
        self._generators = randomness.generators_in(*ordering)
        self._generators_at_epoch = randomness.get_states(self._generators)
        self._current: Iterator[Batch] | None = None
        self._peeked: tuple[Batch, dict[str, Any]] | None = None

    def _rebuild(self, loader: DataLoader[Any], pin: bool) -> DataLoader[Any]:
        options: dict[str, Any] = {
            name: getattr(loader, name)
            for name in ("num_workers", "timeout", "multiprocessing_context", "prefetch_factor")
        }
        options |= {
            "pin_memory": pin and loader.num_workers > 0,
            "worker_init_fn": partial(_start_worker, loader.worker_init_fn),
        }
        if not self._indexed:  # new workers for each epoch, so that their seeds follow from the epoch
            batching: dict[str, Any] = {"batch_size": loader.batch_size, "drop_last": loader.drop_last}
            return DataLoader(loader.dataset, collate_fn=loader.collate_fn, **batching, **options)
        return DataLoader(
            _Fetcher(loader, self.seed),
            batch_size=None,
            sampler=_Requests(self._requests),
            collate_fn=_unchanged,
            generator=torch.Generator().manual_seed(self.seed),
            persistent_workers=loader.persistent_workers,
            **options,
        )

    def _requests(self) -> Iterator[Any]:
        """What is left of this epoch's batches. Workers read ahead, so each request carries its own position."""
        loader, epoch, done = self.loader, self.epoch, self.samples
        batched = loader.batch_sampler is not None
        sampler = loader.batch_sampler if batched else loader.sampler
        _set_epoch(epoch, loader.sampler, loader.batch_sampler)
        seeks = hasattr(sampler, "starting_at")
        offset = done if seeks else 0
        for indices in sampler.starting_at(done) if seeks else self._draw_order(sampler, epoch):
            size = len(indices) if batched else 1
            if (offset := offset + size) <= done:
                continue
            if not batched:
                yield epoch, offset - 1, indices, None, 1
                continue
            share = self.ranks.share(size)
            mine = indices if self.ranks.size == 1 else indices[share]
            yield epoch, offset - size + share.start, mine if len(mine) else indices[:1], len(mine), size

    def _draw_order(self, sampler: Any, epoch: int) -> Iterator[Any]:
        if self.loader.generator is not None:  # torch draws its workers' seed first; this keeps the order it gives
            torch.empty((), dtype=torch.int64).random_(generator=self.loader.generator)
        iterator, chunk = None, 0
        while True:
            with randomness.seeded(self.seed, _ORDER, epoch, chunk):
                iterator = iterator or iter(sampler)
                drawn = list(islice(iterator, _INDEX_BATCHES_AT_ONCE))
            if not drawn:
                return
            yield from drawn
            chunk += 1

    def _own_rows(self, data: Any) -> Batch:
        whole = Batch(data, count_rows(data))
        return take_rows(whole, self.ranks.share(whole.rows))

    def _indexed_batches(self) -> Iterator[Batch]:
        loader = self._rebuilt
        direct = not loader.num_workers  # then torch's iterator would only add its overhead
        for fetched in map(loader.dataset.__getitem__, self._requests()) if direct else loader:
            if isinstance(fetched, ModelZooError):
                raise fetched
            data, rows, samples = fetched
            self.samples += samples
            make_nestable(data)
            yield self._own_rows(data) if rows is None else Batch(data, rows)

    def _iterated_batches(self) -> Iterator[Batch]:
        replayed = 0 if self._stateful else self.batches
        if replayed:
            log.info("The loader has no state_dict, so %d batches are read again to find the place.", replayed)
        _set_epoch(
            self.epoch, self.loader, getattr(self.loader, "dataset", None), getattr(self.loader, "sampler", None)
        )
        with randomness.seeded(self.seed, _ORDER, self.epoch):
            iterator = iter(self._rebuilt)
        index, end = self.batches - replayed, object()
        while True:
            with randomness.seeded(self.seed, _CONTENT, self.epoch, index):
                data = next(iterator, end)
            if data is end:
                return
            if (index := index + 1) > replayed:
                yield self._own_rows(data)

    def one_pass(self) -> Iterator[Batch]:
        left = None if self.epoch_batches is None else max(0, self.epoch_batches - self.batches)
        for batch in islice(self._indexed_batches() if self._indexed else self._iterated_batches(), left):
            self.batches += 1
            yield batch

    def next(self) -> Batch:
        if self._peeked:
            batch, self._peeked = self._peeked[0], None
            return batch
        while True:
            self._current = self._current or self.one_pass()
            if (found := next(self._current, None)) is not None:
                return found
            if not self.batches:
                raise InputError(
                    "The training loader gives no batches. The data may be smaller than one batch (see batch_size and "
                    "drop_last), or be a generator that has run out."
                )
            self.epoch, self.batches, self.samples, self._current = self.epoch + 1, 0, 0, None
            if self.epoch_batches is not None and self._indexed:  # how far workers had read ahead must not matter
                randomness.seed(self._generators, self.seed, _ORDER, self.epoch)
            self._generators_at_epoch = randomness.get_states(self._generators)

    def peek(self) -> Batch:
        if not self._peeked:
            state = self.state_dict()
            self._peeked = self.next(), state
        return self._peeked[0]

    def state_dict(self) -> dict[str, Any]:
        if self._peeked:
            return self._peeked[1]
        own = self._stateful.state_dict() if self._stateful else None
        position = {"epoch": self.epoch, "batches": self.batches, "samples": self.samples}
        generators = randomness.get_states(self._generators) if self._stateful else self._generators_at_epoch
        return position | {"generators": generators, "loader": own}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.epoch, self.batches, self.samples = state["epoch"], state["batches"], state["samples"]
        self._generators_at_epoch = state["generators"]
        randomness.set_states(self._generators, state["generators"])
        if self._stateful and state["loader"] is not None:
            self._stateful.load_state_dict(state["loader"])

    def close(self) -> None:
        """End the workers."""
        self._current = self._rebuilt = None


def dead_worker(error: BaseException) -> RunError | None:
    """torch raises this wherever the main thread happens to be."""
    if not str(error).startswith("DataLoader worker"):
        return None
    return RunError(
        f"A data loader's worker died: {str(error).splitlines()[0].strip()} If memory ran out, lower num_workers. "
        "The same command carries on from the last checkpoint."
    )


def undo_sharding(loader: Any) -> None:
    """The stream shares each batch among the ranks itself; on top of a `DistributedSampler` that would lose samples."""
    sampler = getattr(getattr(loader, "batch_sampler", None), "sampler", getattr(loader, "sampler", None))
    if isinstance(sampler, DistributedSampler) and sampler.num_replicas > 1:
        log.warning("The loader's DistributedSampler now covers all ranks, and its batch size is that of all together.")
        sampler.num_replicas, sampler.rank = 1, 0
        sampler.num_samples = sampler.total_size = len(sampler.dataset)  # type: ignore[arg-type]


def short_last_batch(loader: Any) -> int | None:
    """The rows of a last batch that is smaller than the rest, where that can be known without reading the data."""
    sampler = getattr(loader, "batch_sampler", None)
    size, samples = getattr(sampler, "batch_size", None), length_of(getattr(loader, "sampler", None))
    if not size or not samples or getattr(sampler, "drop_last", True) or samples < size:
        return None
    return samples % size or None
