"""One run on several ranks: torch's DDP, with a whole model on each, or FSDP2, with a shard of it."""

import gc
import re
import shutil
import signal
import tempfile
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, nullcontext
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, distribute_tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from modelzoo.device.base import EMULATOR_OPTIONS, Step
from modelzoo.device.eager import Eager
from modelzoo.device.process_group import Group
from modelzoo.device.store import DiskStore
from modelzoo.errors import InputError, RunError


class _Stepper(nn.Module):
    """What torch wraps, so that the user's model keeps its class, its names and all its methods."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, step: Step, inputs: tuple[Any, ...]) -> Any:
        return step(self.model, *inputs).clone()  # FSDP warns of a result that is a view


class Distributed(Eager):
    ranks: Group

    def __init__(self, local: Eager) -> None:
        self.name, self.options, self.half = local.name, local.options, local.half
        self.host, self.asynchronous = local.host, local.asynchronous
        self.ranks = Group(self.host)
        self._buffers_differ = False

    def idle_options(self) -> tuple[str, ...]:
        return EMULATOR_OPTIONS if self.host.type == "cuda" else (*EMULATOR_OPTIONS, "allow_tf32", "sync_batchnorm")

    def _with_shared_statistics(self, model: nn.Module) -> nn.Module:
        wanted = self.options.sync_batchnorm and self.host.type == "cuda"
        return nn.SyncBatchNorm.convert_sync_batchnorm(model) if wanted else model

    def train(self, step: Step, inputs: tuple[Any, ...], loss_scale: Tensor | None = None, last: bool = True) -> Tensor:
        self._buffers_differ = True
        return super().train(step, inputs, loss_scale, last)

    def infer(self, step: Step, inputs: tuple[Any, ...]) -> Any:
        self.sync()
        return super().infer(step, inputs)

    def sync(self) -> None:
        """Every rank evaluates with the first one's buffers, which are those that get saved."""
        for buffer in self.model.buffers() if self._buffers_differ else ():
            dist.broadcast(shared := buffer.contiguous(), 0)
            buffer.copy_(shared)
        self._buffers_differ = False

    def explain(self, error: RuntimeError) -> RunError | None:
        if not isinstance(error, dist.DistError) and not re.search(r"gloo/transport|by peer|NCCL", str(error)):
            return super().explain(error)
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, signal.SIG_IGN)  # torchrun is about to send it, before this could be printed
        return RunError(
            f"Rank {self.ranks.rank} lost another rank, which died or cannot be reached; that one's log has the cause. "
            "The same command, or torchrun's --max-restarts, carries on from the last checkpoint."
        )

    def close(self) -> None:
        # If DDP were the last to hold the group, it would join gloo's threads while holding the GIL, and could hang.
        vars(self).pop("_wrapped", None)
        gc.collect()
        self.ranks.close()


class Replicated(Distributed):
    def build(self, make_model: Callable[[], nn.Module]) -> nn.Module:
        return super().build(lambda: self._with_shared_statistics(make_model()))

    def start(self, optimizer: Optimizer | None) -> None:
        super().start(optimizer)
        if optimizer is not None:
            stepper = _Stepper(self.model)
            if self.host.type == "cpu":  # torch warns when it looks for unused weights and finds none
                stepper.unused = nn.Parameter(torch.zeros(1))
            # Looking for them also fixes the order of the sums, which a resumed run has to repeat.
            self._wrapped = DistributedDataParallel(stepper, find_unused_parameters=True, forward_sync_buffers=False)

    def train(self, step: Step, inputs: tuple[Any, ...], loss_scale: Tensor | None = None, last: bool = True) -> Tensor:
        with nullcontext() if last else self._wrapped.no_sync():
            return super().train(step, inputs, loss_scale, last)

    def _forward(self, step: Step, inputs: tuple[Any, ...]) -> Any:
        return self._wrapped(step, inputs) if torch.is_grad_enabled() else step(self.model, *inputs)


class Sharded(Distributed):
    def build(self, make_model: Callable[[], nn.Module]) -> nn.Module:
        """The model is made on disk, by its own code and so with a single process's weights, then sharded block by block."""
        mesh = init_device_mesh(self.host.type, (self.ranks.size,))
        folder = Path(self.options.model_dir or tempfile.gettempdir()) / f".weights-of-rank-{self.ranks.rank}"
        with closing(DiskStore(folder)) as store:
            with store.placing():
                self._wrapped = _Stepper(self._with_shared_statistics(make_model()))
            for name, weight in self._wrapped.model.named_parameters():
                if not weight.dim():
                    raise InputError(f"FSDP cannot shard {name}, which has no axis. Give it the shape [1], or use ddp.")
            uses = Counter(weight for _, weight in self._wrapped.named_parameters(remove_duplicate=False))
            for block in (*_blocks(self._wrapped.model, uses), self._wrapped):
                whole = [weight.data for weight in block.parameters() if not isinstance(weight, DTensor)]
                fully_shard(block, mesh=mesh, reshard_after_forward=True)
                store.release(*whole)
        shutil.rmtree(folder, ignore_errors=True)
        return self.adopt(self._wrapped.model)

    def _forward(self, step: Step, inputs: tuple[Any, ...]) -> Any:
        return self._wrapped(step, inputs)

    def _shards(self) -> list[Tensor]:
        return [gradient.to_local() for gradient in self._gradients()]  # type: ignore[attr-defined]

    def gradient_norm(self) -> Tensor:
        squares = torch.nn.utils.get_total_norm(self._shards()).square().to(self.host)
        dist.all_reduce(squares)
        return squares.sqrt()

    def update(
        self,
        optimizer: Optimizer,
        divisor: Tensor | None = None,
        clip_value: float | None = None,
        skip: Tensor | None = None,
    ) -> None:
        for shard in self._shards():
            if divisor is not None:
                shard /= divisor
            if clip_value is not None:
                shard.clamp_(-clip_value, clip_value)
        super().update(optimizer, skip=skip)
        # State of another shape than its weight, such as Adafactor's, is kept whole, as it would be after a resume.
        for weight, state in optimizer.state.items():
            for key, value in state.items():
                if isinstance(value, DTensor) and value.shape != weight.shape:
                    state[key] = value.redistribute(placements=[Replicate()])

    def read(self, tensor: Tensor) -> Tensor:
        return super().read(tensor.detach().full_tensor() if isinstance(tensor, DTensor) else tensor)  # type: ignore[attr-defined]

    def write(self, tensor: Tensor, value: Tensor) -> None:
        super().write(tensor, self.place(value, tensor) if isinstance(tensor, DTensor) else value)

    def place(self, value: Tensor, weight: Tensor) -> Tensor:
        if not isinstance(weight, DTensor) or not value.dim():
            return super().place(value, weight)
        placements = weight.placements if value.shape == weight.shape else [Replicate()]
        return distribute_tensor(value.to(self.host), weight.device_mesh, placements, src_data_rank=None).clone()


def _blocks(module: nn.Module, uses: Counter[nn.Parameter]) -> Iterator[nn.Module]:
    """The members of the model's outermost lists, but for those that share a weight with anything outside them."""
    for child in module.children():
        own = Counter(weight for _, weight in child.named_parameters(remove_duplicate=False))
        is_member = isinstance(module, nn.ModuleList | nn.Sequential) and not isinstance(
            child, nn.ModuleList | nn.ModuleDict
        )
        if is_member and own and all(uses[weight] == times for weight, times in own.items()):
            yield child
        else:
            yield from _blocks(child, uses)
