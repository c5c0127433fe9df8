"""Checkpoints: safetensors with a JSON header. docs/checkpoints.md gives the format."""

from modelzoo.common.checkpoints.file import Checkpoint
from modelzoo.common.mdl_file import DamagedCheckpoint

__all__ = ["Checkpoint", "DamagedCheckpoint"]
