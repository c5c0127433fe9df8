"""`modelzoo convert --format cerebras`. `benchmarks/vendor_check.py` opens the same exports with the vendor's package."""

from pathlib import Path

import h5py
import pytest
import torch
import yaml
from helpers import HEADS, SHARED, agree, needs_shared, tiny, train
from hypothesis import given
from hypothesis import strategies as st

from modelzoo.cli.main import main
from modelzoo.common import cstorch
from modelzoo.common.checkpoints import Checkpoint, vendor_file
from modelzoo.common.params import load_params
from modelzoo.common.params.view import plain
from modelzoo.common.params.writing import to_trainer_dialect
from modelzoo.common.pytorch.optim.from_params import read_optimizer
from modelzoo.models import load
from modelzoo.models.loading import open_model

CASES = sorted(path.parent for path in SHARED.glob("compat/checkpoints/*/*/checkpoint_8.mdl"))


def export(source, folder="job", *flags):
    main(["convert", str(source), folder, "--format", "cerebras", *flags])
    (checkpoint,) = Path(folder).glob("*.mdl")
    return yaml.safe_load(Path(folder, "params.yaml").read_text())["trainer"], checkpoint


def assert_same(first, second):
    if isinstance(first, dict):
        assert list(first) == list(second)
        first, second = list(first.values()), list(second.values())
    if isinstance(first, list | tuple):
        assert type(first) is type(second)
        for pair in zip(first, second, strict=True):
            assert_same(*pair)
    elif isinstance(first, torch.Tensor):
        torch.testing.assert_close(first, second, rtol=0, atol=0)
    else:
        assert first == second and type(first) is type(second)


def meaning(params, checkpoint):
    """The typed sections, and the rate at each step."""
    params = load_params(params)
    recipe = read_optimizer(params["optimizer"], params.problems)
    config = open_model(str(checkpoint), params).model.config
    run = {key: value for key, value in params["runconfig"].items() if key not in ("target_device", "model_dir")}
    rest = {name: plain(params.get(name)) for name in ("train_input", "eval_input", "sparsity")}
    rates = [recipe.schedules[0].lr_at(step) for step in range(20)]
    return config.model_dump(), params["model"].get("lora_params"), recipe.name, recipe.arguments, rates, run, rest


@needs_shared
@pytest.mark.parametrize("folder", CASES, ids=lambda folder: f"{folder.parent.name}/{folder.name}")
def test_a_vendor_checkpoint_comes_back_exactly(folder):
    _, checkpoint = export(folder / "checkpoint_8.mdl")
    theirs, ours = (vendor_file.read_whole(path) for path in (folder / "checkpoint_8.mdl", checkpoint))
    assert checkpoint.name == "checkpoint_8.mdl" and sorted(ours["model"]) == sorted(theirs["model"])
    for name in theirs["model"]:
        assert_same(ours["model"][name], theirs["model"][name])
    for key in theirs.keys() - {"model", "__metadata__"}:
        assert_same(ours[key], theirs[key])
    weights = [[name for name in state["model"] if not name.endswith("_mask")] for state in (ours, theirs)]
    assert weights[0] == weights[1]  # the optimizer's state goes by this order
    assert meaning("job/params.yaml", checkpoint) == meaning(folder / "params.yaml", folder / "checkpoint_8.mdl")


@needs_shared
def test_trained_state_lies_where_the_vendors_does():
    """The same model, trained here, has the vendor's groups and a state of the same shape at each index."""
    theirs = vendor_file.read_whole(SHARED / "compat/checkpoints/gpt2/c/checkpoint_8.mdl")
    sections = plain(load_params(SHARED / "compat/checkpoints/gpt2/c/params.yaml"))
    params = tiny("gpt2") | {"model": sections["model"] | {"vocab_size": 1024, "max_position_embeddings": 64}}
    trained = train("gpt2", params | {"optimizer": sections["optimizer"]}, steps=8, mode="train")
    ours = vendor_file.read_whole(export(trained.checkpoint)[1])["optimizer"]
    assert ours["param_groups"] == theirs["optimizer"]["param_groups"]
    for index, state in theirs["optimizer"]["state"].items():
        assert sorted(ours["state"][index]) == sorted(state)
        assert [1024 if size == 128 else size for size in state["exp_avg"].shape] == list(
            ours["state"][index]["exp_avg"].shape
        )
        assert float(ours["state"][index]["beta2_power"]) == pytest.approx(float(state["beta2_power"]))
    fused = Checkpoint(trained.checkpoint).state("optimizer", "decoder.layers.0.self_attn.in_proj_weight")["exp_avg"]
    assert torch.cat([ours["state"][index]["exp_avg"] for index in (1, 2, 3)]).equal(fused)


@needs_shared
def test_state_that_other_params_leave_behind_is_named(capsys):
    folder = SHARED / "compat/checkpoints/gpt2/a"
    export(folder / "checkpoint_8.mdl", "job", "--params", str(folder / "params.yaml"))
    assert "The source's optimizer state is left out" in capsys.readouterr().out


