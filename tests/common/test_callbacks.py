"""The contract of docs/callbacks.md. What a callback does is compared with the same thing done in a plain torch loop."""

import collections
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import Line, agree, fit, needs_gpu, points, serving
from torch import nn
from torch.nn.utils import prune
from torch.testing import assert_close

from modelzoo.common.checkpoints import Checkpoint
from modelzoo.common.run_utils import Callback
from modelzoo.errors import InputError, RunError

STEPS, RATE, MOMENTUM = 6, 0.05, 0.9
POINTS = torch.randn(STEPS, 16, 8, generator=torch.Generator().manual_seed(0))
BATCHES = [(rows, (rows[:, 0] > 0).long()) for rows in POINTS]


class Net(nn.Module):
    """Its first layer starts frozen, and is large enough for the disk store to take."""

    def __init__(self, params=None):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(8, 600), nn.BatchNorm1d(600), nn.Linear(600, 2)
        self.first.requires_grad_(False)
        self.penalty, self.factors, self._gain = 0.0, {"loss": 1.0}, 1.0
        self.register_buffer("mask", torch.ones(600), persistent=False)

    def forward(self, batch):
        hidden = self.norm(self.first(batch[0])).tanh() * self.mask * self._gain
        return (
            self.factors["loss"] * F.cross_entropy(self.last(hidden), batch[1]) + self.penalty * hidden.square().mean()
        )


class At(Callback):
    """Does one thing, once, when so many steps are done."""

    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_train_start(self, trainer):
        if trainer.step == self.step == 0:
            self.action(trainer)

    def on_step_end(self, trainer, loss):
        if trainer.step == self.step:
            self.action(trainer)


class OwnOptimizer(Callback):
    def on_train_start(self, trainer):
        trainer.optimizer = torch.optim.Adam(trainer.model.last.parameters(), lr=0.001)


class TorchScheduler(Callback):
    def on_train_start(self, trainer):
        self.scheduler = torch.optim.lr_scheduler.StepLR(trainer.optimizer, 2, gamma=0.3)

    def on_step_end(self, trainer, loss):
        self.scheduler.step()


class EditGradients(Callback):
    def on_before_update(self, trainer):
        trainer.model.last.weight.grad.mul_(0.5).add_(trainer.model.last.weight.detach())
        trainer.model.norm.weight.grad = None


class GradientHook(Callback):
    def on_train_start(self, trainer):
        trainer.model.last.weight.register_hook(lambda gradient: gradient / (trainer.step + 2))


class Anneal(Callback):
    def on_step_end(self, trainer, loss):
        trainer.model.penalty = 0.2 * trainer.step


class Prune(Callback):
    def on_train_start(self, trainer):
        prune.l1_unstructured(trainer.model.last, "weight", 0.5)


def set_rate(trainer):
    for group in trainer.optimizer.param_groups:
        group["lr"] = 0.01


def unfreeze_and_add(trainer):
    trainer.model.first.requires_grad_(True)
    trainer.optimizer.add_param_group({"params": list(trainer.model.first.parameters()), "lr": 0.2})


CALLBACKS = {
    "rate": lambda: At(2, set_rate),
    "rate at the start": lambda: At(0, set_rate),
    "freeze": lambda: At(2, lambda trainer: trainer.model.last.requires_grad_(False)),
    "unfreeze": lambda: At(2, lambda trainer: trainer.model.first.requires_grad_(True)),
    "unfreeze and add": lambda: At(2, unfreeze_and_add),
    "weights": lambda: At(2, lambda trainer: trainer.model.last.weight.data.zero_()),
    "mode": lambda: At(2, lambda trainer: trainer.model.norm.eval()),
    "attribute": lambda: At(2, lambda trainer: setattr(trainer.model, "penalty", 1.0)),
    "entry of a dict": lambda: At(2, lambda trainer: trainer.model.factors.update(loss=0.5)),
    "private attribute": lambda: At(2, lambda trainer: setattr(trainer.model, "_gain", 0.3)),
    "unsaved buffer": lambda: At(2, lambda trainer: trainer.model.mask[:300].zero_()),
    "attribute at every step": Anneal,
    "gradients": EditGradients,
    "gradient hook": GradientHook,
    "prune": Prune,
    "own optimizer": OwnOptimizer,
    "torch scheduler": TorchScheduler,
}


class PlainLoop:
    """What a user would write without the harness."""

    def __init__(self, callback, holds_frozen=True):
        torch.manual_seed(1)
        self.model, self.step, self.losses = Net(), 0, []
        weights = [weight for weight in self.model.parameters() if weight.requires_grad or holds_frozen]
        self.optimizer = torch.optim.SGD(weights, RATE, MOMENTUM)
        callback.on_train_start(self)
        for batch in BATCHES:
            loss = self.model(batch)
            loss.backward()
            callback.on_before_update(self)
            self.optimizer.step()
            self.model.zero_grad()
            self.step += 1
            self.losses.append(loss.item())
            callback.on_step_end(self, loss)


