"""A fully connected digit classifier, as an estimator's `model_fn`."""

from typing import Any

from modelzoo.estimator import EstimatorSpec, ModeKeys
from modelzoo.estimator.framework import tf

from .config import AdamConfig, ModelConfig


def model_fn(features: Any, labels: Any, mode: str, params: dict[str, Any]) -> EstimatorSpec:
    config, adam = ModelConfig.read(params, "model"), AdamConfig.read(params, "optimizer")
    x = features  # [B, 784]
    for width in config.hidden_sizes:
        x = tf.keras.layers.Dense(width, config.activation_fn)(x)
        x = tf.keras.layers.Dropout(config.dropout)(x, training=mode == ModeKeys.TRAIN)
    logits = tf.keras.layers.Dense(10)(x)
    classes = tf.argmax(logits, axis=1)
    if mode == ModeKeys.PREDICT:
        return EstimatorSpec(mode, predictions={"label": classes, "probabilities": tf.nn.softmax(logits)})

    loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels=labels, logits=logits))
    if mode == ModeKeys.EVAL:
        return EstimatorSpec(
            mode, loss=loss, eval_metric_ops={"accuracy": tf.compat.v1.metrics.accuracy(labels, classes)}
        )
    optimizer = tf.compat.v1.train.AdamOptimizer(adam.learning_rate, *adam.betas, adam.eps)
    return EstimatorSpec(mode, loss=loss, train_op=optimizer.minimize(loss, tf.compat.v1.train.get_global_step()))
