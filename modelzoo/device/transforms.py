"""Update transforms: work on each weight just before and just after the optimizer's step.

A transform is declared by a registered name and JSON arguments, and keeps nothing in itself. So it can run wherever
the weights are: in memory, on disk, under FSDP or on a server.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor

from modelzoo.errors import InputError, suggest

State = dict[str, Any]  # tensors and JSON values


@dataclass(frozen=True)
class UpdateTransform:
    """The base of transforms. A subclass is a frozen dataclass whose fields are its JSON arguments.

    Both hooks are called, without autograd, for each weight that has a gradient, and not in a step that is skipped.
    `state` belongs to this transform and this weight. Like an optimizer's, it starts empty, is kept beside the weight,
    and should be updated in place. The weights come in no promised order. Under FSDP the tensors are `DTensor`s.
    """

    name: ClassVar[str]

    def before_step(self, name: str, weight: Tensor, gradient: Tensor, state: State) -> None:
        """The gradient is unscaled and clipped by norm. Edit it in place."""

    def after_step(self, name: str, weight: Tensor, state: State) -> None:
        """The optimizer has updated the weight. Edit it in place."""

    def declaration(self) -> dict[str, Any]:
        """The arguments from which `make_transform` makes this transform again."""
        return {"name": self.name, "arguments": asdict(self)}


TRANSFORMS: dict[str, type[UpdateTransform]] = {}

Transform = TypeVar("Transform", bound=UpdateTransform)


def register_transform(kind: type[Transform]) -> type[Transform]:
    """A class decorator. A server knows only the transforms that are registered in its own process."""
    TRANSFORMS[kind.name] = kind
    return kind


def make_transform(name: str, arguments: Mapping[str, Any]) -> UpdateTransform:
    if name not in TRANSFORMS:
        raise InputError(f"The update transform {name!r:.80} is not registered here. {suggest(name, TRANSFORMS)}")
    return TRANSFORMS[name](**arguments)


@register_transform
@dataclass(frozen=True)
class ClipByValue(UpdateTransform):
    """Clamp every element of every gradient to between `-limit` and `limit`."""

    name = "clip_by_value"
    limit: float

    def before_step(self, name: str, weight: Tensor, gradient: Tensor, state: State) -> None:
        gradient.clamp_(-self.limit, self.limit)


class TransformChain:
    """A run's transforms, in order, and their state.

    `place(tensor, weight_name)` puts a loaded tensor where the state of that weight is kept.
    """

    def __init__(
        self, transforms: Sequence[UpdateTransform] = (), place: Callable[[Tensor, str], Tensor] | None = None
    ) -> None:
        self.transforms: dict[str, UpdateTransform] = {}  # by label: the name, numbered if it is used again
        for position, transform in enumerate(transforms):
            label = f"{transform.name}_{position}" if transform.name in self.transforms else transform.name
            self.transforms[label] = transform
        self.state: dict[str, dict[str, State]] = {}  # by the weight's name, and then by label
        self._place = place

    def __bool__(self) -> bool:
        return bool(self.transforms)

    @torch.no_grad()
    def before_step(self, weights: Mapping[str, Tensor]) -> None:
        for name, weight in weights.items():
            assert weight.grad is not None
            for label, transform in self.transforms.items():
                transform.before_step(name, weight, weight.grad, self._state_of(name, label))

    @torch.no_grad()
    def after_step(self, weights: Mapping[str, Tensor]) -> None:
        for name, weight in weights.items():
            for label, transform in self.transforms.items():
                transform.after_step(name, weight, self._state_of(name, label))

    def _state_of(self, name: str, label: str) -> State:
        return self.state.setdefault(name, {}).setdefault(label, {})

    def state_dict(self) -> dict[str, dict[str, State]]:
        """The state itself, not a copy, by label and then by weight. It is empty if no transform keeps any."""
        saved: dict[str, dict[str, State]] = {}
        for name, states in self.state.items():
            for label, state in states.items():
                if state:
                    saved.setdefault(label, {})[name] = state
        return saved

    def load_state_dict(self, saved: Mapping[str, Mapping[str, State]]) -> None:
        """Take whole tensors. The state of a transform that is no longer in the chain is left out."""
        self.state.clear()
        for label in saved.keys() & self.transforms.keys():
            for name, state in saved[label].items():
                for key, value in state.items():
                    if self._place and isinstance(value, Tensor):
                        value = self._place(value, name)
                    self._state_of(name, label)[key] = value
