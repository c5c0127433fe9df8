"""Input workers: the chief sends each the training pipeline, and takes a batch from each in turn.

`input_split` shares out the pipeline, and `input_link` makes the connections.
"""

import itertools
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

from modelzoo.console import log
from modelzoo.errors import RunError
from modelzoo.estimator import input_link, input_split
from modelzoo.estimator.config import CSRunConfig
from modelzoo.estimator.framework import tf, v1
from modelzoo.estimator.input_link import Kind, Link, Lobby

JOIN_SECONDS = 300
HEARTBEAT_SECONDS = 0.5
PREFETCH_BATCHES = 2

_failures: list[RunError] = []  # those raised inside TensorFlow, which keeps only their text


def workers_of(config: CSRunConfig) -> list[str]:
    """The input workers' addresses. Only their hosts matter, since workers do not listen."""
    return config.cluster_spec.as_dict().get("worker", [])


def from_workers(config: CSRunConfig) -> Callable[[Any], Any]:
    """On the chief: a transformation that moves a dataset's work to the workers, if there are any.

    Run the result inside `worker_errors`. Its iterator cannot be serialized, and starting one ends the one before.
    """
    workers = workers_of(config)
    if not workers:
        return lambda dataset: dataset
    return _chief(config.cluster_spec.task_address("chief", 0), tuple(workers)).distribute


@contextmanager
def worker_errors() -> Iterator[None]:
    """Raise a worker's failure as its `RunError`. `session.run` alone reports it as an `UnknownError`."""
    try:
        yield
    except tf.errors.OpError as error:
        for failure in reversed(_failures):
            if str(failure) in error.message:
                raise failure from None
        raise


def serve_input(config: CSRunConfig) -> None:
    """On a worker: prepare batches until the chief's process ends."""
    if config.task_type != "worker":
        log.info("This task is of type %s, so it has no part in training.", config.task_type)
        return
    _serve(config.cluster_spec.task_address("chief", 0), tuple(workers_of(config)), config.task_id)


class _Pass:
    """The chief's iterator over the workers' encoded elements.

    It is not a plain generator, because one that has raised an error then looks like the end of the data.
    """

    def __init__(self, lobby: Lobby, pipeline: bytes) -> None:
        self._lobby = lobby
        self._links: list[Link] = []
        self._elements = self._read(pipeline)
        self._failure: RunError | None = None

    def __iter__(self) -> "_Pass":
        return self

    def __next__(self) -> bytes:
        if self._failure is None:
            try:
                return next(self._elements)
            except RunError as error:
                self._failure = error
                _failures.append(error)
                self.release_workers()
        raise self._failure

    def release_workers(self) -> None:
        for link in self._links:
            link.hang_up()

    def _read(self, pipeline: bytes) -> Iterator[bytes]:
        self._links = self._lobby.take()
        for index, link in enumerate(self._links):
            with self._talking_to(index):
                link.send(Kind.PIPELINE, pipeline)

        workers = len(self._links)
        while True:
            for position in itertools.count():
                index = position % workers
                kind, body = self._receive(index)
                if kind != Kind.ELEMENT:
                    break
                yield body
            # All workers run the same head, so when one has no more, neither should any other.
            if any(self._receive(other)[0] != kind for other in range(workers) if other != index):
                raise RunError(
                    "The input workers found different amounts of data. Give every node the same files, at the same paths."
                )
            if kind == Kind.END_OF_DATA or position == 0:  # as in TensorFlow, repeating nothing ends at once
                self.release_workers()
                return

    def _receive(self, index: int) -> tuple[int, bytes]:
        with self._talking_to(index):
            kind, body = self._links[index].receive()
        if kind == Kind.ERROR:
            raise RunError(
                f"The pipeline failed on {self._name(index)}: {body.decode(errors='replace')}\n"
                "Check input_fn, and that its files are on that node too."
            )
        return kind, body

    @contextmanager
    def _talking_to(self, index: int) -> Iterator[None]:
        try:
            yield
        except (OSError, EOFError) as error:
            silent = isinstance(error, BlockingIOError)
            problem = f"was silent for {input_link.SILENCE_SECONDS} seconds" if silent else "was cut"
            raise RunError(
                f"The connection to {self._name(index)} {problem}. Look at that task's log, then start the job again."
            ) from error

    def _name(self, index: int) -> str:
        return f"input worker {index} ({self._lobby.workers[index]})"


