"""With `use_cs` the device runs the step, and the result is TensorFlow's."""

import json
import re
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
from allpairspy import AllPairs
from helpers import serving

from modelzoo.common.trainer import Results
from modelzoo.device.emulator.runtime.engine import LocalEngine
from modelzoo.device.numerics import round_to
from modelzoo.errors import InputError, RunError

pytest.importorskip("tensorflow", reason="TensorFlow is not installed: pip install tensorflow-cpu")

from modelzoo.estimator import CerebrasEstimator, CSRunConfig, EstimatorSpec, ModeKeys
from modelzoo.estimator.framework import tf, v1

layers, keras_optimizers = tf.keras.layers, tf.keras.optimizers
generator = np.random.default_rng(0)
DATA = {
    "image": generator.normal(size=(52, 8, 8, 2)).astype(np.float32),
    "tokens": generator.integers(0, 30, (52, 6), np.int32),
    "name": np.array([f"row {row}" for row in range(52)]),
}
LABELS = generator.integers(0, 3, 52, np.int32)


def rows(mode):
    dataset = tf.data.Dataset.from_tensor_slices((DATA, LABELS))
    return dataset.shuffle(52).repeat().batch(8, drop_remainder=True) if mode == ModeKeys.TRAIN else dataset.batch(16)


def mlp(features, training):
    return layers.Dense(3)(layers.Dense(16, "relu")(layers.Flatten()(features["image"])))


def cnn(features, training):
    x = layers.Conv2D(4, 3, padding="same", use_bias=False)(features["image"])
    x = layers.MaxPool2D()(layers.ReLU()(layers.BatchNormalization(momentum=0.8)(x, training=training)))
    x = layers.Conv2D(6, 2, strides=2, activation="gelu")(x)
    return layers.Dense(3)(layers.GlobalAveragePooling2D()(x))


def attention(features, training):
    x = layers.Embedding(30, 8)(features["tokens"]) + v1.get_variable("positions", [6, 8])
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 4, use_bias=False)(x, x, use_causal_mask=True))
    return layers.Dense(3)(x[:, -1])


def with_dropout(features, training):
    x = layers.Dropout(0.3)(layers.Dense(16)(layers.Flatten()(features["image"])), training=training)
    return layers.Dense(3)(tf.nn.dropout(x, 0.2) if training else x)


def lookup(features, training):
    return layers.Dense(3)(
        tf.reduce_mean(tf.nn.embedding_lookup(v1.get_variable("table", [30, 8]), features["tokens"]), 1)
    )


def adam(loss):
    return v1.train.AdamOptimizer(0.01).minimize(loss, v1.train.get_global_step())


def classifier(network=mlp, optimize=adam):
    def model_fn(features, labels, mode):
        logits = network(features, mode == ModeKeys.TRAIN)
        if mode == ModeKeys.PREDICT:
            word = tf.gather(["no", "maybe", "yes"], tf.argmax(logits, 1))
            return EstimatorSpec(mode, predictions={"logits": logits, "word": word, "name": features["name"]})
        loss = v1.losses.sparse_softmax_cross_entropy(labels, logits)
        if mode == ModeKeys.TRAIN:
            return EstimatorSpec(mode, loss=loss, train_op=optimize(loss))
        (keras := tf.keras.metrics.SparseCategoricalAccuracy()).update_state(labels, logits)
        metrics = {"keras": keras, "auc": v1.metrics.auc(labels > 0, tf.nn.softmax(logits)[:, 1])}
        return EstimatorSpec(mode, loss=loss, eval_metric_ops=metrics)

    return model_fn


def estimator(model_fn, folder, use_cs=True, **options):
    config = CSRunConfig(**{"tf_random_seed": 1, "log_step_count_steps": 1} | options)
    return CerebrasEstimator(model_fn, folder, config=config, use_cs=use_cs)


def losses(folder):
    return Results(Path(folder)).losses


def assert_same_variables(ours, theirs, tolerance=1e-4):
    assert ours.get_variable_names() == theirs.get_variable_names()
    for name in ours.get_variable_names():
        np.testing.assert_allclose(
            ours.get_variable_value(name), theirs.get_variable_value(name), tolerance, tolerance, err_msg=name
        )


