"""A small model, changes to make to it, and two loops that must agree on them: plain torch's, and a `Stepper`'s.

Run under torchrun, this file checks the changes on DDP and FSDP.
"""

import sys
from contextlib import closing
from dataclasses import dataclass
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import nn

from modelzoo.device import DeviceOptions, Site, Stepper, UpdateTransform, open_device, register_transform
from modelzoo.errors import RunError

STEPS = 5
SETTINGS = {"gain": 1.0}
BATCHES = torch.randn(STEPS, 2, 8, 32, generator=torch.Generator().manual_seed(0))  # two micro-batches in each step


class Net(nn.Module):
    shift = 0.0

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        Net.shift, SETTINGS["gain"] = 0.0, 1.0
        self.frozen = nn.Linear(32, 32).requires_grad_(False)
        self.a, self.twin, self.b = nn.Linear(32, 32), nn.Linear(32, 32), nn.Linear(32, 2)
        self.norm = nn.BatchNorm1d(32)
        self.register_buffer("temperature", torch.ones(()))
        self.beta = 0.0
        self.config = SimpleNamespace(scales=[{"hidden": 1.0}], activations=[torch.tanh, lambda x: x * x.sigmoid()])
        self.activation = self.config.activations[1]

    def forward(self, x):
        hidden = self.norm(self.twin(self.activation(self.a(self.frozen(x)))).tanh())
        hidden = hidden * self.config.scales[0]["hidden"] + self.shift
        loss = F.cross_entropy(self.b(hidden) / self.temperature, (x[:, 0] > 0).long())
        return SETTINGS["gain"] * loss + self.beta * hidden.abs().mean()


def loss_of(model, x):
    """Every rank sees the same batch, so each gives its share of the gradient."""
    loss = model(x)
    if torch.distributed.is_initialized():
        return loss.detach() + (loss - loss.detach()) / torch.distributed.get_world_size()
    return loss


def sgd(model):
    return torch.optim.SGD([weight for weight in model.parameters() if weight.requires_grad], 0.05, momentum=0.9)


class Normalised(torch.optim.Optimizer):
    """It would be wrong if it were stepped one weight at a time."""

    def __init__(self, weights):
        super().__init__(weights, {"lr": 0.1})
        self.calls = 0

    @torch.no_grad()
    def step(self, closure=None):
        self.calls += 1
        weights = [weight for weight in self.param_groups[0]["params"] if weight.grad is not None]
        norm = torch.nn.utils.get_total_norm([weight.grad for weight in weights])
        for weight in weights:
            weight -= 0.1 * weight.grad / norm / self.calls


@register_transform
@dataclass(frozen=True)
class Average(UpdateTransform):
    """Smooths each gradient, and shrinks each weight by less at every step."""

    name = "average"
    decay: float

    def before_step(self, site):
        weight, gradient, state = site.weight, site.gradient, site.state
        if not state:
            state |= {"mean": torch.zeros_like(weight), "steps": 0}
        gradient.copy_(state["mean"].lerp_(gradient, 1 - self.decay))

    def after_step(self, site):
        site.state["steps"] += 1
        if site.name.endswith("weight"):
            site.weight.mul_(1 - 0.1 / (site.step + 1))


def unfreeze(model, loop):
    model.frozen.requires_grad_(True)
    loop.optimizer.add_param_group({"params": list(model.frozen.parameters()), "lr": 0.2})


def replace_module(model, loop):
    torch.manual_seed(1)
    model.b = nn.Sequential(nn.Linear(32, 64), nn.Linear(64, 2))
    loop.optimizer.add_param_group({"params": list(model.b.parameters())})


def wrap_module(model, loop):
    model.a = nn.Sequential(model.a, nn.Tanh())


def own_optimizer(make):
    return lambda model, loop: setattr(loop, "optimizer", make(model.parameters()))


def schedule(model, loop):
    loop.scheduler = torch.optim.lr_scheduler.ExponentialLR(loop.optimizer, 0.5)


def preset_gradient(model, loop):
    model.b.weight.grad = torch.ones_like(model.b.weight)


def post_accumulate(model, loop):
    def halve(weight):
        weight.grad.mul_(0.5)

    model.b.weight.register_post_accumulate_grad_hook(halve)


def recording_hook(model, loop):
    seen = []
    model.a.register_forward_hook(lambda module, args, output: seen.append(output.detach()))


def outside_weight(model, loop):
    gain = nn.Parameter(torch.ones(1))
    model.b.register_forward_hook(lambda module, args, output: output * gain)
    loop.optimizer.add_param_group({"params": [gain]})


def step_hook(model, loop):
    def shrink(*_):
        model.b.weight.data.mul_(0.5)

    loop.optimizer.register_step_post_hook(shrink)


