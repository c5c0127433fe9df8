"""The CPU and the GPU, which run a step as ordinary PyTorch."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from modelzoo.console import log
from modelzoo.device.base import Compiled, Device, Workload
from modelzoo.device.blocks import blocks_of
from modelzoo.device.emulator.compiler.cache import PlanCache
from modelzoo.device.host import Inputs, Step
from modelzoo.device.kernels.chunked_loss import compiling_loss
from modelzoo.device.options import GPU_OPTIONS, DeviceOptions
from modelzoo.device.torch_internals import allowing_recompiles, has_fast_bfloat16, module_hooks
from modelzoo.device.transforms import TransformChain
from modelzoo.device.updater import LocalUpdater, Updater
from modelzoo.errors import InputError
from modelzoo.memory import usable_memory

VARIANTS_OF_A_BLOCK = 8  # shapes and masks for which one is compiled, before torch runs it eagerly


class Eager(Device):
    """A device on which the host's model is the one that runs, so that a change to it needs no passing on."""

    def __init__(self, options: DeviceOptions) -> None:
        super().__init__()
        self.options = options
        self._outline: nn.Module | None = None  # of a model on a GPU, to plan its memory by
        self._compiled: list[nn.Module] = []

    def build(self, make_model: Callable[[], nn.Module]) -> nn.Module:
        model = super().build(make_model)
        self._keep_outline(model)
        return model

    def _keep_outline(self, model: nn.Module) -> None:
        if self.host.type == "cuda":
            from modelzoo.device.gpu_memory import outline_of  # a CPU's run starts without the tracer

            self._outline = outline_of(model)

    def total_memory(self) -> int:
        return torch.cuda.mem_get_info(self.host)[1] if self.host.type == "cuda" else int(usable_memory())

    def compile(
        self, workloads: Sequence[Workload], *, validate_only: bool = False, cache: PlanCache | None = None
    ) -> Compiled:
        limits = [self._limit(workload) for workload in workloads]
        if self.host.type == "cuda":  # the ranks' GPUs may differ, and a checkpoint stores one size
            limits = [self.ranks.min(limit or sys.maxsize) for limit in limits]
        return Compiled([None if limit == sys.maxsize else limit for limit in limits], None)

    def _limit(self, workload: Workload) -> int | None:
        """A resumed run keeps its pieces if they still fit, since dropout's draws and BatchNorm depend on them."""
        if self._outline is None or workload.micro_batch_size not in ("auto", "explore"):
            return workload.asked_limit
        from modelzoo.device.gpu_memory import Room, rows_that_fit

        slots = self.options.emulator.optimizer_slots
        room = Room(self.total_memory(), bool(self.mixed_dtype), slots, self.weight_shards, self._has_spare_gradients())
        planned, earlier = rows_that_fit(self._outline.train(), workload, room), workload.earlier_rows
        return min(planned or earlier, earlier) if isinstance(earlier, int) else planned

    def _has_spare_gradients(self) -> bool:
        return self.ranks.size > 1  # DDP's buckets

    def start(self, optimizer: Optimizer | None = None, transforms: TransformChain | None = None) -> None:
        if self.options.torch_compile and optimizer is not None and not self._compiled:
            # Equal blocks share one graph, and the model's own Python, with its metrics, stays outside.
            blocks = [
                block for block in blocks_of(self.model) if not type(block).forward.__module__.startswith("torch.")
            ]
            self._compiled = blocks or [self.model]
            for module in self._compiled:
                module.compile()
        super().start(optimizer, transforms)

    @contextmanager
    def _compiling(self) -> Iterator[None]:
        with allowing_recompiles(VARIANTS_OF_A_BLOCK * len(self._compiled)), compiling_loss():
            yield

    def train(self, step: Step, inputs: Inputs, loss_scale: Tensor | None = None, last: bool = True) -> Tensor:
        with self._compiling() if self._compiled else nullcontext(), self._autocast():
            loss = self._forward(step, self._feed(inputs))
        scaled = loss if loss_scale is None else loss * loss_scale
        if self.ranks.size > 1:  # torch averages the ranks' gradients, but each loss is already weighted for their sum
            scaled = scaled * self.ranks.size
        scaled.backward()
        return loss.detach()

    def infer(self, step: Step, inputs: Inputs) -> Any:
        """Never compiled: evaluation is short, and its shapes vary."""
        stance = torch.compiler.set_stance("force_eager") if self._compiled else nullcontext()
        with stance, torch.no_grad(), self._autocast():
            return self._forward(step, self._feed(inputs))

    def _forward(self, step: Step, inputs: Inputs) -> Any:
        return step(self.model, *inputs)

    def _autocast(self) -> AbstractContextManager[object]:
        return torch.autocast(self.host.type, getattr(torch, self.mixed_dtype)) if self.mixed_dtype else nullcontext()

    def _attach(self) -> Updater | None:
        if self.optimizer is None:
            return None
        return LocalUpdater(self.model.named_parameters, self.optimizer, self.transforms)

    def _watching_host(self) -> AbstractContextManager[None]:
        return self._recompiling_for_hooks() if self.options.torch_compile else nullcontext()

    @contextmanager
    def _recompiling_for_hooks(self) -> Iterator[None]:
        """torch.compile notices a changed attribute by itself, but not a hook that is added later."""
        hooks = module_hooks(self.model)
        yield
        if module_hooks(self.model) != hooks:
            torch.compiler.reset()

    def _choose_dtype(self, wanted: str, available: tuple[str, ...]) -> None:
        self.mixed_dtype = wanted if wanted in available else available[0]
        if self.mixed_dtype != wanted:
            log.info("The %s has no %s, so mixed precision uses %s.", self.name, wanted, self.mixed_dtype)

    def random_state(self) -> Tensor | None:
        return torch.cuda.get_rng_state(self.host) if self.host.type == "cuda" else None

    def set_random_state(self, state: Tensor) -> None:
        if self.host.type == "cuda":
            torch.cuda.set_rng_state(state, self.host)

    def seed_random(self, seed: int) -> None:
        if self.host.type == "cuda":
            torch.cuda.manual_seed_all(seed)


