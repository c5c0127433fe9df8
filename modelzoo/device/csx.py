"""The emulated wafer as a `Device`: it captures a step into a graph, and then runs only that graph."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from modelzoo.console import log
from modelzoo.device.base import Compiled, Device, Workload, in_eval_mode
from modelzoo.device.emulator import contract
from modelzoo.device.emulator.compiler.cache import PlanCache
from modelzoo.device.emulator.compiler.compiling import compile
from modelzoo.device.emulator.compiler.host_split import HostMemory, host_split
from modelzoo.device.emulator.compiler.systems import SYSTEMS
from modelzoo.device.emulator.compiler.target import Target
from modelzoo.device.emulator.graph import Graph
from modelzoo.device.emulator.program import Program
from modelzoo.device.emulator.runtime import ledger
from modelzoo.device.emulator.runtime.engine import Engine, Feed, GradientFilter, LocalEngine
from modelzoo.device.emulator.slots import named_tensors
from modelzoo.device.emulator.tracing.capture import CapturedProgram, capture
from modelzoo.device.emulator.tracing.fingerprint import Fingerprint, hooks_changed_by
from modelzoo.device.host import Inputs, Step, on_host
from modelzoo.device.options import EAGER_OPTIONS, DeviceOptions
from modelzoo.device.store import DiskStore, Store
from modelzoo.device.torch_internals import (
    gradient_hooks,
    has_post_accumulate_hooks,
    module_hooks,
    tree_leaves,
    tree_map_only,
)
from modelzoo.device.transforms import TransformChain
from modelzoo.device.updater import Updater
from modelzoo.device.weights import StoredWeights
from modelzoo.errors import InputError, RunError
from modelzoo.memory import memory_for_tensors

MAX_PROGRAMS = 48  # that are kept at once; a server takes 64


class Call(NamedTuple):
    """A step, on batches of one form."""

    step: Step
    backward: bool
    form: tuple[tuple[str, object], ...]


class ProgramKey(NamedTuple):
    """What decides a graph, for as long as the model's fingerprint stays the same."""

    call: Call
    modes: tuple[bool, ...]  # each module's `training`


