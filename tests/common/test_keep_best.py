"""`keep_best` and `early_stopping_patience`, on a model whose evaluations are scripted."""

import math
from pathlib import Path

import pytest
import torch
from helpers import Line, fit, points, tiny, train

from modelzoo.cli.main import main
from modelzoo.common.best import Goal, Standing
from modelzoo.common.checkpoints import Checkpoint
from modelzoo.common.data.tokenizer import load_tokenizer
from modelzoo.common.mdl_file import checkpoints_in
from modelzoo.common.pytorch.metrics import MeanMetric
from modelzoo.common.trainer import keeping_best
from modelzoo.common.trainer.checkpointing import Checkpointing
from modelzoo.errors import InputError
from modelzoo.models import load

SCORES = [0, 5, 3, 4, 2, math.nan, 2, 6, 7, 1, 8]  # by step


class Scripted(Line):
    def __init__(self, params):
        super().__init__(params)
        self.register_buffer("step", torch.zeros((), dtype=torch.long))
        self.register_buffer("scores", torch.tensor(SCORES))
        self.score = MeanMetric("eval/score")

    def forward(self, batch):
        if self.training:
            self.step += 1
        else:
            self.score(self.scores.index_select(0, self.step.view(1)))
        return super().forward(batch)


def run(**flags):
    flags = {"keep_best": "score:min", "eval_frequency": 1, "max_steps": 8, "model_dir": "out"} | flags
    return fit(Scripted, points, evaluate=points, **flags)


def kept(folder="out"):
    return [Checkpoint(path).step for path in checkpoints_in(Path(folder))]


@pytest.mark.parametrize("device", ["CPU", "CSX"])
@pytest.mark.parametrize(
    "flags, steps",
    [
        ({}, [4, 8]),
        ({"checkpoint_steps": 1, "max_checkpoints": 2}, [4, 7, 8]),
        ({"checkpoint_steps": 3}, [3, 4, 6, 8]),
        ({"checkpoint_steps": 3, "max_checkpoints": 2}, [4, 6, 8]),
        ({"checkpoint_steps": 3, "max_checkpoints": 2, "keep_best": "score:max"}, [6, 8]),
        ({"checkpoint_steps": 2}, [2, 4, 6, 8]),
        ({"keep_best": "eval/score:max", "checkpoint_steps": 1, "max_checkpoints": 1}, [8]),
    ],
)
def test_the_best_stays_and_former_bests_do_not_pile_up(flags, steps, device):
    results = run(target_device=device, **flags)
    assert kept() == steps and results.best_checkpoint.name == f"checkpoint_{8 if 'keep_best' in flags else 4}.mdl"


def test_a_run_that_stopped_early_stays_stopped_until_it_gets_more_patience(capsys):
    first = run(early_stopping_patience=3, max_steps=10, log_steps=5)
    assert [record["step"] for record in first.history if record["mode"] == "train"] == [5, 7]
    again = run(early_stopping_patience=3, max_steps=10)
    assert (first.step, again.step, again.model, again.metrics) == (7, 7, None, first.metrics) and kept() == [4, 7]
    assert "Raise runconfig.early_stopping_patience" in capsys.readouterr().out
    assert run(early_stopping_patience=5, max_steps=10).step == 10 and kept() == [7, 9, 10]


class Killed(BaseException):
    pass


@pytest.mark.parametrize("checkpoint_steps", [0, 1])
@pytest.mark.parametrize(
    "owner, method", [(Standing, "write"), (Checkpointing, "save"), (keeping_best.saving, "prune")]
)
def test_a_kill_at_any_write_changes_nothing(owner, method, checkpoint_steps, monkeypatch):
    flags = {"early_stopping_patience": 3, "checkpoint_steps": checkpoint_steps, "max_checkpoints": 1}
    whole, real = run(**flags), getattr(owner, method)
    for fatal in range(7):
        calls = iter(range(100))

        def dying(*args, calls=calls, fatal=fatal):
            if next(calls) == fatal:
                raise Killed
            return real(*args)

        with monkeypatch.context() as patch:
            patch.setattr(owner, method, dying)
            try:
                run(**flags, model_dir=f"cut{fatal}")
            except Killed:
                pass
            else:
                assert fatal > 2
        resumed = run(**flags, model_dir=f"cut{fatal}")
        assert (resumed.step, resumed.losses, resumed.metrics) == (7, whole.losses, whole.metrics)
        assert resumed.best_checkpoint.name == "checkpoint_4.mdl" and kept(f"cut{fatal}") == kept() == [4, 7]


def test_the_best_outlives_a_resume_without_the_key_or_with_another(capsys):
    run(max_steps=5, max_checkpoints=1)
    assert run(keep_best=None, max_steps=6, max_checkpoints=1).best_checkpoint.name == "checkpoint_4.mdl"
    run(keep_best="score:max", max_checkpoints=1)
    assert kept() == [4, 8] and "sought afresh" in capsys.readouterr().out


def test_other_evaluation_data_starts_the_search_afresh_and_a_typo_does_not(capsys):
    run(max_steps=6)
    with pytest.raises(InputError, match="no metric"):
        run(keep_best="scor:min", max_steps=7)
    assert run(max_steps=7).best_checkpoint.name == "checkpoint_4.mdl"
    other = fit(
        Scripted, points, "eval_input.rows=8", evaluate=points, keep_best="score:min", eval_frequency=1, model_dir="out"
    )
    assert (
        other.best_checkpoint.name == "checkpoint_7.mdl" and 4 in kept() and "sought afresh" in capsys.readouterr().out
    )


def test_a_misspelt_metric_costs_no_training():
    with pytest.raises(InputError, match=r"no metric 'scor'.*eval/score"):
        run(keep_best="scor:min", eval_frequency=4)
    assert kept() == [4] and run(eval_frequency=4).best_checkpoint.name == "checkpoint_4.mdl"
    with pytest.raises(InputError, match="score:max or score:min"):
        run(keep_best="score")


@pytest.mark.parametrize(
    "name, direction",
    [
        ("loss", "min"),
        ("set_1/eval/lm_perplexity", "min"),
        ("eval/mean_iou", "max"),
        ("positive_f1", "max"),
        ("a:b:MAX", "max"),
    ],
)
def test_directions(name, direction):
    assert Goal.parse(name).direction == direction


def test_every_command_can_ask_for_the_best(capsys):
    params = tiny("gpt2", "runconfig.eval_frequency=1", "runconfig.keep_best=loss:max")
    best = train("gpt2", params, 4, model_dir="out").best_checkpoint
    assert best.name != "checkpoint_4.mdl"
    main(["convert", "out/best", "copy.mdl"])
    main(["generate", "out/best", "--max_new_tokens", "2"])
    main(["inspect", "out/best"])
    assert f"{best}: checkpoint" in capsys.readouterr().out and load_tokenizer("out/best").vocab_size == 1024
    for source in ("out/best", "copy.mdl"):
        torch.testing.assert_close(load(source).state_dict(), load(best).state_dict())
    assert train("gpt2", params, mode="eval", checkpoint_path="out/best").checkpoint == best
    assert train("gpt2", params, mode="eval", checkpoint_path="best", model_dir="out").checkpoint == best
    train("gpt2", steps=1, model_dir="plain")
    with pytest.raises(InputError, match="has no best checkpoint"):
        load("plain/best")
