"""FSDP2: each rank has a shard of every weight, of its gradient and of its optimizer state."""

import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, distribute_tensor

from modelzoo.device.blocks import blocks_of
from modelzoo.device.distributed import Distributed, RankUpdater, StepModule
from modelzoo.device.hollow import hollow_model, replace_values
from modelzoo.device.host import Inputs, Step
from modelzoo.device.shard_guards import USE_DDP, ForwardGuard, check_shardable
from modelzoo.device.shards import gathered, local_shard, sharded_like
from modelzoo.device.store import DiskStore
from modelzoo.device.torch_internals import NormBase, gradient_hooks
from modelzoo.device.updater import Updater
from modelzoo.device.weights import Weights
from modelzoo.errors import RunError

# To reduce only after the last micro-batch, a rank holds the whole gradient. It may take this much of the memory.
WHOLE_GRADIENTS_SHARE = 0.1
_KEPT_IN_FLOAT32 = (NormBase, nn.LayerNorm, nn.RMSNorm, nn.GroupNorm, nn.Embedding)


def _is_stock(module: nn.Module) -> bool:
    return type(module).forward.__module__.startswith(("torch.", "modelzoo."))


class ShardedWeights(Weights):
    """Reading a sharded tensor gathers it, so every rank must read the same tensors in the same order."""

    def read(self, tensor: Tensor) -> Tensor:
        return super().read(gathered(tensor.detach()))

    def write(self, tensor: Tensor, value: Tensor) -> None:
        super().write(tensor, self.place(value, tensor) if isinstance(tensor, DTensor) else value)

    def place(self, value: Tensor, weight: Tensor) -> Tensor:
        if not isinstance(weight, DTensor) or not value.dim():
            return super().place(value, weight)
        if value.shape == weight.shape:
            return sharded_like(weight, value)
        return distribute_tensor(value.to(weight.device), weight.device_mesh, [Replicate()], src_data_rank=None).clone()


class ShardedUpdater(RankUpdater):
    """Updates this rank's shards."""

    def _gradients(self, weights: dict[str, Tensor]) -> list[Tensor]:
        """This rank's shard of each. A whole tensor that was put in `.grad` is sharded first."""
        for weight in weights.values():
            if weight.grad is not None and not isinstance(weight.grad, DTensor):
                weight.grad = ShardedWeights().place(weight.grad, weight)
        return [local_shard(gradient) for gradient in super()._gradients(weights)]

    def gradient_norm(self) -> Tensor:
        _, any_weight = next(iter(self.named_weights()))
        squares = super().gradient_norm().square().to(any_weight.device)
        dist.all_reduce(squares)
        return squares.sqrt()

    def apply(self, divisor: Tensor | None, skip: Tensor | None) -> None:
        for shard in self._gradients(self._with_gradients()):
            if divisor is not None:
                shard /= divisor
        super().apply(None, skip)
        # State of another shape than its weight, such as Adafactor's, is kept whole, as it would be after a resume.
        for weight, state in self.optimizer.state.items():
            for key, value in state.items():
                if isinstance(value, DTensor) and value.shape != weight.shape:
                    state[key] = value.redistribute(placements=[Replicate()])


