"""The input workers. In most tests the chief is this process and the workers are threads, on real connections."""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

from modelzoo.errors import RunError

pytest.importorskip("tensorflow", reason="TensorFlow is not installed: pip install tensorflow-cpu")

from modelzoo.estimator import CSRunConfig, input_link, input_service
from modelzoo.estimator.framework import tf, v1

Dataset = tf.data.Dataset
needs_proc = pytest.mark.skipif(not Path("/proc/net/tcp").exists(), reason="There is no /proc/net/tcp")


@pytest.fixture(autouse=True)
def no_token(monkeypatch):
    monkeypatch.delenv("MODELZOO_TOKEN", raising=False)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def new_cluster(workers):
    return {"chief": [f"localhost:{free_port()}"], "worker": [f"localhost:{1 + index}" for index in range(workers)]}


def config_of(cluster, task_type="chief", index=0):
    return CSRunConfig().replace(cluster_spec=tf.train.ClusterSpec(cluster), task_type=task_type, task_id=index)


def in_thread(function, *arguments):
    threading.Thread(target=function, args=arguments, daemon=True).start()


@pytest.fixture(scope="module")
def distribute():
    cluster = new_cluster(workers=2)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(input_link, "_token", lambda: b"")
        for index in range(2):
            in_thread(input_service.serve_input, config_of(cluster, "worker", index))
        return input_service.from_workers(config_of(cluster))


def elements(make_dataset, transform=lambda dataset: dataset, seed=None):
    with tf.Graph().as_default() as graph:
        graph.seed = seed
        original = make_dataset()
        dataset = transform(original)
        assert dataset.element_spec == original.element_spec
        iterator = v1.data.make_initializable_iterator(dataset)
        element = iterator.get_next()
        session = v1.Session(graph=graph)
        start = [v1.tables_initializer(), v1.global_variables_initializer()]
    with session, input_service.worker_errors(), suppress(tf.errors.OutOfRangeError):
        session.run(start)
        session.run(iterator.initializer)
        while True:
            yield session.run(element)


def read(make_dataset, transform=lambda dataset: dataset, limit=200, seed=None):
    return [element for _, element in zip(range(limit), elements(make_dataset, transform, seed), strict=False)]


def write_files(*sizes):
    """Files whose lines count up from 0."""
    paths = [Path(f"part{index}.txt").resolve() for index in range(len(sizes))]
    for path, numbers in zip(paths, np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1]), strict=True):
        path.write_text("".join(f"{number}\n" for number in numbers))
    return [str(path) for path in paths]


def to_number(line):
    return tf.strings.to_number(line, tf.int64)


def double(x):
    return 2 * x


def looked_up():
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["a", "b"], [1, 2]), -1)
    return Dataset.from_tensor_slices(["a", "b", "c"]).map(table.lookup)


def nested():
    def parts(x):
        text = tf.strings.join([tf.strings.as_string(x), b"\xff\0\0"])
        return {"text": text, "pair": (tf.fill([2, 3], tf.cast(x, tf.uint8)), x > 3)}, x

    return Dataset.range(9).map(parts).batch(2, drop_remainder=True)


def sparse():
    return Dataset.range(1, 6).map(lambda x: tf.sparse.from_dense(tf.one_hot(x, 6))).shuffle(5, seed=1).batch(2)


def unordered():
    options = tf.data.Options()
    options.deterministic = False
    return Dataset.range(30).with_options(options).map(double, num_parallel_calls=4).batch(4)


