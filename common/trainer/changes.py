"""What has changed since a checkpoint, so that no run passes for another."""

import json
import shlex
from collections.abc import Mapping
from typing import Any

from modelzoo.common.checkpoints import Checkpoint
from modelzoo.common.params.lora import LORA_KEY, meaning_of
from modelzoo.common.params.problems import KeyPath, dotted
from modelzoo.common.params.runconfig import RunConfig
from modelzoo.common.trainer.inputs import Inputs
from modelzoo.common.trainer.run_spec import RunSpec
from modelzoo.console import log
from modelzoo.errors import InputError

Changes = dict[KeyPath, str]  # each key's old and new value, as text

_ONLY_PLACES = ("model_dir", "checkpoint_path", "load_checkpoint_states")
ONLY_SPEED = ("num_workers", "prefetch_factor", "persistent_workers", "micro_batch_size")
_ONLY_LOGS = ("log_summaries", "log_loss_scale")
_ROUNDING_KEYS = ("target_device", "cs_ip", "precision_opt_level")  # they matter in 16 bits; in float32 devices agree
_DECIDING_KEYS = ("seed", "steps_per_epoch")  # the other keys of `RunConfig` say where, how long, and what to log


def differences(old: object, new: object, path: KeyPath = ()) -> Changes:
    if not (isinstance(old, Mapping) and isinstance(new, Mapping)):
        shown = ("unset" if value is None else str(value) for value in (old, new))
        return {} if old == new else {path: " -> ".join(shown)}
    changes: Changes = {}
    for key in {**old, **new}:
        changes |= differences(old.get(key), new.get(key), (*path, str(key)))
    return changes


def changed_params(checkpoint: Checkpoint, params: Mapping[str, Any]) -> Changes:
    changes = differences(checkpoint.params, params)
    return {path: change for path, change in changes.items() if path[-1] not in _ONLY_PLACES}


def listed(changes: Changes) -> str:
    return "".join(f"\n  {dotted(path)}: {change}" for path, change in changes.items())


def data_has_changed(checkpoint: Checkpoint, inputs: Inputs) -> bool:
    """False also where it cannot be known: for a user's own loader, or a checkpoint that did not record its data."""
    before, now = checkpoint.state("run", "data"), inputs.training_fingerprints
    return bool(before and now and before != now)


def check_resume(spec: RunSpec, checkpoint: Checkpoint, changes: Changes) -> None:
    """Refuse a change that the weights cannot follow, and print the others."""
    for key in spec.model.config.fixed_on_resume if spec.model.config else ():
        if change := changes.get(("model", key)):
            raise InputError(
                f"model.{key} changes the model's shape, and differs from {checkpoint.path} ({change}). "
                "Put it back, or start afresh in another --model_dir."
            )
    before = checkpoint.params.get("model", {}).get(LORA_KEY)
    if spec.trains and spec.lora and not before:
        raise InputError(
            f"{checkpoint.path} was trained without LoRA, so its run cannot go on with it. To fine-tune its weights, "
            "pass it as --checkpoint_path with --load_checkpoint_states model, in another --model_dir."
        )
    if spec.trains and before and meaning_of(before) != meaning_of(spec.resolved["model"].get(LORA_KEY)):
        how = "with other ranks, alphas or layers" if spec.lora else "without"
        raise InputError(
            f"{checkpoint.path} was trained with LoRA, so its run cannot go on {how}. Add --set "
            f"model.{LORA_KEY}={shlex.quote(json.dumps(before))}, or start afresh in another --model_dir."
        )
    if changes and spec.trains:
        log.info("Params changed since the checkpoint:%s", listed(changes))


def warn_of_other_code(checkpoint: Checkpoint, module: str) -> None:
    """A fork's weights fit the reference model that it was copied from, whatever has been edited in it."""
    ours, stored = "modelzoo.models.", checkpoint.state("run", "code")
    if stored and module.startswith(ours) and not stored.startswith(ours):
        log.warning(
            "%s was made by your own code, and this is the reference model, which may compute something else with "
            "its weights. To use your code, start its run.py instead.",
            checkpoint.path,
        )


def warn_of_other_data(checkpoint: Checkpoint, inputs: Inputs) -> None:
    if data_has_changed(checkpoint, inputs):
        log.warning(
            "The training data is not what %s was trained on: its content has changed. The run goes on from the old "
            "place in the new data. To read it from its start, pass that file as --checkpoint_path with "
            "--load_checkpoint_states model,optimizer,global_step, in another --model_dir.",
            checkpoint.path,
        )


def refuse_other_run(spec: RunSpec, checkpoint: Checkpoint, changes: Changes, inputs: Inputs | None) -> None:
    """With no step left to take, the folder's losses would be returned for params or data that did not give them."""
    found = {
        path: change
        for path, change in changes.items()
        if _changes_training(path, spec) and not _spells_out_default(path, spec, checkpoint)
    }
    if inputs and data_has_changed(checkpoint, inputs):
        found["train_input",] = "the content of the data has changed"
    elif inputs and inputs.training_fingerprints:  # the same content, wherever it now is
        found.pop(("train_input", "data_dir"), None)
    stored_class = checkpoint.state("run", "class")
    if stored_class and spec.model.class_name:
        found |= differences(stored_class, spec.model.class_name, ("the model's class",))
    if found:
        raised = "--max_steps or early_stopping_patience" if spec.config.early_stopping_patience else "--max_steps"
        raise InputError(
            f"{spec.model_dir} holds a run that finished at step {checkpoint.step}, and this one differs from it:"
            f"{listed(found)}\nChoose another --model_dir for a new run, or raise {raised} to train that one on."
        )


def _changes_training(path: KeyPath, spec: RunSpec) -> bool:
    section, key = path[0], path[1] if path[1:] else None
    if section != "runconfig":
        return section in ("model", "optimizer", "sparsity", "train_input") and key not in ONLY_SPEED + _ONLY_LOGS
    is_scripts_own_flag = key not in RunConfig.model_fields
    return is_scripts_own_flag or key in _DECIDING_KEYS or (key in _ROUNDING_KEYS and spec.precision.mixed_precision)


def _spells_out_default(path: KeyPath, spec: RunSpec, checkpoint: Checkpoint) -> bool:
    """Whether one side leaves a declared key out, and the other gives it its default."""
    data = spec.model.train_data
    schema = {"model": spec.model.config, "train_input": data.config if data else None}.get(str(path[0]))
    if schema is None or len(path) != 2 or (field := schema.model_fields.get(str(path[1]))) is None:
        return False
    before, now = (params[str(path[0])].get(path[1], field.default) for params in (checkpoint.params, spec.resolved))
    return before == now
