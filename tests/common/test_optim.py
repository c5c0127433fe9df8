"""Optimizers and schedules against torch.optim, transformers and the Cerebras Model Zoo's numbers."""

import json
import math

import pytest
import torch
from helpers import SHARED, Line, agree, fit, needs_shared, points
from torch import nn
from torch.testing import assert_close

from modelzoo.common.params.problems import Problems
from modelzoo.common.pytorch import optim
from modelzoo.common.pytorch.optim import lr_scheduler
from modelzoo.common.pytorch.optim.from_params import FILE_DEFAULTS, OPTIMIZERS, read_optimizer, read_schedule
from modelzoo.common.pytorch.optim.groups import build_optimizer, table_weights
from modelzoo.device.kernels import choice


def golden(name):
    return json.loads((SHARED / f"compat/golden/{name}.json").read_text())


def trajectory(data, kind, arguments):
    weights = {name: torch.tensor(values, requires_grad=True) for name, values in data["initial_params"].items()}
    optimizer, steps = kind(weights.values(), **arguments), []
    for gradients in data["gradients"]:
        for name, weight in weights.items():
            weight.grad = torch.tensor(gradients[name])
        optimizer.step()
        steps.append({name: weight.detach().clone() for name, weight in weights.items()})
    return steps


def sgd_with_dampening(weight, grad, state, step, args):
    velocity = state["velocity"] = (
        grad if step == 1 else args["momentum"] * state["velocity"] + (1 - args["dampening"]) * grad
    )
    return weight - args["lr"] * velocity


def moments(grad, state, step, args):
    """Adam's running mean, and its denominator with the bias corrected."""
    beta1, beta2 = args["betas"]
    state["mean"] = beta1 * state.get("mean", 0) + (1 - beta1) * grad
    square = state["square"] = beta2 * state.get("square", 0) + (1 - beta2) * grad**2
    if args.get("amsgrad"):
        square = state["largest"] = torch.maximum(state.get("largest", square), square)
    return state["mean"], (square / (1 - beta2**step)).sqrt() + args["eps"]


def adam(weight, grad, state, step, args):
    mean, denominator = moments(grad + args["weight_decay"] * weight, state, step, args)
    return weight - args["lr"] * mean / (1 - args["betas"][0] ** step) / denominator


def adamw(weight, grad, state, step, args):
    return adam(weight * (1 - args["lr"] * args["weight_decay"]), grad, state, step, args | {"weight_decay": 0})


def nadam(weight, grad, state, step, args):
    grad = grad + args["weight_decay"] * weight
    mean, denominator = moments(grad, state, step, args)
    now, ahead = (args["betas"][0] * (1 - 0.5 * 0.96 ** (t * args["momentum_decay"])) for t in (step, step + 1))
    product = state["product"] = state.get("product", 1) * now
    direction = ahead * mean / (1 - product * ahead) + (1 - now) * grad / (1 - product)
    return weight - args["lr"] * direction / denominator


# Where the Cerebras Model Zoo departs from the published update (docs/differences.md), we follow the update.
UPDATES = {"SGD": sgd_with_dampening, "Adam": adam, "AdamW": adamw, "NAdam": nadam}


def written_out(data, update, args):
    """As `trajectory`, but by one of the formulas above, in float64."""
    weights = {name: torch.tensor(values, dtype=torch.float64) for name, values in data["initial_params"].items()}
    states, steps = {name: {} for name in weights}, []
    for step, gradients in enumerate(data["gradients"], 1):
        for name, weight in weights.items():
            weights[name] = update(weight, torch.tensor(gradients[name], dtype=torch.float64), states[name], step, args)
        steps.append({name: weight.float() for name, weight in weights.items()})
    return steps


@needs_shared
def test_golden_optimizers():
    data = golden("optimizers")
    cases = [case for case in data["cases"] if "error" not in case]
    assert len(cases) == 40
    for case in cases:
        name, arguments = case["optimizer"], case["args"]
        with_defaults = FILE_DEFAULTS.get(name, {}) | {"lr": case["args_with_defaults"]["lr"]} | arguments
        ours = trajectory(data, OPTIMIZERS[name], with_defaults)
        departs = (
            name in ("Adam", "AdamW", "NAdam") and arguments.get("correct_bias", True)
        ) or "dampening" in arguments
        expected = [{key: torch.tensor(values) for key, values in step.items()} for step in case["params_after_step"]]
        expected = written_out(data, UPDATES[name], case["args_with_defaults"]) if departs else expected
        assert_close(
            ours, expected, rtol=0, atol=5e-6, msg=lambda text, case=case: f"{case['optimizer']} {case['args']}: {text}"
        )


