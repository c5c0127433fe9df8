"""A TensorFlow session whose steps run on the device."""

import functools
import math
import secrets
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from modelzoo.console import log
from modelzoo.device.csx import MAX_PROGRAMS, Emulator
from modelzoo.device.emulator.compiler.report_text import short_path
from modelzoo.device.emulator.findings import Finding
from modelzoo.device.loss_scale import LossScale
from modelzoo.errors import RunError
from modelzoo.estimator import findings, tf_internals
from modelzoo.estimator.building import Built
from modelzoo.estimator.dtypes import to_device, to_host
from modelzoo.estimator.framework import tf, v1
from modelzoo.estimator.graphs import ancestors, ops_of, source_of
from modelzoo.estimator.host_part import HostPart
from modelzoo.estimator.lowering import LoweredStep, lower
from modelzoo.estimator.stages import Stages, cut
from modelzoo.estimator.variables import Access, SharedVariables, device_name
from modelzoo.memory import is_out_of_memory

MANY_LOWERINGS = 20


def bad_loss(loss: Any, diagnosis: str = "") -> RunError:
    return RunError(
        f"The loss is {loss}, so the run stops; its checkpoints are intact. {diagnosis or 'Lower the learning rate.'}"
    )


class _Request(NamedTuple):
    """One set of fetches, among them a step."""

    stages: Stages
    fetched_first: list[Any]
    fetch_first: Callable[..., Any]  # quicker than a session's `run`, but it takes no feeds
    prepared: Callable[[tuple[tuple[int, ...], ...]], "_Prepared"]  # for the shapes of those


class _Prepared(NamedTuple):
    step: LoweredStep
    host_part: HostPart
    host_access: Access