def test_each_phase_keeps_its_own_data():
    trained = train("fc_mnist", tiny("fc_mnist"), steps=1, mode="train")
    given, _ = export(trained.checkpoint)
    given["validate"]["val_dataloader"]["batch_size"] = 7
    Path("given.yaml").write_text(yaml.safe_dump({"trainer": given}))
    found, _ = export(trained.checkpoint, "again", "--params", "given.yaml")
    assert [found[phase] for phase in ("fit", "validate")] == [given[phase] for phase in ("fit", "validate")]


def test_adams_weight_decay_is_the_vendors_l2_rate_in_both_directions():
    trained = train("fc_mnist", tiny("fc_mnist", "optimizer.optimizer_type=Adam"), steps=2, mode="train")
    state = vendor_file.read_whole(export(trained.checkpoint)[1])
    groups = state["optimizer"]["param_groups"]
    assert [(group["weight_decay"], group["l2_regularization_rate"]) for group in groups] == [(0, 0.01), (0, 0)]
    weights = list(state["model"].values())
    optimizer = cstorch.optim.Adam([{"params": weights[::2]}, {"params": weights[1::2]}])
    optimizer.load_state_dict(state["optimizer"])
    assert [group["weight_decay"] for group in optimizer.param_groups] == [0.01, 0]


MUP = ["model.mup_base_hidden_size=32", "model.mup_base_filter_size=128"]


@pytest.mark.parametrize(
    "name, settings",
    [
        *((name, []) for name in ("fc_mnist", "bert", *HEADS, "t5", "transformer", "gptj", "gpt-neox", "mistral")),
        ("gpt3", MUP),
        ("gpt2", ["model.position_embedding_type=alibi", "model.activation_checkpointing=true"]),
        ("llama", ["model.rotary_pairing=halves", "sparsity=0.5"]),
        (
            "llama",
            [
                "model.rotary_pairing=halves",
                "model.lora_params={r: 2, target_modules: [q_proj, k_proj, v_proj, o_proj]}",
            ],
        ),
        ("gpt2", ["model.lora_params={r: 2, target_modules: [q_proj]}"]),
    ],
)
def test_an_export_is_the_same_model_and_runs_here_again(name, settings):
    trained = train(name, tiny(name, *settings), steps=3)
    trainer, checkpoint = export(trained.checkpoint)
    assert trainer["fit"]["train_dataloader"]["data_processor"] and trainer["init"]["backend"] == {
        "backend_type": "CSX"
    }
    assert not {"rotary_pairing", "activation_checkpointing", "mixed_precision"} & trainer["init"]["model"].keys()
    assert "sample://" not in str(trainer)
    digits = ["--set", "eval_input.data_dir=sample://digits"] * (name == "fc_mnist")
    main(
        [
            "validate",
            "job/params.yaml",
            "--target_device",
            "CPU",
            "--checkpoint_path",
            str(checkpoint),
            "-o",
            "again",
            *digits,
        ]
    )
    agree([yaml.safe_load(Path("again/metrics.jsonl").read_text())["loss"]], [trained.metrics["loss"]])


def test_masks_and_state_follow_the_rows_that_rotary_reorders():
    sparsity = "sparsity={algorithm: gmp, sparsity: 0.5, param_filter: '*[qk]_proj.weight'}"
    trained = train("llama", tiny("llama", "model.rotary_pairing=halves", sparsity, exact=True), steps=2, mode="train")
    trainer, checkpoint = export(trained.checkpoint)
    state, name = (
        vendor_file.read_whole(checkpoint),
        "model.transformer_decoder.layers.0.self_attn.proj_q_dense_layer.weight",
    )
    mask = state["model"][f"{name}_mask"]
    assert mask.equal(state["model"][name] != 0) and mask.equal(state["optimizer"]["state"][1]["momentum_buffer"] != 0)
    assert not state["model"][name].equal(trained.model.blocks[0].attention.q_proj.weight)
    assert trainer["init"]["sparsity"]["sparsity"] == [0.5] and trainer["init"]["sparsity"]["param_filter"][0] == name
    assert state["sparsity"][0]["step"] == 2


