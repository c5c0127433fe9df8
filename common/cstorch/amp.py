"""`cerebras.pytorch.amp`: the 16-bit format, and loss scaling."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from modelzoo.common.cstorch.missing import explain_missing
from modelzoo.common.cstorch.optim.optimizer import Optimizer
from modelzoo.common.cstorch.session import current_backend, current_trace, required_backend
from modelzoo.device.torch_internals import has_fast_bfloat16
from modelzoo.errors import InputError, RunError, suggest

__all__ = [
    "GradScaler", "autocast", "enable_mixed_precision", "get_floating_point_dtype", "get_floating_point_dtype_str",
    "get_half_dtype", "get_half_dtype_str", "is_cbfloat16_tensor", "mixed_precision", "optimizer_step", "set_half_dtype",
    "use_bfloat16",
]  # fmt: skip
__getattr__ = explain_missing(__name__, __all__)

_HALVES = {"float16": torch.float16, "bfloat16": torch.bfloat16, "cbfloat16": torch.float16}


@dataclass
class Asked:
    """The precision that the script has chosen."""

    half: str = "float16"
    is_mixed: bool = False


asked = Asked()


def set_half_dtype(dtype: str | torch.dtype) -> torch.dtype:
    """This also turns mixed precision on."""
    name = str(dtype).removeprefix("torch.")
    if name not in _HALVES:
        raise InputError(f"set_half_dtype: there is no 16-bit format {name!r}. {suggest(name, _HALVES)}")
    asked.half, asked.is_mixed = name, True
    return get_half_dtype()


def use_bfloat16(value: bool) -> None:
    """Release 2.0's spelling."""
    set_half_dtype("bfloat16" if value else "float16")


def enable_mixed_precision(enable: bool = True) -> None:
    asked.is_mixed = enable


def _flag() -> str | None:
    backend = current_backend()
    return backend.flags.precision if backend else None


def mixed_precision() -> bool:
    return _flag() != "float32" if _flag() else asked.is_mixed


def get_half_dtype_str() -> str:
    flag = _flag()
    return flag if flag in _HALVES else asked.half


def get_half_dtype() -> torch.dtype:
    return _HALVES[get_half_dtype_str()]


def get_floating_point_dtype_str() -> str:
    return get_half_dtype_str() if mixed_precision() else "float32"


def get_floating_point_dtype() -> torch.dtype:
    return get_half_dtype() if mixed_precision() else torch.float32


def is_cbfloat16_tensor(tensor: Tensor) -> bool:
    """No tensor has that type here: the emulator rounds float32 ones."""
    return False


def autocast(dtype: torch.dtype | None = None) -> AbstractContextManager[Any]:
    """On CSX it does nothing, since every op has its rule. A CPU has only bfloat16, and only if that is fast."""
    backend = current_backend()
    if backend is None or backend.is_csx or _flag() == "float32" or not (dtype or mixed_precision()):
        return nullcontext()
    if backend.is_gpu:
        return torch.autocast("cuda", dtype or (torch.float16 if get_half_dtype_str() == "float16" else torch.bfloat16))
    return torch.autocast("cpu", torch.bfloat16, enabled=has_fast_bfloat16())


