"""A job's own process. Whatever its requests do there, a crash included, ends that job and not the server."""

import multiprocessing
import multiprocessing.forkserver
import os
import resource
import signal
import threading
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection as Pipe
from pathlib import Path

import torch
from torch.optim import Optimizer

from modelzoo.console import log
from modelzoo.device.emulator.remote import wire
from modelzoo.device.emulator.remote.session import ClientSession
from modelzoo.device.kernels import fast_products
from modelzoo.device.store import DiskStore, Store
from modelzoo.device.torch_internals import DYNAMO
from modelzoo.device.transforms import TRANSFORMS, UpdateTransform
from modelzoo.memory import gigabytes, is_out_of_memory, limit_memory
from modelzoo.process import keep_freed_memory

# The server cannot fork safely, since gRPC has threads, and a new interpreter would take seconds to import torch.
_PROCESSES = multiprocessing.get_context("forkserver")


@dataclass(frozen=True)
class JobSettings:
    """What the server gives every job."""

    optimizers: list[type[Optimizer]]
    transforms: dict[str, type[UpdateTransform]]
    device: torch.device
    weight_store: Path | None
    memory_bytes: int


def start_fork_server() -> None:
    """Start the process that jobs are forked from. It does their slow imports once, and ends with the server."""
    _PROCESSES.set_forkserver_preload([__name__, DYNAMO])
    multiprocessing.forkserver.ensure_running()


class Job:
    """The server's handle on a job's process. Frames pass through it unread, so they cost the server no memory."""

    def __init__(self, settings: JobSettings, opening: wire.Message, requests: Iterator[bytes]) -> None:
        their_requests, request_pipe = _PROCESSES.Pipe(duplex=False)
        self._answers, their_answers = _PROCESSES.Pipe(duplex=False)
        with their_requests, their_answers:  # closed here, so that the job's death is the end of both pipes
            arguments = (settings, opening, their_requests, their_answers)
            self._process = _PROCESSES.Process(target=_run_job, args=arguments, daemon=True)
            self._process.start()
        self._was_killed = False
        threading.Thread(target=_forward, args=(requests, request_pipe), daemon=True).start()

    def answers(self) -> Iterator[bytes]:
        """The frames for the client, until the job ends."""
        return _frames_from(self._answers)

    def cause_of_death(self) -> str | None:
        """Wait for the process to end. Gives None if it ended in order, or was killed by the server."""
        self._process.join()
        status = self._process.exitcode
        if not status or self._was_killed:
            return None
        if status == -signal.SIGKILL:
            return (
                "Its process was killed, which the system does when memory runs out. Set train_input.micro_batch_size, "
                "or start the server with --weight_store."
            )
        how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        return (
            f"Its process crashed ({how}). An index that is out of range can do that: check the ids and labels in the "
            "data, and the indices that the model computes."
        )

    def kill(self) -> None:
        """Any thread may call this, also after the job has ended."""
        self._was_killed = True
        self._process.kill()

    def close(self) -> None:
        self.kill()
        self._process.join()
        self._answers.close()


def _forward(requests: Iterator[bytes], pipe: Pipe) -> None:
    # An error means that the client or the job has gone, and the thread that reads the answers notices either.
    with pipe, suppress(Exception):
        for frame in requests:
            pipe.send_bytes(frame)


def _frames_from(pipe: Pipe) -> Iterator[bytes]:
    with suppress(EOFError, OSError):  # the other end has closed, between frames or within one
        while True:
            yield pipe.recv_bytes()


def _run_job(settings: JobSettings, opening: wire.Message, requests: Pipe, answers: Pipe) -> None:
    """The main function of a job's process."""
    try:
        _prepare_process(settings)
        for answer in _answer_all(settings, opening, _frames_from(requests)):
            for frame in wire.frames(answer):
                answers.send_bytes(frame)
        return
    except BrokenPipeError:  # the server has gone
        return
    except Exception as error:
        reason = _lack_of_memory(settings) if is_out_of_memory(error) else wire.reason_for(error)
    # Only after the handler, whose traceback keeps the job's memory.
    log.info("Refused a request: %s", ascii(reason)[1:-1])
    for frame in wire.frames({"error": reason}):
        answers.send_bytes(frame)


def _prepare_process(settings: JobSettings) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the server, which then ends the job
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a crash must not fill the disk with the weights
    os.environ["RUST_BACKTRACE"] = "0"  # printing one with no memory left deadlocks
    threading.Thread(target=_end_with_server, daemon=True).start()
    TRANSFORMS.update(settings.transforms)
    if not settings.weight_store:
        keep_freed_memory()
    if settings.device.type == "cuda":
        torch.cuda.set_device(settings.device)
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False  # it has only 10 bits
    limit_memory(settings.memory_bytes)


def _end_with_server() -> None:
    """The end of the requests would be noticed only between ops, and an op can take long."""
    server = multiprocessing.parent_process()
    assert server is not None
    server.join()
    os._exit(1)


def _answer_all(settings: JobSettings, opening: wire.Message, requests: Iterator[bytes]) -> Iterator[wire.Message]:
    with closing(DiskStore(settings.weight_store) if settings.weight_store else Store()) as store, fast_products():
        session = ClientSession(
            settings.optimizers, store, settings.device, **opening, memory_bytes=settings.memory_bytes
        )
        yield {}
        while (message := wire.receive(requests)) is not None:
            yield session.answer(message)


def _lack_of_memory(settings: JobSettings) -> str:
    if settings.device.type == "cuda":
        return "The job ran out of memory on the server. Set train_input.micro_batch_size."
    return (
        f"The job ran out of memory: the server allows it {gigabytes(settings.memory_bytes)}. Set "
        "train_input.micro_batch_size, or start the server with --weight_store or a larger --job_memory_gb."
    )
