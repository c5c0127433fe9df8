"""Writing resolved params back: in the short paths, which are the legacy dialect, or in the Trainer dialect."""

from collections.abc import Mapping
from typing import Any

from modelzoo.common.params.trainer_dialect import INIT_PARTS, INIT_VALUES
from modelzoo.common.params.view import plain

_PHASES = {
    "train_input": ("fit", "train_dataloader"),
    "eval_input": ("fit", "val_dataloader"),
    "predict_input": ("predict", "dataloader"),
}


def as_plain_data(value: object) -> Any:
    """A copy that YAML and JSON can hold. An object passed from Python becomes text that is the same in every run."""
    if isinstance(value, Mapping):
        return {key: as_plain_data(item) for key, item in plain(value).items()}
    if isinstance(value, list | tuple):
        return [as_plain_data(item) for item in value]
    if isinstance(value, str | int | float | None):
        return value
    if hasattr(value, "__qualname__"):  # a function or a class
        return value.__qualname__
    prints_its_address = type(value).__repr__ is object.__repr__ and type(value).__str__ is object.__str__
    return type(value).__qualname__ if prints_its_address else str(value)


def to_trainer_dialect(params: Mapping[str, Any]) -> dict[str, Any]:
    """The inverse of `trainer_dialect.translate`, read from the same tables.

    Keys of `runconfig` that the dialect has no place for stay in a `runconfig` section beside `trainer`.
    """
    sections = as_plain_data(params)
    init: dict[str, Any] = {}

    def move(path: str, holder: dict[str, Any], key: str) -> None:
        section, name = path.split(".")
        if name in sections.get(section, {}):
            holder[key] = sections[section].pop(name)

    for key, path in INIT_VALUES.items():
        move(path, init, key)
    for part, paths in INIT_PARTS.items():
        content: dict[str, Any] = {}
        for key, path in paths.items():
            move(path, content, key)
        if content:
            init[part] = content
    if "precision" in init:  # in this dialect the part alone would switch mixed precision on
        init["precision"].setdefault("enabled", False)

    if lora_params := sections.get("model", {}).pop("lora_params", None):
        init["callbacks"] = [{"Lora": {"lora_params": lora_params}}]
    if sparsity := sections.pop("sparsity", None):
        init["sparsity"] = sparsity
    init["model"] = sections.pop("model", {})
    init |= _optimizer_and_schedulers(sections.pop("optimizer", {}))
    trainer: dict[str, Any] = {"init": init}
    for name, (phase, key) in _PHASES.items():
        if name in sections:
            trainer.setdefault(phase, {})[key] = sections[name]
    return {"trainer": trainer} | ({"runconfig": sections["runconfig"]} if sections.get("runconfig") else {})


def _optimizer_and_schedulers(optimizer: dict[str, Any]) -> dict[str, Any]:
    if "optimizer_type" not in optimizer:
        return {}
    name = optimizer.pop("optimizer_type")
    if isinstance(optimizer.get("learning_rate"), list):
        optimizer["learning_rate"] = _joined(optimizer["learning_rate"])

    schedules = optimizer.pop("tagged_schedulers", [])
    # The dialect cannot list a general schedule beside tagged ones, so there it stays the optimizer's own rate.
    if isinstance(optimizer.get("learning_rate"), dict) and not schedules:
        schedules = [optimizer.pop("learning_rate")]
    if "learning_rate" in optimizer:
        optimizer["lr"] = optimizer.pop("learning_rate")
    return {"optimizer": {name: optimizer}} | ({"schedulers": list(map(_scheduler, schedules))} if schedules else {})


def _joined(stages: list[Any]) -> dict[str, Any]:
    """A legacy list of schedules as one. They run in turn, unless an entry says that they are chained."""
    joins = [str(stage.get("main_scheduler")).lower() for stage in stages if isinstance(stage, dict)]
    chained = any(join.startswith("chained") for join in joins)
    return {"scheduler": "ChainedScheduler" if chained else "SequentialLR", "schedulers": stages}


def _scheduler(schedule: dict[str, Any] | float) -> dict[str, Any]:
    if not isinstance(schedule, dict):
        return {"ConstantLR": {"learning_rate": schedule}}
    arguments = {key: value for key, value in schedule.items() if key not in ("scheduler", "main_scheduler")}
    if "schedulers" in arguments:
        arguments["schedulers"] = list(map(_scheduler, arguments["schedulers"]))
    return {schedule["scheduler"]: arguments}
