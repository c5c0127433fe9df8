"""From a params file to a frozen `RunSpec`: translate the dialect, then resolve and validate every section, once."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

from torch import nn

from modelzoo.common.data.config import DataConfig
from modelzoo.common.model_spec import DataSpec, ModelOffer, ModelSpec
from modelzoo.common.params.load import Source, read_params
from modelzoo.common.params.lora import LORA_KEY, LoraConfig, read_lora
from modelzoo.common.params.runconfig import Batching, Mode, Precision, RunConfig
from modelzoo.common.params.section import Section
from modelzoo.common.params.sparsity import SparsityEntry, read_sparsity
from modelzoo.common.params.view import Params, Tracked
from modelzoo.common.params.writing import as_plain_data
from modelzoo.common.pytorch.lora import add_lora
from modelzoo.common.pytorch.optim.from_params import Recipe, read_optimizer
from modelzoo.common.trainer.inheritance import Inheritance, inherit
from modelzoo.errors import InputError, MissingData

TRAINING_MODES = ("train", "train_and_eval", "analyze_input")
# These are left out of the saved params.
_THIS_TIME_ONLY = ("mode", "compile_only", "validate_only", "profile", "logging", "lora_base")


@dataclass(frozen=True)
class Translated:
    """What was asked for, in the short paths. If `runconfig` has mistakes, `config` holds only the mode."""

    params: Params
    config: RunConfig
    typed_device: str | None  # on the command line or in the call, as opposed to in the file


@dataclass(frozen=True)
class DataSection:
    """One data section that the mode reads, with the function that turns it into a loader."""

    name: str  # `train_input`, or `eval_input` also for prediction
    data: DataSpec
    params: Params  # the view that the function gets
    config: Section | None
    micro_batch_size: int | Literal["auto", "explore", "disable"]


@dataclass(frozen=True)
class RunSpec:
    """Everything that decides a run, checked and complete. Nothing after it reads the params' dialect or keys."""

    model: ModelSpec
    params: Params  # the dict view, for the user's callables
    config: RunConfig
    precision: Precision
    recipe: Recipe | None
    mode: Mode
    device: str | None
    sections: tuple[DataSection, ...]
    resolved: Mapping[str, Any]  # the params as plain data, before any of the user's code could change them
    inheritance: Inheritance | None = None  # from the weights that the run starts from
    lora: tuple[LoraConfig, ...] = ()
    sparsity: tuple[SparsityEntry, ...] = ()

    @property
    def model_dir(self) -> Path:
        return self.config.folder

    @property
    def trains(self) -> bool:
        return self.mode in TRAINING_MODES

    @property
    def compiles_only(self) -> bool:
        return self.config.compile_only or self.config.validate_only

    @property
    def needs_weights(self) -> bool:
        return not self.compiles_only and self.mode != "analyze_input"

    def build_model(self) -> nn.Module:
        """The model as its code makes it, and then as the params transform it. Stored weights are loaded after that."""
        model = self.model.build(self.params)
        add_lora(model, self.lora, ModelOffer.of(model).vendor_classes)
        if self.lora and self.trains and not any(weight.requires_grad for weight in model.parameters()):
            raise InputError(
                "model.lora_params.r is 0, so there are no adapters and nothing to train. Set it, say to 8."
            )
        return model

    def saved_params(self, seed: int) -> dict[str, Any]:
        """The params as run, in the short paths. They load again as a params file."""
        lasting = {key: value for key, value in self.resolved["runconfig"].items() if key not in _THIS_TIME_ONLY}
        return {**self.resolved, "runconfig": lasting | {"seed": seed}}


def translate(
    model: ModelSpec,
    source: Source,
    overrides: Sequence[str] = (),
    flags: Mapping[str, Any] = {},
    own_flags: Mapping[str, Any] = {},
) -> Translated:
    """The first stage, which reads no data. The values of the user's `own_flags` join `runconfig` unchecked."""
    params = read_params(source, overrides, flags)
    problems = params.problems
    for key, value in own_flags.items():
        if value is not None or key not in params["runconfig"]:
            params["runconfig"][key] = value
    if model.default_params:
        problems.raise_errors()
        returned = model.default_params(params)
        with_defaults = read_params(params if returned is None else returned)  # it may use older spellings
        problems.errors += with_defaults.problems.errors
        problems.no_effect += with_defaults.problems.no_effect
        params = Params(with_defaults, problems)

    for name in params.keys() - {"optimizer", "runconfig", "sparsity"}:
        if isinstance(params[name], list):
            params[name] = [Tracked(section, name, problems) for section in params[name]]
        else:
            params[name] = Tracked(params[name], name, problems)
    harness_keys = {key: value for key, value in params["runconfig"].items() if key not in own_flags}
    config = RunConfig.check(harness_keys, ("runconfig",), problems)
    config = config or RunConfig.model_construct(mode=harness_keys.get("mode"), max_steps=1)
    return Translated(params, config, flags.get("target_device"))


