"""The emulated wafer as a `Device`: it compiles a step into a graph, and then runs only that graph."""

from collections.abc import Callable
from contextlib import AbstractContextManager, closing, suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves, tree_map_only

from modelzoo.console import log
from modelzoo.device.base import EAGER_OPTIONS, Device, DeviceOptions, Step, Workload
from modelzoo.device.emulator import contract
from modelzoo.device.emulator.compiler.checks import check
from modelzoo.device.emulator.compiler.job import Job, optimizer_slots
from modelzoo.device.emulator.compiler.report import compile_graphs
from modelzoo.device.emulator.compiler.systems import SYSTEMS
from modelzoo.device.emulator.findings import Finding
from modelzoo.device.emulator.graph import Graph
from modelzoo.device.emulator.runtime import ledger
from modelzoo.device.emulator.runtime.engine import Engine
from modelzoo.device.emulator.tracing.capture import Capture, capture, tensor_slots
from modelzoo.device.emulator.tracing.unused import without_gradient
from modelzoo.device.host import on_host
from modelzoo.device.store import DiskStore, Store
from modelzoo.errors import InputError, RunError
from modelzoo.files import write_json


class Key(NamedTuple):
    """What decides a graph."""

    step: Step
    backward: bool
    training: bool
    form: tuple[Any, ...]


