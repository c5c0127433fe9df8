import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import FIVE, Line, fit, points, tiny, train
from torch import nn

from modelzoo.common.pytorch.layers import MultiheadAttention
from modelzoo.device import DeviceOptions, EmulatorOptions, Stepper, open_device
from modelzoo.device.kernels.cross_entropy import linear_cross_entropy_step, rounded_linear_cross_entropy_step
from modelzoo.device.numerics import FORMATS, decode, encode, round_in_place, round_to
from modelzoo.errors import InputError, RunError

CODES = torch.arange(1 << 16)


def awkward_values(name):
    """Every value, every tie between two, the neighbours of both, and random bit patterns."""
    exact = decode(CODES[:0x8000], name).double()
    exact = exact[exact.isfinite()]
    exact = torch.cat([exact, 2 * exact[-1:] - exact[-2:-1]])
    marks = torch.cat([exact, (exact[1:] + exact[:-1]) / 2]).float()
    bits = torch.randint(1 << 31, (100_000,), generator=torch.Generator().manual_seed(0)).int().view(torch.float32)
    values = torch.cat([marks, marks.nextafter(marks * 2), marks.nextafter(marks * 0), bits[~bits.isnan()]])
    return torch.cat([values, -values])[~values.isnan().repeat(2)]


def nearest_cbfloat16(values):
    """By search in a table of all the values, which shares nothing with the arithmetic under test."""
    table = np.array(
        [math.ldexp(code % 512 + 512 * (code >= 512), max(code // 512, 1) - 42 - 9) for code in range(63 * 512 + 1)]
    )
    size = np.minimum(np.abs(values.double().numpy()), table[-1])
    above = np.searchsorted(table, size).clip(1)
    up, down = table[above] - size, size - table[above - 1]
    code = np.where((up < down) | ((up == down) & (above % 2 == 0)), above, above - 1)
    return torch.from_numpy(np.where(code == 63 * 512, np.inf, table[code])).float().copysign(values)


@pytest.mark.parametrize("name", FORMATS)
def test_codes_and_rounding(name):
    values = decode(CODES, name)
    real = ~values.isnan()
    assert (
        encode(values, name)[real].equal(CODES[real].int()) and decode(encode(values[~real], name), name).isnan().all()
    )
    x = awkward_values(name)
    expected = nearest_cbfloat16(x) if name == "cbfloat16" else x.to(getattr(torch, name)).float()
    assert round_to(x, name).view(torch.int32).equal(expected.view(torch.int32))
    if name != "cbfloat16":
        assert encode(x, name).short().equal(x.to(getattr(torch, name)).view(torch.int16))
    small = x.abs() <= FORMATS[name].largest
    round_in_place(fast := x[small], name)
    assert fast.equal(expected[small])


def test_the_published_code_and_bad_arguments():
    assert (
        encode(torch.tensor([6.0, 1.0]), "cbfloat16").tolist() == [0x5900, 0x5400]
        and FORMATS["cbfloat16"].largest == 2_095_104
    )
    with pytest.raises(InputError, match="Did you mean 'cbfloat16'"):
        round_to(torch.ones(1), "cbfloat")
    with pytest.raises(InputError, match="16 bits"):
        decode(torch.tensor([1 << 16]), "float16")


@pytest.mark.parametrize("smoothing", [0, 0.1])
def test_the_narrow_loss_without_rounding_is_the_fused_loss(smoothing):
    torch.manual_seed(0)
    args = (
        torch.randn(600, 8),
        torch.randn(50, 8),
        torch.randn(50),
        torch.randint(50, (600,)),
        torch.rand(600).round() / 300,
        smoothing,
    )
    torch.testing.assert_close(
        rounded_linear_cross_entropy_step(lambda x, part: None, 64.0, *args), linear_cross_entropy_step(*args)
    )


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("level", [0, 1])
def test_a_product_is_rounded_going_in_and_coming_out(name, level):
    device = open_device("CSX", DeviceOptions(name, emulator=EmulatorOptions(precision_opt_level=level)))
    layer, x = device.build(lambda: nn.Linear(8, 8, bias=False)), torch.randn(4, 8)
    master = layer.weight.detach().clone()
    product = round_to(round_to(x, name) @ round_to(master, name).T, name)
    assert device.infer(lambda model, x: model(x) * 1.1, (x,)).equal(
        round_to(product * 1.1, name) if level else product * 1.1
    )
    stepper = Stepper(device, torch.optim.SGD(layer.parameters(), 1.0))
    stepper.start()
    stepper.accumulate(lambda model, x: model(x).sum(), (x,))
    assert layer.weight.equal(master)
    stepper.update()
    gradient = torch.ones(8, 4) @ round_to(x, name)
    assert layer.weight.equal(master - (round_to(gradient, name) if level else gradient))


class Loud(Line):
    def __init__(self, params):
        super().__init__(params)
        self.first = nn.Linear(4, 4)

    def forward(self, batch):
        x = self.first(batch[0]).tanh() * 0 + 66_246
        return super().forward((x / 66_246, batch[1]))


def test_an_overflow_is_caught_at_its_line_and_passes_in_cbfloat16():
    with pytest.raises(
        RunError, match=r"(?s)add \(forward\) overflowed float16 with 66,246.*\| x = self.first.*fp16_type to cbfloat16"
    ):
        fit(Loud, points, "model.fp16_type=float16", target_device="CSX", model_dir="out")
    report = json.loads(Path("out/numerics.json").read_text())
    assert (report["first_fault"]["file"], report["first_fault"]["line"]) == (
        __file__,
        Loud.forward.__code__.co_firstlineno + 1,
    )
    assert any(row["overflowed"] and row["headroom_bits"] < 0 for row in report["layers"])
    passed = fit(Loud, points, "model.use_cbfloat16=true", target_device="CSX")
    assert passed.losses == pytest.approx(fit(Loud).losses, rel=0.02)
    assert b"numerics_headroom_bits/first/forward" in next((passed.model_dir / "train").iterdir()).read_bytes()


def test_a_nan_in_float32_is_traced_to_its_line():
    class Rooted(Line):
        def forward(self, batch):
            return super().forward((batch[0].sqrt(), batch[1]))

    with pytest.raises(RunError, match=r"(?s)sqrt \(forward\) made a NaN.*batch\[0\].sqrt"):
        fit(Rooted, target_device="CSX")


def test_loss_scaling_meets_real_overflow_and_real_flushing(capsys):
    def half(model, *settings):
        return fit(model, points, "model.fp16_type=float16", *settings, target_device="CSX", max_steps=20)

    dynamic = half(Line, "optimizer.loss_scaling_factor=dynamic", "optimizer.initial_loss_scale=1e7").history
    assert dynamic[1]["loss_scale"] == 5e6 and dynamic[-1]["loss_scale"] == dynamic[-2]["loss_scale"] < 65_504
    assert dynamic[-1]["loss"] < dynamic[3]["loss"] / 2
    with pytest.raises(RunError, match=r"(?s)\(backward\) overflowed float16.*loss_scaling_factor to dynamic"):
        half(Line, "optimizer.loss_scaling_factor=1e7")

    class Faint(Line):
        def forward(self, batch):
            return super().forward(batch) * 1e-8

    half(Faint)
    assert "gradients flush to zero: set optimizer.loss_scaling_factor" in capsys.readouterr().out


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("level", [0, 1, 2])
def test_padding_counters_and_views_survive_rounding(name, level):
    class Padded(Line):
        def __init__(self, params):
            super().__init__(params)
            self.attention = MultiheadAttention(4, 2, batch_first=True)
            self.register_buffer("seen", torch.full((2,), 5000.0))

        def forward(self, batch):
            x = batch[0][None]
            x = (
                self.attention(x, x, x, key_padding_mask=torch.ones(1, 10, dtype=torch.bool), need_weights=False)[0][0]
                + x[0]
            )
            x = (x @ x.T).masked_fill(torch.ones(10, 10, dtype=torch.bool), -1e9).softmax(-1) @ x + x
            x[:, :2] *= 0.5
            self.seen += x.detach()[0, :2] * 0 + 1
            return super().forward((x, batch[1]))

    result = fit(Padded, points, f"model.fp16_type={name}", target_device="CSX", precision_opt_level=level)
    assert result.losses == pytest.approx(fit(Padded).losses, rel=0.05) and result.model.seen.tolist() == [5008, 5008]


@pytest.mark.parametrize("name", [*FIVE, "mistral", "gptj"])
def test_every_model_follows_float32_in_cbfloat16(name):
    exact, narrow = (train(name, tiny(name, *more), 10, "CSX") for more in ([], ["model.fp16_type=cbfloat16"]))
    assert narrow.losses != exact.losses and narrow.losses == pytest.approx(exact.losses, rel=0.03)
    assert json.loads((narrow.model_dir / "numerics.json").read_text())["first_fault"] is None
