"""What a finished job prints about a split, from its `data_params.json`."""

from collections.abc import Iterator
from itertools import starmap
from typing import Any

from modelzoo.data_preprocessing.packed_rows import PACKED_FEATURES, PADDING
from modelzoo.data_preprocessing.wording import listing, printable


def describe_reading(manifest: dict[str, Any]) -> Iterator[str]:
    """The entries of `read_as`. One example is enough, and the files left out were named when they were found."""
    for key, entry in manifest["read_as"].items():
        if key == "files":
            yield from (f"{listing(files['names'], 4)}: {printable(files['layout'])}" for files in entry)
        elif key == "files_left_out" or (key == "example" and manifest["split"] != "train"):
            continue
        elif isinstance(entry, dict):
            yield f"{key}: {listing((f'{name!r} ({number:,})' for name, number in entry.items()), 20)}"
        elif isinstance(entry, list):
            yield f"{key}:"
            yield from (f"  {printable(line)}" for line in entry)
        else:
            yield f"{key}: {printable(str(entry))}"


def describe_counts(manifest: dict[str, Any]) -> str:
    def phrase(what: str, number: int) -> str:
        return f"{number:,} {what.removesuffix('s') if number == 1 and ' ' not in what else what}"

    kept, dropped = (", ".join(starmap(phrase, manifest[key].items())) for key in ("kept", "dropped"))
    if manifest.get("features") == PACKED_FEATURES:
        positions = manifest["kept"]["rows"] * manifest["max_seq_length"]
        kept += f"; padding: {manifest['kept'].get(PADDING, 0) / positions:.2%}"
    return f"{kept}; dropped: {dropped or 'nothing'}"
