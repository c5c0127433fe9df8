"""For a model's `data.py`: data sets, the readers of our shards and the vendor's folders, and predictions."""

from modelzoo.common.data.classes import MASK_VALUES
from modelzoo.common.data.dataset import BatchDataset, Output, Record
from modelzoo.common.data.idx import read_mnist
from modelzoo.common.data.info import DataInfo, Texts
from modelzoo.common.data.manifest import fingerprint_of
from modelzoo.common.data.permutation import permute
from modelzoo.common.data.shards import Shards
from modelzoo.common.data.text import RowTable, TokenDataset, without_padding
from modelzoo.common.data.tokenizer import Tokenizer, word_pieces
from modelzoo.common.data.vendor_text import CsvTable, Lines, MemoryTable, literal, padded, read_meta, read_vocabulary
from modelzoo.console import log
from modelzoo.data_preprocessing.reading.tables import glue_rows
from modelzoo.files import atomic
from modelzoo.kit.windows import window_loader

__all__ = [
    "MASK_VALUES",
    "BatchDataset",
    "CsvTable",
    "DataInfo",
    "Lines",
    "MemoryTable",
    "Output",
    "Record",
    "RowTable",
    "Shards",
    "Texts",
    "TokenDataset",
    "Tokenizer",
    "atomic",
    "fingerprint_of",
    "glue_rows",
    "literal",
    "log",
    "padded",
    "permute",
    "read_meta",
    "read_mnist",
    "read_vocabulary",
    "window_loader",
    "without_padding",
    "word_pieces",
]
