"""What a cell in a column of labels means: a class, a number, or a list of classes."""

import ast
import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

from modelzoo.data_preprocessing.reading.fields import lone_surrogate

WITHHELD = "-1"  # how GLUE's test splits, and others from Hugging Face, mark a label that is not given
MAX_LIST_CHARS = 1 << 20

_MISSING = ("", "-", "N/A", "#N/A", "NULL", "NaN", "nan")
_WHOLE = re.compile(r"\+?(-?[0-9]{1,100})([.,]0{1,2})?")  # a spreadsheet may save 1 as 1.0
_FRACTION = re.compile(r"[-+]?[0-9]*[.,][0-9]+([eE][-+]?[0-9]+)?")
_QUOTED = r"""'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+\""""
_ITEM = re.compile(rf"{_QUOTED}|-?[0-9][0-9.]*+")
_LIST = re.compile(rf"\[\s*+(?:(?:{_ITEM.pattern})[\s,]*+)*+\]")  # as JSON, Python or NumPy writes one


def is_missing(cell: Any) -> bool:
    return cell is None or (not isinstance(cell, list) and str(cell).strip() in _MISSING)


def is_whole_number(cell: Any) -> bool:
    return bool(_WHOLE.fullmatch(str(cell).strip()))


def _text_of(cell: Any) -> str:
    if is_missing(cell):
        raise ValueError(f"the label is missing ({cell!r}). Mend it; if no text has a label, pass --no_labels.")
    if isinstance(cell, list | dict):
        raise ValueError(f"the label is a {type(cell).__name__}. Name another column with --label_column.")
    if problem := lone_surrogate(str(cell)):
        raise ValueError(problem)
    return str(cell).strip().replace("\u2212", "-")


def class_name(cell: Any, names: Sequence[str] = (), allow_fractions: bool = False) -> str:
    """`names` are what the file says that its numbers stand for."""
    text = _text_of(cell)
    if isinstance(cell, float) and math.isinf(cell):
        raise ValueError(f"the label {text} is not a class.")
    if whole := _WHOLE.fullmatch(text):
        text = str(int(whole[1]))
        if names and text != WITHHELD:
            if not 0 <= int(text) < len(names):
                raise ValueError(f"the label is {text}, and the file names only {len(names)} classes.")
            return names[int(text)]
    elif _FRACTION.fullmatch(text) and not allow_fractions:
        several = " If it lists two classes, pass --multi_label." if "," in text else ""
        raise ValueError(f"the label {text} is not a class. To predict numbers, pass --regression.{several}")
    return text


def number(cell: Any) -> float:
    text = _text_of(cell)
    if re.fullmatch(r"[-+]?[1-9][0-9]{0,2},[0-9]{3}", text):
        raise ValueError(f"{text} could have a decimal comma or a thousands separator. Write it with a point.")
    try:
        value = float(text.replace(",", "."))
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise ValueError(f"the label {text[:60]!r} is not a number. For classes, leave out --regression.")
    return value


def _written_list(cell: Any) -> list[Any] | None:
    """The items of a list, or of one written out in brackets."""
    if isinstance(cell, list):
        return cell
    if not isinstance(cell, str) or len(cell) > MAX_LIST_CHARS or not _LIST.fullmatch(cell.strip()):
        return None
    try:
        items = [ast.literal_eval(item) for item in _ITEM.findall(cell)]
        # JSON writes some characters as two halves.
        return [i.encode("utf-16", "surrogatepass").decode("utf-16") if isinstance(i, str) else i for i in items]
    except (ValueError, SyntaxError):
        return None


def items_of(cell: Any) -> list[Any]:
    """The labels that a cell lists: in brackets, or with commas, semicolons or bars between them."""
    if (items := _written_list(cell)) is not None:
        return items
    if is_missing(cell):
        return []
    if not isinstance(cell, str):
        return [cell]
    text = cell.strip()
    if text.startswith("[") and text.endswith("]"):
        text = text[1:-1]
    return [item for item in re.split("[,;|]", text) if item.strip()]


def lists_labels(cell: Any, by_commas: bool, decimal_commas: bool) -> bool:
    """Whether a cell shows that its column holds several labels to a text."""
    if _written_list(cell) is not None:
        return True
    if not by_commas or not isinstance(cell, str) or "," not in cell:
        return False
    text = cell.strip()
    return not _WHOLE.fullmatch(text) and not (decimal_commas and _FRACTION.fullmatch(text))


def is_set(cell: Any) -> bool:
    """A cell that says whether one class applies."""
    text = _text_of(cell).lower()
    if not re.fullmatch(r"[01]([.,]0*)?|true|false", text):
        raise ValueError(f"{text[:60]!r} should be 0 or 1, for whether the class applies.")
    return text.startswith(("1", "true"))


def are_multi_hot(cells: Iterable[Any]) -> bool:
    """Whether the lists all have one length and hold only 0 and 1, so that they give a place to each class."""
    lengths = set()
    for items in map(items_of, cells):
        lengths.add(len(items))
        if len(lengths) > 1 or not all(
            str(item).strip() in ("0", "1", "0.0", "1.0", "True", "False") for item in items
        ):
            return False
    return max(lengths, default=0) > 1
