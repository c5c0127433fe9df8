"""One training update, the same on every device: sum gradients, unscale, clip, transform, and step the optimizer."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from modelzoo.device.base import Device
from modelzoo.device.host import Inputs, Step
from modelzoo.device.loss_scale import LossScale, LossScaling
from modelzoo.device.optimizing import check_steppable
from modelzoo.device.torch_internals import mark_stepped
from modelzoo.device.transforms import TransformChain, UpdateTransform
from modelzoo.errors import RunError


class Update(NamedTuple):
    """What an update measured. Reading either tensor makes the host wait for a GPU."""

    gradient_norm: Tensor | None  # unscaled, before clipping; None if nothing needed it
    loss_scale: Tensor | None  # the one that this update's gradients were multiplied by


class Stepper:
    """Trains the model that a device holds. It knows nothing of params or folders, so any loop can drive it.

        stepper = Stepper(device, torch.optim.AdamW(model.parameters()), max_gradient_norm=1.0)
        stepper.start()
        for batch in loader:
            loss = stepper.accumulate(step, (batch,))
            stepper.update()

    `step(model, *inputs)` returns the loss. Pass the same function each time, since the emulator compiles each one.
    The learning rate and the other settings of the optimizer's groups may be set at any time. Read or change anything
    else inside `host_access`. `loss_scale` and `transforms` each have a `state_dict` for checkpoints.
    """

    def __init__(
        self,
        device: Device,
        optimizer: Optimizer,
        *,
        loss_scaling: LossScaling = LossScaling(),  # noqa: B008 (it is frozen)
        max_gradient_norm: float | None = None,
        transforms: Sequence[UpdateTransform] = (),
        measures_norm: bool = False,
    ) -> None:
        check_steppable(optimizer)
        self.device = device
        self.loss_scale = LossScale(loss_scaling, device)
        self.max_gradient_norm = max_gradient_norm
        self.transforms = TransformChain(transforms, self._place)
        self.measures_norm = measures_norm
        self._optimizer = optimizer
        self._started = False

    @property
    def optimizer(self) -> Optimizer:
        """Assign to this to go on with another optimizer."""
        return self._optimizer

    @optimizer.setter
    def optimizer(self, optimizer: Optimizer) -> None:
        check_steppable(optimizer)
        with self.host_access():
            self._optimizer = optimizer
            if self._started:
                self.device.optimizer = optimizer

    def start(self, host_access_follows: bool = False) -> None:
        """Call this once the weights and the optimizer's state are loaded, before the first step.

        If a `host_access` that may still set the weights follows, the transforms are prepared only at its end.
        """
        if not host_access_follows:
            self._prepare_transforms()
        self.device.start(self._optimizer, self.transforms)
        self._started = True

    def accumulate(self, step: Step, inputs: Inputs, last: bool = True) -> Tensor:
        """Add the step's gradients to the sum, and return its loss. `last` is false if more follow before `update`."""
        if not self._started:
            raise RunError("The stepper has not been started. Call start() before the first step.")
        return self.device.train(step, inputs, self.loss_scale.value, last)

    def update(self, edit_gradients: Callable[[], None] | None = None) -> Update:
        """Apply the summed gradients and clear them. A dynamic loss scale skips the update if they overflowed.

        `edit_gradients` is called before clipping, inside `host_access`, with each weight's unscaled gradient in
        `.grad`. Whatever it leaves there is clipped and applied. It is not called for an update that is skipped.
        """
        device = self.device
        scale = divisor = self.loss_scale.value
        norm = overflowed = None
        if self.loss_scale.dynamic:
            norm = self._gradient_norm(divisor)
            overflowed = ~norm.isfinite()
            self.loss_scale.adjust(overflowed)

        if edit_gradients is not None and not overflowed:
            device.updater.expose_gradients(divisor)
            with self.host_access():
                self._transform_for_host()
                edit_gradients()
            norm = divisor = overflowed = None

        if norm is None and (self.max_gradient_norm or self.measures_norm):
            norm = self._gradient_norm(divisor)
        if norm is not None and self.max_gradient_norm:  # clipping and unscaling are one division
            excess = ((norm + 1e-6) / self.max_gradient_norm).clamp(min=1)
            divisor = excess if divisor is None else excess * divisor

        device.updater.apply(divisor, skip=overflowed)
        mark_stepped(self._optimizer)
        if self.transforms and not overflowed:
            self.transforms.steps += 1
        if device.in_host_access:
            device.sync()
        return Update(norm, scale)

    @contextmanager
    def host_access(self) -> Iterator[None]:
        """Inside, the model, the optimizer and the transforms' state are up to date on the host, and may be changed.

        A change takes effect at the next step or evaluation as it would on the CPU, or else raises `RunError`. That
        holds for weights, buffers and optimizer state, `requires_grad`, modules, their modes, attributes and hooks.
        Every rank must make the same changes. The block may be nested, and entered before `start`.

        Sparse weights are masked again afterwards, and a CPU or GPU has no other cost. The emulator looks the model
        over, and captures its steps again if they could differ. From a server, the first block after a step fetches
        all the weights and optimizer state.
        """
        is_outermost = not self.device.in_host_access
        with self.device.host_access():
            yield
            if is_outermost and self._started:
                self._prepare_transforms()

    def _transform_for_host(self) -> None:
        for name, weight in self.device.model.named_parameters() if self.transforms else ():
            if weight.grad is not None:
                weight.grad = self.transforms.gradient_for_host(name, weight, weight.grad, self._optimizer)

    def _prepare_transforms(self) -> None:
        if self.transforms:
            weights = dict(self.device.model.named_parameters())
            self.transforms.prepare(weights, self._optimizer, self.device.weights.put_away)

    def _gradient_norm(self, divisor: Tensor | None) -> Tensor:
        norm = self.device.updater.gradient_norm()
        return norm if divisor is None else norm / divisor

    def _place(self, value: Tensor, weight_name: str) -> Tensor:
        return self.device.weights.place(value, self.device.model.get_parameter(weight_name))
