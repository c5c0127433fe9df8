"""Checking all the params at once, before any work, into the typed settings of a run."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from modelzoo.common.params.load import read_params
from modelzoo.common.params.runconfig import Batching, Precision, RunConfig
from modelzoo.common.params.section import schema_of
from modelzoo.common.params.system_file import read_system
from modelzoo.common.params.view import Params, Tracked, plain
from modelzoo.common.pytorch.optim.from_params import Recipe, read_optimizer
from modelzoo.console import log
from modelzoo.device import Device, DeviceOptions
from modelzoo.device.base import EAGER_OPTIONS, EMULATOR_OPTIONS
from modelzoo.errors import InputError

Reader = Callable[[Any], Any]


@dataclass
class Code:
    """The user's side of a run."""

    model_fn: Reader
    train_data_fn: Reader | None = None
    eval_data_fn: Reader | None = None
    default_params_fn: Reader | None = None


@dataclass
class Settings:
    params: Params
    run: RunConfig
    precision: Precision
    recipe: Recipe | None
    mode: str
    device: str | None

    @property
    def model_dir(self) -> Path:
        return Path(self.run.model_dir).expanduser()

    @property
    def trains(self) -> bool:
        return self.mode in ("train", "train_and_eval")

    @property
    def compiles_only(self) -> bool:
        return self.run.compile_only or self.run.validate_only

    @property
    def eval_sections(self) -> list[dict[str, Any]]:
        if self.mode == "train":
            return []
        sections = self.params.get("predict_input") if self.mode == "predict" else None
        sections = self.params.get("eval_input", {}) if sections is None else sections
        return sections if isinstance(sections, list) else [sections]

    def micro_batch_size(self, section: dict[str, Any]) -> int | Literal["auto", "disable"]:
        size = Batching.model_validate(_picked(section, Batching)).micro_batch_size
        return "auto" if size == "explore" else size or "disable"

    @property
    def device_options(self) -> DeviceOptions:
        shared = (*EMULATOR_OPTIONS[1:], "cs_ip", "validate_only", "compile_only", *EAGER_OPTIONS)
        named = "system" in self.run.model_fields_set
        return DeviceOptions(
            half=self.precision.fp16_type if self.precision.mixed_precision else None,
            model_dir=self.model_dir,
            system=read_system(self.run.system) if named else None,
            optimizer=self.recipe.name if self.recipe else "SGD",
            optimizer_arguments=tuple(self.recipe.arguments.items()) if self.recipe else (),
            **{key: getattr(self.run, key) for key in shared},
        )

    def sections(self, code: Code) -> list[tuple[str, Reader | None, dict[str, Any]]]:
        """Each section that the mode uses, with the callable that reads it."""
        used = [("model", code.model_fn, self.params["model"])] + [
            ("eval_input", code.eval_data_fn, s) for s in self.eval_sections
        ]
        return (
            [*used, ("train_input", code.train_data_fn, self.params.get("train_input", {}))]
            if self.trains
            else list(used)
        )

    def complete(self, code: Code) -> None:
        """Fill in what follows from the data, such as `vocab_size: auto`, so that the saved params stand alone."""
        for name, reader, section in self.sections(code):
            if schema := schema_of(reader):
                schema.read(self.params.for_section(name, section), name)

    def report_idle_keys(self, code: Code, device: Device, unread: bool = True) -> None:
        """Call this once the user's code has had its chance to read its keys."""
        problems = self.params.problems
        own = [
            section
            for _, reader, section in self.sections(code)
            if isinstance(section, Tracked) and not schema_of(reader)
        ]
        keys = [key for section in own for key in section.check_unread()] if unread else []
        problems.raise_errors()
        idle = problems.no_effect.copy()
        idle += [
            f"runconfig.{key}"
            for key in device.idle_options()
            if getattr(self.run, key) != RunConfig.model_fields[key].default
        ]
        if not self.precision.mixed_precision and "fp16_type" in self.precision.model_fields_set:
            idle.append("model.fp16_type (mixed_precision is off)")
        for warning in dict.fromkeys(problems.warnings):
            log.warning("%s", warning)
        if idle:
            log.info("No effect here: %s.", ", ".join(dict.fromkeys(idle)))
        if keys:
            log.warning("Not read while the model and loaders were built: %s.", ", ".join(keys))


