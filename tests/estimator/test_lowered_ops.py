"""Each of TensorFlow's ops gives on the device what TensorFlow's own kernel gives."""

import functools
from contextlib import closing

import numpy as np
import pytest
from scipy import stats

from modelzoo.device import DeviceOptions
from modelzoo.device.csx import Emulator
from modelzoo.device.emulator.remote.admission import admit

pytest.importorskip("tensorflow", reason="TensorFlow is not installed: pip install tensorflow-cpu")

from modelzoo.estimator import EstimatorSpec, ModeKeys, building, device_session
from modelzoo.estimator.framework import tf, v1
from modelzoo.estimator.ops import LOWERINGS

raw = tf.raw_ops
generator = np.random.default_rng(0)


def normal(*shape):
    return generator.normal(size=shape).astype(np.float32)


def ints(*values):
    return np.array(values, np.int32)


X, Y, CUBE, IMAGES = 3 * normal(4, 6), normal(4, 6), normal(3, 4, 5), normal(2, 7, 8, 4)
POSITIVE = np.abs(Y) + 0.1
EDGES = np.array([-np.inf, -7, -2.5, -1.5, -0.5, 0, 0.5, 1.5, 2.5, 6, 7, np.inf, np.nan], np.float32)
WITH_ZEROS = np.where(Y > 0, Y, 0)
LABELS = ints(5, 0, 2, 2)


def run_both(function, arrays, monkeypatch, steps=1):
    """The results of each step from TensorFlow, those from the device, and the types of the ops that were lowered."""
    lowered, made = set(), []

    def spy(name, lowering):
        @functools.wraps(lowering)
        def watched(*args, **kwargs):
            lowered.add(name)
            return lowering(*args, **kwargs)

        return watched

    for name, lowering in LOWERINGS.items():
        monkeypatch.setitem(LOWERINGS, name, spy(name, lowering))
    lower = device_session.lower
    monkeypatch.setattr(device_session, "lower", lambda *args: made.append(lower(*args)) or made[-1])

    def model_fn(features, mode):
        return EstimatorSpec(mode, predictions=tf.nest.flatten(function(*features.values())))

    results = []
    with building.new_graph(1), closing(Emulator(DeviceOptions())) as device:
        dataset = tf.data.Dataset.from_tensors(dict(zip("abcdefgh", arrays, strict=False))).repeat()
        built = building.build(model_fn, dataset, ModeKeys.PREDICT, {}, None, for_device=True)
        start = [v1.global_variables_initializer(), built.iterator.initializer]
        for on_device in (False, True):
            with v1.Session() as session:
                session.run(start)
                if on_device:
                    device_session.DeviceSession(device, built, None, shown=()).take_over(session)
                results.append([session.run((built.spec.predictions, built.marker))[0] for _ in range(steps)])
                results[-1].append(session.run(v1.global_variables()))
    (step,) = made
    assert not step.stranded
    admit(step.graph.to_json(), pipelined=False, memory_bytes=1 << 30)  # as a server would
    return *results, lowered


def with_gradients(function):
    def both(*inputs):
        results = tf.nest.flatten(function(*inputs))
        seeds = [tf.cos(tf.stop_gradient(result) * 3 + 1) for result in results]
        gradients = tf.gradients(results, [one for one in inputs if one.dtype.is_floating], seeds)
        return results, [tf.convert_to_tensor(one) for one in gradients if one is not None]

    return both


def case(ops, function, *arrays, gradients=True):
    return pytest.param(ops.split(), with_gradients(function) if gradients else function, arrays, id=ops.split()[0])


def exact(ops, function, *arrays):
    return case(ops, function, *arrays, gradients=False)


def named(name):
    """The op, taking its inputs by position."""
    return lambda *inputs: (
        v1.get_default_graph()
        .create_op(name, list(inputs), attrs={"T": v1.AttrValue(type=inputs[0].dtype.as_datatype_enum)})
        .outputs[0]
    )


