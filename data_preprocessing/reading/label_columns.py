"""Which columns of a file hold the texts to classify, and which their labels."""

from pathlib import Path

from modelzoo.data_preprocessing.reading.fields import RecordFile, is_identifier
from modelzoo.data_preprocessing.reading.files import kind_of
from modelzoo.data_preprocessing.reading.reader import Reader
from modelzoo.data_preprocessing.reading.records import RECORD_KINDS, open_records
from modelzoo.data_preprocessing.reading.tables import Table
from modelzoo.data_preprocessing.wording import quoted
from modelzoo.errors import InputError

TEXT_COLUMNS = [
    ("sentence1", "sentence2"),
    ("question1", "question2"),
    ("premise", "hypothesis"),
    ("question", "sentence"),
    ("text_a", "text_b"),
    ("#1 String", "#2 String"),
    ("sentence",),
    ("text",),
    ("review",),
    ("comment",),
    ("message",),
]
LABEL_COLUMNS = (
    *("gold_label", "label", "labels", "is_duplicate", "sentiment"),
    *("class", "category", "target", "quality", "score"),
)
_USUAL = ("text", "label", *(name for names in TEXT_COLUMNS for name in names), *LABEL_COLUMNS)


class LabelledFile:
    """A file of records with its one or two columns of `texts`, and its columns of `labels`.

    There is one column of labels, or none, or with `--multi_label` one for each class. A file of the test split may
    have fewer columns than the flags name.
    """

    def __init__(self, reader: Reader, path: Path, is_test: bool) -> None:
        self.options, self.is_test = reader.options, is_test
        text_columns, label_column = self.options.text_columns, self.options.label_column
        self._text_names = text_columns.split(",") if text_columns else []
        self._label_names = [label_column] if label_column else []
        if label_column and self.options.multi_label:
            self._label_names = label_column.split(",")
        chosen = {"text_columns": self._text_names, "label_column": self._label_names}
        opener = open_records if kind_of(path) in RECORD_KINDS else Table
        self.file: RecordFile = opener(reader, path, _USUAL, chosen)
        self.file.refuse_if_empty()
        self.labels = self._label_columns()
        self.texts = self._text_columns()
        if isinstance(self.file, Table):
            self.file.free_text = self.texts[0]
        if self.options.no_labels:
            self.labels = []
        elif not self.labels and not self._may_lack_labels():
            raise self._refusal("Name the one with labels with --label_column, or pass --no_labels.")
        elif set(self.labels) & set(self.texts):
            raise self._refusal("Name different ones with --text_columns and --label_column.")

    def _all_of(self, names: list[str] | tuple[str, ...]) -> list[str]:
        found = [column for name in names if (column := self.file.find(name))]
        return found if len(found) == len(names) else []

    def _label_columns(self) -> list[str]:
        if self._label_names:
            return self._all_of(self._label_names)
        usual = self.file.find(*LABEL_COLUMNS)
        return [usual] if usual else []

    def _text_columns(self) -> list[str]:
        texts = self._all_of(self._text_names)
        if not self._text_names or (self.is_test and not texts):
            texts = next(filter(None, map(self._all_of, TEXT_COLUMNS)), [])
            if self._text_names and texts and len(texts) == len(self._text_names):
                self.labels = [name for name in self.labels if name not in texts]  # the positions do not fit this file
            elif self._text_names:
                texts = []
        others = [column for column in self.file.columns if column not in self.labels]
        if len(others) > 1:
            others = [column for column in others if not is_identifier(column)]
        if not texts and not self._text_names and len(others) == 1:
            texts = others
        if not 1 <= len(texts) <= 2:
            raise self._refusal("Name the one or two that hold text with --text_columns.")
        return texts

    def _may_lack_labels(self) -> bool:
        if self.is_test:
            return True
        has_only_texts = len(self.file.columns) == len(self.texts)
        return not self._label_names and (has_only_texts or "test" in self.file.path.name)

    def _refusal(self, advice: str) -> InputError:
        return InputError(f"{self.file.path} has the columns {quoted(self.file.columns, 30)}. {advice}")