def _picked(section: dict[str, Any], schema: Any) -> dict[str, Any]:
    return {key: value for key, value in dict.items(section) if key in schema.model_fields}


def read_settings(
    code: Code, source: Any, overrides: list[str], flags: dict[str, Any], extra: dict[str, Any]
) -> Settings:
    """`extra` holds the values of the user's own flags, which join `runconfig` unchecked."""
    params = read_params(source, overrides, flags)
    problems = params.problems
    params["runconfig"] |= {
        key: value for key, value in extra.items() if value is not None or key not in params["runconfig"]
    }
    if code.default_params_fn:
        problems.raise_errors()
        changed = code.default_params_fn(params)
        with_defaults = read_params(params if changed is None else changed)
        problems.errors += with_defaults.problems.errors
        problems.no_effect += with_defaults.problems.no_effect
        params = Params(with_defaults, problems)

    def tracked(name: str, section: Any) -> Any:
        return (
            [tracked(name, one) for one in section] if isinstance(section, list) else Tracked(section, name, problems)
        )

    params |= {
        name: tracked(name, section) for name, section in params.items() if name not in ("optimizer", "runconfig")
    }
    harness = {key: value for key, value in params["runconfig"].items() if key not in extra}
    run = RunConfig.check(harness, ("runconfig",), problems)
    precision = Precision.check(_picked(params["model"], Precision), ("model",), problems)
    given = run or RunConfig.model_construct(mode=harness.get("mode"))  # so that the other sections are checked too
    evaluates = code.eval_data_fn is not None and "eval_input" in params and given.eval_frequency is not None
    mode = given.mode or ("train_and_eval" if evaluates else "train")
    settings = Settings(params, given, precision or Precision(), None, mode, _device(given, flags))
    if settings.trains or "optimizer_type" in params["optimizer"]:
        settings.recipe = read_optimizer(params["optimizer"], problems)
    if (
        run
        and settings.trains
        and not settings.compiles_only
        and not (run.max_steps or run.num_steps or run.num_epochs)
    ):
        problems.error_at(("runconfig", "max_steps"), "say when to stop: set max_steps, num_steps or num_epochs.")
    for name, reader, section in settings.sections(code):
        if reader is None:
            raise InputError(f"Mode {mode} needs data, but run() was given no {name.replace('input', 'data_fn')}.")
        if name != "model":
            Batching.check(_picked(section, Batching), (name,), problems)
        if schema := schema_of(reader):
            schema.check(section, (name,), problems)
    problems.raise_errors()
    return settings


def _device(run: RunConfig, flags: dict[str, Any]) -> str | None:
    for_emulator = [key for key in ("compile_only", "validate_only", "cs_ip") if getattr(run, key)]
    if for_emulator and str(flags.get("target_device", "CSX")).upper() != "CSX":
        raise InputError(f"{for_emulator[0]} is for the emulated device, not the {run.target_device}. Leave one out.")
    return "CSX" if for_emulator else run.target_device


def saved_params(settings: Settings, seed: int) -> dict[str, Any]:
    """The params as run, in the short paths. They load again as a params file."""

    def writable(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: writable(item) for key, item in value.items()}
        if isinstance(value, list):
            return [writable(item) for item in value]
        return value if isinstance(value, str | int | float | None) else str(value)

    params = writable(plain(settings.params))
    this_time = ("mode", "compile_only", "validate_only", "profile", "logging")
    params["runconfig"] = {key: value for key, value in params["runconfig"].items() if key not in this_time} | {
        "seed": seed
    }
    return params
