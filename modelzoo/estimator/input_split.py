"""Sharing a `tf.data` pipeline among workers, so that together they give the batches that one process would.

Every worker runs the *head* of the pipeline in full, with the same seeds: it reads, shuffles and repeats.
Of n workers, each then keeps the samples of every n-th batch, and maps and batches only those:

    written    read -> map -> shuffle -> repeat -> batch -> map
    a worker   read -> shuffle -> repeat -> [keep every n-th batch's samples] -> map -> batch -> map

The chief takes a batch from each worker in turn. No sample is lost or favoured, whatever the sizes of the files.
The cost is that the head is not shared, and it extends to the last step, such as `filter`, that a map cannot be moved past.
"""

import itertools
import secrets
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from modelzoo.console import log
from modelzoo.estimator.framework import tf, v1

# The names by which a worker runs the graph that `worker_graph` returns.
WORKER_INDEX = "input_worker/index:0"
INIT_TABLES = "input_worker/init_tables"
INIT_ITERATOR = "input_worker/init_iterator"
NEXT_ELEMENT = "input_worker/next_element:0"  # an encoded element, or an empty string at the end of an epoch

_MAPS = {"MapDataset", "ParallelMapDataset", "ParallelMapDatasetV2", "ParseExampleDatasetV2"}
_ONE_TO_ONE = _MAPS | {"PrefetchDataset", "OptionsDataset"}
# These choose and order elements without looking at them, so they give the same result before a map as after it.
_ORDERING = {
    *("ShuffleDataset", "ShuffleDatasetV3", "ShuffleAndRepeatDataset", "RepeatDataset"),
    *("TakeDataset", "SkipDataset", "ShardDataset", "AssertCardinalityDataset"),
}
BATCH_SIZE_INPUT = {
    "BatchDatasetV2": 1,
    "PaddedBatchDatasetV2": 1,
    "ParallelBatchDataset": 1,
    "MapAndBatchDataset": -3,
}

_CALLS_PYTHON = {"PyFunc", "PyFuncStateless", "EagerPyFunc"}
_TIED_TO_ONE_PROCESS = ("Placeholder", "PlaceholderV2", "SnapshotDatasetV2", "DataServiceDatasetV4")
# TensorFlow marks these as stateful, but they do the same in any process.
_REPEATABLE = {
    *("Assert", "PrintV2", "ReadFile", "DummySeedGenerator", "DummyMemoryCache"),
    *("If", "Case", "While", "StatefulPartitionedCall"),
    *("HashTableV2", "LookupTableFindV2", "LookupTableSizeV2"),
}


class CannotShare(Exception):
    """The pipeline has to run in one process. The message completes "because ..."."""


@dataclass
class _Split:
    """A pipeline's steps, as `NodeDef`s, in the order in which a worker runs them."""

    head: Any  # the last step that stays where it was written
    ordering: list[Any]  # the steps that are moved ahead of the maps
    shared: list[Any]  # the steps that a worker runs on its own share
    repeat: Any  # a repeat that follows the batching, or None


class _Pipeline:
    """A copy of the part of a graph that makes a dataset, with the initializers of the tables that it uses."""

    def __init__(self, output: Any) -> None:
        self._graph = output.graph
        whole = self._graph.as_graph_def()
        self._nodes = {node.name: node for node in whole.node}
        self._functions = {function.signature.name: function for function in whole.library.function}

        used = {node.name for node in self.upstream(self._nodes[output.op.name])}
        tables = {name for name in used if self._nodes[name].op == "HashTableV2"}
        self.table_initializers = [
            node.name
            for node in whole.node
            if node.op.startswith(("InitializeTable", "LookupTableImport")) and node.input[0] in tables
        ]
        self.graph_def = v1.graph_util.extract_sub_graph(whole, [output.op.name, *self.table_initializers])
        self._nodes = {node.name: node for node in self.graph_def.node}
        self._functions = {function.signature.name: function for function in self.graph_def.library.function}
        self.output = self._nodes[output.op.name]

    def input_of(self, node: Any, position: int = 0) -> Any:
        return self._nodes[node.input[position].lstrip("^").partition(":")[0]]

    def upstream(self, last: Any) -> list[Any]:
        """`last` and all that it is computed from, leaving out the bodies of functions."""
        found = {}
        pending = [last]
        while pending:
            node = pending.pop()
            if node.name not in found:
                found[node.name] = node
                pending += [self.input_of(node, position) for position in range(len(node.input))]
        return list(found.values())

    def bodies(self, nodes: Iterable[Any]) -> Iterator[Any]:
        """The bodies of the functions that `nodes` call, at any depth."""
        for node in nodes:
            names = [function.name for attr in node.attr.values() for function in (attr.func, *attr.list.func)]
            for name in self._functions.keys() & {node.op, *names}:
                body = self._functions[name].node_def
                yield body
                yield from self.bodies(body)

    def with_bodies(self, nodes: Sequence[Any]) -> list[Any]:
        return [*nodes, *itertools.chain.from_iterable(self.bodies(nodes))]

    def signature(self, node: Any) -> Any:
        function = self._functions.get(node.op)
        return function.signature if function else self._graph.op_def_for_type(node.op)

    def unset_seeds(self, nodes: Sequence[Any]) -> Iterator[Any]:
        """The constants that tell a dataset, such as a shuffle, to choose its own seed. `nodes` is a graph or a body."""
        by_name = {node.name: node for node in nodes}
        for node in nodes:
            inputs = [argument.name for argument in self.signature(node).input_arg]
            if "Dataset" in node.op and "seed2" in inputs:
                seed = by_name.get(node.input[inputs.index("seed2")].partition(":")[0])
                if seed is not None and _constant(seed) == 0:
                    yield seed


