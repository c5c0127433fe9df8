"""The keys of the harness itself."""

import math
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from modelzoo.common.best import Goal
from modelzoo.common.params.section import Count, Invalid, Positive, Section

Mode = Literal["train", "eval", "train_and_eval", "eval_all", "predict", "analyze_input"]
STATES = ("model", "optimizer", "global_step", "dataloader", "grad_scaler", "random", "callbacks", "sparsity")


class RunConfig(Section):
    """The `runconfig` section: what the harness does, where, and for how long."""

    model_dir: Annotated[str, Field(min_length=1)] = "./model_dir"
    """Where checkpoints, logs and reports go."""
    mode: Mode | None = None
    """By default `train_and_eval` when there is evaluation data, else `train`."""
    target_device: Literal["CPU", "GPU", "CSX"] | None = None
    """By default a GPU if there is one, else the CPU."""
    seed: Count | None = None
    """Seeds the weights, dropout and data order. Without one a seed is drawn, logged and saved."""

    max_steps: Positive | None = None
    """The step to stop at. A step is one optimizer update."""
    num_steps: Positive | None = None
    """Steps to add to the checkpoint that the run starts from."""
    num_epochs: Positive | None = None
    """Passes over the data to stop at."""
    steps_per_epoch: Positive | None = None
    """Batches to take from the loader in each pass."""
    eval_steps: Positive | None = None
    """Batches for each evaluation; by default all."""
    eval_frequency: int | float | None = 1.0
    """An integer: every so many steps. A number with a point, up to 1.0: that share of the run. Null: never."""
    log_steps: Count = 1
    """Steps between log lines; 0 logs only the last."""
    logging: Literal["DEBUG", "INFO", "WARNING", "ERROR"] = "INFO"
    """How much is printed. `DEBUG` adds tracebacks."""
    check_loss_values: bool = True
    """Stop when the loss is not finite."""

    checkpoint_steps: Count | None = None
    """Steps between checkpoints. One is always written at the end."""
    max_checkpoints: Positive | None = None
    """Keep only this many of the newest."""
    keep_best: Annotated[str, Field(min_length=1)] | None = None
    """A metric, whose [best checkpoint](experiments.md#keeping-the-best) is kept too, as in `loss` or `my_score:max`."""
    early_stopping_patience: Positive | None = None
    """Stop after so many evaluations in a row that do not improve on the best `keep_best`, or else on the best loss."""
    save_initial_checkpoint: bool = False
    """Save before the first step too."""
    autoload_last_checkpoint: bool = True
    """Carry on from the newest checkpoint in `model_dir`."""
    checkpoint_path: str | list[str] | None = None
    """A checkpoint or Hugging Face model to start from; for `eval_all`, a list."""
    load_checkpoint_states: str = "all"
    """`model` takes only the weights from `checkpoint_path` and starts at step 0. Also a comma list of states."""
    disable_strict_checkpoint_loading: bool = False
    """Allow weights that only the model, or only the checkpoint, has."""
    lora_base: str | None = None
    """Where the base of a LoRA checkpoint now is, if it has moved."""

    validate_only: bool = False
    """Check the model for the emulated device, and stop."""
    compile_only: bool = False
    """Check it and plan the run, and stop."""
    system: str = "cs2"
    """`cs1`, `cs2`, `cs3`, or a YAML file that describes a system."""
    execution_strategy: Literal["weight_streaming", "pipeline"] = "weight_streaming"
    """One layer on the wafer at a time, or all of them at once."""
    num_csx: Positive = 1
    """Systems that share the batch, in the plan. Results do not depend on it."""
    multireplica: bool = False
    """In a pipelined plan, fill spare room with copies of the model."""
    compile_dir: str | None = None
    """The cache of compile results; by default `compile` in the cache folder."""
    precision_opt_level: Literal[0, 1, 2] = 1
    """How much of the emulated arithmetic is 16-bit."""
    weight_store: str | None = None
    """A folder that holds the weights, gradients and optimizer state, in place of memory."""
    cs_ip: str | None = None
    """`HOST[:PORT]` of a `modelzoo serve` process."""

    distributed_strategy: Literal["ddp", "fsdp"] = "ddp"
    """Under torchrun: a whole model on each rank, or a shard of it."""
    sync_batchnorm: bool = False
    """Under torchrun on GPUs: BatchNorm statistics over all ranks."""
    torch_compile: bool = False
    """Train with `torch.compile` on each block, or on the whole of a model that has none."""
    allow_tf32: bool = True
    """On a GPU, float32 products keep 10 bits of their inputs, which is several times faster."""
    cudnn_benchmark: bool = False
    """On a GPU, cuDNN tries its convolutions for each new shape and keeps the fastest. A resumed run may get others."""
    threads: Positive | None = None
    """CPU threads; by default torch's choice."""
    profile: bool = False
    """Trace a few steps and print where their time goes."""

    @field_validator("target_device", "logging", mode="before")
    @classmethod
    def _upper(cls, value: Any) -> Any:
        return value.upper() if isinstance(value, str) else value

    @field_validator("distributed_strategy", mode="before")
    @classmethod
    def _strategy(cls, value: Any) -> Any:
        return value.lower().replace("fsdp2", "fsdp") if isinstance(value, str) else value

    @field_validator("eval_frequency")
    @classmethod
    def _frequency(cls, value: float | None) -> float | None:
        if value is not None and (value <= 0 or (value > 1 and value % 1)):
            raise ValueError(f"expected a whole number of steps, or a share above 0 and up to 1.0, got {value}.")
        return int(value) if value and value > 1 else value

    @field_validator("keep_best")
    @classmethod
    def _goal(cls, value: str | None) -> str | None:
        if value is not None:
            Goal.parse(value)
        return value

    @field_validator("load_checkpoint_states")
    @classmethod
    def _states(cls, value: str) -> str:
        names = {name.strip() for name in value.split(",")} - {"all", "schedulers", "lr_scheduler", *STATES}
        if names:
            raise ValueError(f"expected `all` or some of {', '.join(STATES)}, got {', '.join(sorted(names))!r}.")
        return value

    @model_validator(mode="after")
    def _exclusive(self) -> Self:
        for first, second in (("compile_only", "validate_only"), ("num_steps", "num_epochs")):
            if getattr(self, first) and getattr(self, second):
                raise Invalid(first, f"it cannot be combined with {second}. Keep one.")
        if isinstance(self.checkpoint_path, list) and self.mode != "eval_all":
            raise Invalid("checkpoint_path", "only mode eval_all takes several checkpoints.")
        return self

    @property
    def folder(self) -> Path:
        return Path(self.model_dir).expanduser()

    @property
    def goal(self) -> Goal | None:
        return Goal.parse(self.keep_best or "loss") if self.keep_best or self.early_stopping_patience else None

    @property
    def states(self) -> set[str]:
        names = {name.strip() for name in self.load_checkpoint_states.split(",")}
        return set(STATES) if "all" in names else names

    def evaluates_at(self, step: int, last: int) -> bool:
        every = self.eval_frequency
        if every is None:
            return False
        return step == last or step % (math.ceil(every * last) if isinstance(every, float) else every) == 0


class Precision(Section):
    """These keys sit in the `model` section."""

    mixed_precision: bool = False
    """16-bit arithmetic with float32 weights."""
    fp16_type: Literal["float16", "bfloat16", "cbfloat16"] = "bfloat16"
    """The 16-bit format."""


class Batching(Section):
    """This key sits in a data section."""

    micro_batch_size: Positive | Literal["auto", "explore", "disable"] | None = "auto"
    """Split each batch into pieces of this many rows. The words are for the [wafer's plan](planning.md#micro-batches)."""