def optimized(make, sparse=False):
    def step(gradient, indices):
        weight = v1.get_variable("weight", initializer=X)
        if sparse:
            gradient = tf.IndexedSlices(gradient, indices, weight.shape)
        with tf.control_dependencies([make().apply_gradients([(gradient, weight)])]):
            return weight.read_value()

    return step


def assigned(x):
    variable = v1.get_variable("variable", initializer=Y)
    reads = [variable.read_value()]
    rows = tf.IndexedSlices(x[:3], ints(1, 1, 3))
    for write, value in [
        (variable.assign_add, x),
        (variable.scatter_add, rows),
        (variable.assign_sub, x * x),
        (variable.scatter_sub, rows),
        (variable.assign, reads[0] + 1),
    ]:
        with tf.control_dependencies(reads), tf.control_dependencies([write(value)]):
            reads.append(variable.read_value())
    return reads


def batch_norm(x, scale, offset, **options):
    y, mean, variance, *_ = raw.FusedBatchNormV3(
        x=x, scale=scale, offset=offset, mean=Y[0, :4], variance=POSITIVE[0, :4], epsilon=1e-3, **options
    )
    return y, tf.stop_gradient(mean), tf.stop_gradient(variance)


def branches(x):
    count = v1.get_variable("count", initializer=0.0)
    with tf.control_dependencies(
        [tf.cond(count.read_value() < 2, lambda: count.assign_add(1.0), lambda: count.assign(-5.0))]
    ):
        return tf.cond(x[0, 0] > 0, lambda: x * count.read_value(), lambda: tf.function(tf.sin)(x))


def assigns_unasked(x):
    count = v1.get_variable("count", initializer=0.0)

    def arm():
        count.assign_add(1.0)  # nothing waits for this, so it does not run
        return tf.sin(x)

    return tf.cond(x[0, 0] > 0, arm, lambda: x)


TF1 = v1.train
OPTIMIZERS = {
    "GradientDescent": lambda: TF1.GradientDescentOptimizer(0.1),
    "Momentum": lambda: TF1.MomentumOptimizer(0.1, 0.9),
    "Adagrad": lambda: TF1.AdagradOptimizer(0.1),
    "RMSProp": lambda: TF1.RMSPropOptimizer(0.1, momentum=0.5, epsilon=0.01),
    "CenteredRMSProp": lambda: TF1.RMSPropOptimizer(0.1, momentum=0.5, epsilon=0.01, centered=True),
    "Adam": lambda: TF1.AdamOptimizer(0.1, epsilon=0.01),
}
OPTIMIZER_OPS = [*OPTIMIZERS.items(), ("Momentum", lambda: TF1.MomentumOptimizer(0.1, 0.9, use_nesterov=True))]
SPARSE_TWINS = {"GradientDescent": "ResourceScatterAdd", "Adam": "ResourceScatterAdd"}
S = np.s_
SLICES = [
    S[1],
    S[-1, ::2],
    S[..., 1:-1],
    S[::-1, None, 3:0:-2],
    S[None, ..., None, -2],
    S[5:9],
    S[:, -9:2, ::-3],
    S[1, 2, 3],
]
PADDINGS = ["SAME", "VALID", [[0, 0], [1, 0], [1, 2], [0, 0]]]

