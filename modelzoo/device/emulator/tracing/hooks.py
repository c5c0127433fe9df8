"""What capture changes in torch while it traces, to see things that never reach the dispatcher as one op."""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from modelzoo.device import torch_internals
from modelzoo.device.emulator.arguments import with_tensors
from modelzoo.device.emulator.findings import Finding
from modelzoo.device.emulator.random_state import get_random_state, set_random_state
from modelzoo.device.emulator.tracing.frames import is_ours, lines_above, passes_calls_on
from modelzoo.device.emulator.tracing.patterns import PatternFinder
from modelzoo.device.emulator.tracing.recorder import HOST_READ_FIX, Recorder
from modelzoo.device.kernels.attention import FusedAttention
from modelzoo.device.kernels.causal_attention import CausalAttention
from modelzoo.device.torch_internals import FakeTensor

active_recorder: ContextVar[Recorder] = ContextVar("recorder")


def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    if enable_gqa and is_causal and q.dim() == 4 and k.shape == v.shape == (len(q), k.shape[1], *q.shape[2:]):
        return CausalAttention.apply(q, k, v, None, None, 0, dropout_p, scale)  # which leaves the keys grouped
    if enable_gqa:
        k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    leading = torch.broadcast_shapes(q.shape[:-2], k.shape[:-2], v.shape[:-2])

    def four_axes(x: Tensor) -> Tensor:
        x = x.expand(*leading, *x.shape[-2:]) if x.shape[:-2] != leading else x
        return x if x.dim() == 4 else x.reshape(-1, 1, *x.shape[-2:])

    if attn_mask is not None:
        if attn_mask.dtype == torch.bool:
            attn_mask = q.new_zeros(attn_mask.shape).masked_fill(~attn_mask, -math.inf)
        attn_mask = attn_mask[(None,) * (4 - attn_mask.dim())] if len(leading) == 2 else four_axes(attn_mask)
    out = FusedAttention.apply(four_axes(q), four_axes(k), four_axes(v), attn_mask, dropout_p, is_causal, scale)
    return out if len(leading) == 2 else out.reshape(*leading, *out.shape[-2:])


def _dropout(x: Tensor, p: float, train: bool) -> Tensor:
    return torch.native_dropout(x, p, train)[0] if train and p else x


def _without_onednn(call: Callable[[], Any]) -> Any:
    with torch_internals.onednn_disabled():
        return call()


def _is_text(argument: object) -> bool:
    return isinstance(argument, str)


def _is_called_by_the_model() -> bool:
    """Not by our layers or reference models: on a cluster, the vendor's own take their place."""
    callers = (file for file, _ in lines_above(sys._getframe(2)) if not passes_calls_on(file))
    return not is_ours(next(callers, ""))


class _Calls(TorchFunctionMode):
    """Sees each torch function that the step calls, though not those that it calls in turn."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder
        self.patterns = PatternFinder(recorder)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        attribute = getattr(getattr(func, "__self__", None), "__name__", "")  # of a property, as for `weight.T`
        if name != "__get__" or attribute in (
            "grad",
            "data",
        ):  # a weight may also be reached through a list or a closure
            args, kwargs = with_tensors(self.recorder.known, args, kwargs or {})
        for argument in (*args, *(kwargs or {}).values()):
            if isinstance(argument, int | float) and hasattr(argument, "on_use"):  # a Python counter under watch
                argument.on_use()
        if args and isinstance(tensor := args[0], FakeTensor) and tensor.constant is None:
            if name in ("__repr__", "__str__", "__format__"):
                return self.printed()
            if name in ("numpy", "__array__", "tolist"):
                return self.read(tensor, name)
        if name == "__set__" and attribute == "data":
            message = "The step assigns to a tensor's .data, which a graph cannot follow: it would keep the old value."
            return self.recorder.report("frozen-value", message, "Write into it instead: tensor.data.copy_(value).")
        call = partial(func, *args, **(kwargs or {}))
        if name == "lstm":  # torch would give the whole layer to oneDNN, on a host that has it
            call = partial(_without_onednn, call)
        if self.recorder.backward or name == "backward" or not _is_called_by_the_model():
            return call()
        if name == "cpu" or (name == "to" and "cpu" in filter(_is_text, (*args, *(kwargs or {}).values()))):
            self.moved_to_cpu()
        return self.patterns.see(attribute if name == "__get__" else name, call, args, kwargs or {})

    def moved_to_cpu(self) -> None:
        message = "Moving a tensor to the CPU in the step does nothing here, but a real CS-3's client refused it."
        fix = "Leave it out, and name another tensor's device where one is needed. on_host takes tensors to the host."
        self.recorder.remarks.append(Finding.at(self.recorder.source(), "refused-op", message, fix, "warning"))

    def printed(self) -> str:
        fix = "Remove it, or print from the host with on_host(print, tensor)."
        self.recorder.report("print-tensor", "The step prints a tensor, whose value is not known until it runs.", fix)
        return "<tensor>"

    def read(self, tensor: Tensor, how: str) -> Any:
        self.recorder.report("host-read", f"The step copies a tensor to Python with {how}().", HOST_READ_FIX)
        ones = np.ones(tuple(tensor.shape), np.float32 if tensor.is_floating_point() else np.int64)
        return ones.tolist() if how == "tolist" else ones


@contextmanager
def tracing(recorder: Recorder, model: nn.Module) -> Iterator[None]:
    paths = {id(module): path for path, module in model.named_modules()}
    reads = _Calls(recorder)

    def enter(module: nn.Module, args: Any) -> None:
        recorder.modules.append(paths.get(id(module), recorder.modules[-1] if recorder.modules else ""))

    def leave(module: nn.Module, args: Any, output: Any) -> None:
        recorder.modules.pop()

    with ExitStack() as stack:
        stack.callback(active_recorder.reset, active_recorder.set(recorder))
        stack.enter_context(nn.modules.module.register_module_forward_pre_hook(enter))
        stack.enter_context(nn.modules.module.register_module_forward_hook(leave, always_call=True))
        # Attention and dropout stay single nodes, however torch would decompose them on this host.
        library = stack.enter_context(torch_internals.temporary_aten_kernels())
        library.impl("scaled_dot_product_attention", _attention, "AutogradCPU")
        library.impl("dropout", _dropout, "AutogradCPU")
        stack.enter_context(torch_internals.static_transformer_layers())
        stack.enter_context(
            torch_internals.replaced_random_state(lambda: get_random_state(torch.empty(0)), set_random_state)
        )
        stack.enter_context(torch_internals.replaced_fake_tolist(lambda tensor: reads.read(tensor, "tolist")))
        for mode in (recorder.fake_mode, recorder, reads):
            stack.enter_context(mode)
        yield