def assert_trains_as_tensorflow(model_fn, steps=20, hooks=lambda: [], **options):
    theirs = estimator(model_fn, "theirs", use_cs=False).train(rows, hooks(), steps)
    ours = estimator(model_fn, "ours", **options).train(rows, hooks(), steps)
    assert len(losses("ours")) == steps and losses("ours") == pytest.approx(losses("theirs"), abs=1e-4)
    assert_same_variables(ours, theirs)
    return ours, theirs


def assert_evaluates_and_predicts_alike(ours, theirs):
    assert ours.evaluate(rows, use_cs=True) == pytest.approx(theirs.evaluate(rows), abs=1e-4)
    for got, expected in zip(ours.predict(rows, use_cs=True), theirs.predict(rows), strict=True):
        assert (got["name"], got["word"]) == (expected["name"], expected["word"])
        assert got["logits"] == pytest.approx(expected["logits"], abs=1e-4)


@pytest.fixture
def local_runs(monkeypatch):
    """The graphs that the engine in this process has run."""
    graphs, run = [], LocalEngine.run
    monkeypatch.setattr(LocalEngine, "run", lambda self, handle, feed: graphs.append(handle) or run(self, handle, feed))
    return graphs


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("without_tensorflow")
    for package in ("tensorflow", "keras"):
        (folder / f"{package}.py").write_text(f"raise ModuleNotFoundError('No module named {package}')")
    with serving(PYTHONPATH=str(folder)) as (_, address):
        yield address


@pytest.mark.parametrize("network", [mlp, cnn, attention])
@pytest.mark.parametrize("where", ["in process", "on a server"])
def test_a_model_gives_tensorflows_results(network, where, request, local_runs, capsys):
    cs_ip = request.getfixturevalue("server") if where == "on a server" else None
    assert_evaluates_and_predicts_alike(*assert_trains_as_tensorflow(classifier(network), cs_ip=cs_ip))
    assert len(local_runs) == (0 if cs_ip else 20 + 4 + 4)
    assert "in TensorFlow" not in "".join(capsys.readouterr())


def old(make):
    def optimize(loss):
        step = v1.train.get_global_step()
        rate = v1.train.piecewise_constant(step, [2, 4], [1.0, 0.5, 2.0]) * v1.train.exponential_decay(
            0.05, step, 2, 0.8
        )
        optimizer = make(rate)
        gradients, weights = zip(*optimizer.compute_gradients(loss), strict=True)
        clipped, _ = tf.clip_by_global_norm(gradients, 0.3)
        return optimizer.apply_gradients(zip(clipped, weights, strict=True), step)

    return optimize


def keras(kind, **options):
    def optimize(loss):
        rate = keras_optimizers.schedules.CosineDecay(0.01, 10, warmup_target=0.05, warmup_steps=2)
        weights = v1.trainable_variables()
        return kind(rate, **options).apply_gradients(zip(tf.gradients(loss, weights), weights, strict=True))

    return optimize


