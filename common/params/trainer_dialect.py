"""The Trainer dialect, and the porting guide's looser form of it, translated to the short paths."""

from collections.abc import Collection
from typing import Any

from modelzoo.common.params import vendor_keys
from modelzoo.common.params.legacy_dialect import NO_EFFECT
from modelzoo.common.params.problems import Key, Problems, origin_of, written
from modelzoo.errors import nearest, suggest

PHASES = ("fit", "validate", "validate_all")


def _under(section: str, *names: str) -> dict[str, str]:
    return {name: f"{section}.{name}" for name in names}


# For each part of `trainer.init`: its keys, and the short path of each.
INIT_PARTS = {
    "backend": {"backend_type": "runconfig.target_device"}
    | _under("runconfig", "compile_only", "validate_only", "compile_dir", "cs_ip", "system", "execution_strategy")
    | _under("runconfig", "num_csx", "multireplica", "weight_store", "distributed_strategy", "torch_compile", "threads")
    | _under("runconfig", "enable_distributed", "dist_backend", "init_method", "main_process_id", "sync_batchnorm"),
    "loop": _under(
        "runconfig", "max_steps", "num_steps", "num_epochs", "steps_per_epoch", "eval_steps", "eval_frequency"
    )
    | _under("runconfig", "early_stopping_patience")
    | _under("optimizer", "grad_accum_steps"),
    "checkpoint": {"steps": "runconfig.checkpoint_steps"}
    | _under("runconfig", "save_initial_checkpoint", "autoload_last_checkpoint", "disable_strict_checkpoint_loading")
    | _under("runconfig", "max_checkpoints", "keep_best", "checkpoint_name", "checkpoint_root", "strict_version"),
    "logging": {"log_level": "runconfig.logging"}
    | _under("runconfig", "log_steps", "wsc_log_level", "enable_act_frequency"),
    "precision": {"enabled": "model.mixed_precision", "fp16_type": "model.fp16_type"}
    | _under("runconfig", "precision_opt_level")
    | _under("optimizer", "loss_scaling_factor", "initial_loss_scale", "steps_per_increase", "min_loss_scale")
    | _under("optimizer", "max_loss_scale", "max_gradient_norm", "max_gradient_value", "log_loss_scale"),
}
INIT_VALUES = {"device": "runconfig.target_device"} | _under("runconfig", "model_dir", "seed")

_MICRO_BATCH = "csx.performance.micro_batch_size"
_SWITCHES = {"CheckLoss": "runconfig.check_loss_values", "ComputeNorm": "optimizer.log_summaries"}
_CALLBACK_KEYS = {
    "Lora": {"lora_params": ["model.lora_params"]},
    "KeepNCheckpoints": {"n": ["runconfig.max_checkpoints"]},
    "LoadCheckpointStates": {"load_checkpoint_states": ["runconfig.load_checkpoint_states"]},
    "ScopedTrainFlags": {_MICRO_BATCH: ["train_input.micro_batch_size"]},
    "ScopedValidateFlags": {_MICRO_BATCH: ["eval_input.micro_batch_size"]},
    "GlobalFlags": {_MICRO_BATCH: ["train_input.micro_batch_size", "eval_input.micro_batch_size"]},
}
_CHANGE_TRAINING = ("WeightCompression", "SelectiveGrad")
_ONLY_REPORT = (
    *("LogOptimizerParamGroup", "ModelEvalMetrics", "RateProfiler", "DurationProfiler", "ModelZooParamsMetadata"),
    *("FlopUtilization", "SavePerformanceData", "DumpAvailableTensorNames", "SamplesStreamedInfo", "LogSparsity"),
    *("SaveCheckpointState", "LogInputSummaries", "DumpActivations", "OpProfiler", "HFCacheDir", "DebugArgsPath"),
    *("ProgressLogger", "TelemetryLogger", "TensorBoardLogger", "WandbLogger"),
)


# Where this dialect has what the legacy one has at the top level.
_LEGACY_SECTIONS = {
    "train_input": "trainer.fit.train_dataloader",
    "eval_input": "trainer.fit.val_dataloader",
    "predict_input": "trainer.predict.dataloader",
} | {name: f"trainer.init.{name}" for name in ("model", "optimizer", "sparsity")}


def _advice(key: str, choices: Collection[str]) -> str:
    """For a key that is not among `choices`. One that is valid somewhere else is no typo."""
    if place := _place_of(key):
        return f"It belongs at `{place}`."
    if key in NO_EFFECT["runconfig"].split() or key in ("wandb", "csconfig"):
        return "That Cerebras Model Zoo key is not supported there. It would have no effect, so leave it out."
    if home := vendor_keys.home_of(key):
        place = "trainer.init.optimizer.NAME" if home == "optimizer" else _LEGACY_SECTIONS.get(home, home)
        return f"It belongs at `{place}.{key}`."
    return suggest(key, choices)


