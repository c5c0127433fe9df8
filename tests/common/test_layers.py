"""Each layer against its torch.nn twin, and the extras against their formulas."""

import inspect
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from modelzoo.common.pytorch import layers

NAMES = ["MultiheadAttention", "TransformerEncoderLayer", "TransformerEncoder", "TransformerDecoderLayer"]
NAMES += ["TransformerDecoder", "Transformer"]
B, T, S, D, H = 3, 4, 5, 8, 2
flag = st.booleans()
mask_kinds = st.sampled_from([None, "bool", "float"])
pytestmark = pytest.mark.filterwarnings("ignore:.*(mismatched|enable_nested_tensor)")


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("method", ["__init__", "forward"])
def test_signatures_are_torchs(name, method):
    ours, theirs = (inspect.signature(getattr(getattr(module, name), method)).parameters for module in (layers, nn))
    positional = [item for item in ours.values() if item.kind == item.POSITIONAL_OR_KEYWORD]
    assert [item.name for item in positional] == list(theirs)
    assert all(item.default == theirs[item.name].default for item in positional if item.name != "memory")


def sequence(length, width, layout):
    return torch.randn(
        {"unbatched": (length, width), "first": (B, length, width), "second": (length, B, width)}[layout]
    )


def mask(kind, *shape):
    if kind is None:
        return None
    blocked = torch.rand(shape) < 0.4
    blocked[..., 0] = False  # torch gives NaN where a query sees no key
    return blocked if kind == "bool" else torch.randn(shape).masked_fill(blocked, -math.inf)


def twins(build):
    models = []
    for module in (layers, nn):
        torch.manual_seed(0)
        models.append(build(module))
    assert list(models[0].state_dict()) == list(models[1].state_dict())
    assert_close(models[0].state_dict(), models[1].state_dict(), rtol=0, atol=0)
    models[1].load_state_dict(
        {key: value + 0.1 * torch.randn_like(value) for key, value in models[0].state_dict().items()}
    )
    models[0].load_state_dict(models[1].state_dict())
    return models


def compare(models, inputs, **options):
    results = []
    for model in models:
        leaves = {id(x): x.clone().requires_grad_() for x in inputs}
        output = model(*(leaves[id(x)] for x in inputs), **options)
        outputs = [x for x in (output if isinstance(output, tuple) else [output]) if x is not None]
        sum((x * torch.arange(x.numel()).view(x.shape).cos()).sum() for x in outputs).backward()
        results.append([output, [x.grad for x in leaves.values()], [weight.grad for weight in model.parameters()]])
    assert_close(*results, rtol=1e-5, atol=1e-5)


layouts = st.sampled_from(["unbatched", "first", "second"])


@settings(max_examples=300)
@given(layouts, st.sampled_from(["self", "cross", "widths"]), mask_kinds, mask_kinds, st.tuples(*[flag] * 7))
def test_attention(layout, source, attn_kind, padding_kind, flags):
    bias, add_bias_kv, add_zero_attn, need_weights, average, per_head, is_causal = flags
    kdim, vdim = (6, 10) if source == "widths" else (D, D)
    models = twins(
        lambda m: m.MultiheadAttention(D, H, 0.0, bias, add_bias_kv, add_zero_attn, kdim, vdim, layout == "first")
    )
    query, keys = sequence(T, D, layout), T if source == "self" else S
    inputs = [query] * 3 if source == "self" else [query, sequence(S, kdim, layout), sequence(S, vdim, layout)]
    rows = () if layout == "unbatched" else (B,)
    attn_mask = mask(attn_kind, *[math.prod(rows) * H] * per_head, T, keys)
    if is_causal:
        attn_mask = torch.ones(T, keys, dtype=torch.bool).triu(1)
    options = {"need_weights": need_weights, "average_attn_weights": average, "is_causal": is_causal}
    compare(models, inputs, attn_mask=attn_mask, key_padding_mask=mask(padding_kind, *rows, keys), **options)