OPTIMIZERS = {
    "GradientDescent": old(v1.train.GradientDescentOptimizer),
    "Momentum": old(lambda rate: v1.train.MomentumOptimizer(rate, 0.9)),
    "Adagrad": old(v1.train.AdagradOptimizer),
    "RMSProp": old(v1.train.RMSPropOptimizer),
    "Adam": old(v1.train.AdamOptimizer),
    "keras SGD": keras(keras_optimizers.SGD, clipvalue=0.05),
    "keras momentum": keras(keras_optimizers.SGD, momentum=0.9, nesterov=True, clipnorm=0.1),
    "keras Adagrad": keras(keras_optimizers.Adagrad),
    "keras RMSprop": keras(keras_optimizers.RMSprop, momentum=0.5, centered=True),
    "keras Adam": keras(keras_optimizers.Adam, global_clipnorm=0.3, weight_decay=0.1),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer_with_a_schedule_and_clipping(name, capsys):
    assert_trains_as_tensorflow(classifier(lookup, OPTIMIZERS[name]), steps=8)
    assert "in TensorFlow" not in "".join(capsys.readouterr())


ON_A_TAPE = {
    "weight decay": lambda: keras_optimizers.AdamW(0.1, weight_decay=0.5),
    "accumulation": lambda: keras_optimizers.Adam(0.1, gradient_accumulation_steps=2),
    "averaging": lambda: keras_optimizers.SGD(0.05, use_ema=True, ema_momentum=0.5, ema_overwrite_frequency=2),
    "its own loss scale": lambda: keras_optimizers.LossScaleOptimizer(
        keras_optimizers.SGD(0.05), dynamic_growth_steps=2
    ),
}


@pytest.mark.parametrize("name", ON_A_TAPE)
def test_a_keras_optimizer_on_a_tape_does_what_it_does_eagerly(name):
    x, y = DATA["image"][:8, 0, :, 0], DATA["image"][:8, 1, :1, 0]

    def make():
        layer = layers.Dense(1, kernel_initializer="ones")
        layer.build(x.shape)
        optimizer = ON_A_TAPE[name]()
        optimizer.build(layer.weights)
        return layer, optimizer

    def step(layer, optimizer, x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(layer(x) - y))
            scaled = optimizer.scale_loss(loss)
        return loss, optimizer.apply_gradients(zip(tape.gradient(scaled, layer.weights), layer.weights, strict=True))

    def model_fn(features, labels, mode):
        loss, train_op = step(*make(), features, labels)
        return EstimatorSpec(mode, loss=loss, train_op=train_op)

    eager = make()
    expected = [float(step(*eager, x, y)[0]) for _ in range(6)]
    for use_cs in (False, True):
        estimator(model_fn, str(use_cs), use_cs).train(lambda: tf.data.Dataset.from_tensors((x, y)).repeat(), steps=6)
        assert losses(str(use_cs)) == pytest.approx(expected, rel=1e-4)


def test_a_keras_loss_scale_that_would_be_frozen_is_refused():
    with pytest.raises(InputError, match=r"call its build\(weights\) before scale_loss"):
        estimator(classifier(mlp, lambda loss: ON_A_TAPE["its own loss scale"]().scale_loss(loss)), "out").train(rows)


def test_a_gradient_penalty_is_not_scaled_twice():
    def model_fn(features, labels, mode):
        logits = layers.Dense(3)(layers.Dense(8, "tanh")(x := layers.Flatten()(features["image"])))
        loss = v1.losses.sparse_softmax_cross_entropy(labels, logits) + tf.reduce_mean(
            tf.square(tf.gradients(logits, x)[0])
        )
        step = v1.train.GradientDescentOptimizer(0.1).minimize(loss, v1.train.get_global_step())
        return EstimatorSpec(mode, loss=loss, train_op=step)

    assert_trains_as_tensorflow(model_fn, steps=6)
    estimator(model_fn, "scaled", use_cbfloat16=True, loss_scaling_factor=1024).train(rows, steps=6)
    assert losses("scaled") == pytest.approx(losses("theirs"), rel=0.01)


def ftrl(loss):
    return v1.train.FtrlOptimizer(0.1).minimize(loss, v1.train.get_global_step())


def python_rate(loss):
    step = v1.train.get_global_step()
    rate = tf.reshape(tf.numpy_function(lambda step: np.float32(0.5 / (1 + step)), [step], tf.float32), ())
    return v1.train.MomentumOptimizer(rate, 0.9).minimize(loss, step)


@pytest.mark.parametrize(("optimize", "op"), [(ftrl, "ResourceApplyFtrl"), (python_rate, "PyFunc")])
@pytest.mark.parametrize("where", ["in process", "on a server"])
def test_a_train_op_that_the_device_lacks_runs_in_tensorflow(optimize, op, where, request, capsys):
    cs_ip = request.getfixturevalue("server") if where == "on a server" else None
    assert_trains_as_tensorflow(classifier(lookup, optimize), steps=6, cs_ip=cs_ip)
    said = "".join(capsys.readouterr())
    assert said.count(f"{op} has no kernel on the device, so it and all that follows from it run in TensorFlow") == 1


def shortened(features, training):
    length = 1 + tf.reduce_max(features["tokens"][:, 0]) % 6
    return layers.Dense(3)(tf.reduce_mean(layers.Embedding(30, 8)(features["tokens"])[:, :length], 1))


def test_a_model_whose_shapes_depend_on_the_data_still_trains(capsys):
    assert_trains_as_tensorflow(classifier(shortened), steps=4)
    assert "StridedSlice gives a shape that depends on the data" in "".join(capsys.readouterr())


def test_a_reference_variable_trains_in_tensorflow(capsys):
    def biased(features, training):
        return mlp(features, training) + v1.Variable(tf.zeros(3), use_resource=False)

    assert_trains_as_tensorflow(classifier(biased), steps=4)
    assert "use_resource=False" in "".join(capsys.readouterr())


def test_a_script_that_turns_version_2_off():
    def model_fn(features, labels, mode):
        width = features["image"].shape[-1].value
        logits = tf.reduce_mean(features["image"], [1, 2]) @ v1.get_variable("weight", [width, 3])
        loss = v1.losses.sparse_softmax_cross_entropy(labels, logits * v1.placeholder_with_default(2.0, []))
        accuracy = {"accuracy": v1.metrics.accuracy(labels, tf.argmax(logits, 1))} if mode == ModeKeys.EVAL else {}
        return EstimatorSpec(mode, loss=loss, train_op=OPTIMIZERS["Adam"](loss), eval_metric_ops=accuracy)

    switches = ["v2_tensorshape", "control_flow_v2", "resource_variables", "tensor_equality"]
    with ExitStack() as stack:  # those of `disable_v2_behavior` that can be turned back
        for switch in switches:
            getattr(v1, f"disable_{switch}")()
            stack.callback(getattr(v1, f"enable_{switch}"))
        ours, theirs = assert_trains_as_tensorflow(model_fn, steps=6)
        assert ours.evaluate(rows, use_cs=True) == pytest.approx(theirs.evaluate(rows), abs=1e-4)


class Meddler(v1.train.SessionRunHook):
    """Feeds a rate, watches tensors that the device has and lacks, and halves a weight now and then."""

    def __init__(self, seen):
        self.seen = seen

    def begin(self):
        (self.rate,), (loss,) = v1.get_collection("rate"), v1.get_collection("loss")
        self.weight = v1.trainable_variables()[0]
        self.halve = self.weight.assign(self.weight / 2)
        self.watched = {"twice": 2 * loss, "bessel": tf.math.bessel_i0e(loss)}

    def before_run(self, context):
        return v1.train.SessionRunArgs(self.watched if len(self.seen) % 2 else {}, {self.rate: 0.1 * len(self.seen)})

    def after_run(self, context, values):
        if len(self.seen) == 2:
            context.session.run(self.halve)
        self.seen.append([*values.results.values(), self.weight.eval(context.session).sum()])


@pytest.mark.parametrize("where", ["in process", "on a server"])
def test_hooks_and_summaries_see_and_change_the_devices_variables(where, request, capsys):
    def optimize(loss):
        v1.add_to_collection("rate", rate := v1.placeholder(tf.float32, ()))
        v1.add_to_collection("loss", loss)
        v1.summary.histogram("weight", v1.trainable_variables()[0])
        return v1.train.GradientDescentOptimizer(rate).minimize(loss, v1.train.get_global_step())

    seen = []
    cs_ip = request.getfixturevalue("server") if where == "on a server" else None
    hooks = lambda: seen.append([]) or [Meddler(seen[-1])]  # noqa: E731
    assert_trains_as_tensorflow(classifier(mlp, optimize), 6, hooks, cs_ip=cs_ip, save_summary_steps=2)
    assert tf.nest.flatten(seen[1]) == pytest.approx(tf.nest.flatten(seen[0]), abs=1e-4)
    said = "".join(capsys.readouterr())
    assert said.count("BesselI0e has no kernel on the device") == 1 and "Summary" not in said
    events = [event for path in Path("ours/train").iterdir() for event in v1.train.summary_iterator(str(path))]
    assert sum(value.tag == "weight" for event in events for value in event.summary.value) == 3


def test_a_listener_evaluates_while_training_holds_the_server(server):
    class Evaluate(v1.train.CheckpointSaverListener):
        def after_save(self, session, step):
            steps.append(trained.evaluate(rows, use_cs=True)["global_step"])

    steps, trained = [], estimator(classifier(), "out", cs_ip=server, save_checkpoints_steps=2)
    trained.train(rows, steps=2, saving_listeners=[Evaluate()])
    assert steps == [0, 2]


def test_checkpoints_move_between_the_device_and_tensorflow():
    whole = estimator(classifier(cnn), "whole", use_cs=False).train(rows, steps=12)
    for use_cs in (True, False, True):
        moved = estimator(classifier(cnn), "moved", use_cs).train(rows, steps=4)
    assert losses("moved") == pytest.approx(losses("whole"), abs=1e-4)
    assert_same_variables(moved, whole)


def test_a_killed_server_is_a_clear_error_and_the_run_resumes(server):
    class Kill(v1.train.SessionRunHook):
        steps = 0

        def after_run(self, context, values):
            self.steps += 1
            if self.steps == 6:
                process.kill()
                process.wait()

    options = {
        "use_cbfloat16": True,
        "loss_scaling_factor": "dynamic",
        "steps_per_increase": 3,
        "save_checkpoints_steps": 4,
    }
    options["initial_loss_scale"] = 2**23
    whole = estimator(classifier(with_dropout), "whole", **options).train(rows, max_steps=12)
    with (
        serving() as (process, address),
        pytest.raises(RunError, match=r"was lost.*carries on from the last checkpoint"),
    ):
        estimator(classifier(with_dropout), "cut", cs_ip=address, **options).train(rows, [Kill()], max_steps=12)
    resumed = estimator(classifier(with_dropout), "cut", cs_ip=server, **options)
    assert resumed.get_variable_value("global_step") == 4
    resumed.train(rows, max_steps=12)
    scales = [[record["loss_scale"] for record in Results(Path(folder)).history] for folder in ("cut", "whole")]
    assert losses("cut") == pytest.approx(losses("whole"), abs=1e-6) and scales[0] == scales[1]
    assert len(set(scales[0])) > 1
    assert_same_variables(resumed, whole, 1e-6)


def test_cbfloat16_rounds_the_model_and_not_the_update():
    estimator(classifier(cnn), "exact").train(rows, steps=8)
    narrow = estimator(classifier(cnn), "narrow", use_cbfloat16=True, loss_scaling_factor=256).train(rows, steps=8)
    assert losses("narrow") != losses("exact") and losses("narrow") == pytest.approx(losses("exact"), rel=0.02)
    logits = np.array([row["logits"] for row in narrow.predict(rows, use_cs=True)])
    assert np.array_equal(logits, round_to(logits, "cbfloat16"))
    for name in ("dense/kernel", "dense/kernel/Adam"):
        value = narrow.get_variable_value(name)
        assert not np.array_equal(value, round_to(value, "cbfloat16"))
    report = json.loads(Path("narrow/numerics.json").read_text())
    assert (report["format"], report["loss_scale"], report["graph_runs"]) == ("cbfloat16", 256, 8)
    assert {("conv2d", part) for part in ("weights", "forward", "backward")} <= {
        (row["layer"], row["part"]) for row in report["layers"]
    }


@pytest.mark.parametrize("optimize", [adam, OPTIMIZERS["keras Adam"], ftrl], ids=["adam", "keras", "on the host"])
def test_a_step_that_overflows_changes_only_the_global_step(optimize):
    options = {"use_cbfloat16": True, "loss_scaling_factor": "dynamic", "initial_loss_scale": 2**30}
    trained = estimator(classifier(mlp, optimize), "out", **options).train(rows, steps=3)
    assert [record["loss_scale"] for record in Results(Path("out")).history] == [2**30, 2**29, 2**28]
    for name in trained.get_variable_names():
        first = tf.train.load_variable("out/model.ckpt-0", name)
        assert np.array_equal(trained.get_variable_value(name), 3 if name == "global_step" else first)
    trained.train(rows, steps=12)
    assert not np.array_equal(
        trained.get_variable_value("dense/kernel"), tf.train.load_variable("out/model.ckpt-0", "dense/kernel")
    )


def faint(loss):
    return v1.train.GradientDescentOptimizer(0.1 * 2.0**52).minimize(loss * 2.0**-52, v1.train.get_global_step())


def test_a_loss_scale_saves_gradients_that_would_flush_to_zero():
    estimator(classifier(mlp, faint), "exact").train(rows, steps=6)
    for folder, factor in (("flushed", 1), ("scaled", 2**31)):
        estimator(classifier(mlp, faint), folder, use_cbfloat16=True, loss_scaling_factor=factor).train(rows, steps=6)
    assert losses("scaled") == pytest.approx(losses("exact"), rel=0.01) != losses("flushed")


def test_a_loss_that_waits_for_the_train_op_is_scaled(capsys):
    def model_fn(features, labels, mode):
        spec = classifier(mlp, faint)(features, labels, mode)
        with tf.control_dependencies([spec.train_op]):
            return EstimatorSpec(mode, loss=tf.identity(spec.loss), train_op=spec.train_op)

    assert_trains_as_tensorflow(model_fn, steps=6)
    estimator(model_fn, "scaled", use_cbfloat16=True, loss_scaling_factor=2**31).train(rows, steps=6)
    assert losses("scaled") == pytest.approx(losses("theirs"), rel=0.01)
    assert "No gradient reaches" not in "".join(capsys.readouterr())


def in_turn(loss):
    """As a GAN's players are."""
    with tf.control_dependencies([v1.train.AdamOptimizer(0.01).minimize(loss)]):
        return adam(tf.nn.l2_loss(v1.trainable_variables()[0].read_value()))


def in_a_function(features, labels, mode):
    weight = v1.get_variable("weight", [2])

    @tf.function
    def differentiate(image):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(image * weight - 1))
        return loss, tape.gradient(loss, weight)

    loss, gradient = differentiate(features["image"])
    step = v1.train.GradientDescentOptimizer(0.1).apply_gradients([(gradient, weight)], v1.train.get_global_step())
    return EstimatorSpec(mode, loss=loss, train_op=step)


