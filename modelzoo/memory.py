"""How much memory this process may use, how to cap it, and how to recognise that it has run out."""

import errno
import os
import re
import resource
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from modelzoo.errors import InputError, ModelZooError, RunError

PROCESS_BYTES = 10**9  # about what Python, torch and a loader take
LATER_BYTES = 4 * 10**8  # the part of that which a run imports and allocates only once it has started

# torch and NumPy have no classes for these.
_NO_MEMORY = re.compile("can't allocate memory|std::bad_alloc|CUDA out of memory|CUDA error: out of memory")
_OVERFLOW = re.compile(
    "size calculation overflowed|Stride calculation overflowed|integer multiplication overflow|Overflow when unpacking"
    "|array is too big|Maximum allowed (dimension|size) exceeded|cannot fit 'int' into an index-sized"
    "|too large to convert to C|cannot be converted to type .* without overflow"
)


def usable_memory() -> int:
    """In bytes: the machine's memory, or less under a container's or a Slurm job's limit, or under `ulimit`."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *_cgroup_limits(Path("/"))]
    for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            limits.append(limit)
    return min(limits)


def memory_for_tensors() -> int:
    """`usable_memory`, less what the process needs besides. Under `ulimit` that includes all that it has mapped."""
    rooms = [usable_memory() - PROCESS_BYTES]
    for kind, field in ((resource.RLIMIT_AS, "VmSize"), (resource.RLIMIT_DATA, "VmData")):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            rooms.append(limit - (_held_bytes(field) or 0) - LATER_BYTES)
    return max(0, min(rooms))


def _held_bytes(field: str) -> int | None:
    """A size from Linux's account of this process."""
    status = Path("/proc/self/status")
    held = re.search(rf"{field}:\s*(\d+) kB", status.read_text()) if status.exists() else None
    return int(held[1]) * 1024 if held else None


def _cgroup_limits(root: Path) -> Iterator[int]:
    """Those of this process's control group and of the groups above it, in cgroup v2 or v1."""
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    files = {"": "sys/fs/cgroup/{}/memory.max", "memory": "sys/fs/cgroup/memory/{}/memory.limit_in_bytes"}
    for line in lines:
        _, controller, group = line.split(":", 2)
        if controller in files:
            for folder in (Path(group), *Path(group).parents):
                with suppress(OSError, ValueError):  # a group without a limit has no file, or says `max`
                    yield int((root / files[controller].format(folder)).read_text())


def limit_memory(extra_bytes: int) -> None:
    """From now on, allocating more than `extra_bytes` beyond what the process holds fails. Only Linux enforces it.

    The limit is on data, not on address space, so that libraries and the weight store's mapped files do not count.
    """
    if held := _held_bytes("VmData"):
        present, ceiling = resource.getrlimit(resource.RLIMIT_DATA)
        wanted = held + extra_bytes
        if present == resource.RLIM_INFINITY or wanted < present:
            resource.setrlimit(resource.RLIMIT_DATA, (wanted, ceiling))


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    return isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and bool(_NO_MEMORY.search(str(error))))


def explain_too_large(error: BaseException) -> ModelZooError | None:
    """A short error for a lack of memory, or for a size that overflows before any memory is asked for."""
    advice = "Look for a number that is too large in the params and the flags."
    if is_out_of_memory(error):
        return RunError(f"This needs more than the {gigabytes(usable_memory())} of memory that there is. {advice}")
    if _OVERFLOW.search(str(error)):
        return InputError(f"A number, or the size of a tensor, overflows its type. {advice}")
    return None


def gigabytes(size: float) -> str:
    return f"{size / 1e9:,.1f} GB"
