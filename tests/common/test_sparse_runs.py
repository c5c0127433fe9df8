"""Sparsity in a params file: filters, devices, checkpoints and plans."""

import json
import re
from pathlib import Path

import pytest
import torch
import yaml
from helpers import (
    FIVE,
    ROOT,
    SHARED,
    Line,
    agree,
    fit,
    needs_gpu,
    needs_shared,
    on_ranks,
    points,
    python,
    serving,
    tiny,
    train,
)
from safetensors.torch import load_file
from torch import nn

from modelzoo.cli.main import main
from modelzoo.common.checkpoints import Checkpoint
from modelzoo.common.checkpoints.foreign import open_foreign
from modelzoo.common.checkpoints.masks import masks_of
from modelzoo.common.params import load_params
from modelzoo.common.pytorch.layers import TransformerEncoderLayer
from modelzoo.common.run_utils import Callback, run
from modelzoo.common.sparsity import DynamicSparsityAlgorithm, Static
from modelzoo.common.sparsity.candidates import candidates
from modelzoo.common.sparsity.selection import sparsify
from modelzoo.common.trainer import Results
from modelzoo.errors import InputError, RunError
from modelzoo.models import load
from modelzoo.models.catalog import model_folder

# Every algorithm at once, with the fused q, k and v shared between two of them.
MIXED = [
    {"algorithm": "rigl", "sparsity": 0.75, "update": {"freq": 3}, "balance_out_groups": 4, "param_filter": "*proj_q*weight"},
    {"algorithm": "set", "sparsity": 0.5, "update": {"freq": 4}, "param_filter": "*proj_v*weight"},
    {"algorithm": "gmp", "sparsity": [0.2, 0.4, 0.6], "update": {"steps": [2, 9, 15]}, "param_filter": "*ffn.0*weight"},
    {"sparsity": 0.5, "init_method": "checkerboard", "param_filter": "*linear2.weight"},
]  # fmt: skip
FROM_WEIGHTS = {"load_checkpoint_states": "model"}
VENDOR = SHARED / "compat/checkpoints"


def sparse(sparsity, *overrides, name="gpt2", exact=True):
    return tiny(name, *overrides, exact=exact) | {"sparsity": sparsity}


def stored_masks(path):
    masks = masks_of(Checkpoint(path))
    return {name: masks.read(name) for name in masks.rows}


def assert_same_masks(first, second):
    torch.testing.assert_close(stored_masks(first), stored_masks(second))


def zeros_in(weight):
    return float((weight == 0).float().mean())


@pytest.fixture(scope="module")
def on_cpu(tmp_path_factory):
    return train("gpt2", sparse(MIXED), model_dir=tmp_path_factory.mktemp("sparse"), checkpoint_steps=10)


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return train("gpt2", tiny("gpt2", exact=True), steps=4, model_dir=tmp_path_factory.mktemp("dense"))


@pytest.fixture(scope="module")
def address():
    with serving() as (_, address):
        yield address


# Devices.


def test_the_masks_change_and_the_weights_follow_them(on_cpu):
    early, late = stored_masks(on_cpu.model_dir / "checkpoint_10.mdl"), stored_masks(on_cpu.checkpoint)
    weights, fused = load(on_cpu.checkpoint).state_dict(), "decoder.layers.0.self_attn.in_proj_weight"
    assert [name for name in late if late[name].equal(early[name])] == [name for name in late if "linear2" in name]
    assert all(not weights[name][~mask].any() for name, mask in late.items())
    assert [zeros_in(part) for part in late[fused].chunk(3)] == [0.75, 0, 0.5]
    assert {zeros_in(head) for head in late[fused][:64].chunk(4)} == {0.75}


def test_the_target_in_force_and_the_actual_sparsity_are_logged(on_cpu):
    records = [record for record in on_cpu.history if record["mode"] == "train"]
    for record, gmp in ((records[0], 0), (records[1], 0.2), (records[7], 0.2), (records[8], 0.4), (records[-1], 0.6)):
        expected = (0.75 + 0.5 + 4 * gmp + 4 * 0.5) / 10
        assert [record["sparsity/target"], record["sparsity/actual"]] == pytest.approx([expected] * 2, abs=1e-4)


