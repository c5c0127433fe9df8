"""The scaling of rotary positions: from its params keys to the layer API, and to and from a Hugging Face config."""

import math
from collections.abc import Mapping
from dataclasses import asdict, fields
from typing import Annotated, Any, Literal

from modelzoo.common.params import Section
from modelzoo.common.params.section import Above0, Invalid, Positive
from modelzoo.common.pytorch.layers.rotary import LinearScaling, Llama3Scaling, LongRopeScaling, Scaling, YarnScaling
from modelzoo.errors import InputError
from modelzoo.kit.transformer import Lower

ScalingType = Annotated[Literal["linear", "llama3", "yarn", "longrope"], Lower]
ORIGINAL = "original_max_position_embeddings"


class ScalingArguments(Section):
    """The value of `pos_scaling_extra_args`. Each type of scaling takes some of these, and has its own defaults."""

    original_max_position_embeddings: Positive | None = None
    low_freq_factor: Above0 | None = None
    high_freq_factor: Above0 | None = None
    beta_fast: Above0 | None = None
    beta_slow: Above0 | None = None
    extrapolation_factor: float | None = None
    mscale_a: float | None = None
    mscale_b: float | None = None
    truncate: bool | None = None
    short_factor: list[Above0] | None = None
    long_factor: list[Above0] | None = None
    short_mscale: Above0 | None = None
    long_mscale: Above0 | None = None
    attention_factor: Above0 | None = None
    switch_by_length: bool | None = None


_LONG_ROPE_REQUIRES = (ORIGINAL, "short_factor", "long_factor")
_REQUIRES = {"yarn": (ORIGINAL,), "longrope": _LONG_ROPE_REQUIRES}
_TAKES = {
    "linear": (),
    "llama3": tuple(field.name for field in fields(Llama3Scaling) if field.name != "factor"),
    "yarn": tuple(field.name for field in fields(YarnScaling) if field.name != "factor"),
    "longrope": (*_LONG_ROPE_REQUIRES, "short_mscale", "long_mscale", "attention_factor", "switch_by_length"),
}


def scaling_from(kind: str, factor: float, arguments: ScalingArguments, max_positions: int) -> Scaling:
    given = arguments.model_dump(exclude_none=True)
    if foreign := [name for name in given if name not in _TAKES[kind]]:
        raise Invalid(
            "pos_scaling_extra_args", f"{kind} scaling takes no {foreign[0]}. Remove it, or set pos_scaling_type."
        )
    if missing := [name for name in _REQUIRES.get(kind, ()) if name not in given]:
        raise Invalid("pos_scaling_extra_args", f"{kind} scaling needs {' and '.join(missing)} here.")
    if kind == "longrope":
        if factor != 1:
            raise Invalid("pos_scaling_factor", "longrope has a factor for each pair instead. Leave this key out.")
        return _long_rope(given, max_positions)
    return {"linear": LinearScaling, "llama3": Llama3Scaling, "yarn": YarnScaling}[kind](factor, **given)


def _long_rope(given: Mapping[str, Any], max_positions: int) -> LongRopeScaling:
    """The vendor chooses the long factors once, by the model's context; transformers by each batch's length."""
    original, short, long = (given[name] for name in _LONG_ROPE_REQUIRES)
    is_extended = max_positions > original
    if not given.get("switch_by_length"):
        short = long = long if is_extended else short
    stated = given.get("long_mscale" if is_extended else "short_mscale") or given.get("attention_factor")
    return LongRopeScaling(short, long, original, stated or _long_rope_factor(max_positions / original, original))


def _long_rope_factor(stretch: float, original: int) -> float:
    return math.sqrt(1 + math.log(stretch) / math.log(max(original, 2))) if stretch > 1 else 1.0


def rope_parameters(config: Mapping[str, Any]) -> dict[str, Any]:
    """All that a Hugging Face config says of its rotation, as transformers 4 or 5 wrote it."""
    stated = dict(config.get("rope_scaling") or config.get("rope_parameters") or {})
    outer = {key: config[key] for key in ("rope_theta", "partial_rotary_factor") if key in config}
    original = config.get(ORIGINAL) or stated.get(ORIGINAL) or config["max_position_embeddings"]
    rope = {"rope_type": stated.get("type", "default"), **outer, **stated, ORIGINAL: original}
    return {key: value for key, value in rope.items() if value is not None}


def rope_from_config(rope: Mapping[str, Any], max_positions: int) -> dict[str, Any]:
    """Our keys for `rope_parameters`."""
    kind = "linear" if rope["rope_type"] == "default" else rope["rope_type"]
    if kind not in _TAKES:
        raise InputError(
            f"The model's config.json has rope_type: {kind}, which is unsupported. Ours are {', '.join(_TAKES)}."
        )
    factor = 1.0 if rope["rope_type"] == "default" else rope.get("factor", max_positions / rope[ORIGINAL])
    # transformers ignores those of the vendor's arguments that it does not have.
    theirs = (
        ORIGINAL,
        "low_freq_factor",
        "high_freq_factor",
        "beta_fast",
        "beta_slow",
        "truncate",
        *_LONG_ROPE_REQUIRES,
    )
    arguments = {name: rope[name] for name in _TAKES[kind] if name in rope and name in theirs}
    if kind == "yarn" and (stated := _stated_yarn_factor(rope, factor)):
        if factor <= 1 and stated != 1:
            raise InputError("The model's config.json has a YaRN attention factor without scaling. Use another model.")
        arguments |= {"mscale_a": 0.0, "mscale_b": stated}
    if kind == "longrope":
        attention_factor = rope.get("attention_factor", _long_rope_factor(factor, rope[ORIGINAL]))
        arguments, factor = arguments | {"attention_factor": attention_factor, "switch_by_length": True}, 1.0
    return {
        "rope_theta": rope.get("rope_theta", 10_000.0),
        "pos_scaling_type": kind,
        "pos_scaling_factor": factor,
        "pos_scaling_extra_args": arguments or None,
    }


def _stated_yarn_factor(rope: Mapping[str, Any], factor: float) -> float | None:
    if "attention_factor" in rope or not (rope.get("mscale") and rope.get("mscale_all_dim")):
        return rope.get("attention_factor")
    tenth_of_log = 0.1 * math.log(max(factor, 1))
    return (rope["mscale"] * tenth_of_log + 1) / (rope["mscale_all_dim"] * tenth_of_log + 1)


def rope_to_config(scaling: Scaling, theta: float, max_positions: int) -> dict[str, Any]:
    """In the spelling of transformers 4, which 5 reads too."""
    stated: dict[str, Any] | None
    match scaling:
        case LinearScaling():
            stated = None if scaling.factor == 1 else {"rope_type": "linear", "factor": float(scaling.factor)}
        case Llama3Scaling():
            stated = {"rope_type": "llama3", **asdict(scaling)}
        case YarnScaling():
            if scaling.extrapolation_factor != 1:
                raise InputError(
                    "transformers cannot express YaRN's extrapolation_factor. Keep this model as a .mdl file."
                )
            same = {name: getattr(scaling, name) for name in ("factor", ORIGINAL, "beta_fast", "beta_slow", "truncate")}
            stated = {"rope_type": "yarn", **same, "attention_factor": scaling.attention_factor}
        case LongRopeScaling():
            stretch = max(1.0, max_positions / scaling.original_max_position_embeddings)
            stated = {"rope_type": "longrope", "factor": stretch, **asdict(scaling)}
    return {"rope_theta": theta, "rope_scaling": stated}
