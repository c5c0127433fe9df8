"""F1 and Matthews correlation, for one label to a text or several."""

import torch
from torch import Tensor

from modelzoo.common.pytorch.metrics import CBMetric


class _ClassCounts(CBMetric):
    counts: Tensor  # for each class: how often it was right, was a label, and was predicted

    def __init__(self, num_classes: int) -> None:
        self.num_classes = num_classes
        super().__init__("eval")

    def init_state(self) -> None:
        self.register_state("counts", torch.zeros(3, self.num_classes))

    def macro_f1(self) -> float:
        """The mean over the classes that occur, as a label or as a prediction."""
        occurring = self.counts[:, self.counts.any(0)]
        return float(_f1(occurring).mean().nan_to_num(0))


class ClassScores(_ClassCounts):
    """For one label to a text. With two classes it also gives the F1 of the one with the id `positive`."""

    positive = 1

    def update_on_host(self, labels: Tensor, guesses: Tensor) -> None:
        is_labelled = labels >= 0
        labels, guesses = labels[is_labelled], guesses[is_labelled]
        sides = (labels[labels == guesses], labels, guesses)
        self.counts += torch.stack([ids.bincount(minlength=self.num_classes) for ids in sides])

    def compute(self) -> dict[str, float]:
        right, labelled, predicted = self.counts
        rows = labelled.sum()
        covariance = rows * right.sum() - labelled @ predicted
        variances = (rows**2 - labelled @ labelled) * (rows**2 - predicted @ predicted)
        scores = {
            "macro_f1": self.macro_f1(),
            "matthews_correlation": float(covariance / variances.sqrt()) if variances else 0.0,
        }
        if self.num_classes == 2:
            scores["positive_f1"] = float(_f1(self.counts[:, self.positive]))
        return scores


class LabelSetScores(_ClassCounts):
    """For several labels to a text. `accuracy` counts the texts whose whole set of labels is right."""

    texts: Tensor  # how many were right, and how many there were

    def init_state(self) -> None:
        super().init_state()
        self.register_state("texts", torch.zeros(2))

    def update_on_host(self, labels: Tensor, logits: Tensor) -> None:
        truth, guess = labels > 0.5, logits > 0
        self.counts += torch.stack([(truth & guess).sum(0), truth.sum(0), guess.sum(0)])
        self.texts += torch.tensor([(truth == guess).all(1).sum(), len(truth)])

    def compute(self) -> dict[str, float]:
        return {
            "accuracy": float(self.texts[0] / self.texts[1]),
            "micro_f1": float(_f1(self.counts.sum(1))),
            "macro_f1": self.macro_f1(),
        }


def _f1(counts: Tensor) -> Tensor:
    right, labelled, predicted = counts
    return (2 * right / (labelled + predicted)).nan_to_num(0)
