"""Optimizers that can be called inside a traced function."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from modelzoo.common.checkpoints.vendor_optimizer import ARGUMENTS, group_from_vendor, state_from_vendor, vendor_name
from modelzoo.common.cstorch.session import Traced, current_backend, current_trace
from modelzoo.common.cstorch.twins import plain_twin
from modelzoo.device.optimizing import with_plain_rates
from modelzoo.device.torch_internals import undecorated
from modelzoo.errors import RunError


class Optimizer(torch.optim.Optimizer):
    """The base of a user's own, which defines `preinitialize` to make its state, and `step`.

    While a function is captured on CSX, `step` only marks its place. Each replay then runs the real one.
    """

    plain: type[torch.optim.Optimizer] | None = None  # the class of ours that this one extends
    was_skipped = False  # whether its last step overflowed, so that a scheduler waits too
    is_stepping = False
    is_scheduled = False

    def __init_subclass__(cls) -> None:
        if "step" in vars(cls):
            cls.step = _routed(vars(cls)["step"])  # type: ignore[method-assign]

    def __init__(self, params: Any, defaults: dict[str, Any]) -> None:
        torch.optim.Optimizer.__init__(self, params, defaults)
        with torch.no_grad():
            self.preinitialize()
        if backend := current_backend():
            backend.optimizers.append(self)

    def preinitialize(self) -> None:
        """Make all the state."""

    def apply(self, function: Callable[["Optimizer"], object]) -> None:
        function(self)

    def for_device(self) -> torch.optim.Optimizer:
        plain = vars(type(self)).get("plain")  # a user's subclass has none of its own
        return plain_twin(self, plain) if plain else self

    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        if traced := current_trace():
            traced.clears_gradients = True
        if (backend := current_backend()) and backend.sparsity and not backend.is_csx:
            backend.sparsity.forget_gradients()

    def state_dict(self) -> dict[str, Any]:
        return with_plain_rates(self, super().state_dict())

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Also the vendor's, whose groups lack torch's keys and whose Adam counts its steps as powers of the betas."""
        name = self.plain.__name__ if self.plain else ""
        groups: list[dict[str, Any]] = [
            own | group_from_vendor(name, stored)
            for own, stored in zip(self.param_groups, state_dict["param_groups"], strict=False)
        ]
        if len(groups) != len(state_dict["param_groups"]):
            groups = state_dict["param_groups"]  # so that torch says what is wrong
        group_of = {index: group for group in groups for index in group["params"]}
        state = state_dict["state"]
        if self.plain:
            state = {index: state_from_vendor(name, own, group_of[index]) for index, own in state.items()}
        super().load_state_dict({"state": state, "param_groups": groups})


def _routed(step: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(step)
    def routed(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
        backend = current_backend()
        if backend is None or self.is_stepping:
            return step(self, *args, **kwargs)
        if backend.traced:
            return mark_step(self, backend.traced)
        if backend.is_csx and backend.executors:
            raise RunError(
                "On CSX, optimizer.step() belongs inside the function that has @cstorch.trace. Move it there."
            )
        self.is_stepping, self.was_skipped = True, False
        try:
            call = functools.partial(step, self, *args, **kwargs)
            return backend.sparsity.step_eagerly(self, call) if backend.sparsity else call()
        finally:
            self.is_stepping = False

    return routed


def mark_step(optimizer: Optimizer, traced: Traced) -> None:
    recording = traced.recording
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    known = {id(weight) for weight in recording.weights.values()}
    if any(id(recording.recorder.known(weight)) not in known for weight in weights):
        message = (
            "The optimizer trains a tensor that is no parameter of a compiled model, and the device has only those."
        )
        recording.report("no-gradient", message, "Make it an nn.Parameter of the model, before cstorch.compile.")
    if optimizer in traced.optimizers:
        message = "The optimizer steps twice, and the device updates the weights once in a step."
        recording.report("step-order", message, "Keep one call.")
    if traced.scaler and traced.scaler.has_effect and not traced.is_unscaled:
        message = "The optimizer steps on gradients that are still scaled."
        recording.report("loss-scale", message, "Call scaler.step(optimizer) in its place.")
    has_gradients = any(weight.grad is not None for weight in weights)
    if has_gradients and not recording.has_gradients:
        message = "The gradients come from no call of backward(), and the emulator applies no others."
        recording.report("step-order", message, "Call loss.backward(), and then edit .grad as you like.")
    if not has_gradients:
        message = (
            "The optimizer steps without any gradient, so it changes nothing. The device keeps none between steps."
        )
        recording.report("step-order", message, "Call backward() before it, and zero_grad() not in between.", "warning")
    traced.optimizers.append(optimizer)
    recording.update(weights)


def with_defaults(plain: type[torch.optim.Optimizer], **defaults: Any) -> Any:
    """One of our optimizers as an `Optimizer`. It takes its positional arguments in the vendor's order."""
    names = ARGUMENTS[vendor_name(plain.__name__)].split()

    def __init__(self: Optimizer, params: Any, *args: Any, **kwargs: Any) -> None:
        if current_backend() is None:  # a program of the first release, which had no backends and our own defaults
            return plain.__init__(self, params, *args, **kwargs)
        if len(args) > len(names) or kwargs.keys() & names[: len(args)]:
            raise TypeError(f"{plain.__name__} takes params and then {', '.join(names)}, each once.")
        plain.__init__(self, params, **defaults | dict(zip(names, args, strict=False)) | kwargs)

    def step(self: Optimizer, closure: Any = None) -> Any:
        return undecorated(plain.step)(self, closure)

    members = {"__init__": __init__, "step": torch.no_grad()(step), "plain": plain, "__module__": __package__}
    return type(plain.__name__, (plain, Optimizer), members)