class _Chief:
    """The chief's side of the service, which gives the workers one pipeline at a time."""

    def __init__(self, lobby: Lobby) -> None:
        self._lobby = lobby
        self._current: _Pass | None = None

    def distribute(self, dataset: Any) -> Any:
        try:
            pipeline = input_split.worker_graph(dataset, len(self._lobby.workers))
        except input_split.CannotShare as reason:
            log.warning("The input pipeline runs on the chief and the workers stay idle, because %s.", reason)
            return dataset
        # A generator's dataset refuses to be serialized, so no checkpoint can record a wrong position.
        encoded = tf.data.Dataset.from_generator(
            lambda: self._start(pipeline), output_signature=tf.TensorSpec([], tf.string)
        )
        return input_split.decode(encoded, like=dataset).prefetch(PREFETCH_BATCHES)

    def _start(self, pipeline: bytes) -> _Pass:
        if self._current is not None:
            self._current.release_workers()
        self._current = _Pass(self._lobby, pipeline)
        return self._current


@cache
def _chief(address: str, workers: tuple[str, ...]) -> _Chief:
    """It lasts as long as the chief's process, so that the workers serve every call of `train`."""
    lobby = Lobby(address, list(workers))
    lobby.wait(JOIN_SECONDS)
    log.info("%d input workers have joined.", len(workers))
    return _Chief(lobby)


@cache
def _serve(chief: str, workers: tuple[str, ...], index: int) -> None:
    """Cached, so that once the chief has ended, the script's later calls of `train` return at once."""
    endpoint = input_link.chief_endpoint(chief, list(workers))
    deadline = time.monotonic() + JOIN_SECONDS
    while (link := input_link.join(endpoint, index)) is None:
        if time.monotonic() > deadline:
            raise RunError(f"The chief did not answer at {chief} within {JOIN_SECONDS} seconds. Look at its log.")
        time.sleep(input_link.RETRY_SECONDS)

    log.info("Preparing input for the chief at %s.", chief)
    while link is not None:
        with suppress(OSError, EOFError):  # the chief has hung up
            _serve_pipeline(link, index)
        link.hang_up()
        link = input_link.join(endpoint, index)


def _serve_pipeline(link: Link, index: int) -> None:
    """Wait for a pipeline and send this worker's share of it. Return when the chief hangs up."""
    _, pipeline = link.receive()
    threading.Thread(target=_send_heartbeats, args=(link,), daemon=True).start()
    with v1.Session(graph=tf.Graph(), config=v1.ConfigProto(device_count={"GPU": 0})) as session:
        watcher = threading.Thread(target=_cancel_on_hang_up, args=(link, session), daemon=True)
        watcher.start()
        try:
            input_split.import_worker_graph(pipeline, index)
            _send_share(link, session, index)
        except (tf.errors.OpError, ValueError, RuntimeError) as error:
            if not link.connection.poll():  # otherwise the error is only that the watcher closed the session
                reason = f"{type(error).__name__}: {getattr(error, 'message', error)!s:.1000}"
                log.warning("The input pipeline failed: %s", reason)
                link.send(Kind.ERROR, reason.encode(errors="replace"))
        watcher.join()


def _send_share(link: Link, session: Any, index: int) -> None:
    session.run(input_split.INIT_TABLES)
    session.run(input_split.INIT_ITERATOR, {input_split.WORKER_INDEX: index})
    next_element = session.make_callable(input_split.NEXT_ELEMENT)
    with suppress(tf.errors.OutOfRangeError):
        while True:
            element = next_element()
            link.send(Kind.ELEMENT if element else Kind.END_OF_EPOCH, element)
    link.send(Kind.END_OF_DATA)


def _send_heartbeats(link: Link) -> None:
    """Let the chief tell a slow worker from a frozen one. This ends when the link does."""
    with suppress(OSError):
        while True:
            time.sleep(HEARTBEAT_SECONDS)
            link.send(Kind.HEARTBEAT)


def _cancel_on_hang_up(link: Link, session: Any) -> None:
    """Wake the threads that are sending or computing. This one never sends, since a full link would block it too."""
    link.connection.poll(None)  # the chief sends nothing after the pipeline, so only the link's end can be read
    link.hang_up()
    session.close()
