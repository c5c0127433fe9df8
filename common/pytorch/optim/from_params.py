"""Optimizers and schedules as a params file names them, with the defaults that the file has upstream."""

import dataclasses
import inspect
from typing import Any, Literal, Self

import torch
from pydantic import ConfigDict, create_model, model_validator

from modelzoo.common.params import vendor_keys
from modelzoo.common.params.legacy_dialect import SCHEDULE_SPELLINGS, respell_schedule
from modelzoo.common.params.problems import KeyPath, Problems
from modelzoo.common.params.section import Above0, Invalid, Positive, Rate, Section
from modelzoo.common.pytorch import optim
from modelzoo.common.pytorch.optim import lr_scheduler
from modelzoo.common.pytorch.optim.lr_scheduler import ChainedScheduler, ConstantLR, LRScheduler, SequentialLR
from modelzoo.device.optimizing import make_optimizer
from modelzoo.errors import ArgumentError, suggest

OPTIMIZERS: dict[str, Any] = {name: getattr(optim, name) for name in optim.__all__ if name != "lr_scheduler"}
OPTIMIZERS["Adafactor"] = optim.T5Adafactor
OPTIMIZERS["Muon"] = OPTIMIZERS.pop("MuonAdamW")
FILE_DEFAULTS: dict[str, dict[str, Any]] = {name: {"eps": 1e-6} for name in ("Adagrad", "Adam", "Adamax", "RAdam")}
FILE_DEFAULTS["AdamW"] = {"eps": 1e-6, "weight_decay": 0.0}
_CHOSEN_HERE = ("self", "params", "lr", "foreach", "fused", "capturable", "differentiable", "args", "kwargs")

SCHEDULES: dict[str, Any] = {
    name: getattr(lr_scheduler, name) for name in lr_scheduler.__all__ if name != "LRScheduler"
}


class Tag(Section):
    """A name for the parameters that match these globs, by which a schedule can pick them."""

    params: str | list[str]
    tag: str


class OptimizerConfig(Section):
    """The section also holds the optimizer's own arguments, such as `momentum` or `betas`."""

    optimizer_type: str
    """SGD, SGDM, RMSprop, Adadelta, Adagrad, Adam, AdamW, Adamax, NAdam, RAdam, ASGD, Rprop, Lamb, Lion, Muon or Adafactor."""
    learning_rate: Any = 0.1
    """A number, a schedule, or a list of schedules that run in turn."""
    learning_rate_scale: Rate = 1.0
    """Multiplies every rate, with its schedule and its other factors. It is the key to sweep."""
    adjust_learning_rate: dict[str, Rate] = {}
    """Factors on the rate, by the model's group names or by globs over parameter names. They replace muP's."""
    params: list[Tag] = []
    """Tags for parameters: `{params: glob, tag: name}`."""
    tagged_schedulers: list[dict[str, Any]] = []
    """Schedules with `param_group_tags`, for those parameters alone."""
    grad_accum_steps: Positive = 1
    """Loader batches for each update."""
    max_gradient_norm: Rate | None = None
    """Clip the global norm of the gradient; 0 is off."""
    max_gradient_value: Rate | None = None
    """Clip each element of the gradient; 0 is off."""
    loss_scaling_factor: Above0 | Literal["dynamic"] = 1.0
    """A fixed loss scale, or `dynamic`. On a GPU in float16, 1 means `dynamic`."""
    initial_loss_scale: Above0 | None = None
    """By default 2^15, and 2^31 for cbfloat16."""
    steps_per_increase: Positive = 2000
    """Good steps before a dynamic scale doubles. An overflow halves it and skips the update."""
    min_loss_scale: Above0 = 2.0**-14
    """The floor of a dynamic scale."""
    max_loss_scale: Above0 | None = None
    """Its ceiling: by default 2^15, and 2^31 for cbfloat16."""
    log_loss_scale: bool | None = None
    """By default the scale is logged when it is dynamic."""
    log_summaries: bool = False
    """Log the gradient's norm."""

    @model_validator(mode="after")
    def _one_clip(self) -> Self:
        if self.max_gradient_norm and self.max_gradient_value:
            raise Invalid("max_gradient_value", "it cannot be combined with max_gradient_norm. Keep one.")
        return self