@settings(max_examples=200)
@given(
    st.sampled_from(NAMES[1:]),
    layouts,
    st.sampled_from(["relu", "gelu", torch.tanh]),
    mask_kinds,
    mask_kinds,
    st.tuples(flag, flag, flag),
)
def test_blocks_and_stacks(name, layout, activation, attn_kind, padding_kind, flags):
    norm_first, bias, is_causal = flags
    options = {
        "dropout": 0.0,
        "activation": activation,
        "batch_first": layout == "first",
        "norm_first": norm_first,
        "bias": bias,
    }

    def build(module):
        if name == "Transformer":
            return module.Transformer(D, H, 2, 1, 12, **options)
        layer = getattr(module, name.removesuffix("Layer") + "Layer")(D, H, 12, **options)
        return layer if name.endswith("Layer") else getattr(module, name)(layer, 2, nn.LayerNorm(D))

    models, rows = twins(build), () if layout == "unbatched" else (B,)
    target, memory = sequence(T, D, layout), sequence(S, D, layout)
    own = nn.Transformer.generate_square_subsequent_mask(T) if is_causal else mask(attn_kind, T, T)
    padding = mask(padding_kind, *rows, T)
    if "Encoder" in name:
        key = "src_mask" if name.endswith("Layer") else "mask"
        compare(models, [target], **{key: own}, src_key_padding_mask=padding, is_causal=is_causal)
    else:
        masks = {"memory_mask": mask(attn_kind, T, S), "memory_key_padding_mask": mask(padding_kind, *rows, S)}
        masks |= {"src_mask": mask(attn_kind, S, S)} if name == "Transformer" else {}
        inputs = [memory, target] if name == "Transformer" else [target, memory]
        compare(models, inputs, tgt_mask=own, tgt_key_padding_mask=padding, tgt_is_causal=is_causal, **masks)


@given(
    st.sampled_from([None, "relative", "rotary", "alibi"]),
    flag,
    flag,
    st.lists(st.integers(1, 4), min_size=1, max_size=4),
)
def test_cached_decoding_equals_full_decoding(positions, cross, gradients, pieces):
    torch.manual_seed(0)
    embedding = layers.EmbeddingLayer(9, D, position_embedding_type=positions, num_heads=H, rotary_dim=2)
    block = layers.TransformerDecoderLayer(
        D, H, 12, 0.0, "swiglu", batch_first=True, add_cross_attention=cross, norm_layer="rmsnorm"
    )
    decoder, memory = layers.TransformerDecoder(block, 2), torch.randn(B, S, D) if cross else None

    def decode(x, cache=None):
        bias = embedding.compute_position_bias(x.shape[1], x.shape[1] + (cache.length if cache else 0))
        extras = {"self_attn_position_bias": bias, "rotary_position_embedding_helper": embedding.get_rope_helper()}
        return decoder(x, memory, tgt_is_causal=True, past_kv=cache, **extras)

    x, cache = torch.randn(B, sum(pieces), D), layers.KVCache()
    with torch.set_grad_enabled(gradients):
        assert_close(
            torch.cat([decode(piece, cache) for piece in x.split(pieces, 1)], 1), decode(x), rtol=1e-5, atol=1e-5
        )


