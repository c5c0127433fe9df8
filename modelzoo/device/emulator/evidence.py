"""What is known of each op on real hardware, and from where. An op of the table that is not named here is assumed."""

from typing import Literal, NamedTuple

from modelzoo.device.emulator.graph import Graph, Node
from modelzoo.device.emulator.refusals import refusal_of


class Evidence(NamedTuple):
    """How sure it is that a real compiler takes an op."""

    level: Literal["confirmed", "documented", "assumed", "refused"]
    source: str


STUDY = "a study of single ops on a CS-3 with release 2.10 (github.com/giacomo-brunetta/LASSI-TOOLS)"
ASSUMED = Evidence("assumed", "no source names it")

# The study also failed to compile convolutions and norms. It gave them their weights as batch inputs, and the published
# transformers all train LayerNorm, so those failures are not counted.
KNOWN = {
    Evidence("confirmed", f"compiled in {STUDY}"): (
        "_adaptive_avg_pool2d _adaptive_avg_pool3d _softmax _to_copy abs acos acosh add addcdiv addcmul addmm alias "
        "alias_copy all amax amin any argmax argmin asin atan atan2 baddbmm binary_cross_entropy_with_logits cat ceil "
        "clamp_max clamp_min clone cumsum erf isinf pow prod rad2deg rsqrt rsub select select_copy softplus sort "
        "split split_with_sizes split_with_sizes_copy topk transpose transpose_copy tril triu unbind unsqueeze "
        "unsqueeze_copy var"
    ),
    Evidence("confirmed", f"compiled, though only in a trivial case, in {STUDY}"): (
        "avg_pool2d avg_pool3d rand_like randn_like slice slice_copy slice_scatter zeros_like"
    ),
    Evidence("confirmed", "in the graph of an FC-MNIST run on a CS-2 (github.com/augustuszzq/Regular-DABench-LLM)"): (
        "_log_softmax _log_softmax_backward_data div empty fill linalg_vector_norm mm mul native_dropout "
        "native_dropout_backward nll_loss_backward nll_loss_forward relu sqrt sub sum t threshold_backward view"
    ),
    Evidence(
        "confirmed", "part of the BERT and GPT runs that Argonne publishes (github.com/argonne-lcf/user-guides)"
    ): ("embedding embedding_dense_backward native_layer_norm native_layer_norm_backward"),
    Evidence("documented", "in the vendor's list of layers and ops, or what torch makes of one of them"): (
        "_softmax_backward_data _unsafe_view arange bmm constant_pad_nd expand full full_like gather gelu "
        "gelu_backward log min mse_loss mse_loss_backward mv nll_loss2d_backward nll_loss2d_forward ones scatter_add "
        "sigmoid sigmoid_backward silu silu_backward tanh tanh_backward where zeros"
    ),
    Evidence(
        "documented", "the vendor's client, cerebras_pytorch 2.10, has a decomposition for it or its forward op"
    ): (
        "cosh dot expm1 flip glu glu_backward hardswish hardswish_backward index_add log10 log1p log2 logsumexp mean "
        "reflection_pad1d reflection_pad1d_backward reflection_pad2d reflection_pad2d_backward roll sinh "
        "softplus_backward std tan"
    ),
    Evidence("documented", "used by the vendor's UNet"): (
        "convolution convolution_backward exp max_pool2d_with_indices max_pool2d_with_indices_backward "
        "native_batch_norm native_batch_norm_backward native_group_norm native_group_norm_backward"
    ),
    Evidence("documented", "our fused form of layers that the vendor lists"): (
        "attention_backward attention_forward causal_attention_backward causal_attention_forward dropout_backward "
        "dropout_forward gelu_tanh_backward gelu_tanh_forward linear_cross_entropy_step"
    ),
}
_BY_NAME = {name: evidence for evidence, names in KNOWN.items() for name in names.split()}


def evidence_of(graph: Graph, node: Node) -> Evidence:
    if refusal := refusal_of(graph, node):
        return Evidence("refused", f"{refusal.how}, in {STUDY}")
    return _BY_NAME.get(node.name.removesuffix("_"), ASSUMED)
