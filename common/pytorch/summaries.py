"""Values that a model reports from inside `forward`. The harness writes them on log steps; elsewhere they do nothing."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal, NamedTuple

from torch import Tensor

from modelzoo.common.pytorch.layers import checks
from modelzoo.device import on_host

__all__ = ["scalar_summary", "summarize_image", "summarize_scalar", "summarize_tensor", "tensor_summary"]


class Summary(NamedTuple):
    """One value that the model has reported during a step."""

    kind: Literal["scalar", "tensor", "image"]
    name: str
    value: Tensor | float


_collected: ContextVar[list[Summary] | None] = ContextVar("summaries", default=None)


def _receive(kind: Literal["scalar", "tensor", "image"], name: str, value: Tensor | float) -> None:
    if (collected := _collected.get()) is not None:
        collected.append(Summary(kind, name, value.clone() if isinstance(value, Tensor) else value))


def summarize_scalar(name: str, value: Tensor | float, reduction: str | None = None) -> None:
    """Goes to TensorBoard and `metrics.jsonl`. A tensor of several elements needs a reduction."""
    if reduction is not None and isinstance(value, Tensor):
        checks.one_of("reduction", reduction, ("mean", "max", "min", "sum"))
        value = getattr(value.detach().float(), reduction)()
    if isinstance(value, Tensor) and value.numel() != 1:
        raise ValueError(f"value: expected one number for {name!r}, got shape {list(value.shape)}. Pass a reduction.")
    on_host(_receive, "scalar", name, value)


def summarize_tensor(name: str, value: Tensor) -> None:
    """Goes to TensorBoard as a histogram, and whole to `tensors/` in the model directory."""
    on_host(_receive, "tensor", name, value)


def summarize_image(name: str, image: Tensor) -> None:
    """Goes to TensorBoard. The image is [1 or 3, height, width], with values from 0 to 1."""
    checks.shape("image", image, (1, *image.shape[-2:]), (3, *image.shape[-2:]))
    on_host(_receive, "image", name, image)


scalar_summary, tensor_summary = summarize_scalar, summarize_tensor


@contextmanager
def collecting(wanted: bool = True) -> Iterator[list[Summary]]:
    collected: list[Summary] = []
    token = _collected.set(collected if wanted else None)
    try:
        yield collected
    finally:
        _collected.reset(token)
