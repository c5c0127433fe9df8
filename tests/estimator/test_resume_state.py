"""A resumed run goes on from its place in the data, or says that it cannot."""

from pathlib import Path

import numpy as np
import pytest

from modelzoo.common.trainer import Results
from modelzoo.errors import InputError

pytest.importorskip("tensorflow", reason="TensorFlow is not installed: pip install tensorflow-cpu")

from modelzoo.estimator import CerebrasEstimator, CSRunConfig, EstimatorSpec
from modelzoo.estimator.framework import tf, v1

Dataset = tf.data.Dataset


def echo(features, mode):
    """The loss is the sample."""
    return EstimatorSpec(mode, loss=tf.cast(features, tf.float32), train_op=v1.train.get_global_step().assign_add(1))


def seen(input_fn, folder="out", steps=None, use_cs=False, **options):
    config = CSRunConfig(log_step_count_steps=1, **options)
    CerebrasEstimator(echo, folder, config=config, use_cs=use_cs).train(input_fn, steps=steps)
    return Results(Path(folder)).losses


def from_files():
    for part in range(3):
        Path(f"part{part}.txt").write_text("".join(f"{4 * part + row}\n" for row in range(4)))
    lines = Dataset.list_files("part*.txt").interleave(tf.data.TextLineDataset, num_parallel_calls=2)
    return lines.map(tf.strings.to_number).repeat()


def through_python():
    return Dataset.range(12).map(lambda x: tf.reshape(tf.numpy_function(np.copy, [x], tf.int64), ())).repeat()


def through_a_table():
    pairs = tf.lookup.KeyValueTensorInitializer(np.arange(12), np.arange(12)[::-1])
    return Dataset.range(12).map(tf.lookup.StaticHashTable(pairs, -1).lookup).repeat()


def shuffled():
    return Dataset.range(12).cache().shuffle(12).repeat().prefetch(3)


@pytest.mark.parametrize("use_cs", [False, True])
@pytest.mark.parametrize("input_fn", [shuffled, from_files, through_python, through_a_table])
def test_an_epoch_in_three_runs_has_each_sample_once(input_fn, use_cs):
    for steps in (5, 1, 6):
        samples = seen(input_fn, steps=steps, use_cs=use_cs)
    assert sorted(samples) == list(range(12))


def generated():
    return Dataset.from_generator(lambda: range(9), output_signature=tf.TensorSpec((), tf.int32))


def test_a_generator_starts_again_and_says_so(capsys):
    seen(generated, steps=2)
    assert "".join(capsys.readouterr()).count("cannot save this run's place") == 1
    assert seen(generated, steps=2) == [0, 1, 0, 1]
    assert "starts from its beginning, because tf.data could not save" in "".join(capsys.readouterr())


def test_other_data_starts_from_its_beginning(capsys):
    seen(lambda: Dataset.from_tensor_slices([1, 2, 3, 4]), steps=2)
    assert seen(lambda: Dataset.from_tensor_slices([5, 6, 7, 8]), steps=2) == [1, 2, 5, 6]
    assert seen(generated, steps=2) == [1, 2, 5, 6, 0, 1]
    assert "input_fn gives other data" in "".join(capsys.readouterr())


def test_data_that_has_ended_gives_another_epoch():
    for steps in (None, 3, 2, None):
        samples = seen(lambda: Dataset.range(3), steps=steps)
    assert samples == [0, 1, 2] * 3


def test_a_call_takes_its_steps_though_the_pass_that_it_resumes_ends(capsys):
    seen(lambda: Dataset.range(5), steps=4)
    assert seen(lambda: Dataset.range(5), steps=4) == [0, 1, 2, 3, 4, 0, 1, 2]
    assert "input ended" not in "".join(capsys.readouterr())
    assert seen(lambda: Dataset.range(5), steps=9)[8:] == [3, 4, 0, 1, 2, 3, 4]
    assert "The input ended at step 15, before step 17." in "".join(capsys.readouterr())


def test_a_mistaken_launch_does_not_lose_the_place():
    def lines(name):
        return lambda: tf.data.TextLineDataset(name).map(tf.strings.to_number)

    Path("data.txt").write_text("0\n1\n2\n3\n")
    seen(lines("data.txt"), steps=2)
    with pytest.raises(tf.errors.NotFoundError):
        seen(lines("dtaa.txt"), steps=2)
    assert seen(lines("data.txt"), steps=2) == [0, 1, 2, 3]


def test_the_files_go_with_their_checkpoints():
    seen(shuffled, steps=5, save_checkpoints_steps=1, keep_checkpoint_max=2)
    assert {path.name.split(".")[1] for path in Path("out/resume").iterdir()} == {"ckpt-4", "ckpt-5"}


@pytest.mark.parametrize("part", ["json", "input.index", "input.data-00000-of-00001"])
def test_damage_is_refused_with_advice_that_works(part, capsys):
    seen(lambda: Dataset.range(9), steps=2)
    path = Path(f"out/resume/model.ckpt-2.{part}")
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(InputError, match=r"out/resume/model.ckpt-2.json.*Delete that file"):
        seen(lambda: Dataset.range(9), steps=2)
    Path("out/resume/model.ckpt-2.json").unlink()
    assert seen(lambda: Dataset.range(9), steps=2) == [0, 1, 0, 1]
    assert "starts from its beginning" in "".join(capsys.readouterr())
