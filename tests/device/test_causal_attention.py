"""The tiled causal kernel against its plain version, and that against torch's attention under a mask made here."""

import importlib
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from helpers import needs_gpu
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from modelzoo.device import kernels
from modelzoo.device.kernels.registry import rounding_inside

module = importlib.import_module("modelzoo.device.kernels.causal_attention")


@st.composite
def cases(draw):
    keys = draw(st.integers(1, 14))
    starts = st.sets(st.integers(0, keys - 1)).map(lambda cuts: sorted(cuts | {0}))
    window = draw(st.none() | st.integers(1, 15))
    return {
        "heads": draw(st.sampled_from([(1, 1), (4, 4), (4, 2), (3, 1)])),
        "keys": keys,
        "queries": draw(st.just(keys) | st.integers(1, keys)),
        "starts": draw(st.none() | st.tuples(starts, starts)),  # of each row's documents
        "window": window,
        "sinks": draw(st.integers(0, 3)) if window else 0,
    }


def inputs_for(case, device="cpu"):
    torch.manual_seed(0)
    (heads, kv_heads), keys = case["heads"], case["keys"]
    shapes = [(2, heads, case["queries"], 4), (2, kv_heads, keys, 4), (2, kv_heads, keys, 4)]
    spans = case["starts"] and torch.tensor(
        [[min([s for s in row if s > j], default=keys) - j - 1 for j in range(keys)] for row in case["starts"]],
        dtype=torch.int32,
        device=device,
    )
    return [torch.randn(shape, device=device) for shape in shapes], (spans, case["window"], case["sinks"])


def by_torch(case, q, k, v):
    def sees(starts, i, j):
        start = max(s for s in starts if s <= i)
        return start <= j <= i and (not case["window"] or i - j < case["window"] or j - start < case["sinks"])

    keys = range(case["keys"])
    rows = [[[sees(row, i, j) for j in keys] for i in keys[-case["queries"] :]] for row in case["starts"] or [[0]]]
    mask = torch.tensor(rows, device=q.device)[:, None]
    return F.scaled_dot_product_attention(q, k, v, mask, scale=0.7, enable_gqa=True)


def value_and_gradients(function, tensors):
    tensors = [tensor.clone().requires_grad_() for tensor in tensors]
    out = function(*tensors)
    return out, *torch.autograd.grad(out.sin().sum(), tensors)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@given(cases(), st.sampled_from([1, 4, 256]), st.booleans())
def test_the_kernel_and_its_plain_version_match_torch(device, case, tile, takes_flash):
    tensors, options = inputs_for(case, device)
    expected = value_and_gradients(lambda *qkv: by_torch(case, *qkv), tensors)
    for function in (kernels.causal_attention, kernels.plain_causal_attention, module._by_torch):
        # While the emulator rounds, the kernel cannot hand a tile to torch's.
        with (
            mock.patch.multiple(module, TILE=tile, MASKED_TILE=tile),
            rounding_inside(None if takes_flash else lambda x, what: None),
        ):
            found = value_and_gradients(lambda *qkv, function=function: function(*qkv, *options, 0.0, 0.7), tensors)
        assert_close(found, expected, atol=1e-5, rtol=1e-4)


def test_the_backward_pass_drops_what_the_forward_pass_dropped():
    case = {"heads": (4, 2), "keys": 9, "queries": 9, "starts": ([0, 4], [0]), "window": 5, "sinks": 1}
    tensors, options = inputs_for(case)

    def attend(dropout_p, *qkv):
        torch.manual_seed(1)
        return kernels.causal_attention(*qkv, *options, dropout_p, 0.7)

    with mock.patch.object(module, "TILE", 4):
        assert not attend(0.3, *tensors).allclose(attend(0.0, *tensors))
        assert torch.autograd.gradcheck(
            lambda *qkv: attend(0.3, *qkv), [x.double().requires_grad_() for x in tensors], fast_mode=True
        )


def test_a_tile_takes_only_the_keys_in_its_window():
    q = torch.randn(1, 2, 4096, 2)
    with mock.patch.object(module, "attention_forward", wraps=module.attention_forward) as spy:
        kernels.causal_attention(q, q[:, :1], q[:, :1], None, 100, 4, 0.0, 1.0)
    assert max(call.args[1].shape[2] for call in spy.call_args_list) == module.TILE + 99 + 4
