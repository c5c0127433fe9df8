"""What a run takes from the weights that it starts from, before anything is built: the architecture and the sizes.

The user's own params always win. A key that they leave out or set to `auto` is the stored model's, and so is one that
only a shipped params file sets, since that file was written for other weights.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import modelzoo
from modelzoo.common.checkpoints import Checkpoint
from modelzoo.common.checkpoints.conversion import Architecture
from modelzoo.common.checkpoints.file import is_ours
from modelzoo.common.checkpoints.foreign import Foreign, open_foreign
from modelzoo.common.checkpoints.stored_model import StoredModel
from modelzoo.common.data.auto_sizes import classes_in
from modelzoo.common.data.manifest import read_manifest
from modelzoo.common.mdl_file import checkpoints_in
from modelzoo.common.model_spec import ModelSpec
from modelzoo.common.params import Params, Section
from modelzoo.common.params.lora import LORA_KEY, over_stored
from modelzoo.common.params.runconfig import RunConfig
from modelzoo.common.params.view import plain
from modelzoo.common.trainer.starting import named_paths, newest_readable
from modelzoo.errors import InputError

_SHIPPED = (Path(modelzoo.__file__).parent / "configs").resolve()
_UNSET: Any = object()  # None is a value that a key may have


@dataclass
class Inheritance:
    """The stored model that a run starts from, what it has changed in the params, and where they disagree with it."""

    stored: StoredModel
    is_new_task: bool  # the run trains these weights from step 0, perhaps on other classes
    continues_folder: bool = False  # they are those of the run that `model_dir` holds, and it trains on
    gives_lora: bool = False  # the run's `lora_params` are completed from the stored ones
    # By a model key: the shipped value, and the one in its place.
    replaced: dict[str, tuple[Any, Any]] = field(default_factory=dict)
    # By a path such as `model.num_heads`: the user's value, and the stored one.
    contradicted: dict[str, tuple[Any, Any]] = field(default_factory=dict)


def inherit(
    model: ModelSpec, params: Params, config: RunConfig, folders: Callable[[Sequence[str]], list[Path]]
) -> Inheritance | None:
    """Complete the `model` section from the weights, if there are any. `folders` finds data sections' folders."""
    source, is_own = _source(config, params)
    if source is None:
        return None
    has_step = isinstance(source, Checkpoint) and "global_step" in source.header["state"]
    resumes = is_own or (has_step and "global_step" in config.states)
    inheritance = Inheritance(
        StoredModel.of(source, model.conversion),
        is_new_task=params.trains and not resumes,
        continues_folder=params.trains and is_own,
    )
    # A run that began from new weights has its architecture from the params, and a change to that is refused later.
    is_the_params_own = (
        inheritance.continues_folder and isinstance(source, Checkpoint) and not source.state("run", "origin")
    )
    if model.config and model.architecture and inheritance.stored.settings and not is_the_params_own:
        section = _Section(model.config, model.architecture, params, inheritance)
        section.take_architecture()
        section.take_vocabulary(
            folders(["train_input", "eval_input"]), has_tokenizer=lambda: "tokenizer.json" in source.assets
        )
        section.take_head(folders(["train_input"]))
        section.take_input_keys()
    # A folder's own run gets them only if it began so. Otherwise a run without LoRA could pass for the one with it.
    began_so = isinstance(source, Checkpoint) and source.state("run", "lora", "is_inherited")
    if began_so or not inheritance.continues_folder:
        _take_lora(params["model"], inheritance)
    return inheritance


def _take_lora(section: dict[str, Any], inheritance: Inheritance) -> None:
    """Stored adapters mean nothing without their `lora_params`. The user's own keys win, as elsewhere."""
    if not (stored := plain(inheritance.stored.settings.get(LORA_KEY))):
        return
    inheritance.gives_lora = True
    section[LORA_KEY], contradicted = over_stored(plain(section.get(LORA_KEY, stored)), stored)
    inheritance.contradicted |= contradicted


def _source(config: RunConfig, params: Params) -> tuple[Checkpoint | Foreign | None, bool]:
    """The weights that the run will choose, and whether they are in its own folder. Only headers are read."""
    named = named_paths(config)
    autoloads = config.autoload_last_checkpoint or config.mode == "eval_all"
    # Training that names its start still goes on from its own folder, when the same command is given again.
    looks_in_folder = params.trains if named else autoloads
    if looks_in_folder and not params.compiles_only and (own := newest_readable(config.folder)):
        return own, True
    if not named or "model" not in config.states:
        return None, False
    if checkpoints_in(named[0]) or is_ours(named[0]):
        return newest_readable(named[0]), False
    name = config.checkpoint_path if isinstance(config.checkpoint_path, str) else str(named[0])
    try:
        return open_foreign(name), False
    except InputError as error:
        if not params.compiles_only:
            raise
        params.problems.warnings.append(f"checkpoint_path cannot be opened, so the params alone are compiled. {error}")
        return None, False


