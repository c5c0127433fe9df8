"""Large float32 matmuls through oneDNN, on the CPUs where torch's own choice is slow.

torch gives them to MKL, which is slower than oneDNN on AMD's cores with AVX-512. The switch sits under `mm` and
`addmm`, so that backward passes, the emulator and a user's `nn.Linear` all get it, and graphs do not change. It goes
by the CPU and the shapes, never by timing, because a resumed run must round as the first one did. On other CPUs
oneDNN is up to twice as slow for some shapes and hardly faster for any.
"""

import functools
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from modelzoo.device.torch_internals import onednn_linear

LEAST_MULTIPLIES = 1 << 25  # below this MKL is as quick
# oneDNN compiles and keeps nearly 1 MB of code for each shape. Taking only multiples of this keeps the shapes few when
# every batch has a length of its own.
SIDE_MULTIPLE = 64

_users: list[None] = []  # one entry for each open block, on any thread


def suits_this_cpu() -> bool:
    if not hasattr(torch.cpu, "get_capabilities") or not hasattr(torch.library, "get_kernel"):
        return False  # an older torch
    cpu = torch.cpu.get_capabilities()
    return bool(cpu.get("avx512_f") and cpu["cpu_name"].startswith("AMD") and torch.backends.mkldnn.is_available())


@contextmanager
def fast_products() -> Iterator[None]:
    """For commands only, since it replaces `aten::mm` and `aten::addmm` for the life of the process.

    Outside this block, and with `torch.backends.mkldnn.enabled` off, they pass every call on to torch's own kernels.
    """
    if not suits_this_cpu():
        yield
        return
    _install()
    _users.append(None)
    try:
        yield
    finally:
        _users.pop()


def add_product(total: Tensor, a: Tensor, b: Tensor, overwrite: bool) -> None:
    """`total += a @ b`, or with `overwrite` `total = a @ b`. MKL does either without a temporary, and oneDNN cannot."""
    if not _takes(a, b):
        total.addmm_(a, b, beta=int(not overwrite))
    elif overwrite:
        total.copy_(a @ b)
    else:
        total += a @ b


def _takes(a: Tensor, b: Tensor) -> bool:
    if not _users or a.dim() != 2 or b.dim() != 2 or a.numel() * b.shape[1] < LEAST_MULTIPLIES:
        return False
    return (
        a.shape[1] == b.shape[0]
        and not any(side % SIDE_MULTIPLE for side in (*a.shape, b.shape[1]))
        and all(x.dtype == torch.float32 and (x.is_contiguous() or x.T.is_contiguous()) for x in (a, b))
        and bool(torch.backends.mkldnn.enabled)
    )


def _matmul(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    # oneDNN copies a transposed left side, as in a weight's gradient. The mirrored matmul may copy less.
    if bias is None and not a.is_contiguous() and a.numel() > b.numel() + len(a) * b.shape[1]:
        return onednn_linear(b.T, a, None).T.contiguous()
    return onednn_linear(a, b.T, bias)


@functools.cache
def _install() -> torch.library.Library:
    """The cache keeps the library alive: taking a kernel out is unsafe while another thread may be calling it."""
    plain_mm, plain_addmm = (torch.library.get_kernel(f"aten::{name}", "CPU") for name in ("mm", "addmm"))

    def mm(keys: Any, a: Tensor, b: Tensor) -> Tensor:
        return _matmul(a, b) if _takes(a, b) else plain_mm.call_boxed(keys, a, b)

    def addmm(keys: Any, bias: Tensor, a: Tensor, b: Tensor, **factors: Any) -> Tensor:
        if not factors and _takes(a, b) and bias.shape == b.shape[1:] and bias.dtype == a.dtype:
            return _matmul(a, b, bias.contiguous())
        return plain_addmm.call_boxed(keys, bias, a, b, **factors)

    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        library.impl("mm", mm, "CPU", with_keyset=True)
        library.impl("addmm", addmm, "CPU", with_keyset=True)
    return library