class CPU(Eager):
    """This machine's processor. Mixed precision is bfloat16 where that is fast, and otherwise float32."""

    name = "CPU"

    def __init__(self, options: DeviceOptions) -> None:
        super().__init__(options)
        if options.mixed_dtype and has_fast_bfloat16():
            self._choose_dtype(options.mixed_dtype, ("bfloat16",))
        elif options.mixed_dtype:
            log.info(
                "This CPU has no fast 16-bit arithmetic, so mixed precision runs in float32. CSX emulates 16 bits."
            )

    def idle_options(self) -> tuple[str, ...]:
        return (*super().idle_options(), *GPU_OPTIONS)


class GPU(Eager):
    """One CUDA device. Until it is closed, it is torch's current device, and torch's TF32 flags are the run's."""

    name = "GPU"
    asynchronous = True

    def __init__(self, options: DeviceOptions) -> None:
        super().__init__(options)
        if not torch.cuda.is_available():
            reason = "finds no CUDA device" if torch.backends.cuda.is_built() else "was built without CUDA"
            raise InputError(f"The run asks for a GPU, but torch {reason}. Run on CPU or CSX instead.")
        index = int(os.environ.get("LOCAL_RANK", torch.cuda.current_device()))
        if index >= (available := torch.cuda.device_count()):
            raise InputError(f"This node has {available} GPUs, and more ranks than that. Lower --nproc_per_node.")
        self.host = torch.device("cuda", index)
        self._restore = ExitStack()
        self._restore.enter_context(torch.cuda.device(self.host))

        self._previous_tf32 = torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = options.allow_tf32
        if options.cudnn_benchmark:
            self._restore.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
            torch.backends.cudnn.benchmark = True
        if options.mixed_dtype:
            has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
            self._choose_dtype(options.mixed_dtype, ("bfloat16", "float16") if has_bfloat16 else ("float16",))

    def close(self) -> None:
        torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32 = self._previous_tf32
        self._restore.close()
