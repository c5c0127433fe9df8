"""The optimizer and its schedules, as the vendor's params name them and as its checkpoints hold them."""

import dataclasses
from fnmatch import fnmatchcase
from itertools import pairwise
from typing import Any

import torch

from modelzoo.common.checkpoints.vendor_optimizer import ARGUMENTS, vendor_name
from modelzoo.common.model_spec import ModelOffer
from modelzoo.common.params.writing import as_plain_data
from modelzoo.common.pytorch.optim.from_params import Recipe
from modelzoo.common.pytorch.optim.lr_scheduler import (
    ChainedScheduler,
    ConstantLR,
    CosineAnnealingWarmRestarts,
    LRScheduler,
    PiecewiseConstantLR,
    SequentialLR,
)
from modelzoo.errors import InputError
from modelzoo.models.cerebras_export.job import Job


def vendor_optimizer(job: Job) -> dict[str, Any]:
    """The `optimizer` and the `schedulers` of `trainer.init`."""
    if (recipe := job.recipe) is None:
        job.remarks.append("The source has no optimizer or loop. Add them, or export again with --params FILE.")
        return {}
    if recipe.name == "Muon":
        raise InputError("The vendor's Muon trains only matrices. Export with --params FILE that names AdamW.")
    if (scale := recipe.config.learning_rate_scale) != 1:
        raise InputError(
            f"The vendor has no learning_rate_scale. Export with --params FILE whose rates are {scale:g} times as large instead."
        )
    name, given = vendor_name(recipe.name), job.params["optimizer"]
    known = ARGUMENTS[name].split()
    if lacking := [key for key, value in recipe.arguments.items() if key not in known and value and key in given]:
        raise InputError(f"The vendor's {name} has no {lacking[0]}. Export with --params FILE that leaves it out.")
    written = [key for key in recipe.arguments if key in known and (key in given or recipe.name == "SGDM")]
    arguments = as_plain_data({key: recipe.arguments[key] for key in written})
    if recipe.config.params:
        arguments["params"] = [
            {"params": _their_names(job, tag.params), "tag": tag.tag} for tag in recipe.config.params
        ]
    if factors := _factors(job, recipe):
        arguments["adjust_learning_rate"] = factors

    general, *tagged = recipe.schedules
    if tagged and not isinstance(general, ConstantLR):
        raise InputError("The vendor cannot have a general schedule beside tagged ones. Give every weight a tag.")
    schedules = schedules_of(job)
    arguments |= {} if schedules and not tagged else {"lr": general.lr_at(0)}
    entries = [_entry(schedule, job) for schedule in schedules]
    return {"optimizer": {name: arguments}} | ({"schedulers": entries} if entries else {})


def has_rate_factors(job: Job) -> bool:
    """As muP has. They split the optimizer's groups."""
    return bool(ModelOffer.of(job.model).rate_groups.factors or (job.recipe and job.recipe.config.adjust_learning_rate))


def schedules_of(job: Job) -> list[LRScheduler]:
    """Those that the params list. A constant rate needs none, unless it has factors: there only a scheduler applies them."""
    assert job.recipe is not None
    general, *tagged = job.recipe.schedules
    return tagged or ([] if isinstance(general, ConstantLR) and not has_rate_factors(job) else [general])


def _their_names(job: Job, globs: str | list[str]) -> list[str]:
    patterns = [globs] if isinstance(globs, str) else globs
    weights = [
        weight for name, weight in job.model.named_parameters() if any(fnmatchcase(name, one) for one in patterns)
    ]
    return [piece.their_name for piece in job.parameters if any(piece.weight is weight for weight in weights)]


def _factors(job: Job, recipe: Recipe) -> dict[str, float]:
    groups = ModelOffer.of(job.model).rate_groups.globs
    if globs := [key for key in recipe.config.adjust_learning_rate if key not in groups]:
        raise InputError(
            f"The vendor's adjust_learning_rate takes only the model's groups ({', '.join(groups)}), and not {globs[0]!r}. "
            "Export with --params FILE that uses those."
        )
    return dict(recipe.config.adjust_learning_rate)


def _entry(schedule: LRScheduler, job: Job, length: int | None = None) -> dict[str, Any]:
    """`length` is that of a stage in a sequence, which the vendor takes from the stage's `total_iters`."""
    arguments = {
        field.name: getattr(schedule, field.name)
        for field in dataclasses.fields(schedule)
        if field.name not in ("optimizer", "schedulers", "last_epoch")
        and getattr(schedule, field.name) != field.default
    }
    if isinstance(schedule, SequentialLR):
        lengths = [end - start for start, end in pairwise([0, *arguments.pop("milestones", ())])]
        stages = [_entry(stage, job, own) for stage, own in zip(schedule.schedulers, [*lengths, None], strict=True)]
        if len(stages) == 1 and not arguments and length is None:
            return stages[0]
        arguments["schedulers"] = stages
    elif isinstance(schedule, ChainedScheduler):
        arguments["schedulers"] = [_entry(stage, job) for stage in schedule.schedulers]
    if length is not None and arguments.setdefault("total_iters", length) != length:
        raise InputError(
            "The vendor ends each stage of a schedule at its total_iters, and these milestones end one elsewhere."
        )
    if arguments.get("cycle") or isinstance(schedule, CosineAnnealingWarmRestarts):
        job.remarks.append(f"The vendor's {type(schedule).__name__} follows ours only through its first period.")
    return {type(schedule).__name__: as_plain_data(arguments)}


def schedule_state(schedule: LRScheduler, step: int) -> dict[str, Any]:
    """The vendor's load adds these to the scheduler's attributes, so the counts are all that it needs."""
    state: dict[str, Any] = {"last_epoch": torch.tensor(step)}
    if isinstance(schedule, SequentialLR) and len(schedule.schedulers) == 1 and not schedule.param_group_tags:
        return schedule_state(schedule.schedulers[0], step)
    if isinstance(schedule, SequentialLR | PiecewiseConstantLR):
        starts = [0, *(schedule.milestones or ())]
        stages = schedule.schedulers if isinstance(schedule, SequentialLR) else [ConstantLR(None, 0)] * len(starts)
        state["_schedulers"] = [
            schedule_state(one, max(0, step - start)) for one, start in zip(stages, starts, strict=True)
        ]
    elif isinstance(schedule, ChainedScheduler):
        state["_schedulers"] = [schedule_state(stage, step) for stage in schedule.schedulers]
    return state
