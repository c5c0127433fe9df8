"""The keys that choose rows (`data_dir`, `mixture`, `data_subset`, `num_samples`, `group_by_length`), for every model.

They change which rows a model sees and nothing else, so each case is held to plain data that has the same rows.
"""

import itertools
from functools import cache

import pytest
from small_data import OPTIONS
from small_runs import ALL, CORPUS_JOBS, FIRST, JOBS, SECOND, SOURCES, Job, Lab, read_predictions

from modelzoo.errors import InputError

CLASSIFIER, TAGGER, QA, UNET = (job for job in JOBS if job.task in ("classify", "tokens", "qa", "images"))
ONE_ROW_EACH = [job for job in JOBS if job not in (TAGGER, QA)]
SWITCHES = ("data_subset", "num_samples", "group_by_length")


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    return Lab(tmp_path_factory.mktemp("lab"))


@cache
def plain_metrics(lab, job, numbers=ALL):
    return pytest.approx(lab.metrics(job, {"data_dir": lab.folder(job, numbers)}), rel=1e-4)


@cache
def plain_predictions(lab, job):
    return lab.predictions(job, {"data_dir": lab.folder(job, ALL)})


def mixture(folders, weights, **keys):
    return [{"data_dir": folder, "weight": weight} | keys for folder, weight in zip(folders, weights, strict=True)]


def halves(lab, job):
    return [lab.folder(job, FIRST), lab.folder(job, SECOND)]


def predictions_starting_in(lab, job, start, end, numbers=ALL):
    """Plain data's predictions for the examples whose first row is in this range of a folder's rows."""
    examples = lab.examples_by_row(job, numbers)
    return [plain_predictions(lab, job)[number] for number in numbers if start <= examples.index(number) < end]


