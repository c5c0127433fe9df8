"""Building a model without drawing its weights."""

from typing import Any

from torch.overrides import TorchFunctionMode


class SkipDraws(TorchFunctionMode):
    """Weights that will be overwritten, or never read, need no random values. Untouched, their pages take no memory."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in ("uniform_", "normal_", "erfinv_", "kaiming_uniform_"):
            return args[0] if args else kwargs["tensor"]
        return func(*args, **(kwargs or {}))
