"""What the fixtures are, and how to observe them. `make_fixtures.py` and the tests observe in the same way."""

import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from modelzoo.common.data.shards import Shards
from modelzoo.common.params import load_params
from modelzoo.common.run_utils import ModelFolder, Results, run
from modelzoo.models.catalog import model_folder

FIXTURES = Path(__file__).with_name("fixtures")
MIDDLE, END = 4, 8  # the steps of the stored checkpoints

# A folder in shards/: the task that wrote it, its options beyond the usual, and the model that trains on it.
SHARDS = {
    "lm": ("lm", {}, "gpt2"),
    "lm_samples": ("lm", {"format": "samples"}, "gpt2"),
    "finetune": ("finetune", {}, "gpt2"),
    "bert": ("bert", {}, "bert"),
    "t5": ("t5", {}, "t5"),
    "translation": ("translation", {}, "t5"),
    "classify": ("classify", {}, "bert/classifier"),
    "tokens": ("tokens", {}, "bert/token_classifier"),
    "qa": ("qa", {}, "bert/qa"),
    "images": ("images", {}, "unet"),
}
DATA_OF = {
    "fc_mnist": "digits",
    "bert": "shards/bert",
    "bert/classifier": "shards/classify",
    "bert/token_classifier": "shards/tokens",
    "bert/qa": "shards/qa",
    "gpt2": "shards/lm",
    "t5": "shards/t5",
    "unet": "shards/images",
}
FORKS = [*DATA_OF, "blank"]


def stored(name):
    return json.loads((FIXTURES / f"{name}.json").read_text())


def copy_here(*folders):
    """The stored params name their folders relative to the working directory."""
    for folder in folders:
        shutil.copytree(FIXTURES / folder, folder)


def assert_matches(found, expected, where="result"):
    """Equal, except that numbers may differ as they do between CPUs, and that a mapping may have gained keys."""
    if isinstance(expected, dict):
        assert expected.keys() <= found.keys(), where
        for key, value in expected.items():
            assert_matches(found[key], value, f"{where}.{key}")
    elif isinstance(expected, list):
        assert len(found) == len(expected), where
        for index, value in enumerate(expected):
            assert_matches(found[index], value, f"{where}[{index}]")
    elif isinstance(expected, float):
        assert found == pytest.approx(expected, rel=2e-4, abs=1e-5), where
    else:
        assert found == expected, where


def digests(folder):
    """The shape and a digest of each column of a folder of shards."""
    shards = Shards(folder)
    if shards.columns:
        columns = shards.take(np.arange(len(shards)))
    else:
        examples = [shards.example(row) for row in range(len(shards))]
        columns = {name: np.stack([example[name] for example in examples]) for name in ("image", "label")}
    return {
        name: f"{list(column.shape)} {hashlib.sha256(str(column.tolist()).encode()).hexdigest()[:16]}"
        for name, column in columns.items()
    }


def history(results, after=0):
    """The logged losses, learning rates and metrics, without the timings."""
    records = (record for record in results.history if record["step"] > after)
    return [{key: value for key, value in record.items() if not key.endswith("_per_sec")} for record in records]


def name_of(model):
    return model.replace("/", "_")


def run_model(model, params=None, **flags):
    return run(*model_folder(model).code(), params=params or f"params/{name_of(model)}.yaml", **flags)


def train_on(shards):
    """Three steps and an evaluation, from new weights."""
    overrides = [f"train_input.data_dir=shards/{shards}"]
    return history(run_model(SHARDS[shards][2], overrides=overrides, model_dir=f"on_{shards}", max_steps=3))


def first_batch(model):
    """The first evaluation batch of a stored run."""
    get_eval_dataloader = model_folder(model).code()[2]
    return next(iter(get_eval_dataloader(load_params(f"runs/{name_of(model)}/params.yaml"))))


def run_fork(fork, **flags):
    """A fork in forks/ with its own params.yaml, pointed at the stored data."""
    overrides = ["train_input.batch_size=4", "eval_input.batch_size=4"]
    overrides += [f"train_input.data_dir={DATA_OF[fork]}"] if fork in DATA_OF else ["eval_input.num_points=8"]
    overrides += {"fc_mnist": ["model.input_size=64"], "unet": ["train_input.crop_size=[8,8]"]}.get(fork, [])
    flags = {"model_dir": "out", "target_device": "CPU", "max_steps": 4, "log_steps": 1, "eval_steps": 2} | flags
    code = ModelFolder(f"forks/{fork}").code()
    return run(*code, params=f"forks/{fork}/params.yaml", overrides=overrides, **flags)


def use_fork(fork):
    """Train, evaluate, predict and compile."""
    outcome = {"history": history(run_fork(fork)), "metrics": run_fork(fork, mode="eval").metrics}
    run_fork(fork, mode="predict", eval_steps=1)
    outcome["predictions"] = [json.loads(line) for line in Path("out/predictions.jsonl").read_text().splitlines()]
    report = run_fork(fork, target_device="CSX", compile_only=True, model_dir="compiled").report
    return outcome | {"report": {key: report[key] for key in ("ok", "stage", "parameters", "flops_per_sample")}}


def line_estimator(model_dir):
    """An estimator that fits a line with Adam, and its `input_fn`."""
    from modelzoo.estimator import CerebrasEstimator, CSRunConfig, EstimatorSpec, ModeKeys
    from modelzoo.estimator.framework import tf, v1

    def input_fn(params, mode):
        x = np.sin(np.arange(48, dtype=np.float32) ** 2).reshape(12, 4)
        dataset = tf.data.Dataset.from_tensor_slices((x, x.sum(1, keepdims=True)))
        return (dataset.repeat() if mode == ModeKeys.TRAIN else dataset).batch(4, drop_remainder=True)

    def model_fn(features, labels, mode):
        guess = tf.keras.layers.Dense(1)(features)
        if mode == ModeKeys.PREDICT:
            return EstimatorSpec(mode, predictions={"guess": guess})
        loss = tf.reduce_mean(tf.square(guess - labels))
        step = v1.train.AdamOptimizer(0.05).minimize(loss, v1.train.get_global_step())
        return EstimatorSpec(mode, loss=loss, train_op=step)

    config = CSRunConfig(tf_random_seed=1, log_step_count_steps=1)
    return CerebrasEstimator(model_fn, model_dir, config=config), input_fn


def continue_estimator(model_dir):
    estimator, input_fn = line_estimator(model_dir)
    estimator.train(input_fn, max_steps=END)
    return {
        "losses": Results(Path(model_dir)).losses,
        "metrics": {name: float(value) for name, value in estimator.evaluate(input_fn).items()},
        "predictions": [row["guess"].item() for row in estimator.predict(input_fn)],
    }
