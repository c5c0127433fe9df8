"""Building a run's model and loaders, and loading its weights."""

import json
import secrets
from dataclasses import dataclass, field
from typing import Any

import yaml
from torch import nn

from modelzoo.common.checkpoints.file import Checkpoint
from modelzoo.common.checkpoints.weights import load_weights
from modelzoo.common.data.tokenizer import same_vocabulary
from modelzoo.common.params.section import schema_of
from modelzoo.common.trainer import randomness
from modelzoo.common.trainer.reporter import Reporter
from modelzoo.common.trainer.settings import Code, Settings, saved_params
from modelzoo.common.trainer.starting import Start, differences
from modelzoo.common.trainer.stream import undo_sharding
from modelzoo.console import log
from modelzoo.device import Device
from modelzoo.errors import InputError
from modelzoo.files import write_text

_FREE_TO_CHANGE = ("model_dir", "checkpoint_path", "load_checkpoint_states")


def make_model(code: Code, settings: Settings) -> nn.Module:
    model = code.model_fn(settings.params.for_section("model"))
    if not isinstance(model, nn.Module):
        raise InputError(f"model_fn must return a torch.nn.Module, not {type(model).__name__}.")
    return model


def _compatible(name: str, ours: str, theirs: str, new_task: bool) -> bool:
    if name == "tokenizer.json":
        return same_vocabulary(ours, theirs)
    # Labels that are only the numbers 0, 1, ... fit a model that has names for them.
    return name != "labels.json" or new_task or all(label == str(index) for index, label in enumerate(json.loads(ours)))


@dataclass
class Session:
    code: Code
    settings: Settings
    device: Device
    start: Start
    reporter: Reporter
    train_loader: Any = None
    eval_loaders: list[tuple[Any, dict[str, Any]]] = field(default_factory=list)  # each with its section
    assets: dict[str, str] = field(default_factory=dict)

    def build(self) -> None:
        code, settings, resumed = self.code, self.settings, self.start.resumed
        self.seed = settings.run.seed or 0
        if settings.run.seed is None:
            drawn = resumed.params["runconfig"]["seed"] if resumed else secrets.randbelow(2**31)
            self.seed = int(self.device.ranks.gather(str(drawn).encode())[0])
        if resumed and not settings.trains:
            self._take_sizes(resumed)
        settings.complete(code)
        self.saved_params = saved_params(settings, self.seed)
        if resumed:
            self._compare_params(resumed)

        # Loaders first, since missing data is the quicker mistake to find. Each part gets the seed afresh.
        for name, reader, section in settings.sections(code):
            if name != "model" and reader:
                randomness.seed_run(self.seed)
                loader = reader(settings.params.for_section(name, section))
                undo_sharding(loader)
                if name == "train_input":
                    self.train_loader = loader
                elif loader is not None:
                    self.eval_loaders.append((loader, section))
        if settings.eval_sections and not self.eval_loaders:
            if settings.run.mode:
                raise InputError(
                    f"Mode {settings.mode} needs evaluation data, and there is none. Set eval_input.data_dir, or "
                    "preprocess with --val_fraction."
                )
            log.info("There is no evaluation data, so this run only trains.")
        randomness.seed_run(self.seed)
        model = self.device.build(lambda: make_model(code, settings))
        settings.report_idle_keys(code, self.device)
        self._meet_datasets(model)
        if self.device.ranks.rank:  # the same weights on every rank, but other dropout masks
            randomness.seed_run(self.seed + self.device.ranks.rank + self.start.step * self.device.ranks.size)

    def _take_sizes(self, checkpoint: Checkpoint) -> None:
        """What training took from its data is in the checkpoint; new data may have fewer classes, or no labels."""
        section, schema = self.settings.params["model"], schema_of(self.code.model_fn)
        for key, value in checkpoint.params.get("model", {}).items() if schema else ():
            if section.get(key, "auto" if key in schema.auto_by_default else None) == "auto":  # type: ignore[union-attr]
                section[key] = value

    def _compare_params(self, checkpoint: Checkpoint) -> None:
        changes = differences(checkpoint.params, self.saved_params)
        schema = schema_of(self.code.model_fn)
        for key in schema.fixed_on_resume if schema else ():
            if change := changes.get(f"model.{key}"):
                raise InputError(
                    f"model.{key} changes the model's shape, and differs from {checkpoint.path} ({change}). "
                    "Put it back, or start afresh in another --model_dir."
                )
        shown = [f"{key}: {change}" for key, change in changes.items() if key.split(".")[-1] not in _FREE_TO_CHANGE]
        if shown and self.settings.trains:
            log.info("Params changed since the checkpoint:\n  %s", "\n  ".join(shown))

    def _meet_datasets(self, model: nn.Module) -> None:
        """A dataset may bring `assets`, text files to keep with the weights, and may want to see the model."""
        for loader in (self.train_loader, *(loader for loader, _ in self.eval_loaders)):
            dataset = getattr(loader, "dataset", None)
            for name, text in getattr(dataset, "assets", {}).items():
                if self.assets.setdefault(name, text) != text:
                    raise InputError(
                        f"The training and evaluation data were made with different {name} files, so their ids mean "
                        "different things. Preprocess both in one command (--val_input), or with the same settings."
                    )
            if hasattr(dataset, "attach_to"):
                dataset.attach_to(model)  # type: ignore[union-attr]

    def load_weights(self, start: Start) -> None:
        source: Any = start.source
        if source is None or "model" not in start.states:
            return
        if isinstance(source, str):
            from modelzoo.common.checkpoints.conversion import converted_for

            source = converted_for(self.device.model, source)
        strict = not self.settings.run.disable_strict_checkpoint_loading
        load_weights(self.device.model, source, self.device.write, strict=strict, new_run=not start.resumed)
        for name, text in source.assets.items():
            own = self.assets.setdefault(name, text)
            if self.settings.mode == "predict" and name == "labels.json":
                self.assets[name] = text  # the model's labels name its predictions
            elif own != text and not _compatible(name, own, text, new_task=self.settings.trains and not start.resumed):
                raise InputError(
                    f"{source.path} and the data have different {name} files, so their ids mean different things. "
                    f"Preprocess the data as that model's was: --tokenizer {source.path}."
                )
        log.info(
            "%s %s", "Resuming from" if start.resumed and self.settings.trains else "Loaded the weights of", source.path
        )

    def write_params(self) -> None:
        name = "params.yaml" if self.settings.trains else f"params_{self.settings.mode}.yaml"
        if self.device.ranks.leads:
            write_text(self.settings.model_dir / name, yaml.safe_dump(self.saved_params, sort_keys=False))
