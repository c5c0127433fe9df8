"""The ops that real hardware has refused, each with a rewrite. The tests run the code in every rewrite."""

from typing import NamedTuple

from modelzoo.device.emulator.graph import Graph, Node


class Refusal(NamedTuple):
    """`clues` are as for a `Finding`: they find a params key that would choose the op."""

    how: str
    rewrite: str
    clues: tuple[str, ...] = ()


TRACING = "the vendor's client refused to trace it"
EMPTY = "the cluster's compiler made an empty module of it"
FAILED = "the cluster's compile failed"

_POOL_3D = "`x.unflatten(-1, (-1, k)).unflatten(-3, (-1, k)).unflatten(-5, (-1, k)).amax((-5, -3, -1))`"
_STRIDED = Refusal(
    EMPTY,
    "Use view, permute and slices. Windows along the last axis are "
    "`torch.stack([x[..., i : i + size] for i in range(0, x.shape[-1] - size + 1, step)], -2)`.",
)
_BERNOULLI = Refusal(
    FAILED,
    "Write `(torch.rand_like(x) < p).to(x.dtype)`. Dropout of whole channels is "
    "`x * F.dropout(x.new_ones(*x.shape[:2], 1, 1), p, training)`. For nn.Dropout, leave inplace off.",
)

# By name, or by name and overload where the op's other forms are not refused.
REFUSALS = {
    "adaptive_max_pool2d": Refusal(
        EMPTY,
        "Where the output's size divides the input's, write "
        "`F.max_pool2d(x, (x.shape[-2] // height, x.shape[-1] // width))`, or in one dimension "
        "`x.unflatten(-1, (width, -1)).amax(-1)`.",
    ),
    "adaptive_max_pool3d": Refusal(EMPTY, f"Where each side shrinks k times, write {_POOL_3D}."),
    "aminmax": Refusal(EMPTY, "Write `(x.amin(dim), x.amax(dim))`."),
    "as_strided.default": _STRIDED,
    "as_strided_copy": _STRIDED,
    "asinh": Refusal(
        EMPTY, "Write `(sign := torch.where(x < 0, -1.0, 1.0)) * torch.log(sign * x + (x * x + 1).sqrt())`."
    ),
    "atanh": Refusal(EMPTY, "Write `0.5 * (torch.log1p(x) - torch.log1p(-x))`."),
    "bernoulli.p": _BERNOULLI,
    "bernoulli_.float": _BERNOULLI,
    "binary_cross_entropy": Refusal(
        EMPTY, "Leave out the sigmoid before it, and write `F.binary_cross_entropy_with_logits(logits, target)`."
    ),
    "celu": Refusal(
        TRACING, "Write `torch.where(x > 0, x, alpha * torch.expm1(x.clamp_max(0) / alpha))`.", ("*=celu",)
    ),
    "channel_shuffle": Refusal(TRACING, "Write `x.unflatten(1, (groups, -1)).transpose(1, 2).flatten(1, 2)`."),
    "complex": Refusal(
        TRACING, "Keep the two parts as real tensors. The absolute value, say, is `(real * real + imag * imag).sqrt()`."
    ),
    "count_nonzero": Refusal(TRACING, "Write `(x != 0).float().sum(dim)`."),
    "exp2": Refusal(TRACING, "Write `torch.exp(x * math.log(2))`."),
    "heaviside": Refusal(TRACING, "Write `torch.where(x == 0, values, (x > 0).to(x.dtype))`."),
    "index_select": Refusal(
        f"{FAILED}, with an int64 index",
        "For rows of a matrix write `F.embedding(index, matrix)`, and otherwise `x.movedim(dim, 0)[index].movedim(0, dim)`.",
    ),
    "max_pool3d_with_indices": Refusal(
        FAILED, f"Use a strided convolution, or for a window and a stride of k write {_POOL_3D}.", ("*=max_pool",)
    ),
    "nan_to_num": Refusal(
        EMPTY, "Write `torch.where(x.isnan(), 0.0, x).clamp(torch.finfo(x.dtype).min, torch.finfo(x.dtype).max)`."
    ),
    "pixel_shuffle": Refusal(
        f"{TRACING}, with a factor of 1",
        "For a factor of k write `x.unflatten(1, (-1, k, k)).permute(0, 1, 4, 2, 5, 3).flatten(4).flatten(2, 3)`.",
    ),
    "prod.default": Refusal(f"{FAILED}, over all elements", "Give it an axis: `x.flatten().prod(0)`."),
    "random": Refusal(EMPTY, "For whole numbers below n write `(torch.rand(x.shape) * n).floor()`."),
    "replication_pad1d": Refusal(
        TRACING, "Write `torch.cat([x[..., :1]] * left + [x] + [x[..., -1:]] * right, -1)`.", ("*=replicate",)
    ),
    "round.decimals": Refusal(TRACING, "Write `torch.round(x * 10**decimals) / 10**decimals`."),
    "rrelu_with_noise": Refusal(
        TRACING, "Write `torch.where(x >= 0, x, x * (lower + (upper - lower) * torch.rand_like(x)))`.", ("*=rrelu",)
    ),
    "softshrink": Refusal(EMPTY, "Write `x - x.clamp(-lambd, lambd)`.", ("*=softshrink",)),
    "trace": Refusal(EMPTY, "Write `matrix.diagonal().sum()`."),
    "trunc": Refusal(EMPTY, "Write `torch.where(x < 0, x.ceil(), x.floor())`."),
    "unbind_copy": Refusal(EMPTY, "Write `x.unbind(dim)`."),
    "upsample_bilinear2d": Refusal(
        TRACING,
        "In __init__, make buffers of `rows = F.interpolate(torch.eye(height)[None], new_height, mode='linear')[0].T` "
        "and `columns = F.interpolate(torch.eye(width)[None], new_width, mode='linear')[0]`, with your align_corners. "
        "Then write `rows @ x @ columns`.",
        ("*=bilinear",),
    ),
    "upsample_nearest1d": Refusal(
        TRACING, "For a factor of k write `torch.stack([x] * k, -1).flatten(-2)`.", ("*=nearest",)
    ),
    "upsample_nearest2d": Refusal(
        EMPTY,
        "For a factor of k write `torch.stack([torch.stack([x] * k, -1).flatten(-2)] * k, -2).flatten(-3, -2)`.",
        ("*=nearest",),
    ),
    "zero": Refusal(FAILED, "Make a new tensor, `torch.zeros_like(x)`."),
}


def refusal_of(graph: Graph, node: Node) -> Refusal | None:
    """Only forward ops were tried. What torch's CPU autograd writes says little about the vendor's backward pass."""
    if node.backward or (node.name == "index_select" and graph.values[node.inputs[1]].dtype != "int64"):
        return None
    _, name, overload = node.op.split(".")
    plain = name.removesuffix("_")
    # Some of torch's own layers call `as_strided_`, to change a result's layout.
    overloads = (f"{name}.{overload}",) if plain == "as_strided" else (f"{name}.{overload}", f"{plain}.{overload}")
    return next((REFUSALS[key] for key in (*overloads, plain) if key in REFUSALS), None)
