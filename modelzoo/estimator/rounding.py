"""cbfloat16 in a TensorFlow graph: what goes into and comes out of each product is rounded, forward and backward."""

import math
from typing import Any

from modelzoo.device.emulator.ops import TABLE
from modelzoo.device.numerics import FORMATS
from modelzoo.estimator.framework import tf

_PRODUCTS = f"{TABLE['matmul'].tensorflow} {TABLE['convolution'].tensorflow}".split()


def round_to_cbfloat16(x: Any) -> Any:
    form = FORMATS["cbfloat16"]
    power = tf.bitcast(tf.bitwise.bitwise_and(tf.bitcast(x, tf.int32), 0x7F800000), tf.float32)
    spacing = tf.clip_by_value(power, form.smallest_normal, 2.0**21) * 2.0**-form.mantissa_bits
    rounded = tf.round(x / spacing) * spacing
    return tf.where(tf.abs(rounded) > form.largest, rounded * math.inf, rounded)


def round_products(graph: Any) -> None:
    """Rewire a finished graph, so that the gradients' own products are among those rounded."""
    products = [op for op in graph.get_operations() if op.type in _PRODUCTS and op.outputs[0].dtype == tf.float32]
    for op in products:
        for position, tensor in enumerate(list(op.inputs)):
            if tensor.dtype == tf.float32:
                op._update_input(position, round_to_cbfloat16(tensor))
        result, consumers = op.outputs[0], op.outputs[0].consumers()
        rounded = round_to_cbfloat16(result)
        for consumer in consumers:
            for position in [position for position, tensor in enumerate(consumer.inputs) if tensor is result]:
                consumer._update_input(position, rounded)


def rounded_result(tensor: Any) -> Any:
    """For a tensor that is fetched, and so has no consumer to rewire."""
    return round_to_cbfloat16(tensor) if tensor.op.type in _PRODUCTS and tensor.dtype == tf.float32 else tensor