class Sharded(Distributed):
    """FSDP2. The model's weights are `DTensor`s, which can be edited in place, frozen and unfrozen, but not replaced."""

    weights = ShardedWeights()

    def build(self, make_model: Callable[[], nn.Module]) -> nn.Module:
        """The first rank makes a single process's weights, on disk, and sends them out block by block."""
        return self._build(make_model, is_loaded_later=False)

    def build_for_loading(self, make_model: Callable[[], nn.Module]) -> nn.Module:
        return self._build(make_model, is_loaded_later=True)

    def _build(self, make_model: Callable[[], nn.Module], is_loaded_later: bool) -> nn.Module:
        mesh = init_device_mesh(self.host.type, (self.ranks.size,))
        folder = Path(self.options.scratch_dir or tempfile.gettempdir()) / f".weights-of-rank-{self.ranks.rank}"
        with closing(DiskStore(folder)) as store:
            model = hollow_model(make_model) if is_loaded_later or not self.ranks.leads else None
            if model is None:
                with store.within_capacity(), store.placing():
                    model = make_model()
            self._wrapped = StepModule(self._with_sync_batchnorm(model))
            check_shardable(self._wrapped.model)
            attributes = {name: dict(vars(weight)) for name, weight in self._wrapped.named_parameters()}
            self._keep_outline(self._wrapped.model)
            for block in (*blocks_of(self._wrapped.model), self._wrapped):
                weights = [weight for weight in block.parameters() if not isinstance(weight, DTensor)]
                stored = [weight.data for weight in weights]
                for weight in weights:
                    self._give_values(weight, from_first_rank=not is_loaded_later)
                self._shard(block, mesh)
                store.release(*stored)
        shutil.rmtree(folder, ignore_errors=True)
        for name, weight in self._wrapped.named_parameters():  # such as `requires_dense`
            vars(weight).update(attributes[name])
        gathering = [module for module in self._wrapped.modules() if isinstance(module, FSDPModule)]
        self._guard = ForwardGuard(self._wrapped, gathering)
        gradient_bytes = sum(weight.nbytes for weight in self._wrapped.parameters() if weight.requires_grad)
        self._reduces_once = not self.ranks.max(int(gradient_bytes > WHOLE_GRADIENTS_SHARE * self.total_memory()))
        return self.adopt(self._wrapped.model)

    def _give_values(self, weight: nn.Parameter, from_first_rank: bool) -> None:
        if weight.is_meta:
            replace_values(weight, torch.empty_like(weight, device=self.host))
        if from_first_rank:
            weight.data = weight.data.to(self.host).contiguous()
            dist.broadcast(weight.data, 0)

    @property
    def weight_shards(self) -> int:
        return self.ranks.size

    def _has_spare_gradients(self) -> bool:
        return self._reduces_once

    def _shard(self, block: nn.Module, mesh: DeviceMesh) -> None:
        """A block of stock layers is gathered in 16 bits, to which autocast would round its matrices anyway.

        Its norms stay in float32, and so do the root's embeddings and a user's own layers, which may switch autocast off.
        So the forward pass is that of one process.
        """
        policy = MixedPrecisionPolicy()
        if self.mixed_dtype and block is not self._wrapped and all(map(_is_stock, block.modules())):
            for module in block.modules():
                if isinstance(module, _KEPT_IN_FLOAT32) and module is not block and list(module.parameters()):
                    fully_shard(module, mesh=mesh, reshard_after_forward=True)
            if not isinstance(block, _KEPT_IN_FLOAT32):
                policy = MixedPrecisionPolicy(
                    getattr(torch, self.mixed_dtype), torch.float32, cast_forward_inputs=False
                )
        fully_shard(block, mesh=mesh, reshard_after_forward=True, mp_policy=policy)

    def train(self, step: Step, inputs: Inputs, loss_scale: Tensor | None = None, last: bool = True) -> Tensor:
        self._wrapped.set_requires_gradient_sync(last or not self._reduces_once)  # type: ignore[operator]
        return super().train(step, inputs, loss_scale, last)

    def _forward(self, step: Step, inputs: Inputs) -> Any:
        self._guard.begin()
        result = self._wrapped(step, inputs)
        self._guard.check_ranks_agree(self.ranks)
        return result

    def explain(self, error: RuntimeError) -> RunError | None:
        if "mixed torch.Tensor and DTensor" not in str(error):
            return super().explain(error)
        return RunError(
            "A block's weight was used outside that block's own forward, where FSDP has only a shard of it. Call the block "
            f"itself and not its layers, put a penalty on weights in the optimizer's weight_decay, {USE_DDP} torch says: {error}"
        )

    def _attach(self) -> Updater | None:
        if self.optimizer is None:
            return None
        return ShardedUpdater(self.model.named_parameters, self.optimizer, self.transforms)

    @contextmanager
    def _watching_host(self) -> Iterator[None]:
        """FSDP gathers from the shards that it made, into tensors of its own, so it would miss these changes."""
        before = self._storages()
        with super()._watching_host():
            yield
        after = self._storages()
        for name in sorted(before.keys() | after.keys()):
            if before.get(name) != after.get(name):
                raise RunError(
                    f"{name} was added, removed or replaced after FSDP had sharded the model. Edit weights in place, "
                    "make the change where the model is built, or set distributed_strategy to ddp."
                )
        for name, weight in self.model.named_parameters():
            if gradient_hooks(weight):
                raise RunError(
                    f"{name} has a gradient hook, which FSDP would never call. Edit the gradients before the update "
                    "instead, or set distributed_strategy to ddp."
                )

    def _storages(self) -> dict[str, tuple[int, torch.UntypedStorage]]:
        """Assigning to a `DTensor`'s `.data` leaves its shard as it was, and shows only in its own storage."""
        return {name: (id(weight), weight.untyped_storage()) for name, weight in self.model.named_parameters()}