@pytest.mark.parametrize(
    "arguments",
    [
        {"lr": 0.05, "beta1": 0.9, "weight_decay": 0.1},
        {"lr": 0.05, "clip_threshold": 0.5},
        {"relative_step": True, "warmup_init": True},
    ],
)
def test_t5_adafactor_against_transformers(arguments):
    from transformers.optimization import Adafactor

    def random():
        return {"matrix": torch.randn(2, 3, 4).tolist(), "vector": torch.randn(5).tolist()}

    data = {"initial_params": random(), "gradients": [random() for _ in range(6)]}
    assert_close(
        trajectory(data, optim.T5Adafactor, arguments),
        trajectory(data, Adafactor, {"relative_step": False} | arguments),
    )


def test_python_names_are_torchs_own():
    assert all(
        getattr(optim, name) is getattr(torch.optim, name)
        for name in optim.__all__
        if name != "AdamW" and hasattr(torch.optim, name) and name != "lr_scheduler"
    )
    weights, calls = [torch.ones(1, requires_grad=True)], []
    assert optim.AdamW(weights).defaults == torch.optim.AdamW(weights).defaults | {"correct_bias": True}
    (optimizer := optim.AdamW(weights)).register_step_post_hook(lambda *args: calls.append(1))
    optimizer.step()
    assert calls == [1]


def schedule(case, optimizer):
    arguments = dict(case["args"])
    if "schedulers" in arguments:
        arguments["schedulers"] = [schedule(inner, optimizer) for inner in arguments["schedulers"]]
    if "scheduler" in arguments:
        arguments["scheduler"] = schedule(arguments["scheduler"], optimizer)
    return getattr(lr_scheduler, case["scheduler"])(
        *([] if "Chained" in case["scheduler"] else [optimizer]), **arguments
    )


def rates(make, steps=31, **group):
    optimizer = torch.optim.SGD([{"params": [torch.zeros(1)], **group}], lr=0.1)
    scheduler, seen = make(optimizer), []
    for _ in range(steps):
        seen.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    return seen


@needs_shared
def test_golden_schedules():
    cases = [
        case for case in golden("lr_schedulers")["cases"] if "error" not in case and case["scheduler"] != "LambdaLR"
    ]
    assert len(cases) == 29
    for case in cases:
        right = 8 if "T_0" in case["args"] or case["args"].get("cycle") else 31  # upstream's first period is right
        ours = rates(lambda optimizer, case=case: schedule(case, optimizer), **case.get("param_group", {}))
        assert ours[:right] == pytest.approx(case["lr"][:right], rel=1e-4, abs=1e-8), case["scheduler"]


@pytest.mark.parametrize("growth", [1, 2])
def test_warm_restarts_match_torch(growth):
    theirs = rates(lambda optimizer: torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 4, growth, 0.01))
    assert rates(
        lambda optimizer: lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 0.1, 4, growth, 0.01)
    ) == pytest.approx(theirs)


def test_cycle_and_lambda():
    cycling = lr_scheduler.LinearLR(None, 1.0, 0.0, 4, cycle=True)
    assert [cycling.lr_at(step) for step in (0, 4, 5, 8, 9)] == pytest.approx([1, 0, 3 / 8, 0, 3 / 12])
    assert rates(lambda optimizer: lr_scheduler.LambdaLR(optimizer, 2.0, math.sqrt), 3) == pytest.approx([0, 2, 8**0.5])


def test_a_legacy_list_of_schedules():
    warm = {
        "scheduler": "linear",
        "initial_learning_rate": 0,
        "end_learning_rate": "1e-2",
        "steps": 10,
        "decay_steps": 99,
    }
    rest = {"scheduler": "PiecewiseConstant", "values": [0.01, 0.001], "boundaries": [5]}
    made = read_schedule([warm, rest], ("optimizer",), problems := Problems())
    assert [made.lr_at(step) for step in (0, 5, 10, 15)] == pytest.approx([0, 0.005, 0.01, 0.001])
    assert problems.no_effect == ["optimizer.0.decay_steps"]


