"""A call of each op that was tried on real hardware, by the name that the study gives it. `x` is [2, 4, 4, 4], in (0, 1)."""

import torch
import torch.nn.functional as F

aten = torch.ops.aten


def index(x):
    return (x * 4).long().clamp(max=3)


UNARY = """abs absolute acos all any argmax argmin argsort asin asinh atan atanh atleast_1d atleast_2d bernoulli ceil
    celu clone erf exp2 isfinite isinf nan_to_num prod rad2deg rand_like randn_like rsqrt tril triu trunc var zeros_like"""
BINARY = "add.Tensor atan2 clamp_max.Tensor clamp_min.Tensor isclose pow.Tensor_Tensor type_as to.other"


def op(name):
    packet, _, overload = name.partition(".")
    return getattr(getattr(aten, packet), overload or "default")


CASES = {name: op(name) for name in UNARY.split()}
CASES |= {name: lambda x, name=name: op(name)(x, x * 2) for name in BINARY.split()}
CASES |= {
    "acosh": lambda x: torch.acosh(x + 2),
    "adaptive_avg_pool1d": lambda x: F.adaptive_avg_pool1d(x[0], 2),
    "adaptive_avg_pool2d": lambda x: F.adaptive_avg_pool2d(x, 2),
    "adaptive_avg_pool3d": lambda x: F.adaptive_avg_pool3d(x, 2),
    "adaptive_max_pool1d": lambda x: F.adaptive_max_pool1d(x[0], 2),
    "adaptive_max_pool2d": lambda x: F.adaptive_max_pool2d(x, 2),
    "adaptive_max_pool3d": lambda x: F.adaptive_max_pool3d(x, 2),
    "add.Scalar": lambda x: aten.add.Scalar(x, 2),
    "addbmm": lambda x: torch.addbmm(x[0, 0], x[0], x[1]),
    "addcdiv": lambda x: torch.addcdiv(x, x, x + 1),
    "addcmul": lambda x: torch.addcmul(x, x, x),
    "addmm": lambda x: torch.addmm(x[0, 0], x[0, 1], x[0, 2]),
    "alias": aten.alias.default,
    "alias_copy": torch.alias_copy,
    "all.dim": lambda x: x.all(1),
    "amax": lambda x: x.amax(1),
    "amin": lambda x: x.amin(1),
    "aminmax": lambda x: torch.stack(x.detach().aminmax(dim=1)),
    "any.dim": lambda x: x.any(1),
    "as_strided": lambda x: x.as_strided((2, 64), (64, 1)),
    "as_strided_copy": lambda x: torch.as_strided_copy(x, (2, 64), (64, 1)),
    "avg_pool1d": lambda x: F.avg_pool1d(x[0], 2),
    "avg_pool2d": lambda x: F.avg_pool2d(x, 2),
    "avg_pool3d": lambda x: F.avg_pool3d(x, 2),
    "baddbmm": lambda x: torch.baddbmm(x[0], x[0], x[1]),
    "batch_norm": lambda x: F.batch_norm(x, None, None, training=True),
    "bernoulli.p": lambda x: torch.bernoulli(x.detach(), 0.5),
    "bilinear": lambda x: F.bilinear(x[0, 0], x[0, 1], x[1]),
    "binary_cross_entropy": lambda x: F.binary_cross_entropy(x, x.detach().round()),
    "binary_cross_entropy_with_logits": lambda x: F.binary_cross_entropy_with_logits(x, x.detach().round()),
    "channel_shuffle": lambda x: F.channel_shuffle(x, 2),
    "clamp_max": lambda x: x.clamp_max(0.5),
    "clamp_min": lambda x: x.clamp_min(0.5),
    "column_stack": lambda x: torch.column_stack([x, x]),
    "complex": lambda x: torch.complex(x, x * 2).abs(),
    "conv2d": lambda x: F.conv2d(x, x),
    "convolution": lambda x: torch.convolution(x, x, None, [1, 1], [0, 0], [1, 1], False, [0, 0], 1),
    "cosine_similarity": lambda x: F.cosine_similarity(x, x + 1),
    "count_nonzero.dim_IntList": lambda x: x.round().count_nonzero([1]),
    "cumsum": lambda x: x.cumsum(1),
    "embedding": lambda x: F.embedding(index(x), x[0, 0]),
    "heaviside": lambda x: torch.heaviside(x.detach().round() - 1, x.detach()),
    "hstack": lambda x: torch.hstack([x, x]),
    "index.Tensor": lambda x: x[0][index(x)[0, 0, 0]],
    "index_select": lambda x: x.index_select(1, index(x)[0, 0, 0]),
    "instance_norm": F.instance_norm,
    "max_pool3d_with_indices": lambda x: F.max_pool3d(x, 2),
    "native_layer_norm": lambda x: F.layer_norm(x, [4]),
    "pixel_shuffle": lambda x: F.pixel_shuffle(x, 2),
    "pow.Scalar": lambda x: 2**x,
    "pow.Tensor_Scalar": lambda x: x**3,
    "prelu": lambda x: F.prelu(x - 0.5, x[0, 0, 0]),
    "prod": lambda x: (x[0, 0] + 1).prod(),
    "prod.dim_int": lambda x: x.prod(1),
    "random": lambda x: torch.empty_like(x).random_(),
    "replication_pad1d": lambda x: F.pad(x[0], (2, 1), "replicate"),
    "round.decimals": lambda x: x.round(decimals=1),
    "rrelu_with_noise": lambda x: F.rrelu(x - 0.5, training=True),
    "rsub.Scalar": lambda x: 1 - x,
    "scaled_dot_product_attention": lambda x: F.scaled_dot_product_attention(x, x, x),
    "scatter.src": lambda x: x.scatter(1, x.argsort(1), x),
    "scatter.value": lambda x: x.scatter(1, index(x), 1.0),
    "scatter_add": lambda x: x.scatter_add(1, index(x), x),
    "select.int": lambda x: x[1],
    "select_copy.int": lambda x: torch.select_copy(x, 0, 1),
    "slice.Tensor": lambda x: x[:, 1:],
    "slice_copy.Tensor": lambda x: torch.slice_copy(x, 1, 1),
    "slice_scatter": lambda x: x.slice_scatter(x[:, :2] * 2, 1, 2),
    "softmax.int": lambda x: x.softmax(1) * x,
    "softplus": F.softplus,
    "softshrink": lambda x: F.softshrink(x - 0.5, 0.2),
    "sort": lambda x: x.sort().values * x,
    "split_with_sizes_copy": lambda x: torch.split_with_sizes_copy(x, [1, 3], 1)[1],
    "to.dtype": lambda x: x.to(torch.float64),
    "to.dtype_layout": lambda x: x.to(device="cpu", dtype=torch.float32),
    "to.prim_Device": lambda x: x.cpu(),
    "topk": lambda x: x.topk(2).values,
    "trace": lambda x: x[0, 0].trace(),
    "transpose.int": lambda x: x.transpose(1, 2),
    "transpose_copy.int": lambda x: torch.transpose_copy(x, 1, 2),
    "unbind.int": lambda x: x.unbind(1)[1],
    "unbind_copy.int": lambda x: torch.unbind_copy(x, 1)[1],
    "unique_dim": lambda x: x.detach().unique(dim=0),
    "unsqueeze": lambda x: x.unsqueeze(1),
    "unsqueeze_copy": lambda x: torch.unsqueeze_copy(x, 1),
    "upsample_bilinear2d": lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"),
    "upsample_nearest1d": lambda x: F.interpolate(x[0], scale_factor=2),
    "upsample_nearest2d": lambda x: F.interpolate(x, scale_factor=2),
    "zero": lambda x: x.clone().zero_(),
}