@pytest.mark.parametrize("way", [pytest.param("GPU", marks=needs_gpu), "CSX", "disk", "cs_ip", "accumulated", "scaled"])
def test_devices_agree_across_updates_and_a_resume(way, on_cpu, address):
    device, flags, settings = {
        "GPU": ("GPU", {"allow_tf32": False}, []),
        "CSX": ("CSX", {}, []),
        "disk": ("CSX", {"weight_store": "store"}, []),
        "cs_ip": ("CSX", {"cs_ip": address}, []),
        "accumulated": ("CPU", {}, ["optimizer.grad_accum_steps=2", "train_input.batch_size=4", "train_input.micro_batch_size=3"]),
        "scaled": ("CSX", {}, ["optimizer.loss_scaling_factor=1024"]),
    }[way]  # fmt: skip
    for steps in (8, 20):
        found = train("gpt2", sparse(MIXED, *settings), steps, device, model_dir="run", **flags)
    agree(found.losses, on_cpu.losses)
    assert_same_masks(found.checkpoint, on_cpu.checkpoint)
    assert found.history[-2]["sparsity/actual"] == on_cpu.history[-2]["sparsity/actual"]


def test_ranks_agree_with_one_process_and_resume_each_others_runs(on_cpu):
    jobs = [
        ["gpt2", sparse(MIXED), {"model_dir": first, "steps": steps, "distributed_strategy": how}]
        for first, second in (("ddp", "fsdp"), ("fsdp", "ddp"))
        for steps, how in ((13, first), (20, second))
    ]
    on_ranks(ROOT / "tests/ranks_worker.py", json.dumps(jobs))  # which also compares the replicas at each checkpoint
    for folder in ("ddp", "fsdp"):
        agree(Results(Path(folder)).losses, on_cpu.losses)
        assert_same_masks(f"{folder}/checkpoint_20.mdl", on_cpu.checkpoint)


KILLED = """
import json, os, signal, sys
from helpers import train
from modelzoo.common.run_utils import Callback

class Kill(Callback):
    def on_step_end(self, trainer, loss):
        if trainer.step == 13:
            os.kill(os.getpid(), signal.SIGKILL)

train("gpt2", json.loads(sys.argv[1]), model_dir="killed", callbacks=[Kill()])
"""


def test_a_kill_across_an_update_resumes_bit_for_bit(monkeypatch):
    params = sparse(MIXED, "runconfig.checkpoint_steps=7", exact=False)  # with AdamW and dropout
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"), prepend=":")
    python("-c", KILLED, json.dumps(params), status=-9)
    resumed, steady = train("gpt2", params, model_dir="killed"), train("gpt2", params)
    assert resumed.losses == steady.losses
    torch.testing.assert_close(resumed.model.state_dict(), steady.model.state_dict(), rtol=0, atol=0)
    assert_same_masks(resumed.checkpoint, steady.checkpoint)


@pytest.mark.parametrize("name", [*FIVE, "llama", "gptj"])
def test_every_model_trains_sparse_by_the_default_filter(name):
    found = train(name, sparse({"algorithm": "rigl", "sparsity": 0.75}, name=name, exact=False), steps=2)
    weights, masks = found.model.state_dict(), stored_masks(found.checkpoint)
    assert masks and not [name for name in masks if re.search("embedding|norm|lm_head|bias", name)]
    assert all(zeros_in(weights[name]) >= 0.75 for name in masks)


class Largest(DynamicSparsityAlgorithm):
    def __init__(self, offset, **settings):
        super().__init__(**settings)
        self.offset = offset

    def update_mask(self, p, mask, sparsity):
        return torch.arange(p.numel()).view_as(p) == (self.step + self.offset) % p.numel()


def test_a_users_algorithm_is_named_in_params_and_refused_by_a_server(address):
    setting = "sparsity={algorithm: largest, sparsity: 0.75, offset: 1, update: {freq: 3}}"
    found = fit(Line, points, setting)
    assert stored_masks(found.checkpoint)["layer.weight"].tolist() == [[False, False, False, True]]
    with pytest.raises(RunError, match=r"The sparsity algorithm Largest .* Run without --cs_ip"):
        fit(Line, points, setting, target_device="CSX", cs_ip=address)


