"""The legacy dialects. The short paths are those of legacy 2.x, so this renames older keys and drops idle ones."""

from collections.abc import Collection, Mapping
from typing import Any

from modelzoo.common.params.problems import Key, KeyPath, Origin, Problems, dotted, origin_of, written
from modelzoo.errors import nearest

DATA_SECTIONS = ("train_input", "eval_input", "predict_input")
SECTIONS = ("model", *DATA_SECTIONS, "optimizer", "runconfig")

_RENAMED = {
    "optimizer.weight_decay_rate": "optimizer.weight_decay",
    "optimizer.use_nesterov": "optimizer.nesterov",
    "optimizer.lr": "optimizer.learning_rate",
    "model.precision_opt_level": "runconfig.precision_opt_level",
    "runconfig.keep_checkpoint_max": "runconfig.max_checkpoints",
}
_PAIRS = {
    "betas": (("beta1", "beta2"), (0.9, 0.999)),
    "eps": (("eps1", "eps2"), (1e-30, 1e-3)),
    "etas": (("eta1", "eta2"), (0.5, 1.2)),
    "step_sizes": (("step_size_min", "step_size_max"), (1e-6, 50)),
}
# Older names of a schedule's arguments, each used only where the schedule has the new name and lacks the old one.
SCHEDULE_SPELLINGS = {
    "total_iters": ("steps", "decay_steps"),
    "learning_rates": ("values",),
    "milestones": ("boundaries",),
    "T_max": ("t_max",),
    "T_0": ("t_0",),
    "T_mult": ("t_mult",),
    "learning_rate": ("initial_learning_rate", "base_lr", "val"),
    "initial_learning_rate": ("learning_rate", "base_lr"),
    "base_lr": ("learning_rate", "initial_learning_rate"),
    "gamma": ("decay_rate",),
    "decay_rate": ("gamma",),
}
_SPARSITY_SPELLINGS = {"type": "algorithm", "schedule": "sparsity"}
_IDLE_IN_SCHEDULES = ("alpha", "disable_lr_steps_reset", "initial_learning_rate")
# Keys that steer a real cluster, or that the Cerebras Model Zoo accepts and never reads.
NO_EFFECT = {
    "runconfig": """num_workers_per_csx num_wgt_servers max_wgt_servers num_act_servers max_act_per_csx mgmt_address
        mgmt_namespace credentials_path mount_dirs python_paths cbcore_image job_labels job_priority job_time_sec
        disable_version_check compile_crd_memory_gi execute_crd_memory_gi wrk_memory_gi act_memory_gi cmd_memory_gi
        wgt_memory_gi chf_memory_gi ini debug_args retrace_every_iteration lazy_initialization log_initialization
        drop_data fabric_type_blacklist transfer_processes wsc_log_level enable_act_frequency debug_args_path
        num_replicas appliance use_appliance_data use_cs_grad_accum fabric_config_file service_dir show_debug_metrics
        streamer_logging save_losses save_checkpoint_steps save_checkpoints_steps save_summary_steps
        log_step_count_steps enable_distributed dist_backend dist_addr init_method main_process_id checkpoint_name
        checkpoint_root strict_version log_input_summaries dump_activations op_profiler_config hf_cache_dir
        summary_dir legacy_event_dirs""",
    "model": "allow_multireplica boundary_casting tf_summary enable_vts attention_kernel",
    "optimizer": "ws_summary disable_lr_steps_reset epsilon use_bias_correction",
} | dict.fromkeys(DATA_SECTIONS, "use_worker_cache use_multiple_workers")
_INSTEAD = {"optimizer.epsilon": "eps", "runconfig.save_checkpoint_steps": "checkpoint_steps"}
_INSTEAD |= {"runconfig.save_checkpoints_steps": "checkpoint_steps", "optimizer.use_bias_correction": "correct_bias"}
_CHANGE_TRAINING = ("compression", "selective_grad")


def check_layout(data: dict[str, Any], problems: Problems) -> None:
    empty = [key for key in data if key in (*SECTIONS, "trainer") and data[key] is None]
    if empty and len(data) > len(empty) and not any(isinstance(value, dict) for value in data.values()):
        problems.errors.clear()  # the repeated keys only follow from this
        message = f"`{empty[0]}` is empty and its keys stand at the margin: the indentation is lost."
        problems.error(empty[0], f"{message} Indent each key under its section.")
        problems.raise_errors()


