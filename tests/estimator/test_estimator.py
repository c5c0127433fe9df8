import json
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, SHARED, needs_shared, python, tiny, train

from modelzoo.cli.main import main
from modelzoo.common.trainer import Results
from modelzoo.errors import InputError, RunError

pytest.importorskip("tensorflow", reason="TensorFlow is not installed: pip install tensorflow-cpu")

from modelzoo.estimator import CerebrasEstimator, CSRunConfig, CSSlurmClusterResolver, EstimatorSpec, ModeKeys
from modelzoo.estimator.framework import tf, v1

TEMPLATE = ROOT / "models/fc_mnist/tf/run.py"
X = np.random.default_rng(0).normal(size=(50, 4)).astype(np.float32)


def points(params, mode):
    dataset = tf.data.Dataset.from_tensor_slices(({"x": X}, X.sum(1, keepdims=True)))
    return dataset.repeat().batch(10, drop_remainder=True) if mode == ModeKeys.TRAIN else dataset.batch(16)


def spec_of(guess, labels, mode, rate=0.05, **more):
    if mode == ModeKeys.PREDICT:
        return EstimatorSpec(mode, predictions={"guess": guess, "twice": 2 * guess})
    loss = tf.reduce_mean(tf.square(guess - labels))
    step = v1.train.GradientDescentOptimizer(rate).minimize(loss, v1.train.get_global_step())
    return EstimatorSpec(mode, loss=loss, train_op=step, **more)


def line(features, labels, mode):
    return spec_of(tf.keras.layers.Dense(1)(features["x"]), labels, mode)


def estimator(model_fn=line, folder="out", warm_start_from=None, **options):
    config = CSRunConfig(**{"tf_random_seed": 1, "log_step_count_steps": 1} | options)
    return CerebrasEstimator(model_fn, folder, config=config, warm_start_from=warm_start_from)


def template(*arguments):

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["run.py", *map(str, arguments)])
        runpy.run_path(str(TEMPLATE), run_name="__main__")


def test_train_resume_evaluate_predict_and_warm_start():
    estimator(folder="whole").train(points, max_steps=20)
    estimator().train(points, steps=10).train(points, max_steps=20)
    assert Results(Path("out")).losses == Results(Path("whole")).losses
    guesses = np.array([row["guess"] for row in estimator().predict(points)])
    results = estimator().evaluate(points)
    assert results["global_step"] == 20 and guesses.shape == (50, 1)
    assert results["loss"] == pytest.approx(np.square(guesses[:, 0] - X.sum(1)).mean(), rel=1e-4)
    assert [list(row) for row in estimator().predict(points, "twice", num_samples=3)] == [["twice"]] * 3
    estimator(folder="warm", warm_start_from="out").train(points, steps=1)
    (record,) = Results(Path("warm")).history
    assert record["step"] == 1 and record["loss"] < Results(Path("out")).losses[0] / 10


def test_old_checkpoints_are_pruned_across_resumes():
    for _ in range(2):
        estimator(save_checkpoints_steps=2, keep_checkpoint_max=3).train(points, steps=6)
    assert {path.stem for path in Path("out").glob("*.index")} == {f"model.ckpt-{step}" for step in (8, 10, 12)}


def test_keras_state_moves_and_metrics_add_up():
    def model_fn(features, labels, mode):
        training = mode == ModeKeys.TRAIN
        tf.keras.layers.BatchNormalization(momentum=0.5, name="norm")(features["x"] + 3, training=training)
        guess = tf.keras.layers.Dropout(0.5)(tf.keras.layers.Dense(1)(features["x"]), training=training)
        if training:
            return spec_of(guess, labels, mode, rate=0.0)
        (mean := tf.keras.metrics.Mean()).update_state(labels)
        return spec_of(guess, labels, mode, eval_metric_ops={"keras": mean, "old": v1.metrics.mean(labels)})

    trained = estimator(model_fn).train(points, steps=10)
    losses = Results(Path("out")).losses
    assert losses[:5] != losses[5:]  # the same batches and weights, so only the masks differ
    (name,) = (name for name in trained.get_variable_names() if "moving_mean" in name)
    assert trained.get_variable_value(name) == pytest.approx([3] * 4, abs=0.7)
    results = trained.evaluate(points)
    assert [results["keras"], results["old"]] == pytest.approx([X.sum(1).mean()] * 2, rel=1e-4)


def test_the_guides_rules_and_an_unsupported_op_are_findings():
    def finite(params):
        return points(params, ModeKeys.EVAL)

    def model_fn(features, labels, mode):
        v1.metrics.mean(labels)
        return spec_of(tf.math.bessel_i0e(tf.keras.layers.Dense(1)(features["x"])), labels, mode)

    with pytest.raises(RunError, match=r"(?s)does not compile.*BesselI0e.*\| return spec_of\(tf.math.bessel"):
        estimator(model_fn).compile(finite, validate_only=True)
    findings = json.loads(Path("out/compile/report.json").read_text())["findings"]
    assert {f["code"] for f in findings} == {"dynamic-batch", "finite-dataset", "train-metrics", "unsupported-op"}
    assert {f["file"] for f in findings} == {__file__}


def test_both_frameworks_count_fc_mnist_alike():
    template("--compile_only")
    theirs = json.loads(Path("model_dir/compile/report.json").read_text())
    ours = train("fc_mnist", tiny("fc_mnist", "model.hidden_sizes=[256,128]"), device="CSX", compile_only=True).report
    assert theirs["parameters"] == ours["parameters"] == 235_146
    assert theirs["flops_per_sample"] == pytest.approx(ours["flops_per_sample"], rel=0.05)


