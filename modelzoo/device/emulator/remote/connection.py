"""A client's line to the server, with every failure put in plain words."""

import os
import queue
import re
import threading
from pathlib import Path

from modelzoo.device.emulator.compiler.host_split import HostMemory
from modelzoo.device.emulator.compiler.systems import System
from modelzoo.device.emulator.remote import wire
from modelzoo.errors import InputError, RunError

CA_VARIABLE = "MODELZOO_TLS_CA"
HELLO_SECONDS = 8


def with_port(address: str) -> str:
    match = re.fullmatch(r"([\w.-]+|\[[\da-fA-F:.]+\])(?::(\d{1,5}))?", address.strip())
    if not match or not 0 < int(match[2] or 1) < 1 << 16:
        raise InputError(
            f"--cs_ip: expected HOST or HOST:PORT, such as localhost:{wire.DEFAULT_PORT}, got {address!r}."
        )
    return f"{match[1]}:{match[2] or wire.DEFAULT_PORT}"


class Connection:
    """One stream of requests and answers. `system` is the one that the server emulates, and `memory` a job's there."""

    def __init__(self, address: str) -> None:
        self.address = with_port(address)
        target = f"dns:///{self.address}"  # or a host named `unix` would be taken for a scheme
        authority = os.environ.get(CA_VARIABLE)
        if authority and not Path(authority).is_file():
            raise InputError(
                f"{CA_VARIABLE} names {authority}, which is no file. Point it at the server's certificate."
            )
        with wire.loading_grpc() as self.grpc:
            if authority:
                credentials = self.grpc.ssl_channel_credentials(Path(authority).read_bytes())
                self._channel = self.grpc.secure_channel(target, credentials, wire.grpc_options())
            else:
                self._channel = self.grpc.insecure_channel(target, wire.grpc_options())
        self._outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        token = os.environ.get(wire.TOKEN_VARIABLE)
        call = self._channel.stream_stream(f"/{wire.SERVICE}/{wire.METHOD}")
        self._answers = call(iter(self._outbox.get, None), metadata=[("token-bin", token.encode())] if token else None)
        self._greeted = self._awaiting = False
        timer = threading.Timer(HELLO_SECONDS, self._answers.cancel)
        timer.start()
        try:
            hello = self.ask("hello")
        except BaseException:
            self.close()
            raise
        finally:
            timer.cancel()
        self._greeted = True
        self.system = System(**hello["system"] | {"assumed": tuple(hello["system"]["assumed"])})
        self.memory = HostMemory(**hello["memory"])

    def ask(self, request: str, **arguments: object) -> wire.Message:
        if self._awaiting:
            raise RunError(f"The connection to {self.address} was interrupted.")
        try:
            for frame in wire.frames({"request": request, **arguments}):
                self._outbox.put(frame)
        except wire.Refused as error:
            raise RunError(str(error)) from error
        return self.next_answer()

    def next_answer(self) -> wire.Message:
        self._awaiting = True
        try:
            answer = wire.receive(self._answers)
        except (self.grpc.RpcError, self.grpc.FutureCancelledError) as error:
            raise self._lost(error) from error
        except wire.Refused as error:
            raise RunError(
                f"What answers at {self.address} is not a modelzoo server of this release. {error}"
            ) from error
        if answer is None:
            raise self._lost(None)
        if "error" in answer:
            raise RunError(f"The device at {self.address} refused: {answer['error']}")
        self._awaiting = False
        return answer

    def _lost(self, error: Exception | None) -> RunError:
        if isinstance(error, self.grpc.Call) and error.code() == self.grpc.StatusCode.ABORTED:
            return RunError(f"The job died on the device at {self.address}, which still runs. {error.details()}")
        if self._greeted:
            return RunError(
                f"The connection to the device at {self.address} was lost. Once `modelzoo serve` runs there again, the "
                "same command carries on from the last checkpoint."
            )
        details = str(getattr(error, "details", str)())
        if "Concurrent RPC limit" in details:
            return RunError(f"Too many jobs are waiting for the device at {self.address}. Try again later.")
        if re.search("refused|resol|unreachable", details, re.IGNORECASE):
            return RunError(
                f"No modelzoo server answers at {self.address}. Start `modelzoo serve` there, or check --cs_ip."
            )
        return RunError(
            f"What answers at {self.address}, if anything, is not a modelzoo server. Check --cs_ip; if the server uses "
            f"TLS, and only then, set {CA_VARIABLE} to its certificate."
        )

    def close(self) -> None:
        self._outbox.put(None)
        self._channel.close()