def test_the_params_take_the_vendors_forms_and_say_what_has_changed(capsys):
    stages = [
        {"scheduler": "Linear", "initial_learning_rate": 0, "end_learning_rate": 0.01, "steps": 2},
        {"scheduler": "Constant", "learning_rate": 0.01},
    ]
    settings = ["optimizer.grad_accum_steps=2", "train_input.micro_batch_size=4", "train_input.group_by_length=true"]
    params = tiny("gpt2", *settings, "runconfig.max_checkpoints=2", "runconfig.threads=1", "model.fp16_type=cbfloat16")
    params["optimizer"] = {
        "optimizer_type": "SGDM",
        "learning_rate": stages,
        "max_gradient_norm": 0,
        "grad_accum_steps": 2,
    }
    trainer, checkpoint = export(train("gpt2", params, steps=3, mode="train").checkpoint)
    init, shown = trainer["init"], capsys.readouterr().out
    assert init["optimizer"]["SGD"]["momentum"] == 0.9 and init["checkpoint"] == {"steps": 3}
    assert init["precision"] == {"enabled": True, "fp16_type": "cbfloat16", "loss_scaling_factor": "dynamic"}
    linear = {"LinearLR": {"initial_learning_rate": 0, "end_learning_rate": 0.01, "total_iters": 2}}
    assert init["schedulers"] == [{"SequentialLR": {"schedulers": [linear, {"ConstantLR": {"learning_rate": 0.01}}]}}]
    assert init["callbacks"] == [
        {"ScopedTrainFlags": {"csx.performance.micro_batch_size": 4}},
        {"KeepNCheckpoints": {"n": 2}},
    ]
    assert trainer["fit"]["train_dataloader"]["batch_size"] == 16 and "threads" not in str(trainer)
    (schedule,) = vendor_file.read_whole(checkpoint)["schedulers"]
    assert [int(one["last_epoch"]) for one in (schedule, *schedule["_schedulers"])] == [3, 3, 1]
    for remark in (
        "grad_accum_steps",
        "group_by_length",
        "dynamic loss scaling",
        "cszoo fit job/params.yaml --checkpoint_path",
    ):
        assert remark in shown


@pytest.mark.parametrize(
    "flags, reader, keys",
    [
        (["--format", "samples"], "GptHDF5DataProcessor", {}),
        (["--format", "corpus"], "GptHDF5MapDataProcessor", {"max_sequence_length": 16}),
        (["--pack_documents", "--document_end", "blank_line"], "GptHDF5MapDataProcessor", {"use_vsl": True}),
    ],
)
def test_the_export_names_a_reader_that_takes_our_shards(flags, reader, keys):
    Path("text.txt").write_text("to be or not to be\n\nthat is the question\n\n" * 50)
    main(["preprocess", "tokenizer", "--input_dir", "text.txt", "--output_dir", "chars", "--type", "char"])
    main(["preprocess", "lm", "--input_dir", "text.txt", "--output_dir", "shards", "--tokenizer", "chars", "--max_seq_length", "16", *flags])  # fmt: skip
    params = tiny("gpt2", "train_input.data_dir=shards", "train_input.data_processor=GptHDF5DataProcessor")
    params["train_input"].pop("max_sequence_length", None)
    del params["eval_input"]
    loader = export(train("gpt2", params, steps=1).checkpoint)[0]["fit"]["train_dataloader"]
    assert loader == {"data_processor": reader, "data_dir": "shards", "batch_size": 8, "shuffle": True, **keys}
    if reader == "GptHDF5DataProcessor":
        with h5py.File("shards/shard_00000.h5") as file:
            assert file["data"].shape == (file.attrs["n_examples"], 3, 16) and file["data"].dtype == "int32"


@pytest.mark.parametrize(
    "name, setting, message",
    [
        ("unet", "runconfig.seed=1", "no counterpart of UNet"),
        ("gpt-neox", "model.use_parallel_residual=false", "cannot express use_parallel_residual: False"),
        ("t5", "model.encoder_nonlinearity=geglu_new", "cannot express encoder_nonlinearity: geglu_new"),
        ("gpt2", "optimizer.adjust_learning_rate={'*linear1*': 0.5}", "takes only the model's groups"),
    ],
)
def test_what_would_change_the_model_is_refused_and_nothing_is_left(name, setting, message, capsys):
    trained = train(name, tiny(name, setting), steps=1, mode="train")
    with pytest.raises(SystemExit, match="2"):
        export(trained.checkpoint)
    assert message in capsys.readouterr().err and not list(Path().glob("*job*"))


def test_a_hugging_face_model_becomes_a_job_with_params_for_the_rest():
    trained = train("llama", steps=1, mode="train")
    main(["convert", str(trained.checkpoint), "hf"])
    job = {name: section for name, section in tiny("llama").items() if name != "model"}
    Path("job.yaml").write_text(yaml.safe_dump(to_trainer_dialect(job)))
    trainer, checkpoint = export("hf", "job", "--params", "job.yaml")
    assert checkpoint.name == "checkpoint_0.mdl" and "AdamW" in trainer["init"]["optimizer"]
    ids = torch.arange(12)[None]
    torch.testing.assert_close(load(checkpoint).logits(ids), trained.model.eval().logits(ids))


LEAVES = st.one_of(st.none(), st.booleans(), st.integers(-9, 9), st.text(max_size=3), st.integers(0, 3).map(torch.ones))
NESTS = st.recursive(
    LEAVES,
    lambda inner: (
        st.lists(inner, max_size=3) | st.tuples(inner) | st.dictionaries(st.sampled_from(["a", "b.c", 7]), inner)
    ),
    max_leaves=6,
)


@given(NESTS)
def test_the_container_gives_back_any_nesting(nest):
    vendor_file.write(Path("nest.mdl"), {"state": nest})
    assert_same(vendor_file.read_whole(Path("nest.mdl")), {"state": nest})
