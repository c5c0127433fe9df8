"""Building a model whose weights have no values yet, for a rank that will be sent or will load them."""

import gc
import random
import weakref
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from modelzoo.console import log


def hollow_model(make_model: Callable[[], nn.Module]) -> nn.Module | None:
    """The model with its parameters on the meta device, and everything else real.

    It is None, with the random generators as they were, if anything else might differ from the ordinary model's:
    because it was computed from a weight, or drawn after a weight's draws were skipped. It is None too if the
    model has a weight that is not among its parameters, or not in its `state_dict`.
    """
    torch_state, numpy_state, python_state = torch.get_rng_state(), np.random.get_state(), random.getstate()
    earlier = _meta_tensors()
    try:
        with register_module_parameter_registration_hook(_empty_out):
            model = make_model()
        hollow = _meta_tensors().keys() - earlier.keys()
        can_swap = not any(map(weakref.getweakrefcount, model.parameters()))  # an LSTM has such references
        if can_swap and torch.get_rng_state().equal(torch_state) and hollow <= _stored_weights(model):
            return model
    except Exception as error:  # if it is the model's own fault, the ordinary build will show it
        log.debug("The model cannot be built without its weights: %r", error)
    torch.set_rng_state(torch_state)
    np.random.set_state(numpy_state)
    random.setstate(python_state)
    return None


def replace_values(weight: nn.Parameter, values: Tensor) -> None:
    """Like assigning to `.data`, which torch refuses to and from the meta device. Ties and attributes are kept."""
    other = nn.Parameter(values, weight.requires_grad)
    vars(other).update(vars(weight))
    torch.utils.swap_tensors(weight, other)


def _empty_out(module: nn.Module, name: str, weight: nn.Parameter | None) -> None:
    if weight is None or weight.is_meta:
        return
    if type(weight) is not nn.Parameter:
        raise TypeError(f"{name} is a {type(weight).__name__}")
    replace_values(weight, torch.empty_like(weight, device="meta"))


def _meta_tensors() -> dict[int, Tensor]:
    """All in the process, since a model may hold one anywhere: in a list of modules, a closure or an object of its own."""
    gc.collect()
    return {id(one): one for one in gc.get_objects() if issubclass(type(one), Tensor) and one.is_meta}


def _stored_weights(model: nn.Module) -> set[int]:
    """Those that FSDP shards and that a checkpoint holds."""
    return set(map(id, model.parameters())) & set(map(id, model.state_dict(keep_vars=True).values()))
