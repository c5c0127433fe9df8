"""The process's one backend, and what is going on under it."""

import atexit
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from modelzoo.common import plan_request, script_flags
from modelzoo.common.cstorch.distributed import ClusterConfig
from modelzoo.common.pytorch.undrawn import SkipDraws
from modelzoo.console import log
from modelzoo.device import open_device
from modelzoo.device.emulator.tracing.whole_step import Recording
from modelzoo.errors import InputError, RunError, suggest

_TYPES = ("CSX", "CPU", "GPU")
_IDLE_GPU_OPTIONS = ("enable_distributed", "main_process_id", "dist_backend", "init_method", "sync_batchnorm")


@dataclass
class Traced:
    """What the function that is being captured on CSX has asked for."""

    recording: Recording
    optimizers: list[Optimizer] = field(default_factory=list)  # that step, in order
    scaler: Any = None  # that has scaled a loss
    scaled_losses: int = 0
    is_unscaled: bool = False
    clears_gradients: bool = False
    set_keys: list[str] = field(default_factory=list)  # the settings of optimizers that it has changed in Python


class Backend:
    """Where a script's model runs. The flags before the script's name, and `modelzoo plan`, override its choices."""

    def __init__(
        self,
        backend_type: str,
        artifact_dir: str | Path | None = None,
        compile_dir: str | None = None,
        compile_only: bool = False,
        validate_only: bool = False,
        cluster_config: ClusterConfig | None = None,
        **others: Any,
    ) -> None:
        if str(backend_type).upper() not in _TYPES:
            raise InputError(f"There is no backend {backend_type!r}. {suggest(str(backend_type), _TYPES)}")
        if unknown := [name for name in others if name not in _IDLE_GPU_OPTIONS]:
            raise TypeError(f"cstorch.backend() got an unexpected keyword argument {unknown[0]!r}")
        self.flags = script_flags.take()
        if plan := plan_request.requested.get():
            self.flags = replace(self.flags, target_device="CSX", validate_only=True, model_dir=plan.model_dir)
        self.backend_type = self.flags.target_device or backend_type.upper()
        self.validate_only = self.is_csx and bool(
            self.flags.validate_only or (validate_only and not self.flags.compile_only)
        )
        self.is_e2e_execution = not (self.validate_only or (self.is_csx and (self.flags.compile_only or compile_only)))
        self.artifact_dir = Path(self.flags.model_dir or artifact_dir or ("cerebras_logs" if self.is_csx else "."))
        self.compile_dir = compile_dir
        self.cluster_config = cluster_config or ClusterConfig()
        self.cleanup = ExitStack()
        self.torch_device = self.cleanup.enter_context(_opened_gpu()) if self.is_gpu else torch.device("cpu")

        self.models: list[nn.Module] = []
        self._several = nn.ModuleList()
        self.optimizers: list[Any] = []
        self.sparsity: Any = None  # the `sparse.Group` that has been applied
        self.executors: list[Any] = []  # that are running, outermost first
        self.closures: list[Callable[[], object]] = []
        self.traced_functions: list[Callable[..., Any]] = []  # as they were decorated
        self.traced: Traced | None = None
        self.wafer: Any = None  # made at the first traced call on CSX
        self.device = _ModelBuilding(self)

        idle = [name for name, value in others.items() if value]
        if not self.is_csx:
            idle += [
                name for name, value in (("compile_only", compile_only), ("validate_only", validate_only)) if value
            ]
        self.report_cluster_options(idle)

    def report_cluster_options(self, others: list[str]) -> None:
        defaults = asdict(ClusterConfig()) | ({"num_csx": self.cluster_config.num_csx} if self.is_csx else {})
        idle = [name for name, value in asdict(self.cluster_config).items() if value and value != defaults.get(name)]
        if idle or others:
            log.info("No effect here: %s.", ", ".join(others + idle))

    @property
    def root(self) -> nn.Module:
        """What the device holds: the compiled model, or a list of them."""
        if len(self.models) == 1:
            return self.models[0]
        if list(self._several) != self.models:
            self._several = nn.ModuleList(self.models)
        return self._several

    @property
    def is_csx(self) -> bool:
        return self.backend_type == "CSX"

    @property
    def is_cpu(self) -> bool:
        return self.backend_type == "CPU"

    @property
    def is_gpu(self) -> bool:
        return self.backend_type == "GPU"

    @property
    def is_tracing(self) -> bool:
        return self.traced is not None

    @property
    def is_checked_by_flag(self) -> bool:
        """Whether no step runs although the script, which does not know of the flag, expects them to."""
        return bool(self.flags.validate_only or self.flags.compile_only)


@contextmanager
def _opened_gpu() -> Iterator[torch.device]:
    device = open_device("GPU")
    yield device.host
    device.close()


class _ModelBuilding:
    """`with backend.device:`. If no step will run, no weight is drawn, so that even a large model takes little memory."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._entered: list[ExitStack] = []

    @property
    def torch_device(self) -> torch.device:
        return self._backend.torch_device

    def __enter__(self) -> None:
        self._entered.append(stack := ExitStack())
        if not self._backend.is_e2e_execution:
            stack.enter_context(SkipDraws())

    def __exit__(self, *error: object) -> None:
        self._entered.pop().close()


_backends: list[Backend] = []  # one at most


def backend(backend_type: str | None = None, *args: Any, **options: Any) -> Backend:
    """Make the backend, or with no arguments return it."""
    if backend_type is None:
        if args or options:
            raise InputError("cstorch.backend() was given options and no type. Put CSX, CPU or GPU first.")
        return required_backend("cstorch.backend()")
    if _backends:
        raise RunError(f"There is a {_backends[0].backend_type} backend already. Get it with cstorch.backend().")
    _backends.append(Backend(backend_type, *args, **options))
    atexit.register(close_backend)
    return _backends[0]


def current_backend() -> Backend | None:
    return _backends[0] if _backends else None


def required_backend(who: str) -> Backend:
    if not _backends:
        raise RunError(f'{who} needs a backend. Call cstorch.backend("CSX"), or "CPU", before it.')
    return _backends[0]


def close_backend() -> None:
    """Let go of the server and the weight store. The next script may then make a backend of its own."""
    if _backends:
        _backends.pop().cleanup.close()


def current_trace() -> Traced | None:
    return _backends[0].traced if _backends else None


def current_executor() -> Any:
    if not (_backends and _backends[0].executors):
        raise RunError("No DataExecutor is running. Call this inside the loop over one.")
    return _backends[0].executors[-1]


def use_cs() -> bool:
    return bool(_backends) and _backends[0].is_csx


def current_torch_device() -> torch.device:
    return _backends[0].torch_device if _backends else torch.device("cpu")