def row_inside_an_example(lab, job):
    """A row near the middle that goes on with the example of the row before it, where the task has such rows."""
    examples = lab.examples_by_row(job)
    if job in ONE_ROW_EACH:
        return len(examples) // 2
    return next(row for row in range(len(examples) // 2, len(examples)) if examples[row] == examples[row - 1])


@pytest.mark.parametrize("job", JOBS, ids=str)
def test_plain_data_is_a_reference_that_can_tell_rows_apart(lab, job):
    predictions = plain_predictions(lab, job)
    assert len(predictions) == len(ALL) and predictions[:8] != predictions[8:16]
    assert all(value > 0 for value in plain_metrics(lab, job).expected.values())
    assert plain_metrics(lab, job).expected != plain_metrics(lab, job, FIRST)


# Keys that select every row once

EVERY_COMBINATION = [
    pytest.param(job, source, dict.fromkeys(switches, True), id="-".join([str(job), source, *switches]))
    for job in JOBS + CORPUS_JOBS
    for source in (SOURCES if job in JOBS else SOURCES[:2])
    for count in range(len(SWITCHES) + 1)
    for switches in itertools.combinations(SWITCHES, count)
    if switches or source != "one folder"
]


@pytest.mark.parametrize("job, source, switches", EVERY_COMBINATION)
def test_all_rows_give_plain_datas_metrics(lab, job, source, switches):
    assert lab.metrics(job, lab.all_rows(job, source, **switches)) == plain_metrics(lab, job)


@pytest.mark.parametrize("job, source, switches", EVERY_COMBINATION)
def test_all_rows_give_plain_datas_predictions(lab, job, source, switches):
    assert lab.predictions(job, lab.all_rows(job, source, **switches)) == plain_predictions(lab, job)


# Keys that select some rows


@pytest.mark.parametrize("job", ONE_ROW_EACH, ids=str)
def test_a_subset_is_evaluated_as_a_folder_of_its_rows(lab, job):
    data = {"data_dir": lab.folder(job, ALL), "data_subset": "0.25-0.75"}
    assert lab.metrics(job, data) == plain_metrics(lab, job, range(6, 18))


@pytest.mark.parametrize("job", JOBS, ids=str)
def test_a_subset_of_several_folders_is_of_their_concatenation(lab, job):
    whole, split = ({"data_dir": one, "data_subset": "0.25-0.75"} for one in (lab.folder(job, ALL), halves(lab, job)))
    assert lab.metrics(job, split) == pytest.approx(lab.metrics(job, whole), rel=1e-4)
    rows = lab.rows(job)
    assert lab.predictions(job, split) == predictions_starting_in(lab, job, rows // 4, rows * 3 // 4)


@pytest.mark.parametrize("job", JOBS, ids=str)
def test_a_subset_beside_a_mixture_is_of_each_part(lab, job):
    kept = [lab.rows(job, numbers) // 2 for numbers in (FIRST, SECOND)]
    beside = {"mixture": mixture(halves(lab, job), kept), "data_subset": "0.0-0.5"}
    inside = {"mixture": mixture(halves(lab, job), kept, data_subset="0.0-0.5")}
    assert lab.metrics(job, beside) == pytest.approx(lab.metrics(job, inside), rel=1e-4)
    if job in ONE_ROW_EACH:
        assert lab.metrics(job, beside) == plain_metrics(lab, job, (*FIRST[:4], *SECOND[:8]))
    first, second = (
        predictions_starting_in(lab, job, 0, end, part) for end, part in zip(kept, (FIRST, SECOND), strict=True)
    )
    assert lab.predictions(job, beside) == lab.predictions(job, inside) == first + second


@pytest.mark.parametrize("job", JOBS, ids=str)
def test_prediction_ignores_weights_and_shuffling_and_repeats_no_row(lab, job):
    data = {"mixture": mixture(halves(lab, job), [9, 1]), "shuffle": True}
    assert lab.predictions(job, data) == plain_predictions(lab, job)
    assert lab.predictions(job, data | {"num_samples": 1000}) == plain_predictions(lab, job)


@pytest.mark.parametrize("source", ["one folder", "two folders", "mixture of two"])
@pytest.mark.parametrize("job", JOBS, ids=str)
def test_prediction_takes_the_first_num_samples_rows_and_cuts_no_example(lab, job, source):
    rows = row_inside_an_example(lab, job)
    data = lab.all_rows(job, source) | {"num_samples": rows}
    assert lab.predictions(job, data) == predictions_starting_in(lab, job, 0, rows)


@pytest.mark.parametrize("job", JOBS, ids=str)
def test_complementary_subsets_share_the_predictions_and_cut_no_example(lab, job):
    row = row_inside_an_example(lab, job)
    edge = f"{(row + 0.25) / lab.rows(job):.4f}"
    before, after = (
        lab.predictions(job, {"data_dir": lab.folder(job, ALL), "data_subset": subset})
        for subset in (f"0.0-{edge}", f"{edge}-1.0")
    )
    assert before == predictions_starting_in(lab, job, 0, row)
    assert before + after == plain_predictions(lab, job)


# Folders that differ


def assert_same_run(lab, job, data, reference):
    found, expected = (lab.run(job, lab.params(job, keys)) for keys in (data, reference))
    assert found.losses == pytest.approx(expected.losses, rel=1e-4)
    assert found.metrics == pytest.approx(expected.metrics, rel=1e-4)
    return found, expected


@pytest.mark.parametrize("lengths", [(48, 64), (64, 48)], ids=["short first", "long first"])
@pytest.mark.parametrize("job", [job for job in JOBS if job.task not in ("digits", "images")], ids=str)
def test_folders_of_different_lengths_are_padded_to_the_longest(lab, job, lengths):
    """Every example fits in the shorter rows, so that padding is the only difference."""
    folders = [lab.folder(job, part, max_seq_length=size) for part, size in zip((FIRST, SECOND), lengths, strict=True)]
    assert_same_run(lab, job, {"data_dir": folders}, {"data_dir": lab.folder(job, ALL, max_seq_length=64)})


@pytest.mark.parametrize("longer", [FIRST, SECOND], ids=["longer first", "longer second"])
@pytest.mark.parametrize("job", [CLASSIFIER, TAGGER], ids=str)
def test_label_lists_merge_when_one_begins_with_the_other(lab, job, longer):
    labels = OPTIONS[job.task]["labels"] + ",B-extra"
    folders = [lab.folder(job, part, **({"labels": labels} if part == longer else {})) for part in (FIRST, SECOND)]
    data, reference = {"data_dir": folders}, {"data_dir": lab.folder(job, ALL, labels=labels)}
    found, expected = assert_same_run(lab, job, data, reference)
    for results, keys in ((found, data), (expected, reference)):
        lab.run(job, lab.params(job, keys), mode="predict", model_dir=results.model_dir)
    assert read_predictions(found.model_dir) == read_predictions(expected.model_dir)


BLACK, BLUE, GREEN, RED = (0, 0, 0), (0, 0, 200), (0, 200, 0), (200, 0, 0)


@pytest.mark.parametrize("source", ["data_dir", "mixture"])
@pytest.mark.parametrize("job", [CLASSIFIER, TAGGER], ids=str)
def test_folders_that_number_their_labels_differently_are_matched_by_name(lab, job, source):
    data = lab.all_rows(job, "two folders" if source == "data_dir" else "mixture of two", other_label_order=True)
    assert_same_run(lab, job, data, {"data_dir": lab.folder(job, ALL)})


@pytest.mark.parametrize("where", ["training and evaluation", "checkpoint and evaluation"])
def test_a_colour_that_the_model_has_no_class_for_is_refused(lab, where):
    first, second = (lab.folder(UNET, ALL, mask_colours=(BLACK, *others)) for others in ((GREEN, RED), (BLUE, GREEN)))
    flags = {"max_steps": 1}
    if where.startswith("checkpoint"):
        flags = {
            "mode": "eval",
            "checkpoint_path": str(lab.run(UNET, lab.params(UNET, {"data_dir": first})).checkpoint),
        }
    with pytest.raises(InputError, match="mask colour '#0000c8'"):
        lab.run(UNET, lab.params(UNET, {"data_dir": first}, {"data_dir": second}), **flags)


@pytest.mark.parametrize("where", ["data_dir", "mixture", "training and evaluation", "checkpoint and evaluation"])
@pytest.mark.parametrize("job", [CLASSIFIER, TAGGER, QA, *CORPUS_JOBS, Job("t5", "translation")], ids=str)
def test_folders_of_different_tokenizers_are_refused(lab, job, where):
    first = lab.folder(job, ALL)

    def run_with(second):
        if where == "checkpoint and evaluation":
            checkpoint = lab.run(job, lab.params(job, {"data_dir": first}), mode="train", max_steps=1).checkpoint
            return lab.run(job, lab.params(job, {"data_dir": second}), mode="eval", checkpoint_path=str(checkpoint))
        sections = {
            "data_dir": [{"data_dir": [first, second]}],
            "mixture": [{"mixture": mixture([first, second], [1, 1])}],
            "training and evaluation": [{"data_dir": first}, {"data_dir": second}],
        }
        return lab.run(job, lab.params(job, *sections[where]), max_steps=1)

    assert run_with(lab.folder(job, SECOND)).step == 1  # so it is the meanings that are refused
    with pytest.raises(InputError, match="tokenizer"):
        run_with(lab.folder(job, SECOND, swapped_tokens=True))