def test_mistakes_are_named():
    with pytest.raises(InputError, match="Did you mean 'save_checkpoints_steps'"):
        CSRunConfig(save_checkpoint_steps=1)
    with pytest.raises(InputError, match="repeats without end"):
        estimator().evaluate(lambda: points({}, ModeKeys.TRAIN))
    with pytest.raises(RunError, match="so the run stops"):
        estimator(lambda features, labels, mode: line({"x": features["x"] * 1e15}, labels, mode), "nan").train(
            points, steps=9
        )
    estimator().train(points, steps=1)
    with pytest.raises(InputError, match="of another model"):
        estimator(lambda features, labels, mode: line({"x": features["x"][:, :2]}, labels, mode)).evaluate(points)


@needs_shared
def test_the_template_takes_the_vendors_file_and_learns_mnist(capsys):
    (params,) = (SHARED / "compat/configs").glob("*/fc_mnist_tf/*.yaml")
    flags = ["--params", params, "--set", f"train_input.data_dir={SHARED / 'data/mnist'}"]
    template("CSX", *flags, "--max_steps", 300, "--set", "runconfig.save_checkpoints_steps=200")
    assert Path("model_dir/model.ckpt-200.index").exists() and "save_checkpoints_steps" not in capsys.readouterr().out
    template(*flags, "--max_steps", 700, "--mode", "train_and_eval")
    assert "Resuming from model_dir/model.ckpt-300" in capsys.readouterr().out
    assert Results(Path("model_dir")).history[-1]["accuracy"] >= 0.97
    template(*flags, "--mode", "predict")
    rows = Path("model_dir/predictions.jsonl").read_text().splitlines()
    assert len(rows) == 10_000 and json.loads(rows[0])["label"] == 7


GUIDE_STYLE = """
from cerebras.models.common.estimator.tf.cs_estimator import CerebrasEstimator
from cerebras.models.common.estimator.tf.run_config import CSRunConfig
from cerebras.tf.cs_slurm_cluster_resolver import CSSlurmClusterResolver
import time
import numpy as np
import tensorflow as tf

def model_fn(features, labels, mode=tf.estimator.ModeKeys.TRAIN, params=None):
    logits = tf.keras.layers.Dense(2)(features)
    loss = tf.reduce_mean(tf.nn.softmax_cross_entropy_with_logits_v2(labels=labels, logits=logits))
    optimizer = tf.train.GradientDescentOptimizer(learning_rate=tf.constant(params["lr"]))
    step = optimizer.minimize(loss, global_step=tf.train.get_global_step())
    return tf.estimator.EstimatorSpec(mode=mode, loss=loss, train_op=step)

def slowly(x, y):
    return tf.ensure_shape(tf.numpy_function(lambda x: time.sleep(0.1) or x, [x], tf.float32), x.shape), y

def input_fn(params):
    x = np.random.default_rng(0).normal(size=(256, 4)).astype("float32")
    rows = tf.data.Dataset.from_tensor_slices((x, tf.one_hot((x[:, 0] > 0).astype(int), 2))).shuffle(64).repeat()
    return rows.batch(params["batch_size"], drop_remainder=True).prefetch(4)

config = CSRunConfig(cs_ip=None, save_checkpoints_steps=1000, log_step_count_steps=10, use_cbfloat16=True)
params = {"batch_size": 32, "lr": 0.1, "use_cbfloat16": True}
CerebrasEstimator(model_fn, config=config, params=params, model_dir="./out", use_cs=True).train(input_fn, steps=200)
"""


def test_a_script_in_the_guides_style_trains_under_compat():
    Path("run.py").write_text(GUIDE_STYLE)
    python("-m", "modelzoo.compat", "run.py")
    losses = Results(Path("out")).losses
    assert len(losses) == 20 and sum(losses[-5:]) / 5 < 0.3  # the script has no seed; guessing gives 0.69


def test_the_analyzer_flags_a_slow_dataset_and_passes_a_fast_one():
    Path("slow.py").write_text(GUIDE_STYLE.replace(".prefetch(4)", ".map(slowly)"))
    assert "would starve" in python("-m", "modelzoo", "analyze-input", "slow.py", "--seconds", "0.5", "--workers", "1")
    assert json.loads(Path("out/input_analysis.json").read_text())["workers"] > 1
    with pytest.raises(SystemExit, match="0"):
        main(["analyze-input", str(TEMPLATE), "--seconds", "0.5", "--workers", "0"])
    assert not json.loads(Path("model_dir/input_analysis.json").read_text())["starves"]


def test_plan_takes_an_estimators_script():
    with pytest.raises(SystemExit, match="0"):
        main(["plan", str(TEMPLATE), "--samples", "1M", "--batch_size", "64,256", "--model_dir", "plan"])
    small, large = json.loads(Path("plan/plan.json").read_text())
    assert (small["steps"], large["steps"]) == (15_625, 3907) and large["best"] and large["hours"] < small["hours"] / 2
    assert not Path("model_dir/checkpoint").exists()


def slurm(nodes, per_node, tasks, rank):
    names = {"STEP_NODELIST": nodes, "STEP_TASKS_PER_NODE": per_node, "STEP_NUM_TASKS": tasks, "PROCID": rank}
    return {f"SLURM_{name}": str(value) for name, value in names.items()}


def test_the_resolver(monkeypatch):
    assert CSSlurmClusterResolver().cluster_spec().as_dict() == {"chief": ["localhost:23111"]}
    for name, value in slurm("n[9-10],gpu07", "2(x2),1", 5, 3).items():
        monkeypatch.setenv(name, value)
    resolver = CSSlurmClusterResolver(port_base=50)
    assert resolver.cluster_spec().as_dict() == {
        "chief": ["n9:50"],
        "worker": ["n9:51", "n10:50", "n10:51", "gpu07:50"],
    }
    assert resolver.get_task_info() == ("worker", 2)