PIPELINES = {
    "a bare source": lambda: Dataset.range(7),
    "fewer samples than workers": lambda: Dataset.range(1).batch(4),
    "nothing, repeated": lambda: Dataset.range(3).batch(4, drop_remainder=True).repeat(),
    "a short last batch": lambda: Dataset.range(23).map(double).batch(4),
    "drop_remainder": lambda: Dataset.range(24).batch(8, drop_remainder=True).map(double).prefetch(2),
    "maps before a shuffle": lambda: Dataset.range(11).map(tf.as_string).shuffle(8, seed=3).repeat().batch(4),
    "a repeat after the batch": lambda: Dataset.range(11).shuffle(11, seed=3).batch(4).repeat(3).map(double),
    "a repeat without a batch": lambda: Dataset.range(5).repeat(2).map(double).repeat(),
    "take and skip": lambda: Dataset.range(50).map(double).skip(3).take(21).batch(2),
    "take after the batch": lambda: Dataset.range(50).repeat().batch(2).take(5),
    "a filter": lambda: Dataset.range(20).filter(lambda x: x % 2 < 1).repeat().batch(3),
    "enumerate": lambda: Dataset.range(10, 20).enumerate().batch(3),
    "a cache": lambda: Dataset.range(9).cache().repeat(2).batch(2),
    "two batchings": lambda: Dataset.range(25).batch(2, drop_remainder=True).batch(5),
    "padding": lambda: Dataset.range(1, 8).map(tf.range).padded_batch(2),
    "a parallel batch": lambda: Dataset.range(9).map(double, num_parallel_calls=2).batch(2, num_parallel_calls=2),
    "ragged": lambda: Dataset.range(1, 8).map(tf.range).ragged_batch(2),
    "sparse": sparse,
    "nests and strings": nested,
    "a table": looked_up,
}


@pytest.mark.parametrize("name", PIPELINES)
def test_the_workers_give_the_batches_of_one_process(name, distribute, capsys):
    alone = read(PIPELINES[name], limit=20)
    assert alone or name == "nothing, repeated"
    assert repr(read(PIPELINES[name], distribute, limit=20)) == repr(alone)
    assert "runs on the chief" not in capsys.readouterr().out


def test_a_pipeline_that_may_reorder_loses_nothing(distribute):
    assert sorted(np.concatenate(read(unordered, distribute))) == list(range(0, 60, 2))


@pytest.mark.parametrize("sizes", [[15], [9, 1, 5]])
def test_each_epoch_of_a_repeat_has_every_sample_once(sizes, distribute, capsys):
    paths = write_files(*sizes)

    def make_dataset():
        lines = Dataset.list_files(paths).interleave(tf.data.TextLineDataset, cycle_length=2, num_parallel_calls=2)
        return lines.map(to_number).shuffle(6).repeat().batch(4, drop_remainder=True)

    epochs = np.concatenate(read(make_dataset, distribute, limit=30)).reshape(8, 15)
    assert (np.sort(epochs) == np.arange(15)).all()
    assert len(np.unique(epochs, axis=0)) > 1
    assert "Warning" not in capsys.readouterr().out


def test_zipped_sources_stay_aligned_under_a_shuffle_without_a_seed(distribute):
    paths = write_files(20, 1, 20)

    def make_dataset():
        return Dataset.zip(tf.data.TextLineDataset(paths), Dataset.range(41)).shuffle(41).batch(3)

    orders = []
    for _ in range(2):
        lines, numbers = map(np.concatenate, zip(*read(make_dataset, distribute), strict=True))
        assert [int(line) for line in lines] == list(numbers) and sorted(numbers) == list(range(41))
        orders.append(list(numbers))
    assert orders[0] != orders[1]


def test_a_seeded_run_repeats_but_its_workers_draw_different_numbers(distribute):
    def noise():
        return Dataset.range(8).map(lambda x: tf.random.uniform([], seed=2))

    first, second = (read(noise, distribute, seed=1) for _ in range(2))
    assert first == second and len(set(first)) == 8


def test_maps_that_every_worker_must_run_are_reported(distribute, capsys):
    assert read(lambda: Dataset.range(4).map(double).filter(lambda x: x > 2), distribute) == [4, 6]
    assert "in full as far as its FilterDataset" in capsys.readouterr().out


def with_a_variable():
    offset = v1.get_variable("offset", initializer=np.int64(0))
    return Dataset.range(4).map(lambda x: x + offset)


