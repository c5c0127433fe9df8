"""MNIST's IDX files."""

import gzip
import math
import zlib
from pathlib import Path

import numpy as np

from modelzoo.errors import InputError, MissingData


def read_idx(path: Path) -> np.ndarray:
    """An IDX file of bytes, compressed or not."""
    data = path.read_bytes()
    try:
        data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
    except (EOFError, OSError, zlib.error) as error:
        raise InputError(f"{path} is truncated or damaged. Fetch it again.") from error
    start = 4 + 4 * data[3] if data.startswith(b"\0\0\x08") and len(data) > 3 else len(data) + 1
    shape = [int.from_bytes(data[at : at + 4]) for at in range(4, start, 4)] if start <= len(data) else []
    if not shape or math.prod(shape) != len(data) - start:
        raise InputError(f"{path} is not a whole IDX file of bytes. Fetch it again.")
    return np.frombuffer(data, np.uint8, offset=start).reshape(shape)


def read_mnist(folder: Path, training: bool) -> tuple[np.ndarray, np.ndarray]:
    """Images and labels from a folder of bare files, or from torchvision's `MNIST/raw` inside it."""
    arrays = []
    for kind in ("images", "labels"):
        pattern = f"{'train' if training else 't10k'}-{kind}[-.]idx[13]-ubyte*"
        found = [
            path
            for place in (".", "raw", "MNIST/raw")
            for path in sorted((folder / place).glob(pattern))
            if path.is_file()
        ]
        if not found:
            state = "holds no" if folder.is_dir() else "does not exist, so it has no"
            raise MissingData(
                f"{folder} {state} {pattern.replace('[-.]idx[13]', '-idx*')}. Put MNIST's four files there, "
                "set `download: true`, or use sample://digits."
            )
        arrays.append(read_idx(found[0]))
    if len(arrays[0]) != len(arrays[1]):
        raise InputError(f"{folder} has {len(arrays[0])} images and {len(arrays[1])} labels. Fetch the files again.")
    return arrays[0], arrays[1]
