"""Everything that makes a resumed run the same run: into a checkpoint, and out of it."""

from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from modelzoo.common.checkpoints import file, nested
from modelzoo.common.checkpoints.file import Checkpoint
from modelzoo.common.trainer import randomness
from modelzoo.common.trainer.starting import Start, checkpoint_path, checkpoints_in
from modelzoo.console import log
from modelzoo.device import Device
from modelzoo.device.optimizing import laid_out_like, lies_with_weight
from modelzoo.errors import InputError, RunError

if TYPE_CHECKING:
    from modelzoo.common.trainer.loop import Trainer


def _generators(device: Device) -> list[Any]:
    held = [value for module in device.model.modules() for name, value in vars(module).items() if name != "_modules"]
    return [*randomness.GLOBAL, *randomness.generators_in(*held)]


def _random_states(device: Device) -> list[Any]:
    """One entry for each rank. They travel between ranks as JSON."""
    own = {"host": randomness.get_states(_generators(device)), "device": device.random_state()}
    text = json.dumps(nested.encode(own, lambda tensor: bytes(tensor.numpy()).hex()))

    def as_tensor(digits: str) -> Tensor:
        return torch.frombuffer(bytearray.fromhex(digits), dtype=torch.uint8)

    return [nested.decode(json.loads(data), as_tensor) for data in device.ranks.gather(text.encode())]


def save(trainer: Trainer) -> Path:
    device, model, session = trainer.device, trainer.model, trainer.session
    device.sync()
    names: dict[Tensor, str] = {weight: name for name, weight in model.named_parameters()}
    state = {
        "global_step": trainer.step,
        "params": session.saved_params,
        "assets": file.pack_assets(session.assets),
        "run": {
            "origin": session.start.origin,
            "last_step": trainer.last_step,
            "optimizer": trainer.recipe.name,
            "code": type(model).__module__,
        },
        "optimizer": {names[weight]: values for weight, values in trainer.optimizer.state.items()},
        "grad_scaler": trainer.loss_scale.state_dict(),
        "dataloader": trainer.stream.state_dict(),
        "random": _random_states(device),
        "callbacks": [callback.state_dict() for callback in trainer.callbacks],
    }
    tensors, description = file.collect(model.state_dict(keep_vars=True), state)
    path = checkpoint_path(session.settings.model_dir, trainer.step)

    def read(tensor: Tensor) -> Tensor:
        value = device.read(tensor)
        trained = tensor in names and tensor.requires_grad and value.numel()
        if trained and session.settings.run.check_loss_values and not all(x.isfinite() for x in value.aminmax()):
            raise RunError(
                f"{names[tensor]} is not finite after step {trainer.step}, so nothing was saved. {trainer.advice()}"
            )
        return value

    if not device.ranks.leads:
        for name in file.write_order(tensors):  # a sharded tensor needs every rank to be read
            read(tensors[name])
        device.ranks.wait()  # a rank that left now would have torchrun end the one that is writing
        return path
    try:
        if path.exists():  # only a damaged one can be here, or the run would have resumed from it
            path.replace(path.with_name(path.name + ".damaged"))
        file.write(path, tensors, description, read)
    except OSError as error:
        raise RunError(
            f"Cannot write {path}: {error.strerror}. Earlier checkpoints are intact; make room, and the same command "
            "carries on from the last."
        ) from error
    device.ranks.wait()
    paths = checkpoints_in(path.parent)
    for old in paths[: paths.index(path) + 1][: -(session.settings.run.max_checkpoints or len(paths))]:
        old.unlink()
    return path


def restore(trainer: Trainer, start: Start) -> None:
    """The weights are loaded already."""
    checkpoint, device = start.source, trainer.device
    if not isinstance(checkpoint, Checkpoint):
        return
    if "optimizer" in start.states:
        _restore_optimizer(trainer, checkpoint)
    if "grad_scaler" in start.states:
        trainer.loss_scale.load_state_dict(checkpoint.state("grad_scaler"))
    if "dataloader" in start.states:
        trainer.stream.load_state_dict(checkpoint.state("dataloader"))
    if "callbacks" in start.states:
        for callback, state in zip(trainer.callbacks, checkpoint.state("callbacks"), strict=False):
            if state:
                callback.load_state_dict(state)
    if "random" in start.states:
        states = checkpoint.state("random")
        if len(states) != device.ranks.size:
            log.info(
                "The run had %d processes and now has %d, so dropout masks will differ.", len(states), device.ranks.size
            )
        if device.ranks.rank < len(states):
            state = states[device.ranks.rank]
            randomness.set_states(_generators(device), state["host"])
            if state["device"] is not None:
                device.set_random_state(state["device"])


def _restore_optimizer(trainer: Trainer, checkpoint: Checkpoint) -> None:
    """Only the state: rates and other settings come from today's params."""
    if (saved := checkpoint.state("run", "optimizer")) != trainer.recipe.name:
        raise InputError(
            f"{checkpoint.path} was trained with {saved}, and the params ask for {trainer.recipe.name}. To change it, "
            "start a new run: --checkpoint_path with --load_checkpoint_states model, in another --model_dir."
        )
    optimizer = trainer.optimizer
    for name, weight in trainer.model.named_parameters():
        if weight.requires_grad and (values := checkpoint.state("optimizer", name)):
            for key, value in values.items():
                if lies_with_weight(optimizer, key, value):
                    value = trainer.device.place(laid_out_like(weight, value), weight)
                optimizer.state[weight][key] = value
