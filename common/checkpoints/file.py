"""One checkpoint file, written and read a tensor at a time.

The safetensors library writes only from a complete dict, which a sharded or disk-streamed run cannot hold, so the
writer is ours. The library reads the result.
"""

import json
import struct
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from modelzoo import __version__
from modelzoo.common.checkpoints import nested
from modelzoo.common.mdl_file import FORMAT_VERSION, MdlFile, checksum
from modelzoo.errors import InputError
from modelzoo.files import as_read_back, atomic

_DTYPES = {
    "bool": "BOOL", "uint8": "U8", "int8": "I8", "int16": "I16", "int32": "I32", "int64": "I64", "uint16": "U16",
    "uint32": "U32", "uint64": "U64", "float16": "F16", "bfloat16": "BF16", "float32": "F32", "float64": "F64",
    "complex64": "C64",
}  # fmt: skip


def bytes_of(tensor: Tensor) -> memoryview:
    return tensor.contiguous().reshape(-1).view(torch.uint8).numpy().data


def tensor_checksum(tensor: Tensor) -> str:
    return checksum(bytes_of(tensor))


def description_of(tensor: Tensor) -> list[Any]:
    """Its type, shape and checksum, as the header lists them."""
    _check_tensor(tensor)
    return [_DTYPES[str(tensor.dtype).removeprefix("torch.")], list(tensor.shape), tensor_checksum(tensor)]


def dtype_named(stored: str) -> torch.dtype:
    return next(getattr(torch, name) for name, code in _DTYPES.items() if code == stored)


def _check_tensor(tensor: Tensor, name: str = "A tensor") -> None:
    if str(tensor.dtype).removeprefix("torch.") not in _DTYPES or tensor.is_sparse:
        raise InputError(f"{name} cannot be saved: a checkpoint holds dense tensors of {', '.join(_DTYPES)}.")


def check_storable(state: object, owner: str) -> None:
    """Raise what saving this state would raise, without writing anything."""
    try:
        nested.encode(state, _check_tensor)
    except InputError as error:
        raise InputError(f"In the state of {owner}: {error}") from None


def collect(weights: Mapping[str, Any], state: Mapping[str, Any]) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Name every tensor, a tied one once, and describe the rest as JSON."""
    tensors: dict[str, Tensor] = {}
    names: dict[int, str] = {}

    def store(tensor: Tensor, name: str | None = None) -> str:
        name = names.setdefault(id(tensor), name or f"state/{len(tensors)}")
        tensors[name] = tensor
        return name

    model = {name: store(value, f"model/{name}") for name, value in weights.items() if isinstance(value, Tensor)}
    extra = {name: value for name, value in weights.items() if name not in model}
    content = {key: nested.encode(value, store) for key, value in {**state, "model_extra": extra}.items()}
    return tensors, {"weights": model, "state": content}


def write(
    path: Path,
    tensors: dict[str, Tensor],
    description: dict[str, Any],
    read: Callable[[Tensor], Tensor] = lambda tensor: tensor.detach().cpu(),
) -> None:
    """`read` gives a tensor's whole value, and is called once for each, in `write_order`.

    The `description` may state a later `version`.
    """
    layout = Layout(tensors, description)
    with atomic(path) as partial, partial.open("wb") as file:
        file.write(layout.header())
        for name in layout.entries:
            data = bytes_of(read(tensors[name]))
            layout.checksums[name] = checksum(data)
            file.write(data)
        file.seek(0)
        file.write(layout.header())


class Layout:
    """Where each tensor lies in a file, and the header that says so."""

    def __init__(self, tensors: dict[str, Tensor], description: dict[str, Any]) -> None:
        self._description = description
        self.entries: dict[str, dict[str, Any]] = {}
        offset = 0
        for name in write_order(tensors):
            tensor = tensors[name]
            _check_tensor(tensor, name)
            dtype = _DTYPES[str(tensor.dtype).removeprefix("torch.")]
            end = offset + tensor.numel() * tensor.element_size()
            self.entries[name] = {"dtype": dtype, "shape": list(tensor.shape), "data_offsets": [offset, end]}
            offset = end
        # Of fixed width, so that the header can be rewritten in place.
        self.checksums = dict.fromkeys(self.entries, checksum(b""))

    def header(self) -> bytes:
        tensors = {name: [one["dtype"], one["shape"], self.checksums[name]] for name, one in self.entries.items()}
        text = json.dumps(
            {"version": FORMAT_VERSION, "written_by": __version__, **self._description, "tensors": tensors}
        )
        metadata = {"modelzoo": text, "crc32": checksum(text.encode())}
        encoded = json.dumps({"__metadata__": metadata, **self.entries}).encode()
        encoded += b" " * (-len(encoded) % 8)
        return struct.pack("<Q", len(encoded)) + encoded

    def offsets(self) -> dict[str, int]:
        """From the start of the file."""
        start = len(self.header())
        return {name: start + entry["data_offsets"][0] for name, entry in self.entries.items()}


def write_order(tensors: dict[str, Tensor]) -> list[str]:
    """Widest type first, which keeps every tensor aligned."""
    return sorted(tensors, key=lambda name: -tensors[name].element_size())


def is_ours(path: Path) -> bool:
    """By the first bytes, so that a truncated file still counts."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(40)[8:].startswith(b'{"__metadata__": {"modelzoo"')


