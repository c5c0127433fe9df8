"""The options of an estimator's run."""

import copy
import math
from typing import Any, Self

from modelzoo.console import log
from modelzoo.device.numerics import FORMATS
from modelzoo.errors import InputError, suggest
from modelzoo.estimator.cluster import current_cluster

_WITHOUT_EFFECT = (
    "train_distribute eval_distribute experimental_distribute device_fn protocol experimental_max_worker_delay_secs "
    "session_creation_timeout_secs cs_config stack_params"
)


def _check_precision(options: dict[str, Any]) -> None:
    fp16_type, level = options["fp16_type"], options["precision_opt_level"]
    if fp16_type is not None and fp16_type not in FORMATS:
        raise InputError(f"fp16_type: expected one of {', '.join(FORMATS)}, got {fp16_type!r}.")
    if level not in (0, 1, 2):
        raise InputError(f"precision_opt_level: expected 0, 1 or 2, got {level!r}.")
    also_allowed: dict[str, list[str | None]] = {
        "loss_scaling_factor": ["dynamic"],
        "initial_loss_scale": [None],
        "steps_per_increase": [],
        "min_loss_scale": [],
        "max_loss_scale": [None],
    }
    for name, others in also_allowed.items():
        value = options[name]
        if value not in others and not (isinstance(value, int | float) and 0 < value < math.inf):
            expected = " or ".join(["a number above 0", *map(repr, others)])
            raise InputError(f"{name}: expected {expected}, got {value!r}.")


class CSRunConfig:
    """The arguments of TensorFlow's old `RunConfig`, and the device's.

    Those for precision and loss scaling mean what the params keys of their names mean for a PyTorch model.
    `use_cbfloat16` is short for `fp16_type="cbfloat16"`, and yields to another `fp16_type`. Without an interval,
    checkpoints are 600 s apart.
    """

    def __init__(
        self,
        cs_ip: str | None = None,
        system_name: str | None = None,
        *,
        use_cbfloat16: bool = False,
        fp16_type: str | None = None,
        precision_opt_level: int = 1,
        loss_scaling_factor: float | str = 1.0,
        initial_loss_scale: float | None = None,
        steps_per_increase: int = 2000,
        min_loss_scale: float = 2.0**-14,
        max_loss_scale: float | None = None,
        execution_strategy: str = "weight_streaming",
        multireplica: bool = False,
        model_dir: str | None = None,
        tf_random_seed: int | None = None,
        save_summary_steps: int | None = 100,
        save_checkpoints_steps: int | None = None,
        save_checkpoints_secs: float | None = None,
        keep_checkpoint_max: int | None = 5,
        keep_checkpoint_every_n_hours: float = 10_000,
        log_step_count_steps: int | None = 100,
        session_config: Any = None,
        checkpoint_save_graph_def: bool = True,
        **others: Any,
    ) -> None:
        options = {name: value for name, value in locals().items() if name not in ("self", "others")}
        for name in others.keys() - _WITHOUT_EFFECT.split():
            raise InputError(f"CSRunConfig has no argument {name}. {suggest(name, options)}")
        if idle := [name for name, value in others.items() if value is not None]:
            log.info("No effect here: %s.", ", ".join(idle))
        for name, value in options.items():
            counts = name.endswith(("_steps", "_secs", "_max", "_hours"))
            if counts and value is not None and (not isinstance(value, int | float) or value < 0):
                raise InputError(f"{name}: expected a number of at least 0, got {value!r}.")
        if save_checkpoints_steps and save_checkpoints_secs:
            raise InputError("Give save_checkpoints_steps or save_checkpoints_secs, not both.")
        if execution_strategy not in ("pipeline", "weight_streaming"):
            raise InputError(f"execution_strategy: expected pipeline or weight_streaming, got {execution_strategy!r}.")
        _check_precision(options)
        vars(self).update(options)
        self.cluster_spec, self.task_type, self.task_id = current_cluster()

    def __getattr__(self, name: str) -> Any:
        if name in _WITHOUT_EFFECT.split():
            return None
        raise AttributeError(f"CSRunConfig has no option {name}")

    @property
    def is_chief(self) -> bool:
        return self.task_type == "chief"

    def replace(self, **changes: Any) -> Self:
        for name in changes.keys() - vars(self).keys():
            raise InputError(f"CSRunConfig has no option {name}. {suggest(name, vars(self))}")
        changed = copy.copy(self)
        vars(changed).update(changes)
        return changed