UNSHAREABLE = [
    ("calls Python", lambda: Dataset.from_generator(lambda: range(4), output_signature=tf.TensorSpec([], tf.int64))),
    ("calls Python", lambda: Dataset.range(4).map(lambda x: tf.py_function(lambda x: x, [x], tf.int64))),
    ("state of the chief's process", with_a_variable),
    ("caches to a file", lambda: Dataset.range(4).cache("cached")),
    ("random numbers", lambda: Dataset.range(4).filter(lambda x: tf.random.uniform([]) < 2)),
    ("random numbers", lambda: Dataset.from_tensor_slices(tf.random.shuffle(tf.range(4)))),
    ("without a seed", lambda: Dataset.range(2).flat_map(lambda x: Dataset.range(2 * x, 2 * x + 2).shuffle(2))),
]


@pytest.mark.parametrize(("reason", "make_dataset"), UNSHAREABLE)
def test_what_cannot_be_shared_runs_on_the_chief(reason, make_dataset, distribute, capsys):
    assert sorted(read(make_dataset, distribute)) == [0, 1, 2, 3]
    log = capsys.readouterr().out
    assert "Warning: The input pipeline runs on the chief" in log and reason in log


def test_a_pipeline_error_names_the_worker_and_the_next_pipeline_runs(distribute):
    with pytest.raises(RunError, match=r"(?s)failed on input worker 1 \(localhost:2\).*could not.*convert.*three"):
        read(lambda: Dataset.from_tensor_slices(["0", "1", "2", "three"]).map(to_number), distribute)
    with pytest.raises(RunError, match=r"(?s)failed on input worker 0.*absent\.txt"):
        read(lambda: tf.data.TextLineDataset("absent.txt"), distribute)
    assert read(lambda: Dataset.range(3), distribute) == [0, 1, 2]


def test_workers_blocked_on_a_full_connection_take_the_next_pipeline(distribute, monkeypatch):
    monkeypatch.setattr(input_link, "SILENCE_SECONDS", 10)
    read(lambda: Dataset.from_tensors(tf.zeros([1 << 20])).repeat(), distribute, limit=1)
    time.sleep(3 * input_service.HEARTBEAT_SECONDS)  # so that a heartbeat is blocked too
    assert read(lambda: Dataset.range(3), distribute) == [0, 1, 2]


def test_workers_that_find_different_data_are_an_error():
    def pretend(index, kinds):
        while (link := input_link.join(input_link.chief_endpoint(*cluster["chief"], []), index)) is None:
            time.sleep(0.05)
        link.receive()
        for kind in kinds:
            link.send(kind)

    cluster = new_cluster(workers=2)
    in_thread(pretend, 0, [input_link.Kind.END_OF_EPOCH])
    in_thread(pretend, 1, [input_link.Kind.ELEMENT])
    with pytest.raises(RunError, match="different amounts of data"):
        read(lambda: Dataset.range(3), input_service.from_workers(config_of(cluster)))


@pytest.mark.parametrize("policy", [0, 1, 2], ids=["warn", "ignore", "fail"])
def test_the_position_cannot_be_saved(policy, distribute):
    with tf.Graph().as_default(), v1.Session() as session:
        iterator = v1.data.make_initializable_iterator(distribute(Dataset.range(100)))
        save = tf.raw_ops.SerializeIterator(resource_handle=iterator._iterator_resource, external_state_policy=policy)
        session.run(iterator.initializer)
        session.run(iterator.get_next())
        with pytest.raises((tf.errors.UnimplementedError, tf.errors.FailedPreconditionError)):
            session.run(save.op)


def listening(pid):
    """The (address, port) pairs on which a process listens for TCP."""
    descriptors = set()
    for path in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(OSError):
            descriptors.add(os.readlink(path))
    found = set()
    for table, family in (("tcp", socket.AF_INET), ("tcp6", socket.AF_INET6)):
        path = Path(f"/proc/{pid}/net/{table}")
        for row in path.read_text().splitlines()[1:] if path.exists() else []:
            _, local, _, state, *_, inode = row.split()[:10]
            if state == "0A" and f"socket:[{inode}]" in descriptors:
                address, port = local.split(":")
                words = np.frombuffer(bytes.fromhex(address), ">u4").astype("=u4")  # printed in the host's byte order
                found.add((socket.inet_ntop(family, words.tobytes()), int(port, 16)))
    return found


