"""One run from start to end: lock the model directory, build, and do what the mode asks."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import torch

from modelzoo.common import input_analysis
from modelzoo.common.trainer.callbacks import Callback
from modelzoo.common.trainer.compiling import compile_run
from modelzoo.common.trainer.evaluation import Evaluator
from modelzoo.common.trainer.input_rate import analyze_input
from modelzoo.common.trainer.loop import Trainer, evaluation_is_owed, last_evaluation
from modelzoo.common.trainer.prediction import predict
from modelzoo.common.trainer.reporter import Reporter
from modelzoo.common.trainer.results import Results
from modelzoo.common.trainer.session import Session
from modelzoo.common.trainer.settings import Code, Settings
from modelzoo.common.trainer.starting import Start, all_starts, choose_start
from modelzoo.common.trainer.stream import dead_worker, length_of
from modelzoo.console import log
from modelzoo.device import Device, open_device
from modelzoo.device.kernels import fast_products
from modelzoo.errors import InputError, ModelZooError
from modelzoo.files import locked


def execute(code: Code, settings: Settings, callbacks: Sequence[Callback]) -> Results:
    with ExitStack() as stack:
        if settings.run.threads:
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(settings.run.threads)
        stack.enter_context(fast_products())
        if os.environ.get("RANK", "0") == "0":
            stack.enter_context(locked(settings.model_dir, "Wait for it, or choose another --model_dir."))
        if settings.mode == "predict" and settings.device == "CSX" and not settings.compiles_only:
            log.info("Prediction may loop and change shape, which a static graph cannot, so it runs on the CPU.")
            settings.device = "CPU"
        device = stack.enter_context(closing(open_device(settings.device, settings.device_options)))
        stack.enter_context(_explaining(device))
        if settings.mode == "predict" and device.ranks.size > 1:
            raise InputError("Mode predict writes its rows in order from one process. Start it without torchrun.")
        if request := input_analysis.requested.get():
            analyze_input(code, settings, device, request)
        if settings.compiles_only:
            return compile_run(code, settings, device)

        starts = all_starts(settings) if settings.mode == "eval_all" else [choose_start(settings)]
        start = starts[0]
        if len(set(device.ranks.gather(f"{start.step} {start.origin}".encode()))) > 1:
            raise InputError(
                f"The ranks see different checkpoints in {settings.model_dir}. Use a folder that all nodes share."
            )
        reporter = stack.enter_context(closing(Reporter(settings.model_dir, device.ranks.leads)))
        session = Session(code, settings, device, start, reporter)
        if settings.trains and not settings.run.num_epochs and (finished := _finished(session)):
            return finished
        if device.ranks.leads:
            stack.enter_context(_log_file(settings.model_dir / "run.log"))
        with _explaining(device):  # again, so that the log file gets the explanation
            session.build()
            return _train(session, callbacks) if settings.trains else _evaluate(session, starts)


@contextmanager
def _explaining(device: Device) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not isinstance(error, ModelZooError) and (explained := dead_worker(error) or device.explain(error)):
            raise explained from error
        raise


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


def _last_step(session: Session) -> int:
    settings, resumed = session.settings, session.start.resumed
    run, ends = settings.run, []
    length = length_of(session.train_loader)
    if run.steps_per_epoch and length is not None and run.steps_per_epoch > length:
        raise InputError(
            f"steps_per_epoch is {run.steps_per_epoch}, but the loader has only {length} batches. Lower it."
        )
    if run.num_epochs and settings.recipe:
        if (batches := run.steps_per_epoch or length) is None:
            raise InputError("num_epochs needs a loader with a length. Set steps_per_epoch, or use max_steps.")
        ends.append(max(1, run.num_epochs * (batches // settings.recipe.config.grad_accum_steps)))
    if run.num_steps:  # a run that was cut short finishes its own steps, and adds no more
        aim = resumed.state("run", "last_step") if resumed else 0
        same = resumed and resumed.params["runconfig"].get("num_steps") == run.num_steps
        unfinished = same and (aim > session.start.step or evaluation_is_owed(session, aim))
        ends.append(aim if unfinished else session.start.step + run.num_steps)
    return min(filter(None, [*ends, run.max_steps]))


def _finished(session: Session) -> Results | None:
    start, folder, last = session.start, session.settings.model_dir, _last_step(session)
    if not start.resumed or start.step < last or evaluation_is_owed(session, last):
        return None
    log.info(
        "Nothing to do: %s is at step %d of %d. Raise --max_steps to train on.", start.resumed.path, start.step, last
    )
    return Results(folder, start.step, metrics=last_evaluation(folder, start.step), checkpoint=start.resumed.path)


def _announce(session: Session) -> None:
    model, device = session.device.model, session.device
    size = sum(weight.numel() for weight in model.parameters())
    ranks = f" x {device.ranks.size}" if device.ranks.size > 1 else ""
    where = f"{device.name}{ranks} in {device.half or 'float32'}"
    log.info(
        "%s, %s parameters: %s on %s, seed %d",
        type(model).__name__,
        f"{size:,}",
        session.settings.mode,
        where,
        session.seed,
    )


def _compile(session: Session, evaluator: Evaluator, trainer: Trainer | None = None) -> None:
    workloads = ([trainer.workload()] if trainer else []) + evaluator.workloads()
    sizes = session.device.compile(workloads)
    if trainer:
        trainer.micro_batch_size = sizes.pop(0)
        has_batch_norm = any(
            isinstance(module, torch.nn.modules.batchnorm._BatchNorm) for module in trainer.model.modules()
        )
        if has_batch_norm and (trainer.micro_batch_size or session.device.ranks.size > 1):
            log.warning(
                "The batch is split, so BatchNorm sees each part alone and the result differs from a whole batch's."
            )
    evaluator.limits = sizes


def _train(session: Session, callbacks: Sequence[Callback]) -> Results:
    if not session.eval_loaders:
        session.settings.mode = "train"
    if finished := _finished(session):
        return finished
    _announce(session)
    session.load_weights(session.start)
    evaluator = Evaluator(session)
    trainer = Trainer(session, evaluator, callbacks, _last_step(session))
    _compile(session, evaluator, trainer)
    session.device.start(trainer.optimizer)
    session.write_params()
    trainer.fit()
    log.info(
        "Stopped at step %d; the same command carries on." if trainer.signal else "Finished at step %d.", trainer.step
    )
    return Results(
        session.settings.model_dir, trainer.step, trainer.model, evaluator.last, trainer.checkpoint, trainer.signal
    )


def _evaluate(session: Session, starts: list[Start]) -> Results:
    settings = session.settings
    _announce(session)
    evaluator = Evaluator(session)
    if settings.mode != "predict":
        _compile(session, evaluator)
    session.write_params()
    for start in starts:
        session.load_weights(start)
        session.device.start(None)
        if settings.mode == "predict":
            predict(session, evaluator)
        else:
            evaluator.evaluate(start.step)
    return Results(
        settings.model_dir,
        start.step,
        session.device.model,
        evaluator.last,
        start.resumed.path if start.resumed else None,
    )
