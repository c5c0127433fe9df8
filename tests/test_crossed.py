"""Features crossed in pairs: every two values of different axes meet in some run, which must agree with a plain one.

To cover a new feature, add a value or an axis to `AXES`, say in `configure` what it sets, and list in `IMPOSSIBLE` what
it cannot meet. The plain run has the first value of every axis but the model, LoRA, sparsity and Muon.
"""

import itertools
import math
from dataclasses import replace
from functools import cache

import pytest
import torch
from allpairspy import AllPairs
from helpers import serving
from small_runs import JOBS, SOURCES, Lab

from modelzoo.errors import RunError
from modelzoo.models.loading import open_model
from modelzoo.models.merging import merged

AXES = {
    "job": JOBS,
    "source": SOURCES,
    "device": ["CPU", "CSX", "disk store", "cs_ip"],
    "accumulation": ["none", "grad_accum_steps", "micro-batches", "a small host"],
    "data_subset": [False, True],
    "num_samples": [False, True],
    "group_by_length": [False, True],
    "precision": ["float32", "cbfloat16"],
    "resumed": [False, True],
    "from_hugging_face": [False, True],
    "other_label_order": [False, True],
    "packed": [False, True],
    "lora": [False, True],
    "sparsity": [False, True],
    "muon": [False, True],
}
IMPOSSIBLE = [
    {"precision": "cbfloat16", "device": "CPU"},  # only the emulator has the format
    *({"group_by_length": True, "device": device} for device in AXES["device"][1:]),  # a graph has one shape
    *({"accumulation": "a small host", "device": device} for device in ("CPU", "cs_ip")),  # it is this process's memory
    *({"from_hugging_face": True, "job": job} for job in JOBS if job.model in ("fc_mnist", "unet")),
    *({"other_label_order": True, "job": job} for job in JOBS if job.task not in ("classify", "tokens")),
    *({"packed": True, "job": job} for job in JOBS if job.task != "finetune"),
]
STEPS, CUT = 4, 2
LOSS_TOLERANCE = {"float32": 1e-4, "cbfloat16": 0.02}
WEIGHT_TOLERANCE = {"float32": 1e-3, "cbfloat16": 0.1}  # as a share of how far the plain run moves the weights


def is_possible(values):
    """`values` may be only the first few of a row."""
    row = dict(zip(AXES, values, strict=False))
    return not any(pair.items() <= row.items() for pair in IMPOSSIBLE)


def pairs_in(values):
    return set(itertools.combinations(zip(AXES, values, strict=True), 2))


def completed(chosen, values=()):
    """The first possible row that has the `chosen` values of some axes, or None."""
    if len(values) == len(AXES):
        return values
    axis = list(AXES)[len(values)]
    for value in [chosen[axis]] if axis in chosen else AXES[axis]:
        partial = dict(zip(AXES, (*values, value), strict=False)) | chosen
        if not any(pair.items() <= partial.items() for pair in IMPOSSIBLE) and (
            row := completed(chosen, (*values, value))
        ):
            return row
    return None


def all_pairs():
    """allpairspy may stop early when it has a filter, so add rows until every possible pair is in one."""
    rows = [tuple(values) for values in AllPairs(list(AXES.values()), filter_func=is_possible)]
    settings = [(axis, value) for axis, values in AXES.items() for value in values]
    pairs = [pair for pair in itertools.combinations(settings, 2) if pair[0][0] != pair[1][0]]
    covered = set().union(*map(pairs_in, rows))
    while missing := [pair for pair in pairs if pair not in covered and completed(dict(pair))]:
        chosen = {}
        for pair in map(dict, missing):
            agrees = all(chosen.get(axis, value) == value for axis, value in pair.items())
            if agrees and completed(chosen | pair):
                chosen |= pair
        rows.append(completed(chosen))
        covered |= pairs_in(rows[-1])
    return [dict(zip(AXES, values, strict=True)) for values in rows]


def name_of(row):
    return "-".join(
        axis if value is True else str(value) for axis, value in row.items() if value not in (False, "none")
    )


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    return Lab(tmp_path_factory.mktemp("lab"))


@pytest.fixture(scope="module")
def address():
    with serving() as (_, address):
        yield address


