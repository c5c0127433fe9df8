"""Each fused kernel against its plain version."""

import importlib
import math
from unittest import mock

import pytest
import torch
from helpers import agree, train
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from modelzoo.device import kernels
from modelzoo.device.kernels import choice, chunked_loss, cross_entropy, products

attention = importlib.import_module("modelzoo.device.kernels.attention")


def value_and_gradients(function, tensors, *rest):
    leaves = [None if x is None else x.clone().requires_grad_(x.is_floating_point()) for x in tensors]
    torch.manual_seed(1)
    out = function(*leaves, *rest)
    (out * torch.arange(1, out.numel() + 1).view(out.shape).cos()).sum().backward()
    return out, [x.grad for x in leaves if x is not None and x.requires_grad]


@given(
    st.sampled_from([None, (4, 6), (1, 2, 4, 6), (3, 1, 1, 6), (3, 2, 4, 6)]),
    st.sampled_from([0, 0.3]),
    st.booleans(),
    st.booleans(),
)
def test_attention(mask_shape, p, causal, one_row_at_a_time):
    torch.manual_seed(0)
    mask = mask_shape and torch.randn(mask_shape).masked_fill(torch.rand(mask_shape) < 0.6, -math.inf)
    tensors, rest = (
        [torch.randn(3, 2, 4, 8), torch.randn(3, 2, 6, 8), torch.randn(3, 2, 6, 8), mask],
        (p, causal and mask is None, 0.4),
    )
    with mock.patch.object(attention, "SCORES_AT_ONCE", 1 if one_row_at_a_time else 1000):
        fused = value_and_gradients(attention.FusedAttention.apply, tensors, *rest)
    assert_close(fused, value_and_gradients(lambda *args: kernels.plain_attention(*args)[0], tensors, *rest))


@pytest.mark.parametrize("loss", ["tiles", "chunks"])
@given(st.booleans(), st.sampled_from([0.0, 0.1]), st.sampled_from([0.0, 0.7, 1.0]), st.sampled_from([1, 30]))
def test_linear_cross_entropy(loss, bias, smoothing, counted, size):
    torch.manual_seed(0)
    tensors = [
        torch.randn(3, 7, 8).double() * size,
        torch.randn(50, 8).double(),
        torch.randn(50).double() if bias else None,
    ]
    shares = torch.rand(3, 7).double() * (torch.rand(3, 7) < counted)
    rest = (torch.randint(50, (3, 7)).masked_fill(shares == 0, -100), shares, smoothing)
    with (
        mock.patch.dict(choice.BY_DEVICE, cpu=choice.Kernels(loss=loss)),
        mock.patch.multiple(cross_entropy, ROWS=4, COLUMNS=16),
        mock.patch.multiple(chunked_loss, ALIGNMENT=4, LOGITS_AT_ONCE={"cpu": 400}),
    ):
        fused = value_and_gradients(kernels.linear_cross_entropy, tensors, *rest)
    assert_close(fused, value_and_gradients(kernels.plain_linear_cross_entropy, tensors, *rest))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_in_16_bits_the_softmax_is_still_in_float32(dtype):
    hidden, weight, labels = torch.randn(200, 16), torch.randn(300, 16), torch.randint(300, (200,))
    with torch.autocast("cpu", dtype), mock.patch.dict(chunked_loss.LOGITS_AT_ONCE, cpu=64 * 300):
        fused = value_and_gradients(kernels.linear_cross_entropy, [hidden, weight, None], labels, torch.ones(200))
        plain = value_and_gradients(kernels.plain_linear_cross_entropy, [hidden, weight, None], labels, torch.ones(200))
        logits = hidden @ weight.T
    assert_close(fused[0], torch.nn.functional.cross_entropy(logits.float(), labels, reduction="sum"))
    assert_close(fused[1], plain[1], rtol=0.02, atol=0.05)


@pytest.mark.parametrize("p", [0.1, 0.5, 1.0])
def test_dropout_keeps_the_mean_and_follows_torchs_seed(p):
    x = torch.ones(500, 401, requires_grad=True)
    torch.manual_seed(3)
    out = kernels.dropout(x, p)
    out.sum().backward()
    assert (out == 0).float().mean().item() == pytest.approx(p, abs=0.005)
    assert out.mean().item() == pytest.approx(float(p < 1), abs=0.01) and x.grad.equal(out)
    assert p == 1 or not kernels.dropout(x, p).equal(out)
    torch.manual_seed(3)
    assert kernels.dropout(x, p).equal(out)


