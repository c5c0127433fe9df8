"""The one training loop, and what surrounds it."""

from modelzoo.common.trainer.callbacks import Callback
from modelzoo.common.trainer.results import Results

__all__ = ["Callback", "Results"]