class Emulator(Device):
    name = "CSX"

    def __init__(self, options: DeviceOptions) -> None:
        self.options, self.half = options, options.half
        self.system = options.system or SYSTEMS["cs2"]
        if options.weight_store and options.execution_strategy == "pipeline":
            raise InputError("A pipeline keeps every weight on the wafer, so it has no --weight_store. Leave one out.")
        self.store = DiskStore(Path(options.weight_store).expanduser()) if options.weight_store else Store()
        self.engine = Engine(options.half, options.precision_opt_level, self.store)
        self._captures: dict[Key, Capture] = {}
        self._programs: dict[Key, int] = {}
        self._compiled: dict[tuple[Step, bool], list[contract.Compiled]] = {}

    def build(self, make_model: Callable[[], nn.Module]) -> nn.Module:
        with self.placing():
            model = make_model().to(self.host)
        for weight in model.parameters():
            weight.data = self.store.keep(weight.data)
        return self.adopt(model)

    def idle_options(self) -> tuple[str, ...]:
        return EAGER_OPTIONS if self.half else (*EAGER_OPTIONS, "precision_opt_level")

    def placing(self) -> AbstractContextManager[Any]:
        return self.store.placing()

    def compile(self, workloads: list[Workload]) -> list[int | None]:
        graphs, findings, forms = [], [], []
        modes = {module: module.training for module in self.model.modules()}
        for workload in workloads:
            self.model.train(workload.training)
            inputs = workload.example()
            forms.append(form := contract.form_of(inputs))
            graph, found = self._capture(self._key(workload.step, workload.training, form), self._fed(inputs))
            graphs.append((graph, job := self._job(contract.rows_of(form), workload.micro_batch_size)))
            findings += found
            if workload.short_batch:
                findings.append(contract.short_batch_finding(workload.short_batch, job.rows))
        for module, training in modes.items():
            module.training = training
        plans = self._report(graphs, findings, brief=not self.options.compile_only)

        limits: list[int | None] = []
        for workload, form, (_, job), plan in zip(workloads, forms, graphs, plans, strict=False):
            asked = workload.micro_batch_size if isinstance(workload.micro_batch_size, int) else None
            limits.append(limit := plan.micro_batch_size or asked)
            size = min(limit or job.rows, job.rows)
            batches = (job.rows, workload.short_batch or job.rows)
            sizes = {size, *batches, *(rows % size for rows in batches)} if workload.training else None
            self._compiled.setdefault((workload.step, workload.training), []).append(
                contract.Compiled(form, job.rows, sizes)
            )
        return limits

    def _key(self, step: Step, backward: bool, form: contract.Form) -> Key:
        return Key(step, backward, self.model.training, tuple(form.items()))

    def _fed(self, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        """Each tensor is an input of its own, even where a batch holds the same one twice."""
        return tree_map_only(
            Tensor, lambda tensor: tensor.detach().clone(memory_format=torch.contiguous_format), self.feed(inputs)
        )

    def _capture(self, key: Key, inputs: tuple[Any, ...]) -> tuple[Graph, list[Finding]]:
        captured = self._captures[key] = capture(self.model, key.step, inputs, key.backward)
        graph = captured.graph
        unused = list(without_gradient(self.model, graph)) if graph.loss_scale is not None else []
        graph.gradients = {name: value for name, value in graph.gradients.items() if value >= 0}
        pipelined = self.options.execution_strategy == "pipeline"
        in_other_arms = list(check(captured.other_arms, pipelined)) if captured.other_arms else []
        return graph, captured.findings + unused + in_other_arms

    def _job(self, rows: int, micro_batch_size: Any) -> Job:
        options = self.options
        slots = optimizer_slots(options.optimizer, dict(options.optimizer_arguments))
        return Job(
            self.system,
            rows,
            self.half,
            options.execution_strategy,
            options.num_csx,
            options.multireplica,
            micro_batch_size,
            slots,
        )

    def _report(self, graphs: list[tuple[Graph, Job]], findings: list[Finding], brief: bool) -> list[Any]:
        options = self.options
        return compile_graphs(
            type(self.model).__name__,
            graphs,
            findings,
            model_dir=options.model_dir,
            compile_dir=options.compile_dir,
            validate_only=options.validate_only,
            brief=brief and not options.validate_only,
        )

    def train(self, step: Step, inputs: tuple[Any, ...], loss_scale: Tensor | None = None, last: bool = True) -> Tensor:
        return self._run(step, inputs, True, loss_scale)

    def infer(self, step: Step, inputs: tuple[Any, ...]) -> Any:
        return self._run(step, inputs, False, None)

    def _run(self, step: Step, inputs: tuple[Any, ...], backward: bool, loss_scale: Tensor | None) -> Any:
        form, inputs = contract.form_of(inputs), self._fed(inputs)
        key = self._key(step, backward, form)
        if key not in self._programs:
            first = [contract.Compiled(form, contract.rows_of(form), None)]
            contract.enforce(form, self._compiled.setdefault((step, backward), first))
            if key not in self._captures:  # a micro-batch, or a short last batch
                graph, findings = self._capture(key, inputs)
                if any(finding.severity == "error" for finding in findings):
                    self._report([(graph, self._job(contract.rows_of(form), "auto"))], findings, brief=True)
            self._programs[key] = self._load(self._captures[key])
        captured = self._captures[key]
        tensors = {name: holder[slot] for name, (holder, slot) in tensor_slots(self.model).items()} | captured.constants
        leaves = [leaf for leaf in tree_leaves(inputs) if isinstance(leaf, Tensor)]
        outputs, rebound = self._execute(self._programs[key], leaves, tensors, loss_scale)
        for name, tensor in rebound.items():
            path, _, attribute = name.rpartition(".")
            setattr(self.model.get_submodule(path), attribute, tensor)
        result, calls = captured.unpack(outputs)
        for call in calls:
            on_host(call.function, *call.args, **call.kwargs)
        return result

    def _load(self, captured: Capture) -> int:
        return self.engine.load(captured.graph)

    def _execute(
        self, program: int, inputs: list[Tensor], tensors: dict[str, Tensor], loss_scale: Tensor | None
    ) -> tuple[list[Tensor], dict[str, Tensor]]:
        return self.engine.run(program, inputs, tensors, loss_scale)

    def gradient_norm(self) -> Tensor:
        return self.engine.gradient_norm(list(self.weights))

    def update(
        self,
        optimizer: Optimizer,
        divisor: Tensor | None = None,
        clip_value: float | None = None,
        skip: Tensor | None = None,
    ) -> None:
        self.engine.update(optimizer, divisor, clip_value, skip)

    def read(self, tensor: Tensor) -> Tensor:
        value = tensor.detach().clone() if self.store.on_disk else tensor.detach()
        self.store.release(tensor)
        return value

    def write(self, tensor: Tensor, value: Tensor) -> None:
        super().write(tensor, value)
        self.store.release(tensor)

    def place(self, value: Tensor, weight: Tensor) -> Tensor:
        return self.store.keep(value)

    def statistics(self) -> dict[str, float]:
        return self.engine.ledger.statistics()

    def numerics(self) -> dict[str, Any]:
        return self.engine.ledger.report()

    def diagnosis(self) -> str:
        report = self.numerics()
        fault = report["open_fault"]
        return f"The first inf or NaN: {ledger.describe_fault(fault)}\n{report['suggestion']}" if fault else ""

    def close(self) -> None:
        with closing(self.store), suppress(RunError, OSError):  # whatever ended the run is the error to show
            if self._programs and self.half:
                report, folder = self.numerics(), self.options.model_dir
                log.info("%s", ledger.summary(report))
                if folder:
                    write_json(folder / "numerics.json", report)