class Emulator(Device):
    """The emulated wafer.

    Each step is captured once for each form of batch, and from then on its Python code is not run again: the engine
    runs the graph, here or on a server. When `host_access` changes anything that a graph has built in, all the graphs
    are dropped, and captured again as they are needed.
    """

    name = "CSX"
    engine: Engine

    def __init__(self, options: DeviceOptions) -> None:
        super().__init__()
        own = options.emulator
        if own.weight_store and own.execution_strategy == "pipeline":
            raise InputError("A pipeline keeps every weight on the wafer, so it has no --weight_store. Leave one out.")
        self.mixed_dtype = options.mixed_dtype
        system = own.system or SYSTEMS["cs2"]
        with ExitStack() as cleanup:
            self.store = DiskStore(Path(own.weight_store).expanduser()) if own.weight_store else Store()
            cleanup.enter_context(closing(self.store))
            self.weights = StoredWeights(self.store)
            if own.cs_ip:
                from modelzoo.device.emulator.remote.client import RemoteEngine, connect

                connection = connect(own.cs_ip, own.system)
                system, self._memory = connection.system, connection.memory
                pipelined = own.execution_strategy == "pipeline"
                self.engine = RemoteEngine(connection, self.mixed_dtype, own.precision_opt_level, pipelined, self.store)
            else:
                self._memory = HostMemory(memory_for_tensors(), holds_weights=not self.store.on_disk)
                self.engine = LocalEngine(self.mixed_dtype, own.precision_opt_level, self.store)
            cleanup.enter_context(closing(self.engine))
            self._cleanup = cleanup.pop_all()
        self.target = Target(
            system, self.mixed_dtype, own.execution_strategy, own.num_csx, own.multireplica, own.optimizer_slots
        )
        self._programs: dict[ProgramKey, CapturedProgram] = {}
        self._handles: dict[ProgramKey, int] = {}  # of those that the engine has loaded
        self._foreign: dict[int, tuple[Graph, int]] = {}  # by id, the graphs given to `execute`, with their handles
        self._retired: list[int] = []  # handles that the engine has yet to unload
        self._contracts: dict[tuple[Step, bool], list[contract.Contract]] = {}
        self._first_graphs: dict[Call, Graph] = {}  # to tell whether a new capture differs
        self._planned: set[tuple[int, frozenset[str]]] = set()  # each `_weight_demand` that is known to fit
        self._hooks_as_built: list[Callable[..., object]] = []
        self._fingerprint: Fingerprint | None = None  # taken on the way into `host_access`
        self._said_recompile = False
        self._has_run = False

    def build(self, make_model: Callable[[], nn.Module]) -> nn.Module:
        with self.store.within_capacity(), self.store.placing():
            model = make_model().to(self.host)
        for weight in model.parameters():
            weight.data = self.store.keep(weight.data)
        return self.adopt(model)

    def adopt(self, model: nn.Module) -> nn.Module:
        self._drop_programs()
        self._hooks_as_built = module_hooks(model)
        self._host_changed = True
        return super().adopt(model)

    def idle_options(self) -> tuple[str, ...]:
        return EAGER_OPTIONS if self.mixed_dtype else (*EAGER_OPTIONS, "precision_opt_level")

    def compile(
        self, workloads: Sequence[Workload], *, validate_only: bool = False, cache: PlanCache | None = None
    ) -> Compiled:
        """Training is captured with each module in the mode that it is in, and evaluation with all in eval mode."""
        forms, programs = zip(*map(self._capture_workload, workloads), strict=True)
        report = compile(programs, self.target, title=self._title, validate_only=validate_only, cache=cache)
        self._planned |= {_weight_demand(program.graph) for program in programs}
        will_run = report.ok and not any(weight.is_meta for weight in self.model.parameters())
        limits = [
            self._limit(workload, program) if will_run else workload.asked_limit
            for workload, program in zip(workloads, programs, strict=True)
        ]
        for workload, form, program, limit in zip(workloads, forms, programs, limits, strict=True):
            rows = program.batch.size
            sizes = contract.training_sizes(rows, workload.short_batch, limit) if workload.training else None
            contracts = self._contracts.setdefault((workload.step, workload.training), [])
            contracts.append(contract.Contract(form, rows, sizes))
        return Compiled(limits, report, programs)

    def _limit(self, workload: Workload, program: Program) -> int | None:
        rows = host_split(program, self.target, self._memory, workload.earlier_rows)
        return rows if rows < program.batch.size else workload.asked_limit

    def _capture_workload(self, workload: Workload) -> tuple[contract.Form, Program]:
        with ExitStack() as stack:
            if not workload.training:
                stack.enter_context(in_eval_mode(self.model))
            inputs = workload.example()
            form = contract.form_of(inputs)
            key = self._key(workload.step, workload.training, form)
            program = self._capture(key, self.as_inputs(inputs), workload.batch_size)
        if all(finding.severity != "error" for finding in program.findings):
            self._remember(key, program)
        findings = list(program.findings)
        if workload.short_batch:
            findings.append(contract.short_batch_finding(workload.short_batch, program.batch.size))
        return form, replace(
            program, findings=findings, micro_batch_size=workload.micro_batch_size, zeros=workload.zeros
        )

    def start(self, optimizer: Optimizer | None = None, transforms: TransformChain | None = None) -> None:
        self.engine.restart()
        super().start(optimizer, transforms)

    def train(self, step: Step, inputs: Inputs, loss_scale: Tensor | None = None, last: bool = True) -> Tensor:
        return self._run(step, inputs, True, loss_scale)

    def infer(self, step: Step, inputs: Inputs) -> Any:
        return self._run(step, inputs, False, None)

    def _run(self, step: Step, inputs: Inputs, backward: bool, loss_scale: Tensor | None) -> Any:
        if self.in_host_access:
            self._drop_programs_if_stale()
        self._catch_up()
        form = contract.form_of(inputs)
        key = self._key(step, backward, form)
        inputs = self.as_inputs(inputs)
        if key not in self._handles:
            self._load(key, form, inputs)
        program = self._programs[key]

        tensors = named_tensors(self.model)
        leaves = [leaf for leaf in tree_leaves(inputs) if isinstance(leaf, Tensor)]
        if backward:
            self._check_constants(program)
        feed = Feed(leaves, tensors, program.constants, loss_scale, _gradient_filters(program.graph, tensors))
        result, calls = program.unpack(self._run_loaded(self._handles[key], feed))
        for call in calls:
            on_host(call.function, *call.args, **call.kwargs)
        if self.in_host_access:
            self.sync()
            self._fingerprint = self._take_fingerprint()
        return result

    def execute(
        self, graph: Graph, inputs: list[Tensor], loss_scale: Tensor | None = None, constants: Mapping[str, Tensor] = {}
    ) -> list[Tensor]:
        """Run a graph that another front end has made, on the model's tensors of the names that it gives."""
        self._catch_up()
        if id(graph) not in self._foreign:
            if len(self._foreign) >= MAX_PROGRAMS:
                self.engine.unload(self._foreign.pop(next(iter(self._foreign)))[1])
            self._foreign[id(graph)] = graph, self.engine.load(graph)
        _, handle = self._foreign[id(graph)]
        tensors = named_tensors(self.model)
        filters = _gradient_filters(graph, tensors) if graph.update_start is None else {}
        return self._run_loaded(handle, Feed(inputs, tensors, constants, loss_scale, filters))

    def _run_loaded(self, handle: int, feed: Feed) -> list[Tensor]:
        outputs, rebound = self.engine.run(handle, feed)
        self._has_run = True
        for name, tensor in rebound.items():
            path, _, attribute = name.rpartition(".")
            setattr(self.model.get_submodule(path), attribute, tensor)
        return outputs

    @property
    def _title(self) -> str:
        return type(self.model).__name__

    def _key(self, step: Step, backward: bool, form: contract.Form) -> ProgramKey:
        modes = tuple(module.training for module in self.model.modules())
        return ProgramKey(Call(step, backward, tuple(form.items())), modes)

    def as_inputs(self, inputs: Inputs) -> Inputs:
        """Each tensor is an input of its own, even where a batch holds the same one twice."""
        return tree_map_only(
            Tensor, lambda tensor: tensor.detach().clone(memory_format=torch.contiguous_format), self._feed(inputs)
        )

    def _load(self, key: ProgramKey, form: contract.Form, inputs: Inputs) -> None:
        call = key.call
        uncompiled = [contract.Contract(form, contract.first_length(form), None)]
        contract.enforce(form, self._contracts.setdefault((call.step, call.backward), uncompiled))
        if key not in self._programs:  # a micro-batch, a short last batch, or a model that has changed
            program = self._capture_again(key, inputs, form)
            self._check_recaptured(program)
            self._remember(key, program)
        while self._retired:
            self.engine.unload(self._retired.pop())
        self._handles[key] = self.engine.load(self._programs[key].graph)

    def _capture_again(self, key: ProgramKey, inputs: Inputs, form: contract.Form) -> CapturedProgram:
        try:
            return self._capture(key, inputs)
        except Exception as error:
            compiled = self._contracts[key.call.step, key.call.backward][0]
            if (rows := compiled.rows_in(form)) < compiled.rows:
                error.add_note(
                    f"The step compiled for {compiled.rows} rows, and fails on a piece of {rows}. To be cut into pieces, a "
                    "model must take any number of rows, and each tensor of a batch must have one row for each sample."
                )
            raise

    def _check_recaptured(self, program: Program) -> None:
        """Planning is slow, so it is repeated only for other weights than were planned for, which may not fit."""
        demand = _weight_demand(program.graph)
        needs_plan = bool(self._planned) and demand not in self._planned
        one_system = replace(self.target, num_csx=1)  # a part of a batch need not be large enough to share
        compile([program], one_system, title=self._title, validate_only=not needs_plan).raise_errors()
        if needs_plan:
            self._planned.add(demand)

    def _capture(self, key: ProgramKey, inputs: Inputs, batch_size: int | None = None) -> CapturedProgram:
        added = [hook for hook in module_hooks(self.model) if hook not in self._hooks_as_built]
        changed_hooks = hooks_changed_by(self.model, added)
        self.is_capturing = True
        try:
            program = capture(self.model, key.call.step, inputs, key.call.backward, batch_size)
        finally:
            self.is_capturing = False
        if names := changed_hooks():
            raise RunError(
                f"The module hook {names[0]} records something in Python, but on {self.name} a hook runs only once, "
                "without data, while the step is captured. Have it pass its tensors to on_host(function, *tensors)."
            )
        return program

    def _remember(self, key: ProgramKey, program: CapturedProgram) -> None:
        if len(self._programs) >= MAX_PROGRAMS:
            self._drop_program(next(iter(self._programs)))
        self._drop_program(key)
        self._programs[key] = program
        first = self._first_graphs.setdefault(key.call, program.graph)
        if not self._said_recompile and first != program.graph:
            self._said_recompile = True
            log.warning(
                "The model has changed since it was compiled, so the emulator captures its step again. Real hardware "
                "would compile again at each such change. A value that changes often is best kept in a buffer."
            )

    def _drop_program(self, key: ProgramKey) -> None:
        self._programs.pop(key, None)
        if key in self._handles:
            self._retired.append(self._handles.pop(key))

    def _drop_programs(self) -> None:
        for key in list(self._programs):
            self._drop_program(key)

    def _check_constants(self, program: CapturedProgram) -> None:
        """A graph computes no gradient for a tensor that the step reaches by another way than the model's modules."""
        trainable = {tensor for tensor in program.constants.values() if tensor.requires_grad}
        groups = self.optimizer.param_groups if trainable and self.optimizer else ()
        if any(weight in trainable for group in groups for weight in group["params"]):
            raise RunError(
                f"The optimizer trains a tensor that is no parameter of the model, and {self.name} computes gradients "
                "only for those. Assign it to a module of the model, as an nn.Parameter."
            )

    def sync(self) -> None:
        self.engine.fetch()

    @contextmanager
    def _watching_host(self) -> Iterator[None]:
        # Comparing with the state on the way in, not at capture, leaves out what metrics and other host calls change.
        self.sync()
        self._fingerprint = self._take_fingerprint()
        known = set(self.model.parameters()) if self.store.on_disk else set()
        try:
            yield
        finally:
            self._drop_programs_if_stale()
            self._fingerprint = None
            if self.store.on_disk:
                self._return_to_disk(known)

    def _take_fingerprint(self) -> Fingerprint | None:
        if not self._programs:
            return None
        steps = dict.fromkeys(key.call.step for key in self._programs)
        return Fingerprint(self.model, [*steps, *module_hooks(self.model)])

    def _drop_programs_if_stale(self) -> None:
        if self._take_fingerprint() != self._fingerprint:
            self._drop_programs()

    def _return_to_disk(self, known: set[nn.Parameter]) -> None:
        """New weights join the store. One whose `.data` was assigned stays in memory, or the store would only grow."""
        for weight in self.model.parameters():
            if weight not in known:
                weight.data = self.store.keep(weight.data)
            state = self.optimizer.state.get(weight, {}) if self.optimizer else {}
            self.store.release(weight, weight.grad, *state.values())

    def _attach(self) -> Updater | None:
        return self.engine.attach(self.model, self.optimizer, self.transforms)

    def statistics(self) -> dict[str, float]:
        return self.engine.statistics() if self.mixed_dtype else {}

    def numerics(self) -> dict[str, Any] | None:
        return self.engine.numerics() if self._has_run and self.mixed_dtype else None

    @property
    def memory_owner(self) -> str:
        return "machine that runs the emulator"

    def diagnosis(self) -> str:
        report = self.engine.numerics()
        fault = report["open_fault"]
        return f"The first inf or NaN: {ledger.describe_fault(fault)}\n{report['suggestion']}" if fault else ""

    def close(self) -> None:
        self._cleanup.close()


def _weight_demand(graph: Graph) -> tuple[int, frozenset[str]]:
    return graph.parameter_count, frozenset(graph.gradients)


def _gradient_filters(graph: Graph, tensors: dict[str, Tensor]) -> dict[str, GradientFilter]:
    """The hooks of `Tensor.register_hook` are no part of a graph. They run on the host, with each real gradient."""
    filters: dict[str, GradientFilter] = {}
    for name in graph.gradients:
        if has_post_accumulate_hooks(tensors[name]):
            raise RunError(
                f"{name} has a post-accumulate hook, which CSX cannot call. Use register_hook, or edit the gradients "
                "before the update."
            )
        if hooks := gradient_hooks(tensors[name]):
            filters[name] = partial(_through_hooks, hooks)
    return filters


def _through_hooks(hooks: list[Callable[[Tensor], Tensor | None]], gradient: Tensor) -> Tensor:
    for hook in hooks:
        replacement = hook(gradient)
        gradient = gradient if replacement is None else replacement
    return gradient
