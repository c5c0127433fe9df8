"""Compile, train, evaluate or predict with the TensorFlow model in this folder. See --help."""

import json
from pathlib import Path
from typing import Any

from modelzoo import console
from modelzoo.common.arguments import parse_run_flags
from modelzoo.common.run_utils import ModelFolder
from modelzoo.errors import InputError, count
from modelzoo.files import write_text

FOLDER = ModelFolder(__file__)


def main() -> None:
    flags, _ = parse_run_flags(None)
    params, run = FOLDER.module("config").read(
        flags.pop("params", FOLDER.path / "params.yaml"), flags.pop("set"), flags
    )

    from modelzoo.estimator import CerebrasEstimator, CSRunConfig
    from modelzoo.estimator.framework import tf

    model, optimizer = params["model"], FOLDER.module("config").AdamConfig.read(params, "optimizer")
    config = CSRunConfig(
        cs_ip=run.cs_ip,
        system_name=run.system,
        fp16_type=model.get("fp16_type", "bfloat16") if model.get("mixed_precision") else None,
        precision_opt_level=run.precision_opt_level,
        loss_scaling_factor=optimizer.loss_scaling_factor,
        initial_loss_scale=optimizer.initial_loss_scale,
        steps_per_increase=optimizer.steps_per_increase,
        min_loss_scale=optimizer.min_loss_scale,
        max_loss_scale=optimizer.max_loss_scale,
        execution_strategy=run.execution_strategy,
        multireplica=run.multireplica,
        tf_random_seed=run.seed,
        log_step_count_steps=run.log_steps,
        save_summary_steps=run.summary_steps,
        save_checkpoints_steps=run.checkpoint_steps,
        keep_checkpoint_max=run.max_checkpoints,
    )
    input_fn, trains = FOLDER.module("data").input_fn, run.mode.startswith("train")
    estimator = CerebrasEstimator(
        FOLDER.module("model").model_fn,
        run.model_dir,
        run.compile_dir,
        config,
        params,
        warm_start_from=run.checkpoint_path if trains else None,
        use_cs=run.target_device == "CSX" or bool(run.cs_ip),
    )

    if run.validate_only or run.compile_only:
        estimator.compile(input_fn, validate_only=run.validate_only)
        return
    if trains:
        if not (run.max_steps or run.num_steps):
            raise InputError("Say when to stop: set runconfig.max_steps.")
        estimator.train(input_fn, steps=run.num_steps, max_steps=None if run.num_steps else run.max_steps)
    if run.mode == "train" or not config.is_chief:
        return
    checkpoints = [None if trains else run.checkpoint_path]
    if run.mode == "eval_all" and (state := tf.train.get_checkpoint_state(run.model_dir)):
        checkpoints = state.all_model_checkpoint_paths
    for checkpoint in checkpoints:
        if run.mode == "predict":
            rows = estimator.predict(input_fn, checkpoint_path=checkpoint, use_cs=True)
            write_predictions(rows, Path(run.model_dir))
        else:
            estimator.evaluate(input_fn, max(0, run.eval_steps or 0) or None, checkpoint_path=checkpoint, use_cs=True)


def write_predictions(rows: Any, folder: Path) -> None:
    lines = [json.dumps({name: value.tolist() for name, value in row.items()}) + "\n" for row in rows]
    folder.mkdir(parents=True, exist_ok=True)
    write_text(folder / "predictions.jsonl", "".join(lines))
    console.log.info("Wrote %s to %s", count(len(lines), "prediction"), folder / "predictions.jsonl")


if __name__ == "__main__":
    with console.command():
        main()
