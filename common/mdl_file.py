"""The container of a `.mdl` checkpoint: its header and its checksums. It needs no torch, so preprocessing can use it."""

import json
import re
import zlib
from functools import cached_property
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from modelzoo.errors import InputError
from modelzoo.os_errors import check_readable

FORMAT_VERSION = 1
LORA_FORMAT_VERSION = 2  # only for files with adapters, which a reader of format 1 would take for other weights


class DamagedCheckpoint(InputError):
    """A checkpoint is truncated, or does not match its checksums."""

    def __init__(self, path: Path, how: str) -> None:
        super().__init__(f"{path} is damaged: {how}. Use another checkpoint, or copy this one again.")
        self.how = how


def checksum(data: bytes | memoryview) -> str:
    return f"{zlib.crc32(data):08x}"


def checkpoint_path(folder: Path, step: int) -> Path:
    return folder / f"checkpoint_{step}.mdl"


def checkpoints_in(folder: Path) -> list[Path]:
    """Oldest first, by the step in the name: times change when a file is copied."""
    matches = (re.fullmatch(r"checkpoint_(\d+)\.mdl", path.name) for path in folder.glob("checkpoint_*.mdl"))
    return [folder / match[0] for match in sorted(filter(None, matches), key=lambda match: int(match[1]))]


class MdlFile:
    """An open `.mdl` file. Opening checks the header, and each tensor is checked as it is read."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        if not self.path.is_file():
            raise InputError(f"There is no checkpoint {path}. Check the path.")
        try:
            with self._open("numpy") as file:
                metadata = file.metadata() or {}
        except SafetensorError as error:
            raise DamagedCheckpoint(self.path, "it is truncated, or its header cannot be read") from error
        text = metadata.get("modelzoo", "")
        if checksum(text.encode()) != metadata.get("crc32"):
            raise DamagedCheckpoint(self.path, "its header does not match its checksum")
        self.header: dict[str, Any] = json.loads(text)
        self.fingerprint: str = metadata["crc32"]  # covers every tensor's checksum
        if self.header["version"] > LORA_FORMAT_VERSION:
            raise InputError(
                f"{path} has format {self.header['version']}, from modelzoo {self.header['written_by']}; "
                f"this release reads up to {LORA_FORMAT_VERSION}. Upgrade modelzoo."
            )

    @cached_property
    def assets(self) -> dict[str, str]:
        """Text files that travel with the weights, such as `tokenizer.json`."""
        stored = self.header["state"].get("assets", {"dict": {}})["dict"]
        texts = {}
        for file_name, entry in stored.items():
            dtype, array = self._read(entry["tensor"], "numpy")
            self._verify(entry["tensor"], dtype, array.shape, array.data)
            texts[file_name] = array.tobytes().decode()
        return texts

    def _open(self, framework: str) -> Any:
        check_readable(self.path)
        return safe_open(self.path, framework)

    def _read(self, name: str, framework: str) -> tuple[str, Any]:
        """A tensor's stored dtype, and its value as that framework's array."""
        try:
            # Opened for each tensor, since the library maps the file and the pages would add up in memory.
            with self._open(framework) as file:
                return file.get_slice(name).get_dtype(), file.get_tensor(name)
        except SafetensorError as error:
            raise DamagedCheckpoint(self.path, f"{name} cannot be read") from error

    def _verify(self, name: str, dtype: str, shape: tuple[int, ...], data: memoryview) -> None:
        if [dtype, list(shape), checksum(data)] != self.header["tensors"][name]:
            raise DamagedCheckpoint(self.path, f"{name} does not match its checksum")
