"""The connections between the chief and its input workers: where the chief listens, and who may join.

Only the chief listens, and on one address. Messages are bytes, and nothing is unpickled.
"""

import enum
import ipaddress
import os
import socket
import struct
import threading
import time
from contextlib import suppress
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge

from modelzoo.console import log
from modelzoo.device.emulator.remote.wire import TOKEN_VARIABLE
from modelzoo.errors import RunError

LOOPBACK = "127.0.0.1"
SILENCE_SECONDS = 60  # how long the chief waits for a peer that says nothing
RETRY_SECONDS = 0.2

# Without a token the handshake still runs, with this key, so that a token set on only one side is noticed.
_PUBLIC_KEY = b"modelzoo input"
_INDEX = struct.Struct("<I")


class Kind(enum.IntEnum):
    """The first byte of a message."""

    PIPELINE = 1  # from the chief; the others are from a worker
    ELEMENT = 2
    END_OF_EPOCH = 3
    END_OF_DATA = 4
    ERROR = 5
    HEARTBEAT = 6


class Link:
    """One connection. If it breaks or times out, its methods raise `OSError` or `EOFError`."""

    def __init__(self, connected: socket.socket) -> None:
        connected.settimeout(None)  # `Connection` needs a blocking socket
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connected.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        self.connection = Connection(connected.detach())
        self._sending = threading.Lock()

    def send(self, kind: Kind, body: bytes = b"") -> None:
        with self._sending:
            self.connection.send_bytes(bytes([kind]) + body)

    def receive(self) -> tuple[int, bytes]:
        """The kind and body of the next message that is not a heartbeat."""
        while True:
            message = self.connection.recv_bytes()
            if not message:
                raise EOFError
            if message[0] != Kind.HEARTBEAT:
                return message[0], message[1:]

    def set_timeout(self, seconds: int) -> None:
        """After this long without progress, a read or write raises `BlockingIOError`. 0 means no limit."""
        with self._socket() as own:
            for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
                own.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", seconds, 0))

    def hang_up(self) -> None:
        """Wake any thread that is blocked on the link. The descriptor is closed when the link is collected."""
        with suppress(OSError), self._socket() as own:
            own.shutdown(socket.SHUT_RDWR)

    def _socket(self) -> socket.socket:
        return socket.socket(fileno=os.dup(self.connection.fileno()))


def _token() -> bytes:
    return os.fsencode(os.environ.get(TOKEN_VARIABLE, ""))


