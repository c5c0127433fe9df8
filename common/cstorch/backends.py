"""`cerebras.pytorch.backends.csx`, a tree of flags. Setting one that does not exist is an `AttributeError`."""

from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

from modelzoo.common.cstorch.missing import explain_missing

__all__ = ["csx"]
__getattr__ = explain_missing(__name__, __all__)


@dataclass(slots=True)
class Precision:
    """The emulator's `precision_opt_level`."""

    optimization_level: int = 1


@dataclass(slots=True)
class Performance:
    """The micro-batch of the plan. The emulator itself runs a loop's batch whole."""

    micro_batch_size: Any = "auto"
    transfer_processes: int = 5


@dataclass(slots=True)
class Debug:
    """Only `retrace_every_iteration` has an effect here."""

    retrace_every_iteration: bool = False
    compile_crd_memory_gi: int | None = None
    execute_crd_memory_gi: int | None = None
    wrk_memory_gi: int | None = None
    act_memory_gi: int | None = None
    cmd_memory_gi: int | None = None
    wgt_memory_gi: int | None = None
    chf_memory_gi: int | None = None
    lazy_initialization: bool = True
    drop_data: bool = False
    implicit_cast_cb16_to_fp32: bool = False
    ini: Any = field(default_factory=SimpleNamespace)
    debug_args: Any = field(default_factory=SimpleNamespace)


@dataclass(slots=True)
class Flags:
    """The root of the tree."""

    precision: Precision = field(default_factory=Precision)
    performance: Performance = field(default_factory=Performance)
    debug: Debug = field(default_factory=Debug)


csx = Flags()
