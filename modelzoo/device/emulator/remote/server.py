"""The server: it admits clients, and gives the device to one job at a time."""

import hmac
import ipaddress
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch.optim import Optimizer

from modelzoo.console import log
from modelzoo.device.emulator.compiler.host_split import HostMemory
from modelzoo.device.emulator.compiler.systems import System
from modelzoo.device.emulator.remote import wire
from modelzoo.device.emulator.remote.job import Job, JobSettings, start_fork_server
from modelzoo.device.sparsity import transform  # noqa: F401 (registers it)
from modelzoo.device.transforms import TRANSFORMS
from modelzoo.errors import InputError
from modelzoo.memory import usable_memory

MAX_CLIENTS = 32  # running and waiting
MAX_OPENING_BYTES = 4096  # of `hello` and `open`, the only requests that the server itself reads
JOB_MEMORY_SHARE = 0.9  # the default: the rest is for the server and the system


def torch_optimizers() -> list[type[Optimizer]]:
    """The classes of `torch.optim`, apart from the one that needs a closure."""
    classes = (getattr(torch.optim, name) for name in torch.optim.__all__ if name not in ("LBFGS", "Optimizer"))
    return [kind for kind in classes if isinstance(kind, type) and issubclass(kind, Optimizer)]


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


@dataclass
class Server:
    """An emulated system behind a socket. It runs only graphs of known ops, and the optimizers that it is given.

    Each job runs in a process of its own, with a limit on its memory.
    """

    system: System
    optimizers: list[type[Optimizer]]  # the only ones that a job may name
    device: torch.device
    token: str | None = None
    weight_store: Path | None = None
    job_memory_bytes: int | None = None
    _busy: threading.Lock = field(default_factory=threading.Lock)

    def start(self, host: str, port: int, tls: tuple[bytes, bytes] | None = None) -> int:
        """`tls` is the private key and the certificate. Returns the port, which is a free one if `port` is 0."""
        if not self.token and not is_loopback(host):
            raise InputError(
                f"Other machines could reach {host}, so it needs a token. Set {wire.TOKEN_VARIABLE} on both sides."
            )
        with wire.loading_grpc() as grpc:
            method = grpc.stream_stream_rpc_method_handler(self._serve)
            handler = grpc.method_handlers_generic_handler(wire.SERVICE, {wire.METHOD: method})
            self._grpc = grpc.server(
                ThreadPoolExecutor(MAX_CLIENTS),
                [handler],
                options=wire.grpc_options(),
                maximum_concurrent_rpcs=MAX_CLIENTS,
            )
        self._client_gone, self._aborted = grpc.RpcError, grpc.StatusCode.ABORTED
        address = f"[{host}]:{port}" if ":" in host and "[" not in host else f"{host}:{port}"
        try:
            port = (
                self._grpc.add_secure_port(address, grpc.ssl_server_credentials([tls]))
                if tls
                else self._grpc.add_insecure_port(address)
            )
        except RuntimeError as error:
            causes = "the port may be in use" + (", or the key may not match the certificate" if tls else "")
            raise InputError(f"Cannot listen on {address}: {causes}. Try another --port.") from error
        start_fork_server()
        self._grpc.start()
        return port

    def wait(self) -> None:
        self._grpc.wait_for_termination()

    def stop(self) -> None:
        self._grpc.stop(0).wait()

    def _serve(self, stream: Iterator[bytes], context: Any) -> Iterator[bytes]:
        try:
            yield from self._converse(stream, context)
        except self._client_gone:
            log.info("%s has gone.", context.peer())
        except Exception as error:  # whatever a client sends, the server goes on
            reason = wire.reason_for(error)
            log.info("Refused %s: %s", context.peer(), ascii(reason)[1:-1])
            yield from wire.frames({"error": reason})

    def _converse(self, stream: Iterator[bytes], context: Any) -> Iterator[bytes]:
        shown = dict(context.invocation_metadata()).get("token-bin", b"")
        if self.token and not hmac.compare_digest(shown, self.token.encode()):
            raise wire.Refused(
                f"The token is {'wrong' if shown else 'missing'}. Set {wire.TOKEN_VARIABLE} to the server's."
            )
        if (wire.receive(stream, MAX_OPENING_BYTES) or {}).get("request") != "hello":
            raise wire.Refused("The first request must be hello.")
        memory = HostMemory(self._tensor_bytes, holds_weights=not self.weight_store)
        yield from wire.frames({"system": asdict(self.system), "device": self.device.type, "memory": memory._asdict()})
        if (opening := wire.receive(stream, MAX_OPENING_BYTES)) is None:
            return
        if opening.pop("request", None) != "open":
            raise wire.Refused("The second request must be open.")
        if not self._busy.acquire(timeout=0.5):
            yield from wire.frames({"waiting": True})
            while not self._busy.acquire(timeout=0.2):
                if not context.is_active():
                    return
        try:
            yield from self._run_job(opening, stream, context)
        finally:
            self._busy.release()
            log.info("The device is free.")

    @property
    def _job_bytes(self) -> int:
        return self.job_memory_bytes or int(JOB_MEMORY_SHARE * usable_memory())

    @property
    def _tensor_bytes(self) -> int:
        is_gpu = self.device.type == "cuda"
        return torch.cuda.get_device_properties(self.device).total_memory if is_gpu else self._job_bytes

    def _run_job(self, opening: wire.Message, stream: Iterator[bytes], context: Any) -> Iterator[bytes]:
        settings = JobSettings(self.optimizers, TRANSFORMS, self.device, self.weight_store, self._job_bytes)
        with closing(Job(settings, opening, stream)) as job:
            if not context.add_callback(job.kill):  # the client has gone already
                return
            log.info("A job from %s has the device.", context.peer())
            yield from job.answers()
            if cause := job.cause_of_death():
                log.info("The job from %s died. %s", context.peer(), cause)
                # As the call's status, not as a message: the job may have died in the middle of one.
                context.set_code(self._aborted)
                context.set_details(cause)
