"""From the fractions of `data_subset` to the rows of each folder."""

import re
from collections.abc import Sequence

from modelzoo.common.data.dataset import BatchDataset
from modelzoo.common.data.selection import Range, Subset
from modelzoo.errors import InputError


def parse_fractions(text: str) -> list[tuple[float, float]]:
    matches = [re.fullmatch(r"\s*(\d*\.?\d+)-(\d*\.?\d+)\s*", part) for part in text.split(",")]
    pairs = [(float(match[1]), float(match[2])) for match in matches if match]
    edges = [edge for pair in pairs for edge in pair]
    if not all(matches) or edges != sorted(edges) or edges[-1] > 1:
        raise ValueError(f"expected ascending fractions such as 0.0-0.5,0.7-1.0, got {text!r}.")
    return pairs


class KeptRows:
    """Which rows of one folder's data set are kept."""

    def __init__(self, dataset: BatchDataset, ranges: Sequence[Range] | None = None) -> None:
        self.dataset = dataset
        self.ranges = [(0, len(dataset))] if ranges is None else [(start, end) for start, end in ranges if start < end]

    def __len__(self) -> int:
        return sum(end - start for start, end in self.ranges)

    def narrowed(self, positions: Sequence[Range]) -> "KeptRows":
        """Those of the kept rows that lie at these positions among them."""
        ranges, offset = [], 0
        for start, end in self.ranges:
            for first, last in positions:
                ranges.append((max(start, start + first - offset), min(end, start + last - offset)))
            offset += end - start
        return KeptRows(self.dataset, ranges)

    def in_whole_records(self) -> "KeptRows":
        """A record that takes several rows goes with the range that holds its first."""
        boundary = self.dataset.record_boundary
        return KeptRows(self.dataset, [(boundary(start), boundary(end)) for start, end in self.ranges])

    def as_dataset(self) -> BatchDataset:
        return self.dataset if len(self) == len(self.dataset) else Subset(self.dataset, self.ranges)


def at_positions(folders: Sequence[KeptRows], positions: Sequence[Range]) -> list[KeptRows]:
    """Keep these positions of the folders' rows, counted through one folder after another."""
    kept, offset = [], 0
    for rows in folders:
        kept.append(rows.narrowed([(start - offset, end - offset) for start, end in positions]))
        offset += len(rows)
    return kept


def at_fractions(folders: Sequence[KeptRows], fractions: str | None) -> list[KeptRows]:
    if fractions is None:
        return list(folders)
    total = sum(map(len, folders))
    kept = at_positions(folders, [(int(start * total), int(end * total)) for start, end in parse_fractions(fractions)])
    if not any(kept):
        raise InputError(f"data_subset {fractions} keeps none of the {total} samples. Widen it.")
    return kept