def _is_random(node: Any) -> bool:
    """Whether this is an op such as `tf.random.uniform`, which draws from a generator of its own."""
    return "seed2" in node.attr


def _constant(node: Any) -> Any:
    return tf.make_ndarray(node.attr["value"].tensor).tolist() if node.op == "Const" else None


def _split(pipeline: _Pipeline) -> _Split:
    """Walk back from the output, for as long as a worker can skip the work on other workers' samples."""
    node = pipeline.output
    shared, ordering, repeat = [], [], None
    while node.op in _ONE_TO_ONE or (node.op == "RepeatDataset" and repeat is None):
        if node.op == "RepeatDataset":
            repeat = node
        else:
            shared.append(node)
        node = pipeline.input_of(node)

    if node.op in BATCH_SIZE_INPUT:
        shared.append(node)
        node = pipeline.input_of(node)
    elif repeat is not None:
        ordering.append(repeat)
        repeat = None

    while node.op in _ONE_TO_ONE or node.op in _ORDERING:
        (ordering if node.op in _ORDERING else shared).append(node)
        node = pipeline.input_of(node)
    return _Split(node, ordering[::-1], shared[::-1], repeat)


def _check_portable(pipeline: _Pipeline) -> None:
    """Raise `CannotShare` if the pipeline needs something that only the chief's process has."""
    outer = pipeline.graph_def.node
    nodes = pipeline.with_bodies(outer)
    if any(node.op in _CALLS_PYTHON for node in nodes):
        raise CannotShare("it calls Python, through from_generator, py_function or numpy_function")
    for node in outer:
        if node.op.startswith("CacheDataset") and _constant(pipeline.input_of(node, 1)) != b"":
            raise CannotShare("it caches to a file, which only one process can write")
    for node in nodes:
        harmless = node.op in _REPEATABLE or "Dataset" in node.op or _is_random(node)
        stateful = pipeline.signature(node).is_stateful and node.name not in pipeline.table_initializers
        if node.op in _TIED_TO_ONE_PROCESS or (stateful and not harmless):
            raise CannotShare(f"its {node.op} op ({node.name}) depends on the state of the chief's process")


def _make_heads_agree(pipeline: _Pipeline, split: _Split) -> None:
    """Make the head give the same samples in the same order on every worker, or raise `CannotShare`."""
    outer = pipeline.graph_def.node
    head = pipeline.upstream(split.head)
    for node in [*outer, *pipeline.with_bodies(head)]:
        if _is_random(node):
            raise CannotShare(
                f"the workers would disagree on its random numbers ({node.op}). "
                "Draw them in a map that comes after any filter, zip, cache or interleave"
            )

    # A seed chosen here would give such a shuffle the same order for every file and epoch.
    if any(list(pipeline.unset_seeds(body)) for body in pipeline.bodies(head)):
        raise CannotShare("it shuffles without a seed inside a function. Give that shuffle a seed, or move it out")
    for seed in pipeline.unset_seeds(outer):
        seed.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(1 + secrets.randbits(62), tf.int64))

    for node in pipeline.with_bodies(outer):
        if "deterministic" in node.attr:
            node.attr["deterministic"].s = b"true"
        if "sloppy" in node.attr:
            node.attr["sloppy"].b = False


def _warn_of_repeated_maps(pipeline: _Pipeline, split: _Split) -> None:
    head = pipeline.upstream(split.head)
    if any(node.op in _MAPS for node in pipeline.with_bodies(head)):
        log.warning(
            "Every input worker runs the pipeline in full as far as its %s, and they share only the maps after that. "
            "If the input is slow, put the costly maps later.",
            split.head.op,
        )


