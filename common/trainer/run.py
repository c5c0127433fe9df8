"""Building a run. There is one way, with weights or, for compiling, without."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import nn

from modelzoo.common.checkpoints import Checkpoint
from modelzoo.common.checkpoints.base import with_base
from modelzoo.common.checkpoints.conversion import Converted, converted
from modelzoo.common.checkpoints.foreign import Foreign, open_foreign
from modelzoo.common.checkpoints.stored_model import StoredModel
from modelzoo.common.checkpoints.weights import load_matching_weights
from modelzoo.common.data.info import DataInfo
from modelzoo.common.model_spec import ModelOffer
from modelzoo.common.params.lora import LORA_KEY, meaning_of
from modelzoo.common.params.runconfig import RunConfig
from modelzoo.common.params.view import Tracked
from modelzoo.common.pytorch.generation_config import GENERATION_CONFIG, with_stop_token
from modelzoo.common.sparsity.selection import select
from modelzoo.common.trainer import changes, randomness
from modelzoo.common.trainer.edits import reshaped_by_callbacks, warn_of_unapplied_edits
from modelzoo.common.trainer.inputs import Inputs
from modelzoo.common.trainer.loading import load_into, report_inheritance
from modelzoo.common.trainer.lora import LoraTraining
from modelzoo.common.trainer.run_classes import RunClasses, match_classes
from modelzoo.common.trainer.run_spec import RunSpec
from modelzoo.common.trainer.starting import Start
from modelzoo.console import log
from modelzoo.device import Device
from modelzoo.device.sparsity.transform import Sparsify
from modelzoo.errors import InputError


class Loaded(NamedTuple):
    """What follows from the weights that a run starts from."""

    info: DataInfo  # what the ids mean, to the data and to those weights
    lora: LoraTraining | None
    source: Checkpoint | Converted | None = None


@dataclass(frozen=True)
class Run:
    """A run's parts, built from its `RunSpec`: the loaders, and the model on its device."""

    spec: RunSpec
    device: Device
    start: Start
    seed: int
    inputs: Inputs
    offer: ModelOffer
    classes: RunClasses
    sparsity: Sparsify | None  # of a run that trains

    @property
    def model(self) -> nn.Module:
        return self.device.model

    @property
    def saved_params(self) -> dict[str, Any]:
        return self.spec.saved_params(self.seed)

    @property
    def info(self) -> DataInfo:
        """What the ids in the run's batches mean."""
        return self.inputs.info.with_classes(self.classes.classes)

    def open_weights(self, source: Checkpoint | str) -> Checkpoint | Converted:
        """Under the model's names, and with those that a LoRA checkpoint leaves to its base."""

        def convert(foreign: Foreign) -> Converted:
            return converted(foreign, type(self.model).__name__, self.offer.conversion, self.offer.config)

        if isinstance(source, str):
            return convert(open_foreign(source))
        return with_base(source, convert, self.spec.config.lora_base)

    def load_weights(self, start: Start) -> Loaded:
        """Load the weights, if there are any."""
        if start.source is None or "model" not in start.states:
            return Loaded(self.info, self._lora_training(None, []))
        source = self.open_weights(start.source)
        stored = DataInfo(str(source.path), source.assets)
        if self.spec.mode == "eval_all":
            self._refuse_other_classes(stored)
            self._refuse_other_lora(source)
        write, new = self.device.weights.write, []
        if isinstance(source, Checkpoint) and start.resumed and self.spec.trains and reshaped_by_callbacks(source):
            # The others exist only after `on_train_start`, and `Checkpointing` loads them then.
            load_matching_weights(self.model, source, write)
        else:
            new = load_into(self.model, source, write, self.spec, self.classes, is_resumed=bool(start.resumed))
        if isinstance(source, Checkpoint):
            changes.warn_of_other_code(source, type(self.model).__module__)
        if isinstance(source, Checkpoint) and not self.spec.trains:
            warn_of_unapplied_edits(source)
        info = self.info.with_model(stored)
        if self.spec.trains and GENERATION_CONFIG in info.assets:
            info = replace(info, assets=with_stop_token(info.assets, self.info.eos_id))
        if self.offer.use_data:  # again, since the weights may come with what the data lacks
            self.offer.use_data(info)
        log.info(
            "%s %s", "Resuming from" if start.resumed and self.spec.trains else "Loaded the weights of", source.path
        )
        return Loaded(info, self._lora_training(source, new + self._tables_with_added_tokens(stored)), source)

    def _tables_with_added_tokens(self, stored: DataInfo) -> list[str]:
        """A table with spare rows takes added tokens without growing, but those rows are no less untrained."""
        architecture = self.spec.model.architecture
        if not (self.spec.lora and self.spec.trains and architecture and stored.tokenizer and self.info.tokenizer):
            return []
        if self.info.tokenizer.vocab_size <= stored.tokenizer.vocab_size:
            return []
        return [name for name in self.model.state_dict() if name.startswith(architecture.token_tables)]

    def _lora_training(self, source: Checkpoint | Converted | None, new: list[str]) -> LoraTraining | None:
        return LoraTraining(self.spec, self.device, source, new) if self.spec.lora and self.spec.trains else None

    def _refuse_other_lora(self, source: Checkpoint | Converted) -> None:
        """The model has been given the adapters of one of the checkpoints."""
        if self.spec.inheritance is None:
            return
        first = self.spec.inheritance.stored
        own = StoredModel.of(source if isinstance(source, Checkpoint) else source.foreign, self.offer.conversion)
        if meaning_of(own.settings.get(LORA_KEY)) != meaning_of(first.settings.get(LORA_KEY)):
            raise InputError(
                f"{own.path} and {first.path} have different lora_params. Evaluate each with a command of its own."
            )

    def _refuse_other_classes(self, stored: DataInfo) -> None:
        """The data has been matched to the classes of one of the checkpoints."""
        matched = self.spec.inheritance.stored.classes if self.spec.inheritance else stored.classes
        if matched.names != stored.classes.names:
            raise InputError(
                f"{stored.source} and {matched.source} have different classes ({stored.classes} against {matched}). "
                "Evaluate each with a command of its own."
            )


