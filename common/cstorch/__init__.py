"""`cerebras.pytorch`, for users' own training loops. `modelzoo.compat` gives it that name; docs/cluster.md is its manual.

On the CPU and GPU backends everything is ordinary, eager PyTorch. On CSX a traced function is captured once for each
executor (`replaying.py`), and the optimizers, schedulers and scalers that it calls only say what each replay is to do.
"""

from modelzoo.common.cstorch import amp, backends, distributed, optim, sparse, utils
from modelzoo.common.cstorch.closures import checkpoint_closure, step_closure
from modelzoo.common.cstorch.missing import explain_missing
from modelzoo.common.cstorch.models import compile
from modelzoo.common.cstorch.session import backend, current_executor, current_torch_device, use_cs
from modelzoo.common.cstorch.storage import load, save
from modelzoo.common.cstorch.tensors import (
    current_pol,
    from_numpy,
    full,
    full_like,
    make_constant,
    name_scope,
    ones,
    ones_like,
    pol,
    tensor,
    to_numpy,
    zeros,
    zeros_like,
)
from modelzoo.common.cstorch.tracing import trace
from modelzoo.common.cstorch.utils.data import summarize_scalar, summarize_tensor
from modelzoo.common.pytorch import metrics

__version__ = "2.10.0"  # the release whose interface this follows
__all__ = [
    "amp", "backend", "backends", "checkpoint_closure", "compile", "current_executor", "current_pol",
    "current_torch_device", "distributed", "from_numpy", "full", "full_like", "load", "make_constant", "metrics",
    "name_scope", "ones", "ones_like", "optim", "pol", "save", "sparse", "step_closure", "summarize_scalar",
    "summarize_tensor", "tensor", "to_numpy", "trace", "use_cs", "utils", "zeros", "zeros_like",
]  # fmt: skip
__getattr__ = explain_missing(__name__, __all__)
