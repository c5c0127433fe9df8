"""One run on several ranks: what DDP and FSDP2 share, and DDP itself, which has a whole model on each rank."""

import gc
import inspect
import re
import signal
import threading
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from modelzoo.device.eager import Eager
from modelzoo.device.host import Inputs, Step
from modelzoo.device.options import EMULATOR_OPTIONS, GPU_OPTIONS
from modelzoo.device.process_group import Group
from modelzoo.device.updater import LocalUpdater, Updater
from modelzoo.errors import RunError

# Each rank keeps its buffers between steps. Older releases of torch have another name for that option.
_HAS_NEW_NAME = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
_OWN_BUFFERS: dict[str, Any] = {"forward_sync_buffers" if _HAS_NEW_NAME else "broadcast_buffers": False}


class StepModule(nn.Module):
    """What torch wraps, so that the user's model keeps its class, its names and all its methods."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, step: Step, inputs: Inputs) -> Tensor:
        return step(self.model, *inputs).clone()  # FSDP warns of a result that is a view


class RankUpdater(LocalUpdater):
    """Updates this rank's weights. torch sums the gradients of the model's weights across ranks, and no others."""

    def apply(self, divisor: Tensor | None, skip: Tensor | None) -> None:
        if any(weight.grad is not None for _, weight in self._others):
            raise RunError(
                "The optimizer trains a tensor that is no parameter of the model, so its gradient is not summed across "
                "ranks. Assign it to a module of the model, as an nn.Parameter."
            )
        super().apply(divisor, skip)


class Distributed(Eager):
    """This rank's CPU or GPU, in the process group that torchrun has started."""

    ranks: Group

    def __init__(self, local: Eager) -> None:
        super().__init__(local.options)
        self.name = local.name
        self.mixed_dtype = local.mixed_dtype
        self.host = local.host
        self.asynchronous = local.asynchronous
        self._buffers_differ = False
        with ExitStack() as cleanup:
            cleanup.callback(local.close)
            self.ranks = Group(self.host)
            self._cleanup = cleanup.pop_all()

    def idle_options(self) -> tuple[str, ...]:
        return EMULATOR_OPTIONS if self.host.type == "cuda" else (*EMULATOR_OPTIONS, *GPU_OPTIONS, "sync_batchnorm")

    def _with_sync_batchnorm(self, model: nn.Module) -> nn.Module:
        wanted = self.options.sync_batchnorm and self.host.type == "cuda"
        return nn.SyncBatchNorm.convert_sync_batchnorm(model) if wanted else model

    def train(self, step: Step, inputs: Inputs, loss_scale: Tensor | None = None, last: bool = True) -> Tensor:
        self._buffers_differ = True
        return super().train(step, inputs, loss_scale, last)

    def infer(self, step: Step, inputs: Inputs) -> Any:
        self.sync()
        return super().infer(step, inputs)

    def sync(self) -> None:
        """Every rank evaluates with the first one's buffers, which are those that get saved."""
        if self._buffers_differ:
            for buffer in self.model.buffers():
                shared = buffer.contiguous()
                dist.broadcast(shared, 0)
                buffer.copy_(shared)
        self._buffers_differ = False

    def explain(self, error: RuntimeError) -> RunError | None:
        if not isinstance(error, dist.DistError) and not re.search(r"gloo/transport|by peer|NCCL", str(error)):
            return super().explain(error)
        if threading.current_thread() is threading.main_thread():
            # torchrun is about to send it, before this could be logged.
            previous = signal.signal(signal.SIGTERM, signal.SIG_IGN)
            self._cleanup.callback(signal.signal, signal.SIGTERM, previous or signal.SIG_DFL)
        if "NCCL" in str(error):  # it may as well be this rank's driver, network or memory
            return RunError(f"NCCL failed on rank {self.ranks.rank}. NCCL_DEBUG=INFO tells more. torch says: {error}")
        return RunError(
            f"Rank {self.ranks.rank} lost another rank, which died or cannot be reached; that one's log has the cause. "
            "The same command, or torchrun's --max-restarts, carries on from the last checkpoint."
        )

    def _drop_wrapper(self) -> None:
        if vars(self).pop("_wrapped", None) is not None:
            gc.collect()

    def close(self) -> None:
        with self._cleanup:
            # If DDP were the last to hold the group, it would join gloo's threads while holding the GIL, and could hang.
            self._drop_wrapper()
            self.ranks.close()


class Replicated(Distributed):
    """DDP: every rank has the whole model, and the gradients are all-reduced in the last backward pass."""

    _wrapped: DistributedDataParallel
    _wrapped_weights: tuple[tuple[object, ...], ...] | None = None

    def build(self, make_model: Callable[[], nn.Module]) -> nn.Module:
        return super().build(lambda: self._with_sync_batchnorm(make_model()))

    def _attach(self) -> Updater | None:
        # DDP all-reduces the weights that were trainable when it was made, so another set needs another DDP. It holds
        # those weights, so no other can take the id of one.
        trainable = tuple((id(one), one.shape, one.dtype) for one in self.model.parameters() if one.requires_grad)
        if self.optimizer is None:
            return None
        if trainable != self._wrapped_weights:
            self._wrap()
            self._wrapped_weights = trainable
        return RankUpdater(self.model.named_parameters, self.optimizer, self.transforms)

    def _wrap(self) -> None:
        self._drop_wrapper()  # which takes its hooks off the weights
        module = StepModule(self.model)
        if self.host.type == "cpu":  # torch warns when it looks for unused weights and finds none
            module.unused = nn.Parameter(torch.zeros(1))
        # Looking for them also fixes the order of the sums, which a resumed run has to repeat.
        self._wrapped = DistributedDataParallel(
            module, find_unused_parameters=True, gradient_as_bucket_view=True, **_OWN_BUFFERS
        )

    def train(self, step: Step, inputs: Inputs, loss_scale: Tensor | None = None, last: bool = True) -> Tensor:
        self._catch_up()
        with nullcontext() if last else self._wrapped.no_sync():
            return super().train(step, inputs, loss_scale, last)

    def _forward(self, step: Step, inputs: Inputs) -> Any:
        return self._wrapped(step, inputs) if torch.is_grad_enabled() else step(self.model, *inputs)