def test_the_first_masks_follow_weights_that_a_callback_sets():
    class Setting(Callback):
        def on_train_start(self, trainer):
            trainer.model.layer.weight.data.copy_(torch.tensor([0, 5, 0, 7]))

    found = fit(Line, points, "sparsity={sparsity: 0.5, init_method: topk}", callbacks=[Setting()])
    assert stored_masks(found.checkpoint)["layer.weight"].tolist() == [[False, True, False, True]]


@pytest.mark.parametrize("on_server", [False, True])
def test_a_callback_sees_masked_gradients_and_rigl_whole_ones_under_a_dynamic_scale(on_server, address):
    class Looking(Callback):
        def on_before_update(self, trainer):
            assert zeros_in(trainer.model.layer.weight.grad) == 0.5

    settings = [
        "sparsity={algorithm: rigl, sparsity: 0.5, update: {freq: 2}, drop_fraction: 1}",
        "model.fp16_type=float16",
    ]
    settings += ["optimizer.loss_scaling_factor=dynamic", "optimizer.initial_loss_scale=8"]
    flags = {"target_device": "CSX", "cs_ip": address if on_server else None}
    watched, plain = (fit(Line, points, *settings, callbacks=callbacks, **flags) for callbacks in ([Looking()], []))
    agree(watched.losses, plain.losses)
    assert_same_masks(watched.checkpoint, plain.checkpoint)


def test_lora_on_pruned_weights_has_dense_adapters(on_cpu):
    params = sparse({"sparsity": 0.5, "init_method": "from_zeros"}, "model.lora_params={r: 2}")
    found = train("gpt2", params, steps=2, checkpoint_path=str(on_cpu.checkpoint), **FROM_WEIGHTS)
    assert not [name for name in stored_masks(found.checkpoint) if "lora" in name]
    assert found.model.decoder.layers[0].linear2.lora_B.all()


def test_a_sparsity_that_is_far_from_its_target_is_warned_of_once(capsys):
    fit(Line, points, "sparsity={sparsity: 0.75, init_method: from_zeros}")
    assert capsys.readouterr().out.count("layer.weight is 0% sparse, and its target is 75%") == 1


def test_a_new_run_can_carry_a_schedule_on(on_cpu):
    start = {"checkpoint_path": str(on_cpu.checkpoint), "load_checkpoint_states": "model,sparsity"}
    found = train("gpt2", sparse(MIXED), steps=3, **start)
    assert found.history[-2]["sparsity/actual"] == on_cpu.history[-2]["sparsity/actual"]


# Params and filters.


@pytest.mark.parametrize(
    "section, message",
    [
        ("75", r"p.yaml:2: sparsity.sparsity: expected a fraction from 0 to 1, such as 0.75"),
        ("1.0", "would prune every weight"),
        ("half", "expected a fraction such as 0.75, a mapping"),
        ("{init_method: topk}", "sparsity.sparsity: this key is required"),
        ("{sparsity: 0.5, init_method: top_k}", "Did you mean 'topk'"),
        ("{sparsity: 0.5, algorithm: rigel}", "Did you mean 'rigl'"),
        ("{sparsity: 0.5, update: {freq: 2}}", "no key of Static, which is the default.*gmp or set or rigl"),
        ("{sparsity: 0.5, param_filters: x}", "Did you mean 'param_filter'"),
        ("{sparsity: 0.5, schedule: 0.5}", "mean the same"),
        ("{sparsity: [0.5, 0.6]}", "set `algorithm` to gmp"),
        ("{algorithm: gmp, sparsity: {type: cubic, init: 0}}", "linear, exp, power, cosine"),
        ("{algorithm: gmp, sparsity: {type: linear, init: 0}}", "needs `slope`"),
        ("{algorithm: set, sparsity: 0.5, update: {frequency: 2}}", "sparsity.update: expected"),
        ("{algorithm: set, sparsity: 0.5, update: {freq: 0}}", "sparsity.update.freq: expected a whole number"),
        ("{algorithm: set, sparsity: 0.5, update: {freq: 2, start: 5, stop: 5}}", "no step would update"),
        ("{algorithm: rigl, sparsity: 0.5, balance_in_groups: 2, balance_out_groups: 2}", "Keep one"),
        ("{algorithm: rigl, sparsity: 0.5, balance_out_groups: 5}", r"5 does not divide the rows of \[64, 64\]"),
        ("{sparsity: 0.5, param_filter: linear1}", r"would match: .*'decoder.layers.\*.linear1.weight'"),
        ("[{sparsity: 0.5}, {sparsity: 0.9, param_filter: '*linear1.weight'}]", "sparsity.1.param_filter: an earlier"),
    ],
)
def test_a_mistake_is_refused_with_its_place_and_a_fix(section, message):
    Path("p.yaml").write_text(f"# sparse\nsparsity: {section}\n{yaml.safe_dump(tiny('gpt2'))}")
    with pytest.raises(InputError, match=message):
        train("gpt2", "p.yaml", device="CSX", validate_only=True)


