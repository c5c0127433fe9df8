"""The emulator behind the CSX backend: opening it, compiling for it, and saying what was found."""

import inspect
from collections import ChainMap
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.optim import Optimizer

from modelzoo.common import plan_request
from modelzoo.common.cstorch import amp, backends
from modelzoo.common.cstorch.optim.optimizer import Optimizer as OwnOptimizer
from modelzoo.common.cstorch.session import Backend
from modelzoo.common.params.system_file import read_system
from modelzoo.common.planning import Subject, plan
from modelzoo.console import log
from modelzoo.device import (
    DeviceOptions,
    EmulatorOptions,
    PlanCache,
    Report,
    Stepper,
    optimizer_slots,
    publish_numerics,
    publish_report,
    write_report,
)
from modelzoo.device.csx import Emulator
from modelzoo.device.emulator.compiler import report_text
from modelzoo.device.emulator.compiler.compiling import compile
from modelzoo.device.emulator.compiler.estimate import RunLength
from modelzoo.device.emulator.findings import Finding, merged
from modelzoo.device.emulator.ops import kind_of
from modelzoo.device.emulator.program import Program
from modelzoo.device.loss_scale import LossScale, LossScaling
from modelzoo.device.optimizing import step_optimizer
from modelzoo.errors import RunError


class NothingLeftToCheck(SystemExit):
    """Ends a script that is only being checked, at a step whose capture has failed."""


class CheckCutShort(Exception):
    """Ends a script that is only being checked, and might go on for ever."""