def test_groups_for_decay_factors_and_tags():
    model = nn.ModuleDict({"table": nn.Embedding(3, 2), "dense": nn.Linear(2, 2), "norm": nn.RMSNorm(2)})
    section = {
        "optimizer_type": "adamw",
        "learning_rate": 0.1,
        "weight_decay": 0.3,
        "adjust_learning_rate": {"dense.weight": 0.5},
    }
    section["params"] = [{"params": "table*", "tag": "slow"}]
    section["tagged_schedulers"] = [{"scheduler": "Constant", "learning_rate": 0.001, "param_group_tags": "slow"}]
    optimizer, _ = build_optimizer(model, read_optimizer(section, Problems()))
    groups = {
        weight: (group["lr"], group["weight_decay"]) for group in optimizer.param_groups for weight in group["params"]
    }
    assert [groups[weight] for weight in model.parameters()] == [(0.001, 0.3), (0.05, 0.3), (0.1, 0), (0.1, 0)]
    assert optimizer.defaults["fused"] and optimizer.defaults["eps"] == 1e-6


@pytest.mark.parametrize("name", [*OPTIMIZERS, "AdamW optimizer.correct_bias=false"])
def test_every_optimizer_resumes_exactly_and_runs_on_the_emulator(name):
    settings = f"optimizer.max_gradient_norm=1 optimizer.optimizer_type={name}".split()
    whole = fit(Line, points, *settings)
    fit(Line, points, *settings, model_dir="halves", max_steps=3)
    halves = fit(Line, points, *settings, model_dir="halves")
    assert halves.losses == whole.losses and whole.losses[4] < whole.losses[0]
    assert_close(halves.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)
    agree(fit(Line, points, *settings, target_device="CSX").losses, whole.losses)


def moved_by(make_optimizers, shapes):
    """How far five steps on seeded gradients move each weight."""
    torch.manual_seed(0)
    weights = [torch.randn(shape, requires_grad=True) for shape in shapes]
    starts, optimizers = [weight.detach().clone() for weight in weights], make_optimizers(weights)
    for _ in range(5):
        for weight in weights:
            weight.grad = torch.randn_like(weight)
        for optimizer in optimizers:
            optimizer.step()
    return [weight.detach() - start for weight, start in zip(weights, starts, strict=True)]


@pytest.mark.parametrize("nesterov", [True, False])
def test_muon_is_torchs_for_hidden_matrices_and_adamw_for_the_rest(nesterov):
    shapes, common = [(48, 16), (16, 32), (20, 16), (16,)], {"lr": 0.01, "weight_decay": 0.1}

    def ours(weights):
        groups = [{"params": [*weights[:2], weights[3]]}, {"params": weights[2:3], "is_table": True}]
        return [optim.MuonAdamW(groups, nesterov=nesterov, **common)]

    def torchs(weights):
        muon = torch.optim.Muon(weights[:2], nesterov=nesterov, adjust_lr_fn="match_rms_adamw", **common)
        return [muon, torch.optim.AdamW(weights[2:], betas=(0.9, 0.95), **common)]

    found, expected = moved_by(ours, shapes), moved_by(torchs, shapes)
    assert_close(found[2:], expected[2:])
    for own, theirs in zip(found[:2], expected[:2], strict=True):  # torch orthogonalizes in bfloat16
        assert (own - theirs).norm() < 0.02 * theirs.norm()


@pytest.mark.parametrize("kind", [optim.Lamb, optim.Lion])
def test_stepping_weights_together_as_on_a_gpu_changes_nothing(kind, monkeypatch):
    arguments = (lambda weights: [kind(weights, weight_decay=0.1)]), [(4, 3), (3,), (5, 5), (2,), (0,)]
    one_by_one = moved_by(*arguments)
    monkeypatch.setitem(choice.BY_DEVICE, "cpu", choice.Kernels(weights_at_once=20))
    assert_close(moved_by(*arguments), one_by_one)


@pytest.mark.parametrize("names, output", [("head first last", "head"), ("first second last", "last")])
def test_muon_leaves_the_output_layer_to_adamw(names, output):
    model = nn.ModuleDict({name: nn.Linear(2, 2, bias=False) for name in names.split()})
    assert table_weights(model) == {model[output].weight}
