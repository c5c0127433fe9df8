"""What a folder of shards says about itself: `data_params.json`, and a checksum for each block of each shard."""

import hashlib
import json
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from modelzoo.errors import InputError, MissingData

FORMAT_VERSION = 1
MANIFEST = "data_params.json"
UNFINISHED = ".unfinished"  # a folder that exists while a job is writing
BLOCK_BYTES = 1 << 18
ASSET_NAMES = ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "labels.json")


def block_checksums(path: Path) -> np.ndarray:
    with path.open("rb") as file:
        return np.array([zlib.crc32(block) for block in iter(lambda: file.read(BLOCK_BYTES), b"")], "<u4")


def fingerprint_of(pieces: Iterable[bytes]) -> str:
    """A short hash, by which a resumed run notices other data."""
    digest = hashlib.sha256()
    for piece in pieces:
        digest.update(piece)
    return digest.hexdigest()[:16]


def checksum_path(shard: Path) -> Path:
    return shard.with_suffix(".crc")


def damaged(path: Path, how: str) -> InputError:
    return InputError(f"{path} is damaged: {how}. Copy it again, or preprocess into a new folder.")


def read_manifest(folder: Path) -> dict[str, Any]:
    """Empty if there is none. Ours has `format_version`; the Cerebras Model Zoo's does not."""
    if not folder.is_dir():
        raise MissingData(f"There is no data folder {folder}. Check the path, or make it with `modelzoo preprocess`.")
    if (folder / UNFINISHED).exists() or (folder.parent / UNFINISHED).exists():
        raise InputError(f"{folder} is half written. Run the same `modelzoo preprocess` command again to finish it.")
    path = folder / MANIFEST
    if not path.exists():
        if any(folder.glob("shard_*.crc")):
            raise damaged(folder, f"its {MANIFEST} is missing")
        return {}
    try:
        manifest = json.loads(path.read_text(encoding="utf-8-sig"))
        version = manifest.get("format_version", 0)
    except (ValueError, AttributeError) as error:
        raise damaged(path, "it is not a JSON object") from error
    if version > FORMAT_VERSION:
        raise InputError(f"{folder} has format {version}; this release reads up to {FORMAT_VERSION}. Upgrade modelzoo.")
    return manifest


def read_assets(folder: Path) -> dict[str, str]:
    return {name: (folder / name).read_text(encoding="utf-8") for name in ASSET_NAMES if (folder / name).is_file()}
