"""Which files a job reads, and which split each belongs to."""

import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from modelzoo.common.text_files import COMPRESSED, TextFile
from modelzoo.console import log
from modelzoo.data_preprocessing.wording import listing
from modelzoo.errors import InputError, count

Choice = Callable[[list[Path]], list[Path]]  # picks from a folder's files, whose paths are relative to it

MAX_LIST_CHARS = 200_000_000

_DATASET_METADATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json")  # of Hugging Face `datasets`
_SPLIT_NAMES = {"train": "train(ing)?", "val": "dev|val|valid|validation|testa", "test": "test|testb"}
_WHOLE_CHECKSUM_BELOW = 1 << 25


def kind_of(path: Path) -> str:
    """The file's ending, under any compression."""
    return Path(path.stem if path.suffix.lower() in COMPRESSED else path.name).suffix.lower()


def natural_order(path: Path) -> list[Any]:
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", path.as_posix()))]


def find_files(source: str, choose: Choice, description: str, output: Path) -> tuple[list[Path], list[str]]:
    """The files to read, and the names of those left out.

    A file is taken whatever its name; `@FILE` lists one path per line; a folder is searched to any depth.
    """
    path = Path(source).expanduser()
    if source.startswith("@") and not path.exists():
        found = [find_files(name, choose, description, output) for name in _listed_paths(source[1:])]
        return [file for files, _ in found for file in files], [name for _, names in found for name in names]
    if path.is_file():
        return [path], []
    if not path.is_dir():
        raise InputError(f"There is no file or folder {source}. Check the path; it is relative to {Path.cwd()}.")

    def is_input(file: Path) -> bool:
        hidden = any(part.startswith((".", "__MACOSX", "~$")) for part in file.relative_to(path).parts)
        ours = output.resolve() in file.resolve().parents or (file.parent / "data_params.json").exists()
        return file.is_file() and not hidden and not ours

    files = [file.relative_to(path) for file in sorted(filter(is_input, path.rglob("*")), key=natural_order)]
    taken = choose([file for file in files if file.name not in _DATASET_METADATA])
    others = [file.as_posix() for file in sorted(set(files) - set(taken), key=natural_order)]
    if not taken:
        seen = (
            f"It has {listing(others, 4)}; name a file to read it whatever its ending." if others else "Check the path."
        )
        raise InputError(f"{source} holds no {description}. {seen}")
    if others:
        log.warning("Left out %s: %s.", count(len(others), "file"), listing(others))
    return [path / file for file in taken], others


def _listed_paths(lists: str) -> Iterator[str]:
    for path in map(Path, lists.split(",")):
        if not path.is_file():
            raise InputError(f"There is no list of files {path}. Check the path.")
        yield from filter(None, map(str.strip, TextFile(path).text(MAX_LIST_CHARS).splitlines()))


def one_format(files: list[Path], formats: Sequence[Sequence[str]]) -> list[Path]:
    """The files of one format, since a data set often comes in several. Each format is a group of endings.

    It is the first format that has a training file, or else the first that has any file.
    """
    groups = [[file for file in files if kind_of(file) in endings] for endings in formats]
    with_training = (group for group in groups if any(split_named(file) == "train" for file in group))
    return next(with_training, None) or next(filter(None, groups), [])


def split_named(path: Path) -> str | None:
    """The split that a relative path names."""
    name = path.as_posix().lower()
    named = (split for split, words in _SPLIT_NAMES.items() if re.search(f"(?<![a-z])({words})(?![a-z])", name))
    return next(named, None)


def by_split(files: list[Path], root: Path) -> dict[str, list[Path]]:
    """Where some names say `train`, those that say `dev`, `val` or `test` are kept apart from them."""

    def split_of(file: Path) -> str | None:
        return split_named(file.relative_to(root)) if root in file.parents else None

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
