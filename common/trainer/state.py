"""The parts of a run that have state. A checkpoint holds each under its key in `runconfig.STATES`."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from modelzoo.common.checkpoints import file, nested
from modelzoo.common.trainer import randomness
from modelzoo.common.trainer.callbacks import Callback, callback_names
from modelzoo.common.trainer.optimization import Optimization
from modelzoo.console import log
from modelzoo.device import Device
from modelzoo.device.optimizing import laid_out_like, lies_with_weight
from modelzoo.device.shards import first_own_row
from modelzoo.device.torch_internals import tree_map_only, unsaved_attributes


class Stateful(Protocol):
    """Anything that a resumed run must find as it was left."""

    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> None: ...


class OptimizerState:
    """The optimizer's state by the names of its weights. Its rates and other settings come from today's params."""

    def __init__(self, optimization: Optimization, device: Device) -> None:
        self.optimization, self.device = optimization, device
        self._loaded: set[tuple[int, str]] = set()

    def state_dict(self) -> dict[str, dict[str, Any]]:
        names: dict[Tensor, str] = {weight: name for name, weight in self.device.model.named_parameters()}
        return {
            names[weight]: values for weight, values in self.optimization.optimizer.state.items() if weight in names
        }

    def load_state_dict(self, state: Mapping[str, dict[str, Any]]) -> None:
        """For the weights that the optimizer holds. Called again, it loads those that it has been given since."""
        optimizer = self.optimization.optimizer
        optimized = {weight for group in optimizer.param_groups for weight in group["params"]}
        for name, weight in self.device.model.named_parameters():
            if weight not in optimized or (id(optimizer), name) in self._loaded:
                continue
            self._loaded.add((id(optimizer), name))
            for key, value in state.get(name, {}).items():
                is_cut_out = first_own_row(weight) is not None and getattr(value, "shape", None) == weight.shape
                if not is_cut_out:  # it may map the checkpoint, which can be pruned
                    value = tree_map_only(Tensor, Tensor.clone, value)
                if lies_with_weight(optimizer, key, value):
                    value = self.device.weights.place(laid_out_like(weight, value), weight)
                optimizer.state[weight][key] = value


class RandomState:
    """The global generators, those that the model holds and the device's own, for each rank."""

    def __init__(self, device: Device) -> None:
        self.device = device

    def _generators(self) -> list[Any]:
        modules = self.device.model.modules()
        attributes = [value for module in modules for value in unsaved_attributes(module).values()]
        return [*randomness.GLOBAL, *randomness.generators_in(*attributes)]

    def state_dict(self) -> list[dict[str, Any]]:
        def as_text(tensor: Tensor) -> str:
            return bytes(tensor.numpy()).hex()

        def as_tensor(digits: str) -> Tensor:
            return torch.frombuffer(bytearray.fromhex(digits), dtype=torch.uint8)

        own = {"host": randomness.get_states(self._generators()), "device": self.device.random_state()}
        gathered = self.device.ranks.gather(json.dumps(nested.encode(own, as_text)).encode())
        return [nested.decode(json.loads(data), as_tensor) for data in gathered]

    def load_state_dict(self, states: list[dict[str, Any]]) -> None:
        ranks = self.device.ranks
        if len(states) != ranks.size:
            log.info("The run had %d processes and now has %d, so dropout masks will differ.", len(states), ranks.size)
        if ranks.rank < len(states):
            own = states[ranks.rank]
            randomness.set_states(self._generators(), own["host"])
            if own["device"] is not None:
                self.device.set_random_state(own["device"])


class CallbackStates:
    """Each callback's own state. `stored_names` are the classes of the callbacks that wrote the checkpoint."""

    def __init__(self, callbacks: Sequence[Callback], stored_names: Sequence[str] | None) -> None:
        self.callbacks, self.stored_names = callbacks, stored_names
        self.failure: Exception | None = None  # of the last `state_dict`

    def state_dict(self) -> list[dict[str, Any]]:
        """A state that cannot be had or stored is left empty, so that the training can be saved before the run stops."""
        self.failure, states = None, []
        for callback in self.callbacks:
            try:
                state = callback.state_dict()
                file.check_storable(state, f"the callback {type(callback).__name__}")
            except Exception as error:
                self.failure, state = error, {}
            states.append(state)
        return states

    def load_state_dict(self, states: list[dict[str, Any]]) -> None:
        """A state goes to the next callback of its class, so that one may be added or removed between runs."""
        names = callback_names(self.callbacks)
        stored_names = self.stored_names or names  # the first release stored none, and went by position
        was_renamed = len(stored_names) == len(names) and sorted(stored_names) != sorted(names)
        unclaimed = list(range(len(names)))
        for position, (name, state) in enumerate(zip(stored_names, states, strict=False)):
            index = next((index for index in unclaimed if names[index] == name), None)
            if index is None and was_renamed and position in unclaimed and names[position] not in stored_names:
                index = position
            if index is None:
                if state:
                    log.warning("The checkpoint has the state of a callback %s, which this run lacks.", name)
                continue
            unclaimed.remove(index)
            if state:
                self.callbacks[index].load_state_dict(state)
