"""The suite's judgement, and the loss curves. Nothing here is timed."""

import curves
import pytest
import quality
from helpers import ROOT
from measures import Measure, load, ratio, regressions

from modelzoo.device.csx import Emulator
from modelzoo.models.catalog import MODELS

BASELINE = load(ROOT / "benchmarks/curves.json")


@pytest.mark.parametrize("device", curves.SETTINGS)
@pytest.mark.parametrize("name", MODELS)
def test_the_loss_curve_is_unchanged(name, device):
    if name not in ("fc_mnist", "unet") and not any(curves.TEXT in one.name for one in BASELINE):
        pytest.skip("this release of Python has another sample text than the stored curves")
    assert regressions(curves.curve(name, device), BASELINE) == []


def test_a_planted_wrong_loss_scale_is_caught(monkeypatch):
    train = Emulator.train
    monkeypatch.setattr(
        Emulator, "train", lambda self, step, inputs, scale, last: train(self, step, inputs, scale * 2, last)
    )
    assert "fc_mnist on CSX: grad_norm: differs" in "".join(regressions(curves.curve("fc_mnist", "CSX"), BASELINE))


def test_ratios_are_compared_and_absolute_times_are_not():
    def results(machine, ours):
        peer = [machine * time for time in (2.0, 2.1, 1.9, 2.05, 3.0)]
        return [ratio("speed", peer, [machine * ours] * 5, "higher"), Measure("step", machine * ours, "s", "lower")]

    assert regressions(results(3, 1.04), results(1, 1)) == []
    assert regressions(results(0.5, 1.25), results(1, 1)) == ["speed: 2.05x became 1.64x"]
    assert regressions(results(1, 1), []) != []


@pytest.mark.parametrize("recipe", quality.RECIPES)
def test_each_recipe_is_in_its_readme(recipe):
    assert "modelzoo run" in quality.commands(recipe) and "--model_dir runs/" in quality.commands(recipe)
