"""Going through a TensorFlow graph op by op, and recording each as ops of the device."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, get_args

import numpy as np
import torch
from torch import Tensor

from modelzoo.device.emulator.graph import Source
from modelzoo.device.emulator.ops import kind_of
from modelzoo.device.emulator.tracing.recorder import Recorder
from modelzoo.device.torch_internals import disable_dispatch_modes, quiet_fake_tensors
from modelzoo.estimator import keras_state, tf_internals
from modelzoo.estimator.dtypes import DEVICE_TYPES, as_type, to_device
from modelzoo.estimator.framework import tf
from modelzoo.estimator.graphs import ancestors, in_order, ops_of, source_of
from modelzoo.estimator.ops import LOWERINGS, Unsupported, sparse_rows
from modelzoo.estimator.ops.random import FreshSeed
from modelzoo.estimator.ops.registry import AsGiven, MaybeStatic, Read, Static, Written

BRANCHES = ("If", "StatelessIf")
_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_ABOUT_SHAPES = ("Rank", "Shape", "ShapeN", "Size", "VariableShape")
_OTHERS = ("Assert", "Const", "VarHandleOp", "VarIsInitializedOp")
KNOWN_OPS = {*LOWERINGS, *BRANCHES, *_CALLS, *_ABOUT_SHAPES, *_OTHERS}

_LARGEST_FOLDED = 1 << 16  # elements; a larger tensor of constants is better made on the device than stored
_INDEXING_WORDS = ("Gather", "Scatter", "Sparse", "Segment", "Slice")  # in the names of the ops that take indices
_DIVISIONS = ("Div", "RealDiv", "FloorDiv", "FloorMod")
_NEUTRAL_OPERANDS = {"AddV2": 0, "Mul": 1}
_BLIND_TO_SIGN = ("Identity", "StatelessRandomNormalV2", "StatelessRandomUniformV2")


class Handle(NamedTuple):
    """A variable that the device holds."""

    name: str
    tensor: Tensor

    @property
    def shape(self) -> torch.Size:
        return self.tensor.shape


class Foreign(NamedTuple):
    """Text, a table, or anything else that exists before the step and that the device cannot hold."""

    shape: tuple[int, ...] = ()


class Stranded(NamedTuple):
    """A result that TensorFlow must compute after the device has run, and the op that is to blame."""

    op: Any
    why: str
    touches_variables: bool = False  # whether what has to wait for it must be left to TensorFlow too


class Check(NamedTuple):
    """An `Assert`, whose condition the device computes."""

    holds: Tensor
    op: Any
    message: str


@dataclass
class _Guard:
    condition: Tensor
    exempt: Sequence[str]
    before: dict[str, tuple[Tensor, Tensor]] = field(default_factory=dict)  # each written variable, and its old value


class _Recorder(Recorder):
    """An op's source is that of the TensorFlow op being lowered."""

    op: Any = None

    def source(self) -> Source:
        return source_of(self.op) if self.op else Source()


