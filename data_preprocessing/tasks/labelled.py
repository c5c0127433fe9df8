"""Settling the labels of `classify` and `tokens`, and their order."""

import csv
import json
import unicodedata
from collections import Counter
from collections.abc import Sequence
from typing import Any

from modelzoo.common.data.tokenizer import find_assets
from modelzoo.console import log
from modelzoo.data_preprocessing.options import Options
from modelzoo.data_preprocessing.tasks.base import EncoderTask
from modelzoo.data_preprocessing.wording import quoted
from modelzoo.data_preprocessing.writer import ShardWriter
from modelzoo.errors import InputError

MAX_LABELS = 10_000
NO_LABEL = -100


class LabelledTask(EncoderTask):
    """Workers count each label under `label/NAME`, and `shape` counts what it writes under `written/NAME`.

    The order of the labels is the user's, the input's own, a fine-tuned model's, or sorted.
    """

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.labels: list[str] = []
        self.label_ids: dict[str, int] = {}  # by the spelling in the data
        self.gaps: list[str] = []  # numbers that no text has, and that only keep the others in their places
        self.declared: list[str] = []  # the classes that the input's files list, in their order
        names = next(csv.reader([(options.labels or "").replace("\n", " ")], skipinitialspace=True), [])
        self.given = [name.strip() for name in names]

    def declare(self, names: Sequence[str]) -> None:
        self.declared = list(dict.fromkeys([*self.declared, *names]))

    def inherited_labels(self) -> list[str]:
        """Those of the fine-tuned model that --tokenizer names, if it is one."""
        return json.loads(find_assets(str(self.options.tokenizer)).get("labels.json", "[]"))

    def survey(self, counts: Counter[str]) -> None:
        found = sorted(key.removeprefix("label/") for key in counts if key.startswith("label/"))
        self.labels = self.given or self._order(found)
        if len(self.labels) > MAX_LABELS:
            flag = "--tag_column" if self.options.task == "tokens" else "--label_column"
            raise InputError(
                f"The data has {len(self.labels):,} labels, over the limit of {MAX_LABELS:,}. "
                f"Name the right column with {flag}."
            )
        self.label_ids = {label: index for index, label in enumerate(self.labels)}
        if self.given:
            self._match_given(found)
        elif not self.declared:
            _refuse_near_twins(found)
            if lone := [label for label in found if counts[f"label/{label}"] == 1]:  # a typo, or a row of totals
                log.warning("These labels occur only once, and each becomes a class: %s.", quoted(lone, 5))

    def _order(self, found: list[str]) -> list[str]:
        if self.declared:
            return list(dict.fromkeys([*self.declared, *found]))
        inherited = self.inherited_labels()
        if inherited and set(found) <= set(inherited):
            return inherited
        if found and all(label.isdecimal() and len(label) < 9 and int(label) < MAX_LABELS for label in found):
            numbers = [str(index) for index in range(max(map(int, found)) + 1)]
            if not set(found) <= set(numbers):
                return found
            self.gaps = sorted(set(numbers) - set(found), key=int)
            if self.gaps == ["0"]:
                log.warning(
                    "The labels count from 1, so a new model would get a class 0 that no row has. To avoid that, pass "
                    "--labels %s.",
                    ",".join(numbers[1:]),
                )
            return numbers
        return sorted(found, key=lambda label: (label != "O", label))

    def _match_given(self, found: list[str]) -> None:
        """Data that has only numbers, as JSON from `datasets` does, takes the names in --labels by position.

        They count from 0, or from 1 if the highest has no name otherwise, as with AG News's 1 to 4.
        """
        first = 1 if str(len(self.given)) in found else 0
        positions = {str(first + index): index for index in range(len(self.given))}
        if set(found) <= set(positions) and not set(self.given) & set(positions):
            self.label_ids = positions
        elif unknown := [label for label in found if label not in self.label_ids]:
            commas = ", in double quotes where it has a comma" if any("," in label for label in unknown) else ""
            raise InputError(
                f"--labels lacks {quoted(unknown)}, which the data has. Add each{commas}, or mend the data."
            )

    def count_written(self, writer: ShardWriter, ids: Sequence[int]) -> None:
        writer.counts.update(f"written/{self.labels[index]}" for index in ids)

    def describe_input(self, writer: ShardWriter) -> dict[str, Any]:
        counts = {label: writer.counts[f"written/{label}"] for label in self.labels}
        return ({"labels": counts} if any(counts.values()) else {}) | super().describe_input(writer)

    def assets(self) -> dict[str, str]:
        return super().assets() | ({"labels.json": json.dumps(self.labels)} if self.labels else {})

    def facts(self) -> dict[str, Any]:
        gaps = {"class_gaps": self.gaps} if self.gaps else {}
        return super().facts() | {"labels": self.labels, "num_labels": len(self.labels) or 1} | gaps


def _refuse_near_twins(labels: list[str]) -> None:
    spellings: dict[str, str] = {}
    for label in labels:
        plain = unicodedata.normalize("NFKC", label).casefold()
        if any(map(str.isalnum, plain)):  # "$." and "$," are two parts of speech
            plain = plain.rstrip(".,;")
        if (other := spellings.setdefault(plain, label)) != label:
            raise InputError(
                f"The labels {other!a} and {label!a} differ only in case, Unicode form or a final stop. "
                "Mend the data, or list all the labels, with both of these, in --labels."
            )