@pytest.mark.parametrize(
    "model_fn",
    [classifier(shortened), classifier(mlp, in_turn), in_a_function],
    ids=["on the host", "in turn", "in a function"],
)
def test_a_loss_scale_that_cannot_reach_a_gradient_is_warned_of(model_fn, capsys):
    assert_trains_as_tensorflow(model_fn, steps=3)
    assert not re.search("loss scale does not reach|No gradient reaches", "".join(capsys.readouterr()))
    estimator(model_fn, "scaled", use_cbfloat16=True, loss_scaling_factor=256).train(rows, steps=3)
    assert losses("scaled") == pytest.approx(losses("theirs"), rel=0.01)
    assert "loss scale does not reach" in "".join(capsys.readouterr())


def test_a_gradient_function_that_sees_the_loss_scale_is_warned_of(capsys):
    @tf.custom_gradient
    def clipping(x):
        return tf.identity(x), lambda gradient: tf.clip_by_value(gradient, -1, 1)

    options = {"use_cbfloat16": True, "loss_scaling_factor": 256}
    estimator(classifier(cnn), "plain", **options).train(rows, steps=1)
    assert "gradient function" not in "".join(capsys.readouterr())
    estimator(classifier(lambda *inputs: clipping(mlp(*inputs))), "own", **options).train(rows, steps=1)
    assert re.search(r"This gradient function is given.*test_on_device.py:\d+", "".join(capsys.readouterr()))


