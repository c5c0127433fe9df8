"""`cerebras.pytorch.distributed`. Here the input function runs in the user's own process, so there are no streamers."""

from dataclasses import dataclass, field

from modelzoo.common.cstorch.missing import explain_missing

__all__ = [
    "ClusterConfig", "get_ordinal", "get_streaming_batch_size", "get_streaming_rank", "is_master_ordinal", "is_streamer",
    "num_streamers", "num_tasks",
]  # fmt: skip
__getattr__ = explain_missing(__name__, __all__)


@dataclass
class ClusterConfig:
    """Only `num_csx` has an effect, on the plan. It is a dataclass, since scripts hand it to argument parsers."""

    mgmt_address: str | None = None
    mgmt_namespace: str | None = None
    credentials_path: str | None = None
    num_csx: int = 1
    max_wgt_servers: int = 0
    max_act_per_csx: int = 0
    num_workers_per_csx: int = 1
    job_labels: list[str] = field(default_factory=list)
    job_priority: str = "p2"
    job_time_sec: int | None = None
    mount_dirs: list[str] = field(default_factory=list)
    python_paths: list[str] = field(default_factory=list)
    disable_version_check: bool = False
    cbcore_image: str | None = None
    workflow_id: str | None = None
    notifications: list[str] = field(default_factory=list)
    automount: bool = True
    mount_all: bool = True
    disable_mount_check: bool = True


def is_streamer() -> bool:
    return False


def num_streamers() -> int:
    return 0


def get_streaming_rank() -> int:
    raise AssertionError("Only a streamer has a streaming rank, and this process is none. Ask is_streamer() first.")


def get_streaming_batch_size(effective_batch_size: int, global_rank: int | None = None) -> int:
    return effective_batch_size


def is_master_ordinal() -> bool:
    return True


def get_ordinal() -> int:
    return 0


def num_tasks() -> int:
    return 1
