"""The optimizer of a run, shared between its params and its callbacks."""

from torch import Tensor, nn
from torch.optim import Optimizer

from modelzoo.common.pytorch.optim.from_params import Recipe
from modelzoo.common.pytorch.optim.groups import Group, RateGroups, build_optimizer, parameter_groups, start_momentum
from modelzoo.console import log
from modelzoo.device import ClipByValue, Device, LossScaling, Stepper, Update, UpdateTransform
from modelzoo.device.optimizing import with_plain_rates
from modelzoo.errors import RunError

CALLBACKS_OWN = "a callback's "  # starts the stored name of an optimizer that is not the params'


class _ScheduledRate(float):
    """A rate that the params' schedule has set. Any number that a callback makes, even from this one, is another object."""

    def __reduce__(self) -> tuple[type[float], tuple[float]]:
        return float, (float(self),)  # so that a user's own `torch.save` of the optimizer holds a plain number


class Optimization:
    """Builds the optimizer and the `Stepper` that the params ask for, and sets the rates until a callback takes over.

    A group is the callback's from the moment that it sets the group's rate or attaches a torch scheduler, and an
    optimizer that a callback brings is wholly its own.
    """

    def __init__(
        self, device: Device, recipe: Recipe, rate_groups: RateGroups, sparsity: UpdateTransform | None = None
    ) -> None:
        self.device, self.model, self.recipe, self.rate_groups = device, device.model, recipe, rate_groups
        with device.weights.placing():
            self._from_params, self.schedules = build_optimizer(self.model, recipe, rate_groups)
        self._from_params.register_state_dict_post_hook(with_plain_rates)
        self.stepper = _stepper(device, self._from_params, recipe, sparsity)
        self.taken_over: set[int] = set()  # the groups whose rate is a callback's, by index
        self._trainable = self._trainable_weights()
        self.set_rates(0)

    @property
    def optimizer(self) -> Optimizer:
        return self.stepper.optimizer

    @property
    def is_callbacks_own(self) -> bool:
        return self.optimizer is not self._from_params

    @property
    def name(self) -> str:
        """As checkpoints record it."""
        return CALLBACKS_OWN + type(self.optimizer).__name__ if self.is_callbacks_own else self.recipe.name

    def set_rates(self, step: int) -> None:
        """For the update that follows `step` finished ones."""
        groups = self.optimizer.param_groups
        scheduled = {index: group for index, group in enumerate(groups) if index not in self.taken_over}
        for schedule in self.schedules:
            schedule.apply(step, scheduled.values())
        self._last_set = {}
        for index, group in scheduled.items():
            group["lr"] = self._last_set[index] = _ScheduledRate(group["lr"])

    def logged_rate(self, step: int) -> float:
        """A callback's rate if there is one, else that of the first tagged schedule, else the general one's."""
        if self.taken_over:
            return float(self.optimizer.param_groups[min(self.taken_over)].get("lr") or 0)
        general, *tagged = self.schedules
        return (tagged[0] if tagged else general).lr_at(step) * self.recipe.config.learning_rate_scale

    def ends_at_zero(self, step: int, last_step: int) -> bool:
        """Whether the last steps learn nothing. A larger `max_steps` does not stretch a schedule that has ended."""
        last_steps = range(max(step, last_step - 3), last_step)
        rates = [schedule.lr_at(late) for schedule in self.schedules for late in last_steps]
        return len(last_steps) > 1 and not any(rates) and not self.taken_over

    def values_to_log(self, update: Update) -> dict[str, Tensor]:
        config, values = self.recipe.config, {}
        if config.log_summaries and update.gradient_norm is not None:
            values["grad_norm"] = update.gradient_norm
        logs_scale = self.stepper.loss_scale.dynamic if config.log_loss_scale is None else config.log_loss_scale
        if logs_scale and update.loss_scale is not None:
            values["loss_scale"] = update.loss_scale
        return values

    def notice_callbacks(self) -> None:
        """After a hook: find the groups whose rate it has taken over."""
        groups = self.optimizer.param_groups
        taken = {index for index, group in enumerate(groups) if self.is_callbacks_own or self._was_set(index, group)}
        if taken and not self.taken_over:
            log.info(
                "A callback has set the learning rate, so the params' schedule no longer applies to those weights."
            )
        self.taken_over = taken | {index for index in self.taken_over if index < len(groups)}

    def _was_set(self, index: int, group: Group) -> bool:
        # By identity, so that holding the rate at its present value counts. A new group starts with the default.
        ours = self._last_set.get(index, self.optimizer.defaults.get("lr"))
        return group.get("lr") is not ours or "initial_lr" in group  # torch's schedulers add that key

    def adopt_new_weights(self) -> None:
        """Give the optimizer the weights that callbacks have unfrozen or added, unless they have done so themselves."""
        trainable, before = self._trainable_weights(), self._trainable
        self._trainable = trainable
        if trainable <= before:
            return
        optimized = {weight for group in self.optimizer.param_groups for weight in group["params"]}
        new = trainable - before - optimized
        if new and self.is_callbacks_own:
            name = next(name for name, weight in self.model.named_parameters() if weight in new)
            raise RunError(
                f"A callback has made {name} trainable, but the optimizer that a callback brought does not hold it. "
                "Add it with trainer.optimizer.add_param_group."
            )
        with self.stepper.host_access(), self.device.weights.placing():
            for group in parameter_groups(self.model, self.recipe, self.rate_groups) if new else ():
                if weights := [weight for weight in group["params"] if weight in new]:
                    self.optimizer.add_param_group(group | {"params": weights})
            start_momentum(self.optimizer)

    def _trainable_weights(self) -> set[nn.Parameter]:
        return {weight for weight in self.model.parameters() if weight.requires_grad}


def _stepper(device: Device, optimizer: Optimizer, recipe: Recipe, sparsity: UpdateTransform | None) -> Stepper:
    config = recipe.config
    factor = config.loss_scaling_factor
    # Unscaled, most of a vocabulary head's gradient flushes to zero. CSX keeps the hardware's default.
    if device.name == "GPU" and device.mixed_dtype == "float16" and factor == 1:
        log.info("The loss scale is dynamic, since float16 needs one.")
        factor = "dynamic"
    scaling = LossScaling(
        factor=factor,
        initial=config.initial_loss_scale,
        steps_per_increase=config.steps_per_increase,
        minimum=config.min_loss_scale,
        maximum=config.max_loss_scale,
    )
    clipping = ClipByValue(config.max_gradient_value) if config.max_gradient_value else None
    return Stepper(
        device,
        optimizer,
        loss_scaling=scaling,
        max_gradient_norm=config.max_gradient_norm,
        transforms=[transform for transform in (sparsity, clipping) if transform],
        measures_norm=config.log_summaries,
    )