class Translator:
    """Lowers TensorFlow ops, given in an order in which they can run.

    `values` has what is known of each TensorFlow tensor. That is a NumPy array if it follows from constants and shapes,
    which TensorFlow's own kernels work out here and now; a fake torch tensor if the device computes it; or one of the
    classes above. An op that cannot be lowered leaves no trace in the graph, and joins `stranded` with all that follows.
    """

    def __init__(self) -> None:
        self.recorder = _Recorder(guess=False)
        self.graph = self.recorder.graph
        self.values: dict[Any, Any] = {}
        self.variables: dict[Any, Handle] = {}  # by the op that makes the variable
        self.stranded: dict[Any, Stranded] = {}  # by op
        self.branched: set[Any] = set()  # the conditionals whose both arms are computed
        self.written: set[str] = set()
        self.checks: list[Check] = []
        self.draw = self.new_input([2], torch.int64)  # the number of the step, and a number chosen by chance
        self._constants: dict[object, Tensor] = {}
        self._guards: list[_Guard] = []
        self._arms: list[Tensor] = []  # the conditions under which the op at hand counts

    def new_input(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        with disable_dispatch_modes():
            return self.recorder.stand_in(torch.empty(tuple(shape), dtype=dtype, device="meta"))

    @contextmanager
    def recording(self) -> Iterator[None]:
        with quiet_fake_tensors(), torch.no_grad(), self.recorder.fake_mode, self.recorder:
            yield

    def tensor(self, value: Any, dtype: Any) -> Tensor:
        """The value as an operand on the device."""
        if isinstance(value, Tensor):
            return value
        if sparse_rows.is_symbol(value):
            raise Unsupported("takes the result of Unique, whose shape depends on the data")
        if dtype not in DEVICE_TYPES:
            raise Unsupported(f"works on {dtype.name}, which the device cannot hold")
        key = dtype, value.shape, value.tobytes()
        if key not in self._constants:
            with disable_dispatch_modes():
                self._constants[key] = self.recorder.as_fake(to_device(value.copy(), dtype))
        return self._constants[key]

    @contextmanager
    def only_if(self, condition: Tensor, exempt: Sequence[str] = ()) -> Iterator[None]:
        """What the block writes to variables, other than those named, is undone unless the condition holds."""
        guard = _Guard(condition, exempt)
        self._guards.append(guard)
        try:
            yield
        finally:
            self._guards.pop()
        for variable, old in guard.before.values():
            variable.copy_(torch.where(condition, variable, old))

    def translate(self, op: Any) -> None:
        self.recorder.op = op
        inputs = [self.values.get(tensor.ref()) for tensor in op.inputs]
        waits_for = [self.stranded[other] for other in op.control_inputs if other in self.stranded]
        causes = [value for value in inputs if isinstance(value, Stranded)]
        causes += [cause for cause in waits_for if cause.touches_variables]
        touches_variables = any(isinstance(value, Handle) for value in inputs)
        touches_variables |= any(cause.touches_variables for cause in causes)
        has_reals = any(tensor.dtype.is_floating for tensor in (*op.inputs, *op.outputs))
        try:
            if causes and (op.type in KNOWN_OPS or not has_reals):
                self._strand(op, causes[0]._replace(touches_variables=touches_variables))
                return
            with self._all_or_nothing():
                results = self._results(op, inputs)
        except Unsupported as error:
            self._strand(op, Stranded(op, str(error), touches_variables))
        else:
            self.values |= {tensor.ref(): result for tensor, result in zip(op.outputs, results, strict=True)}

    def _strand(self, op: Any, cause: Stranded) -> None:
        self.stranded[op] = cause
        self.values |= {tensor.ref(): cause for tensor in op.outputs}

    @contextmanager
    def _all_or_nothing(self) -> Iterator[None]:
        nodes, checks = len(self.graph.nodes), len(self.checks)
        guarded = [guard.before.copy() for guard in self._guards]
        try:
            yield
        except Unsupported:
            del self.graph.nodes[nodes:], self.checks[checks:]
            for guard, before in zip(self._guards, guarded, strict=True):
                guard.before = before
            raise

    def _results(self, op: Any, inputs: list[Any]) -> Sequence[Any]:
        if symbols := self._follow_symbols(op, inputs):
            return symbols
        if any(tensor.op.type == "VariableV2" for tensor in op.inputs):
            raise Unsupported("uses a variable that was made with use_resource=False")
        if op.type == "Const":
            return [tf.make_ndarray(op.get_attr("value"))]
        if op.type == "VarHandleOp":
            return [self.variables.get(op, Foreign())]
        if op.type == "VarIsInitializedOp" and isinstance(inputs[0], Handle):
            return [np.array(True)]
        if op.type in _ABOUT_SHAPES:
            return [_about_shape(op, value, result.dtype) for value, result in zip(inputs, op.outputs, strict=True)]
        if op.type == "Assert":
            return self._check(op, inputs[0], inputs[1:])
        if op.type in _CALLS:
            return self._inline(op, "f", inputs)
        if op.type in BRANCHES:
            return self._branch(op, inputs[0], inputs[1:])
        if _can_fold(op, inputs):
            try:
                return tf_internals.evaluate(op, inputs)
            except tf.errors.OpError as error:
                raise Unsupported(f"fails on its constant inputs ({error.message:.200})") from error
        if _changes_nothing(op, inputs):
            return inputs[:1]
        if op.type not in LOWERINGS:
            raise Unsupported("has no kernel on the device")
        if self._arms and _may_fail(op):
            raise Unsupported("might fail in an arm that is not taken")
        if op.type not in _BLIND_TO_SIGN and any(tensor.dtype == tf.uint64 for tensor in op.inputs):
            raise Unsupported("works on uint64, which the device holds with a sign")
        return self._lower(op, inputs)

    def _follow_symbols(self, op: Any, inputs: list[Any]) -> Sequence[Any] | None:
        if op.type != "Unique" and not any(map(sparse_rows.is_symbol, inputs)):
            return None
        if op.type == "Unique" and isinstance(inputs[0], np.ndarray):
            return None
        operands = [
            self.tensor(value, tensor.dtype) if isinstance(value, np.ndarray) else value
            for value, tensor in zip(inputs, op.inputs, strict=True)
        ]
        return sparse_rows.follow(op.type, operands)

    def _lower(self, op: Any, inputs: list[Any]) -> list[Any]:
        lowering = LOWERINGS[op.type]
        first_node = len(self.graph.nodes)
        arguments, attributes = self._arguments(lowering, op, inputs)
        try:
            made = lowering(*arguments, **attributes)
        except (RuntimeError, IndexError, ValueError, ZeroDivisionError) as error:
            raise Unsupported(f"is used in a way that the device's kernel refuses ({error!s:.200})") from error
        results = [] if made is None else [made] if isinstance(made, Tensor) else list(made)
        results = [
            as_type(result, output.dtype) if isinstance(result, Tensor) else result
            for result, output in zip(results, op.outputs, strict=True)
        ]
        for result, output in zip(results, op.outputs, strict=True):
            if isinstance(result, Tensor) and not output.shape.is_compatible_with(tuple(result.shape)):
                raise Unsupported(f"gives the shape {output.shape} here, which the device's kernel does not")
        for node in self.graph.nodes[first_node:]:
            if kind_of(node) is None:
                raise Unsupported(f"needs {node.name} here, which has no kernel on the device")
        return results

    def _arguments(self, lowering: Callable[..., Any], op: Any, inputs: list[Any]) -> tuple[list[Any], dict[str, Any]]:
        for output in op.outputs:
            if output.dtype not in (*DEVICE_TYPES, tf.resource):
                raise Unsupported(f"gives {output.dtype.name}, which the device cannot hold")
        groups = tf_internals.grouped_inputs(op, list(zip(inputs, op.inputs, strict=True)))
        arguments: list[Any] = []
        attributes = {}
        for name, parameter in inspect.signature(lowering).parameters.items():
            if parameter.kind is parameter.KEYWORD_ONLY:
                attributes[name] = _attribute(op, name)
            elif parameter.annotation is FreshSeed:
                arguments.append(self._fresh_seed(op))
            elif groups:  # otherwise the parameter has a default, for an input that only a sister op has
                group = groups.pop(0)
                if isinstance(group, list):
                    arguments.append([self._argument(parameter.annotation, *pair) for pair in group])
                else:
                    arguments.append(self._argument(parameter.annotation, *group))
        return arguments, attributes

    def _argument(self, annotation: Any, value: Any, tensor: Any) -> Any:
        if annotation is AsGiven:
            return value
        if annotation is Read or annotation is Written:
            if not isinstance(value, Handle):
                raise Unsupported("uses a variable that stays in TensorFlow")
            return self._for_writing(value) if annotation is Written else value.tensor
        if (annotation is Static or annotation is MaybeStatic) and isinstance(value, np.ndarray):
            return value.tolist()
        if annotation is Static:
            raise Unsupported("is given a shape or an axis that depends on the data")
        if type(value) in get_args(annotation):  # a symbol of `sparse_rows`, which this lowering says that it takes
            return value
        return self.tensor(value, tensor.dtype)

    def _for_writing(self, variable: Handle) -> Tensor:
        self.written.add(variable.name)
        for guard in self._guards:
            if variable.name not in guard.before and variable.name not in guard.exempt:
                guard.before[variable.name] = variable.tensor, variable.tensor.clone()
        return variable.tensor

    def _fresh_seed(self, op: Any) -> Tensor:
        """As in TensorFlow, seeds of zero ask for other numbers in every run, and at every op."""
        seeds = [op.get_attr("seed"), op.get_attr("seed2")]
        if any(seeds):
            return torch.cat([self.tensor(np.array(seeds), tf.int64), self.draw[:1]])
        return torch.cat([self.tensor(np.array([len(self.graph.nodes)]), tf.int64), self.draw])

    def _check(self, op: Any, condition: Any, details: list[Any]) -> tuple[()]:
        if isinstance(condition, np.ndarray) and condition:
            return ()
        holds = self.tensor(condition, tf.bool).reshape(())
        for taken in self._arms:
            holds = holds | ~taken
        texts = [detail.item() for detail in details if isinstance(detail, np.ndarray) and detail.shape == ()]
        message = " ".join(text.decode(errors="replace") if isinstance(text, bytes) else str(text) for text in texts)
        self.checks.append(Check(holds, self.recorder.op, message))
        return ()

    def _inline(self, op: Any, attribute: str, inputs: list[Any]) -> list[Any]:
        body = tf_internals.function_body(op, attribute)
        values = {argument.ref(): value for argument, value in zip(body.inputs, inputs, strict=True)}
        for inner in in_order(ancestors(ops_of([body.outputs, body.control_outputs]))):  # TensorFlow prunes the rest
            if inner.type == "Placeholder":
                continue
            try:
                results = self._results(inner, [values[tensor.ref()] for tensor in inner.inputs])
            except Unsupported as error:
                raise Unsupported(f"runs {inner.type}, which {error}") from error
            values |= {tensor.ref(): result for tensor, result in zip(inner.outputs, results, strict=True)}
        return [values[tensor.ref()] for tensor in body.outputs]

    def _branch(self, op: Any, condition: Any, inputs: list[Any]) -> list[Any]:
        """The device cannot branch. Where the condition is not known, it computes both arms and keeps one."""
        if condition.shape != ():
            raise Unsupported("has a condition that is no scalar")
        if keras_state.guards_sparse_division(op):
            condition = np.array(False)
        if isinstance(condition, np.ndarray):
            return self._inline(op, "then_branch" if condition else "else_branch", inputs)
        self.branched.add(op)
        condition = self.tensor(condition, op.inputs[0].dtype).bool()
        then = self._arm(op, "then_branch", inputs, condition)
        otherwise = self._arm(op, "else_branch", inputs, ~condition)
        if any(one.shape != other.shape for one, other in zip(then, otherwise, strict=True)):
            raise Unsupported("gives a shape that depends on the data")
        return [torch.where(condition, one, other) for one, other in zip(then, otherwise, strict=True)]

    def _arm(self, op: Any, attribute: str, inputs: list[Any], taken: Tensor) -> list[Tensor]:
        self._arms.append(taken)
        try:
            with self.only_if(taken):
                results = self._inline(op, attribute, inputs)
        finally:
            self._arms.pop()
        return [self.tensor(result, output.dtype) for result, output in zip(results, op.outputs, strict=True)]


def _changes_nothing(op: Any, inputs: list[Any]) -> bool:
    """Such as the `* 1 + 0` that gives each uniform draw its range."""
    if op.type not in _NEUTRAL_OPERANDS or not isinstance(inputs[0], Tensor):
        return False
    return isinstance(inputs[1], np.ndarray) and inputs[1].shape == () and inputs[1] == _NEUTRAL_OPERANDS[op.type]


def _may_fail(op: Any) -> bool:
    """On an index out of range, or an integer divisor of zero."""
    if op.type in _DIVISIONS:
        return op.outputs[0].dtype.is_integer
    return any(word in op.type for word in _INDEXING_WORDS)


def _can_fold(op: Any, inputs: list[Any]) -> bool:
    if op.op_def.is_stateful or not all(isinstance(value, np.ndarray) for value in inputs):
        return False
    if not op.outputs or any(output.dtype in (tf.variant, tf.resource) for output in op.outputs):
        return False
    is_large = any((output.shape.num_elements() or 0) > _LARGEST_FOLDED for output in op.outputs)
    return not (is_large and op.type in LOWERINGS and op.outputs[0].dtype.is_floating)


def _about_shape(op: Any, value: Any, dtype: Any) -> np.ndarray:
    if sparse_rows.is_symbol(value) or (op.type == "VariableShape" and not isinstance(value, Handle)):
        raise Unsupported("asks for a shape that is not known before the step runs")
    shape = tuple(value.shape)
    answers = {"Rank": len(shape), "Size": np.prod(shape)}
    return np.array(answers.get(op.type, shape), dtype.as_numpy_dtype)


def _attribute(op: Any, name: str) -> Any:
    value = op.get_attr(name)
    if isinstance(value, tf.DType):
        return DEVICE_TYPES[value]
    return value.decode() if isinstance(value, bytes) else value