def test_the_short_form_synonyms_and_overrides_give_one_run():
    expected = train("gpt2", sparse({"algorithm": "static", "sparsity": 0.5, "init_method": "topk"}), steps=2).losses
    legacy = sparse({"type": "Static", "schedule": 0.5, "init_method": "topk", "add_summaries": True})
    overridden = load_params(sparse({"schedule": 0.9, "init_method": "topk"}), ["sparsity.sparsity=0.5"])
    for params in (legacy, overridden, tiny("gpt2", "sparsity=0.5", "sparsity.init_method=topk", exact=True)):
        assert train("gpt2", params, steps=2).losses == expected


@pytest.mark.parametrize(
    "schedule, message", [("{type: linear, init: 0, slope: 0.2}", "reaches 1 by step 5"), ("{type: exp, init: 0, gamma: 0.1}", "stays 0")]
)  # fmt: skip
def test_a_schedule_that_prunes_all_or_nothing_is_warned_of(schedule, message, capsys):
    fit(Line, points, f"sparsity={{algorithm: gmp, sparsity: {schedule}}}")
    assert message in capsys.readouterr().out


@needs_shared
@pytest.mark.parametrize("case", ["gpt2/a", "gpt2/c", "bert/a", "bert/b", "t5/a", "fc_mnist/a", "llama/b", "gptj/b", "mistral/a"])  # fmt: skip
def test_each_of_the_vendors_names_selects_the_same_numbers(case):
    path = VENDOR / case / "checkpoint_8.mdl"
    theirs, model = open_foreign(str(path)), load(path)
    for one in candidates(model):
        (name,) = set(one.vendor_names) & theirs.shapes.keys()
        ((part,),) = sparsify(model, {name: Static(0.5)}).parts.values()
        assert one.weight[part.rows].equal(theirs.readers[name]())


def test_a_users_model_of_our_layers_takes_the_vendors_globs_and_ours():
    model = nn.ModuleDict(
        {"block": TransformerEncoderLayer(8, 2, 16), "table": nn.Linear(8, 8), "tied": nn.Linear(8, 8)}
    )
    model.tied.weight = model.table.weight

    def selected(param_filter):
        parts = sparsify(model, {"sparsity": 0.5, "param_filter": param_filter}).parts
        return {name: [(part.start, part.stop) for part in own] for name, own in parts.items()}

    assert selected("*proj_[kv]_dense_layer.weight") == {"block.self_attn.in_proj_weight": [(8, 16), (16, 24)]}
    assert list(selected("*linear_layer.weight")) == ["block.linear1.weight", "block.linear2.weight"]
    assert list(selected(["block.linear1.bias", "t*.weight"])) == ["block.linear1.bias", "table.weight"]
    model.block.self_attn.requires_dense = model.block.linear1.weight.requires_dense = True
    assert list(selected(None)) == ["block.linear2.weight", "table.weight"]


# Checkpoints.


def test_masks_cost_a_bit_a_weight(dense):
    found = train("gpt2", sparse(0.75), steps=4)
    masked = sum(mask.numel() for mask in stored_masks(found.checkpoint).values())
    assert masked / 8 < found.checkpoint.stat().st_size - dense.checkpoint.stat().st_size < masked / 8 + 3000


