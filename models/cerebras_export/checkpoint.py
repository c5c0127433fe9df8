"""A job's checkpoint, as the vendor's Trainer would have saved it."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from modelzoo.common.checkpoints import Checkpoint
from modelzoo.common.checkpoints.masks import STATE, masks_of
from modelzoo.common.checkpoints.vendor_file import RELEASE, Stored, Unreadable
from modelzoo.common.checkpoints.vendor_optimizer import (
    ARGUMENTS,
    TRANSFERABLE,
    group_to_vendor,
    state_to_vendor,
    vendor_name,
)
from modelzoo.common.pytorch.optim.groups import undecayed_weights
from modelzoo.device.sparsity.algorithms import DynamicSparsityAlgorithm
from modelzoo.device.torch_internals import tree_leaves
from modelzoo.models.cerebras_export.job import Job, Piece
from modelzoo.models.cerebras_export.optimizer import has_rate_factors, schedule_state, schedules_of

_THEIR_STATES = ("optimizer", "schedulers", "sparsity", "grad_scaler", "dataloader")


def vendor_checkpoint(job: Job, params: dict[str, Any]) -> dict[str, Any]:
    state = {"model": _weights_and_masks(job), "global_step": job.step}
    state["__metadata__"] = [{"version": RELEASE, "params": params}]
    if isinstance(job.source, Checkpoint):
        return state | _training_state(job, job.source)
    theirs = {key: value for key, value in job.source.foreign.state.items() if key in _THEIR_STATES}
    if job.has_own_params:
        kept = {key: value for key, value in theirs.items() if not _holds_objects(value)}
        reason = "it holds Python objects"
    else:
        kept, reason = (
            _counts(job, job.step),
            "it belongs to other params. To keep it, edit the exported params instead",
        )
    job.remarks.extend(f"The source's {key} state is left out, since {reason}." for key in theirs if key not in kept)
    return state | kept


def _holds_objects(node: Any) -> bool:
    return any(
        isinstance(leaf, Unreadable) for leaf in tree_leaves(node, lambda one: isinstance(one, Unreadable | Stored))
    )


def _weights_and_masks(job: Job) -> dict[str, Stored]:
    masks, parts = masks_of(job.source), job.sparsity.parts if job.sparsity else {}

    def mask_of(piece: Piece) -> Tensor:
        return job.cut(piece, masks.read(piece.name))

    tensors = {}
    for piece in job.pieces:
        shape = tuple(piece.weight[piece.rows].shape)
        tensors[piece.their_name] = Stored(shape, partial(job.cut, piece, piece.weight.detach()))
        span = piece.rows.start, piece.rows.stop
        if span in masks.rows.get(piece.name, ()) and any(part[:2] == span for part in parts.get(piece.name, ())):
            tensors[f"{piece.their_name}_mask"] = Stored(shape, partial(mask_of, piece))
    return tensors


def _training_state(job: Job, source: Checkpoint) -> dict[str, Any]:
    state = _counts(job, source.state(STATE, "steps") or 0)
    if not (job.step and job.recipe):
        return state
    job.remarks.append("The vendor's loaders have another order, so the data starts from its beginning.")
    if scale := source.state("grad_scaler"):
        counts = {"steps_since_rescale": scale["good_steps"], "overflows_since_rescale": 0, "num_skipped_steps": 0}
        state["grad_scaler"] = {
            name: torch.tensor(value) for name, value in {"loss_scale": scale["scale"], **counts}.items()
        }
    if reason := _why_no_optimizer_state(job, source):
        job.remarks.append(f"The optimizer starts without its state, since {reason}.")
        return state
    return state | {"optimizer": _optimizer_state(job, source.state_by_key("optimizer"))}


def _counts(job: Job, sparse_steps: int) -> dict[str, Any]:
    """Without these, the schedules would start over in the middle of the run."""
    state: dict[str, Any] = {}
    if job.step and job.recipe and (schedules := schedules_of(job)):
        state["schedulers"] = [schedule_state(schedule, job.step) for schedule in schedules]
        if has_rate_factors(job):  # the vendor then wraps each schedule, and looks for its state one level down
            state["schedulers"] = [own | {"_scheduler": dict(own)} for own in state["schedulers"]]
    if job.sparsity:
        state["sparsity"] = [
            {"step": torch.tensor(sparse_steps), "sparsity": {}}
            if isinstance(algorithm, DynamicSparsityAlgorithm)
            else {}
            for algorithm in job.sparsity.algorithms
        ]
    return state


def _why_no_optimizer_state(job: Job, source: Checkpoint) -> str | None:
    """The vendor matches state to weights by position, so it goes only where its groups and their order are known."""
    assert job.recipe is not None
    if (stored := source.state("run", "optimizer")) != job.recipe.name:
        return f"the checkpoint has that of {stored}"
    if vendor_name(job.recipe.name) not in TRANSFERABLE:
        return f"the vendor's {vendor_name(job.recipe.name)} keeps it otherwise"
    if has_rate_factors(job) or job.recipe.config.params:
        return "muP, rate factors and tags sort the weights into other groups there"
    if source.state("run", "lora") is not None and not job.params["model"].get("lora_params"):
        return "it was for the adapters"
    if unplaced := [
        piece.name for piece in job.parameters if job.vendor.place_of(piece.their_name.removeprefix("model.")) is None
    ]:
        return f"the place of {unplaced[0]} among the vendor's weights is not known"
    return None


def _optimizer_state(job: Job, stored: Mapping[str, dict[str, Any]]) -> dict[str, Any]:
    """There are two groups: the weights that decay, and then those that do not."""
    assert job.recipe is not None
    name, undecayed = vendor_name(job.recipe.name), undecayed_weights(job.model)
    settings = {key: value for key, value in job.recipe.arguments.items() if key in ARGUMENTS[name].split()}
    settings["lr"] = job.recipe.schedules[0].lr_at(job.step)

    trained = [piece for piece in job.parameters if piece.weight.requires_grad]
    first_names = {weight: own for own, weight in job.model.named_parameters()}
    template = stored[next(iter(stored))] if stored else {}
    groups = []
    state: dict[int, dict[str, Any]] = {}
    for is_undecayed in (False, True):
        members = [piece for piece in trained if (piece.weight in undecayed) == is_undecayed]
        group = settings | ({"weight_decay": 0.0} if is_undecayed and "weight_decay" in settings else {})
        groups.append(group_to_vendor(name, group) | {"params": list(range(len(state), len(state) + len(members)))})
        for piece in members:
            state[len(state)] = _state_of(job, piece, stored, first_names[piece.weight], template, group)  # type: ignore[index]
    return {"state": {index: own for index, own in state.items() if own}, "param_groups": groups}


def _state_of(
    job: Job,
    piece: Piece,
    stored: Mapping[str, dict[str, Any]],
    name: str,
    template: dict[str, Any],
    group: dict[str, Any],
) -> dict[str, Any]:
    """The tensors are read again as they are written, so that the whole state is never in memory."""
    assert job.recipe is not None
    own = stored[name] if name in stored else {key: 0 if key == "step" else value for key, value in template.items()}

    def read(key: str) -> Tensor:  # a weight that never had a gradient has no state here, and zeros there
        return job.cut(piece, stored[name][key] if name in stored else torch.zeros_like(piece.weight))

    shape = tuple(piece.weight[piece.rows].shape)
    converted = state_to_vendor(vendor_name(job.recipe.name), own, group)
    return {key: Stored(shape, partial(read, key)) if value.dim() else value for key, value in converted.items()}
