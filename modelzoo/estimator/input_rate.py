"""How fast a `tf.data` pipeline is, for `modelzoo analyze-input`."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from modelzoo.estimator.building import new_graph
from modelzoo.estimator.framework import tf, v1


def samples_per_sec(make_dataset: Callable[[], Any], workers: int, seconds: float) -> float:
    """A worker is a copy of the pipeline with one thread. With none, the pipeline runs as the chief would run it."""
    options = tf.data.Options()
    options.threading.private_threadpool_size = min(workers, 1)
    with new_graph(None):
        iterators = [
            v1.data.make_initializable_iterator(make_dataset().with_options(options)) for _ in range(workers or 1)
        ]
        # The tensor itself is fetched: for its shape alone, TensorFlow would not read the batch at all.
        batches = [next(leaf for leaf in tf.nest.flatten(one.get_next()) if leaf is not None) for one in iterators]
        with v1.Session(
            config=v1.ConfigProto(inter_op_parallelism_threads=len(batches) + 1, use_per_session_threads=True)
        ) as session:
            session.run(v1.tables_initializer())
            session.run([iterator.initializer for iterator in iterators])
            session.run(batches)  # fills any shuffle buffer

            def drain(fetch: Any) -> float:
                began, seen = time.perf_counter(), 0
                while (spent := time.perf_counter() - began) < seconds:
                    seen += len(np.atleast_1d(session.run(fetch)))
                return seen / spent

            with ThreadPoolExecutor(len(batches)) as pool:
                return sum(pool.map(drain, batches))
