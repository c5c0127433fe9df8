"""Running a built graph: the training loop, evaluation and prediction."""

import itertools
import math
import sys
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from modelzoo.common.trainer.reporter import Reporter
from modelzoo.common.trainer.signals import stop_requests
from modelzoo.console import log, progress
from modelzoo.errors import InputError
from modelzoo.estimator import tf_internals
from modelzoo.estimator.building import Built
from modelzoo.estimator.config import CSRunConfig
from modelzoo.estimator.device_session import DeviceSession, bad_loss
from modelzoo.estimator.framework import tf, v1
from modelzoo.estimator.input_service import workers_of
from modelzoo.estimator.resume_state import ResumeState
from modelzoo.os_errors import check_readable

CHECKPOINT_SECONDS = 600  # where the config names no interval


class _StopOnBadLoss(v1.train.SessionRunHook):
    """It comes before the saver's hook, so that such a step is never saved."""

    def __init__(self, loss: Any) -> None:
        self.loss = loss

    def before_run(self, run_context: Any) -> Any:
        return v1.train.SessionRunArgs(self.loss)

    def after_run(self, run_context: Any, run_values: Any) -> None:
        if not math.isfinite(run_values.results.item()):
            raise bad_loss(run_values.results)


class _SessionCreator(v1.train.ChiefSessionCreator):
    """`prepare` is given the session once it has its variables, and before any hook is."""

    def __init__(self, prepare: Sequence[Callable[[Any], None]], *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.prepare = prepare

    def create_session(self) -> Any:
        session = super().create_session()
        for prepare in self.prepare:
            prepare(session)
        return session


def _scaffold(built: Built, config: CSRunConfig) -> Any:
    own = built.spec.scaffold or v1.train.Scaffold()
    saver = own.saver or v1.train.Saver(
        max_to_keep=config.keep_checkpoint_max,
        keep_checkpoint_every_n_hours=config.keep_checkpoint_every_n_hours,
        save_relative_paths=True,
    )
    with tf.control_dependencies([own.local_init_op or v1.train.Scaffold.default_local_init_op()]):
        start = tf.group(built.iterator.initializer)
    return v1.train.Scaffold(copy_from_scaffold=own, saver=saver, local_init_op=start)


def _check_shapes(checkpoint: str) -> None:
    """TensorFlow restores a variable from a tensor of any shape."""
    for part in Path(checkpoint).parent.glob(f"{Path(checkpoint).name}.*"):
        check_readable(part)
    try:
        stored = dict(tf.train.list_variables(checkpoint))
    except (tf.errors.OpError, ValueError, RuntimeError) as error:
        raise InputError(
            f"{checkpoint} is damaged. Restore it, or name an earlier one in the file `checkpoint`."
        ) from error
    for variable in v1.global_variables():
        name, shape = variable.op.name, variable.shape.as_list()
        if stored.get(name, shape) != shape:
            raise InputError(
                f"{checkpoint} is of another model: its {name} is {stored[name]}, not {shape}. Use another model_dir."
            )


@contextmanager
def _session(
    scaffold: Any,
    config: CSRunConfig,
    checkpoint: str | None,
    hooks: Sequence[Any],
    device: DeviceSession | None,
    resume_state: ResumeState | None = None,
) -> Iterator[Any]:
    prepare: list[Callable[[Any], None]] = []
    if checkpoint:
        _check_shapes(checkpoint)
        if resume_state:
            prepare.append(partial(resume_state.restore, checkpoint=checkpoint))
    if device:
        prepare.append(device.take_over)
    creator = _SessionCreator(prepare, scaffold, config=config.session_config, checkpoint_filename_with_path=checkpoint)
    try:
        with tf_internals.functional_control_flow() if device else nullcontext():  # hooks add ops as they begin
            session = v1.train.MonitoredSession(creator, list(hooks))
    except (
        tf.errors.NotFoundError,
        tf.errors.InvalidArgumentError,
        tf.errors.DataLossError,
        tf.errors.OutOfRangeError,
    ) as error:
        if not checkpoint or "save/" not in error.message:
            raise
        cause = next(
            (line for line in error.message.splitlines() if "checkpoint" in line and "Key" in line), ""
        ).strip()
        raise InputError(f"{checkpoint} is damaged, or of another model. {cause} Use another model_dir.") from error
    with session:
        yield session


def train(
    built: Built,
    config: CSRunConfig,
    folder: Path,
    checkpoint: str | None,
    steps: range,
    hooks: list[Any],
    listeners: Sequence[Any],
    device: DeviceSession | None,
    must_take_all: bool,
) -> None:
    """With `must_take_all`, a pass over the input that an earlier call began is followed by a new one."""
    spec, scaffold = built.spec, _scaffold(built, config)
    resume_state = ResumeState(built, folder, device.loss_scale if device else None, bool(workers_of(config)))
    every = (
        {"save_steps": config.save_checkpoints_steps}
        if config.save_checkpoints_steps
        else {"save_secs": config.save_checkpoints_secs or CHECKPOINT_SECONDS}
    )
    hooks = [_StopOnBadLoss(spec.loss), *hooks, *(spec.training_hooks or ()), *(spec.training_chief_hooks or ())]
    saver_hook = v1.train.CheckpointSaverHook(
        str(folder),
        scaffold=scaffold,
        listeners=[resume_state, *listeners],
        save_graph_def=config.checkpoint_save_graph_def,
        **every,
    )
    tf_internals.expect_single_steps(saver_hook)
    hooks.append(saver_hook)
    if config.save_summary_steps and v1.get_collection(v1.GraphKeys.SUMMARIES):
        summaries = str(folder.absolute() / "train")  # TensorFlow keeps a writer for each name, as long as it runs
        hooks.append(v1.train.SummarySaverHook(config.save_summary_steps, output_dir=summaries, scaffold=scaffold))
    if checkpoint:  # before the session opens, since it saves at once and would forget the earlier ones
        scaffold.saver.recover_last_checkpoints(tf.train.get_checkpoint_state(str(folder)).all_model_checkpoint_paths)
    counter = v1.train.get_global_step()
    with tf.control_dependencies([tf.group(built.updates)]):
        fetches = tf.identity(spec.loss), counter.read_value(), _rows(built), built.marker

    with (
        closing(Reporter(folder, writes=True)) as reporter,
        stop_requests() as requests,
        progress("train", steps.stop if steps.stop < sys.maxsize else None, steps.start) as show,
        _session(scaffold, config, checkpoint, hooks, device, resume_state) as session,
    ):
        reporter.rewind(step := steps.start)
        began, seen = time.perf_counter(), 0
        while step < steps.stop and not session.should_stop() and not requests:
            try:
                loss, reached, rows, _ = session.run(fetches)
            except tf.errors.OutOfRangeError:
                if must_take_all and resume_state.start_new_pass(tf_internals.raw_session(session)):
                    continue
                if steps.stop < sys.maxsize:
                    log.warning("The input ended at step %d, before step %d.", step, steps.stop)
                raise  # which ends the session in good order
            if reached <= step:
                raise InputError(
                    "train_op does not advance the global step. Pass global_step=tf.compat.v1.train.get_global_step()."
                )
            step, seen = int(reached), seen + int(rows)
            show(step, f"step {step}")
            if step == steps.stop or (config.log_step_count_steps and step % config.log_step_count_steps == 0):
                scale = device.dynamic_scale if device else {}
                values = {"loss": loss.item(), **scale, "samples_per_sec": seen / (time.perf_counter() - began)}
                reporter.record("train", step, values, details=device.statistics() if device else {})
                began, seen = time.perf_counter(), 0
            elif config.save_summary_steps and step % config.save_summary_steps == 0:
                reporter.scalars("train", step, {"loss": loss.item()})
    log.info("Saved %s", tf.train.latest_checkpoint(str(folder)))
    if requests:
        raise SystemExit(128 + requests[0])


def _rows(built: Built) -> Any:
    return next((tf.shape(tensor)[0] for tensor in built.batch if tensor.shape.rank), tf.constant(1))


def evaluate(
    built: Built,
    config: CSRunConfig,
    checkpoint: str | None,
    steps: int | None,
    hooks: list[Any],
    device: DeviceSession | None,
) -> dict[str, Any]:
    """The loss is weighted by rows, so that a short last batch does not count for more."""
    fetches = built.spec.loss, _rows(built), built.updates, built.marker
    counter = v1.train.get_global_step()
    hooks = [*hooks, *(built.spec.evaluation_hooks or ())]

    total, counted = 0.0, 0
    with _session(_scaffold(built, config), config, checkpoint, hooks, device) as session:
        raw = tf_internals.raw_session(session)  # the monitored one closes when the data ends
        try:
            for _ in itertools.islice(itertools.count(), steps):
                if session.should_stop():
                    break
                loss, rows, *_ = session.run(fetches)
                total, counted = total + loss.item() * int(rows), counted + int(rows)
        except tf.errors.OutOfRangeError:
            pass
        if not counted:
            raise InputError("The evaluation set gives no batches. Lower its batch size.")
        metrics, step = raw.run((built.metrics, counter))
    return {**metrics, "loss": total / counted, "global_step": int(step)}


def predict(
    built: Built,
    config: CSRunConfig,
    checkpoint: str | None,
    wanted: Any,
    hooks: list[Any],
    device: DeviceSession | None,
) -> Generator[Any, None, None]:
    with built.iterator.initializer.graph.as_default():
        hooks = [*hooks, *(built.spec.prediction_hooks or ())]
        opened = _session(_scaffold(built, config), config, checkpoint, hooks, device)
        session = opened.__enter__()
    # The graph is no longer the default here, so the caller can use TensorFlow between two results.
    try:
        while not session.should_stop():
            predictions, *_ = session.run((wanted, built.updates, built.marker))
            yield predictions
    except tf.errors.OutOfRangeError:
        pass
    finally:
        opened.__exit__(None, None, None)
