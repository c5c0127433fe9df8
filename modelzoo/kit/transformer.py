"""Model keys that several models share, and their translation to the layer API."""

from functools import partial
from typing import Annotated, Any, ClassVar, Literal, Self

import torch
from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from modelzoo.common.params.section import Invalid, Positive, Probability, Rate, Section
from modelzoo.common.pytorch.layers import create_initializer, get_activation


def _activation(name: str) -> str:
    get_activation(name)
    return name.lower()


def _initializer(spec: Any) -> Any:
    """Try it on a tensor without data, so that a wrong name or argument is refused with the other mistakes."""
    try:
        create_initializer(spec)(torch.empty(2, 2, device="meta"))
    except TypeError as error:  # pydantic reports only a ValueError
        raise ValueError(error) from None
    return spec


Lower = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
ActivationName = Annotated[str, AfterValidator(_activation)]
InitializerSpec = Annotated[Any, AfterValidator(lambda value: value and _initializer(value))]
Depth = Annotated[int, Field(gt=0, le=10_000)]
NormName = Annotated[Literal["layernorm", "rmsnorm"], Lower]


def truncated_normal(std: float) -> dict[str, Any]:
    """The initializer of that name, as params give it."""
    return {"name": "truncated_normal", "std": std}


def scaled(initializer: Any, factor: float) -> Any:
    """The same distribution, `factor` times as wide."""
    return initializer if factor == 1 else partial(_fill_scaled, initializer, factor)


def _fill_scaled(initializer: Any, factor: float, tensor: torch.Tensor) -> None:
    create_initializer(initializer)(tensor)
    tensor.mul_(factor)


class TransformerConfig(Section):
    """The keys that the decoders and BERT share."""

    no_effect: ClassVar[tuple[str, ...]] = ("attention_softmax_fp32",)  # the device's precision level decides

    hidden_size: Positive = 768
    num_hidden_layers: Depth = 12
    num_heads: Positive = 12
    filter_size: Positive = 3072
    """The feed-forward width."""
    layer_norm_epsilon: Rate = 1e-5
    dropout_rate: Probability = 0.1
    attention_dropout_rate: Probability | None = None
    """By default `dropout_rate`."""
    embedding_dropout_rate: Probability | None = None
    """By default `dropout_rate`."""
    attention_type: Literal["scaled_dot_product", "dot_product"] = "scaled_dot_product"
    use_projection_bias_in_attention: bool = True
    """On q, k and v."""
    use_ffn_bias_in_attention: bool = True
    """On attention's output."""
    use_ffn_bias: bool = True
    share_embedding_weights: bool = True
    """Tie the output layer to the token table."""
    initializer_range: Annotated[float, Field(gt=0)] = 0.02
    activation_checkpointing: bool = False
    """Recompute each block in the backward pass, to save memory."""
    compute_eval_metrics: bool = True
    embeddings_scale: float = 1.0
    mup_base_hidden_size: Positive | None = None
    """With `mup_base_filter_size`, switches on muP: the widths at which the rate and initialisation were tuned."""
    mup_base_filter_size: Positive | None = None
    scale_qk_dot_by_d: bool | None = None
    """Divide attention scores by the head width, not its root. By default on under muP."""
    attention_logits_alpha: float = 1.0
    output_logits_alpha: float = 1.0
    """Under muP, a factor on the logits."""
    scale_output_logits_by_d: bool = True
    """Under muP, divide the logits by the width ratio, not its root."""

    @model_validator(mode="after")
    def _sizes_agree(self) -> Self:
        if self.hidden_size % self.num_heads:
            raise Invalid("num_heads", f"hidden_size ({self.hidden_size}) must be a multiple of it ({self.num_heads}).")
        if bool(self.mup_base_hidden_size) != bool(self.mup_base_filter_size):
            raise Invalid("mup_base_hidden_size", "give it and mup_base_filter_size together, or neither.")
        return self

    @property
    def width_ratios(self) -> tuple[float, float]:
        """How much wider than muP's base the model and its feed-forward are; both 1 without muP."""
        hidden, feed_forward = (
            self.mup_base_hidden_size or self.hidden_size,
            self.mup_base_filter_size or self.filter_size,
        )
        return self.hidden_size / hidden, self.filter_size / feed_forward

    @property
    def logits_scale(self) -> float:
        ratio = self.width_ratios[0] ** (1 if self.scale_output_logits_by_d else 0.5)
        return self.output_logits_alpha / ratio if self.mup_base_hidden_size else 1.0

    @property
    def scales_attention_by_width(self) -> bool:
        return bool(self.mup_base_hidden_size if self.scale_qk_dot_by_d is None else self.scale_qk_dot_by_d)

    @property
    def embedding_dropout(self) -> float:
        return self.dropout_rate if self.embedding_dropout_rate is None else self.embedding_dropout_rate

    def block_arguments(self, inner: Any, outer: Any) -> dict[str, Any]:
        """For a block of the layer API. `outer` initialises the matrices that write to the residual stream."""
        width, feed_forward = self.width_ratios
        same = ["attention_dropout_rate", "attention_type", "attention_logits_alpha", "activation_checkpointing"]
        same += ["use_projection_bias_in_attention", "use_ffn_bias_in_attention", "use_ffn_bias"]
        return {key: getattr(self, key) for key in same} | {
            "d_model": self.hidden_size,
            "nhead": self.num_heads,
            "dim_feedforward": self.filter_size,
            "dropout": self.dropout_rate,
            "layer_norm_eps": self.layer_norm_epsilon,
            "batch_first": True,
            "use_ff_layer1_dropout": False,
            "scale_qk_dot_by_d": self.scales_attention_by_width,
            "attention_initializer": scaled(inner, width**-0.5),
            "ffn_initializer": scaled(inner, width**-0.5),
            "attention_output_layer_initializer": scaled(outer, width**-0.5),
            "ffn_output_layer_initializer": scaled(outer, feed_forward**-0.5),
        }

    def mup_factors(self, stack: str) -> dict[str, float]:
        width, feed_forward = self.width_ratios
        factors = {
            f"{stack}_attention": 1 / width,
            f"{stack}_input_ffn": 1 / width,
            f"{stack}_output_ffn": 1 / feed_forward,
        }
        return factors if self.mup_base_hidden_size else {}


# Those of its keys that belong to a model's weights, for `Architecture.keys`.
TRANSFORMER_KEYS = (
    "hidden_size",
    "num_hidden_layers",
    "num_heads",
    "filter_size",
    "layer_norm_epsilon",
    "attention_type",
    "use_projection_bias_in_attention",
    "use_ffn_bias_in_attention",
    "use_ffn_bias",
    "share_embedding_weights",
    "embeddings_scale",
    "mup_base_hidden_size",
    "mup_base_filter_size",
    "scale_qk_dot_by_d",
    "attention_logits_alpha",
    "output_logits_alpha",
    "scale_output_logits_by_d",
)


def block_groups(stack: str) -> dict[str, list[str]]:
    """Learning-rate groups for the matrices of a stack of blocks."""
    groups = {
        f"{stack}_qkv_projection": [f"*{stack}.*.in_proj_weight"],
        f"{stack}_output_projection": [f"*{stack}.*.out_proj.weight"],
        f"{stack}_input_ffn": [f"*{stack}.*.linear1.weight", f"*{stack}.*.linear_gate.weight"],
        f"{stack}_output_ffn": [f"*{stack}.*.linear2.weight"],
    }
    globs = [glob for members in groups.values() for glob in members]
    return groups | {f"{stack}_attention": globs[:2], f"{stack}_kernel": globs, "embedding": ["*_embeddings.weight"]}
