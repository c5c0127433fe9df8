"""The params of the TensorFlow FC-MNIST."""

from typing import Any, Literal

from modelzoo.common.params import Section
from modelzoo.common.params.load import read_params
from modelzoo.common.params.section import Above0, Count, Positive, Probability, Rate
from modelzoo.common.params.view import plain
from modelzoo.console import log

_TENSORFLOW_NAMES = {
    "optimizer.epsilon": "optimizer.eps",
    "runconfig.log_step_count_steps": "runconfig.log_steps",
    "runconfig.save_checkpoints_steps": "runconfig.checkpoint_steps",
    "runconfig.save_summary_steps": "runconfig.summary_steps",
    "runconfig.tf_random_seed": "runconfig.seed",
}


class ModelConfig(Section):
    hidden_sizes: list[Positive]
    """The width of each hidden layer."""
    dropout: Probability = 0.0
    activation_fn: Literal["relu", "tanh", "elu", "selu", "linear"] = "relu"


class DataConfig(Section):
    no_effect = ("num_parallel_calls",)

    data_dir: str | None = None
    """MNIST's four IDX files, or `sample://digits`. By default the training data's."""
    batch_size: Positive
    shuffle: bool = False


class AdamConfig(Section):
    learning_rate: Rate = 0.001
    betas: tuple[Probability, Probability] = (0.9, 0.999)
    """Also `beta1` and `beta2`."""
    eps: Rate = 1e-8
    """Also `epsilon`."""
    loss_scaling_factor: Above0 | Literal["dynamic"] = 1.0
    """This and the keys below have the meanings of the PyTorch harness's."""
    initial_loss_scale: Above0 | None = None
    steps_per_increase: Positive = 2000
    min_loss_scale: Above0 = 2.0**-14
    max_loss_scale: Above0 | None = None


class RunConfig(Section):
    """These have the meanings of the PyTorch harness's keys."""

    mode: Literal["train", "eval", "train_and_eval", "eval_all", "predict"] = "train_and_eval"
    model_dir: str = "model_dir"
    target_device: Literal["CPU", "GPU", "CSX"] | None = None
    max_steps: Positive | None = None
    num_steps: Positive | None = None
    eval_steps: int | None = None
    seed: Count | None = None
    log_steps: Count = 100
    summary_steps: Count = 100
    checkpoint_steps: Count | None = None
    max_checkpoints: Positive = 5
    checkpoint_path: str | None = None
    validate_only: bool = False
    compile_only: bool = False
    cs_ip: str | None = None
    system: str | None = None
    execution_strategy: Literal["weight_streaming", "pipeline"] = "weight_streaming"
    multireplica: bool = False
    precision_opt_level: Literal[0, 1, 2] = 1
    compile_dir: str | None = None


def read(source: Any, overrides: list[str], flags: dict[str, Any]) -> tuple[dict[str, Any], RunConfig]:
    """Every mistake at once. The result is a plain dict, as an estimator's `params` are."""
    params = read_params(source, overrides, flags, renamed=_TENSORFLOW_NAMES)
    problems = params.problems
    schemas: dict[str, type[Section]] = {"model": ModelConfig, "optimizer": AdamConfig, "train_input": DataConfig}
    for name, schema in schemas.items():
        schema.check(params.get(name, {}), (name,), problems)
    if params["model"].get("lora_params"):
        problems.error_at(("model", "lora_params"), "LoRA is only for PyTorch models. Remove it to train without.")
    if "eval_input" in params:
        DataConfig.check(params["eval_input"], ("eval_input",), problems)
    run = RunConfig.check(params["runconfig"], ("runconfig",), problems)
    problems.raise_errors()
    assert run is not None
    if problems.no_effect:
        log.info("No effect here: %s.", ", ".join(dict.fromkeys(problems.no_effect)))
    return plain(params), run