def test_an_overflow_does_not_fail_a_summary_or_a_check_of_the_gradients():
    def watched(loss):
        optimizer = v1.train.GradientDescentOptimizer(0.1)
        pairs = optimizer.compute_gradients(loss)
        v1.summary.histogram("gradient", pairs[0][0])
        checked = [(tf.debugging.check_numerics(gradient, "gradient"), weight) for gradient, weight in pairs]
        return optimizer.apply_gradients(checked, v1.train.get_global_step())

    options = {"use_cbfloat16": True, "loss_scaling_factor": "dynamic", "save_summary_steps": 1}
    estimator(classifier(mlp, watched), "out", **options).train(rows, steps=2)
    assert [record["loss_scale"] for record in Results(Path("out")).history] == [2**31, 2**30]


def test_the_hosts_ops_keep_an_order_that_passes_through_a_group():
    def model_fn(features, mode):
        total = v1.get_variable("total", initializer=0.0, collections=[v1.GraphKeys.LOCAL_VARIABLES])
        slow = tf.numpy_function(lambda x: time.sleep(0.05) or x, [total.assign_add(0 * features[0])], tf.float32)
        with tf.control_dependencies([tf.group(total.assign_add(features[0] + 0 * slow))]):
            return EstimatorSpec(mode, predictions=total.read_value()[None])

    ones = estimator(model_fn, "out").predict(lambda: tf.data.Dataset.from_tensors([1.0]).repeat(4), use_cs=True)
    assert list(ones) == [1, 2, 3, 4]


