"""Accuracy and F1 over tags. Entities are found from the tags' names, in the BIO, BIOES or BILOU scheme."""

from collections.abc import Sequence

import torch
from torch import Tensor

from modelzoo.common.pytorch.metrics import CBMetric


def _parts(tag: str) -> tuple[str, str]:
    """A tag's place in its entity, and the entity's type. The place is empty for O, or for a part of speech."""
    mark, _, kind = tag.partition("-")
    return (mark, kind) if mark in ("B", "I", "E", "L", "S", "U") else ("", "")


def entities(tags: Sequence[str]) -> list[tuple[str, int, int]]:
    """Each entity's type, first word and end. An I tag that continues nothing starts an entity, as CoNLL scores it."""
    found: list[tuple[str, int, int]] = []
    is_open = False
    for index, tag in enumerate(tags):
        mark, kind = _parts(tag)
        if mark in ("I", "E", "L") and is_open and found[-1][0] == kind:
            found[-1] = (kind, found[-1][1], index + 1)
        elif mark:
            found.append((kind, index, index + 1))
        is_open = mark in ("B", "I")
    return found


class TagF1(CBMetric):
    """`f1_score` is the mean F1 of the tags other than O. `entity_f1` counts entities that are right in span and type."""

    by_tag: Tensor
    by_entity: Tensor

    def __init__(self, num_classes: int) -> None:
        self.tags = [str(index) for index in range(num_classes)]
        super().__init__("eval")

    def init_state(self) -> None:
        # How many were right, were in the labels, and were predicted.
        self.register_state("by_tag", torch.zeros(3, len(self.tags)))
        self.register_state("by_entity", torch.zeros(3))

    def update_on_host(self, labels: Tensor, guesses: Tensor, mask: Tensor) -> None:
        for row in zip(labels, guesses, mask > 0, strict=True):
            truth, guess = (ids[row[2]].long() for ids in row[:2])
            self.by_tag += torch.stack(
                [ids.bincount(minlength=len(self.tags)) for ids in (truth[truth == guess], truth, guess)]
            )
            # X marks the later pieces of a word in the Cerebras Model Zoo's data.
            words = [at for at, tag in enumerate(truth.tolist()) if self.tags[tag] != "X"]
            real, found = (set(entities([self.tags[tag] for tag in ids[words].tolist()])) for ids in (truth, guess))
            self.by_entity += torch.tensor([len(real & found), len(real), len(found)])

    def compute(self) -> dict[str, float]:
        def f1(counts: Tensor) -> float:
            return float((2 * counts[0] / (counts[1] + counts[2])).nan_to_num(0).mean())

        accuracy = {"accuracy": float((self.by_tag[0].sum() / self.by_tag[1].sum()).nan_to_num(0))}
        if inside := [index for index, tag in enumerate(self.tags) if _parts(tag)[0]]:
            return {"f1_score": f1(self.by_tag[:, inside]), "entity_f1": f1(self.by_entity)} | accuracy
        return {"f1_score": f1(self.by_tag)} | accuracy
