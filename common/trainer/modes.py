"""One run from start to end: lock the model directory, open the device, build, and do what the mode asks."""

import logging
import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import cache, partial
from pathlib import Path

import torch

from modelzoo.common import plan_request
from modelzoo.common.mdl_file import checkpoints_in
from modelzoo.common.params import yaml_file
from modelzoo.common.params.system_file import read_system
from modelzoo.common.trainer.batches import nestable_batches
from modelzoo.common.trainer.callbacks import Callback
from modelzoo.common.trainer.compiling import compile_only, compile_workloads, plan_only
from modelzoo.common.trainer.ending import finished_results, last_step
from modelzoo.common.trainer.evaluation import Evaluator
from modelzoo.common.trainer.input_rate import analyze_input
from modelzoo.common.trainer.inputs import Inputs, open_inputs
from modelzoo.common.trainer.keeping_best import has_stopped_early
from modelzoo.common.trainer.loop import Trainer
from modelzoo.common.trainer.prediction import predict
from modelzoo.common.trainer.reporter import Reporter
from modelzoo.common.trainer.results import Results
from modelzoo.common.trainer.run import Run, build_run
from modelzoo.common.trainer.run_spec import RunSpec
from modelzoo.common.trainer.signals import requests_so_far, stop_if_asked
from modelzoo.common.trainer.splitting import explain_split
from modelzoo.common.trainer.starting import (
    Start,
    all_starts,
    check_ranks_see_the_same,
    evaluation_start,
    training_start,
)
from modelzoo.common.trainer.stream import dead_worker
from modelzoo.console import log
from modelzoo.device import Device, DeviceOptions, EmulatorOptions, open_device, optimizer_slots, publish_numerics
from modelzoo.errors import InputError, ModelZooError
from modelzoo.files import locked, write_text
from modelzoo.process import is_first_rank


def execute(spec: RunSpec, callbacks: Sequence[Callback]) -> Results:
    with _device_for(spec) as device:
        if not spec.needs_weights:
            seed = spec.config.seed or 0
            run = build_run(spec, device, Start(), seed, partial(open_inputs, spec, seed))
            if request := plan_request.requested.get():
                return plan_only(run, request)
            return compile_only(run) if spec.compiles_only else analyze_input(run)

        stop_if_asked(device.ranks)
        starts = _starts(spec, device)
        seed = _seed(spec, starts[0], device)
        inputs = cache(partial(open_inputs, spec, seed))  # a finished run may not need them
        if spec.trains:
            return _train(spec, device, starts[0], seed, inputs, callbacks)
        with _reporting(spec, device) as reporter:
            return _evaluate(build_run(spec, device, starts[0], seed, inputs), starts, reporter)


def _train(
    spec: RunSpec, device: Device, start: Start, seed: int, inputs: Callable[[], Inputs], callbacks: Sequence[Callback]
) -> Results:
    stopped_early = has_stopped_early(spec, start, inputs)
    last = start.step if stopped_early else last_step(spec, start, inputs)
    if finished := finished_results(spec, start, seed, last, inputs, callbacks):
        done, remedy = f"is at step {start.step} of {last}", "--max_steps"
        if stopped_early:
            done, remedy = "is where the run stopped early", "runconfig.early_stopping_patience"
        log.info("Nothing to do: %s %s. Raise %s to train on.", finished.checkpoint, done, remedy)
        return finished
    with _reporting(spec, device) as reporter:
        run = build_run(spec, device, start, seed, inputs)
        _announce(run)
        evaluator = Evaluator(run, reporter)
        trainer = Trainer(run, run.load_weights(start), reporter, evaluator, callbacks, last)
        training = trainer.workload()
        compiled = compile_workloads(run, [training, *evaluator.workloads()])
        trainer.micro_batch_size, *evaluator.micro_batch_sizes = compiled.limits
        trainer.checkpointing.rows_at_once = trainer.micro_batch_size
        explain_split(run, training, compiled)
        stop_if_asked(device.ranks)
        _write_params(run)
        trainer.fit()
        ending = "Stopped at step %d; the same command carries on." if trainer.signal else "Finished at step %d."
        log.info(ending, trainer.step)
        return Results(spec.model_dir, trainer.step, run.model, evaluator.last, trainer.checkpoint, trainer.signal)


def _evaluate(run: Run, starts: Sequence[Start], reporter: Reporter) -> Results:
    spec = run.spec
    _announce(run)
    evaluator = Evaluator(run, reporter)
    if spec.mode != "predict":
        evaluator.micro_batch_sizes = compile_workloads(run, evaluator.workloads()).limits
    _write_params(run)
    for start in starts:
        info = run.load_weights(start).info
        run.device.start()
        if spec.mode == "predict":
            predict(run, evaluator, info)
        else:
            evaluator.evaluate(start.step, requests_so_far(), other_weights=_name_if_foreign(start, spec.model_dir))
        stop_if_asked(run.device.ranks)
    checkpoint = start.resumed.path if start.resumed else None
    return Results(spec.model_dir, start.step, run.model, evaluator.last, checkpoint)