@dataclasses.dataclass
class Recipe:
    """A checked optimizer section."""

    config: OptimizerConfig
    name: str
    arguments: dict[str, Any]
    schedules: list[LRScheduler]  # without an optimizer; the first is for every group, and the rest for tags


def _arguments(kind: Any) -> dict[str, Any]:
    """Pydantic fields for an optimizer's arguments, typed after their defaults."""
    fields: dict[str, Any] = {}
    for owner in (kind.__mro__[1], kind) if kind in (optim.SGDM, optim.AdamW) else (kind,):
        for name, argument in inspect.signature(owner.__init__).parameters.items():
            if name not in _CHOSEN_HERE:
                types = {bool: bool, tuple: tuple[float, float], type(None): float | None}
                fields[name] = (types.get(type(argument.default), float), argument.default)
    return fields


class _MadeAtRunTime(Section):
    """Such a class has no source, and pydantic would search the whole stack for its docstrings."""

    model_config = ConfigDict(use_attribute_docstrings=False)


def read_optimizer(section: dict[str, Any], problems: Problems) -> Recipe | None:
    path, before = ("optimizer",), len(problems.errors)
    given = str(section.get("optimizer_type", ""))
    name = next((name for name in OPTIMIZERS if name.lower() == given.lower()), None)
    schedules = [read_schedule(section.get("learning_rate", 0.1), (*path, "learning_rate"), problems)]
    if name is None:
        cause = f"there is no optimizer {given!r}." if given else "name the optimizer."
        problems.error_at((*path, "optimizer_type"), f"{cause} {suggest(given, OPTIMIZERS)}")
        return None
    fields = _arguments(OPTIMIZERS[name])
    if name == "Adam" and section.get("correct_bias") is True:  # AdamW's key, which some vendor files give to Adam
        problems.no_effect.append("optimizer.correct_bias (Adam always does)")
        section = {key: value for key, value in section.items() if key != "correct_bias"}
    schema: Any = create_model("OptimizerConfig", __base__=(OptimizerConfig, _MadeAtRunTime), **fields)
    config = schema.check(FILE_DEFAULTS.get(name, {}) | section, path, problems)
    if config is None:
        return None
    if "learning_rate" not in section and not config.tagged_schedulers:
        problems.warnings.append("optimizer.learning_rate is not set, so it is 0.1.")
    for index, spec in enumerate(config.tagged_schedulers):
        schedules.append(read_schedule(spec, (*path, "tagged_schedulers", index), problems))
    arguments = {key: getattr(config, key) for key in fields}
    try:
        make_optimizer(OPTIMIZERS[name], [torch.zeros(1)], lr=0.1, **arguments)
    except ValueError as error:
        problems.error_at(path, f"{name} refuses its arguments: {error}.")
    tagged = [tag for schedule in schedules if schedule for tag in _tags(schedule)]
    for tag in dict.fromkeys(tagged):
        if tagged.count(tag) > 1 or tag not in {entry.tag for entry in config.params}:
            problems.error_at(path, f"the tag {tag!r} must be defined under `params`, and have only one schedule.")
    if len(problems.errors) > before:
        return None
    return Recipe(config, name, arguments, [schedule for schedule in schedules if schedule])


def _tags(schedule: LRScheduler) -> list[str]:
    tags = schedule.param_group_tags
    return [tags] if isinstance(tags, str) else list(tags or ())


def read_schedule(spec: Any, path: KeyPath, problems: Problems) -> LRScheduler | None:
    try:
        if isinstance(spec, list) and spec:
            return _read_stages(spec, path, problems)
        if isinstance(spec, dict):
            return _read_named(dict(spec), path, problems)
        rate = _number(spec)
        if rate is None or not 0 <= rate < float("inf"):
            raise ValueError(f"expected a number of at least 0 or a schedule, got {spec!r}")
        return ConstantLR(None, rate)
    except ArgumentError as error:
        problems.error_at((*path, error.argument), error.problem + ("" if error.problem[-1] in ".?" else "."))
    except ValueError as error:
        problems.error_at(path, f"{error}.")
    return None


def _number(value: Any) -> float | None:
    try:
        return None if isinstance(value, bool) else float(value)
    except (TypeError, ValueError):
        return None