class DeviceSession:
    """Takes the place of a session's `run`, so that the loop, the saver and the hooks need not know of the device.

    A call that asks for `built.marker` is a step. TensorFlow reads the batch, the device runs all that can be lowered,
    with whatever hooks have added to the fetches, and TensorFlow runs what is left. Any other call runs in TensorFlow,
    on variables that are brought up to date for it, and what it writes to them goes back to the device.
    """

    def __init__(self, device: Emulator, built: Built, loss_scale: LossScale | None, shown: Iterable[Finding]) -> None:
        """`loss_scale` is for training, and `shown` are the findings that the user has already been shown."""
        self.device, self.built, self.loss_scale = device, built, loss_scale
        self._graph = built.marker.graph
        self._shown = set(shown)
        self._lowerings = 0
        self.dynamic_scale: dict[str, float] = {}  # for the log: the scale of the last step, if that can change
        self._requests: dict[tuple[int, ...], _Request] = {}
        self._accesses: dict[frozenset[Any], Access] = {}

    def take_over(self, session: Any) -> None:
        """Call this once the session's variables have been restored or initialised."""
        self._run, self._make_callable = session.run, session.make_callable
        with tf_internals.extending(self._graph):
            self.variables = SharedVariables(self.device, self._run)
            self._counter = device_name(v1.train.get_global_step())
        self._in_pipeline = self.variables.access_of(ancestors([self.built.iterator.initializer])).used
        self._draw = np.array([int(self.variables.holder.get_buffer(self._counter)), secrets.randbits(63)])
        self._requests.clear()
        session.run = self.run
        session.make_callable = lambda fetches, feed_list=(): (
            lambda *values: self.run(fetches, dict(zip(feed_list or (), values, strict=True)))
        )

    def statistics(self) -> dict[str, float]:
        return self.device.statistics()

    def run(self, fetches: Any, feed_dict: Any = None, options: Any = None, run_metadata: Any = None) -> Any:
        targets, nest = tf_internals.flatten_fetches(self._graph, fetches)
        run = functools.partial(self._run, feed_dict=feed_dict, options=options, run_metadata=run_metadata)
        if not any(target is self.built.marker for target in targets):
            return self._in_tensorflow(self._access_of(targets), lambda: run(fetches))

        fed = [self._graph.as_graph_element(key) for key in feed_dict or ()]
        key = tuple(map(id, [*targets, None, *fed]))
        if key not in self._requests:
            self._requests[key] = self._request(targets, fed)
        request = self._requests[key]
        self.variables.copy_to_tensorflow(self._in_pipeline)
        if feed_dict:
            arrays, _ = run((request.fetched_first, request.stages.first))
        else:
            arrays, _ = request.fetch_first(_on_this_thread(options), run_metadata)
        given = {tensor.ref(): array for tensor, array in zip(request.fetched_first, arrays, strict=True)}
        value_of = self._step(request.prepared(tuple(map(np.shape, arrays))), given, targets)
        return nest([value_of(target) if isinstance(target, tf.Tensor) else None for target in targets])

    def _access_of(self, targets: list[Any]) -> Access:
        ops = frozenset(ops_of(targets))
        if ops not in self._accesses:
            self._accesses[ops] = self.variables.access_of(ancestors(ops))
        return self._accesses[ops]

    def _in_tensorflow(self, access: Access, run: Callable[[], Any]) -> Any:
        self.variables.copy_to_tensorflow(access.used)
        try:
            return run()
        finally:
            self.variables.copy_to_device(access.changed)

    def _request(self, targets: list[Any], fed: list[Any]) -> _Request:
        variables = list(self.variables.variables.values())
        stages = cut(targets, self.built.reading, [variable.op for variable in variables], fed)
        fetched_first = [tensor for tensor in stages.given if tensor.dtype not in (tf.resource, tf.variant)]

        @functools.lru_cache(MAX_PROGRAMS)
        def prepared(shapes: tuple[tuple[int, ...], ...]) -> _Prepared:
            by_tensor = {tensor.ref(): shape for tensor, shape in zip(fetched_first, shapes, strict=True)}
            with tf_internals.extending(self._graph):
                step = lower(self.built, variables, stages, by_tensor, targets, bool(self.device.mixed_dtype))
                self._warn(findings.of_lowering(self.built, step))
                if self.loss_scale and self.loss_scale.value is not None:
                    self._warn(findings.of_loss_scale(self.built, step))
                host_part = HostPart(step.host_ops)
            self._count_lowering()
            for name, constant in step.constants.items():
                self.variables.holder.register_buffer(name, constant)
            return _Prepared(step, host_part, self.variables.access_of(step.host_ops))

        fetch_first = self._make_callable((fetched_first, stages.first), accept_options=True)
        return _Request(stages, fetched_first, fetch_first, prepared)

    def _count_lowering(self) -> None:
        self._lowerings += 1
        if self._lowerings == MANY_LOWERINGS:
            log.warning(
                "The step has been compiled for %d sets of shapes, and each takes time and memory. "
                "Pad the batch, with any sparse or ragged parts, to one shape in input_fn.",
                MANY_LOWERINGS,
            )

    def _warn(self, found: Iterable[Finding]) -> None:
        for finding in found:
            if finding not in self._shown:
                self._shown.add(finding)
                log.warning("%s%s", finding.message, _at(finding.file, finding.line))

    def _step(self, prepared: _Prepared, given: dict[Any, Any], targets: list[Any]) -> Callable[[Any], Any]:
        """Returns a function that gives the value of each target."""
        step = prepared.step
        outputs = self._on_device(step, given)
        from_host: dict[Any, Any] = {}

        def value_of(tensor: Any) -> Any:
            ref = tensor.ref()
            if ref in step.outputs:
                return to_host(outputs[step.outputs[ref]], tensor.dtype)
            if ref in step.known:
                return step.known[ref].copy()[()]
            return given[ref] if ref in given else from_host[ref]

        access = prepared.host_access
        overflowed = step.gradients_fit is not None and not outputs[step.gradients_fit]
        if step.gradients_fit is not None:
            self._adjust_scale(overflowed)
        if overflowed:
            # What TensorFlow makes of the bad gradients is forgotten, as what the device made of them was.
            forgotten = access.changed - {self._counter}
            access = Access(access.used, access.changed - forgotten)
        else:
            forgotten = set()
            _raise_failed_checks(step, outputs)
        if step.host_ops:
            feed = (lambda tensor: _finite_or_zeros(value_of(tensor))) if overflowed else value_of
            from_host |= self._in_tensorflow(access, lambda: prepared.host_part.run(self._run, feed, targets))
        self.variables.outdated |= forgotten
        return value_of

    def _on_device(self, step: LoweredStep, given: dict[Any, Any]) -> list[Tensor]:
        inputs = [
            torch.from_numpy(self._draw),
            *(to_device(given[tensor.ref()], tensor.dtype) for tensor in step.inputs),
        ]
        scale = self.loss_scale.value if self.loss_scale and step.graph.loss_scale is not None else None
        self.variables.outdated |= step.written
        try:
            with torch.inference_mode():  # which spares each op autograd's bookkeeping
                outputs = self.device.execute(step.graph, inputs, scale)
        except (IndexError, RuntimeError) as error:
            fix = (
                "Lower the batch size"
                if is_out_of_memory(error)
                else "Look for a label or an index that is out of range"
            )
            raise RunError(f"The step failed on the device: {error!s:.300}. {fix}.") from error
        self._draw[0] += 1
        if step.graph.update_start is not None and not math.isfinite(outputs[0]):
            raise bad_loss(float(outputs[0]), self.device.diagnosis())
        return outputs

    def _adjust_scale(self, overflowed: bool) -> None:
        """Stops the run if the step overflowed and no lower scale is left to try."""
        scale = self.loss_scale
        if scale is None:
            return
        can_fall = scale.dynamic and scale.state_dict()["scale"] > scale.scaling.minimum
        if overflowed and not can_fall:
            raise RunError(
                f"The gradients are not finite, so the run stops; its checkpoints are intact. {self.device.diagnosis()}"
            )
        if scale.dynamic:
            self.dynamic_scale = {"loss_scale": scale.state_dict()["scale"]}
            scale.adjust(torch.tensor(overflowed))


def _finite_or_zeros(value: Any) -> Any:
    """An overflow is routine under a dynamic scale, and must not fail a histogram or a check of the gradients."""
    is_real = isinstance(value, np.ndarray | np.generic) and tf.as_dtype(value.dtype).is_floating
    return np.zeros_like(value) if is_real and not np.isfinite(value).all() else value


def _on_this_thread(options: Any) -> Any:
    """Waking TensorFlow's threads would take longer than fetching a batch that is ready."""
    inline = v1.RunOptions(inter_op_thread_pool=-1)
    if options is not None:
        inline.MergeFrom(options)
    return inline


def _raise_failed_checks(step: LoweredStep, outputs: list[Tensor]) -> None:
    for place, (op, message) in step.checks.items():
        if not outputs[place]:
            file, line = source_of(op).users_line
            raise tf.errors.InvalidArgumentError(None, None, f"assertion failed: {message}{_at(file, line)}")


def _at(file: str, line: int) -> str:
    return f" See {short_path(file)}:{line}." if file else ""