class _Section:
    """The run's `model` section while it is being completed."""

    def __init__(
        self, schema: type[Section], architecture: Architecture, params: Params, inheritance: Inheritance
    ) -> None:
        self.schema, self.architecture, self.inheritance = schema, architecture, inheritance
        self.params, self.section = params, params["model"]
        self.may_grow = inheritance.is_new_task or not params.trains  # an optimizer's state could not follow
        self.stored = _respelt(schema, inheritance.stored.settings)
        if inheritance.is_new_task and architecture.implied:
            self.stored |= architecture.implied(self.stored)

    def take_architecture(self) -> None:
        for key in self.architecture.keys:
            if key in self.schema.model_fields:
                self._take(key, self.stored.get(key, _UNSET))
        if self.inheritance.stored.is_hugging_face or not self.inheritance.is_new_task:
            for key in self._stored_among(self.architecture.defaults):
                self.section.setdefault(key, self.stored[key])

    def take_vocabulary(self, folders: Sequence[Path], has_tokenizer: Callable[[], bool]) -> None:
        """The stored size, or the data's if that has added tokens."""
        key, spare_key = self.architecture.vocabulary, self.architecture.spare_rows
        if key is None:
            return
        size = self.stored.get(key) or self.schema.model_fields[key].default
        if spare_key:  # the user may share out the same rows differently
            self._take(spare_key, self.stored.get(spare_key, _UNSET), may_differ=True)
            if isinstance(spare := self.section.get(spare_key, 0), int):
                size += self.stored.get(spare_key, 0) - spare
        needed = max((read_manifest(folder).get("vocab_size", 0) for folder in folders), default=0)
        # Without the model's tokenizer nothing shows that the data's only adds to it.
        grows = needed > size and self.may_grow and has_tokenizer()
        own = self._own(key)
        self._take(key, needed if grows else size, may_differ=isinstance(own, int) and own > size and self.may_grow)

    def take_head(self, training_folders: Sequence[Path]) -> None:
        """A head for this model's task keeps its classes, and in a new run gains those that only the data has."""
        key = self.architecture.class_key(self.schema.model_fields)
        if key != self.architecture.class_key(self.stored):
            return
        if key is not None:
            size = self.stored[key]
            if self.inheritance.is_new_task:
                classes, rows = self.inheritance.stored.head_classes(size).for_new_task(
                    classes_in(training_folders), None
                )
                if all(row is None for row in rows):  # a head for other classes, or data that names none
                    return
                size = max(size, len(classes))
            self._take(key, size, may_differ=self.inheritance.is_new_task)
        for head_key in self._stored_among(self.architecture.head_keys):
            self._take(head_key, self.stored[head_key], may_differ=self.inheritance.is_new_task)

    def take_input_keys(self) -> None:
        """The weights must see their input as they did in training."""
        names = [name for name in self.params if name.endswith("_input") and isinstance(self.params[name], dict)]
        for key in self.architecture.input_keys if self.inheritance.stored.training_data else ():
            stored = self.inheritance.stored.training_data.get(key)
            given = [name for name in names if self._is_users(name, key)]
            for name in given:
                if self.params[name][key] != stored:
                    self.inheritance.contradicted[f"{name}.{key}"] = self.params[name][key], stored
            for name in names if not given else ():
                if name == "train_input" or key in self.params[name] or "train_input" not in names:
                    self.params[name][key] = stored

    def _is_users(self, section: str, key: str) -> bool:
        origin = self.params.problems.origin((section, key))
        is_shipped = origin.line > 0 and _SHIPPED in Path(origin.source).expanduser().resolve().parents
        return key in self.params[section] and not is_shipped

    def _own(self, key: str) -> Any:
        """What the user has set the key to, or `_UNSET`."""
        spellings = [key, *(old for old, switch in self.schema.old_spellings.items() if switch.key == key)]
        if not any(self._is_users("model", name) for name in spellings):
            return _UNSET
        default = self.schema.model_fields[key].default
        value = _respelt(self.schema, self.section).get(key, default)
        return _UNSET if value == "auto" or self._follows_other_keys(key, value) else value

    def _follows_other_keys(self, key: str, value: Any) -> bool:
        is_default_null = value is None and self.schema.model_fields[key].default is None
        return is_default_null and key not in self.architecture.off_when_null

    def _take(self, key: str, value: Any, may_differ: bool = False) -> None:
        """Give the key the stored `value`, or its default if that is `_UNSET`, unless the user has set it."""
        declared = self.schema.model_fields[key]
        if value is _UNSET and declared.is_required():
            return
        meant = declared.default if value is _UNSET else value
        if (own := self._own(key)) is not _UNSET:
            follows_other_keys = self._follows_other_keys(key, meant)  # so it may well come to the user's value
            if not (may_differ or follows_other_keys or _same(own, meant)):
                self.inheritance.contradicted[f"model.{key}"] = own, meant
            return
        before = self.section.get(key, "auto")
        if _same(before, meant):
            return
        if before != "auto":
            self.inheritance.replaced[key] = before, meant
        if value is _UNSET:
            self.section.pop(key, None)
        else:
            self.section[key] = value

    def _stored_among(self, keys: Sequence[str]) -> list[str]:
        return [key for key in keys if key in self.schema.model_fields and self.stored.get(key) is not None]


def _respelt(schema: type[Section], section: Mapping[str, Any]) -> dict[str, Any]:
    switches = {
        switch.key: switch.value for old, switch in schema.old_spellings.items() if section.get(old) == switch.when
    }
    return dict(section) | switches


def _same(first: Any, second: Any) -> bool:
    return first.lower() == second.lower() if isinstance(first, str) and isinstance(second, str) else first == second
