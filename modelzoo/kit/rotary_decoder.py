"""The keys that Llama and GPT-J share, and their translation to `Attention`, `MLP` and `Rotary`."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from modelzoo.common.params import Params, Section
from modelzoo.common.params.section import Above0, Invalid, Positive
from modelzoo.common.pytorch.layers import Rotary
from modelzoo.common.pytorch.layers.rotary import Scaling
from modelzoo.errors import ArgumentError
from modelzoo.kit.decoder import DecoderConfig
from modelzoo.kit.rope_keys import ScalingArguments, ScalingType, scaling_from
from modelzoo.kit.transformer import TRANSFORMER_KEYS, InitializerSpec, Lower, scaled, truncated_normal

_COMPILER_HINTS = ("fold_rope_consts", "use_experimental_flex_api")
_QKV, _OUTPUT = "blocks.*.[qkv]_proj.weight", "blocks.*.o_proj.weight"
_GATE, _UP, _DOWN = "blocks.*.gate_proj.weight", "blocks.*.up_proj.weight", "blocks.*.down_proj.weight"

# Learning-rate groups, under the names that GPT-2 has for its own.
ROTARY_DECODER_GROUPS = {
    "decoder_qkv_projection": [_QKV],
    "decoder_output_projection": [_OUTPUT],
    "decoder_input_ffn": [_GATE, _UP],
    "decoder_output_ffn": [_DOWN],
    "decoder_attention": [_QKV, _OUTPUT],
    "decoder_kernel": [_QKV, _OUTPUT, _GATE, _UP, _DOWN],
    "embedding": ["embedding.weight"],
}
# Those of the keys that belong to a model's weights, for `Architecture.keys`.
ROTARY_DECODER_KEYS = (
    *TRANSFORMER_KEYS,
    "max_position_embeddings",
    "position_embedding_type",
    "nonlinearity",
    "norm_type",
    "use_bias_in_output",
    "output_logits_scale",
    "attention_module",
    "extra_attention_params",
    "attention_sliding_window_length",
    "rotary_dim",
    "rotary_pairing",
    "rope_theta",
    "pos_scaling_type",
    "pos_scaling_factor",
    "pos_scaling_extra_args",
)


class GroupedQueries(Section):
    """The value of `extra_attention_params`."""

    num_kv_groups: Positive = 1


class RotaryDecoderConfig(DecoderConfig):
    """The `model` keys of the decoders that are built from `Attention`, `MLP` and `Rotary`."""

    no_effect: ClassVar[tuple[str, ...]] = (
        *DecoderConfig.no_effect,
        *_COMPILER_HINTS,
        "num_relative_attention_buckets",
    )
    fixed_on_resume: ClassVar[tuple[str, ...]] = ("num_heads", "rotary_dim", "rotary_pairing")

    position_embedding_type: Annotated[Literal["rotary"], Lower] = "rotary"
    use_position_embedding: Literal[True] = True
    embedding_layer_norm: Literal[False] = False
    attention_module: Literal["aiayn_attention", "multiquery_attention"] = "aiayn_attention"
    """The second lets query heads share their keys and values."""
    extra_attention_params: GroupedQueries | None = None
    """`{num_kv_groups: G}` gives `multiquery_attention` G key and value heads. By default it has one."""
    attention_sliding_window_length: Positive | None = None
    """A token sees only this many tokens, itself included."""
    rope_theta: Annotated[float, Field(gt=1)] = 10_000.0
    rotary_pairing: Literal["adjacent", "halves"] = "adjacent"
    """Which elements turn together. Hugging Face's Llama, Mistral and NeoX weights bring `halves` with them."""
    pos_scaling_type: ScalingType = "linear"
    """How the rotary frequencies are [scaled](layers.md#rotary-positions)."""
    pos_scaling_factor: Above0 = 1.0
    pos_scaling_extra_args: ScalingArguments | None = None
    """The other arguments of that scaling."""
    ffn_initializer: InitializerSpec = None
    """For the MLP's gate and up matrices alone."""
    ffn_output_layer_initializer: InitializerSpec = None
    """For its down matrix alone."""

    @model_validator(mode="after")
    def _heads_agree(self) -> Self:
        grouping = self.extra_attention_params
        if grouping and grouping.model_fields_set and self.attention_module != "multiquery_attention":
            raise Invalid("extra_attention_params", "num_kv_groups needs `attention_module: multiquery_attention`.")
        if self.num_heads % self.num_kv_heads:
            raise Invalid(
                "extra_attention_params",
                f"num_kv_groups ({self.num_kv_heads}) must divide num_heads ({self.num_heads}).",
            )
        return self

    @model_validator(mode="after")
    def _rotation_is_possible(self) -> Self:
        if self.rotated_width > self.head_dim:
            raise Invalid("rotary_dim", f"set it to an even number, at most a head's width ({self.head_dim}).")
        try:
            Rotary(self.rotated_width, theta=self.rope_theta, scaling=self.rope_scaling)
        except ArgumentError as error:
            raise Invalid("pos_scaling_extra_args", f"{error.problem}.") from None
        return self

    @classmethod
    def complete(cls, section: dict[str, Any], params: Params, name: str) -> None:
        super().complete(section, params, name)
        if section.get("attention_module") == "multiquery_attention" and not section.get("extra_attention_params"):
            params.problems.warnings.append(
                "model.extra_attention_params has no num_kv_groups, so all query heads share one key and value head."
            )

    @property
    def num_kv_heads(self) -> int:
        if self.attention_module != "multiquery_attention":
            return self.num_heads
        return (self.extra_attention_params or GroupedQueries()).num_kv_groups

    def vendor_classes(self, block: str) -> dict[str, tuple[str, ...]]:
        """The vendor's names for the modules above each layer, by which its `lora_params` select."""
        is_grouped = self.attention_module == "multiquery_attention"
        return {
            "embedding": ("EmbeddingLayer",),
            "blocks.*": ("TransformerDecoder", block),
            "blocks.*.attention.*": ("MultiQueryAttention" if is_grouped else "MultiheadAttention",),
            "blocks.*.mlp.*": ("FeedForwardNetwork", "SingleFeedForwardLayer"),
        }

    @property
    def attention_scale(self) -> float:
        power = 0 if self.attention_type == "dot_product" else 1 if self.scales_attention_by_width else 0.5
        return self.attention_logits_alpha / self.head_dim**power

    @property
    def attention_dropout(self) -> float:
        return self.dropout_rate if self.attention_dropout_rate is None else self.attention_dropout_rate

    @property
    def rope_scaling(self) -> Scaling:
        arguments = self.pos_scaling_extra_args or ScalingArguments()
        return scaling_from(self.pos_scaling_type, self.pos_scaling_factor, arguments, self.max_position_embeddings)

    @property
    def mlp_initializers(self) -> tuple[Any, Any]:
        """For the gate and up matrices, and for the down matrix, where their own keys are not set."""
        return self.block_initializers

    @property
    def initializers(self) -> dict[str, Any]:
        """For `LanguageModel.initialize_weights`. Under muP, the matrices of a wider model start smaller."""
        (qkv, output), (up, down) = self.block_initializers, self.mlp_initializers
        width, feed_forward = self.width_ratios
        up = scaled(self.ffn_initializer or up, width**-0.5)
        return {
            "embedding.weight": self.embedding_initializer or truncated_normal(self.initializer_range),
            _QKV: scaled(qkv, width**-0.5),
            _OUTPUT: scaled(output, width**-0.5),
            _GATE: up,
            _UP: up,
            _DOWN: scaled(self.ffn_output_layer_initializer or down, feed_forward**-0.5),
            "lm_head.weight": {"name": "normal", "std": self.initializer_range},
            "*.bias": "zeros",
        }
