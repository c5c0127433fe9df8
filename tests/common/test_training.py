"""The loop: against a plain torch loop, and under accumulation, micro-batches and loss scaling."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import DECODERS, FIVE, HEADS, Line, agree, fit, needs_gpu, points, tiny, train
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader

from modelzoo.common.pytorch.summaries import summarize_image, summarize_scalar, summarize_tensor
from modelzoo.common.run_utils import Callback
from modelzoo.errors import InputError, RunError


@pytest.mark.parametrize("clip", ["max_gradient_norm", "max_gradient_value"])
def test_the_loop_equals_a_plain_torch_loop(clip):
    schedule = "{scheduler: Linear, initial_learning_rate: 0, end_learning_rate: 0.08, total_iters: 8}"
    settings = ["optimizer.optimizer_type=AdamW", "optimizer.weight_decay=0.2", f"optimizer.learning_rate={schedule}"]
    results = fit(Line, points, *settings, f"optimizer.{clip}=0.5")
    torch.manual_seed(1)
    model, losses = Line({}), []
    groups = [{"params": [model.layer.weight]}, {"params": [model.layer.bias], "weight_decay": 0}]
    optimizer = torch.optim.AdamW(groups, weight_decay=0.2, eps=1e-6)
    for step, batch in enumerate([*points({"batch_size": 10})] * 2):
        for group in optimizer.param_groups:
            group["lr"] = 0.01 * step
        optimizer.zero_grad()
        losses.append(model(batch))
        losses[-1].backward()
        (nn.utils.clip_grad_norm_ if "norm" in clip else nn.utils.clip_grad_value_)(model.parameters(), 0.5)
        optimizer.step()
    agree(results.losses, [loss.item() for loss in losses])


class Tokens(nn.Module):
    def __init__(self, params):
        super().__init__()
        self.table = nn.Embedding(9, 9)

    def forward(self, batch):
        return nn.functional.cross_entropy(self.table(batch["ids"]).flatten(0, 1), batch["labels"].flatten())

    def loss_count(self, batch):
        return (batch["labels"] != -100).sum()


def uneven_rows(params):
    ids, labels = torch.randint(9, (2, 10, 32), generator=torch.Generator().manual_seed(0))
    labels[torch.arange(32) >= torch.tensor([1, 3, 20, 31, 0, 0, 0, 0, 7, 32])[:, None]] = -100
    return DataLoader(
        [{"ids": row, "labels": label} for row, label in zip(ids, labels, strict=True)], params["batch_size"]
    )


@pytest.mark.parametrize("device", ["CPU", "CSX"])
@pytest.mark.parametrize("model, data", [(Tokens, uneven_rows), (Line, points)])
@pytest.mark.parametrize(
    "split", ["train_input.micro_batch_size=1", "train_input.micro_batch_size=2", "train_input.micro_batch_size=4",
              "train_input.batch_size=2 optimizer.grad_accum_steps=5"],
)  # fmt: skip
def test_pieces_give_the_whole_batchs_gradient(device, model, data, split):
    whole, pieces = fit(model, data), fit(model, data, *split.split(), target_device=device)
    agree(pieces.losses, whole.losses)
    assert_close(pieces.model.state_dict(), whole.model.state_dict())


@pytest.mark.parametrize("name", ["bert", "gpt2", "t5", "unet"])
def test_reference_models_accumulate_exactly(name):
    split = ["train_input.batch_size=4", "optimizer.grad_accum_steps=2", "train_input.micro_batch_size=3"]
    agree(train(name, tiny(name, *split, exact=True), 4).losses, train(name, tiny(name, exact=True), 4).losses)


def test_a_step_is_one_update_and_one_scheduler_step():
    schedule = "optimizer.learning_rate={scheduler: Multiplicative, initial_learning_rate: 0.08, coefficient: 0.5}"
    results = fit(Line, points, schedule, "optimizer.grad_accum_steps=3", max_steps=5)
    assert [record["lr"] for record in results.history] == [0.08, 0.04, 0.02, 0.01, 0.005]


@pytest.mark.parametrize(
    "flags, steps",
    [
        ({"num_epochs": 3}, 12),
        ({"num_epochs": 3, "steps_per_epoch": 2}, 6),
        ({"num_steps": 5}, 5),
        ({"num_epochs": 9, "max_steps": 7}, 7),
    ],
)
def test_when_a_run_ends(flags, steps):
    assert fit(**{"max_steps": None} | flags).step == steps


@pytest.mark.parametrize(
    "frequency, steps", [(3, [3, 6, 8]), (0.5, [4, 8]), (1.0, [8]), (1, list(range(1, 9))), (None, [])]
)
def test_evaluation_comes_when_asked_and_leaves_training_alone(frequency, steps):
    results = fit(Line, points, "model.dropout=0.5", evaluate=points, eval_frequency=frequency)
    assert [record["step"] for record in results.history if record["mode"] == "eval"] == steps
    assert results.losses == fit(Line, points, "model.dropout=0.5").losses


def test_eval_and_eval_all_read_the_checkpoints():
    trained = fit(evaluate=points, model_dir="run", checkpoint_steps=4, eval_frequency=4)
    during = [record for record in trained.history if record["mode"] == "eval"]
    assert fit(evaluate=points, model_dir="run", mode="eval").metrics == trained.metrics
    assert fit(evaluate=points, model_dir="run", mode="eval_all").history[-2:] == during
    whole = trained.model.eval()(next(iter(points({"batch_size": 40}))))
    assert fit(Line, points, "eval_input.batch_size=7", evaluate=points, model_dir="run", mode="eval").metrics[
        "loss"
    ] == pytest.approx(whole.item())


def test_a_loss_that_is_not_finite_stops_the_run_and_spares_the_checkpoints():
    with pytest.raises(RunError, match=r"(The loss is (inf|nan)|is not finite).*checkpoint_\d+\.mdl is intact"):
        fit(Line, points, "optimizer.learning_rate=1e9", model_dir="run", checkpoint_steps=1, max_checkpoints=1)
    assert len(list(Path("run").glob("*.mdl"))) == 1


def test_mixed_precision_without_fast_arithmetic_is_float32_and_says_so(monkeypatch, capsys):
    monkeypatch.setattr("modelzoo.device.eager.has_fast_bfloat16", lambda: False)
    assert fit(Line, points, "model.mixed_precision=true").losses == fit().losses
    assert "runs in float32" in capsys.readouterr().out
    monkeypatch.setattr("modelzoo.device.eager.has_fast_bfloat16", lambda: True)
    halves = train("gpt2", tiny("gpt2", "model.mixed_precision=true"), 2).losses
    full = train("gpt2", None, 2).losses
    assert halves != full and halves == pytest.approx(full, rel=0.01)


class Reporting(Line):
    def forward(self, batch):
        summarize_scalar("inputs/mean", batch[0], "mean")
        summarize_tensor("inputs", batch[0])
        summarize_image("picture", batch[0][None])
        return {"loss": super().forward(batch)}


@pytest.mark.parametrize("device", ["CPU", "CSX"])
def test_logs_and_summaries(device):
    results = fit(
        Reporting, points, "train_input.micro_batch_size=5", target_device=device, log_steps=3, model_dir="run"
    )
    batches = [x for x, _ in points({"batch_size": 10})]
    assert [record["step"] for record in results.history] == [3, 6, 8]
    assert list(results.history[0]) == [
        "mode",
        "step",
        "loss",
        "lr",
        "samples_per_sec",
        "inputs/mean",
        "samples_per_step",
    ]
    assert results.history[0]["inputs/mean"] == pytest.approx(batches[2].mean().item())
    assert np.array_equal(np.load("run/tensors/inputs.train.6.npy"), batches[1])
    events = EventAccumulator("run/train").Reload()
    assert [event.value for event in events.Scalars("loss")] == pytest.approx(results.losses)
    assert (events.Tags()["histograms"], events.Tags()["images"]) == (["inputs"], ["picture"])
    assert "Finished at step 8" in Path("run/run.log").read_text()
    assert fit(Reporting, points, model_dir="again").step == 8


def test_callbacks_can_stop_and_keep_state():
    class Counting(Callback):
        steps = 0

        def on_step_end(self, trainer, loss):
            self.steps += 1
            if self.steps == 3:
                trainer.stop()

        def state_dict(self):
            return {"steps": self.steps}

        def load_state_dict(self, state):
            self.steps = state["steps"]

    assert fit(callbacks=[Counting()], model_dir="run").checkpoint.name == "checkpoint_3.mdl"
    second = Counting()
    assert fit(callbacks=[second], model_dir="run").step == second.steps == 8


def test_a_model_must_return_one_loss():
    class Rows(Line):
        def forward(self, batch):
            return self.layer(batch[0])

    with pytest.raises(InputError, match=r"one number in a tensor, not shape \[10, 1\]"):
        fit(Rows)


@pytest.mark.parametrize("name", [*FIVE, *HEADS, *DECODERS, "gpt3", "transformer"])
def test_every_model_learns_with_its_shipped_optimizer(name):
    """The labels' frequencies alone take 2% off the classifier's loss, so it too must read its input to pass."""
    params = tiny(name, "eval_input.split=train", "runconfig.eval_steps=4")
    assert train(name, params, 60).metrics["loss"] < 0.94 * train(name, params, mode="eval").metrics["loss"]


@pytest.mark.parametrize("name", [*FIVE, *HEADS, *DECODERS, "gpt3", "transformer"])
def test_every_model_agrees_on_the_emulator_and_predicts(name):
    cpu, emulated = (train(name, tiny(name, exact=True), device=device) for device in ("CPU", "CSX"))
    agree(emulated.losses, cpu.losses)
    assert emulated.metrics == pytest.approx(cpu.metrics, rel=1e-4)
    train(
        name, tiny(name, "eval_input.batch_size=3", exact=True), model_dir=cpu.model_dir, mode="predict", eval_steps=1
    )
    records = [json.loads(line) for line in (cpu.model_dir / "predictions.jsonl").read_text().splitlines()]
    assert len(records) == (1 if name == "unet" else 3) and all(records)


def test_profile_names_the_phases(capsys):
    fit(profile=True, model_dir="run")
    out = capsys.readouterr().out
    assert all(word in out for word in ("data", "backward", "optimizer", "aten::addmm"))
    assert json.loads(Path("run/trace.json").read_text())["traceEvents"]


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_asking_for_a_missing_gpu():
    with pytest.raises(InputError, match="asks for a GPU"):
        fit(target_device="GPU")


@needs_gpu
@pytest.mark.parametrize("name", FIVE + DECODERS)
@pytest.mark.parametrize("half", [None, "bfloat16", "float16"])
def test_the_gpu_follows_the_cpu(name, half):
    mixed = (
        ["model.mixed_precision=true", f"model.fp16_type={half}", "optimizer.loss_scaling_factor=128"] if half else []
    )
    expected = train(name, tiny(name, exact=True), 5).losses
    assert train(name, tiny(name, *mixed, exact=True), 5, "GPU").losses == pytest.approx(
        expected, rel=0.03 if half else 0.005
    )


def test_training_past_the_end_of_the_schedule_is_pointed_out(capsys):
    schedule = (
        "optimizer.learning_rate={scheduler: Linear, initial_learning_rate: 0.1, end_learning_rate: 0, total_iters: 8}"
    )
    done = fit(Line, points, schedule)
    assert "Warning" not in capsys.readouterr().out
    fit(Line, points, schedule, max_steps=12, model_dir=done.model_dir)
    assert "Lengthen the schedule" in capsys.readouterr().out
