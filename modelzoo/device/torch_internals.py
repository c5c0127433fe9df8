"""Every private name of torch that modelzoo relies on.

A new release of torch may move any of them. Each has a test in `tests/device/test_torch_internals.py`, so that such a
release fails in one place. This module imports nothing that `import torch` has not loaded already.
"""

import inspect
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
)
from torch.nn.modules.batchnorm import _BatchNorm as BatchNormBase
from torch.nn.modules.batchnorm import _NormBase as NormBase
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes as disable_dispatch_modes
from torch.utils._pytree import (
    SUPPORTED_NODES,
    MappingKey,
    TreeSpec,
    keystr,
    tree_flatten,
    tree_flatten_with_path,
    tree_leaves,
    tree_map,
    tree_map_only,
    tree_unflatten,
)
from torch.utils._pytree import _deregister_pytree_node as deregister_pytree_node

# The public function also registers with the C++ pytrees, from which nothing can be taken out again.
from torch.utils._pytree import _private_register_pytree_node as register_pytree_node

__all__ = [
    "BatchNormBase",
    "DataDependentOutputException",
    "DynamicOutputShapeException",
    "FakeTensor",
    "FakeTensorMode",
    "MappingKey",
    "NormBase",
    "TorchDispatchMode",
    "TreeSpec",
    "deregister_pytree_node",
    "disable_dispatch_modes",
    "keystr",
    "register_pytree_node",
    "tree_flatten",
    "tree_flatten_with_path",
    "tree_leaves",
    "tree_map",
    "tree_map_only",
    "tree_unflatten",
]

DYNAMO = "torch._dynamo"  # the first op on the meta device or on a fake tensor imports it, which takes seconds
DYNAMO_SETTINGS = {  # all that fake tensors read of its config, with the defaults
    "fake_tensor_cache_enabled": True,
    "fake_tensor_cache_crosscheck_enabled": False,
    "_custom_ops_profile": None,
}

Hook = Callable[..., Any]


def is_pytree_node(kind: type) -> bool:
    """Whether the `tree_` functions look inside objects of this type."""
    return kind in SUPPORTED_NODES


# Tensors and autograd


def foreach(op: str, *args: Any, **kwargs: Any) -> Any:
    """An op on lists of tensors, for which a GPU needs only a few launches."""
    return getattr(torch, f"_foreach_{op}")(*args, **kwargs)


def divide_all(tensors: list[Tensor], divisor: Tensor) -> None:
    """Divide in place, which on a GPU takes one kernel for all the tensors."""
    if tensors:
        torch._foreach_div_(tensors, divisor)


def storage_id(tensor: Tensor) -> int:
    """The same for a tensor and its views, even fake ones, which have no address."""
    return tensor.untyped_storage()._cdata


def gradient_hooks(tensor: Tensor) -> list[Hook]:
    """What `Tensor.register_hook` has added, in the order in which autograd calls them."""
    hooks = tensor._backward_hooks
    return list(hooks.values()) if hooks else []


def has_post_accumulate_hooks(tensor: Tensor) -> bool:
    return bool(tensor._post_accumulate_grad_hooks)


def last_autograd_node() -> int:
    """The sequence number of the node that the forward pass made last."""
    return torch.autograd._get_sequence_nr() - 1


def running_autograd_node() -> int | None:
    """The sequence number of the node that the backward pass is running, if it is running one."""
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


# Modules

_MODULE_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


def fan_in_and_fan_out(weight: Tensor) -> tuple[int, int]:
    """As torch's own initializers count them."""
    return nn.init._calculate_fan_in_and_fan_out(weight)


_MODULE_TABLES = frozenset(vars(nn.Module())) | {"_compiled_call_impl"}


def argument_names(op: Any) -> list[str]:
    return [argument.name for argument in op._schema.arguments]


def written_arguments(op: Any) -> list[int]:
    """The positions of those that the op changes in place."""
    return [position for position, argument in enumerate(op._schema.arguments) if argument.is_write]