def configure(lab, row, batch_size, address=None):
    job = row["job"]
    data = replace(job, packed=row["packed"])
    switches = {key: row[key] for key in ("data_subset", "num_samples", "group_by_length", "other_label_order")}
    params = lab.params(job, lab.all_rows(data, row["source"], **switches))
    if row["packed"]:  # each step takes all the rows, however few and uneven they are
        batch_size = lab.rows_in(data, row["source"])
        params["train_input"]["drop_last"] = False
    if row["lora"]:
        params["model"]["lora_params"] = {"r": 2, "alpha": 4} | (
            {"target_modules": ["Conv2d"]} if job.model == "unet" else {}
        )
    if row["sparsity"]:  # it grows at random and drops nothing, so that rounding cannot tip a weight in or out
        params["sparsity"] = {
            "algorithm": "set",
            "sparsity": [0.1, 0.05],
            "drop_fraction": 0,
            "update": {"steps": [0, 3]},
        }
    if row["muon"]:  # with an `eps` at which AdamW's part does not magnify rounding
        params["optimizer"] = {"optimizer_type": "Muon", "learning_rate": 0.01, "eps": 0.1, "ns_steps": 2}
    params["train_input"]["batch_size"] = batch_size
    start = lab.exported(job) if row["from_hugging_face"] else lab.trained(job)
    params["runconfig"] |= {"checkpoint_path": start, "load_checkpoint_states": "model", "max_steps": STEPS}
    params["runconfig"] |= {
        "CPU": {},
        "CSX": {"target_device": "CSX"},
        "disk store": {"target_device": "CSX", "weight_store": str(lab.new_path())},
        "cs_ip": {"target_device": "CSX", "cs_ip": address},
    }[row["device"]]
    if row["accumulation"] == "grad_accum_steps":
        params["optimizer"]["grad_accum_steps"] = 2
        params["train_input"]["batch_size"] = math.ceil(batch_size / 2)
    if row["accumulation"] == "micro-batches":
        params["train_input"]["micro_batch_size"] = params["eval_input"]["micro_batch_size"] = 3
    if row["precision"] != "float32":
        params["model"] |= {"mixed_precision": True, "fp16_type": row["precision"]}
    return params


def plain_row(job):
    return {axis: values[0] for axis, values in AXES.items()} | {"job": job}


@cache
def plain_run(lab, job, batch_size, lora, sparsity, muon):
    return lab.run(job, configure(lab, plain_row(job) | {"lora": lora, "sparsity": sparsity, "muon": muon}, batch_size))


def weights(checkpoint):
    model = merged(open_model(str(checkpoint))).model
    return torch.cat([weight.detach().flatten() for weight in model.state_dict().values()])


@pytest.mark.parametrize("row", all_pairs(), ids=name_of)
def test_a_run_agrees_with_the_plain_one(lab, address, row, monkeypatch):
    job, tolerance = row["job"], LOSS_TOLERANCE[row["precision"]]
    # Grouping and packing change which examples share a batch, so they can agree only where each step takes all.
    batch_size = lab.rows(job) if row["group_by_length"] or row["packed"] else 8
    params, model_dir = configure(lab, row, batch_size, address), lab.new_path()
    if row["accumulation"] == "a small host":
        monkeypatch.setattr("modelzoo.device.csx.memory_for_tensors", lambda: 0)
    if row["resumed"]:
        assert lab.run(job, params, model_dir=model_dir, max_steps=CUT).step == CUT
    found, plain = (
        lab.run(job, params, model_dir=model_dir),
        plain_run(lab, job, batch_size, row["lora"], row["sparsity"], row["muon"]),
    )

    assert len(found.losses) == STEPS and found.losses == pytest.approx(plain.losses, rel=tolerance)
    start, end = weights(lab.trained(job)), weights(plain.checkpoint)
    assert (weights(found.checkpoint) - end).norm() < WEIGHT_TOLERANCE[row["precision"]] * (end - start).norm()
    if row["precision"] == "float32":
        assert found.metrics == pytest.approx(plain.metrics, rel=tolerance)
    else:  # rounding may tip a near tie, which moves an accuracy by one example in 24
        assert found.metrics == pytest.approx(plain.metrics, rel=tolerance, abs=0.05)
        assert found.losses != pytest.approx(plain.losses, rel=1e-6)


def test_the_emulator_refuses_group_by_length_by_name(lab):
    job = next(job for job in JOBS if job.model == "gpt2")
    params = configure(lab, plain_row(job) | {"device": "CSX", "group_by_length": True}, batch_size=8)
    with pytest.raises(RunError, match="group_by_length"):
        lab.run(job, params)