def resolve(model: ModelSpec, translated: Translated) -> RunSpec:
    """The second stage. It fills in sizes from the data or the checkpoint, and raises all the mistakes together."""
    params, config, problems = translated.params, translated.config, translated.params.problems
    can_evaluate = model.eval_data and "eval_input" in params and config.eval_frequency is not None
    mode = config.mode or ("train_and_eval" if can_evaluate else "train")
    device = _device(translated, mode)

    precision = Precision.check(_keys_of(Precision, params["model"]), ("model",), problems)
    read_lora(params["model"], problems)  # the user's own keys now, and below with those that the weights add
    recipe = None
    if mode in TRAINING_MODES or "optimizer_type" in params["optimizer"]:
        recipe = read_optimizer(params["optimizer"], problems)
    sparsity = read_sparsity(params.get("sparsity"), problems)
    if sparsity and mode not in TRAINING_MODES:
        problems.no_effect.append("sparsity (the weights are used as they are stored)")
    takes_steps = mode in ("train", "train_and_eval") and not params.compiles_only
    if takes_steps and not (config.max_steps or config.num_steps or config.num_epochs):
        problems.error_at(("runconfig", "max_steps"), "say when to stop: set max_steps, num_steps or num_epochs.")
    sections = tuple(_data_section(model, params, mode, name, keys) for name, keys in _sections_used(params, mode))
    # No weights are fetched, and no data is prepared, for params that will be refused anyway.
    if config.checkpoint_path:  # without the weights, the keys that they give would be reported as missing
        problems.raise_errors()
    inheritance = None if problems.errors else inherit(model, params, config, partial(_folders, sections))
    if model.config:
        _resolve_model(model.config, params, inheritance)
    if not (lora := read_lora(params["model"], problems)):
        dict.pop(params["model"], LORA_KEY, None)  # every way to say that it is off is the same run
    problems.raise_errors()
    assert precision is not None
    resolved = as_plain_data(params)
    return RunSpec(
        model, params, config, precision, recipe, mode, device, sections, resolved, inheritance, lora, sparsity
    )


def _device(translated: Translated, mode: Mode) -> str | None:
    config = translated.config
    for_emulator = [key for key in ("compile_only", "validate_only", "cs_ip") if getattr(config, key)]
    if for_emulator and (translated.typed_device or "CSX").upper() != "CSX":
        raise InputError(
            f"{for_emulator[0]} is for the emulated device, not the {config.target_device}. Leave one out."
        )
    return "CSX" if for_emulator or mode == "analyze_input" else config.target_device


def _keys_of(schema: type[Section], section: dict[str, Any]) -> dict[str, Any]:
    """The harness's own keys in a section of the user's. Taking them does not count as the user's code reading them."""
    return {key: value for key, value in dict.items(section) if key in schema.model_fields}


def _sections_used(params: Params, mode: Mode) -> list[tuple[str, dict[str, Any]]]:
    used = []
    if mode not in ("train", "analyze_input"):
        given = params.get("predict_input" if mode == "predict" and "predict_input" in params else "eval_input", {})
        used += [("eval_input", keys) for keys in (given if isinstance(given, list) else [given])]
    if mode in TRAINING_MODES:
        used.append(("train_input", params.get("train_input", {})))
    return used


def _data_section(model: ModelSpec, params: Params, mode: Mode, name: str, keys: dict[str, Any]) -> DataSection:
    data = model.train_data if name == "train_input" else model.eval_data
    if data is None:
        raise InputError(f"Mode {mode} needs data, but run() was given no {name.replace('input', 'data_fn')}.")
    view = params.for_section(name, keys)
    batching = Batching.check(_keys_of(Batching, keys), (name,), params.problems)
    size = batching.micro_batch_size if batching else "auto"
    config = data.config.resolve(view, name) if data.config else None
    return DataSection(name, data, view, config, size or "disable")


def _folders(sections: Sequence[DataSection], names: Sequence[str]) -> list[Path]:
    """The data folders of the sections with those names, as far as they exist. The loaders report those that do not."""
    folders: list[Path] = []
    for section in sections:
        if section.name in names and isinstance(section.config, DataConfig):
            with suppress(MissingData):
                folders += filter(Path.is_dir, section.config.folders(section.params, section.name))
    return folders


def _resolve_model(schema: type[Section], params: Params, inheritance: Inheritance | None) -> None:
    """Training takes `auto` sizes from its data. Evaluation takes the checkpoint's: new data may have fewer classes."""
    view, stored = params.for_section("model"), inheritance.stored.settings if inheritance else {}
    if not params.trains:
        _take_stored_sizes(schema, params["model"], stored)
    try:
        schema.resolve(view, "model")
    except MissingData:
        # A run that has finished can say so without its data. Any other will miss it again when it builds its loaders.
        _take_stored_sizes(schema, params["model"], stored)
        schema.resolve(view, "model")


def _take_stored_sizes(schema: type[Section], section: dict[str, Any], stored: Mapping[str, Any]) -> None:
    for key, value in stored.items():
        if section.get(key, "auto" if key in schema.auto_by_default else None) == "auto":
            section[key] = value
