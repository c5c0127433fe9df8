"""Update transforms: work on each weight just before and just after the optimizer's step.

A transform is declared by a registered name and JSON arguments, and keeps nothing in itself. So it can run wherever
the weights are: in memory, on disk, under FSDP or on a server.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from modelzoo.errors import InputError, RunError, suggest

State = dict[str, Any]  # tensors and JSON values


class Site(NamedTuple):
    """One weight, with what a transform may read and edit beside it. Under FSDP the tensors are `DTensor`s."""

    name: str
    weight: Tensor
    state: State  # of this transform for this weight. It starts empty, and is kept where the optimizer's is.
    optimizer_state: State
    step: int  # the updates done before this one, without those that were skipped

    @property
    def gradient(self) -> Tensor:
        assert self.weight.grad is not None
        return self.weight.grad


@dataclass(frozen=True)
class UpdateTransform:
    """The base of transforms. A subclass is a frozen dataclass whose fields are its JSON arguments.

    The hooks run without autograd, and edit tensors in place. `before_step` and `after_step` are called for each weight
    that has a gradient, and not in a step that is skipped. The weights come in the same order on every rank.
    """

    name: ClassVar[str]

    def weight_names(self) -> Collection[str] | None:
        """The weights that it works on, all of which the model must have. None is any."""
        return None

    def prepare(self, site: Site) -> None:
        """Called on the host for each of `weight_names`: before the first step, and whenever the host may have edited it."""

    def gradient_for_norm(self, site: Site, gradient: Tensor) -> Tensor:
        """What counts towards the norm, of this rank's shard of a gradient that is still scaled."""
        return gradient

    def gradient_for_host(self, site: Site, gradient: Tensor) -> Tensor:
        """What a user's code is to see of a gradient, or of one backward pass's part of it, before `before_step`."""
        return gradient

    def before_step(self, site: Site) -> None:
        """The gradient is unscaled and clipped by norm."""

    def after_step(self, site: Site) -> None:
        """The optimizer has updated the weight."""

    def statistics(self, states: Mapping[str, State], step: int) -> dict[str, float]:
        """Scalars to log, from its state by weight."""
        return {}

    def own_code(self) -> str | None:
        """What it would run that no server has, as the subject of a sentence."""
        return None if TRANSFORMS.get(self.name) is type(self) else f"The update transform {type(self).__name__}"

    def arguments(self) -> dict[str, Any]:
        """The JSON from which `from_arguments` makes this transform again."""
        return asdict(self)

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any]) -> Self:
        return cls(**arguments)


TRANSFORMS: dict[str, type[UpdateTransform]] = {}

Transform = TypeVar("Transform", bound=UpdateTransform)


def register_transform(kind: type[Transform]) -> type[Transform]:
    """A class decorator. A server knows only the transforms that are registered in its own process."""
    TRANSFORMS[kind.name] = kind
    return kind


def make_transform(name: str, arguments: Mapping[str, Any]) -> UpdateTransform:
    if name not in TRANSFORMS:
        raise InputError(f"The update transform {name!r:.80} is not registered here. {suggest(name, TRANSFORMS)}")
    return TRANSFORMS[name].from_arguments(arguments)


@register_transform
@dataclass(frozen=True)
class ClipByValue(UpdateTransform):
    """Clamp every element of every gradient to between `-limit` and `limit`."""

    name = "clip_by_value"
    limit: float

    def before_step(self, site: Site) -> None:
        site.gradient.clamp_(-self.limit, self.limit)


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
        self.steps = 0  # the updates done. The `Stepper` counts them; set this to resume.
        self._place = place

    def __bool__(self) -> bool:
        return bool(self.transforms)

    def _sites(self, name: str, weight: Tensor, optimizer: Optimizer | None) -> Iterator[tuple[UpdateTransform, Site]]:
        for label, transform in self.transforms.items():
            names = transform.weight_names()
            if names is None or name in names:
                own = self._state_of(name, label)
                yield transform, Site(name, weight, own, _state_in(optimizer, weight), self.steps)

    @torch.no_grad()
    def prepare(
        self, weights: Mapping[str, Tensor], optimizer: Optimizer | None, put_away: Callable[[Site], None]
    ) -> None:
        for label, transform in self.transforms.items():
            for name in transform.weight_names() or ():
                if name not in weights:
                    raise RunError(
                        f"{name} was renamed or removed, and {transform.name} applies to it. Make that change where "
                        "the model is built."
                    )
                weight = weights[name]
                site = Site(name, weight, self._state_of(name, label), _state_in(optimizer, weight), self.steps)
                transform.prepare(site)
                put_away(site)

    @torch.no_grad()
    def gradient_for_norm(self, name: str, weight: Tensor, gradient: Tensor, optimizer: Optimizer) -> Tensor:
        for transform, site in self._sites(name, weight, optimizer):
            gradient = transform.gradient_for_norm(site, gradient)
        return gradient

    @torch.no_grad()
    def gradient_for_host(self, name: str, weight: Tensor, gradient: Tensor, optimizer: Optimizer | None) -> Tensor:
        for transform, site in self._sites(name, weight, optimizer):
            gradient = transform.gradient_for_host(site, gradient)
        return gradient

    @torch.no_grad()
    def before_step(self, weights: Mapping[str, Tensor], optimizer: Optimizer) -> None:
        for name, weight in weights.items():
            for transform, site in self._sites(name, weight, optimizer):
                transform.before_step(site)

    @torch.no_grad()
    def after_step(self, weights: Mapping[str, Tensor], optimizer: Optimizer) -> None:
        for name, weight in weights.items():
            for transform, site in self._sites(name, weight, optimizer):
                transform.after_step(site)

    def statistics(self) -> dict[str, float]:
        states = self.state_dict()
        scalars: dict[str, float] = {}
        for label, transform in self.transforms.items():
            scalars |= transform.statistics(states.get(label, {}), self.steps)
        return scalars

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
                self.load_state(label, name, state)

    def load_state(self, label: str, name: str, state: State) -> None:
        """The same for one transform and one weight."""
        for key, value in state.items():
            if self._place and isinstance(value, Tensor):
                value = self._place(value, name)
            self._state_of(name, label)[key] = value


def _state_in(optimizer: Optimizer | None, weight: Tensor) -> State:
    return optimizer.state.get(weight, {}) if optimizer else {}
