"""A traced function on CSX: its body runs once, to be captured, and each call replays that."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from modelzoo.common.cstorch import backends
from modelzoo.common.cstorch.frozen import FrozenValues, changed_by_loop
from modelzoo.common.cstorch.optim.lr_scheduler import make_rates_live
from modelzoo.common.cstorch.optim.optimizer import Optimizer
from modelzoo.common.cstorch.results import OnDevice, callers_line, on_host
from modelzoo.common.cstorch.session import Backend, Traced
from modelzoo.common.cstorch.wafer import NothingLeftToCheck, Wafer
from modelzoo.device.emulator import contract
from modelzoo.device.emulator.findings import Finding
from modelzoo.device.emulator.tracing.whole_step import Recording, WholeStep, capture_whole_step
from modelzoo.device.replay import Replay
from modelzoo.device.torch_internals import FakeTensor, tree_flatten, tree_map_only, tree_unflatten
from modelzoo.errors import RunError


def _is_input(leaf: object) -> bool:
    return isinstance(leaf, Tensor) and not isinstance(leaf, nn.Parameter)


class ReplayedStep:
    """One traced function, in one executor."""

    def __init__(
        self,
        function: Callable[..., Any],
        backend: Backend,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        caller: FrameType,
    ) -> None:
        self.function, self.backend = function, backend
        self.wafer: Wafer = backend.wafer
        if backend.is_checked_by_flag and self.wafer.has_compiled(function):
            raise NothingLeftToCheck
        self.device = self.wafer.open()
        self._call_line = callers_line()
        self._contract = contract.Contract(
            form := self._form(args, kwargs), rows := contract.first_length(form), {rows}
        )
        self._frozen = FrozenValues(function, args, kwargs, self.device.model, self._call_line)
        findings = list(self._frozen.foreseen(changed_by_loop(caller)))

        self.step, self.traced = self._capture(args, kwargs)
        findings += self._frozen.changed(args, kwargs)
        findings += self._check_update()
        findings += backend.executors[-1].findings()
        program = replace(self.step.program, findings=[*self.step.program.findings, *findings])
        backend.executors[-1].has_fetched |= program.nesting is None or bool(self._placeholders()[1])
        self._settings = self._group_settings()
        self._is_first_call = True
        self.wafer.add_step(function, program, self.traced.optimizers)
        if program.nesting is None:  # the capture failed, so the loop has no result to go on with
            self.wafer.publish()
            raise NothingLeftToCheck

    def _form(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> contract.Form:
        form = contract.form_of(tree_map_only(nn.Parameter, lambda weight: None, (*args, kwargs)))
        return {name: entry for name, entry in form.items() if isinstance(entry, contract.TensorForm)}

    def _capture(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[WholeStep, Traced]:
        leaves, nesting = tree_flatten((args, kwargs))
        passes: list[Traced] = []

        def body(recording: Recording, *stand_ins: Tensor) -> Any:
            remaining = iter(stand_ins)
            own_args, own_kwargs = tree_unflatten(
                [next(remaining) if _is_input(one) else one for one in leaves], nesting
            )
            passes.append(traced := Traced(recording))
            with self._tracing(traced):
                return self.function(*own_args, **own_kwargs)

        inputs = self.device.as_inputs(tuple(on_host(leaf) for leaf in leaves if _is_input(leaf)))
        step = capture_whole_step(self.device.model, body, inputs, self._contract.rows)
        self.wafer.is_capturing = False
        return step, passes[0]

    @contextmanager
    def _tracing(self, traced: Traced) -> Iterator[None]:
        def refuse_torchs_own(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
            if not isinstance(optimizer, Optimizer):
                name = type(optimizer).__name__
                message = f"{name} is not one of cstorch's optimizers, so the device would not keep its state."
                traced.recording.report(
                    "frozen-value", message, f"Use cstorch.optim.{name}, or subclass cstorch.optim.Optimizer."
                )
                optimizer.zero_grad()  # so that its step does nothing

        backend = self.backend
        groups = [group for optimizer in backend.optimizers for group in optimizer.param_groups]
        before = [dict(group) for group in groups]
        backend.traced, self.wafer.is_capturing = traced, True
        try:
            for optimizer in backend.optimizers:
                if optimizer.is_scheduled:
                    make_rates_live(optimizer, traced)
            with register_optimizer_step_pre_hook(refuse_torchs_own):
                yield
        finally:
            backend.traced = None
            for group, old in zip(groups, before, strict=True):
                if isinstance(group["lr"], Tensor):
                    traced.set_keys += ["lr"] * isinstance(group["lr"], FakeTensor)  # computed by the step itself
                    group["lr"] = old["lr"]
                traced.set_keys += [key for key in old if key != "params" and group[key] != old[key]]

    def _check_update(self) -> Iterator[Finding]:
        if self.step.program.training and not self.traced.optimizers and not self.step.before_update.touches_model:
            message = "The step computes gradients and no optimizer steps. The device keeps none for the next step."
            fix = (
                "Call optimizer.step() in every step. To accumulate, raise the batch size: the device splits it itself."
            )
            yield Finding.at(self._call_line, "step-order", message, fix, "warning")
        if self.traced.set_keys:
            yield self._frozen_setting(self.traced.set_keys[0])

    def _frozen_setting(self, key: str) -> Finding:
        message = (
            f"The optimizer's {key} is set from Python, and the device keeps the value that the step was traced with."
        )
        fix = "Use a scheduler of cstorch.optim.lr_scheduler, and step it inside the traced function."
        return Finding.at(self._call_line, "frozen-value", message, fix, "warning")

    def _group_settings(self) -> list[dict[str, Any]]:
        return [dict(group) for optimizer in self.traced.optimizers for group in optimizer.param_groups]

    def _undo_settings_from_python(self) -> None:
        groups = [group for optimizer in self.traced.optimizers for group in optimizer.param_groups]
        for group, traced_with in zip(groups, self._settings, strict=False):
            for key in (key for key in traced_with if key != "params" and group[key] != traced_with[key]):
                self.wafer.report(self._frozen_setting(key))
                group[key] = traced_with[key]

    def _placeholders(self) -> Any:
        """The step's result and its host calls, with zeros for values."""
        program = self.step.program
        values = (program.graph.values[value] for value in self.step.results)
        return program.unpack([torch.zeros((), dtype=getattr(torch, one.dtype)).expand(one.shape) for one in values])

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._is_first_call:
            self._check_later_call(args, kwargs)
        self._is_first_call = False
        result = self._replay(args, kwargs) if self.backend.is_e2e_execution else self._placeholders()[0]
        return tree_map_only(Tensor, lambda tensor: tensor.as_subclass(OnDevice), result)

    def _check_later_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        contract.enforce(self._form(args, kwargs), [self._contract])
        if backends.csx.debug.retrace_every_iteration:
            if self._capture(args, kwargs)[0].program.graph != self.step.program.graph:
                raise RunError(
                    "The step's ops differ from those of its first trace, and the device runs one fixed graph."
                )
            return
        for finding in self._frozen.changed(args, kwargs):
            self.wafer.report(finding)
        self._undo_settings_from_python()

    def _replay(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        optimizers, scaler, trains = self.traced.optimizers, self.traced.scaler, self.step.program.training
        stepper = self.wafer.stepper_for(optimizers, scaler)
        replay = Replay(self.step, self.device)
        inputs = [on_host(leaf) for leaf in tree_flatten((args, kwargs))[0] if _is_input(leaf)]
        replay.run_on_device(inputs, stepper.loss_scale.value)
        if trains:
            with _really_stepping(optimizers):
                replay.update(stepper, is_applied=bool(optimizers))
        for optimizer in optimizers:
            optimizer.was_skipped = bool(scaler and scaler.overflowed)  # type: ignore[attr-defined]
        result, calls = replay.finish(stepper)
        for call in calls:
            call.function(*call.args, **call.kwargs)
        self._settings = self._group_settings()
        return result


@contextmanager
def _really_stepping(optimizers: list[Any]) -> Iterator[None]:
    for optimizer in optimizers:
        optimizer.is_stepping = True
    try:
        yield
    finally:
        for optimizer in optimizers:
            optimizer.is_stepping = False
