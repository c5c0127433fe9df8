"""Encoding chunks in this process, in local workers or on a Dask cluster. Results always come back in order."""

import math
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager, suppress
from typing import Any

from modelzoo.data_preprocessing.spool import Encoded
from modelzoo.data_preprocessing.tasks.base import Task
from modelzoo.errors import InputError, RunError, import_extra
from modelzoo.process import usable_cores

Encoder = Callable[[Iterable[list[Any]]], Iterator[Encoded]]

CHUNKS_PER_WORKER = 3  # submitted ahead
SECONDS_BETWEEN_COUNTS = 1.0  # of a Dask cluster's workers
MAX_PROCESSES = 1024

_tasks: dict[str, Task] = {}  # in a worker: the job it serves


def _start_worker(task: Task, parent: int) -> None:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    _tasks["local"] = task

    def end_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()


def _encode_local(chunk: list[Any]) -> Encoded:
    return _tasks["local"].encode_chunk(chunk)


def _in_order(
    submit: Callable[[list[Any]], Any], chunks: Iterable[list[Any]], ahead: Callable[[], int]
) -> Iterator[Encoded]:
    pending: deque[Any] = deque()
    for chunk in chunks:
        pending.append(submit(chunk))
        while len(pending) > ahead():
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()


@contextmanager
def encoder(task: Task, input_bytes: int) -> Iterator[Encoder]:
    options = task.options
    processes = options.processes or (usable_cores() if input_bytes > 1 << 20 else 1)
    if processes > MAX_PROCESSES:
        raise InputError(
            f"--processes is {processes:,}, and the limit is {MAX_PROCESSES:,}. Leave it out for one per core."
        )
    if options.scheduler:
        with _dask_encoder(task, options.scheduler) as encode:
            yield encode
    elif processes == 1:
        yield lambda chunks: map(task.encode_chunk, chunks)
    else:
        # A fork starts at once, but is safe only where no library has started threads.
        forks = sys.platform == "linux" and threading.active_count() == 1 and "torch" not in sys.modules
        context = multiprocessing.get_context("fork" if forks else "spawn")
        pool = ProcessPoolExecutor(processes, context, _start_worker, (task, os.getpid()))
        try:
            pool.submit(int).result()
            yield lambda chunks: _in_order(
                lambda chunk: pool.submit(_encode_local, chunk), chunks, lambda: CHUNKS_PER_WORKER * processes
            )
        except BrokenProcessPool as error:
            raise RunError("A worker process died, perhaps for lack of memory. The same command carries on.") from error
        finally:
            pool.shutdown(cancel_futures=True)


def _encode_remote(job: str, pickled_task: bytes, chunk: list[Any]) -> Encoded:
    import pickle  # a Dask cluster trusts its client, and pickles everything anyway

    key = f"{job}/{threading.get_ident()}"
    if key not in _tasks:
        for stale in [other for other in _tasks if not other.startswith(job)]:
            _tasks.pop(stale, None)
        _tasks[key] = pickle.loads(pickled_task)
    return _tasks[key].encode_chunk(chunk)


@contextmanager
def _dask_encoder(task: Task, address: str) -> Iterator[Encoder]:
    import pickle
    import uuid
    from concurrent.futures import CancelledError

    distributed = import_extra("distributed", "--scheduler", '"dask[distributed]"')
    try:
        client = distributed.Client(address, timeout=10, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"No Dask scheduler answers at {address}. Start one with `dask scheduler`.") from error
    job = uuid.uuid4().hex

    class Result:
        def __init__(self, chunk: list[Any]) -> None:
            # A task's result, unlike scattered data, is computed again if its worker is lost.
            self.future = client.submit(_encode_remote, job, shared, _Opaque(chunk), pure=False)

        def result(self) -> Encoded:
            while True:
                try:
                    return self.future.result(timeout=5)
                except TimeoutError:
                    client.wait_for_workers(1, timeout=60)

    try:
        client.wait_for_workers(1, timeout=60)
        shared = client.submit(bytes, pickle.dumps(task), pure=False)
        yield lambda chunks: _in_order(Result, chunks, _Lookahead(client))
    except (TimeoutError, CancelledError, ConnectionError, distributed.KilledWorker) as error:
        raise RunError(
            f"The Dask cluster at {address} has no workers, or was lost. The same command carries on."
        ) from error
    finally:
        client.close()


class _Lookahead:
    """How many chunks to keep submitted. The cluster is counted again now and then, since workers may join late."""

    def __init__(self, client: Any) -> None:
        self._client = client
        self._threads, self._counted_at = 0, -math.inf

    def __call__(self) -> int:
        if time.monotonic() - self._counted_at >= SECONDS_BETWEEN_COUNTS:
            with suppress(OSError):  # a lost scheduler is reported by the next result
                self._threads = sum(self._client.nthreads().values())
            self._counted_at = time.monotonic()
        return CHUNKS_PER_WORKER * max(2, self._threads)


class _Opaque:
    """Keeps Dask from searching a chunk's records for tasks."""

    def __init__(self, records: list[Any]) -> None:
        self.records = records

    def __iter__(self) -> Iterator[Any]:
        return iter(self.records)