CASES = [
    *(case(name, named(name), X) for name in ["Abs", "Cos", "Erf", "Erfc", "Exp", "Neg", "Sin", "Square"]),
    *(case(f"{name} {name}Grad", named(name), X) for name in ["Relu", "Relu6", "Sigmoid", "Softplus", "Tanh"]),
    *(exact(f"{name} {name}Grad", lambda x, y, name=name: named(f"{name}Grad")(y, named(name)(x)), X, Y) for name in ("Elu", "Selu")),
    *(case(f"{name} {name}Grad", named(name), POSITIVE) for name in ["Reciprocal", "Rsqrt", "Sqrt"]),
    *(case(name, named(name), POSITIVE) for name in ("Log", "Log1p")),
    *(exact(name, named(name), EDGES) for name in ["Ceil", "Floor", "IsFinite", "IsInf", "IsNan", "Round", "Sign", "Softplus", "Sigmoid", "Erfc"]),
    *(case(name, named(name), X, Y[0]) for name in ["Add", "AddV2", "Div", "Maximum", "Minimum", "Mul", "RealDiv", "SquaredDifference", "Sub"]),
    *(case(name, named(name), X, WITH_ZEROS) for name in ("DivNoNan", "MulNoNan")),
    *(exact(name, named(name), ints(7, -7, 7, -7, 2), ints(2, 2, -2, -2, 2)) for name in ["BitwiseAnd", "BitwiseOr", "BitwiseXor", "Div", "Equal", "FloorDiv", "FloorMod", "Greater", "GreaterEqual", "Less", "LessEqual", "NotEqual"]),
    *(exact(name, named(name), np.float32([1, -7.5, 7.5]), np.float32([0.1, 2, -2])) for name in ("FloorDiv", "FloorMod")),
    exact("MulNoNan", named("MulNoNan"), EDGES, 0 * X[0, :1]),
    case("Pow", tf.pow, POSITIVE, Y),
    case("LeakyRelu LeakyReluGrad", lambda x: tf.nn.leaky_relu(x, 0.3), X),
    case("AddN", lambda x, y: tf.add_n([x, y, x]), X, Y),
    exact("LogicalAnd LogicalNot LogicalOr", lambda x, y: (x & y, x | y, ~x), X > 0, Y > 0),
    case("Select", lambda rows, x, y: v1.where(rows, x, y), X[:, 0] > 0, X, Y),
    case("SelectV2", tf.where, X[0] > 0, X, Y[:, :1]),
    *(exact("Cast", functools.partial(tf.cast, dtype=dtype), 9 * WITH_ZEROS) for dtype in ["bool", "uint8", "uint16", "int32", "int64", "float16", "bfloat16", "float64"]),
    *(exact("Cast", lambda x: tf.cast(x, tf.float32), (9 * POSITIVE).astype(dtype.as_numpy_dtype)) for dtype in (tf.uint16, tf.uint32, tf.bfloat16)),
    exact("Bitcast", lambda x: tf.bitcast(x, tf.int32) % 1000, X),
    case("BiasAdd BiasAddGrad", tf.nn.bias_add, IMAGES, Y[0, :4]),
    case("BiasAdd BiasAddGrad", lambda x, bias: tf.nn.bias_add(x, bias, "NCHW"), IMAGES, normal(7)),
    *(case(name, lambda x, reduce=reduce: [reduce(x), reduce(x, -1, True), reduce(x, [0, 2]), reduce(x, [])], CUBE) for name, reduce in [("Sum", tf.reduce_sum), ("Mean", tf.reduce_mean), ("Max", tf.reduce_max), ("Min", tf.reduce_min)]),
    exact("Prod", lambda x: [tf.reduce_prod(x, [0, 2]), tf.reduce_prod(x, 1, True)], CUBE),
    exact("Mean Sum", lambda x: [tf.reduce_mean(x), tf.reduce_sum(x)], ints(-3, -4, 2)),
    exact("All Any", lambda x: [tf.reduce_all(x, 0), tf.reduce_any(x, [1, 2])], CUBE > -0.5),
    exact("ArgMax ArgMin", lambda x: [tf.argmax(x, -1), tf.argmin(x, 0, tf.int32), tf.argmax(x > 0, 1)], WITH_ZEROS),
    case("Cumsum", lambda x: [tf.cumsum(x, 1, exclusive, reverse) for exclusive in (False, True) for reverse in (False, True)], X),
    case("MatMul", lambda x, y: [tf.matmul(x, y, transpose_a=True), tf.matmul(x, y, transpose_b=True)], X, Y),
    case("BatchMatMul", lambda x, y: raw.BatchMatMul(x=x, y=y, adj_y=True), CUBE, normal(3, 2, 5)),
    case("BatchMatMulV2", lambda x, y: tf.matmul(x, y, adjoint_a=True), CUBE, normal(2, 1, 4, 2)),
    exact("BatchMatMulV3", lambda x: raw.BatchMatMulV3(x=x, y=x, adj_y=True, Tout=tf.int32), (30 * CUBE).astype(np.int8)),
    case("Einsum", lambda x, y: [tf.einsum("...c,cde->...de", x, y), tf.einsum("abc,dbc->da", x, x), tf.einsum("abc->ca", x)], CUBE, normal(5, 2, 3)),
    case("L2Loss LogSoftmax Softmax", lambda x: [tf.nn.l2_loss(x), tf.nn.log_softmax(x), tf.nn.softmax(x)], CUBE),
    case("SoftmaxCrossEntropyWithLogits", tf.nn.softmax_cross_entropy_with_logits, POSITIVE, X),
    case("SparseSoftmaxCrossEntropyWithLogits", tf.nn.sparse_softmax_cross_entropy_with_logits, LABELS, X),
    exact("Identity IdentityN PreventGradient Snapshot StopGradient", lambda x: [tf.identity(x), tf.identity_n([x, -x]), raw.PreventGradient(input=x), raw.Snapshot(input=x), tf.stop_gradient(x)], X),
    exact("PlaceholderWithDefault", lambda x: v1.placeholder_with_default(x, None) * v1.placeholder_with_default(2.0, []), X),
    case("Reshape ExpandDims Squeeze Transpose", lambda x: [tf.reshape(tf.transpose(x, [2, 0, 1]), [-1, 2]), tf.squeeze(tf.expand_dims(x, -1)), tf.squeeze(x[None, :1], 1)], CUBE),
    case("BroadcastTo Fill Tile", lambda x: [tf.broadcast_to(x, [2, 4, 6]), tf.fill([2, 3], x[0, 0]), tf.tile(x, [2, 3]), tf.tile(x[:1], [3, 1])], X),
    exact("OnesLike ZerosLike", lambda x: [raw.OnesLike(x=x), raw.ZerosLike(x=x)], X),
    exact("Range", lambda x: x[0, 0] + tf.range(3.0, 70_000.0), X),
    case("ConcatV2 Pack Unpack Split SplitV", lambda x, y: [tf.concat([x, y], -1), tf.stack([x, y], 1), tf.unstack(x, axis=-1), tf.split(x, 3, 1), tf.split(y, [1, -1, 2], 1)], X, Y),
    case("Pad PadV2", lambda x: [tf.pad(x, [[1, 0], [2, 3]]), tf.pad(x, [[0, 2], [1, 0]], constant_values=7)], X),
    exact("OneHot", lambda indices: [tf.one_hot(indices, 4), tf.one_hot(indices, 3, 5, -1, axis=1)], ints([0, -1, 2], [9, 1, 1])),
    case("Gather", lambda x, indices: raw.Gather(params=x, indices=indices), X, ints([3, 0], [0, 0])),
    case("GatherV2 UnsortedSegmentSum", lambda x, indices: [tf.gather(x, indices, axis=1), tf.gather(x, indices[0, 1]), tf.gather(x[0], indices)], CUBE, ints([2, 0], [0, 0], [1, 2])),
    exact("GatherV2", lambda x, indices: [tf.gather(x, indices, axis=axis, batch_dims=1) for axis in (1, 2)], CUBE, ints([3, 0], [0, 0], [1, 2])),
    exact("ResourceGather", lambda indices: [tf.gather(table := tf.Variable(X), indices), table.sparse_read(indices[0])], ints([3, 0], [0, 0])),
    exact("UnsortedSegmentSum", lambda x, segments: tf.math.unsorted_segment_sum(x, segments, 4), CUBE, ints([3, 0, -1, 0], [1, 1, 1, -2], [0, 3, 3, 3])),
    exact("DynamicStitch", lambda x: tf.dynamic_stitch([2, [0, 2], [[3], [1]]], [x[0], x[1:3], x[2:, None]]), X),
    case("Slice", lambda x: tf.slice(x, [1, 0, 2], [2, -1, 1]), CUBE),
    case("Slice", lambda x, begin: tf.slice(x, begin, [2, 3]), X, ints(1, 2), gradients=False),
    *(case("StridedSlice StridedSliceGrad", lambda x, index=index: x[index], CUBE) for index in SLICES),
    case("StridedSlice StridedSliceGrad", lambda x, index: x[:, index[0], index[1]], CUBE, ints(2, -1)),
    *(case("Conv2D Conv2DBackpropFilter Conv2DBackpropInput", functools.partial(tf.nn.conv2d, strides=[2, 3], padding=padding), IMAGES, normal(2, 3, 4, 5)) for padding in PADDINGS),
    exact("Conv2D", functools.partial(tf.nn.conv2d, strides=1, padding="SAME", dilations=[2, 3]), IMAGES, normal(2, 3, 4, 5)),
    exact("Conv2D", functools.partial(tf.nn.conv2d, strides=1, padding="SAME"), IMAGES, normal(3, 3, 2, 6)),
    case("Conv2DBackpropInput", lambda x, filters: tf.nn.conv2d_transpose(x, filters, [2, 14, 15, 5], 2), IMAGES, normal(3, 2, 5, 4)),
    *(case("MaxPool MaxPoolGrad", functools.partial(tf.nn.max_pool2d, ksize=[2, 3], strides=2, padding=padding), IMAGES - 5) for padding in PADDINGS),
    *(case("AvgPool AvgPoolGrad", functools.partial(tf.nn.avg_pool2d, ksize=[2, 3], strides=2, padding=padding), IMAGES) for padding in PADDINGS[:2]),
    *(case("FusedBatchNormV3 FusedBatchNormGradV3", functools.partial(batch_norm, **options), x, Y[1, :4], Y[2, :4]) for x, options in [(IMAGES, {}), (IMAGES, {"exponential_avg_factor": 0.25}), (IMAGES, {"is_training": False}), (normal(2, 4, 3, 3), {"data_format": "NCHW"})]),
    exact("ReadVariableOp AssignVariableOp AssignAddVariableOp AssignSubVariableOp ResourceScatterAdd ResourceScatterSub", assigned, X),
    *(exact(f"ResourceApply{name} NoOp", optimized(make), Y, ints(0)) for name, make in OPTIMIZER_OPS),
    *(exact(SPARSE_TWINS.get(name, f"ResourceSparseApply{name}"), optimized(make, sparse=True), Y, ints(3, 1, 3, 3)) for name, make in OPTIMIZER_OPS),
    exact("ResourceSparseApplyMomentum", lambda gradient: optimized(OPTIMIZERS["Momentum"], sparse=True)(gradient, tf.constant([3, 1, 3, 0])), Y),
    *(exact(name, named(name), np.repeat(EDGES, 4), np.tile(np.float32([0, 1]), 26)) for name in ["ReciprocalGrad", "RsqrtGrad", "SqrtGrad"]),
    exact("Mul FloorMod", lambda x: x * np.uint32(2654435761) % 1000, np.uint32([1, 2, 3, 4_000_000_000])),
    exact("Sub", lambda x: tf.cast(x - 5, tf.int32), np.uint16([1, 9])),
    exact("AssignAddVariableOp AssignVariableOp", branches, np.abs(X)),
    exact("Sin", assigns_unasked, np.abs(X)),
    exact("Sin", branches, -np.abs(X)),
]  # fmt: skip