CHANGES = {
    "nothing": lambda model, loop: None,
    "weight": lambda model, loop: model.a.weight.data.mul_(0.5),
    "weight's data": lambda model, loop: setattr(model.a.weight, "data", model.a.weight.data * 0.5),
    "buffer": lambda model, loop: model.temperature.data.fill_(2),
    "new buffer": lambda model, loop: setattr(model, "temperature", torch.tensor(3.0)),
    "optimizer state": lambda model, loop: loop.optimizer.state[model.a.weight]["momentum_buffer"].data.neg_(),
    "cleared state": lambda model, loop: loop.optimizer.state.clear(),
    "learning rate": lambda model, loop: loop.optimizer.param_groups[0].update(lr=0.5),
    "freeze": lambda model, loop: model.a.requires_grad_(False),
    "unfreeze": unfreeze,
    "replace module": replace_module,
    "wrap module": wrap_module,
    "tie": lambda model, loop: setattr(model.twin, "weight", model.a.weight),
    "mode": lambda model, loop: model.norm.eval(),
    "attribute": lambda model, loop: setattr(model, "beta", 1.0),
    "nested attribute": lambda model, loop: model.config.scales[0].update(hidden=2.0),
    "function attribute": lambda model, loop: setattr(model, "activation", model.config.activations[0]),
    "class attribute": lambda model, loop: setattr(Net, "shift", 1.0),
    "global": lambda model, loop: SETTINGS.update(gain=2.0),
    "module hook": lambda model, loop: model.a.register_forward_hook(lambda module, args, output: output * 2),
    "backward hook": lambda model, loop: model.b.register_full_backward_hook(lambda _, given, out: (given[0] * 2,)),
    "gradient hook": lambda model, loop: model.b.weight.register_hook(lambda g: g / float(g.abs().max())),
    "preset gradient": preset_gradient,
    "torch optimizer": own_optimizer(lambda weights: torch.optim.AdamW(weights, 0.01, eps=1e-3)),
    "own optimizer": own_optimizer(Normalised),
    "scheduler": schedule,
    "step hook": step_hook,
    "post-accumulate hook": post_accumulate,
    "recording hook": recording_hook,
    "outside weight": outside_weight,
}


def edit_gradients(model):
    model.a.weight.grad.mul_(3).add_(model.a.weight.detach())
    model.b.weight.grad = model.b.weight.grad.sign()
    model.b.bias.grad = None


def plain_loop(change, at=2, edit=None, limit=None, transform=None):
    """The losses, one of evaluation among them, and the model's last state."""
    model, losses, states = Net(), [], {}
    loop = SimpleNamespace(optimizer=sgd(model), scheduler=None)
    for number, batches in enumerate(BATCHES):
        if number == at:
            change(model, loop)
            with torch.no_grad():
                losses.append(model(batches[0]))
        for batch in batches:
            losses.append(model(batch))
            losses[-1].backward()
        if edit:
            edit(model)
        optimized = [weight for group in loop.optimizer.param_groups for weight in group["params"]]
        nn.utils.clip_grad_norm_(list(dict.fromkeys([*model.parameters(), *optimized])), 2.0)
        if limit:
            nn.utils.clip_grad_value_(model.parameters(), limit)
        trained = {name: one for name, one in model.named_parameters() if transform and one.grad is not None}
        with torch.no_grad():
            sites = [Site(name, weight, states.setdefault(name, {}), {}, number) for name, weight in trained.items()]
            for site in sites:
                transform.before_step(site)
            loop.optimizer.step()
            for site in sites:
                transform.after_step(site)
        model.zero_grad()
        loop.optimizer.zero_grad()
        if loop.scheduler:
            loop.scheduler.step()
    return torch.stack(losses).detach(), model.state_dict()


def stepper_loop(device, change, at=2, edit=None, **options):
    model, losses = device.build(Net), []
    stepper = Stepper(device, sgd(model), max_gradient_norm=2.0, **options)
    stepper.scheduler = None
    for number, batches in enumerate(BATCHES):
        if number == at:
            with stepper.host_access():
                change(model, stepper)
        if number == 0:
            stepper.start()
        if number == at:
            losses.append(device.infer(loss_of, (batches[0],)))
        losses += [stepper.accumulate(loss_of, (batch,), last=bool(index)) for index, batch in enumerate(batches)]
        stepper.update(edit and (lambda: edit(model)))
        assert all(weight.grad is None for weight in model.parameters())
        if stepper.scheduler:
            stepper.scheduler.step()
    device.sync()
    return torch.stack(losses), {name: device.weights.read(value) for name, value in model.state_dict().items()}


def check_on_ranks(strategy):
    refused = {"outside weight"}
    if strategy == "fsdp":
        refused |= {"weight's data", "replace module", "wrap module", "tie", "gradient hook"}
    # These act on one rank's gradient before the all-reduce, so their results depend on the number of ranks.
    names = [name for name in CHANGES if name not in ("gradient hook", "post-accumulate hook") or name in refused]
    cases = [(name, {}, {}) for name in names]
    cases.append(("nothing", {"edit": edit_gradients}, {"edit": edit_gradients}))
    cases.append(("nothing", {"transforms": [Average(0.5)]}, {"transform": Average(0.5)}))
    options = DeviceOptions(distributed_strategy=strategy, scratch_dir=".")
    with closing(open_device("CPU", options)):  # it keeps the process group alive for the others
        for name, ours, theirs in cases:
            with closing(open_device("CPU", options)) as device:
                try:
                    result = stepper_loop(device, CHANGES[name], **ours)
                except RunError as error:
                    assert name in refused, f"{name}: {error}"
                    continue
            assert name not in refused, name
            torch.testing.assert_close(
                result, plain_loop(CHANGES[name], **theirs), msg=lambda text, case=(name, ours): f"{case}: {text}"
            )


if __name__ == "__main__":
    check_on_ranks(sys.argv[1])