def normalise(
    data: dict[str, Any], problems: Problems, renamed: Mapping[str, str], *, overriding: bool = False
) -> None:
    """Bring `data` to the short paths, in place. When `overriding`, an old name replaces what the new one holds."""
    _sections(data, problems)
    model, optimizer, runconfig = data["model"], data["optimizer"], data["runconfig"]

    def put(key: str, path: str, value: Any) -> None:
        section, name = data[path.split(".")[0]], path.split(".")[1]
        if not overriding and section.get(name, value) != value:
            problems.error(key, f"`{key}` and `{name}` mean the same and differ. Keep one.")
        section.pop(name, None)
        section[Key.at(name, origin_of(key))] = value

    def take(section: dict[str, Any], name: str) -> tuple[str, Any]:
        return written(section, name), section.pop(name)

    def switch(section: dict[str, Any], name: str) -> tuple[str, bool]:
        key, value = take(section, name)
        if not isinstance(value, bool | None):
            problems.error(key, f"`{name}` must be true or false, not {value!r}.")
        return key, bool(value)

    respell_sparsity(data.get("sparsity"), problems, overriding)
    kind = str(optimizer.get("optimizer_type")).lower()
    if kind == "adamw" and "correct_bias" not in optimizer and {"weight_decay_rate", "beta1"} & optimizer.keys():
        problems.warnings.append(
            "optimizer.correct_bias is not set, so it is true. Release 1.7.1 of the Cerebras Model Zoo took false."
        )
    for old, new in (_RENAMED | dict(renamed)).items():
        section, name = old.split(".")
        if name in data[section]:
            key, value = take(data[section], name)
            put(key, new, value)
    for new, (olds, defaults) in _PAIRS.items():
        present = [name for name in olds if name in optimizer]
        if present and not (new == "betas" and kind.endswith("adafactor")):
            key, base = written(optimizer, present[0]), optimizer.get(new)
            base = base if isinstance(base, list) and len(base) == 2 else defaults
            put(key, f"optimizer.{new}", [optimizer.pop(name, value) for name, value in zip(olds, base, strict=True)])

    if "use_bfloat16" in model:
        key, on = switch(model, "use_bfloat16")
        if overriding or "fp16_type" not in model:
            put(key, "model.fp16_type", "bfloat16" if on else "float16")
    for holder in (model, runconfig, data.get("csconfig") or {}):
        if isinstance(holder, dict) and "use_cbfloat16" in holder:
            key, on = switch(holder, "use_cbfloat16")
            if on:
                model.pop("fp16_type", None)
                put(key, "model.fp16_type", "cbfloat16")
    if model.get("fp16_type") == "cbfloat16":
        model.setdefault("mixed_precision", True)
    if "is_pretrained_checkpoint" in runconfig:
        key, on = switch(runconfig, "is_pretrained_checkpoint")
        if on:
            put(key, "runconfig.load_checkpoint_states", "model")
            put(key, "runconfig.disable_strict_checkpoint_loading", True)
    _drop_idle(data, problems)


def respell_schedule(schedule: dict[str, Any], arguments: Collection[str], path: KeyPath, problems: Problems) -> None:
    """Bring a schedule's keys, in place, to the `arguments` that its class takes."""
    for new, olds in SCHEDULE_SPELLINGS.items():
        if new not in arguments and new != "total_iters":  # any stage of a sequence may state its length
            continue
        for old in olds:
            if old in schedule and old not in arguments:
                value = schedule.pop(old)
                if schedule.setdefault(new, value) != value:
                    problems.no_effect.append(dotted((*path, old)))
    for key in _IDLE_IN_SCHEDULES:
        if key in schedule and key not in arguments:
            problems.no_effect.append(f"the schedule's {key}")
            del schedule[key]


def sparsity_section(value: Any, origin: Origin = Origin()) -> Any:  # noqa: B008 (it is frozen)
    """A bare number is the short way to write static masks with the default filter, and 0 is none."""
    is_fraction = isinstance(value, int | float) and not isinstance(value, bool)
    return {Key.at("sparsity", origin): value} if is_fraction and value else value


def respell_sparsity(section: Any, problems: Problems, overriding: bool = False) -> None:
    for entry in section if isinstance(section, list) else [section]:
        for old, new in _SPARSITY_SPELLINGS.items():
            if isinstance(entry, dict) and old in entry:
                key = written(entry, old)
                if new in entry and not overriding:
                    problems.error(key, f"`{old}` and `{new}` mean the same in `sparsity`. Keep one.")
                entry.pop(new, None)
                entry[Key.at(new, origin_of(key))] = entry.pop(old)


def _sections(data: dict[str, Any], problems: Problems) -> None:
    for key, value in list(data.items()):
        several = key == "eval_input" and isinstance(value, list) and all(isinstance(item, dict) for item in value)
        if key in SECTIONS and not (isinstance(value, dict | None) or several):
            problems.error(key, f"`{key}` must hold indented `key: value` lines, not {value!r}.")
        elif key == "sparsity":
            if value:
                data[key] = sparsity_section(value, origin_of(key))
                continue
        elif key not in (*SECTIONS, "csconfig", "wandb", "description"):
            match = nearest(str(key), (*SECTIONS, "trainer", "sparsity"))
            hint = f"Did you mean '{match}'?" if match else "Indent it under the section that it belongs to."
            problems.error(key, f"There is no section `{key}`. {hint}")
        elif value is not None and value != [] and key != "description":
            continue
        del data[key]
    for name in ("model", "optimizer", "runconfig"):
        data.setdefault(name, {})
    if isinstance(data.get("eval_input"), list) and len(data["eval_input"]) == 1:
        data["eval_input"] = data["eval_input"][0]


def _drop_idle(data: dict[str, Any], problems: Problems) -> None:
    problems.no_effect += [name for name in ("csconfig", "wandb") if data.pop(name, None)]
    for name, keys in NO_EFFECT.items():
        sections = data.get(name, [])
        for section in sections if isinstance(sections, list) else [sections]:
            for key in [key for key in keys.split() if key in section]:
                # A user's own code may read its sections' keys, so those stay.
                if name in ("runconfig", "optimizer"):
                    del section[key]
                path = f"{name}.{key}"
                problems.no_effect.append(f"{path} (the key is `{_INSTEAD[path]}`)" if path in _INSTEAD else path)
    for key in [key for key in data["model"] if key in _CHANGE_TRAINING]:
        if data["model"].pop(key):
            problems.error(key, f"`{key}` changes training and is not supported. Remove it to train without.")
