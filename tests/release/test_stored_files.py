"""The shards, checkpoints and estimator folder that the first release wrote mean the same today."""

import json
from pathlib import Path

import pytest
from pinned import (
    DATA_OF,
    END,
    FIXTURES,
    MIDDLE,
    SHARDS,
    assert_matches,
    continue_estimator,
    copy_here,
    digests,
    first_batch,
    history,
    name_of,
    run_model,
    stored,
    train_on,
)
from torch.testing import assert_close

from modelzoo.cli.main import main
from modelzoo.common.data.shards import Shards
from modelzoo.data_preprocessing import preprocess
from modelzoo.errors import InputError
from modelzoo.models import load


@pytest.mark.parametrize("name", SHARDS)
def test_shards_pass_their_checksums_and_hold_the_same_rows(name):
    for split, expected in stored("shards")[name]["rows"].items():
        Shards(FIXTURES / "shards" / name / split).verify()
        assert digests(FIXTURES / "shards" / name / split) == expected


def test_their_checksums_are_really_read():
    copy_here("shards/lm")
    path = Path("shards/lm/shard_00000.h5")
    content = path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    with pytest.raises(InputError, match="checksum"):
        Shards("shards/lm").verify()


@pytest.mark.parametrize("name", SHARDS)
def test_training_on_the_shards_gives_the_same_losses(name):
    copy_here("params", f"shards/{name}")
    assert_matches(train_on(name), stored("shards")[name]["history"])


@pytest.mark.parametrize("name", SHARDS)
def test_the_same_input_is_preprocessed_into_the_same_rows(name):
    task, expected = SHARDS[name][0], stored("shards")[name]
    copy_here("tokenizers", f"raw/{task}")
    preprocess(task, f"raw/{task}", "out", **expected["options"])
    for split, columns in expected["rows"].items():
        assert_matches(digests(Path("out", split)), columns)


def copy_run(model):
    model_dir = Path("runs", name_of(model))
    copy_here("params", DATA_OF[model], model_dir)
    return model_dir


def copy_interrupted_run(model):
    """The run as it stood at its middle checkpoint."""
    model_dir = copy_run(model)
    (model_dir / f"checkpoint_{END}.mdl").unlink()
    lines = (model_dir / "metrics.jsonl").read_text().splitlines(keepends=True)
    (model_dir / "metrics.jsonl").write_text("".join(line for line in lines if json.loads(line)["step"] <= MIDDLE))
    return model_dir


@pytest.mark.parametrize(
    "model, device", [*((model, "CPU") for model in DATA_OF), ("fc_mnist", "CSX"), ("gpt2", "CSX"), ("bert/qa", "CSX")]
)
def test_a_checkpoint_resumes_into_the_same_losses_metrics_and_weights(model, device, capsys):
    model_dir = copy_interrupted_run(model)
    before = (model_dir / "metrics.jsonl").read_text()
    results = run_model(model, target_device=device)
    assert (model_dir / "metrics.jsonl").read_text().startswith(before)  # it did not start again
    assert_matches(history(results, after=MIDDLE), stored("runs")[model]["history"])
    weights = load(FIXTURES / model_dir / f"checkpoint_{END}.mdl").state_dict()
    assert_close(load(results.checkpoint).state_dict(), weights, rtol=0, atol=1e-3)
    assert "Warning" not in "".join(capsys.readouterr())  # of other params or other shards, say


@pytest.mark.parametrize("model", DATA_OF)
def test_a_checkpoint_loads_and_is_inspected(model, capsys):
    checkpoint = copy_run(model) / f"checkpoint_{MIDDLE}.mdl"
    assert_matches(load(checkpoint)(first_batch(model)).item(), stored("runs")[model]["loss_of_first_batch"])
    main(["inspect", str(checkpoint)])
    assert f"step {MIDDLE}" in capsys.readouterr().out


@pytest.mark.parametrize("model", DATA_OF)
@pytest.mark.parametrize("params", ["the user's", "the saved"])
def test_a_finished_run_has_nothing_to_do(model, params, capsys):
    model_dir = copy_run(model)
    results = run_model(model, model_dir / "params.yaml" if params == "the saved" else None)
    assert "Nothing to do" in capsys.readouterr().out
    assert (results.step, results.metrics) == (END, stored("runs")[model]["metrics"])
    assert history(results, after=MIDDLE) == stored("runs")[model]["history"]


def test_an_estimator_carries_on_from_its_model_dir():
    pytest.importorskip("tensorflow", reason="TensorFlow is not installed: pip install tensorflow-cpu")
    copy_here("estimator")
    assert_matches(continue_estimator("estimator"), stored("estimator"))
