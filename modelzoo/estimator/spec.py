"""What a `model_fn` is told, and what it returns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from modelzoo.errors import InputError


class ModeKeys:
    """The values of a `model_fn`'s `mode`."""

    TRAIN = "train"
    EVAL = "eval"
    PREDICT = "infer"


_NEEDS = {ModeKeys.TRAIN: ("loss", "train_op"), ModeKeys.EVAL: ("loss",), ModeKeys.PREDICT: ("predictions",)}


def check_mode(mode: str) -> None:
    if mode not in _NEEDS:
        raise InputError(f"mode: expected ModeKeys.TRAIN, EVAL or PREDICT, got {mode!r}.")


@dataclass
class EstimatorSpec:
    """What a `model_fn` returns, as in `tf.estimator`."""

    mode: str
    predictions: Any = None
    loss: Any = None
    train_op: Any = None
    eval_metric_ops: dict[str, Any] | None = None  # each a (value, update op) pair, or a Keras metric
    export_outputs: Any = None  # accepted for old code; nothing here exports a SavedModel
    training_chief_hooks: Sequence[Any] | None = None
    training_hooks: Sequence[Any] | None = None
    scaffold: Any = None
    evaluation_hooks: Sequence[Any] | None = None
    prediction_hooks: Sequence[Any] | None = None

    def __post_init__(self) -> None:
        check_mode(self.mode)
        for name in _NEEDS[self.mode]:
            if getattr(self, name) is None:
                raise InputError(f"An EstimatorSpec for mode {self.mode} needs {name}. Pass it.")
        if self.loss is not None and self.loss.shape.num_elements() not in (None, 1):
            raise InputError(f"loss: expected one number, got shape {self.loss.shape}. Reduce it with tf.reduce_mean.")


def CSEstimatorSpec(mode: str, host_call: tuple[Callable[..., Any], Any] | None = None, **fields: Any) -> EstimatorSpec:
    """`host_call` is a function and its tensors. In evaluation it returns what `eval_metric_ops` would hold."""
    if host_call and fields.get("eval_metric_ops"):
        raise InputError("host_call takes the place of eval_metric_ops. Keep one.")
    if host_call and mode == ModeKeys.EVAL:
        function, tensors = host_call
        fields["eval_metric_ops"] = function(**tensors) if isinstance(tensors, dict) else function(*tensors)
    return EstimatorSpec(mode, **fields)


class WarmStartSettings(NamedTuple):
    """The arguments of `tf.compat.v1.train.warm_start`."""

    ckpt_to_initialize_from: str
    vars_to_warm_start: Any = ".*"
    var_name_to_vocab_info: dict[str, Any] | None = None
    var_name_to_prev_var_name: dict[str, str] | None = None
