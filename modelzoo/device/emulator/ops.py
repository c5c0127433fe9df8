"""The ops that the device has kernels for. The checks, the plan, the numerics, the server and the docs all read this."""

from typing import NamedTuple

from modelzoo.device.emulator.graph import Node


class Row(NamedTuple):
    """`documented` ops are named by the vendor, or are what torch makes of a layer that is. The others are assumed."""

    about: str
    documented: str
    assumed: str


TABLE = {
    "matmul": Row("Matrix products", "addmm bmm dot mm mv", "addmv baddbmm linear_cross_entropy_step"),
    "convolution": Row("Convolutions", "convolution convolution_backward", ""),
    "attention": Row(
        "Attention", "attention_backward attention_forward causal_attention_backward causal_attention_forward", ""
    ),
    "embedding": Row("Table look-ups", "embedding embedding_dense_backward", ""),
    "norm": Row(
        "Normalisation",
        "native_batch_norm native_batch_norm_backward native_group_norm native_group_norm_backward native_layer_norm "
        "native_layer_norm_backward", "",
    ),
    "loss": Row(
        "Losses",
        "_log_softmax _log_softmax_backward_data binary_cross_entropy_with_logits mse_loss mse_loss_backward "
        "nll_loss2d_backward nll_loss2d_forward nll_loss_backward nll_loss_forward",
        "binary_cross_entropy binary_cross_entropy_backward huber_loss huber_loss_backward smooth_l1_loss "
        "smooth_l1_loss_backward",
    ),
    "reduction": Row(
        "Reductions", "all logsumexp mean min std sum var",
        "amax amin any argmax argmin cumsum linalg_vector_norm max prod var_mean",
    ),
    "function": Row(
        "Softmax, powers and logarithms",
        "_softmax _softmax_backward_data acos acosh asin atan cosh exp expm1 log log10 log1p log2 pow rsqrt sinh sqrt tan",
        "_safe_softmax cos erf erfc exp2 log_sigmoid_backward log_sigmoid_forward reciprocal sin softplus "
        "softplus_backward",
    ),
    "elementwise": Row(
        "Arithmetic and activations",
        "abs add addcmul div gelu gelu_backward gelu_tanh_backward gelu_tanh_forward glu glu_backward hardswish "
        "hardswish_backward mul relu sigmoid sigmoid_backward silu silu_backward sub tanh tanh_backward threshold_backward where",
        "adam_update addcdiv bitwise_and bitwise_not bitwise_or bitwise_xor ceil clamp clamp_max clamp_min elu "
        "elu_backward eq floor floor_divide fmod ge gt hardsigmoid hardsigmoid_backward hardtanh hardtanh_backward "
        "isinf isnan isneginf le leaky_relu leaky_relu_backward lerp logical_and logical_not logical_or logical_xor lt "
        "masked_fill maximum minimum mish mish_backward nan_to_num ne neg remainder round rsub sgn sign trunc",
    ),
    "dropout": Row("Dropout", "dropout_backward dropout_forward native_dropout native_dropout_backward", ""),
    "pool": Row(
        "Pooling and resizing", "max_pool2d_with_indices max_pool2d_with_indices_backward",
        "_adaptive_avg_pool2d _adaptive_avg_pool2d_backward avg_pool2d avg_pool2d_backward avg_pool3d avg_pool3d_backward "
        "max_pool3d_with_indices max_pool3d_with_indices_backward upsample_bilinear2d upsample_bilinear2d_backward "
        "upsample_nearest2d upsample_nearest2d_backward upsample_nearest3d upsample_nearest3d_backward "
        "upsample_trilinear3d upsample_trilinear3d_backward",
    ),
    "copy": Row(
        "Moving data",
        "_to_copy cat constant_pad_nd flip gather index_add reflection_pad1d reflection_pad1d_backward reflection_pad2d "
        "reflection_pad2d_backward roll scatter_add triu",
        "clone copy diagonal_backward index index_put index_select repeat scatter select_backward slice_backward stack tril",
    ),
    "fill": Row(
        "New tensors", "arange empty fill full full_like ones zeros zeros_like",
        "empty_like empty_strided eye linspace new_empty new_empty_strided new_full new_ones new_zeros ones_like "
        "scalar_tensor zero",
    ),
    "random": Row(
        "Random numbers", "",
        "bernoulli get_random_state normal rand rand_like randint randint_like randn randn_like "
        "seeded_normal seeded_uniform set_random_state uniform",
    ),
    "view": Row(
        "Views, which cost nothing", "_unsafe_view expand t unbind view",
        "alias as_strided diagonal permute select slice split split_with_sizes squeeze transpose unfold unsafe_split "
        "unsqueeze",
    ),
}  # fmt: skip

OUR_KERNELS = (
    "adam_update attention_backward attention_forward causal_attention_backward causal_attention_forward "
    "dropout_backward dropout_forward gelu_tanh_backward "
    "gelu_tanh_forward get_random_state linear_cross_entropy_step seeded_normal seeded_uniform set_random_state"
)
MATMUL_KINDS = ("matmul", "convolution", "attention")

_KINDS = {
    ("modelzoo" if name in OUR_KERNELS.split() else "aten", name): kind
    for kind, row in TABLE.items()
    for name in f"{row.documented} {row.assumed}".split()
}


def kind_of(node: Node) -> str | None:
    """The node's row in the table, or None if it has no kernel. An op's in-place form counts as the op."""
    namespace, name, _ = node.op.split(".")
    return _KINDS.get((namespace, name.removesuffix("_")))