DRAWS = {
    "RandomUniform": lambda seed: tf.random.uniform([4000], seed=3),
    "RandomStandardNormal": lambda seed: tf.random.normal([4000], seed=3),
    "StatelessRandomUniformV2 StatelessRandomGetKeyCounter": lambda seed: tf.random.stateless_uniform([4000], seed),
    "StatelessRandomNormalV2": lambda seed: tf.random.stateless_normal([4000], seed),
}

# The table of the first release, all of which must keep working.
FIRST_RELEASE = """Abs Add AddN AddV2 All Any ArgMax ArgMin AvgPool AvgPoolGrad BatchMatMul BatchMatMulV2 BatchMatMulV3
BiasAdd BiasAddGrad BroadcastTo Cast Ceil ConcatV2 Conv2D Conv2DBackpropFilter Conv2DBackpropInput Cos Cumsum DivNoNan
DynamicStitch Einsum Elu EluGrad Equal Erf Erfc Exp ExpandDims Fill Floor FloorDiv FloorMod FusedBatchNormGradV3
FusedBatchNormV3 Gather GatherV2 Greater GreaterEqual Identity IdentityN IsFinite L2Loss LeakyRelu LeakyReluGrad Less
LessEqual Log Log1p LogSoftmax LogicalAnd LogicalNot LogicalOr MatMul Max MaxPool MaxPoolGrad Maximum Mean Min Minimum Mul
MulNoNan Neg NotEqual OneHot OnesLike Pack Pad PadV2 Pow PreventGradient Prod RandomStandardNormal RandomUniform Range
RealDiv Reciprocal Relu Relu6 Relu6Grad ReluGrad Reshape ResourceGather Round Rsqrt RsqrtGrad Select SelectV2 Selu SeluGrad
Sigmoid SigmoidGrad Sign Sin Slice Snapshot Softmax SoftmaxCrossEntropyWithLogits Softplus
SparseSoftmaxCrossEntropyWithLogits Split SplitV Sqrt SqrtGrad Square SquaredDifference Squeeze
StatelessRandomGetKeyCounter StatelessRandomNormalV2 StatelessRandomUniformV2 StopGradient StridedSlice StridedSliceGrad Sub
Sum Tanh TanhGrad Tile Transpose Unpack UnsortedSegmentSum ZerosLike"""


