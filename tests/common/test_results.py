"""Results never belong to another run, and a library call leaves the process as it found it."""

import argparse
import itertools
import json
import shutil
import sys
import textwrap
from pathlib import Path

import pytest
from helpers import Line, fit, points, python, tiny, train
from shard_helpers import make

from modelzoo.common.run_utils import run
from modelzoo.errors import InputError


@pytest.mark.parametrize(
    "change, shown",
    [
        ("optimizer.learning_rate=0.1", r"optimizer.learning_rate: 0.05 -> 0.1"),
        ("model.dropout=0.5", r"model.dropout: unset -> 0.5"),
        ("train_input.batch_size=5", r"train_input.batch_size: 10 -> 5"),
        ("runconfig.seed=2", r"runconfig.seed: 1 -> 2"),
    ],
)
def test_a_finished_run_does_not_pass_for_one_with_other_params(change, shown):
    first = fit(model_dir="run").losses
    with pytest.raises(InputError, match=f"(?s)finished at step 8.*{shown}.*another --model_dir"):
        fit(Line, points, change, model_dir="run")
    assert fit(model_dir="run").losses == first


def test_a_change_that_leaves_the_results_alone_is_only_listed(capsys):
    first = fit(model_dir="run").losses
    assert fit(model_dir="run", checkpoint_steps=3).losses == first
    assert "runconfig.checkpoint_steps: unset -> 3" in capsys.readouterr().out


def test_another_class_or_a_scripts_own_flag_makes_another_run(monkeypatch, capsys):
    class Other(Line):
        pass

    fit(model_dir="run")
    with pytest.raises(InputError, match="the model's class: Line -> Other"):
        fit(Other, model_dir="run")

    def script(scale):
        parser = argparse.ArgumentParser(add_help=False)
        parser.add_argument("--scale", type=float)
        monkeypatch.setattr(sys, "argv", ["run.py", "--params", "run/params.yaml", "-o", "own", "--scale", scale])
        return run(Line, points, extra_args_parser_fn=lambda: [parser])

    assert script("1").losses == script("1").losses
    with pytest.raises(SystemExit, match="2"):
        script("9")
    assert "runconfig.scale: 1.0 -> 9.0" in capsys.readouterr().err


def test_a_tagger_is_scored_with_the_labels_of_its_checkpoint():
    """The data lacks the model's last two tags, and guessing one of them is still a false entity."""

    words = ["the", "loop", "ends", "when", "a", "value", "is", "false", "or", "an", "error", "comes"]
    sentences = "\n".join(f"{first}\tO\n{second}\tB-a\n" for first, second in itertools.permutations(words, 2))

    def metrics(labels, **flags):
        make("tokens", {"words.txt": sentences}, labels=labels, max_seq_length=16)
        params = tiny("bert/token_classifier", "train_input.data_dir=out", "eval_input.data_dir=out")
        params["optimizer"]["learning_rate"] = 0
        return train("bert/token_classifier", params, 1, model_dir="run", **flags).metrics

    trained = metrics("O,B-a,B-b,I-b")
    assert 0 < trained["eval/entity_f1"] < 1 and metrics("O,B-a", mode="eval") == trained


def test_another_device_is_another_run_in_16_bits():
    fit(Line, points, "model.fp16_type=cbfloat16", model_dir="run")
    with pytest.raises(InputError, match="target_device: CPU -> CSX"):
        fit(Line, points, "model.fp16_type=cbfloat16", model_dir="run", target_device="CSX")


def test_other_weights_do_not_replace_a_runs_metrics():
    own = fit(evaluate=points, model_dir="run").metrics
    other = fit(evaluate=points, seed=2)
    shutil.copy(other.checkpoint, "run/baseline.mdl")
    foreign = fit(evaluate=points, model_dir="run", mode="eval", checkpoint_path="run/baseline.mdl")
    assert foreign.metrics == other.metrics != own
    assert foreign.history[-1]["other_weights"] == "run/baseline.mdl"
    assert fit(evaluate=points, model_dir="run").metrics == own


@pytest.mark.parametrize("mode", ["train", "train_and_eval"])
def test_other_evaluation_data_does_not_replace_them_either(mode):
    own = fit(evaluate=points).metrics
    fit(evaluate=points, model_dir="run", mode=mode)
    assert fit(Line, points, "eval_input.rows=12", evaluate=points, model_dir="run", mode="eval").metrics != own
    assert fit(evaluate=points, model_dir="run").metrics == own


