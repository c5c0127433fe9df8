"""A job's params in release 2.10's Trainer dialect, with only keys that it knows."""

from fnmatch import fnmatchcase
from typing import Any

from modelzoo.common.checkpoints.masks import masks_of
from modelzoo.common.params import load_params
from modelzoo.common.params.lora import LORA_KEY
from modelzoo.common.params.runconfig import RunConfig
from modelzoo.common.params.view import plain
from modelzoo.common.params.writing import as_plain_data, to_trainer_dialect
from modelzoo.common.sparsity.candidates import is_dense_by_default
from modelzoo.device.sparsity.algorithms import BUILT_IN, GMP, Static
from modelzoo.models.cerebras_export.data import vendor_loader
from modelzoo.models.cerebras_export.job import Job
from modelzoo.models.cerebras_export.optimizer import vendor_optimizer

_MICRO_BATCH = "csx.performance.micro_batch_size"
_OLD_SPELLINGS = ("use_position_embedding", "use_rms_norm", "use_t5_layer_norm")
_RUN_KEYS = (
    *("seed", "max_steps", "num_steps", "num_epochs", "steps_per_epoch", "eval_steps", "eval_frequency", "log_steps"),
    *("checkpoint_steps", "save_initial_checkpoint", "precision_opt_level"),
)
_PRECISION_KEYS = (
    *("loss_scaling_factor", "initial_loss_scale", "steps_per_increase", "min_loss_scale", "max_loss_scale"),
    *("max_gradient_norm", "max_gradient_value", "log_loss_scale"),
)
_EVALUATIONS = (
    ("fit", "val_dataloader", "train_and_eval"),
    ("validate", "val_dataloader", "eval"),
    ("validate_all", "val_dataloaders", "eval_all"),
)


def vendor_params(job: Job, params_file: str | None) -> dict[str, Any]:
    sections = {
        "model": _model(job),
        "optimizer": _precision(job),
        "runconfig": _runconfig(job),
        "sparsity": _sparsity(job),
    }
    trainer = to_trainer_dialect(sections)["trainer"]
    init = trainer["init"]
    init["backend"] = {"backend_type": "CSX"}
    if (systems := job.params["runconfig"].get("num_csx", 1)) > 1:
        init["backend"]["cluster_config"] = {"num_csx": systems}
    init |= vendor_optimizer(job)
    if callbacks := init.pop("callbacks", []) + _callbacks(job):
        init["callbacks"] = callbacks
    return {"trainer": trainer | _phases(job, params_file)}


def _model(job: Job) -> dict[str, Any]:
    """The keys that the params set, as the model has understood them."""
    given, config, vendor = plain(job.params["model"]), job.model.config, job.vendor
    fields = type(config).model_fields  # type: ignore[union-attr]
    keys = [key for key in fields if key in given or getattr(config, key) != fields[key].default]
    keys = [key for key in keys if key not in (*vendor.own_keys, *_OLD_SPELLINGS, "activation_checkpointing")]
    values = config.model_dump(include=set(keys), exclude_unset=False)  # type: ignore[operator, union-attr]
    section = {"name": _model_name(job), **{key: values[key] for key in keys}, **vendor.settings}
    section = {key: value for key, value in section.items() if value is not None or fields[key].default is not None}

    if extra := section.get("pos_scaling_extra_args"):  # those of the other kinds of scaling
        section["pos_scaling_extra_args"] = {key: value for key, value in extra.items() if value is not None}

    if not given.get("mixed_precision"):
        job.remarks.append("The job is in float32, and the hardware will switch mixed precision on.")
    harness = {key: given[key] for key in ("mixed_precision", "fp16_type", LORA_KEY) if key in given}
    return as_plain_data(section) | harness


def _model_name(job: Job) -> str:
    """The params' own, where that is another name of the same network."""
    given = str(job.params["model"].get("name")).lower()
    families = ({"gpt2", "gpt3"}, {"llama", "mistral"}, {"gptj", "gpt-neox"}, {"t5", "transformer"})
    return given if any({given, job.vendor.name} <= family for family in families) else job.vendor.name


def _precision(job: Job) -> dict[str, Any]:
    """The keys that the short paths have under `optimizer`. The vendor refuses a limit of 0."""
    section = {
        key: value
        for key, value in job.params["optimizer"].items()
        if key in _PRECISION_KEYS and value not in (None, 0)
    }
    model = job.params["model"]
    if (
        model.get("mixed_precision")
        and model.get("fp16_type") == "cbfloat16"
        and section.get("loss_scaling_factor") != "dynamic"
    ):
        section["loss_scaling_factor"] = "dynamic"
        job.remarks.append("The hardware takes cbfloat16 only with dynamic loss scaling, so that is switched on.")
    return section


