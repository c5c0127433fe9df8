"""Rows that hold several documents, in every decoder."""

import json

import h5py
import numpy as np
import pytest
import torch
from helpers import SHARED, needs_shared, tiny, train
from torch.testing import assert_close

from modelzoo.common.params import load_params
from modelzoo.device.emulator.tracing import capture as capturing
from modelzoo.errors import InputError
from modelzoo.models import load
from modelzoo.models.catalog import model_folder

LENGTHS = [[7, 1, 12], [3, 9, 5]]  # of the documents in two rows of 20; the second ends in padding


def packed_batch():
    ids, labels = torch.randint(1, 99, (2, 2, 20), generator=torch.Generator().manual_seed(0), dtype=torch.int32)

    def column(values):
        rows = [[value for length in row for value in values(length)] for row in LENGTHS]
        return torch.tensor([row + [0] * (20 - len(row)) for row in rows], dtype=torch.int32)

    return {
        "input_ids": ids,
        "attention_mask": column(lambda length: [1] * length),
        "labels": labels,
        "attention_span": column(lambda length: reversed(range(length))),
        "position_ids": column(range),
    }


def write_rows(folder, features):
    folder.mkdir()
    with h5py.File(folder / "rows.h5", "w") as file:
        file["data"] = torch.stack(list(packed_batch().values())[:features], 1).numpy()
    return folder


@pytest.mark.parametrize(
    "name, sets",
    [
        *(
            ("gpt2", [f"position_embedding_type={kind}"])
            for kind in ("learned", "fixed", "relative", "rotary", "alibi")
        ),
        ("llama", []),
        ("llama", ["activation_checkpointing=true"]),
        ("mistral", ["attention_sliding_window_length=4"]),
        ("gptj", ["attention_sliding_window_length=4", "attention_sink_tokens=2"]),
        ("gpt-neox", []),
    ],
)
def test_a_packed_batch_gives_the_loss_and_gradients_of_its_documents_apart(name, sets):
    params = tiny(name, *(f"model.{one}" for one in [*sets, "vocab_size=99", "initializer_range=0.2"]), exact=True)
    model, batch = model_folder(name).code()[0](params), packed_batch()
    apart = 0
    for row, lengths in enumerate(LENGTHS):
        for start, length in zip(np.cumsum([0, *lengths]), lengths, strict=False):
            document = {key: batch[key][row, None, start : start + length] for key in list(batch)[:3]}
            apart += model(document) * length / batch["attention_mask"].sum()
    packed = model(batch)
    assert_close(packed, apart)
    weights = list(model.parameters())
    assert_close(torch.autograd.grad(packed, weights), torch.autograd.grad(apart, weights), atol=1e-5, rtol=1e-4)
    assert not model({key: batch[key] for key in list(batch)[:3]}).isclose(apart)


def loader(name, **keys):
    params = tiny(name, "model.vocab_size=128")
    params["eval_input"] = {"batch_size": 99} | keys
    return model_folder(name).code()[2](load_params(params))


@needs_shared
@torch.no_grad()
@pytest.mark.parametrize("case", ["gpt2/a", "llama/b", "gptj/b"])
@pytest.mark.parametrize("shards", ["vsl-lm", "vsl-chat"])
def test_the_vendors_packed_shards(shards, case):
    folder, name = SHARED / "compat/shards" / shards, case.split("/")[0]
    expected = json.loads((folder / "expected.json").read_text())["checkpoints"][case]["loss"]
    batch = next(iter(loader(name, data_dir=str(folder / "output"), use_vsl=True)))
    assert_close(batch, {key: torch.from_numpy(array) for key, array in np.load(folder / "batch.npz").items()})
    checkpoint = SHARED / "compat/checkpoints" / case / "checkpoint_8.mdl"
    logits = load(checkpoint).logits(batch["input_ids"], batch["position_ids"], batch["attention_span"])
    assert_close(logits.numpy(), np.load(folder / "logits.npz")[case.replace("/", "_")], atol=1e-4, rtol=0)

    for device in ("CPU", "CSX"):  # and without use_vsl, which upstream would mix the documents
        params = {"model": {}, "eval_input": {"data_dir": str(folder / "output"), "batch_size": 8}}
        results = train(name, params, device=device, mode="eval", checkpoint_path=str(checkpoint))
        assert results.metrics["loss"] == pytest.approx(expected, abs=1e-4)


def test_documents_are_never_mixed_in_silence(tmp_path):
    packed, plain = (str(write_rows(tmp_path / str(features), features)) for features in (5, 3))
    assert_close(next(iter(loader("llama", data_dir=packed))), packed_batch())
    for keys, advice in [
        ({"data_dir": packed, "use_vsl": False}, "would see each other"),
        ({"data_dir": plain, "use_vsl": True}, "--pack_documents"),
        ({"data_dir": [plain, packed]}, "cannot share a batch"),
        ({"data_dir": packed, "data_transforms": [{"name": "add_sink_tokens", "sink_token_id": 1, "num_sink_tokens": 1}]}, "Remove data_transforms"),
    ]:  # fmt: skip
        with pytest.raises(InputError, match=advice):
            loader("llama", **keys)


@pytest.mark.parametrize("truncates", [False, True])
def test_sink_tokens_come_first_and_outside_the_loss(tmp_path, truncates):
    sinks = {
        "name": "add_sink_tokens",
        "sink_token_id": 7,
        "num_sink_tokens": 2,
        "truncate_to_original_length": truncates,
    }
    batch = next(iter(loader("llama", data_dir=str(write_rows(tmp_path / "rows", 3)), data_transforms=[sinks])))
    for name, first in {"input_ids": 7, "labels": 7, "attention_mask": 0}.items():
        assert (batch[name][:, :2] == first).all()
        assert batch[name][:, 2:].equal(packed_batch()[name][:, : 18 if truncates else 20])


@pytest.mark.parametrize("name", ["llama", "mistral", "gptj"])
def test_a_plan_holds_no_square_mask_and_no_repeated_keys(name, monkeypatch):
    graphs, length = [], 3001
    recorder = capturing.Recorder

    def spy(*args):
        made = recorder(*args)
        graphs.append(made.graph)
        return made

    monkeypatch.setattr(capturing, "Recorder", spy)
    sets = [f"model.max_position_embeddings={length}", "train_input.use_vsl=true", "train_input.data_dir=absent"]
    train(name, tiny(name, *sets), device="CSX", compile_only=True, mode="train")
    graph = graphs[-1]
    assert max(value.shape.count(length) for value in graph.values) == 1
    keys = [node.args[1]["value"] for node in graph.nodes if node.name == "causal_attention_forward"]
    assert [graph.values[value].shape[1] for value in keys] == [4 if name == "gptj" else 2] * 2