def test_a_finished_run_with_other_evaluation_params_evaluates_again():
    before = fit(evaluate=points, model_dir="run").metrics
    after = fit(Line, points, "eval_input.rows=12", evaluate=points, model_dir="run").metrics
    assert before != after == fit(Line, points, "eval_input.rows=12", evaluate=points).metrics


def test_an_evaluation_does_not_outlive_its_weights():
    fit(evaluate=points, model_dir="run").checkpoint.unlink()
    faster = "optimizer.learning_rate=0.2"
    fit(Line, points, faster, evaluate=points, model_dir="run", mode="train")
    expected = fit(Line, points, faster, evaluate=points).metrics
    assert fit(Line, points, faster, evaluate=points, model_dir="run").metrics == expected


def test_another_spelling_of_the_same_run_is_not_refused():
    shards_of("first")
    first = on_shards(2).losses
    same = tiny("gpt2", "train_input.data_dir=./out/", "model.use_ffn_bias=true", "optimizer.log_summaries=true")
    assert train("gpt2", same, 2, model_dir="run", mode="train").losses == first


def shards_of(word):
    make("lm", {"text.txt": " ".join(f"{word} {number}" for number in range(400))}, max_seq_length=16)


def on_shards(steps, folder="out", **flags):
    params = tiny("gpt2", f"train_input.data_dir={folder}")
    return train("gpt2", params, steps, **{"model_dir": "run", "mode": "train"} | flags)


def test_a_resume_on_other_shards_says_so(capsys):
    shards_of("first")
    on_shards(2)
    shutil.copytree("out", "moved")
    on_shards(3, "moved")
    shards_of("first")
    on_shards(4)
    assert "Warning" not in capsys.readouterr().out

    shards_of("other")
    with pytest.raises(InputError, match="the content of the data has changed"):
        on_shards(4)
    last = on_shards(5).checkpoint
    assert "Warning: The training data is not what" in capsys.readouterr().out
    shards_of("third")
    states = "model,optimizer,global_step"
    assert on_shards(6, model_dir="afresh", checkpoint_path=str(last), load_checkpoint_states=states).step == 6
    assert "Warning" not in capsys.readouterr().out


def test_a_finished_run_answers_without_its_data():
    shards_of("first")
    first = on_shards(2).losses
    shutil.rmtree("out")
    assert on_shards(2).losses == first
    with pytest.raises(InputError, match="no data folder"):
        on_shards(3)


def test_analyzing_the_input_is_a_mode_that_returns(monkeypatch):
    monkeypatch.setattr("modelzoo.common.input_analysis.usable_cores", lambda: 0)  # so no workers are tried
    results = train("fc_mnist", device="CSX", mode="analyze_input")
    analysis = json.loads((results.model_dir / "input_analysis.json").read_text())
    assert analysis["device_samples_per_sec"] == results.report["estimate"]["samples_per_sec"]
    assert analysis["samples_per_sec"]["0"] > 0 and results.checkpoint is None


def test_a_library_call_leaves_torch_and_the_process_as_they_were():
    """In a process of its own, since a command in an earlier test may have tuned this one."""
    script = """
        import dataclasses, os, random, signal
        import numpy as np, torch, torch._dynamo  # importing the compiler sets an environment variable of its own
        from modelzoo import console, process
        from modelzoo.common.run_utils import run
        from modelzoo.device.kernels import products
        from modelzoo.device.torch_internals import is_pytree_node

        @dataclasses.dataclass
        class Batch:
            x: torch.Tensor

        class Model(torch.nn.Linear):
            def __init__(self, params):
                super().__init__(2, 2)

            def forward(self, batch):
                return torch.nn.functional.dropout(super().forward(batch.x)).sum()

        def state():
            return {
                "mm": torch._C._dispatch_dump("aten::mm"),
                "generators": (torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()),
                "threads": torch.get_num_threads(),
                "environment": dict(os.environ),
                "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)],
                "logging": [handler.level for handler in console.log.handlers],
                "pytree": is_pytree_node(Batch),
            }

        products.suits_this_cpu = lambda: True
        process._mallopt = None  # any call would fail
        before = state()
        for device in ("CPU", "CSX"):
            params = {"optimizer": {"optimizer_type": "AdamW"}, "runconfig": {"max_steps": 4, "model_dir": device}}
            flags = {"target_device": device, "threads": 3, "logging": "ERROR", "profile": True}
            assert run(Model, lambda params: [Batch(torch.ones(3, 2))], params=params, **flags).step == 4
            assert [name for name, value in state().items() if value != before[name]] == []
    """
    Path("script.py").write_text(textwrap.dedent(script))
    python("script.py")