def _runconfig(job: Job) -> dict[str, Any]:
    given = job.params["runconfig"]
    section = {
        key: given[key] for key in _RUN_KEYS if given.get(key) is not None or (key in given and key == "eval_frequency")
    }
    if job.recipe and not section.get("checkpoint_steps"):  # without it the vendor saves nothing, not even at the end
        section["checkpoint_steps"] = section.get("max_steps") or section.get("num_steps") or 10**9
    if 0 < section.get("max_steps", 0) <= job.step:
        job.remarks.append(
            f"The run has reached its max_steps, {section['max_steps']}. To train on, raise loop.max_steps."
        )
    if ours := [key for key in ("keep_best", "early_stopping_patience") if given.get(key)]:
        job.remarks.append(f"Only we have {' and '.join(ours)}, so the job runs to its end and marks no checkpoint.")
    if own := [key for key in given if key not in RunConfig.model_fields]:
        job.remarks.append(f"The script's own flags are left out: {', '.join(own)}.")

    stored = masks_of(job.source).rows
    lacks_masks = job.sparsity and any(name not in stored for name in job.sparsity.parts)
    if job.vendor.has_constants or lacks_masks:
        section["disable_strict_checkpoint_loading"] = True
        what = "masks" if lacks_masks else "position tables"
        job.remarks.append(f"The vendor makes the {what} itself, so the params set disable_strict_checkpoint_loading.")
    return section


def _callbacks(job: Job) -> list[dict[str, Any]]:
    config, callbacks = job.params["runconfig"], []
    for name, flags in (("train_input", "ScopedTrainFlags"), ("eval_input", "ScopedValidateFlags")):
        section = job.params.get(name) or {}
        section = section[0] if isinstance(section, list) else section
        if (size := section.get("micro_batch_size", "auto")) not in ("auto", "explore"):
            size = min(size, section.get("batch_size", size)) if isinstance(size, int) else None
            callbacks.append({flags: {_MICRO_BATCH: size}})
    if config.get("max_checkpoints"):
        callbacks.append({"KeepNCheckpoints": {"n": config["max_checkpoints"]}})
    if config.get("check_loss_values") is False:
        callbacks.append({"CheckLoss": None})  # type: ignore[dict-item]
    if job.params["optimizer"].get("log_summaries"):
        callbacks.append({"ComputeNorm": {}})
    return callbacks


def _sparsity(job: Job) -> Any:
    """An entry keeps its filter if that selects the same there, and else gets the names themselves."""
    if job.sparsity is None:
        return None
    given = plain(job.params["sparsity"])
    entries, left = given if isinstance(given, list) else [given], job.parameters
    for number, (entry, algorithm) in enumerate(zip(entries, job.sparsity.algorithms, strict=True)):
        own = [
            piece
            for piece in left
            if any(
                (part.start, part.algorithm) == (piece.rows.start, number)
                for part in job.sparsity.parts.get(piece.name, ())
            )
        ]
        globs = entry.get("param_filter")
        globs = [globs] if isinstance(globs, str) else globs
        if globs:
            theirs = [piece for piece in left if any(fnmatchcase(piece.their_name, glob) for glob in globs)]
        else:
            theirs = [piece for piece in left if piece.weight.dim() > 1 and not is_dense_by_default(piece.their_name)]
        names = [piece.their_name for piece in own]
        if names != [piece.their_name for piece in theirs]:
            entry["param_filter"] = names
        left = [piece for piece in left if piece.their_name not in names]

        entry.pop("add_summaries", None)
        if type(algorithm) is Static:
            entry["sparsity"] = float(entry["sparsity"])
        elif type(algorithm) is GMP and algorithm.sparsity.is_constant:
            entry["sparsity"] = [algorithm.sparsity.as_params()]
        elif isinstance(algorithm.sparsity.as_params(), list) and job.step:
            job.remarks.append("The vendor starts a list of sparsities over when it loads a checkpoint.")
        if type(algorithm) not in BUILT_IN.values():
            job.remarks.append(
                f"{type(algorithm).__name__} is your own, so it must subclass the vendor's and be imported there."
            )
    return given


def _phases(job: Job, params_file: str | None) -> dict[str, Any]:
    if "train_input" not in job.params:
        job.remarks.append("The source has no data sections. Add them, or export again with --params FILE.")
        return {}
    phases: dict[str, Any] = {"fit": {"train_dataloader": vendor_loader(job, "train_input", job.params["train_input"])}}
    for phase, key, mode in _EVALUATIONS:
        # A file may give each phase data of its own, such as a test set. A checkpoint holds only its run's.
        in_file = load_params(params_file, flags={"mode": mode}) if params_file else job.params
        sections = in_file.get("eval_input") or job.params.get("eval_input", [])
        sections = sections if isinstance(sections, list) else [sections]
        if loaders := [loader for one in sections if (loader := vendor_loader(job, "eval_input", one))]:
            phases.setdefault(phase, {})[key] = plain(loaders if loaders[1:] and phase != "validate" else loaders[0])
        if params_file and in_file["runconfig"].get("checkpoint_path"):
            job.remarks.append("The file's checkpoint paths are left out. Give --checkpoint_path there.")
    return phases