@pytest.mark.parametrize(
    "extras, scale",
    [
        ({}, 6**-0.5),
        ({"attention_type": "dot_product"}, 1),
        ({"scale_qk_dot_by_d": True, "attention_logits_alpha": 3}, 0.5),
    ],
)
def test_inner_width_scaling_and_position_bias(extras, scale):
    layer = layers.MultiheadAttention(D, H, batch_first=True, inner_dim=12, use_projection_bias=False, **extras)
    x, bias = torch.randn(B, T, D), torch.randn(H, T, T)
    q, k, v = (x @ layer.in_proj_weight.T).view(B, T, 3, H, 6).permute(2, 0, 3, 1, 4)
    expected = layer.out_proj(((q @ k.mT * scale + bias).softmax(-1) @ v).transpose(1, 2).flatten(2))
    for need_weights in (False, True):
        assert_close(layer(x, x, x, need_weights=need_weights, position_bias=bias)[0], expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_a_fully_padded_row_gives_no_nan(dtype, need_weights, dropout):
    layer, x = (
        layers.MultiheadAttention(D, H, dropout, batch_first=True, dtype=dtype),
        torch.randn(2, T, D, dtype=dtype),
    )
    out = layer(x, x, x, torch.tensor([[True] * T, [False] * T]), need_weights)[0]
    out.sum().backward()
    assert out.isfinite().all() and all(weight.grad.isfinite().all() for weight in layer.parameters())


@pytest.mark.parametrize(
    "options", [{"need_weights": True}, {"need_weights": False}, {"key_padding_mask": torch.zeros(T) > 0}]
)
def test_huge_scores_do_not_leak_the_future(options):
    layer, x = layers.MultiheadAttention(D, H), torch.randn(T, D) * 500
    changed = torch.cat([x[:-1], -3 * x[-1:]])
    assert layer(x, x, x, is_causal=True, **options)[0][:-1].equal(
        layer(changed, changed, changed, is_causal=True, **options)[0][:-1]
    )


def test_activation_checkpointing_changes_nothing_even_with_dropout():
    gradients = []
    for recompute in (False, True):
        torch.manual_seed(0)
        layer = layers.TransformerEncoderLayer(D, H, 12, 0.3, activation_checkpointing=recompute)
        layer(torch.randn(T, B, D)).cos().sum().backward()
        gradients.append([weight.grad for weight in layer.parameters()])
    assert_close(*gradients, rtol=0, atol=0)


def test_an_initializer_makes_the_copies_in_a_stack_differ():
    normal = {"name": "normal", "std": 0.5}
    first, second = layers.TransformerEncoder(
        layers.TransformerEncoderLayer(64, H, 64, ffn_initializer=normal), 2
    ).layers
    assert not first.linear1.weight.equal(second.linear1.weight)
    assert second.linear1.weight.std().item() == pytest.approx(0.5, rel=0.1)


@pytest.mark.parametrize(
    "spec, std, bound",
    [
        ("uniform", 0.05 / 3**0.5, 0.05),
        ("normal", 0.05, 1),
        ({"name": "truncated_normal", "std": 0.02}, 0.02 * 0.8796, 0.04),
        ({"name": "glorot_uniform", "gain": "relu"}, (4 / 600) ** 0.5, (12 / 600) ** 0.5),
        ("XAVIER_NORMAL", (2 / 600) ** 0.5, 1),
        ("kaiming_uniform", 0.1, 0.03**0.5),
        ("lecun_normal", 200**-0.5, 2 * 200**-0.5 / 0.8796),
        ({"name": "variance_scaling", "scale": 3, "mode": "fan_avg", "distribution": "uniform"}, 0.1, 0.03**0.5),
    ],
)
def test_initializers(spec, std, bound):
    layers.create_initializer(spec)(weight := torch.empty(400, 200))
    assert weight.std().item() == pytest.approx(std, rel=0.02) and weight.abs().max() <= bound * 1.0001


def test_positions_against_transformers_and_the_formula():
    from transformers.models.bloom.modeling_bloom import build_alibi_tensor
    from transformers.models.gptj.modeling_gptj import apply_rotary_pos_emb, create_sinusoidal_positions
    from transformers.models.t5.modeling_t5 import T5Attention

    for both_ways in (False, True):
        layer = layers.RelativePositionEmbeddingLayer(H, bidirectional_relative_attention=both_ways)
        buckets = T5Attention._relative_position_bucket(torch.arange(300) - torch.arange(300)[:, None], both_ways)
        assert layer(300, 300).equal(layer.relative_attention_bias(buckets).permute(2, 0, 1))
    slopes = build_alibi_tensor(torch.ones(1, 2), 12, torch.float32)[:, 0, 1]
    assert_close(layers.AlibiPositionEmbeddingLayer(12)(2, 2)[:, 1, 0], -slopes)
    x = torch.randn(1, T, H, D)
    expected = apply_rotary_pos_emb(x, *create_sinusoidal_positions(T, D)[None].chunk(2, -1))
    assert_close(layers.RotaryPositionEmbeddingHelper(D)(x.transpose(1, 2)).transpose(1, 2), expected)
    fixed = layers.EmbeddingLayer(3, 5, position_embedding_type="fixed", embeddings_initializer="zeros")
    assert fixed(torch.zeros(1, 3, dtype=torch.int32))[0, 2].tolist() == pytest.approx(
        [math.sin(2), math.cos(2), math.sin(2e-4), math.cos(2e-4), 0], abs=1e-6
    )


def test_a_gated_feed_forward_network():
    network, x = layers.FeedForwardNetwork(D, [6, 2], ["geglu", None], use_bias=True), torch.randn(B, D)
    first, second = network.stages
    assert_close(network(x), second.linear(nn.functional.gelu(first.gate(x)) * first.linear(x)))


X = torch.zeros(T, B, D)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: layers.MultiheadAttention(9, 2), r"embed_dim: expected a multiple of num_heads \(2\), got 9"),
        (lambda: layers.MultiheadAttention(D, H, iner_dim=4), "Did you mean 'inner_dim'"),
        (lambda: layers.MultiheadAttention(D, H)(X, X[:, :2], X), r"key: expected shape \[4, 3, 8\], got \[4, 2, 8\]"),
        (lambda: layers.MultiheadAttention(D, H)(X, X, X, torch.ones(B, T).int()), "key_padding_mask: expected bool"),
        (
            lambda: layers.TransformerEncoderLayer(D, H)(X, torch.zeros(2, 2)),
            r"src_mask: expected shape \[4, 4\].*got \[2, 2\]",
        ),
        (lambda: layers.TransformerEncoderLayer(D, H, activation="gleu"), "Did you mean 'gelu'"),
        (lambda: layers.TransformerEncoderLayer(D, H, dropout=2), "dropout: expected a probability"),
        (lambda: layers.TransformerDecoderLayer(D, H)(X), "memory: expected a tensor.*got NoneType"),
        (
            lambda: layers.EmbeddingLayer(5, D, max_position_embeddings=2)(torch.zeros(1, 3).long()),
            r"\(2\) positions, got 3",
        ),
    ],
)
def test_errors_name_the_argument(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