def build_run(spec: RunSpec, device: Device, start: Start, seed: int, open_inputs: Callable[[], Inputs]) -> Run:
    """The loaders come before the model, since missing data is the quicker mistake to find."""
    if start.resumed:
        changes.check_resume(spec, start.resumed, changes.changed_params(start.resumed, spec.saved_params(seed)))
    report_inheritance(spec)
    inputs = open_inputs()
    classes = match_classes(spec, inputs)
    if spec.needs_weights:
        _check_evaluation_data(spec, inputs)
    if start.resumed and "dataloader" in start.states:
        changes.warn_of_other_data(start.resumed, inputs)

    randomness.seed_run(seed)
    build = device.build_for_loading if _loads_every_weight(spec, start) else device.build
    model = build(spec.build_model) if spec.needs_weights else device.adopt(without_weights(spec))
    _report_idle_keys(spec, device, start)

    sparsity = select(model, spec.sparsity, seed, spec.params.problems) if spec.sparsity and spec.trains else None
    run = Run(spec, device, start, seed, inputs, ModelOffer.of(model), classes, sparsity)
    if run.offer.use_data:
        run.offer.use_data(run.info)
    for one in inputs:
        for attach_to in one.offer.attachments:
            attach_to(model)
    if device.ranks.rank:  # the same weights on every rank, but other dropout masks
        randomness.seed_run(seed + device.ranks.rank + start.step * device.ranks.size)
    return run


def _loads_every_weight(spec: RunSpec, start: Start) -> bool:
    """A run that resumes strictly refuses a checkpoint that lacks one."""
    if not (start.resumed and spec.trains and {"model", "random"} <= start.states):
        return False
    return not (spec.config.disable_strict_checkpoint_loading or spec.lora or reshaped_by_callbacks(start.resumed))


def without_weights(spec: RunSpec) -> nn.Module:
    """The model on torch's meta device, where it takes no memory."""
    try:
        with torch.device("meta"):
            return spec.build_model()
    except (RuntimeError, NotImplementedError, TypeError) as error:
        if "meta" not in str(error).lower():  # torch has no class for this error
            raise
    log.info("The model reads tensor values while it is built, so it is compiled with real weights.")
    return spec.build_model()


def _check_evaluation_data(spec: RunSpec, inputs: Inputs) -> None:
    if spec.mode == "train" or inputs.evaluation:
        return
    if spec.config.mode:
        raise InputError(
            f"Mode {spec.mode} needs evaluation data, and there is none. Set eval_input.data_dir, or preprocess with "
            "--val_fraction."
        )
    log.info("There is no evaluation data, so this run only trains.")


def _report_idle_keys(spec: RunSpec, device: Device, start: Start) -> None:
    """Say which keys did nothing. By now the user's code has had its chance to read its own."""
    problems = spec.params.problems
    undeclared = [] if spec.model.config else [spec.params["model"]]
    undeclared += [section.params[section.name] for section in spec.sections if not section.data.config]
    unread = [key for section in undeclared if isinstance(section, Tracked) for key in section.check_unread()]
    problems.raise_errors()

    idle = problems.no_effect.copy()
    for key in device.idle_options():
        if getattr(spec.config, key) != RunConfig.model_fields[key].default:
            idle.append(f"runconfig.{key}")
    if not spec.precision.mixed_precision and "fp16_type" in spec.precision.model_fields_set:
        idle.append("model.fp16_type (mixed_precision is off)")
    if spec.config.lora_base and not (isinstance(start.source, Checkpoint) and start.source.in_base):
        idle.append("runconfig.lora_base (no checkpoint with a base is read)")
    for warning in dict.fromkeys(problems.warnings):
        log.warning("%s", warning)
    if idle:
        log.info("No effect here: %s.", ", ".join(dict.fromkeys(idle)))
    if unread:
        log.warning("Not read while the model and loaders were built: %s.", ", ".join(unread))
