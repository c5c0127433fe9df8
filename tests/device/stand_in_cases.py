"""The GPU's code path, on a stand-in whose tensors say `cuda` and are computed on the CPU.

It needs a process of its own, which `test_stand_in_gpu.py` starts. It raises on mixed devices, and counts the host's waits.
"""

import logging
from collections import Counter

import pytest
import torch
from fakegpu import fake_gpu
from helpers import DECODERS, FIVE, HEADS, Line, fit, points, tiny, train

from modelzoo.common.checkpoints import Checkpoint
from modelzoo.common.params import load_params
from modelzoo.common.params.view import plain
from modelzoo.common.run_utils import run
from modelzoo.common.trainer import Callback
from modelzoo.common.trainer.loop import Trainer
from modelzoo.device import kernels, open_device
from modelzoo.device.kernels import choice, chunked_loss
from modelzoo.errors import RunError
from modelzoo.models.catalog import shipped_params
from modelzoo.models.gpt2.model import GPT2Model

MIXED = "model.mixed_precision=true"


@pytest.fixture(scope="module", autouse=True)
def gpu():
    with fake_gpu() as gpu:
        yield gpu


class Waits(Callback):
    """Those of the third step, which neither logs nor saves."""

    def __init__(self, gpu):
        self.gpu = gpu

    def on_step_end(self, trainer, loss):
        if trainer.step == 2:
            self.gpu.syncs.clear()
        if trainer.step == 3:
            self.seen = Counter(self.gpu.syncs)


@pytest.mark.parametrize("name", [*FIVE, *DECODERS, *HEADS])
def test_a_model_trains_as_on_the_cpu_and_the_host_never_waits(name, gpu):
    params, waits = tiny(name, "runconfig.log_steps=4", exact=True), Waits(gpu)
    on_cpu, on_gpu = train(name, params, 4), train(name, params, 4, "GPU", callbacks=[waits])
    assert on_gpu.losses == pytest.approx(on_cpu.losses, rel=1e-4) and waits.seen == {}
    assert on_gpu.metrics["loss"] == pytest.approx(on_cpu.metrics["loss"], rel=1e-4)


@pytest.mark.parametrize(
    "name, settings",
    [
        ("gpt2", [MIXED, "model.fp16_type=float16"]),
        ("bert", [MIXED, "model.fp16_type=bfloat16", "optimizer.optimizer_type=Muon", "optimizer.learning_rate=0.001"]),
        ("mistral", [MIXED, "model.fp16_type=bfloat16", "model.attention_sliding_window_length=8"]),
        ("llama", [MIXED, "model.fp16_type=bfloat16", "model.lora_params={r: 2, target_modules: [q_proj, lm_head]}"]),
        ("t5", [MIXED, "model.fp16_type=bfloat16", "train_input.micro_batch_size=3"]),
    ],
)
def test_16_bits_stay_close_and_never_wait(name, settings, gpu):
    params, waits = tiny(name, "runconfig.log_steps=4", *settings, exact=True), Waits(gpu)
    if "float16" in params["model"].values():  # dynamic scaling waits with an optimizer that cannot skip in its kernel
        params["optimizer"] = {"optimizer_type": "AdamW", "learning_rate": 0.001}
    on_gpu = train(name, params, 4, "GPU", callbacks=[waits], mode="train")
    exact = train(name, params | {"model": params["model"] | {"mixed_precision": False}}, 4, mode="train")
    assert on_gpu.losses == pytest.approx(exact.losses, rel=0.01) and waits.seen == {}
    assert ("loss_scale" in on_gpu.history[-1]) == ("float16" in params["model"].values())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_head_does_not_keep_its_logits(dtype, gpu, monkeypatch):
    rows, vocabulary = 2048, 1001
    monkeypatch.setitem(chunked_loss.LOGITS_AT_ONCE, "cuda", 64 * vocabulary)
    hidden, weight = (torch.randn(size, 8).cuda().requires_grad_() for size in (rows, vocabulary))
    labels, shares = torch.randint(vocabulary, (rows,)).cuda(), torch.ones(rows).cuda()
    gpu.peak = before = gpu.live
    with torch.autocast("cuda", dtype):
        loss = kernels.linear_cross_entropy(hidden, weight, None, labels, shares)
    loss.backward()
    assert gpu.peak - before < rows * vocabulary  # half of the logits in 16 bits


