"""Remembering what callbacks change apart from weights, so that a resumed run is still the same run.

A checkpoint holds weights, but a callback may also have frozen a layer, set a rate or changed an attribute. Those
settings are compared at three moments: as built, after `on_train_start`, and at the checkpoint. On a resume
`on_train_start` runs again, and the stored differences are then applied on top of it.
"""

from collections.abc import Iterator, Sequence
from copy import deepcopy
from enum import Enum
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler

from modelzoo.common.checkpoints.file import Checkpoint, tensor_checksum
from modelzoo.common.checkpoints.weights import layout_of, some
from modelzoo.common.pytorch.metrics import CBMetric
from modelzoo.common.trainer.callbacks import Callback, callback_names
from modelzoo.common.trainer.optimization import Optimization
from modelzoo.console import log
from modelzoo.device.torch_internals import gradient_hooks, module_hooks, tree_leaves, unsaved_attributes

# A setting's kind, its owner (a weight's name, a module's path or a group's index), and its name.
Setting = tuple[str, Any, str]
Settings = dict[Setting, Any]

MAX_DEPTH = 4  # of lists and dicts inside one another


class _TensorSetting:
    """A tensor that compares by the value that it had when this was made, without a copy of it being kept."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self._digest = (tensor.shape, tensor.dtype, tensor_checksum(tensor.cpu()))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _TensorSetting) and self._digest == other._digest


class Edits:
    """The changes that a run's callbacks have made to its model and optimizer. Make it before `on_train_start`."""

    def __init__(self, optimization: Optimization, callbacks: Sequence[Callback]) -> None:
        self.optimization, self.callbacks = optimization, callbacks
        self.model = optimization.model
        self._built = self._started = self._settings() if callbacks else {}
        self._built_layout = layout_of(self.model) if callbacks else {}

    def note_start(self, saved: dict[str, Any] | None) -> None:
        """Call this after `on_train_start`, with the `state_dict` of the checkpoint that is resumed."""
        if saved and not set(saved["callbacks"]) & set(callback_names(self.callbacks)):
            if lost := saved["at_start"] | saved["later"]:
                log.warning("The run's earlier callbacks are gone, and so are their changes: %s.", _listed(lost))
            saved = None
        if not self.callbacks:
            return
        if saved:  # what `on_train_start` did only the first time
            done_again = _changed(self._built, self._settings())
            self._apply({setting: value for setting, value in saved["at_start"].items() if setting not in done_again})
        self._started = self._settings()
        if saved:
            self._apply(saved["later"])
            self._restore_schedulers(saved["schedulers"])

    def state_dict(self) -> dict[str, Any] | None:
        if not self.callbacks:
            return None
        return {
            "callbacks": callback_names(self.callbacks),
            "at_start": _storable(_changed(self._built, self._started)),
            "later": _storable(_changed(self._started, self._settings())),
            "reshaped": layout_of(self.model) != self._built_layout,
            "schedulers": [scheduler.state_dict() for scheduler in self._schedulers()],
        }

    def _settings(self) -> Settings:
        settings: Settings = {("code", "", "module hooks"): len(module_hooks(self.model))}
        names = {}
        for name, weight in self.model.named_parameters():
            names[weight] = name
            settings["weight", name, "requires_grad"] = weight.requires_grad
            settings["code", name, "gradient hooks"] = len(gradient_hooks(weight))
        for path, module in self.model.named_modules():
            if not isinstance(module, CBMetric):
                settings["code", path, "class"] = type(module).__name__
                settings.update(_attributes(path, module))
        for index, group in enumerate(self.optimization.optimizer.param_groups):
            settings["group", index, "params"] = [names[weight] for weight in group["params"] if weight in names]
            follows_schedule = index not in self.optimization.taken_over
            for key, value in group.items():
                if key != "params" and _is_plain(value) and not (key == "lr" and follows_schedule):
                    settings["group", index, key] = deepcopy(value)
        return settings

    def _apply(self, wanted: Settings) -> None:
        missing = _changed(self._settings(), _from_stored(wanted))
        lost = {setting: value for setting, value in missing.items() if not self._set(setting, value)}
        self.optimization.notice_callbacks()
        if restored := missing.keys() - lost.keys():
            log.info(
                "Restored what callbacks had changed: %s.",
                _listed({key: missing[key] for key in missing if key in restored}),
            )
        if lost:
            log.warning(
                "A checkpoint holds no code, so these changes by a callback are lost: %s. Make them in on_train_start, "
                "by trainer.step.",
                _listed(lost),
            )

    def _set(self, setting: Setting, value: Any) -> bool:
        """Whether it could be set."""
        kind, owner, name = setting
        optimizer = self.optimization.optimizer
        try:
            if kind == "weight":
                self.model.get_parameter(owner).requires_grad_(value)
            elif kind == "attribute":
                holder, _, attribute = name.rpartition(".")
                module = self.model.get_submodule(owner)
                setattr(getattr(module, holder) if holder else module, attribute, deepcopy(value))
            elif kind == "tensor":
                setattr(self.model.get_submodule(owner), name, value.tensor.to(self.optimization.device.host))
            elif kind == "group" and name == "params":
                weights = [self.model.get_parameter(weight) for weight in value]
                if owner < len(optimizer.param_groups):
                    optimizer.param_groups[owner]["params"] = weights
                else:
                    optimizer.add_param_group({"params": weights})
            elif kind == "group":
                optimizer.param_groups[owner][name] = deepcopy(value)
        except (AttributeError, IndexError):  # its owner was made by a callback too
            return False
        return kind != "code"

    def _schedulers(self) -> list[LRScheduler]:
        """The learning rate schedulers that callbacks keep in attributes, alone or in lists and dicts."""
        attributes = [list(getattr(callback, "__dict__", {}).values()) for callback in self.callbacks]
        return [value for value in tree_leaves(attributes) if isinstance(value, LRScheduler)]

    def _restore_schedulers(self, states: list[dict[str, Any]]) -> None:
        schedulers = self._schedulers()
        has_scheduler = any("initial_lr" in group for group in self.optimization.optimizer.param_groups)
        if len(schedulers) != len(states) or (has_scheduler and not schedulers):
            log.warning(
                "The place of a callback's learning rate scheduler cannot be restored. Make the scheduler in "
                "on_train_start, and keep it in an attribute of the callback."
            )
            return
        for scheduler, state in zip(schedulers, states, strict=True):
            scheduler.load_state_dict(state)