def plain_loop(name):
    return PlainLoop(CALLBACKS[name]() if name else Callback(), holds_frozen=name != "unfreeze and add")


def train(*callbacks, overrides=(), **flags):
    flags = {"max_steps": STEPS, "mode": "train"} | flags
    settings = [f"optimizer.learning_rate={RATE}", f"optimizer.momentum={MOMENTUM}", *overrides]
    return fit(Net, lambda params: BATCHES, *settings, evaluate=lambda params: BATCHES, callbacks=callbacks, **flags)


@pytest.fixture(scope="module")
def address():
    with serving() as (_, address):
        yield address


@pytest.fixture(params=["CPU", pytest.param("GPU", marks=needs_gpu), "CSX", "disk store", "server"])
def where(request):
    if request.param == "server":
        return {"target_device": "CSX", "cs_ip": request.getfixturevalue("address")}
    if request.param == "disk store":
        return {"target_device": "CSX", "weight_store": "store"}
    return {"target_device": request.param, "allow_tf32": False}


@pytest.mark.parametrize("name", CALLBACKS)
def test_a_change_takes_effect_and_survives_a_resume(name, where, capsys):
    expected = plain_loop(name)
    assert expected.losses != pytest.approx(plain_loop(None).losses, rel=1e-4)
    whole = train(CALLBACKS[name](), **where)
    assert whole.losses == pytest.approx(expected.losses, rel=1e-4)
    assert_close(whole.model.state_dict(), expected.model.state_dict(), rtol=1e-3, atol=1e-5, check_device=False)
    assert all(weight.grad is None for weight in whole.model.parameters())

    for steps in (1, 3, STEPS):
        resumed = train(CALLBACKS[name](), max_steps=steps, model_dir="pieces", **where)
    assert resumed.losses == whole.losses
    assert "lost" not in capsys.readouterr().out


def test_the_logged_rate_is_the_callbacks(capsys):
    assert [record["lr"] for record in train(At(2, set_rate)).history] == [RATE, RATE, 0.01, 0.01, 0.01, 0.01]
    assert capsys.readouterr().out.count("A callback has set the learning rate") == 1


def test_a_new_group_without_a_rate_follows_the_schedule():
    def add(trainer):
        trainer.model.first.requires_grad_(True)
        trainer.optimizer.add_param_group({"params": list(trainer.model.first.parameters())})

    schedule = ["optimizer.learning_rate={scheduler: Multiplicative, initial_learning_rate: 0.08, coefficient: 0.5}"]
    agree(train(At(2, add), overrides=schedule).losses, train(CALLBACKS["unfreeze"](), overrides=schedule).losses)


def test_a_callback_reads_current_weights(where):
    class Watching(Callback):
        def on_train_start(self, trainer):
            self.weight, self.sums = trainer.model.last.weight, []

        def on_step_end(self, trainer, loss):
            self.sums.append(self.weight.abs().sum().item())

    train(watching := Watching(), **where)
    PlainLoop(expected := Watching())
    agree(watching.sums, expected.sums)


def test_what_cannot_take_effect_stops_the_run():
    with pytest.raises(RunError, match=r"made first\.weight trainable.*add_param_group"):
        train(OwnOptimizer(), CALLBACKS["unfreeze"]())
    with pytest.raises(InputError, match=r"cannot replace trainer\.model"):
        train(At(2, lambda trainer: setattr(trainer, "model", Net())))


def test_what_a_resume_cannot_restore_is_said(capsys):
    late_optimizer = At(2, OwnOptimizer().on_train_start)
    train(late_optimizer, max_steps=3, model_dir="optimizer")
    with pytest.raises(InputError, match=r"trained with a callback's Adam.*in on_train_start"):
        train(late_optimizer, model_dir="optimizer")

    for steps in (3, STEPS):
        train(At(2, GradientHook().on_train_start), max_steps=steps, model_dir="hook")
    assert "are lost: gradient hooks of last.weight" in capsys.readouterr().out

    train(At(2, set_rate), max_steps=3, model_dir="gone")
    assert train(model_dir="gone").history[-1]["lr"] == RATE
    assert "earlier callbacks are gone" in capsys.readouterr().out


def test_weights_that_only_a_callback_makes_are_asked_for_by_name():
    train(At(2, Prune().on_train_start), max_steps=3, model_dir="run")
    with pytest.raises(InputError, match=r"last\.weight_mask.*same change in on_train_start"):
        train(At(2, Prune().on_train_start), model_dir="run")
    with pytest.raises(InputError, match="same change in model_fn"):
        train(model_dir="run", mode="eval")


