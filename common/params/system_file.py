"""`--system`: a built-in system's name, or a YAML file that changes some of its figures."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from modelzoo.common.params import yaml_file
from modelzoo.common.params.problems import Problems
from modelzoo.common.params.section import Positive, Section
from modelzoo.device.emulator.compiler.systems import SYSTEMS, System
from modelzoo.errors import InputError, suggest

Side = Annotated[int, Field(gt=0, le=100_000)]
AtLeast1 = Annotated[float, Field(ge=1)]


class SystemFile(Section):
    """The keys of a YAML file for `--system`."""

    base: Literal["cs1", "cs2", "cs3"] = "cs2"
    """The system that gives every figure left out."""
    name: str | None = None
    """By default the file's name."""
    fabric_width: Side | None = None
    """Cores across."""
    fabric_height: Side | None = None
    """Cores down."""
    core_memory_bytes: Positive | None = None
    """The memory of one core."""
    usable_memory_share: Annotated[float, Field(gt=0, le=1)] | None = None
    """The part of it that can hold tensors."""
    clock_hz: AtLeast1 | None = None
    """Cycles in a second."""
    lanes: Positive | None = None
    """16-bit multiply-adds that a core does in a cycle; float32 takes twice as long."""
    link_bytes_per_sec: AtLeast1 | None = None
    """The link that carries batches and streamed weights."""
    weight_store_bytes: AtLeast1 | None = None
    """The capacity of the store for streamed weights."""
    offloads_activations: bool | None = None
    """Whether activations can wait for the backward pass off the wafer."""
    kernel_speed: Annotated[float, Field(ge=0.001, le=1000)] | None = None
    """What kernels get out of the nominal arithmetic, relative to a CS-2's. The CS-3's is fitted to published runs."""
    checkpoint_seconds_per_billion: Annotated[float, Field(ge=0, le=1e6)] | None = None
    """The time that training stops for a checkpoint, for each billion parameters. One site gives about 60."""


def read_system(name: str) -> System:
    if system := SYSTEMS.get(name.lower().replace("-", "")):
        return system
    path, problems = Path(name).expanduser(), Problems()
    if not path.is_file():
        raise InputError(f"--system: {name!r} is neither a system nor a YAML file. {suggest(name, SYSTEMS)}")
    section = problems.locate({"system": yaml_file.read_file(path, problems)})["system"]
    checked = SystemFile.check(section, ("system",), problems)
    problems.raise_errors()
    assert checked is not None
    given: dict[str, Any] = {"name": path.stem} | checked.model_dump(exclude={"base"}, exclude_none=True)
    base = SYSTEMS[checked.base]
    return replace(base, **given, assumed=tuple(figure for figure in base.assumed if figure not in given))