def test_an_unpadded_batch_gets_no_mask(monkeypatch):
    masks, attention = [], kernels.attention
    monkeypatch.setattr(kernels, "attention", lambda *given: masks.append(given[3]) or attention(*given))
    model = train("bert", steps=1, device="GPU", mode="train").model
    device = open_device("GPU")
    device.adopt(model)
    ids, real = torch.ones(2, 2, 6, dtype=torch.int32)

    def encode(model, batch, hides_first):
        if hides_first:
            batch["attention_mask"][:, 0] = 0
        return model.bert(batch)

    for given, hides_first, has_mask in ((real, False, False), (real.tril(3), False, True), (real, True, True)):
        device.infer(encode, ({"input_ids": ids, "attention_mask": given}, hides_first))
        assert (masks[-1] is not None) == has_mask
    device.close()


def test_t5s_layers_share_one_mask(monkeypatch):
    masks, attention = [], kernels.attention
    model = train("t5", tiny("t5", exact=True), 1, "GPU", mode="train").model
    monkeypatch.setattr(kernels, "attention", lambda *given: masks.append(given[3]) or attention(*given))
    ids, padding = torch.arange(12).view(2, 6).cuda(), torch.ones(2, 6, dtype=torch.bool).triu(4).cuda()
    merged = model.encode(ids, padding)
    assert len(masks) > 1 and all(mask is masks[0] for mask in masks)
    monkeypatch.setitem(choice.BY_DEVICE, "cuda", choice.Kernels())
    torch.testing.assert_close(merged.cpu(), model.encode(ids, padding).cpu())


def test_unet_gets_channels_last_and_cudnns_trials():
    seen = []

    class Look(Callback):
        def on_train_start(self, trainer):
            trainer.model.bottleneck.register_forward_pre_hook(
                lambda block, given: seen.append((given[0].stride(1), torch.backends.cudnn.benchmark))
            )

    params = tiny("unet", "model.norm_layer=batchnorm2d", "model.norm_kwargs=null")
    train("unet", params, 1, "GPU", mode="train", cudnn_benchmark=True, callbacks=[Look()])
    assert seen == [(1, True)] and not torch.backends.cudnn.benchmark


def test_gpt2_small_is_planned_to_fit_80_gb(monkeypatch):
    planned = []
    monkeypatch.setattr(Trainer, "fit", lambda trainer: planned.append(trainer.micro_batch_size))
    params = plain(load_params(shipped_params("gpt2")["small"]))
    batch = dict.fromkeys(("input_ids", "labels", "attention_mask"), torch.ones(512, 1024, dtype=torch.int32))
    assert params["train_input"]["batch_size"] == 512
    run(GPT2Model, lambda params: [batch], params=params, target_device="GPU", mode="train")
    # A layer keeps 34 bytes for each token and unit of width in 16 bits (Korthikanti et al., 2022), and 64 at most.
    bytes_per_row = 12 * 1024 * 768
    assert planned[0] * bytes_per_row * 34 > 20e9 and planned[0] * bytes_per_row * 64 < 80e9


class Greedy(Line):
    """Runs out of memory on more than three rows, after part of the backward pass."""

    def forward(self, batch):
        def run_out(gradient):
            raise torch.OutOfMemoryError("CUDA out of memory")

        x = batch[0].clone().requires_grad_()
        if len(x) > 3 and type(x) is torch.Tensor:
            x.register_hook(run_out)
        return super().forward((x, batch[1]))


def test_running_out_of_memory_halves_the_pieces_and_a_resume_keeps_them(caplog):
    halved = fit(Greedy, points, target_device="GPU", max_steps=4, model_dir="halved")
    assert Checkpoint(halved.checkpoint).state("run", "rows_at_once") == 3
    caplog.clear()
    with caplog.at_level(logging.INFO):
        resumed = fit(Greedy, points, target_device="GPU", model_dir="halved")
    assert resumed.losses == pytest.approx(fit().losses, rel=1e-5) and "ran out" not in caplog.text
    with pytest.raises(RunError, match="ran out of memory"):
        fit(Greedy, points, "train_input.micro_batch_size=5", target_device="GPU")


def test_evaluation_draws_the_same_numbers_each_time():
    class Noisy(Line):
        def forward(self, batch):
            return super().forward(batch) * 0 + torch.rand((), device=batch[0].device)

    history = fit(Noisy, points, "runconfig.eval_frequency=2", evaluate=points, target_device="GPU").history
    losses = [record["loss"] for record in history if record["mode"] == "eval"]
    assert len(losses) == 4 and len(set(losses)) == 1
