"""Input workers, through the `tf.data` service: the chief hands out the source's elements, each to one worker."""

import socket
import time
from collections.abc import Callable
from functools import cache
from typing import Any

from modelzoo.console import log
from modelzoo.errors import RunError
from modelzoo.estimator.config import CSRunConfig
from modelzoo.estimator.framework import tf

JOIN_SECONDS = 300
service = tf.data.experimental.service


def workers_of(config: CSRunConfig) -> list[str]:
    return config.cluster_spec.as_dict().get("worker", [])


def _port(address: str) -> int:
    return int(address.rpartition(":")[2])


def _wait_until(happened: Callable[[], bool], failure: str) -> None:
    deadline = time.monotonic() + JOIN_SECONDS
    while not happened():
        if time.monotonic() > deadline:
            raise RunError(f"{failure} within {JOIN_SECONDS} seconds. Look at the other tasks' logs.")
        time.sleep(0.2)


@cache
def _dispatcher(address: str, workers: int) -> Any:
    """It lasts as long as the chief's process, so that the workers serve every call of `train`."""
    try:
        dispatcher = service.DispatchServer(service.DispatcherConfig(port=_port(address)))
    except tf.errors.OpError as error:
        raise RunError(
            f"The chief cannot listen on {address}. Give CSSlurmClusterResolver another port_base."
        ) from error
    _wait_until(lambda: dispatcher._num_workers() >= workers, f"Not all {workers} input workers joined")
    log.info("%d input workers have joined.", workers)
    return dispatcher


def from_workers(config: CSRunConfig) -> Callable[[Any], Any]:
    """On the chief: a transformation that moves a dataset's work to the workers, if there are any."""
    if not (workers := workers_of(config)):
        return lambda dataset: dataset
    dispatcher = _dispatcher(config.cluster_spec.task_address("chief", 0), len(workers))
    return service.distribute(service.ShardingPolicy.DYNAMIC, dispatcher.target, compression=None)


@cache
def _serve(chief: str, own: str) -> None:
    def chief_listens() -> bool:
        try:
            socket.create_connection((chief.rpartition(":")[0], _port(chief)), timeout=30).close()
        except OSError:
            return False
        return True

    _wait_until(chief_listens, f"The chief did not answer at {chief}")
    worker = service.WorkerServer(
        service.WorkerConfig(chief, worker_address=own, port=_port(own), dispatcher_timeout_ms=5000)
    )
    log.info("Preparing input for the chief at %s.", chief)
    while chief_listens():
        time.sleep(0.5)
    worker._stop()


def serve_input(config: CSRunConfig) -> None:
    """On a worker: prepare batches until the chief's process ends."""
    _serve(
        config.cluster_spec.task_address("chief", 0), config.cluster_spec.task_address(config.task_type, config.task_id)
    )