def _host_and_port(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal() or not 0 < int(port) < 65536:
        raise RunError(f"The cluster names a task {address!r}. Write each task as host:port.")
    return host.strip("[]"), int(port)


def _family(ip: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in ip else socket.AF_INET


def _own_ips(host: str) -> list[str]:
    """The addresses of `host` that belong to this machine, which are those that it can bind."""
    try:
        candidates = [str(entry[4][0]) for entry in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)]
    except socket.gaierror:
        return []
    own = []
    for ip in candidates:
        with suppress(OSError), socket.socket(_family(ip)) as probe:
            probe.bind((ip, 0))
            own.append(ip)
    return own


def _on_one_host(addresses: list[str]) -> bool:
    hosts = {_host_and_port(address)[0] for address in addresses}
    return len(hosts) == 1 or all(_own_ips(host) for host in hosts)


def _network_ip(host: str) -> str:
    """The one address at which other nodes reach this machine under the name `host`."""
    for ip in _own_ips(host):
        parsed = ipaddress.ip_address(ip)
        if not parsed.is_loopback and not parsed.is_unspecified:
            return ip
    raise RunError(
        f"The job spans nodes, but on the chief's node {host} is not an address of its own that others can reach. "
        "Correct the name in /etc/hosts, or give the chief's IP address in TF_CONFIG."
    )


class Lobby:
    """The chief's listening socket, and the workers that have joined and wait for a pipeline.

    A link carries one pass over one pipeline. When the chief hangs up, the worker joins again.
    """

    def __init__(self, chief: str, workers: list[str]) -> None:
        self.workers = workers
        self._waiting: dict[int, Link] = {}
        self._joined = threading.Condition()
        self._refused_a_token = False

        host, port = _host_and_port(chief)
        ip = LOOPBACK if _on_one_host([chief, *workers]) else _network_ip(host)
        try:
            self._listener = socket.create_server((ip, port), family=_family(ip), backlog=socket.SOMAXCONN)
        except OSError as error:
            raise RunError(
                f"The chief cannot listen on {ip}, port {port}: {os.strerror(error.errno or 0)}. "
                "Give CSSlurmClusterResolver another port_base, or the chief another port in TF_CONFIG."
            ) from error
        if ip != LOOPBACK:
            _warn_of_network(ip, port)
        threading.Thread(target=self._accept, daemon=True).start()

    def wait(self, seconds: float) -> None:
        """Return once every worker is waiting."""
        with self._joined:
            if self._joined.wait_for(lambda: len(self._waiting) == len(self.workers), seconds):
                return
            absent = ", ".join(address for index, address in enumerate(self.workers) if index not in self._waiting)
        fix = f"Set the same {TOKEN_VARIABLE} in every task." if self._refused_a_token else "Look at their logs."
        raise RunError(f"These input workers did not join within {seconds} seconds: {absent}. {fix}")

    def take(self) -> list[Link]:
        """A link to each worker, in the cluster's order."""
        with self._joined:
            self.wait(SILENCE_SECONDS)
            return [self._waiting.pop(index) for index in range(len(self.workers))]

    def _accept(self) -> None:
        while True:
            try:
                connected, peer = self._listener.accept()
            except OSError:  # such as too many open files, which passes as silent peers time out
                time.sleep(RETRY_SECONDS)
                continue
            # Each handshake has a thread, so that a silent peer holds up nobody else.
            threading.Thread(target=self._admit, args=(connected, peer[0]), daemon=True).start()

    def _admit(self, connected: socket.socket, peer: str) -> None:
        key = _token() or _PUBLIC_KEY
        try:
            link = Link(connected)
            link.set_timeout(SILENCE_SECONDS)
            deliver_challenge(link.connection, key)
            answer_challenge(link.connection, key)
            (index,) = _INDEX.unpack(link.connection.recv_bytes(_INDEX.size))
        except AuthenticationError:
            self._refused_a_token = True
            log.warning("A connection from %s was refused: its %s is not the chief's.", peer, TOKEN_VARIABLE)
            return
        except (OSError, EOFError, AssertionError, struct.error):  # Python 3.11 asserts the form of a challenge
            log.debug("A connection from %s was dropped: it is not an input worker.", peer)
            return
        if index >= len(self.workers):
            log.warning("Input worker %d from %s was refused: the chief's cluster has no such task.", index, peer)
            return
        with self._joined:
            self._waiting[index] = link
            self._joined.notify_all()


def _warn_of_network(ip: str, port: int) -> None:
    if _token():
        protection = f"Workers are authenticated by {TOKEN_VARIABLE}, but the data is not encrypted."
    else:
        protection = (
            "It is not authenticated: whoever can reach it can supply the input, "
            "and whoever takes its port can have the workers read and write your files. "
            f"Set the same {TOKEN_VARIABLE} in every task."
        )
    log.warning("The job spans nodes, so the chief listens on the network, at %s, port %d. %s", ip, port, protection)


def chief_endpoint(chief: str, workers: list[str]) -> tuple[str, int]:
    """The host and port at which a worker finds the chief."""
    host, port = _host_and_port(chief)
    return LOOPBACK if _on_one_host([chief, *workers]) else host, port


def join(endpoint: tuple[str, int], index: int) -> Link | None:
    """Connect to the chief as worker `index`. Returns None if no chief answers."""
    key = _token() or _PUBLIC_KEY
    try:
        link = Link(socket.create_connection(endpoint, timeout=SILENCE_SECONDS))
        link.set_timeout(SILENCE_SECONDS)
        answer_challenge(link.connection, key)
        deliver_challenge(link.connection, key)
        link.connection.send_bytes(_INDEX.pack(index))
        link.set_timeout(0)  # the chief may compile or evaluate for any length of time
    except AuthenticationError as error:
        raise RunError(
            f"The chief at {endpoint[0]}, port {endpoint[1]}, has a different {TOKEN_VARIABLE} from this task. "
            "Set the same one in every task."
        ) from error
    except (OSError, EOFError, AssertionError):
        return None
    return link