def _flat_spec(node: Any) -> tuple[Any, ...]:
    """The tensors of a dataset's element, as the runtime sees them: without nests, and a ragged tensor as one."""
    for name in ("output_types", "Toutput_types"):
        if name in node.attr:
            shapes, dtypes = node.attr["output_shapes"].list.shape, node.attr[name].list.type
            return tuple(tf.TensorSpec(shape, dtype) for shape, dtype in zip(shapes, dtypes, strict=True))
    raise CannotShare(f"its {node.op} op ({node.name}) does not declare the types of its elements")


def _apply(step: Any, variant: Any, **new_attrs: Any) -> Any:
    """A copy of `step` that reads the dataset `variant`."""
    other_inputs = variant.graph.get_operation_by_name(step.name).inputs[1:]
    return variant.graph.create_op(step.op, [variant, *other_inputs], attrs=dict(step.attr) | new_attrs).outputs[0]


def _one_share(split: _Split, index: Any, workers: int) -> Any:
    """Build the dataset of worker `index`, in a graph into which the pipeline has been imported."""

    def op_of(node: Any) -> Any:
        return index.graph.get_operation_by_name(node.name)

    spec = _flat_spec(split.head)
    unmapped = {"output_types": v1.AttrValue(), "output_shapes": v1.AttrValue()}
    unmapped["output_types"].list.type.extend(part.dtype.as_datatype_enum for part in spec)
    unmapped["output_shapes"].list.shape.extend(part.shape.as_proto() for part in spec)
    variant = op_of(split.head).outputs[0]
    for step in split.ordering:
        variant = _apply(step, variant, **unmapped)

    samples = tf.data.experimental.from_variant(variant, spec)
    batching = next((step for step in split.shared if step.op in BATCH_SIZE_INPUT), None)
    if batching is None:
        samples = samples.shard(workers, index)
    else:
        # Whole batches are dealt out, so only the last is short, and drop_remainder drops no more than it would alone.
        size = op_of(batching).inputs[BATCH_SIZE_INPUT[batching.op]]
        windows = samples.skip(index * size).window(size, shift=workers * size)
        samples = windows.flat_map(lambda *columns: tf.data.Dataset.zip(columns))

    variant = tf.data.experimental.to_variant(samples)
    for step in split.shared:
        variant = _apply(step, variant)
    elements = tf.data.experimental.from_variant(variant, _flat_spec(split.shared[-1]) if split.shared else spec)

    # An epoch's batches may not divide evenly among the workers, so the chief is told where each epoch ends.
    epoch = elements.map(_encode).concatenate(tf.data.Dataset.from_tensors(b""))
    return epoch if split.repeat is None else epoch.repeat(op_of(split.repeat).inputs[1])


def _encode(*tensors: Any) -> Any:
    return tf.io.serialize_tensor(tf.stack([tf.io.serialize_tensor(tensor) for tensor in tensors]))


def decode(encoded: Any, like: Any) -> Any:
    """Turn a dataset of the workers' encoded elements into one with the `element_spec` of the dataset `like`."""
    dtypes = [part.dtype for part in _flat_spec(tf.data.experimental.to_variant(like).op.node_def)]

    def parse(element: Any) -> tuple[Any, ...]:
        parts = tf.io.parse_tensor(element, tf.string)
        return tuple(tf.io.parse_tensor(parts[position], dtype) for position, dtype in enumerate(dtypes))

    return tf.data.experimental.from_variant(tf.data.experimental.to_variant(encoded.map(parse)), like.element_spec)


def worker_graph(dataset: Any, workers: int) -> bytes:
    """The serialized `GraphDef` that each worker runs for its share of `dataset`. Raises `CannotShare`."""
    pipeline = _Pipeline(tf.data.experimental.to_variant(dataset))
    split = _split(pipeline)
    _check_portable(pipeline)
    _make_heads_agree(pipeline, split)

    with tf.Graph().as_default() as graph:
        tf.import_graph_def(pipeline.graph_def, name="")
        with tf.name_scope("input_worker"):
            index = v1.placeholder(tf.int64, [], name="index")
            iterator = v1.data.make_initializable_iterator(_one_share(split, index, workers))
            tf.group([graph.get_operation_by_name(name) for name in pipeline.table_initializers], name="init_tables")
            tf.group(iterator.initializer, name="init_iterator")
            tf.identity(iterator.get_next(), name="next_element")
    _warn_of_repeated_maps(pipeline, split)
    return graph.as_graph_def().SerializeToString()


def import_worker_graph(serialized: bytes, index: int) -> None:
    """On worker `index`: add what `worker_graph` returned to the default graph."""
    graph_def = v1.GraphDef.FromString(serialized)
    # With one seed, all workers would draw the same numbers, and augment consecutive batches alike.
    for function in graph_def.library.function:
        for node in function.node_def:
            if _is_random(node) and (node.attr["seed"].i or node.attr["seed2"].i):
                node.attr["seed2"].i ^= index << 32
    tf.import_graph_def(graph_def, name="")