def _place_of(key: str) -> str | None:
    """Where this dialect has a key, which may be given by its legacy name."""
    if key in ("steps", "enabled"):  # these say nothing outside their own part
        return None
    places = {f"trainer.init.{name}": path for name, path in INIT_VALUES.items()}
    places |= {f"trainer.init.{part}.{name}": path for part, keys in INIT_PARTS.items() for name, path in keys.items()}
    for place, path in places.items():
        if key in (place.rpartition(".")[2], path.rpartition(".")[2]):
            return place
    return f"trainer.init.{key}" if key in (*INIT_PARTS, "schedulers", "callbacks") else _LEGACY_SECTIONS.get(key)


def translate(data: dict[str, Any], mode: str | None, problems: Problems) -> dict[str, Any]:
    return _Translation(problems).run(data, mode)


class _Translation:
    def __init__(self, problems: Problems) -> None:
        self.problems = problems
        self.out: dict[str, Any] = {}

    def mapping(self, parent: dict[str, Any], name: str) -> dict[str, Any]:
        value = parent.get(name)
        if value is not None and not isinstance(value, dict):
            self.problems.error(
                written(parent, name), f"`{name}` must hold indented `key: value` lines, not {value!r}."
            )
        return value if isinstance(value, dict) else {}

    def unknown(self, key: str, where: str, choices: Collection[str]) -> None:
        self.problems.error(key, f"`{where}` has no key `{key}`. {_advice(str(key), choices)}")

    def put(self, path: str, key: str, value: Any) -> None:
        section, name = path.split(".")
        targets = self.out.get(section) if section.endswith("_input") else self.out.setdefault(section, {})
        for target in targets if isinstance(targets, list) else [targets]:
            if isinstance(target, dict):
                if target.get(name, value) != value:
                    other = origin_of(written(target, name)) or "another place"
                    self.problems.error(key, f"`{key}` sets {path}, and so does {other}, to another value. Keep one.")
                target[Key.at(name, origin_of(key))] = value

    def run(self, data: dict[str, Any], mode: str | None) -> dict[str, Any]:
        if isinstance(stages := data["trainer"], list):
            if len(stages) != 1 or not isinstance(stages[0], dict):
                message = "A list of trainers is not supported. Run each from its own file, with --checkpoint_path."
                self.problems.error(written(data, "trainer"), message)
                self.problems.raise_errors()
            data = data | {"trainer": stages[0].get("trainer", stages[0])}
        trainer = dict(self.mapping(data, "trainer"))
        for key in data:
            if key in PHASES and key not in trainer:
                trainer[key] = data[key]
            elif key in PHASES:
                self.problems.error(key, f"`{key}` stands both beside `trainer` and inside it. Keep one.")
            elif key not in ("trainer", "runconfig", "description"):
                self.unknown(key, "the top level", ("trainer", "runconfig", *PHASES))
        for key in trainer.keys() - {"init", "predict", *PHASES}:
            self.unknown(key, "trainer", ("init", "predict", *PHASES))
        runconfig = self.mapping(data, "runconfig")
        self.phases(trainer, mode or runconfig.get("mode"))
        self.init(self.mapping(trainer, "init"))
        kept = {key: value for key, value in self.out.get("runconfig", {}).items() if key not in runconfig}
        return self.out | {"runconfig": kept | runconfig}

    def phases(self, trainer: dict[str, Any], mode: str | None) -> None:
        keys = {
            "fit": {"train_dataloader": "train_input", "val_dataloader": "eval_input", "ckpt_path": ""},
            "validate": {"val_dataloader": "eval_input", "ckpt_path": ""},
            "validate_all": {"val_dataloaders": "eval_input", "ckpt_paths": ""},
            "predict": {"dataloader": "predict_input", "ckpt_path": ""},
        }
        current = {"eval": "validate", "eval_all": "validate_all", "predict": "predict"}.get(str(mode), "fit")
        for name in sorted(keys, key=lambda name: name != current):  # the mode's own phase wins
            for key, value in self.mapping(trainer, name).items():
                if key not in keys[name]:
                    self.unknown(key, name, keys[name])
                elif keys[name][key] and value is not None:
                    self.out.setdefault(Key.at(keys[name][key], origin_of(key)), value)
                elif name == current and value:
                    self.put("runconfig.checkpoint_path", key, value)

    def init(self, init: dict[str, Any]) -> None:
        for name in ("model", "optimizer"):
            if name in init:
                self.out[written(init, name)] = dict(self.mapping(init, name)) if name == "model" else {}
        for key, value in init.items():
            if key in INIT_VALUES:
                self.put(INIT_VALUES[key], key, value)
            elif key in INIT_PARTS:
                self.part(key, self.mapping(init, key))
            elif key == "optimizer":
                self.optimizer(key, self.mapping(init, key))
            elif key in ("callbacks", "loggers"):
                for name, arguments in self.named(key, value):
                    self.callback(name, arguments)
            elif key == "sparsity":
                self.out[key] = value
            elif key not in ("model", "schedulers"):
                known = ("model", "optimizer", "schedulers", "callbacks", "loggers", *INIT_VALUES, *INIT_PARTS)
                self.unknown(key, "init", known)
        if init.get("precision") is not None:
            self.out.setdefault("model", {}).setdefault("mixed_precision", True)
        if init.get("schedulers"):
            self.schedulers(written(init, "schedulers"), init["schedulers"])

    def part(self, name: str, content: dict[str, Any]) -> None:
        for key, value in content.items():
            if name == "backend" and key == "cluster_config":
                for cluster_key, setting in self.mapping(content, key).items():
                    self.put(f"runconfig.{str(cluster_key).replace('.', '_')}", cluster_key, setting)
            elif key in INIT_PARTS[name]:
                self.put(INIT_PARTS[name][key], key, value)
            else:
                self.unknown(key, name, INIT_PARTS[name])

    def named(self, key: str, value: Any) -> list[tuple[str, dict[str, Any] | None]]:
        """The entries of a list of `Name: arguments` mappings, or of one such mapping."""
        entries = []
        for item in [] if value is None else value if isinstance(value, list) else [value]:
            if isinstance(item, dict) and all(isinstance(arguments, dict | None) for arguments in item.values()):
                entries += list(item.items())
            else:
                self.problems.error(key, f"`{key}` takes entries like `Name:` with its arguments indented below it.")
        return entries

    def optimizer(self, key: str, content: dict[str, Any]) -> None:
        entries = self.named(key, content)
        if len(entries) > 1:
            self.problems.error(key, f"`optimizer` names {', '.join(name for name, _ in entries)}. Keep one.")
        for name, arguments in entries[:1]:
            self.put("optimizer.optimizer_type", name, str(name))
            for argument, value in (arguments or {}).items():
                self.put(
                    f"optimizer.{'learning_rate' if argument == 'lr' else str(argument).replace('.', '_')}",
                    argument,
                    value,
                )

    def schedule(self, name: str, arguments: dict[str, Any] | None) -> dict[str, Any]:
        schedule: dict[str, Any] = {Key.at("scheduler", origin_of(name)): str(name)}
        for key, value in (arguments or {}).items():
            if key in ("schedulers", "scheduler"):
                value = [self.schedule(*entry) for entry in self.named(key, value)]
                key = Key.at("schedulers", origin_of(key))
            schedule[key] = value
        return schedule

    def schedulers(self, key: str, value: Any) -> None:
        schedules = []
        for name, arguments in self.named(key, value):
            if refusal := vendor_keys.unsupported_schedule(str(name)):
                self.problems.error(name, refusal)
            else:
                schedules.append(self.schedule(name, arguments))
        general = [schedule for schedule in schedules if not schedule.get("param_group_tags")]
        if len(general) > 1 or (general and len(schedules) > 1):
            message = "Several `schedulers` run side by side, so each needs its own `param_group_tags`."
            self.problems.error(key, f"{message} To run them in turn, put them under SequentialLR.")
        elif general:
            optimizer = self.out.setdefault("optimizer", {})
            if optimizer.pop("learning_rate", None) is not None:
                self.problems.no_effect.append("the optimizer's own rate (the scheduler replaces it)")
            self.put("optimizer.learning_rate", key, general[0])
        elif schedules:
            self.put("optimizer.tagged_schedulers", key, schedules)

    def callback(self, name: str, arguments: dict[str, Any] | None) -> None:
        if name in _SWITCHES:
            self.put(_SWITCHES[name], name, arguments is not None)
            self.problems.no_effect += [f"{name}.{key}" for key in arguments or ()]
        elif name == "Lora" and arguments == {}:
            self.problems.error(name, "Lora needs `lora_params`, such as {r: 8, alpha: 16}. Add them, or remove it.")
        elif name in _CALLBACK_KEYS:
            for key, value in (arguments or {}).items():
                if key in _CALLBACK_KEYS[name]:
                    for path in _CALLBACK_KEYS[name][key]:
                        self.put(path, key, value)
                elif name.endswith("Flags") and str(key).startswith("csx."):
                    self.problems.no_effect.append(key)
                else:
                    self.unknown(key, name, _CALLBACK_KEYS[name])
        elif name in _CHANGE_TRAINING and arguments is not None:
            self.problems.error(name, f"{name} changes training and is not supported. Remove it to train without.")
        elif name in _ONLY_REPORT + _CHANGE_TRAINING:
            self.problems.no_effect.append(name)
        else:
            match = nearest(str(name), (*_SWITCHES, *_CALLBACK_KEYS, *_ONLY_REPORT))
            hint = f"Did you mean '{match}'?" if match else "Pass your own callbacks to run(..., callbacks=[...])."
            self.problems.error(name, f"There is no callback or logger `{name}`. {hint}")
