"""What crosses between a client and the server: JSON and safetensors, cut into frames of one gRPC stream.

A message is `MAGIC`, the version, the sizes of its two parts, then the JSON and the tensors. Nothing is unpickled.
"""

import json
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from modelzoo.errors import ModelZooError
from modelzoo.memory import is_out_of_memory

VERSION = 3
MAGIC = b"MZWS"
SERVICE, METHOD = "modelzoo.Wafer", "Job"
DEFAULT_PORT = 9000
TOKEN_VARIABLE = "MODELZOO_TOKEN"

FRAME_BYTES = 1 << 20
MAX_JSON_BYTES = 64 << 20
MAX_TENSOR_BYTES = 8 << 30  # weights go one to a message
_PREFIX = struct.Struct("<4sIQQ")

# How long a peer may be silent, as when it is paused or swapping. It is the same on both sides, because a process
# that wakes from a pause finds its own ping overdue too.
GRACE_SECONDS = 60


def grpc_options() -> list[tuple[str, int]]:
    """Each side pings, so that a peer that vanishes without closing its socket is noticed."""
    return [
        ("grpc.max_receive_message_length", 2 * FRAME_BYTES),
        ("grpc.keepalive_time_ms", 2000),
        ("grpc.keepalive_timeout_ms", GRACE_SECONDS * 1000),
        ("grpc.http2.ping_timeout_ms", GRACE_SECONDS * 1000),
        ("grpc.http2.max_pings_without_data", 0),
        ("grpc.http2.max_ping_strikes", 0),
        ("grpc.enable_http_proxy", 0),
        ("grpc.so_reuseport", 0),
        ("grpc.use_local_subchannel_pool", 1),  # or a new connection would inherit an earlier one's failure
    ]


class Refused(ValueError):
    """A message that is not acted on. The text goes back to its sender."""


Message = dict[str, Any]  # JSON, with tensors anywhere in it


def reason_for(error: Exception) -> str:
    """What to tell the client whose request raised this."""
    return str(error) if isinstance(error, Refused | ModelZooError) else f"{type(error).__name__}: {error!s:.500}"


def class_name(kind: type) -> str:
    """How a client names an optimizer to the server."""
    return f"{kind.__module__}.{kind.__qualname__}"


@contextmanager
def loading_grpc() -> Iterator[ModuleType]:
    """Make the channel or the server inside. gRPC reads its settings from the environment only as it starts."""
    wanted = {"GRPC_VERBOSITY": "NONE", "GRPC_ENABLE_FORK_SUPPORT": "0"}  # loader workers fork, and never use it
    added = {name: value for name, value in wanted.items() if name not in os.environ}
    os.environ.update(added)
    try:
        import grpc

        yield grpc
    finally:
        for name in added:
            os.environ.pop(name, None)


def _check_room(size: int) -> None:
    """safetensors panics or aborts when memory runs out, where torch raises. The pages are never touched."""
    if size:
        torch.empty(size + FRAME_BYTES, dtype=torch.uint8)


def frames(message: Message) -> Iterator[bytes]:
    tensors: dict[str, Tensor] = {}

    def refer(item: Any) -> Any:
        if not isinstance(item, Tensor):
            raise Refused(f"A {type(item).__name__} cannot be sent to the device; only numbers, text and tensors can.")
        # In the order of its memory, so that a graph's views of it still hold.
        order = (
            list(range(item.dim()))
            if item.is_contiguous()
            else sorted(range(item.dim()), key=item.stride, reverse=True)
        )
        tensors[str(len(tensors))] = item.detach().permute(order).to("cpu", copy=True).contiguous()
        return {"$tensor": len(tensors) - 1, "order": order}

    text = json.dumps(message, default=refer).encode()
    _check_room(2 * sum(tensor.nbytes for tensor in tensors.values()))
    data = safetensors.torch.save(tensors) if tensors else b""
    head = _PREFIX.pack(MAGIC, VERSION, len(text), len(data)) + text
    for part in (head + data,) if len(data) < FRAME_BYTES else (head, data):
        yield from (part[start : start + FRAME_BYTES] for start in range(0, len(part), FRAME_BYTES))


def receive(stream: Iterator[bytes], max_bytes: int | None = None) -> Message | None:
    """The next message, or None if the peer has finished."""
    if (first := next(stream, None)) is None:
        return None
    if len(first) < _PREFIX.size or not first.startswith(MAGIC):
        raise Refused("The message is not of modelzoo's protocol.")
    _, version, text_size, data_size = _PREFIX.unpack_from(first)
    if version != VERSION:
        raise Refused(
            f"One side speaks protocol version {version} and the other {VERSION}. Install one release on both."
        )
    if text_size > MAX_JSON_BYTES or data_size > MAX_TENSOR_BYTES:
        raise Refused(
            f"The message is too large: the limits are {MAX_JSON_BYTES:,} bytes of JSON and {MAX_TENSOR_BYTES:,} of tensors."
        )
    if max_bytes and text_size + data_size > max_bytes:
        raise Refused(f"The message is too large: the limit at this point is {max_bytes:,} bytes.")
    body = bytearray(first[_PREFIX.size :])
    while len(body) < text_size + data_size and (frame := next(stream, None)):
        body += frame
    if len(body) != text_size + data_size:
        raise Refused("The message is not of the size that it states.")
    try:
        data = bytes(memoryview(body)[text_size:])
        _check_room(data_size)
        tensors = safetensors.torch.load(data) if data_size else {}
        del data

        def restore(item: dict[str, Any]) -> Any:
            if "$tensor" not in item:
                return item
            return tensors[str(item["$tensor"])].permute(torch.tensor(item["order"]).argsort().tolist()).clone()

        message = json.loads(body[:text_size], object_hook=restore)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise Refused(f"The message is malformed: {type(error).__name__}: {error!s:.200}") from error
    if not isinstance(message, dict):
        raise Refused("The message is malformed: it is not a JSON object.")
    return message