def unsaved_attributes(module: nn.Module) -> dict[str, Any]:
    """What a module holds beside torch's own tables, with the buffers that its `state_dict` leaves out."""
    attributes = {name: value for name, value in vars(module).items() if name not in _MODULE_TABLES}
    return attributes | {name: module._buffers[name] for name in sorted(module._non_persistent_buffers_set)}


def tensor_holders(module: nn.Module) -> tuple[dict[str, Any], ...]:
    """The dicts that hold a module's own parameters, its buffers and its plain attributes."""
    return module._parameters, module._buffers, vars(module)


def module_hooks(model: nn.Module) -> list[Hook]:
    """The forward and backward hooks of all the model's modules, and those registered for every module."""
    tables = [getattr(nn.modules.module, f"_global{name}") for name in _MODULE_HOOKS]
    tables += [getattr(module, name) for module in model.modules() for name in _MODULE_HOOKS]
    return [hook for table in tables for hook in table.values()]


# Optimizers


def has_step_hooks(optimizer: Optimizer) -> bool:
    """Whether `step` runs anything of the user's. The wrapper that a learning rate scheduler adds does not count."""
    if optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks:
        return True
    if _global_optimizer_pre_hooks or _global_optimizer_post_hooks:
        return True
    patched = vars(optimizer).get("step")
    if patched is None:
        return False
    # `functools.wraps` copies the scheduler's mark to a wrapper of its wrapper, so look at what is wrapped too.
    is_schedulers = hasattr(patched, "_wrapped_by_lr_sched") and patched.__wrapped__ is type(optimizer).step
    return not is_schedulers


def mark_stepped(optimizer: Optimizer) -> None:
    """Keep a learning rate scheduler from warning that `step` was never called, when it ran elsewhere or was skipped."""
    vars(optimizer)["_opt_called"] = True


def unscales_in_kernel(optimizer: Optimizer) -> bool:
    """Whether `step` can divide the gradients, and skip itself, inside its fused kernel."""
    return getattr(optimizer, "_step_supports_amp_scaling", False)


def set_kernel_scaling(optimizer: Optimizer, divisor: Tensor | None, skip: Tensor | None) -> None:
    """Give these to a fused optimizer in the way that torch's `GradScaler` does."""
    vars(optimizer).update(grad_scale=divisor, found_inf=None if skip is None else skip.float())


def fused_adam(
    weight: Tensor,
    mean: Tensor,
    mean_square: Tensor,
    grad: Tensor,
    step: Tensor,
    lr: float,
    beta1: float,
    beta2: float,
    epsilon: float,
) -> None:
    """The kernel of `Adam(fused=True)`."""
    options: dict[str, Any] = {"lr": lr, "beta1": beta1, "beta2": beta2, "eps": epsilon, "weight_decay": 0.0}
    torch._fused_adam_([weight], [grad], [mean], [mean_square], [], [step], **options, amsgrad=False, maximize=False)


def undecorated(method: Hook) -> Hook:
    """An optimizer's method without torch's wrappers, which run hooks and import torch's compiler."""
    return inspect.unwrap(method)


# CPU kernels


def has_fast_bfloat16() -> bool:
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


