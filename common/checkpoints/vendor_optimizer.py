"""An optimizer's groups and state, between our optimizers and the vendor's of the same names."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

State = dict[str, Any]

# The arguments of the vendor's optimizers after `params`, in their order.
ARGUMENTS = {
    "SGD": "lr momentum dampening weight_decay nesterov maximize",
    "Adadelta": "lr rho eps weight_decay maximize",
    "Adafactor": "lr eps clip_threshold decay_rate beta1 weight_decay scale_parameter relative_step warmup_init",
    "Adagrad": "lr lr_decay weight_decay initial_accumulator_value eps maximize",
    "Adam": "lr betas eps weight_decay amsgrad",
    "AdamW": "lr betas eps weight_decay correct_bias amsgrad",
    "Adamax": "lr betas eps weight_decay maximize",
    "ASGD": "lr lambd alpha t0 weight_decay maximize",
    "Lamb": "lr betas eps weight_decay adam",
    "Lion": "lr betas weight_decay",
    "Muon": "lr weight_decay momentum nesterov ns_steps",
    "NAdam": "lr betas eps weight_decay momentum_decay",
    "RAdam": "lr betas eps weight_decay",
    "RMSprop": "lr alpha eps weight_decay momentum centered",
    "Rprop": "lr etas step_sizes",
}
# For each optimizer whose state means the same there: the vendor's keys that are not shaped like the weight.
_SCALARS = {
    "SGD": (),
    "Adam": ("beta1_power", "beta2_power"),
    "AdamW": ("beta1_power", "beta2_power"),
    "Adamax": ("beta1_power",),
    "RAdam": ("step",),
    "Adagrad": ("step",),
    "Adadelta": (),
    "RMSprop": (),
    "Lamb": (),
    "Lion": (),
    "Rprop": (),
}
TRANSFERABLE = tuple(_SCALARS)
# torch's need a `step`, which the vendor's lack.
_COUNTS_IN_TENSORS = ("Adam", "AdamW", "Adamax", "Adadelta", "RMSprop", "Rprop")


def group_to_vendor(name: str, group: Mapping[str, Any]) -> dict[str, Any]:
    """There Adam is AdamW without `weight_decay`, and keeps its own as `l2_regularization_rate`."""
    if name == "Adam":
        return {**group, "correct_bias": True, "weight_decay": 0.0, "l2_regularization_rate": group["weight_decay"]}
    if name == "AdamW":
        return {"correct_bias": True, "l2_regularization_rate": 0.0, **group}
    return dict(group)


def group_from_vendor(name: str, group: Mapping[str, Any]) -> dict[str, Any]:
    own = {key: float(value) if isinstance(value, Tensor) else value for key, value in group.items()}
    if name == "Adam" and "l2_regularization_rate" in own:
        own["weight_decay"] = own.pop("l2_regularization_rate")
    return own


def state_to_vendor(name: str, state: State, group: Mapping[str, Any]) -> State:
    """The vendor's Adam keeps each beta to the power of the next step, in place of a count."""
    steps = float(state.get("step", 0))
    scalars = {"step": steps}
    for number, beta in enumerate(group.get("betas", ()), 1):
        scalars[f"beta{number}_power"] = beta ** (steps + 1)
    own = {key: value for key, value in state.items() if key != "step" and isinstance(value, Tensor)}
    wanted = _SCALARS[name] if group.get("correct_bias", True) else ()
    return own | {key: torch.tensor(scalars[key]) for key in wanted}


def state_from_vendor(name: str, state: State, group: Mapping[str, Any]) -> State:
    """State that is ours already is returned as it is."""
    state = dict(state)
    powers = {number: state.pop(f"beta{number + 1}_power") for number in (0, 1) if f"beta{number + 1}_power" in state}
    if powers:
        state["step"] = torch.tensor(_steps_behind(float(powers[max(powers)]), group["betas"][max(powers)]))
    elif state and name in _COUNTS_IN_TENSORS:
        state.setdefault("step", torch.tensor(0.0))
    if name == "T5Adafactor" and isinstance(state.get("step"), Tensor):  # ours counts in Python
        state["step"] = int(state["step"])
        for key, axis in (("exp_avg_sq_row", -1), ("exp_avg_sq_col", -2)):  # and keeps the axis that it averages
            if key in state:
                state[key] = state[key].unsqueeze(axis)
    return state


def _steps_behind(power: float, beta: float) -> float:
    """Once the power has vanished in float32, any large count gives the same correction."""
    return float(round(math.log(power) / math.log(beta)) - 1) if power > 1e-37 and beta else 1e6


def vendor_name(name: str) -> str:
    """Of one of our optimizers."""
    return {"SGDM": "SGD", "T5Adafactor": "Adafactor"}.get(name, name)