class Wafer:
    """One emulator for the whole script, so that weights and optimizer state carry over from executor to executor."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.failure: RunError | None = None  # of a check, which goes on to find the other steps' faults too
        self.is_capturing = False  # stays set if a step's own code raises
        self.checked: dict[object, Any] = {}  # the steps that a check has captured
        self.checked_calls = 0
        self._device: Emulator | None = None
        self._made_for: object = None
        self._stepper: Stepper | None = None
        self._stepped: list[Optimizer] = []
        self._is_started = False
        self._reports: dict[object, tuple[Program, Report, Path]] = {}  # by the step's function
        self._unpublished: list[tuple[Any, Program, list[Optimizer], RunLength]] = []
        self._pending: list[Finding] = []
        self._said: set[tuple[str, str, int]] = set()
        backend.cleanup.callback(self._close_device)

    @property
    def device(self) -> Emulator:
        assert self._device is not None
        return self._device

    def open(self) -> Emulator:
        """The emulator for the compiled models, in the precision that the script has asked for by now."""
        backend, flags = self.backend, self.backend.flags
        mixed_dtype = amp.get_half_dtype_str() if amp.mixed_precision() else None
        wanted = (mixed_dtype, backends.csx.precision.optimization_level, list(backend.models))
        if wanted == self._made_for:
            return self.device
        if self._made_for is None and not mixed_dtype and not flags.precision:
            log.info(
                "CSX runs in float32 here, as the script asks for no 16-bit format. The hardware would use float16."
            )
        self._close_device()
        runs = backend.is_e2e_execution
        options = EmulatorOptions(
            system=read_system(flags.system) if flags.system else None,
            num_csx=flags.num_csx or backend.cluster_config.num_csx,
            precision_opt_level=backends.csx.precision.optimization_level,
            weight_store=flags.weight_store if runs else None,
            cs_ip=flags.cs_ip,
        )
        self._device, self._made_for = Emulator(DeviceOptions(mixed_dtype, emulator=options)), wanted
        if runs:
            self._device.build(lambda: backend.root)
        else:
            self._device.adopt(backend.root)
        return self._device

    def _close_device(self) -> None:
        if self._device is not None:
            with closing(self._device) as device:
                self._device, self._stepper, self._is_started = None, None, False
                publish_numerics(device, self.backend.artifact_dir)

    def sync(self) -> None:
        if self._device is not None and not self.backend.is_tracing:
            self._device.sync()

    def end_executor(self) -> None:
        """Until the next one, the script may read and change anything."""
        self.sync()
        self._is_started = False

    def stepper_for(self, optimizers: Sequence[Optimizer], scaler: Any) -> Stepper:
        """Started, and with these optimizers. Without any, its update only clears the gradients."""
        device, sparsity = self.device, self.backend.sparsity
        if not (self._is_started and self._stepper and (list(optimizers) == self._stepped or not optimizers)):
            device.sync()
            self._stepper, self._stepped = Stepper(device, self._as_one(optimizers)), list(optimizers)
            if sparsity:
                self._stepper.transforms = sparsity.chain
            self._stepper.start()
            self._is_started = True
        self._stepper.loss_scale = scaler or LossScale(LossScaling(), device)
        return self._stepper

    def _as_one(self, optimizers: Sequence[Optimizer]) -> Optimizer:
        own = [one.for_device() if isinstance(one, OwnOptimizer) else one for one in optimizers]
        if len(own) > 1 and self.backend.flags.cs_ip:
            raise RunError("A server runs one optimizer a step. Use one with several groups, or run without --cs_ip.")
        if len(own) > 1:
            return SeveralOptimizers(own)
        return own[0] if own else torch.optim.SGD([{"params": []}], lr=0)

    @property
    def has_steps(self) -> bool:
        return bool(self._reports or self._unpublished)

    def names_not_compiled(self) -> list[str]:
        """Of the traced functions that the script has defined, and not called."""
        functions = self.backend.traced_functions
        return list(dict.fromkeys(one.__name__ for one in functions if _key(one) not in self._reports))

    def add_step(self, function: Any, program: Program, optimizers: list[Optimizer]) -> None:
        """A run compiles it now. A check waits for the end of the step, since the rest of the loop may have faults too."""
        executor = self.backend.executors[-1]
        length = RunLength(len(executor), 1, executor.checkpoint_steps) if program.training else RunLength()
        self._unpublished.append((function, program, optimizers, length))
        if self.backend.is_e2e_execution:
            self.publish()

    def report(self, finding: Finding) -> None:
        """One that is found outside a capture. Each is said once, and an error ends a run."""
        if (place := (finding.code, finding.file, finding.line)) in self._said:
            return
        self._said.add(place)
        self._pending.append(finding)
        if self.backend.is_e2e_execution and not self.backend.is_tracing and self._reports:
            self.publish()

    def publish(self) -> None:
        try:
            while self._unpublished:
                self._publish_step(*self._unpublished.pop(0))
            if self._pending and self._reports:
                self._publish_later_findings()
        except RunError as error:
            if not self.backend.is_checked_by_flag or plan_request.requested.get():
                raise
            self.failure = RunError(f"{self.failure}\n\n{error}") if self.failure else error

    def _publish_step(self, function: Any, program: Program, optimizers: list[Optimizer], length: RunLength) -> None:
        backend, key = self.backend, _key(function)
        earlier = self._reports[key][0] if key in self._reports else None
        if earlier and earlier.graph == program.graph and set(program.findings) <= set(earlier.findings):
            return
        self._said |= {(finding.code, finding.file, finding.line) for finding in program.findings}
        program = replace(
            program,
            findings=[*program.findings, *self._pending],
            micro_batch_size=backends.csx.performance.micro_batch_size or "disable",
            zeros=backend.sparsity.transform.mean_shares(backend.root, length.steps) if backend.sparsity else {},
        )
        self._pending = []
        slots = max((optimizer_slots(type(one).__name__, one.defaults) for one in optimizers), default=0)
        target = replace(self.device.target, optimizer_slots=slots)
        name = getattr(function, "__name__", "step")
        has_work = any(kind_of(node) != "view" for node in program.graph.nodes)  # without any, there is no rate
        report = compile(
            [program],
            target,
            title=name,
            validate_only=backend.validate_only or not has_work,
            cache=PlanCache(backend.compile_dir),
        )
        report = replace(report, length=length)

        is_first = not self._reports or key == next(iter(self._reports))
        folder = backend.artifact_dir if is_first else backend.artifact_dir / name
        self._reports[key] = program, report, folder
        if request := plan_request.requested.get():
            return self._plan(request, program, report) if program.training else None
        publish_report(report, folder, brief=backend.is_e2e_execution)

    def _publish_later_findings(self) -> None:
        """They join the report of the step that was compiled last."""
        findings, self._pending = self._pending, []
        key, (program, report, folder) = next(reversed(self._reports.items()))
        whole = replace(report, findings=tuple(merged([*report.findings, *findings])))
        self._reports[key] = program, whole, folder
        write_report(whole, folder / "compile")
        new = replace(report, findings=tuple(findings))
        if warnings := report_text.findings(new.to_dict(), "warning"):
            log.info("%s", warnings)
        new.raise_errors()

    def _plan(self, request: plan_request.PlanRequest, program: Program, report: Report) -> None:
        backend = self.backend
        sparsity = backend.sparsity.transform if backend.sparsity else None
        subject = Subject(program, report, report.target.system.name, (), backend.root, sparsity, is_own_loop=True)
        plan(request, subject, backend.artifact_dir)
        request.when_done()


def _key(function: Any) -> object:
    """A step that is defined again in each epoch is the same step."""
    return getattr(inspect.unwrap(function), "__code__", function)


class SeveralOptimizers(Optimizer):
    """The optimizers of one step, as the one that a `Stepper` takes."""

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self.optimizers, self.defaults = optimizers, {}
        self.param_groups = [group for one in optimizers for group in one.param_groups]
        self.state = ChainMap(*(one.state for one in optimizers))  # type: ignore[assignment]

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for optimizer in self.optimizers:
            step_optimizer(optimizer)