def cpu_flash_attention(*args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(*args, **kwargs)


def cpu_flash_attention_backward(*args: Any, **kwargs: Any) -> tuple[Tensor, Tensor, Tensor]:
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(*args, **kwargs)


# Capture

_CPU = torch.device("cpu")
_DEVICE_QUERY = torch.ops.prim.device.default


def is_item_op(op: object) -> bool:
    """Whether this is the op behind `Tensor.item`."""
    return op is torch.ops.aten._local_scalar_dense.default


def is_device_query(op: object) -> bool:
    """Whether this is the op by which torch's C++ asks a fake tensor where it is, several times for each real op."""
    return op is _DEVICE_QUERY


def is_plain_fake(tensor: Any) -> bool:
    """Whether it is a dense fake on the CPU, of which nothing is known but its shape, strides and dtype."""
    return (
        type(tensor) is FakeTensor
        and tensor.constant is None
        and tensor.fake_device == _CPU
        and tensor.layout is torch.strided
        and not (tensor.is_conj() or tensor.is_neg())
    )


class FakeMaker:
    """Makes fake CPU tensors without a trip through the dispatch modes, or through `FakeTensor`'s slow constructor."""

    def __init__(self, mode: FakeTensorMode) -> None:
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            self._attributes = vars(FakeTensor(mode, torch.empty((), device="meta"), _CPU))

    def make(
        self,
        shape: Sequence[int],
        strides: Sequence[int],
        offset: int,
        dtype: torch.dtype,
        view_of: Tensor | None = None,
    ) -> Tensor:
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            meta = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
            if view_of is not None:
                meta.set_(view_of.untyped_storage(), offset, shape, strides)
            fake = Tensor._make_subclass(FakeTensor, meta, False, dispatch_device=True, device_for_backend_keys=_CPU)
        torch._C._set_warn_deprecated_on_mutable_data_ptr(fake)
        vars(fake).update(self._attributes)
        return fake


def mark_as_parameter(fake: Tensor) -> None:
    """Make `isinstance(fake, nn.Parameter)` true, which is all that `nn.Parameter` does to a subclass of `Tensor`."""
    vars(fake)["_is_param"] = True


def is_fake_tensor_error(error: Exception) -> bool:
    return type(error).__module__.startswith("torch._subclasses") or "FakeTensor" in str(error)


def temporary_aten_kernels() -> AbstractContextManager[torch.library.Library]:
    """A library of replacements for aten's kernels, which are taken out again when the block ends."""
    return torch.library._scoped_library("aten", "IMPL")


@contextmanager
def _replaced(owner: object, name: str, value: object) -> Iterator[None]:
    original = vars(owner)[name]
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


def quiet_fake_tensors() -> AbstractContextManager[None]:
    """Fake tensors log each error before they raise it."""
    return _replaced(logging.getLogger("torch._subclasses.fake_tensor"), "disabled", True)


@contextmanager
def onednn_disabled() -> Iterator[None]:
    """`torch.backends.mkldnn.flags` would also set oneDNN's other switches."""
    was_enabled = torch._C._get_mkldnn_enabled()
    torch._C._set_mkldnn_enabled(False)
    try:
        yield
    finally:
        torch._C._set_mkldnn_enabled(was_enabled)


def replaced_fake_tolist(tolist: Callable[[Tensor], object]) -> AbstractContextManager[None]:
    """`FakeTensor.tolist` is written in Python, so no torch function mode sees it."""
    return _replaced(FakeTensor, "tolist", tolist)


@contextmanager
def replaced_random_state(get: Callable[[], Tensor], put: Callable[[Tensor], object]) -> Iterator[None]:
    """Activation checkpointing saves and rewinds the generator through these two functions."""
    with _replaced(torch, "get_rng_state", get), _replaced(torch, "set_rng_state", put):
        yield


@contextmanager
def static_transformer_layers() -> Iterator[None]:
    """Keep `torch.nn`'s transformer layers from their fused path, and from reading a mask to see if it is causal.

    torch reads the mask only to learn whether it may skip it, and applying it gives the same result.
    """

    def causal_if_stated(mask: Tensor | None, is_causal: bool | None = None, size: int | None = None) -> bool:
        return bool(is_causal)

    with (
        _replaced(torch.backends.mha, "_is_fastpath_enabled", False),
        _replaced(nn.modules.transformer, "_detect_is_causal_mask", causal_if_stated),
    ):
        yield


def allowing_recompiles(limit: int) -> Any:
    """torch counts the graphs of each function, and all blocks of a class share one `forward`.

    They must not share a graph if only one has a hook, which by default torch does not look at.
    """
    import torch._dynamo

    limit = max(limit, torch._dynamo.config.recompile_limit)
    return torch._dynamo.config.patch(recompile_limit=limit, skip_nnmodule_hook_guards=False)


def write_count(tensor: Tensor) -> int:
    """It rises with each change in place. A tensor made in inference mode keeps no count."""
    return -1 if tensor.is_inference() else tensor._version