@pytest.fixture
def network_ip():
    """An address of this machine that is not loopback."""
    with suppress(OSError):
        for ip in subprocess.run(["hostname", "-I"], capture_output=True, text=True).stdout.split():
            return ip
    pytest.skip("This machine has only loopback")


@pytest.fixture
def names(monkeypatch):
    """A table of host names that stands in for DNS. A name that is not in it is of another node."""
    table, resolve = {}, socket.getaddrinfo

    def from_table(host, *arguments, **options):
        return resolve(table.get(host, host), *arguments, **options | {"flags": socket.AI_NUMERICHOST})

    monkeypatch.setattr(socket, "getaddrinfo", from_table)
    return table


def opened_by_lobby(chief_host, worker_hosts):
    port, before = free_port(), listening(os.getpid())
    input_link.Lobby(f"{chief_host}:{port}", [f"{host}:1" for host in worker_hosts])
    return {address for address, _ in listening(os.getpid()) - before}


@needs_proc
@pytest.mark.parametrize("hosts", [("node1", "node1"), ("node1", "alias", "127.0.0.1"), ("unknown", "unknown")])
def test_one_host_stays_on_loopback_under_any_name(hosts, names, network_ip, capsys):
    names.update(node1=network_ip, alias=network_ip)
    assert opened_by_lobby(hosts[0], hosts[1:]) == {"127.0.0.1"}
    assert input_link.chief_endpoint(f"{hosts[0]}:5", [f"{host}:1" for host in hosts[1:]]) == ("127.0.0.1", 5)
    assert not capsys.readouterr().out


@needs_proc
@pytest.mark.parametrize(("token", "said"), [("", "not authenticated"), ("sésame", "authenticated by MODELZOO_TOKEN")])
def test_several_nodes_open_one_address_and_say_so(token, said, names, network_ip, monkeypatch, capsys):
    monkeypatch.setenv("MODELZOO_TOKEN", token)
    names.update(node1=network_ip)
    assert opened_by_lobby("node1", ["node1", "node2"]) == {network_ip}
    log = capsys.readouterr().out
    assert "Warning: The job spans nodes" in log and network_ip in log and said in log


@pytest.mark.parametrize("ip", ["127.0.1.1", "0.0.0.0"])
def test_several_nodes_need_an_address_that_they_can_reach(ip, names):
    names.update(node1=ip)
    with pytest.raises(RunError, match="node1 is not an address of its own"):
        input_link.Lobby(f"node1:{free_port()}", ["node2:1"])


def test_a_busy_port_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(RunError, match="another port_base"):
        input_link.Lobby(f"localhost:{taken.getsockname()[1]}", ["localhost:1"])


def test_stray_and_silent_connections_hold_up_nobody():
    endpoint = ("127.0.0.1", free_port())
    lobby = input_link.Lobby(f"localhost:{endpoint[1]}", ["localhost:1"])
    socket.create_connection(endpoint).close()
    with socket.create_connection(endpoint), socket.create_connection(endpoint) as stray:
        stray.sendall(b"GET / HTTP/1.1\r\n\r\n")
        assert input_link.join(endpoint, 7) and input_link.join(endpoint, 0)
        lobby.wait(seconds=5)


@pytest.mark.parametrize(("chiefs", "workers"), [(b"right", b"wrong"), (b"right", b""), (b"", b"right")])
def test_a_wrong_token_is_an_error_on_both_sides(chiefs, workers, monkeypatch):
    monkeypatch.setattr(
        input_link, "_token", lambda: workers if threading.current_thread() is threading.main_thread() else chiefs
    )
    cluster = new_cluster(workers=1)
    lobby = input_link.Lobby(*cluster["chief"], cluster["worker"])
    with pytest.raises(RunError, match="has a different MODELZOO_TOKEN"):
        input_service.serve_input(config_of(cluster, "worker"))
    with pytest.raises(RunError, match=r"localhost:1\. Set the same MODELZOO_TOKEN"):
        lobby.wait(seconds=0.5)