def test_pruning_a_trained_model_keeps_its_largest_weights(dense, capsys):
    start = {"checkpoint_path": str(dense.checkpoint), "save_initial_checkpoint": True} | FROM_WEIGHTS
    found = train("gpt2", sparse({"sparsity": 0.75, "init_method": "topk"}), steps=1, **start)
    assert "without regard" not in capsys.readouterr().out
    before, after = (
        load(path).decoder.layers[0].linear1.weight for path in (dense.checkpoint, found.model_dir / "checkpoint_0.mdl")
    )
    assert after.equal(before * (before.abs() > before.abs().quantile(0.75)))
    train("gpt2", sparse(0.75), steps=1, **start)
    assert "without regard to its trained values" in capsys.readouterr().out


def test_fine_tuning_dense_frees_the_zeros_and_sparse_keeps_the_masks(on_cpu, capsys):
    start = {"checkpoint_path": str(on_cpu.checkpoint)} | FROM_WEIGHTS
    freed = train("gpt2", tiny("gpt2", exact=True), steps=2, **start)
    assert zeros_in(freed.model.decoder.layers[0].linear2.weight) == 0 and not stored_masks(freed.checkpoint)
    kept = train("gpt2", sparse({"sparsity": 0.9, "param_filter": "*linear2.weight"}), steps=2, **start)
    assert "are kept until an update, though their sparsity is not the params'" in capsys.readouterr().out
    assert all(
        mask.equal(stored_masks(on_cpu.checkpoint)[name]) for name, mask in stored_masks(kept.checkpoint).items()
    )

    main(["convert", str(on_cpu.checkpoint), "plain.mdl"])  # as that warning advises
    again = sparse({"sparsity": 0.9, "init_method": "topk", "param_filter": "*linear2.weight"})
    pruned = train("gpt2", again, steps=1, checkpoint_path="plain.mdl", **FROM_WEIGHTS)
    assert zeros_in(pruned.model.decoder.layers[0].linear2.weight) == pytest.approx(0.9, abs=1e-3)


def test_a_resume_keeps_its_sparsity_unless_told(on_cpu, dense):
    for source, params, message in (
        (on_cpu, tiny("gpt2", exact=True), "has masks for"),
        (dense, sparse(0.5), "has no masks for"),
    ):
        start = {"steps": source.step + 1, "checkpoint_path": str(source.checkpoint)}
        with pytest.raises(InputError, match=message):
            train("gpt2", params, **start)
        found = train("gpt2", params, **start, disable_strict_checkpoint_loading=True)
        assert found.step == source.step + 1 and bool(stored_masks(found.checkpoint)) == (source is dense)
    with pytest.raises(
        InputError, match=r"(?s)holds a run that finished.*\n  sparsity: "
    ):  # a finished run does not pass for one with other masks
        train("gpt2", sparse(0.5), model_dir=on_cpu.model_dir)


def test_evaluation_takes_the_weights_as_they_are(dense):
    found = train("gpt2", sparse(0.75), mode="eval", checkpoint_path=str(dense.checkpoint))
    assert found.metrics == dense.metrics


def test_an_export_is_plain_weights_with_zeros(on_cpu):
    main(["convert", str(on_cpu.checkpoint), "exported"])
    tensors = load_file("exported/model.safetensors")
    assert zeros_in(tensors["transformer.h.0.mlp.c_proj.weight"]) == 0.5 and not [
        name for name in tensors if "mask" in name
    ]


def test_inspect_shows_each_layer(on_cpu, capsys):
    main(["inspect", str(on_cpu.checkpoint)])
    shown = capsys.readouterr().out
    assert "50.00%  50.00%  decoder.layers.1.self_attn.in_proj_weight[128:192]" in shown
    assert "60.00%  60.00%  decoder.layers.0.linear1.weight\n" in shown