def test_evaluating_says_that_a_callbacks_attributes_are_not_applied(capsys):
    for name, warns in (("unfreeze and add", False), ("attribute", True)):
        train(CALLBACKS[name](), model_dir=name)
        train(model_dir=name, mode="eval")
        out = capsys.readouterr().out
        assert ("had changed" in out) == warns
    assert "had changed penalty of the model" in out


class Recent(Callback):
    def __init__(self, losses):
        self.losses = losses

    def state_dict(self):
        return {"losses": self.losses}


def test_state_that_cannot_be_saved_is_refused_before_the_first_step():
    with pytest.raises(InputError, match="callback Recent: A deque cannot be saved"):
        train(Recent(collections.deque()), model_dir="run")
    assert not Path("run/metrics.jsonl").exists()


def test_state_that_turns_unsavable_costs_no_training():
    recent = Recent([])
    with pytest.raises(InputError, match="A deque cannot be saved"):
        train(recent, At(2, lambda trainer: setattr(recent, "losses", collections.deque())), model_dir="late")
    del recent.losses
    with pytest.raises(AttributeError, match="losses"):
        train(recent, model_dir="broken")
    assert Checkpoint("late/checkpoint_6.mdl").step == Checkpoint("broken/checkpoint_6.mdl").step == STEPS


def test_what_on_checkpoint_changes_survives_a_resume(where):
    class Shrinking(Callback):
        def on_checkpoint(self, trainer, path):
            trainer.model.last.weight.data.mul_(0.5)
            trainer.optimizer.param_groups[0]["lr"] *= 0.1

    def losses(**flags):
        return train(Shrinking(), checkpoint_steps=2, **where, **flags).losses

    losses(max_steps=4, model_dir="pieces")
    assert losses(model_dir="pieces") == losses()


def test_a_checkpoint_that_its_hook_only_reads_is_written_once():
    class Noting(Callback):
        def on_checkpoint(self, trainer, path):
            files.append(path.stat().st_ino)

    files = []
    assert [train(Noting()).checkpoint.stat().st_ino] == files


def test_holding_the_rate_where_it_is_counts_as_setting_it():
    def hold(trainer):
        for group in trainer.optimizer.param_groups:
            group["lr"] = float(group["lr"])

    schedule = ["optimizer.learning_rate={scheduler: Multiplicative, initial_learning_rate: 0.08, coefficient: 0.5}"]
    assert [record["lr"] for record in train(At(2, hold), overrides=schedule).history] == [0.08, *[0.04] * 5]


def test_a_hook_that_reads_the_step_is_refused_on_the_emulator():
    def add_hook(trainer):
        trainer.model.last.register_forward_hook(lambda module, inputs, output: output * trainer.step)

    with pytest.raises(RunError, match=r"reads trainer\.step"):
        train(At(0, add_hook), target_device="CSX")


class Seen(Callback):
    def __init__(self, dies_at=None):
        self.steps, self.calls, self.dies_at = [], 0, dies_at

    def on_eval_end(self, trainer, metrics):
        if trainer.step == self.dies_at:
            raise MemoryError
        self.steps.append(trainer.step)
        self.calls += 1
        trainer.model.last.weight.data.mul_(0.9)

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


EVALUATING = {"mode": "train_and_eval", "eval_frequency": 2, "checkpoint_steps": 2}


def without_rates(history):
    return [{name: value for name, value in record.items() if name != "samples_per_sec"} for record in history]


def test_a_resume_sees_every_evaluation_once(where):
    whole = train(Seen(), **EVALUATING, **where)
    train(first := Seen(), max_steps=4, model_dir="run", **EVALUATING, **where)
    resumed = train(second := Seen(), model_dir="run", **EVALUATING, **where)
    assert second.steps == [2, 4, 6] and (first.calls, second.calls) == (2, 1)
    assert without_rates(resumed.history) == without_rates(whole.history)


@pytest.mark.parametrize("step", [4, STEPS])
def test_a_death_between_an_evaluation_and_its_callbacks_loses_nothing(step):
    with pytest.raises(MemoryError):
        train(Seen(dies_at=step), model_dir="run", **EVALUATING)
    resumed = train(seen := Seen(), model_dir="run", **EVALUATING)
    assert seen.steps == [2, 4, 6]
    assert without_rates(resumed.history) == without_rates(train(Seen(), **EVALUATING).history)


def test_state_goes_to_its_own_callback_when_another_is_added():
    train(Seen(), max_steps=4, model_dir="run", **EVALUATING)
    train(Anneal(), seen := Seen(), model_dir="run", **EVALUATING)
    assert seen.steps == [2, 4, 6]


def test_draws_in_on_train_start_do_not_shift_a_resumed_run():
    class Drawing(Callback):
        def on_train_start(self, trainer):
            torch.rand(3)

    def losses(steps, folder):
        return fit(Line, points, "model.dropout=0.5", callbacks=[Drawing()], max_steps=steps, model_dir=folder).losses

    losses(3, "pieces")
    assert losses(8, "pieces") == losses(8, "whole")