@pytest.fixture
def start():
    """Start Python on a script. The process is killed when the test ends."""
    tasks = []

    def start_task(script, *arguments, **variables):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        tasks.append(subprocess.Popen([sys.executable, "-c", script, *arguments], env=os.environ | variables, **pipes))
        return tasks[-1]

    yield start_task
    for task in tasks:
        task.kill()
        task.wait()


WORKER = "from modelzoo.estimator import CSRunConfig, input_service; input_service.serve_input(CSRunConfig())"


def test_a_frozen_or_dead_worker_is_an_error_and_a_slow_one_is_not(start, monkeypatch):
    monkeypatch.setattr(input_link, "SILENCE_SECONDS", 2)
    cluster = new_cluster(workers=1)
    worker = start(WORKER, TF_CONFIG=json.dumps({"cluster": cluster, "task": {"type": "worker", "index": 0}}))
    distribute = input_service.from_workers(config_of(cluster))

    def slow():
        variant = tf.data.experimental.to_variant(Dataset.range(1))
        sleeping = tf.raw_ops.SleepDataset(
            input_dataset=variant, sleep_microseconds=3_000_000, output_types=[tf.int64], output_shapes=[[]]
        )
        return tf.data.experimental.from_variant(sleeping, tf.TensorSpec([], tf.int64))

    assert read(slow, distribute) == [0]
    for interruption, problem in ((signal.SIGSTOP, "was silent for 2 seconds"), (signal.SIGKILL, "was cut")):
        batches = elements(lambda: Dataset.range(10).repeat().batch(10_000), distribute)
        next(batches)
        worker.send_signal(interruption)
        with pytest.raises(RunError, match=rf"input worker 0 \(localhost:1\) {problem}"):
            for _ in batches:
                pass
        worker.send_signal(signal.SIGCONT)


COUNTING = """
import sys
from modelzoo.estimator import *
from modelzoo.estimator.framework import tf, v1

def model_fn(features, mode):
    seen = v1.get_variable("seen", [600], initializer=v1.zeros_initializer(), trainable=False)
    step = tf.group(seen.scatter_add(tf.IndexedSlices(tf.ones(8), features)), v1.train.get_global_step().assign_add(1))
    return EstimatorSpec(mode, loss=tf.constant(0.0), train_op=step)

def one_epoch():
    return tf.data.Dataset.range(600).shuffle(600).batch(8, drop_remainder=True)

config = CSRunConfig().replace(cluster_spec=CSSlurmClusterResolver(port_base=int(sys.argv[1])).cluster_spec())
estimator = CerebrasEstimator(model_fn, "out", config=config, use_cs=False)
estimator.train(lambda: one_epoch().repeat(), steps=75)
estimator.train(one_epoch)
estimator.train(lambda: one_epoch().repeat(), steps=75)
if config.is_chief:
    input("Trained\\n")
"""


@needs_proc
def test_a_slurm_job_on_one_node_sees_each_sample_once_an_epoch_and_stays_on_loopback(start):
    port = free_port()
    slurm = {"SLURM_STEP_NODELIST": socket.gethostname(), "SLURM_STEP_TASKS_PER_NODE": "3", "SLURM_STEP_NUM_TASKS": "3"}
    tasks = [start(COUNTING, str(port), SLURM_PROCID=str(rank), MODELZOO_TOKEN="sésame", **slurm) for rank in range(3)]
    log = "".join(iter(lambda: tasks[0].stdout.readline() or "Trained\n", "Trained\n"))
    assert "2 input workers have joined" in log, log
    warnings = [line for line in log.splitlines() if "Warning" in line]
    assert warnings and all(line.endswith("The run has input workers.") for line in warnings), log
    assert [listening(task.pid) for task in tasks] == [{("127.0.0.1", port)}, set(), set()]

    outputs = [task.communicate("\n", timeout=60)[0] for task in tasks]
    assert [task.returncode for task in tasks] == [0, 0, 0], [log, *outputs]
    assert all("Preparing input" in output for output in outputs[1:])
    assert Counter(tf.train.load_variable("out", "seen").tolist()) == {3: 600}