@needs_shared
def test_a_run_goes_on_from_the_vendors_masks(capsys):
    folder = VENDOR / "gpt2/sparse"
    counts = json.loads((folder / "expected.json").read_text())["mask_true_counts"]
    theirs = open_foreign(str(folder / "checkpoint_8.mdl"))
    assert {f"{name}_mask": int(read().sum()) for name, read in theirs.masks.items()} == counts

    params = yaml.safe_load((folder / "params.yaml").read_text())
    params["trainer"] |= {"fit": {"train_dataloader": {}}, "validate": {}}
    ids = torch.arange(64).view(2, 32)
    batch = {"input_ids": ids, "labels": ids, "attention_mask": torch.ones_like(ids)}
    model_fn = model_folder("gpt2").code()[0]
    found = run(model_fn, lambda params: [batch], params=params, checkpoint_path=theirs.path, max_steps=1, mode="train")
    assert "warning" not in capsys.readouterr().out.lower()
    masks = stored_masks(found.checkpoint)
    expected = [
        theirs.masks[f"model.transformer_decoder.layers.1.self_attn.proj_{x}_dense_layer.weight"]() for x in "qkv"
    ]
    assert len(masks) == 8 and masks["decoder.layers.1.self_attn.in_proj_weight"].equal(torch.cat(expected))


# Compiling and planning.


def compiled(name, *overrides):
    return train(name, tiny(name, *overrides), device="CSX", compile_only=True, mode="train").report


def test_only_the_masked_products_are_cheaper():
    plain, found = compiled("gpt2"), compiled("gpt2", "sparsity={sparsity: 0.75, param_filter: '*linear_layer.weight'}")
    tokens, estimate = plain["estimate"]["tokens_per_sample"], found["estimate"]
    feed_forward_flops = 6 * tokens * 2 * (2 * 64 * 256)  # forward and both gradients, in two layers
    work = sum(kernel["flops"] + kernel["elements"] for kernel in plain["kernels"])
    assert estimate["sparsity"]["spared_flops"] == pytest.approx(0.75 * feed_forward_flops / work, rel=0.01)
    assert [estimate[key] for key in ("samples_per_sec", "low")] == [
        plain["estimate"][key] for key in ("samples_per_sec", "low")
    ]
    assert estimate["high"] == pytest.approx(plain["estimate"]["high"] * estimate["sparsity"]["gain_high"])
    assert "No sparse rate has been published" in estimate["basis"] and "sparsity" not in plain["estimate"]


@pytest.mark.parametrize("name", ["llama", "unet"])
def test_masking_every_matrix_spares_all_that_attention_does_not_take(name):
    report = compiled(name, "sparsity={sparsity: 0.5, param_filter: '*weight'}")
    work = sum(kernel["flops"] + kernel["elements"] for kernel in report["kernels"])
    products = sum(kernel["flops"] for kernel in report["kernels"] if kernel["kind"] != "attention")
    assert report["estimate"]["sparsity"]["spared_flops"] == pytest.approx(0.5 * products / work, rel=0.03)


def test_a_plan_gives_the_gain_as_a_range_and_the_published_saving(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(
            [
                "plan",
                "gpt3",
                "--params",
                "cerebras_gpt_1p3b",
                "--tokens",
                "26B",
                "--sparsity",
                "0,0.5,0.75",
                "-o",
                "plan",
            ]
        )
    plain, half, most = rows = json.loads(Path("plan/plan.json").read_text())
    assert [row["sparsity"] for row in rows] == [0, 0.5, 0.75] and plain["best"]
    assert plain["hours"] == most["hours"] and plain["hours_high"] == most["hours_high"]
    assert plain["hours_low"] > half["hours_low"] > most["hours_low"]
    assert 1 == plain["sparse_gain_high"] < half["sparse_gain_high"] < most["sparse_gain_high"] < 2.5
    assert "Sparsity spares 60% of the FLOPs" in most["remark"]  # as Thangarasa et al. (2023) give for this model
    assert most["sparse_gain_high"] > 1.5  # the step is nearly all arithmetic, and much of that is the products'
    assert f"1 to {most['sparse_gain_high']:.2f}" in capsys.readouterr().out


def test_a_plan_averages_a_schedule_over_the_planned_steps():
    ramp = "sparsity={algorithm: gmp, sparsity: [0, 0.8], update: {steps: [0, 5000]}}"
    with pytest.raises(SystemExit, match="0"):
        main(["plan", "gpt2", "--set", ramp, "--set", "train_input.batch_size=10", "--samples", "100k", "-o", "plan"])
    assert json.loads(Path("plan/plan.json").read_text())[0]["sparsity"] == pytest.approx(0.4, abs=0.01)