def test_gelu():
    x = torch.randn(3, 50_001, 2).mul(torch.tensor([2.0, 300.0])).mT
    plain = value_and_gradients(lambda x: torch.nn.functional.gelu(x.double(), approximate="tanh").float(), [x])
    assert_close(value_and_gradients(kernels.gelu_tanh, [x]), plain)


@pytest.mark.parametrize("rows, bias", [(1024, True), (1027, False)])
def test_linear_on_one_row(rows, bias):
    arguments = (
        torch.randn(1, 1, 512).double(),
        torch.randn(rows, 512).double(),
        torch.randn(rows).double() if bias else None,
    )
    with (
        torch.no_grad(),
        mock.patch("torch.get_num_threads", lambda: 4),
        mock.patch("torch.bmm", wraps=torch.bmm) as bmm,
    ):
        assert_close(kernels.linear(*arguments), torch.nn.functional.linear(*arguments))
    assert bmm.called


@pytest.fixture
def onednn(monkeypatch):
    """Every shape goes to oneDNN, on any CPU. Gives a spy on the products that do."""
    if not torch.backends.mkldnn.is_available():
        pytest.skip("this torch has no oneDNN")
    monkeypatch.setattr(products, "suits_this_cpu", lambda: True)
    with (
        mock.patch.multiple(products, LEAST_MULTIPLIES=1, SIDE_MULTIPLE=1),
        mock.patch.object(products, "_matmul", wraps=products._matmul) as spy,
    ):
        yield spy


@given(st.tuples(*[st.sampled_from([1, 3, 40])] * 3), st.booleans(), st.booleans(), st.booleans())
def test_fast_products(onednn, sides, flip_a, flip_b, bias):
    torch.manual_seed(0)
    rows, inner, columns = sides
    a = torch.randn(inner, rows).T if flip_a else torch.randn(rows, inner)
    b = torch.randn(columns, inner).T if flip_b else torch.randn(inner, columns)
    function, tensors = (torch.addmm, [torch.randn(columns), a, b]) if bias else (torch.mm, [a, b])
    onednn.reset_mock()
    plain = value_and_gradients(function, tensors)
    assert not onednn.called
    with kernels.fast_products():
        assert_close(value_and_gradients(function, tensors), plain)
    assert onednn.call_count == 3


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("transposed", [None, 0, 3])
@pytest.mark.parametrize("betas", [(0.9, 0.999), (0, 0.5), (1, 1)])
def test_adam_update(dtype, transposed, betas):
    tensors = [torch.rand(37, 37, dtype=dtype) for _ in range(4)]
    tensors = [tensor.T if position == transposed else tensor for position, tensor in enumerate(tensors)]
    expected = [tensor.clone() for tensor in tensors]
    numbers = torch.tensor([0.1, *betas, 0.01], dtype=dtype)
    kernels.adam_update_(*tensors, *numbers)
    kernels.plain_adam_update_(*expected, *numbers)
    assert_close(tensors, expected)


def test_fast_products_leave_the_rest_to_torch(onednn):
    a, wide = torch.randn(8, 8), torch.randn(8, 16)
    with kernels.fast_products():
        assert_close(torch.addmm(a[0], a, a, beta=2, alpha=3), (2 * a[0] + 3 * a.double() @ a.double()).float())
        assert_close(torch.addmm(a, a, wide[:, :8]), torch.addmm(a, a, wide[:, :8].clone()))
        assert_close(a @ a[:1].expand(8, 8), a.sum(1, keepdim=True) * a[:1])
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            wide @ a
        with mock.patch.object(products, "SIDE_MULTIPLE", 16):
            a @ wide
        with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
            a @ a
    assert not onednn.called


def test_fast_products_stay_off_on_another_cpu_even_once_installed(onednn):
    a = torch.randn(8, 8)
    with kernels.fast_products():
        a @ a
    with mock.patch.object(products, "suits_this_cpu", lambda: False), kernels.fast_products():
        a @ a
    assert onednn.call_count == 1


@pytest.mark.parametrize("device", ["CPU", "CSX"])
@kernels.fast_products()
def test_a_run_on_fast_products_agrees_and_resumes_exactly(onednn, device):
    with mock.patch.object(products, "LEAST_MULTIPLIES", math.inf):
        plain = train("gpt2", steps=4, device=device)
    assert not onednn.called
    whole = train("gpt2", steps=4, device=device)
    assert onednn.called
    agree(whole.losses, plain.losses)
    train("gpt2", steps=2, device=device, model_dir="resumed")
    assert train("gpt2", steps=4, device=device, model_dir="resumed").losses == whole.losses
