"""The ops that the emulator has kernels for. The checks, the plan, the numerics, the server and the docs all read this."""

from functools import lru_cache
from typing import NamedTuple

from modelzoo.device.emulator.graph import Node


class Row(NamedTuple):
    """Ops of one kind. `evidence.py` says what is known of each on real hardware."""

    about: str
    names: str


TABLE = {
    "matmul": Row(
        "Matrix products",
        "addbmm addmm addmv baddbmm bmm dot linear_cross_entropy_step mm mv",
    ),
    "convolution": Row(
        "Convolutions",
        "convolution convolution_backward",
    ),
    "attention": Row(
        "Attention",
        "attention_backward attention_forward causal_attention_backward causal_attention_forward",
    ),
    "embedding": Row(
        "Table look-ups",
        "embedding embedding_dense_backward",
    ),
    "norm": Row(
        "Normalisation",
        "native_batch_norm native_batch_norm_backward native_group_norm native_group_norm_backward native_layer_norm "
        "native_layer_norm_backward",
    ),
    "loss": Row(
        "Losses",
        "_log_softmax _log_softmax_backward_data binary_cross_entropy binary_cross_entropy_backward "
        "binary_cross_entropy_with_logits huber_loss huber_loss_backward mse_loss mse_loss_backward "
        "nll_loss2d_backward nll_loss2d_forward nll_loss_backward nll_loss_forward smooth_l1_loss "
        "smooth_l1_loss_backward",
    ),
    "reduction": Row(
        "Reductions",
        "all amax amin aminmax any argmax argmin count_nonzero cumprod cumsum linalg_vector_norm logsumexp max mean "
        "min prod std sum trace var var_mean",
    ),
    "function": Row(
        "Softmax, powers and logarithms",
        "_safe_softmax _softmax _softmax_backward_data acos acosh asin asinh atan atan2 atanh cos cosh erf erfc exp "
        "exp2 expm1 log log10 log1p log2 log_sigmoid_backward log_sigmoid_forward pow reciprocal rsqrt sin sinh "
        "softplus softplus_backward sqrt tan",
    ),
    "elementwise": Row(
        "Arithmetic and activations",
        "_prelu_kernel _prelu_kernel_backward abs adam_update add addcdiv addcmul bitwise_and bitwise_not bitwise_or "
        "bitwise_xor ceil celu clamp clamp_max clamp_min complex div elu elu_backward eq floor floor_divide fmod ge "
        "gelu gelu_backward gelu_tanh_backward gelu_tanh_forward glu glu_backward gt hardsigmoid hardsigmoid_backward "
        "hardswish hardswish_backward hardtanh hardtanh_backward heaviside isinf isnan isneginf le leaky_relu "
        "leaky_relu_backward lerp logical_and logical_not logical_or logical_xor lt masked_fill maximum minimum mish "
        "mish_backward mul nan_to_num ne neg rad2deg relu remainder round rrelu_with_noise_backward rsub sgn sigmoid "
        "sigmoid_backward sign silu silu_backward softshrink softshrink_backward sub tanh tanh_backward "
        "threshold_backward trunc where",
    ),
    "dropout": Row(
        "Dropout",
        "dropout_backward dropout_forward native_dropout native_dropout_backward",
    ),
    "pool": Row(
        "Pooling and resizing",
        "_adaptive_avg_pool2d _adaptive_avg_pool2d_backward _adaptive_avg_pool3d _adaptive_avg_pool3d_backward "
        "adaptive_max_pool2d adaptive_max_pool2d_backward adaptive_max_pool3d adaptive_max_pool3d_backward avg_pool2d "
        "avg_pool2d_backward avg_pool3d avg_pool3d_backward max_pool2d_with_indices max_pool2d_with_indices_backward "
        "max_pool3d_with_indices max_pool3d_with_indices_backward upsample_bilinear2d upsample_bilinear2d_backward "
        "upsample_nearest1d upsample_nearest1d_backward upsample_nearest2d upsample_nearest2d_backward "
        "upsample_nearest3d upsample_nearest3d_backward upsample_trilinear3d upsample_trilinear3d_backward",
    ),
    "copy": Row(
        "Moving and sorting data",
        "_to_copy alias_copy as_strided_copy cat channel_shuffle clone constant_pad_nd copy diagonal_backward flip "
        "gather index index_add index_fill index_put index_select pixel_shuffle pixel_unshuffle reflection_pad1d "
        "reflection_pad1d_backward reflection_pad2d reflection_pad2d_backward repeat replication_pad1d "
        "replication_pad1d_backward roll scatter scatter_add select_backward select_copy slice_backward slice_copy "
        "slice_scatter sort split_with_sizes_copy stack topk transpose_copy tril triu unbind_copy unsqueeze_copy",
    ),
    "fill": Row(
        "New tensors",
        "arange empty empty_like empty_strided eye fill full full_like linspace new_empty new_empty_strided new_full "
        "new_ones new_zeros ones ones_like scalar_tensor zero zeros zeros_like",
    ),
    "random": Row(
        "Random numbers",
        "bernoulli get_random_state normal rand rand_like randint randint_like randn randn_like random "
        "rrelu_with_noise seeded_normal seeded_uniform set_random_state uniform",
    ),
    "view": Row(
        "Views, which cost nothing",
        "_unsafe_view alias as_strided diagonal expand permute select slice split split_with_sizes squeeze t "
        "transpose unbind unfold unsafe_split unsqueeze view view_as_real",
    ),
}

OUR_KERNELS = (
    "adam_update attention_backward attention_forward causal_attention_backward causal_attention_forward "
    "dropout_backward dropout_forward gelu_tanh_backward "
    "gelu_tanh_forward get_random_state linear_cross_entropy_step seeded_normal seeded_uniform set_random_state"
)
MATMUL_KINDS = ("matmul", "convolution", "attention")
FUSED_LOSS = "linear_cross_entropy_step"

_KINDS = {
    ("modelzoo" if name in OUR_KERNELS.split() else "aten", name): kind
    for kind, row in TABLE.items()
    for name in row.names.split()
}


def kind_of(node: Node) -> str | None:
    """The node's row in the table, or None if it has no kernel. An op's in-place form counts as the op."""
    return _kind(node.op)


def has_kernel(op: str) -> bool:
    return _kind(op) is not None


@lru_cache(maxsize=4096)
def _kind(op: str) -> str | None:
    namespace, name, _ = op.split(".")
    return _KINDS.get((namespace, name.removesuffix("_")))
