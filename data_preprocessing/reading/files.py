"""Which files a job reads, and which split each belongs to."""

import re
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from modelzoo.common.text_files import COMPRESSED
from modelzoo.console import log
from modelzoo.errors import InputError, count

_SPLIT_NAMES = {"train": "train(ing)?", "val": "dev|val|valid|validation|testa", "test": "test|testb"}
_WHOLE_CHECKSUM_BELOW = 1 << 25


def kind_of(path: Path) -> str:
    """The file's ending, under any compression."""
    return Path(path.stem if path.suffix.lower() in COMPRESSED else path.name).suffix.lower()


def natural_order(path: Path) -> list[Any]:
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", path.as_posix()))]


def find_files(source: str, wanted: Callable[[Path], bool], description: str, output: Path) -> list[Path]:
    """A file is taken whatever its name; `@FILE` lists one path per line; a folder is searched to any depth."""
    path = Path(source).expanduser()
    if source.startswith("@") and not path.exists():
        lists = [Path(name) for name in source[1:].split(",")]
        if missing := [name for name in lists if not name.is_file()]:
            raise InputError(f"There is no list of files {missing[0]}. Check the path.")
        listed = [line.strip() for name in lists for line in name.read_text("utf-8-sig").splitlines() if line.strip()]
        return [file for name in listed for file in find_files(name, wanted, description, output)]
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise InputError(f"There is no file or folder {source}. Check the path; it is relative to {Path.cwd()}.")

    def is_input(file: Path) -> bool:
        hidden = any(part.startswith((".", "__MACOSX", "~$")) for part in file.relative_to(path).parts)
        ours = output.resolve() in file.resolve().parents or (file.parent / "data_params.json").exists()
        return file.is_file() and not hidden and not ours

    files = sorted(filter(is_input, path.rglob("*")), key=natural_order)
    taken = list(filter(wanted, files))
    others = [file.name for file in files if not wanted(file)]
    if not taken:
        seen = f" It has {', '.join(others[:4])}; name a file to read it whatever its ending." if others else ""
        raise InputError(f"{source} holds no {description}.{seen}")
    if others:
        log.warning("Left out %s that are not %s: %s.", count(len(others), "file"), description, ", ".join(others[:4]))
    return taken


def by_split(files: list[Path], root: Path) -> dict[str, list[Path]]:
    """Where some names say `train`, those that say `dev`, `val` or `test` are kept apart from them."""

    def split_of(file: Path) -> str | None:
        name = file.relative_to(root).as_posix().lower() if root in file.parents else ""
        named = (split for split, words in _SPLIT_NAMES.items() if re.search(f"(?<![a-z])({words})(?![a-z])", name))
        return next(named, None)

    if not any(split_of(file) == "train" for file in files):
        return {"train": files}
    splits = {split: [file for file in files if (split_of(file) or "train") == split] for split in _SPLIT_NAMES}
    return {split: members for split, members in splits.items() if members}


def fingerprint(path: Path) -> dict[str, Any]:
    """Enough to notice that an input has changed, without reading a large one twice."""
    size, checksum = path.stat().st_size, 0
    try:
        with path.open("rb") as file:
            for start in range(0, size, 1 << 20 if size < _WHOLE_CHECKSUM_BELOW else size // 16):
                file.seek(start)
                checksum = zlib.crc32(file.read(1 << 20), checksum)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    return {"name": path.name, "bytes": size, "crc32": checksum}
