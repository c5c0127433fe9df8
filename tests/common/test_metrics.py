import json

import pytest
import torch
from helpers import SHARED, fit, needs_shared
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from modelzoo.common.pytorch import metrics
from modelzoo.models.bert.qa.metrics import score_answer
from modelzoo.models.bert.token_classifier.metrics import entities


@needs_shared
def test_golden_metrics():
    cases = json.loads((SHARED / "compat/golden/metrics.json").read_text())["cases"]
    assert len(cases) == 16
    for case in cases:
        metric, total, weight = getattr(metrics, case["metric"])(**case["args"]), 0, 0
        for update, expected in zip(case["updates"], case["value_after_update"], strict=True):
            update = {name: torch.tensor(values) for name, values in update.items()}
            metric(**update)
            weights = update.get("weights")
            if "num_classes" not in case["args"] and weights is not None:  # we divide by the weights' sum
                total += (
                    update["loss"]
                    if "loss" in update
                    else (weights * (update["labels"] == update["predictions"])).sum()
                )
                weight += weights.sum()
                if not set(weights.flatten().tolist()) <= {0, 1}:
                    expected = float((total / weight).exp() if "loss" in update else total / weight)
            assert metric.compute() == pytest.approx(expected, rel=1e-5), case["metric"]


@pytest.mark.parametrize(
    "options, expected",
    [({}, 4 / 6), ({"average_type": "macro"}, (0.5 + 0.8 + 2 / 3 + 0) / 4), ({"beta": 2, "ignore_labels": [0]}, 0.75)],
)
def test_f_beta(options, expected):
    metric = metrics.FBetaScoreMetric(4, **options)
    metric(torch.tensor([0, 0, 1, 1, 2, 2, -100]), torch.tensor([0, 1, 1, 1, 2, 0, 3]))
    assert metric.compute() == pytest.approx(expected)


class LabelSum(metrics.CBMetric):
    def init_state(self):
        self.register_state("total")

    def update_on_host(self, labels):
        self.total += sum(labels.tolist())

    def compute(self):
        return self.total


class Measured(nn.Module):
    def __init__(self, params):
        super().__init__()
        self.layer, self.own = nn.Linear(4, 3), LabelSum("labels")
        self.listed = [metrics.AccuracyMetric(), metrics.AccuracyMetric(), metrics.DiceCoefficientMetric(3)]
        self.listed += [metrics.MeanIOUMetric(3), metrics.FBetaScoreMetric(3)]
        self.perplexity = metrics.PerplexityMetric()

    def forward(self, batch):
        logits, labels = self.layer(batch[0]), batch[1]
        loss = nn.functional.cross_entropy(logits, labels)
        self.own(labels)
        self.perplexity(labels, loss * len(labels))
        for metric in self.listed:
            metric(labels, logits.argmax(-1))
        return loss


def seven(params):
    x = torch.randn(7, 4, generator=torch.Generator().manual_seed(0))
    return DataLoader(TensorDataset(x, torch.tensor([0, 1, 2, 2, 1, 0, 2], dtype=torch.int32)), params["batch_size"])


def test_metrics_in_forward_count_each_sample_once_on_every_device():
    cpu, emulated = (fit(Measured, seven, evaluate=seven, target_device=device) for device in ("CPU", "CSX"))
    assert emulated.metrics == pytest.approx(cpu.metrics, rel=1e-5)
    assert cpu.metrics["labels"] == 8 and "AccuracyMetric_1" in cpu.metrics and len(cpu.metrics) == 8
    assert cpu.metrics["PerplexityMetric"] == pytest.approx(torch.tensor(cpu.metrics["loss"]).exp().item())
    assert list(cpu.model.state_dict()) == ["layer.weight", "layer.bias"]


def test_totals_sum_across_ranks_and_reset():
    metric = metrics.AccuracyMetric()
    metric(torch.tensor([1, 1]), torch.tensor([1, 0]))
    metric.reduce(lambda total: total + 2)  # another rank got two of two
    assert metric.compute() == 0.75
    metric.reset()
    assert metric.compute() == 0 and metric.num_updates == 0


def test_logits_in_place_of_predictions_are_refused():
    with pytest.raises(ValueError, match=r"predictions: expected .*\[2\], got \[2, 3\]"):
        metrics.AccuracyMetric()(torch.zeros(2), torch.zeros(2, 3))


def test_entities_and_answers():
    assert entities(["B-a", "I-a", "I-b", "O", "I-a", "B-a"]) == [("a", 0, 2), ("b", 2, 3), ("a", 4, 5), ("a", 5, 6)]
    assert score_answer("The Denver Broncos!", ["x", "denver broncos"]) == (1, 1)
    assert score_answer("Denver", ["Denver Broncos", "Panthers"]) == (0, pytest.approx(2 / 3))
