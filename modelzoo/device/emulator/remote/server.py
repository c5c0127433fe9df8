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
from modelzoo.device.emulator.compiler.systems import System
from modelzoo.device.emulator.remote import wire
from modelzoo.device.emulator.remote.session import ClientSession
from modelzoo.device.store import DiskStore, Store
from modelzoo.errors import InputError, ModelZooError

MAX_CLIENTS = 32  # running and waiting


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
    """An emulated system behind a socket. It runs only graphs of known ops, and the optimizers that it is given."""

    system: System
    optimizers: list[type[Optimizer]]  # the only ones that a job may name
    device: torch.device
    token: str | None = None
    weight_store: Path | None = None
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
                ThreadPoolExecutor(MAX_CLIENTS), [handler], options=wire.OPTIONS, maximum_concurrent_rpcs=MAX_CLIENTS
            )
        self._client_gone = grpc.RpcError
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
        self._grpc.start()
        return port

    def wait(self) -> None:
        self._grpc.wait_for_termination()

    def stop(self) -> None:
        self._grpc.stop(0).wait()

    def _serve(self, stream: Iterator[bytes], context: Any) -> Iterator[bytes]:
        try:
            for answer in self._converse(stream, context):
                yield from wire.frames(answer)
        except self._client_gone:
            log.info("%s has gone.", context.peer())
        except Exception as error:  # whatever a client sends, the server goes on
            reason = (
                str(error)
                if isinstance(error, wire.Refused | ModelZooError)
                else f"{type(error).__name__}: {error!s:.500}"
            )
            log.info("Refused %s: %s", context.peer(), ascii(reason)[1:-1])
            yield from wire.frames({"error": reason})

    def _converse(self, stream: Iterator[bytes], context: Any) -> Iterator[dict[str, Any]]:
        shown = dict(context.invocation_metadata()).get("token-bin", b"")
        if self.token and not hmac.compare_digest(shown, self.token.encode()):
            raise wire.Refused(
                f"The token is {'wrong' if shown else 'missing'}. Set {wire.TOKEN_VARIABLE} to the server's."
            )
        if (wire.receive(stream) or {}).get("request") != "hello":
            raise wire.Refused("The first request must be hello.")
        yield {"system": asdict(self.system), "device": self.device.type}
        if (opening := wire.receive(stream)) is None:
            return
        if opening.pop("request", None) != "open":
            raise wire.Refused("The second request must be open.")
        if not self._busy.acquire(timeout=0.5):
            yield {"waiting": True}
            while not self._busy.acquire(timeout=0.2):
                if not context.is_active():
                    return
        try:
            with closing(DiskStore(self.weight_store) if self.weight_store else Store()) as store:
                session = ClientSession(self.optimizers, store, self.device, **opening)
                log.info("A job from %s has the device.", context.peer())
                yield {}
                while (message := wire.receive(stream)) is not None:
                    yield session.answer(message)
        finally:
            self._busy.release()
            log.info("The device is free.")
