"""The static contract: every batch has the form that was compiled, and only its rows may be fewer."""

from typing import NamedTuple

from torch import Tensor

from modelzoo.device.emulator.arguments import torch_name
from modelzoo.device.emulator.findings import Finding
from modelzoo.device.host import Inputs
from modelzoo.device.torch_internals import keystr, tree_flatten_with_path
from modelzoo.errors import RunError


class TensorForm(NamedTuple):
    """What a graph fixes about one tensor of a batch."""

    dtype: str
    shape: tuple[int, ...]


Form = dict[str, TensorForm | str]  # by place in the inputs; anything but a tensor is a constant, given by its repr


class Contract(NamedTuple):
    """The batches that one compiled step accepts."""

    form: Form
    rows: int
    sizes: set[int] | None  # the rows that may come; None is any number up to `rows`

    @property
    def batched(self) -> list[str]:
        """The places of the tensors whose first axis is the batch's."""
        return [name for name, entry in self.form.items() if _length(entry) == self.rows]

    def rows_in(self, form: Form) -> int:
        lengths = (_length(form[name]) for name in self.batched if name in form)
        return next((length for length in lengths if length is not None), self.rows)


def form_of(inputs: Inputs) -> Form:
    form: Form = {}
    for position, argument in enumerate(inputs):
        root = f"input {position}" if position else "batch"
        for path, leaf in tree_flatten_with_path(argument)[0]:
            entry = TensorForm(torch_name(leaf.dtype), tuple(leaf.shape)) if isinstance(leaf, Tensor) else repr(leaf)
            form[root + keystr(path)] = entry
    return form


def _length(entry: TensorForm | str) -> int | None:
    return entry.shape[0] if isinstance(entry, TensorForm) and entry.shape else None


def first_length(form: Form) -> int:
    """The rows of a batch for which no size was stated."""
    return next((length for length in map(_length, form.values()) if length is not None), 1)


def training_sizes(rows: int, short_batch: int | None, limit: int | None) -> set[int]:
    """The rows of whole batches, of their micro-batches, and of what those leave over."""
    micro_batch = min(limit or rows, rows)
    batches = (rows, short_batch or rows)
    return {micro_batch, *batches, *(batch % micro_batch for batch in batches)}


def short_batch_finding(rows: int, whole: int) -> Finding:
    message = (
        f"An epoch ends with a batch of {rows} rows, not {whole}. Here it gets a second graph; a real device stops."
    )
    return Finding(
        "short-batch",
        "warning",
        message,
        "Give the training loader drop_last=True (train_input.drop_last).",
        clues=("drop_last=*",),
    )


def enforce(form: Form, contracts: list[Contract]) -> None:
    objections = [_objection(form, contract) for contract in contracts]
    if all(objections):
        raise RunError(f"The device runs one fixed graph, but {objections[0]}")


def _objection(form: Form, contract: Contract) -> str | None:
    rows, batched = contract.rows_in(form), contract.batched
    for name, entry in form.items():
        expected = contract.form.get(name)
        if expected is None:
            return f"{name} was not in the batch that was compiled. Give every batch the same parts."
        if entry == expected:
            continue
        if isinstance(entry, str) or isinstance(expected, str):
            return f"{name} is no tensor, and has changed from {expected!s:.40} to {entry!s:.40}. Make it one, or leave it out."
        if entry.dtype != expected.dtype:
            return f"{name} is {entry.dtype}, and was compiled as {expected.dtype}. Convert it in the loader."
        if name not in batched or entry.shape != (rows, *expected.shape[1:]):
            return (
                f"{name} has shape {list(entry.shape)}, and was compiled as {list(expected.shape)}. Pad or crop every "
                "batch to one shape, and leave group_by_length off."
            )
    if missing := contract.form.keys() - form.keys():
        return f"{min(missing)} is missing from this batch. Give every batch the same parts."
    if rows > contract.rows or (contract.sizes is not None and rows not in contract.sizes):
        fix = "Give the training loader drop_last=True." if rows < contract.rows else "Keep the batch size fixed."
        return f"this batch has {rows} rows, and {contract.rows} were compiled. {fix}"
    return None