def _read_stages(specs: list[Any], path: KeyPath, problems: Problems) -> LRScheduler | None:
    joins = {
        str(spec["main_scheduler"]).lower().removesuffix("lr")
        for spec in specs
        if isinstance(spec, dict) and "main_scheduler" in spec
    }
    if joins not in (set(), {"chained"}, {"sequential"}):
        raise ArgumentError("main_scheduler", f"expected either chained or sequential, got {', '.join(sorted(joins))}")
    stages = _read_each(specs, path, problems)
    if stages is None or len(stages) == 1:
        return stages[0] if stages else None
    return ChainedScheduler(stages) if joins == {"chained"} else SequentialLR(None, stages, _lengths(specs))


def _read_each(specs: list[Any], path: KeyPath, problems: Problems) -> list[LRScheduler] | None:
    stages = [read_schedule(spec, (*path, index), problems) for index, spec in enumerate(specs)]
    return [stage for stage in stages if stage] if all(stages) else None


def _lengths(specs: list[Any]) -> list[int]:
    """The milestones of stages in turn. Any stage may state its length, whether or not its formula needs one."""
    milestones = [0]
    for number, spec in enumerate(specs[:-1], 1):
        lengths = [
            spec[key]
            for key in ("total_iters", *SCHEDULE_SPELLINGS["total_iters"])
            if isinstance(spec, dict) and key in spec
        ]
        if not lengths or not _number(lengths[0]):
            raise ValueError(f"every stage but the last needs total_iters, and stage {number} has none")
        milestones.append(milestones[-1] + int(float(lengths[0])))
    return milestones[1:]


def _no_such_schedule(name: str) -> str:
    if refusal := vendor_keys.unsupported_schedule(name):
        return refusal
    if not name:
        return f"name the schedule. {suggest(name, SCHEDULES)}"
    return f"there is no schedule {name!r}. {suggest(name.removesuffix('LR') + 'LR', SCHEDULES)}"


def _read_named(spec: dict[str, Any], path: KeyPath, problems: Problems) -> LRScheduler | None:
    given = str(spec.pop("scheduler", ""))
    matches = (name for name in SCHEDULES if given.lower() in (name.lower(), name.lower().removesuffix("lr")))
    if (name := next(matches, None)) is None:
        raise ArgumentError("scheduler", _no_such_schedule(given))
    kind = SCHEDULES[name]
    spec.pop("main_scheduler", None)
    fields: dict[str, Any] = {
        field.name: (field.type, ... if field.default is dataclasses.MISSING else field.default)
        for field in dataclasses.fields(kind)
        if field.name not in ("optimizer", "schedulers", "scheduler")
    }
    respell_schedule(spec, fields.keys(), path, problems)
    if name == "ExponentialLR":
        spec.setdefault("total_iters", 1)
    inner = (
        spec.pop("schedulers", None) if kind in (SequentialLR, ChainedScheduler, lr_scheduler.ScalePerParamLR) else []
    )
    if not isinstance(inner, list):
        raise ArgumentError("schedulers", f"{name} needs a list of schedules")
    stages = _read_each(inner, (*path, "schedulers"), problems)
    keys: dict[str, Any] = {"total_iters": (Positive | None, None), **fields}
    schema = create_model(name, __base__=_MadeAtRunTime, **keys)
    checked = schema.check(spec, path, problems)
    if checked is None or stages is None:
        return None
    arguments = {key: getattr(checked, key) for key in fields}
    if kind is ChainedScheduler:
        return kind(stages, **arguments)
    if kind is SequentialLR:
        arguments["milestones"] = _milestones(inner, arguments["milestones"])
        return kind(None, stages, **arguments)
    if kind is lr_scheduler.ScalePerParamLR:  # the harness scales every schedule so
        if len(stages) != 1:
            raise ArgumentError("scheduler", "ScalePerParamLR needs exactly one schedule inside it")
        return SequentialLR(None, stages, **arguments)
    return kind(None, **arguments)


def _milestones(specs: list[Any], stated: list[int] | None) -> list[int]:
    if stated is not None and not all(isinstance(spec, dict) and "total_iters" in spec for spec in specs[:-1]):
        return stated
    if stated is not None and list(stated) != _lengths(specs):
        raise ArgumentError("milestones", f"expected the running sums of total_iters, {_lengths(specs)}, got {stated}")
    return _lengths(specs)