@pytest.mark.parametrize(("ops", "function", "arrays"), CASES)
def test_an_op_gives_tensorflows_result(ops, function, arrays, monkeypatch):
    expected, got, lowered = run_both(function, arrays, monkeypatch, steps=3)
    assert set(ops) <= lowered
    for ours, theirs in zip(tf.nest.flatten(got), tf.nest.flatten(expected), strict=True):
        assert (type(ours), ours.dtype, ours.shape) == (type(theirs), theirs.dtype, theirs.shape)
        np.testing.assert_allclose(ours.astype(float), theirs.astype(float), rtol=2e-4, atol=2e-4)


@pytest.mark.parametrize("ops", DRAWS)
def test_random_numbers_have_tensorflows_distribution(ops, monkeypatch):
    def three(seed):
        return DRAWS[ops](seed), DRAWS[ops](seed + 1), tf.random.uniform([4000])

    (theirs, *_), (first, second, _), lowered = run_both(three, [ints(1, 2)], monkeypatch, steps=2)
    assert set(ops.split()) <= lowered
    assert stats.ks_2samp(first[0], theirs[0]).pvalue > 0.001
    stateless = ops.startswith("Stateless")
    assert np.array_equal(first[0], second[0]) == stateless  # from one step to the next
    assert np.array_equal(first[0], first[1]) == np.array_equal(theirs[0], theirs[1])  # from one op to its twin
    assert abs(np.corrcoef(first[0], first[2])[0, 1]) < 0.06


def test_every_lowering_has_a_case_and_none_is_lost():
    tested = {name for one in CASES for name in one.values[0]} | {name for ops in DRAWS for name in ops.split()}
    assert tested == LOWERINGS.keys() >= set(FIRST_RELEASE.split())