class GradScaler:
    """Scales the loss by a number, or with `"dynamic"` by one that halves on overflow and doubles after a quiet stretch.

    A step that overflows is skipped, by the optimizer, its scheduler and the sparsity. On CSX the methods only mark their
    places in the captured function, and this object is the `Stepper`'s loss scale: `value`, `dynamic` and `adjust`.
    """

    def __init__(
        self,
        loss_scale: float | str | None = None,
        init_scale: float | None = None,
        steps_per_increase: int | None = None,
        min_loss_scale: float | None = None,
        max_loss_scale: float | None = None,
        overflow_tolerance: float = 0.0,
        max_gradient_norm: float | None = None,
    ) -> None:
        self.dynamic = loss_scale == "dynamic"
        if not self.dynamic and not (
            isinstance(loss_scale, int | float | None) and (loss_scale is None or loss_scale > 0)
        ):
            raise InputError(f'GradScaler: loss_scale must be a number above 0 or "dynamic", not {loss_scale!r}.')
        usual = 2.0**31 if get_half_dtype_str() == "cbfloat16" else 2.0**15
        self._minimum, self._maximum = min_loss_scale or 2.0**-14, max_loss_scale or usual
        first = min(init_scale or usual, self._maximum) if self.dynamic else loss_scale or 1.0
        self.value = torch.tensor(float(first), device=required_backend("GradScaler").torch_device)
        self._is_one = first == 1
        self._steps_per_increase, self._tolerance = steps_per_increase or 2000, overflow_tolerance
        self._max_gradient_norm = max_gradient_norm if self.dynamic else None
        self._counts = {"steps_since_rescale": 0, "overflows_since_rescale": 0, "num_skipped_steps": 0}
        self._unscaled: list[Optimizer] = []  # in this step
        self.overflowed = False  # in this step

    @property
    def has_effect(self) -> bool:
        return self.dynamic or not self._is_one

    def scale(self, loss: Tensor) -> Tensor:
        if traced := current_trace():  # the device starts its backward pass from the scale
            traced.scaler = self
            traced.scaled_losses += 1
            return loss
        return loss * self.value

    def unscale_(self, optimizer: Optimizer) -> None:
        if traced := current_trace():
            self._mark_unscaling(traced)
        elif optimizer not in self._unscaled:
            self._unscaled.append(optimizer)
            gradients = [weight.grad.div_(self.value) for weight in _weights_of(optimizer) if weight.grad is not None]
            self.overflowed |= self.dynamic and not bool(torch.nn.utils.get_total_norm(gradients).isfinite())

    def _mark_unscaling(self, traced: Any) -> None:
        if not traced.is_unscaled and self.has_effect:
            if traced.scaler is not self or traced.scaled_losses < traced.recording.backward_passes:
                message = "The gradients are divided by a scale that a loss was not multiplied by."
                traced.recording.report("loss-scale", message, "Call scaler.scale(loss).backward().")
            elif traced.recording.gradients_were_used():
                message = "The gradients have been used, as for clipping, while they were still scaled."
                traced.recording.report("loss-scale", message, "Call scaler.unscale_(optimizer) before that.")
        traced.is_unscaled = True

    def step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        self.unscale_(optimizer)
        if self._max_gradient_norm:
            torch.nn.utils.clip_grad_norm_(_weights_of(optimizer), self._max_gradient_norm)
        if self.overflowed and not current_trace():
            optimizer.was_skipped = True
        else:
            optimizer.step(*args, **kwargs)

    def update(self) -> None:
        if traced := current_trace():
            traced.recording.put_off(self.update)
            return
        if self.dynamic:
            self._rescale()
        self._unscaled, self.overflowed = [], False

    def adjust(self, overflowed: Tensor) -> None:
        """For the `Stepper`. The scale itself changes in `update`, if the step calls that."""
        self.overflowed = bool(overflowed)

    def _rescale(self) -> None:
        counts = self._counts
        counts["steps_since_rescale"] += 1
        counts["overflows_since_rescale"] += self.overflowed
        counts["num_skipped_steps"] += self.overflowed
        if counts["overflows_since_rescale"] / counts["steps_since_rescale"] > self._tolerance:
            factor = 0.5
        elif counts["steps_since_rescale"] > self._steps_per_increase:
            factor = 2.0
        else:
            return
        self.value = (self.value * factor).clamp(self._minimum, self._maximum)
        counts["steps_since_rescale"] = counts["overflows_since_rescale"] = 0

    def get_scale(self) -> Tensor:
        traced = current_trace()
        return traced.recording.live_number(lambda: float(self.value)) if traced else self.value

    def state_dict(self) -> dict[str, Tensor]:
        counts = self._counts if self.dynamic else {}
        return {"loss_scale": self.value, **{name: torch.tensor(number) for name, number in counts.items()}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.dynamic:
            self.value = torch.full_like(self.value, float(state["loss_scale"]))
            self._counts = {name: int(state.get(name, 0)) for name in self._counts}


def _weights_of(optimizer: Optimizer) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def optimizer_step(
    loss: Tensor,
    optimizer: Optimizer,
    grad_scaler: GradScaler,
    max_gradient_norm: float | None = None,
    max_gradient_value: float | None = None,
) -> None:
    """Scale, backward, unscale, clip, step, update the scale and clear the gradients. It steps no scheduler."""
    if max_gradient_norm and max_gradient_value:
        raise RunError("optimizer_step clips by norm or by value, not both. Leave one out.")
    grad_scaler.scale(loss).backward()
    grad_scaler.unscale_(optimizer)
    if max_gradient_norm:
        torch.nn.utils.clip_grad_norm_(_weights_of(optimizer), max_gradient_norm)
    if max_gradient_value:
        torch.nn.utils.clip_grad_value_(_weights_of(optimizer), max_gradient_value)
    grad_scaler.step(optimizer)
    grad_scaler.update()
    optimizer.zero_grad()
