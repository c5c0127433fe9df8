"""The static contract: every batch has the form that was compiled, and only its rows may be fewer."""

from typing import Any, NamedTuple

from torch import Tensor
from torch.utils._pytree import keystr, tree_flatten_with_path

from modelzoo.device.emulator.arguments import torch_name
from modelzoo.device.emulator.findings import Finding
from modelzoo.errors import RunError

Form = dict[str, tuple[str, tuple[int, ...]] | str]  # by place in the inputs: a tensor's type and shape, or a constant


class Compiled(NamedTuple):
    form: Form
    rows: int
    sizes: set[int] | None  # the rows that may come; None is any number up to `rows`


def form_of(inputs: tuple[Any, ...]) -> Form:
    return {
        ("batch" if path[0].idx == 0 else f"input {path[0].idx}") + keystr(path[1:]): (  # type: ignore[attr-defined]
            (torch_name(leaf.dtype), tuple(leaf.shape)) if isinstance(leaf, Tensor) else repr(leaf)
        )
        for path, leaf in tree_flatten_with_path(inputs)[0]
    }


def rows_of(form: Form) -> int:
    return next((entry[1][0] for entry in form.values() if not isinstance(entry, str) and entry[1]), 1)


def short_batch_finding(rows: int, whole: int) -> Finding:
    message = (
        f"An epoch ends with a batch of {rows} rows, not {whole}. Here it gets a second graph; a real device stops."
    )
    return Finding(
        "short-batch", "warning", message, "Give the training loader drop_last=True (train_input.drop_last)."
    )


def enforce(form: Form, compiled: list[Compiled]) -> None:
    objections = [_objection(form, one) for one in compiled]
    if all(objections):
        raise RunError(f"The device runs one fixed graph, but {objections[0]}")


def _objection(form: Form, compiled: Compiled) -> str | None:
    rows = rows_of(form)
    for name, entry in form.items():
        expected = compiled.form.get(name)
        if expected is None:
            return f"{name} was not in the batch that was compiled. Give every batch the same parts."
        if isinstance(entry, str) or isinstance(expected, str):
            if entry != expected:
                return f"{name} is no tensor, and has changed from {expected!s:.40} to {entry!s:.40}. Make it one, or leave it out."
        elif entry[0] != expected[0]:
            return f"{name} is {entry[0]}, and was compiled as {expected[0]}. Convert it in the loader."
        elif entry[1] != expected[1] and (expected[1][:1] != (compiled.rows,) or entry[1] != (rows, *expected[1][1:])):
            return (
                f"{name} has shape {list(entry[1])}, and was compiled as {list(expected[1])}. Pad or crop every batch to "
                "one shape, and leave group_by_length off."
            )
    if missing := compiled.form.keys() - form.keys():
        return f"{min(missing)} is missing from this batch. Give every batch the same parts."
    if rows > compiled.rows or (compiled.sizes is not None and rows not in compiled.sizes):
        fix = "Give the training loader drop_last=True." if rows < compiled.rows else "Keep the batch size fixed."
        return f"this batch has {rows} rows, and {compiled.rows} were compiled. {fix}"
    return None