class Checkpoint(MdlFile):
    """An open checkpoint: its weights, and the state that resumes its run."""

    is_verified = False  # whether every tensor has been checked, by this rank or another

    @property
    def step(self) -> int:
        return self.state("global_step") or 0

    @cached_property
    def params(self) -> dict[str, Any]:
        return self.state("params") or {}

    @property
    def in_base(self) -> dict[str, list[Any]]:
        """The tensors that a LoRA run has left to its base, each with its description. `with_base` can read them."""
        return self.header.get("base", {}).get("tensors", {})

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of each weight, under each of its names."""
        tensors = self.header["tensors"] | self.in_base
        return {name: tuple(tensors[stored][1]) for name, stored in self.header["weights"].items()}

    def weight(self, name: str) -> Tensor:
        return self._mapped(self.header["weights"][name])

    def state(self, key: str, *inner: str) -> Any:
        """A piece of training state, or None. `inner` keys lead into it, so that the rest is not read."""
        node = self.header["state"].get(key)
        for name in inner:
            node = node and node["dict"].get(name)
        return nested.decode(node, self.tensor)

    def state_by_key(self, key: str) -> Mapping[str, Any]:
        """A dict of training state whose values are read only when asked for, so that it never is in memory whole.

        Its tensors may map the file, so copy what you keep.
        """
        return _StoredDict(self.header["state"][key]["dict"], self._mapped)

    def _mapped(self, name: str) -> Tensor:
        """Once verified, a tensor is read only as far as it is used, so that a rank reads only its own rows."""
        return self._read(name, "pt")[1] if self.is_verified and name not in self.in_base else self.tensor(name)

    def tensor(self, name: str) -> Tensor:
        if name in self.in_base:
            base = self.header["base"]["location"]
            raise InputError(f"{self.path} leaves {name} to its base, {base}. Open it with modelzoo.models.load.")
        dtype, mapped = self._read(name, "pt")
        tensor = mapped.clone()
        self._verify(name, dtype, tensor.shape, bytes_of(tensor))
        return tensor

    def holds(self, tensors: dict[str, Tensor], description: dict[str, Any], read: Callable[[Tensor], Tensor]) -> bool:
        """Whether `write` would write what this file has already. Every tensor is read, as it would be there."""
        found = {name: tensor_checksum(read(tensors[name])) for name in write_order(tensors)}
        stored = {name: entry[-1] for name, entry in self.header["tensors"].items()}
        return found == stored and as_read_back(description).items() <= self.header.items()

    def verify(self) -> None:
        for name in self.header["tensors"]:
            self.tensor(name)


class _StoredDict(Mapping[str, Any]):
    def __init__(self, entries: dict[str, Any], fetch: Callable[[str], Tensor]) -> None:
        self._entries, self._fetch = entries, fetch

    def __getitem__(self, key: str) -> Any:
        return nested.decode(self._entries[key], self._fetch)

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)


def pack_assets(assets: Mapping[str, str]) -> dict[str, Tensor]:
    return {name: torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8) for name, text in assets.items()}