def test_an_arm_that_is_not_taken_cannot_divide_by_zero():
    def optimize(loss):
        step = v1.train.get_global_step()
        share = tf.cond(step > 0, lambda: tf.raw_ops.Div(x=np.int64(4), y=step), lambda: tf.constant(1, tf.int64))
        return v1.train.GradientDescentOptimizer(0.01 * tf.cast(share, tf.float32)).minimize(loss, step)

    assert_trains_as_tensorflow(classifier(mlp, optimize), steps=3)


CROSSED = {
    "optimizer": ["Adam", "keras momentum"],
    "on_server": [False, True],
    "use_cbfloat16": [False, True],
    "execution_strategy": ["weight_streaming", "pipeline"],
    "resumed": [False, True],
}


@pytest.mark.parametrize(list(CROSSED), [tuple(row) for row in AllPairs(list(CROSSED.values()))])
def test_features_crossed_in_pairs(optimizer, on_server, use_cbfloat16, execution_strategy, resumed, request):
    model_fn = classifier(lookup, OPTIMIZERS[optimizer])
    estimator(model_fn, "theirs", use_cs=False).train(rows, steps=6)
    options = {"use_cbfloat16": use_cbfloat16, "execution_strategy": execution_strategy, "loss_scaling_factor": 1024}
    cs_ip = request.getfixturevalue("server") if on_server else None
    for last in [3, 6] if resumed else [6]:
        estimator(model_fn, "ours", cs_ip=cs_ip, **options).train(rows, max_steps=last)
    assert losses("ours") == pytest.approx(losses("theirs"), abs=0.01 if use_cbfloat16 else 1e-4)


def test_faults_are_named_with_their_line():
    def root(features, training):
        return tf.sqrt(mlp(features, training))

    def asserting(features, training):
        with tf.control_dependencies([tf.debugging.assert_less(features["tokens"], 5, message="a large token")]):
            return mlp(features, training)

    with pytest.raises(RunError, match=r"(?s)The loss is nan.*sqrt.*made a NaN.*return tf.sqrt"):
        estimator(classifier(root), "nan").train(rows, steps=2)
    with pytest.raises(
        RunError, match=r"(?s)gradients are not finite.*overflowed cbfloat16.*loss_scaling_factor to dynamic"
    ):
        estimator(classifier(), "static", use_cbfloat16=True, loss_scaling_factor=2**30).train(rows, steps=2)
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"a large token.*test_on_device.py:\d+"):
        estimator(classifier(asserting), "assert").train(rows, steps=2)
    with pytest.raises(RunError, match="out of range"):
        estimator(
            classifier(lambda features, training: lookup({"tokens": features["tokens"] + 9}, training)), "index"
        ).train(rows, steps=2)
    with pytest.raises(InputError, match="loss_scaling_factor: expected a number above 0 or 'dynamic'"):
        CSRunConfig(loss_scaling_factor="auto")
