"""The params of the TensorFlow FC-MNIST."""

from typing import Any, Literal

from modelzoo.common.params import Section
from modelzoo.common.params.load import read_params
from modelzoo.common.params.view import plain
from modelzoo.console import log
from modelzoo.common.params.section import Count, Positive, Probability, Rate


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
    save_summary_steps: Count = 100
    checkpoint_steps: Count | None = None
    max_checkpoints: Positive = 5
    checkpoint_path: str | None = None
    validate_only: bool = False
    compile_only: bool = False
    cs_ip: str | None = None
    system: str | None = None
    execution_strategy: Literal["weight_streaming", "pipeline"] = "weight_streaming"
    multireplica: bool = False
    compile_dir: str | None = None


def read(source: Any, overrides: list[str], flags: dict[str, Any]) -> tuple[dict[str, Any], RunConfig]:
    """Every mistake at once. The result is a plain dict, as an estimator's `params` are."""
    params = read_params(source, overrides, flags)
    problems = params.problems
    for name, schema in {"model": ModelConfig, "optimizer": AdamConfig, "train_input": DataConfig}.items():
        schema.check(params.get(name, {}), (name,), problems)
    if "eval_input" in params:
        DataConfig.check(params["eval_input"], ("eval_input",), problems)
    run = RunConfig.check(params["runconfig"], ("runconfig",), problems)
    problems.raise_errors()
    assert run is not None
    if problems.no_effect:
        log.info("No effect here: %s.", ", ".join(dict.fromkeys(problems.no_effect)))
    return plain(params), run
