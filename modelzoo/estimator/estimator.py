"""`CerebrasEstimator`."""

import copy
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from modelzoo.common import input_analysis, plan_request
from modelzoo.common.params.system_file import read_system
from modelzoo.common.planning import Subject, plan
from modelzoo.common.trainer.reporter import Reporter
from modelzoo.console import log
from modelzoo.device import PlanCache, Report, publish_report
from modelzoo.device.emulator.compiler.compiling import compile as compile_programs
from modelzoo.device.emulator.compiler.estimate import RunLength
from modelzoo.device.emulator.compiler.systems import System
from modelzoo.device.emulator.compiler.target import Target
from modelzoo.errors import InputError, RunError, suggest
from modelzoo.estimator import building, input_service, sessions
from modelzoo.estimator.compiling import ToCompile, program_of
from modelzoo.estimator.config import CSRunConfig
from modelzoo.estimator.device_session import DeviceSession
from modelzoo.estimator.framework import tf, v1
from modelzoo.estimator.input_rate import samples_per_sec
from modelzoo.estimator.opening import on_device
from modelzoo.estimator.spec import ModeKeys, WarmStartSettings, check_mode
from modelzoo.files import locked

InputFn = Callable[..., Any]


class CerebrasEstimator:
    """Trains, evaluates and predicts with a TensorFlow `model_fn`, through the interface of `tf.estimator.Estimator`.

    Checkpoints are TensorFlow's own, in `model_dir`. With `use_cs`, the graph is compiled for the device and runs on it.
    """

    def __init__(
        self,
        model_fn: Callable[..., Any],
        model_dir: str | Path | None = None,
        compile_dir: str | None = None,
        config: CSRunConfig | None = None,
        params: Any = None,
        warm_start_from: str | Path | WarmStartSettings | None = None,
        use_cs: bool = True,
    ) -> None:
        """With `use_cs` false, no method uses the device, whatever it is passed."""
        config = config or CSRunConfig()
        if model_dir and config.model_dir and Path(model_dir) != Path(config.model_dir):
            raise InputError(f"model_dir is {model_dir} here and {config.model_dir} in the config. Keep one.")
        if not (folder := model_dir or config.model_dir):
            log.warning("There is no model_dir, so the run goes to %s.", folder := tempfile.mkdtemp())
        self.model_fn, self.model_dir, self.compile_dir, self.use_cs = model_fn, str(folder), compile_dir, use_cs
        self.config = config.replace(model_dir=self.model_dir)
        self.params: Any = copy.deepcopy({} if params is None else params)
        self._warm_start = (
            WarmStartSettings(str(warm_start_from)) if isinstance(warm_start_from, str | Path) else warm_start_from
        )
        cbfloat16 = config.use_cbfloat16 or (isinstance(params, dict) and params.get("use_cbfloat16"))
        self._mixed_dtype = config.fp16_type or ("cbfloat16" if cbfloat16 else None)

    def compile(self, input_fn: InputFn, validate_only: bool = False, mode: str = ModeKeys.TRAIN) -> dict[str, Any]:
        """Returns `compile/report.json`, or raises `RunError` if the model does not compile."""
        check_mode(mode)
        self._analyze_if_asked(input_fn)
        self._plan_if_asked(input_fn, steps=None)
        return self._compile(input_fn, mode, validate_only=validate_only).to_dict()

    def train(
        self,
        input_fn: InputFn,
        hooks: Sequence[Any] | None = None,
        steps: int | None = None,
        max_steps: int | None = None,
        saving_listeners: Sequence[Any] | None = None,
        use_cs: bool = True,
        sparsifier: Any = None,
    ) -> "CerebrasEstimator":
        """Take `steps` more, or go on to `max_steps`, from the newest checkpoint; with neither, until the data ends."""
        if sparsifier is not None:
            raise InputError("sparsifier changes the result, and is not supported. Leave it out.")
        if (steps is not None and max_steps is not None) or min(1 if n is None else n for n in (steps, max_steps)) <= 0:
            raise InputError(f"Give one of steps and max_steps, above 0; got {steps} and {max_steps}.")
        self._analyze_if_asked(input_fn)
        self._plan_if_asked(input_fn, steps or max_steps)
        if not self.config.is_chief:
            input_service.serve_input(self.config)
            return self
        distribute, folder = input_service.from_workers(self.config), Path(self.model_dir)
        with locked(folder, "Wait for it, or choose another model_dir."):
            checkpoint = self.latest_checkpoint()
            first = int(self.get_variable_value("global_step")) if checkpoint else 0
            last = int(first + steps if steps else max_steps or sys.maxsize)
            if first >= last:
                log.info("Nothing to do: %s is at step %d of %d.", checkpoint, first, last)
                return self
            report = self._compile_if(use_cs, input_fn, ModeKeys.TRAIN, hooks=bool(hooks))
            if self._mixed_dtype and not report:
                log.info("No effect without use_cs: %s.", "fp16_type" if self.config.fp16_type else "use_cbfloat16")
            with building.new_graph(self.config.tf_random_seed):
                built = self._build(input_fn, ModeKeys.TRAIN, for_device=bool(report), distribute=distribute)
                if checkpoint:
                    log.info("Resuming from %s", checkpoint)
                else:
                    self._start_warm()
                with self._device(built, report) as device, input_service.worker_errors():
                    hooks, listeners = list(hooks or ()), list(saving_listeners or ())
                    sessions.train(
                        built,
                        self.config,
                        folder,
                        checkpoint,
                        range(first, last),
                        hooks,
                        listeners,
                        device,
                        must_take_all=bool(steps),
                    )
        return self

    def evaluate(
        self,
        input_fn: InputFn,
        steps: int | None = None,
        hooks: Sequence[Any] | None = None,
        checkpoint_path: str | None = None,
        name: str | None = None,
        use_cs: bool = False,
    ) -> dict[str, Any]:
        """Returns the metrics with `loss` and `global_step`. `name` tells several sets apart in the logs."""
        report = self._compile_if(use_cs, input_fn, ModeKeys.EVAL)
        with building.new_graph(self.config.tf_random_seed):
            built = self._build(input_fn, ModeKeys.EVAL, for_device=bool(report))
            if not steps:
                with v1.Session() as session:
                    if session.run(built.dataset.cardinality()) == tf.data.INFINITE_CARDINALITY:
                        raise InputError("The evaluation set repeats without end. Pass steps, or leave out repeat().")
            checkpoint = self._weights(checkpoint_path)
            with self._device(built, report) as device:
                results = sessions.evaluate(built, self.config, checkpoint, steps or None, list(hooks or ()), device)
        numbers = {key: float(value) for key, value in results.items() if np.ndim(value) == 0 and key != "global_step"}
        Path(self.model_dir).mkdir(parents=True, exist_ok=True)
        with closing(Reporter(Path(self.model_dir), self.config.is_chief)) as reporter:
            reporter.record(
                "eval", results["global_step"], {f"{name}/{key}" if name else key: n for key, n in numbers.items()}
            )
        return results

    def predict(
        self,
        input_fn: InputFn,
        predict_keys: Sequence[str] | str | None = None,
        hooks: Sequence[Any] | None = None,
        checkpoint_path: str | None = None,
        yield_single_examples: bool = True,
        num_samples: int | None = None,
        use_cs: bool = False,
    ) -> Iterator[Any]:
        report = self._compile_if(use_cs, input_fn, ModeKeys.PREDICT)
        with building.new_graph(self.config.tf_random_seed):
            built = self._build(input_fn, ModeKeys.PREDICT, for_device=bool(report))
            wanted, checkpoint = built.spec.predictions, self._weights(checkpoint_path)
            if predict_keys:
                keys, known = (
                    [predict_keys] if isinstance(predict_keys, str) else predict_keys,
                    wanted if isinstance(wanted, dict) else {},
                )
                for key in set(keys) - known.keys():
                    raise InputError(f"predict_keys: model_fn's predictions have no {key!r}. {suggest(key, known)}")
                wanted = {key: wanted[key] for key in keys}
        left = sys.maxsize if num_samples is None else num_samples
        with (
            self._device(built, report) as device,
            closing(sessions.predict(built, self.config, checkpoint, wanted, list(hooks or ()), device)) as batches,
        ):
            for batch in batches:
                if left <= 0:
                    return
                if not yield_single_examples and num_samples is None:
                    yield batch
                    continue
                columns = [column[:left] for column in tf.nest.flatten(batch)]
                left -= len(columns[0])
                yield from (
                    tf.nest.pack_sequence_as(batch, list(row))
                    for row in (zip(*columns, strict=True) if yield_single_examples else [columns])
                )

    def latest_checkpoint(self) -> str | None:
        checkpoint = tf.train.latest_checkpoint(self.model_dir)
        if checkpoint is None and Path(self.model_dir, "checkpoint").exists():
            raise InputError(
                f"{self.model_dir}/checkpoint names a checkpoint that is not there. Restore it, or name an earlier one in it."
            )
        return checkpoint

    def get_variable_names(self) -> list[str]:
        return [name for name, _ in tf.train.list_variables(self.model_dir)]

    def get_variable_value(self, name: str) -> Any:
        return tf.train.load_variable(self.model_dir, name)

    def _build(
        self, input_fn: InputFn, mode: str, for_device: bool, distribute: Callable[[Any], Any] | None = None
    ) -> building.Built:
        dataset = building.dataset_of(input_fn, mode, self.params, self.config)
        dataset = distribute(dataset) if distribute else dataset
        return building.build(self.model_fn, dataset, mode, self.params, self.config, for_device)

    def _device(self, built: building.Built, report: Report | None) -> AbstractContextManager[DeviceSession | None]:
        return on_device(built, self.config, report) if report else nullcontext()

    def _weights(self, given: str | None) -> str | None:
        if given and not (
            found := tf.train.latest_checkpoint(str(given)) or (Path(f"{given}.index").exists() and str(given))
        ):
            raise InputError(
                f"There is no TensorFlow checkpoint {given}. Give a folder, or a prefix such as model.ckpt-100."
            )
        checkpoint = found if given else self.latest_checkpoint()
        if not checkpoint and not self._start_warm():
            log.warning("There is no checkpoint in %s, so the weights are untrained.", self.model_dir)
        return checkpoint or None

    def _start_warm(self) -> bool:
        if self._warm_start:
            try:
                v1.train.warm_start(*self._warm_start)
            except (ValueError, tf.errors.OpError) as error:
                raise InputError(f"warm_start_from does not fit the model: {error!s:.300}") from error
        return bool(self._warm_start)

    def _system(self) -> System:
        name = self.config.system_name
        if self.config.cs_ip:
            from modelzoo.device.emulator.remote.connection import Connection

            with closing(Connection(self.config.cs_ip)) as connection:
                log.info(
                    "%s is a %s%s.",
                    connection.address,
                    connection.system.name,
                    f", so system_name {name} has no effect" * bool(name),
                )
                return connection.system
        return read_system(name or "cs2")

    def _compile_if(self, use_cs: bool, input_fn: InputFn, mode: str, hooks: bool = False) -> Report | None:
        return self._compile(input_fn, mode, brief=True, hooks=hooks) if use_cs and self.use_cs else None

    def _compile(
        self, input_fn: InputFn, mode: str, validate_only: bool = False, brief: bool = False, hooks: bool = False
    ) -> Report:
        _, report = self._program_and_report(input_fn, mode, validate_only, hooks)
        publish_report(report, Path(self.model_dir), brief=brief)
        return report

    def _program_and_report(
        self, input_fn: InputFn, mode: str, validate_only: bool, hooks: bool = False
    ) -> tuple[ToCompile, Report]:
        config = self.config
        with building.new_graph(config.tf_random_seed):
            built = self._build(input_fn, mode, for_device=True)
            step = program_of(built, input_fn, self.model_fn, hooks)
        program, slots, is_whole = step
        target = Target(self._system(), self._mixed_dtype, config.execution_strategy, 1, config.multireplica, slots)
        report = compile_programs(
            [program],
            target,
            title=getattr(self.model_fn, "__name__", "model_fn"),
            validate_only=validate_only or not is_whole,
            cache=PlanCache(self.compile_dir),
        )
        return step, report

    def _plan_if_asked(self, input_fn: InputFn, steps: int | None) -> None:
        if (request := plan_request.requested.get()) is None:
            return
        step, report = self._program_and_report(input_fn, ModeKeys.TRAIN, validate_only=True)
        folder = Path(request.model_dir or self.model_dir).expanduser()
        if not step.is_whole:
            publish_report(report, folder)
            raise RunError("A part of this model would run in TensorFlow, so a plan of the rest would mislead.")
        report = replace(report, length=RunLength(steps, checkpoint_steps=self.config.save_checkpoints_steps))
        plan(request, Subject(step.program, report, self.config.system_name or report.target.system.name), folder)
        request.when_done()

    def _analyze_if_asked(self, input_fn: InputFn) -> None:
        if request := input_analysis.requested.get():
            report = self._compile(input_fn, ModeKeys.TRAIN, brief=True).to_dict()

            def measure(workers: int) -> float:
                return samples_per_sec(
                    lambda: building.dataset_of(input_fn, ModeKeys.TRAIN, self.params, self.config),
                    workers,
                    request.seconds,
                )

            input_analysis.analyze(
                request,
                report,
                measure,
                len(input_service.workers_of(self.config)),
                Path(self.model_dir),
                as_tasks=True,
            )
            request.when_done()