def reshaped_by_callbacks(checkpoint: Checkpoint) -> bool:
    """Whether callbacks had added, renamed, replaced or tied any of its weights or buffers."""
    return bool(checkpoint.state("run", "edits", "reshaped"))


def warn_of_unapplied_edits(checkpoint: Checkpoint) -> None:
    """Only training has callbacks, so any other mode gets the stored weights in the model as it is built."""
    saved = checkpoint.state("run", "edits")
    edits = saved["at_start"] | saved["later"] if saved else {}
    only_for_training = ("training", "gradient hooks")
    felt = {
        (kind, owner, name): value
        for (kind, owner, name), value in edits.items()
        if kind not in ("weight", "group") and name not in only_for_training
    }
    if felt:
        log.warning("Training with callbacks had changed %s. Here the model is as model_fn builds it.", _listed(felt))


def _attributes(path: str, module: nn.Module) -> Iterator[tuple[Setting, Any]]:
    """All of a module that its `state_dict` leaves out: its mode, attributes and non-persistent buffers."""
    for name, value in {"training": module.training, **unsaved_attributes(module)}.items():
        if _is_plain(value):
            yield ("attribute", path, name), deepcopy(value)
        elif type(value) is Tensor:
            if value.layout == torch.strided and not value.requires_grad:
                yield ("tensor", path, name), _TensorSetting(value)
        elif callable(value):
            yield ("code", path, name), getattr(value, "__name__", type(value).__name__)
        else:  # an object, such as a config
            for inner, item in getattr(value, "__dict__", {}).items():
                if _is_plain(item):
                    yield ("attribute", path, f"{name}.{inner}"), deepcopy(item)


def _is_plain(value: object, depth: int = MAX_DEPTH) -> bool:
    if not isinstance(value, list | tuple | dict):
        return isinstance(value, bool | int | float | str | None | np.number) and not isinstance(value, Enum)
    items = [*value, *value.values()] if isinstance(value, dict) else value
    is_builtin = type(value) in (list, tuple, dict)
    return is_builtin and depth > 0 and all(_is_plain(item, depth - 1) for item in items)


def _storable(settings: Settings) -> Settings:
    return {key: value.tensor if isinstance(value, _TensorSetting) else value for key, value in settings.items()}


def _from_stored(settings: Settings) -> Settings:
    return {key: _TensorSetting(value) if isinstance(value, Tensor) else value for key, value in settings.items()}


def _changed(before: Settings, after: Settings) -> Settings:
    return {setting: value for setting, value in after.items() if setting not in before or before[setting] != value}


def _listed(settings: Settings) -> str:
    def described(kind: str, owner: object, name: str) -> str:
        return f"{name} of the optimizer's group {owner}" if kind == "group" else f"{name} of {owner or 'the model'}"

    return some(described(*setting) for setting in settings)
