"""Loading a source of weights into a model."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Protocol

from torch import Tensor, nn

from modelzoo.common.checkpoints.file import Checkpoint, collect
from modelzoo.common.pytorch.lora import adapters_of, is_adapter_weight
from modelzoo.console import log
from modelzoo.errors import InputError, count


class WeightSource(Protocol):
    """Weights under our names, read one at a time."""

    @property
    def path(self) -> Path | str: ...

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]: ...

    def weight(self, name: str) -> Tensor: ...


class WeightsDiffer(InputError):
    """The model and the source do not have the same weights. What mends that may depend on the command."""

    def __init__(self, problem: str, fix: str = "") -> None:
        super().__init__(f"{problem} {fix}".strip())
        self.problem, self.fix = problem, fix


def some(names: Iterable[str], shown: int = 3) -> str:
    names = list(names)
    return ", ".join(names[:shown]) + (f" and {len(names) - shown} more" if len(names) > shown else "")


def load_weights(
    model: nn.Module,
    source: WeightSource,
    write: Callable[[Tensor, Tensor], Any] = lambda tensor, value: tensor.detach().copy_(value),
    *,
    strict: bool = True,
    heads: tuple[str, ...] = (),
    has_lora: bool = False,
) -> list[str]:
    """Copy the weights in, one at a time. Returns the names of those that the source did not give.

    Weights whose names start with one of `heads` belong to one task, so they may be absent on either side. Without
    `strict` any may be. A source without LoRA adapters leaves the model's as they start, which changes nothing. One
    that `has_lora` must find a place for all of its own.
    """
    entries = model.state_dict(keep_vars=True)
    own = {name: value for name, value in entries.items() if isinstance(value, Tensor)}
    shapes = source.shapes
    shared = [name for name in own if name in shapes]
    adapters = list(filter(is_adapter_weight, shapes))
    if own and not shared:
        raise WeightsDiffer(
            f"No weight in {source.path} matches the model: it has {some(shapes)}, and the model has {some(own)}.",
            "Use a checkpoint of this model.",
        )
    replaced = [name for name in shared if own[name].shape != shapes[name] and name.startswith(heads)]
    shared = [name for name in shared if name not in replaced]
    if different := [name for name in shared if own[name].shape != shapes[name]]:
        sizes = (f"{name} is {list(shapes[name])} there and {list(own[name].shape)} here" for name in different)
        raise WeightsDiffer(
            f"The model's shape differs from {source.path}: {some(sizes, 2)}.",
            "Give the model the checkpoint's sizes, or start afresh in another --model_dir.",
        )
    covered = {id(own[name]): name for name in shared}  # a tied weight is loaded once
    missing = [name for name, tensor in own.items() if id(tensor) not in covered]
    if not adapters:
        factors = {id(factor) for adapter in adapters_of(model) for factor in (adapter.a, adapter.b)}
        missing = [name for name in missing if id(own[name]) not in factors]
    unused = [name for name in shapes if name not in own]
    if has_lora and (dropped := [name for name in adapters if name not in own and not name.startswith(heads)]):
        raise WeightsDiffer(
            f"{source.path} has LoRA adapters that the model lacks: {some(dropped)}.",
            "Give the model the lora_params that they were trained with, or merge them first: "
            f"modelzoo convert {source.path} merged.mdl",
        )
    for names, sides in ((missing, "the model and not in {}"), (unused, "{} and not in the model")):
        if strict and (refused := [name for name in names if not name.startswith(heads)]):
            raise WeightsDiffer(f"{some(refused)}: in {sides.format(source.path)}.")
    stored = source.header["weights"] if isinstance(source, Checkpoint) else {}
    for name in shared:
        twin = covered[id(own[name])]
        if (
            name != twin
            and stored.get(name, name) != stored.get(twin, twin)
            and not source.weight(name).equal(source.weight(twin))
        ):
            raise WeightsDiffer(f"The model ties {name} to {twin}, but in {source.path} they differ.", "Untie them.")
    if replaced:
        log.warning(
            "The head of %s has another size, so an untrained one takes its place: %s.", source.path, some(replaced)
        )
    if absent := [name for name in missing if name not in replaced]:
        log.info("Not in the checkpoint, so newly initialised: %s.", some(absent))
    if unused:
        log.info("Left %s of the checkpoint unused: %s.", count(len(unused), "weight"), some(unused))

    in_model = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
    if len(own) == len(entries) and all(id(tensor) in in_model for tensor in own.values()):
        for name in covered.values():
            write(own[name], source.weight(name))
    else:  # the model shapes its own state dict, so it has to read it back too
        extra = (source.state("model_extra") if isinstance(source, Checkpoint) else None) or {}
        model.load_state_dict({name: source.weight(name) for name in shared} | extra, strict=False)
    return missing


Layout = dict[str, tuple[str, tuple[int, ...]]]  # by a weight's name: its first name if it is tied, and its shape


def layout_of(model: nn.Module) -> Layout:
    tensors, description = collect(model.state_dict(keep_vars=True), {})
    return {name: (stored, tuple(tensors[stored].shape)) for name, stored in description["weights"].items()}


def stored_layout(checkpoint: Checkpoint) -> Layout:
    return {name: (checkpoint.header["weights"][name], shape) for name, shape in checkpoint.shapes.items()}


def load_matching_weights(model: nn.Module, source: Checkpoint, write: Callable[[Tensor, Tensor], Any]) -> None:
    """Copy in the weights that have the same name and shape on both sides, and pass over the rest."""
    shapes = source.shapes
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if shapes.get(name) == tensor.shape:
            write(tensor, source.weight(name))