def _name_if_foreign(start: Start, model_dir: Path) -> str | None:
    """What to call the weights, if the folder holds a run and they are not that run's."""
    if start.is_in(model_dir) or not checkpoints_in(model_dir):
        return None
    if start.source is None:
        return "untrained"
    return start.source if isinstance(start.source, str) else str(start.source.path)


@contextmanager
def _device_for(spec: RunSpec) -> Iterator[Device]:
    """The open device, with the model directory locked. Whatever this changes in torch is undone afterwards."""
    name = spec.device
    if spec.mode == "predict" and name == "CSX" and not spec.compiles_only:
        log.info("Prediction may loop and change shape, which a static graph cannot, so it runs on the CPU.")
        name = "CPU"
    with ExitStack() as stack:
        if spec.config.threads:
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(spec.config.threads)
        stack.enter_context(nestable_batches())
        if is_first_rank():
            stack.enter_context(locked(spec.model_dir, "Wait for it, or choose another --model_dir."))
        device = stack.enter_context(closing(open_device(name, _device_options(spec))))
        stack.callback(publish_numerics, device, spec.model_dir)
        if spec.mode == "predict" and device.ranks.size > 1:
            raise InputError("Mode predict writes its rows in order from one process. Start it without torchrun.")
        with _explaining(device):
            yield device


def _device_options(spec: RunSpec) -> DeviceOptions:
    config, recipe = spec.config, spec.recipe
    emulator = EmulatorOptions(
        system=read_system(config.system) if "system" in config.model_fields_set else None,
        execution_strategy=config.execution_strategy,
        num_csx=config.num_csx,
        multireplica=config.multireplica,
        precision_opt_level=config.precision_opt_level,
        optimizer_slots=optimizer_slots(recipe.name, recipe.arguments) if recipe else 0,
        weight_store=config.weight_store,
        cs_ip=config.cs_ip,
    )
    return DeviceOptions(
        mixed_dtype=spec.precision.fp16_type if spec.precision.mixed_precision else None,
        torch_compile=config.torch_compile,
        allow_tf32=config.allow_tf32,
        cudnn_benchmark=config.cudnn_benchmark,
        distributed_strategy=config.distributed_strategy,
        sync_batchnorm=config.sync_batchnorm,
        scratch_dir=spec.model_dir,
        emulator=emulator,
    )


def _starts(spec: RunSpec, device: Device) -> list[Start]:
    check_ranks_see_the_same(spec.config, device.ranks)
    if spec.mode == "eval_all":
        return all_starts(spec.config)
    return [(training_start if spec.trains else evaluation_start)(spec.config, device.ranks)]


def _seed(spec: RunSpec, start: Start, device: Device) -> int:
    """The params' seed, or else the checkpoint's, or else one that the first rank draws."""
    if spec.config.seed is not None:
        return spec.config.seed
    own = start.resumed.params["runconfig"]["seed"] if start.resumed else secrets.randbelow(2**31)
    return int(device.ranks.gather(str(own).encode())[0])


@contextmanager
def _explaining(device: Device) -> Iterator[None]:
    """Put a failure of the device, or of a loader's worker, in plain words."""
    try:
        yield
    except RuntimeError as error:
        if not isinstance(error, ModelZooError) and (explained := dead_worker(error) or device.explain(error)):
            raise explained from error
        raise


@contextmanager
def _reporting(spec: RunSpec, device: Device) -> Iterator[Reporter]:
    with ExitStack() as stack:
        if device.ranks.leads:
            stack.enter_context(_log_file(spec.model_dir / "run.log"))
        stack.enter_context(_explaining(device))  # inside, so that the log file gets the explanation
        yield stack.enter_context(closing(Reporter(spec.model_dir, device.ranks.leads)))


@contextmanager
def _log_file(path: Path) -> Iterator[None]:
    handler = logging.FileHandler(path, encoding="utf-8", delay=True)
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    handler.handleError = lambda record: None  # type: ignore[method-assign]  # a full disk is reported by the save
    log.addHandler(handler)
    try:
        yield
    except ModelZooError as error:
        handler.handle(log.makeRecord(log.name, logging.ERROR, "", 0, "%s", (error,), None))
        raise
    finally:
        log.removeHandler(handler)
        handler.close()


def _announce(run: Run) -> None:
    device = run.device
    size = sum(weight.numel() for weight in run.model.parameters())
    mode = "train" if run.spec.trains and not run.inputs.evaluation else run.spec.mode
    ranks = f" x {device.ranks.size}" if device.ranks.size > 1 else ""
    where = f"{device.name}{ranks} in {device.mixed_dtype or 'float32'}"
    log.info("%s", f"{type(run.model).__name__}, {size:,} parameters: {mode} on {where}, seed {run.seed}")


def _write_params(run: Run) -> None:
    name = "params.yaml" if run.spec.trains else f"params_{run.spec.mode}.yaml"
    if run.device.ranks.leads:
        write_text(run.spec.model_dir / name, yaml_file.dump(run.saved_params))
