"""A traced function on CSX: its body runs once, to be captured, and each call replays that."""

import inspect
import linecache
import re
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
from modelzoo.common.cstorch.wafer import CheckCutShort, NothingLeftToCheck, Wafer
from modelzoo.device.emulator import contract
from modelzoo.device.emulator.findings import Finding
from modelzoo.device.emulator.tracing.whole_step import Recording, WholeStep, capture_whole_step
from modelzoo.device.replay import Replay
from modelzoo.device.torch_internals import FakeTensor, tree_flatten, tree_map_only, tree_unflatten
from modelzoo.errors import RunError

MOST_CHECKED_CALLS = 1000


def _is_input(leaf: object) -> bool:
    return isinstance(leaf, Tensor) and not isinstance(leaf, nn.Parameter)


def _inputs_among(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    return [leaf for leaf in tree_flatten((args, kwargs))[0] if _is_input(leaf)]


def step_for(
    function: Callable[..., Any], backend: Backend, args: tuple[Any, ...], kwargs: dict[str, Any], caller: FrameType
) -> Callable[[tuple[Any, ...], dict[str, Any]], Any]:
    """For a function's first call in an executor. A check passes through later epochs, to reach the steps after them."""
    wafer: Wafer = backend.wafer
    if not backend.is_checked_by_flag:
        return ReplayedStep(function, backend, args, kwargs, caller)
    wafer.checked_calls += 1
    if wafer.checked_calls > MOST_CHECKED_CALLS:
        raise CheckCutShort(f"the script has started {MOST_CHECKED_CALLS:,} executors, and may never end")
    key = function, backend.root.training, torch.is_grad_enabled()
    if key not in wafer.checked:
        wafer.checked[key] = ReplayedStep(function, backend, args, kwargs, caller)
        return wafer.checked[key]
    return lambda args, kwargs: _on_device(wafer.checked[key].placeholders()[0])


def _may_clear_gradients(function: Callable[..., Any]) -> bool:
    """`model.zero_grad()` and `weight.grad = None` leave no trace, so the step's file is searched for them."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    text = "".join(linecache.getlines(code.co_filename)) if code else ""
    return not text or bool(re.search(r"zero_grad\(|\.grad\b", text))


def _on_device(result: Any) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.as_subclass(OnDevice), result)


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
        self.device = self.wafer.open()
        self._call_line = callers_line()
        form = self._form(args, kwargs)
        rows = contract.first_length(form)
        self._contract = contract.Contract(form, rows, {rows})
        self._first_inputs = _inputs_among(args, kwargs)
        self._frozen = FrozenValues(function, args, kwargs, self.device.model, self._call_line)
        findings = list(self._frozen.foreseen(changed_by_loop(caller)))

        self.step, self.traced = self._capture(args, kwargs)
        findings += self._frozen.changed(args, kwargs)
        findings += self._check_update()
        findings += backend.executors[-1].findings()
        program = replace(self.step.program, findings=[*self.step.program.findings, *findings])
        backend.executors[-1].has_fetched |= program.nesting is None or bool(self.placeholders()[1])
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
                    if isinstance(group["lr"], FakeTensor):  # computed by the step itself
                        traced.set_keys.append("lr")
                    group["lr"] = old["lr"]
                traced.set_keys += [key for key in old if key != "params" and group[key] != old[key]]

    def _check_update(self) -> Iterator[Finding]:
        if self.step.program.training and not self.traced.optimizers and not self.step.before_update.touches_model:
            message = "The step computes gradients and no optimizer steps. The device keeps none for the next step."
            fix = (
                "Call optimizer.step() in every step. To accumulate, raise the batch size: the device splits it itself."
            )
            is_in_vain = self.backend.optimizers and not self.step.before_update.touches_gradients
            yield Finding.at(self._call_line, "step-order", message, fix, "error" if is_in_vain else "warning")
        if self.traced.optimizers and not self.traced.clears_gradients and not _may_clear_gradients(self.function):
            message = (
                "The step never clears the gradients. Here each step starts from zero, but a CPU or GPU adds them up."
            )
            fix = "Call optimizer.zero_grad() after optimizer.step()."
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

    def placeholders(self) -> Any:
        """The step's result and its host calls, with zeros for values."""
        program = self.step.program
        values = (program.graph.values[value] for value in self.step.results)
        return program.unpack([torch.zeros((), dtype=getattr(torch, one.dtype)).expand(one.shape) for one in values])

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._is_first_call:
            self._check_later_call(args, kwargs)
        self._is_first_call = False
        return _on_device(self._replay(args, kwargs) if self.backend.is_e2e_execution else self.placeholders()[0])

    def end(self) -> None:
        """A check makes only one call, so what the loop has set since then shows only now."""
        if not self.backend.is_e2e_execution:
            self._undo_settings_from_python()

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
        self._check_origin_of(_inputs_among(args, kwargs))

    def _check_origin_of(self, inputs: list[Tensor]) -> None:
        """On the hardware the batches come from the workers, and the loop's own tensors go in only once."""
        fed = tree_flatten(self.backend.executors[-1].batch)[0]
        for now, first in zip(inputs, self._first_inputs, strict=True):
            if now is not first and not isinstance(now, OnDevice) and not any(now is leaf for leaf in fed):
                message = (
                    "The loop makes a new tensor for each call. The emulator uses it, but the hardware ignores the "
                    "arguments after the first call, and repeats what was traced then."
                )
                fix = "Make it in the loader, or inside the traced function."
                self.wafer.report(Finding.at(self._call_line, "frozen-value", message, fix, "warning"))

    def _replay(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        optimizers, scaler, trains = self.traced.optimizers, self.traced.scaler, self.step.program.training
        stepper = self.wafer.stepper_for(optimizers, scaler)
        replay = Replay(self.step, self.device)
        inputs = [on_host(leaf) for leaf in _inputs_among(args, kwargs)]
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
