"""Each refusal's advice is followed, and must mend the problem."""

import copy
import re
from pathlib import Path

import pytest
import yaml
from helpers import FIVE, HEADS, SHARED, Line, fit, needs_shared, points, tiny, train
from hypothesis import given
from hypothesis import strategies as st
from test_params import run_spec

from modelzoo.common.params import load_params, vendor_keys, yaml_file
from modelzoo.common.params.problems import ParamsError, Problems
from modelzoo.common.params.writing import to_trainer_dialect
from modelzoo.errors import ModelZooError, RunError

LINEAR = {"initial_learning_rate": 0.1, "end_learning_rate": 0.0, "total_iters": 5}


def holder_of(params, path):
    *parents, key = (int(part) if part.isdigit() else part for part in path.split("."))
    for parent in parents:
        params = params[parent] if isinstance(params, list) else params.setdefault(parent, {})
    return params, key


def put(params, path, value):
    holder, key = holder_of(params, path)
    holder[key] = copy.deepcopy(value)


def take(params, path):
    holder, key = holder_of(params, path)
    return holder.pop(key)


def complaints(name, params):
    try:
        run_spec(name, params)
    except ParamsError as error:
        return [problem.message for problem in error.problems]
    return []


def follow(advice, params, path):
    """Do just what the words say to the key at `path`."""
    parent, _, key = path.rpartition(".")
    value = take(params, path)
    if match := re.search(r"(?:Did you mean|key for that is) '(\w+)'", advice):
        put(params, f"{parent}.{match[1]}", value)
    elif match := re.search(r"belongs under `(\w+)`", advice):
        put(params, f"{match[1]}.{key}", value)
    elif match := re.search(r"belongs at `([\w.]+)`", advice):
        put(params, match[1].replace("NAME", "AdamW"), value)
    elif match := re.search(r"set it to (\w+)", advice):
        put(params, path, yaml.safe_load(match[1]))
    else:
        assert re.search("leave it out|Remove it", advice), advice


def check_advice(name, params, path, value, expected):
    put(params, path, value)
    (advice,) = complaints(name, params)
    assert expected in advice
    follow(advice, params, path)
    assert complaints(name, params) == []


@pytest.mark.parametrize(
    "name, path, value, expected",
    [
        ("bert", "model.position_embedding_type", "rotary", "not supported by this model"),
        ("bert", "model.norm_type", "rmsnorm", "not supported by this model"),
        ("gpt2", "model.moe", {"num_experts": 8}, "not supported by this model"),
        ("gpt2", "model.fixed_sparse_attention", {"window": 8}, "not supported"),
        ("t5", "model.filter_size", 64, "key for that is 'd_ff'"),
        ("fc_mnist", "model.dropout_rate", 0.1, "key for that is 'dropout'"),
        ("gpt2", "model.mixed_precison", True, "Did you mean 'mixed_precision'"),
        ("gpt2", "model.max_steps", 3, "belongs under `runconfig`"),
        ("gpt2", "model.compression", {"format": "mx8"}, "not supported"),
        ("bert", "train_input.data_transforms", [], "not supported by this loader"),
        ("bert", "train_input.use_vsl", True, "not supported"),
        ("gpt2", "train_input.micro_batch_sise", 2, "Did you mean 'micro_batch_size'"),
        ("gpt2", "optimizer.momentum", 0.9, "not supported by this optimizer"),
        ("gpt2", "optimizer.wieght_decay", 0.1, "Did you mean 'weight_decay'"),
        ("gpt2", "runconfig.grad_accum_steps", 2, "belongs under `optimizer`"),
        ("gpt2", "runconfig.batch_size", 2, "belongs under `train_input`"),
        ("gpt2", "runconfig.config", "base", "not supported"),
    ],
)
def test_advice_in_the_legacy_dialect(name, path, value, expected):
    check_advice(name, tiny(name), path, value, expected)


@pytest.mark.parametrize(
    "path, value, expected",
    [
        ("trainer.init.loop.log_steps", 2, "`trainer.init.logging.log_steps`"),
        ("trainer.init.checkpoint.checkpoint_steps", 2, "`trainer.init.checkpoint.steps`"),
        ("trainer.init.loop.seed", 2, "`trainer.init.seed`"),
        ("trainer.init.loop.max_step", 2, "Did you mean 'max_steps'"),
        ("trainer.init.weight_decay", 0.1, "`trainer.init.optimizer.NAME.weight_decay`"),
        ("trainer.init.batch_size", 2, "`trainer.fit.train_dataloader.batch_size`"),
        ("trainer.init.checkpoint_path", None, "`runconfig.checkpoint_path`"),
        ("trainer.loop", {"max_steps": 2}, "`trainer.init.loop`"),
        ("trainer.init.backend.retrace_every_iteration", True, "not supported"),
        ("trainer.init.model.moe", {"num_experts": 8}, "not supported by this model"),
        ("trainer.init.schedulers", [{"LinearWD": {}}], "schedules the weight decay"),
        ("train_input", {"data_dir": "sample://text", "batch_size": 2}, "`trainer.fit.train_dataloader`"),
    ],
)
def test_advice_in_the_trainer_dialect(path, value, expected):
    check_advice("gpt2", to_trainer_dialect(tiny("gpt2")), path, value, expected)


@pytest.mark.parametrize(
    "path, value, expected",
    [
        ("optimizer.learning_rate.warmup_steps", 5, "not supported by this schedule"),
        ("optimizer.learning_rate.cylce", True, "Did you mean 'cycle'"),
        ("optimizer.learning_rate.weight_decay", 0.1, "belongs under `optimizer`"),
        ("train_input.mixture.0.data_subet", "0-0.5", "Did you mean 'data_subset'"),
    ],
)
def test_advice_inside_a_value(path, value, expected):
    params = tiny("gpt2")
    params["optimizer"]["learning_rate"] = {"scheduler": "Linear", **LINEAR}
    params["train_input"]["mixture"] = [{"data_dir": params["train_input"].pop("data_dir"), "weight": 1}]
    check_advice("gpt2", params, path, value, expected)


@pytest.mark.parametrize(
    "path, wrong",
    [
        ("optimizer.optimizer_type", "AdamWW"),
        ("optimizer.learning_rate.scheduler", "Linaer"),
        ("optimizer.learning_rate.scheduler", "LinaerLR"),
    ],
)
def test_a_suggested_name_works(path, wrong):
    params = tiny("gpt2")
    params["optimizer"]["learning_rate"] = {"scheduler": "Linear", **LINEAR}
    put(params, path, wrong)
    (advice,) = complaints("gpt2", params)
    put(params, path, re.search(r"Did you mean '(\w+)'\?$", advice)[1])
    assert complaints("gpt2", params) == []


def test_a_data_processor_that_we_lack_is_not_taken_for_one_of_ours():
    (message,) = complaints("gpt2", tiny("gpt2", "train_input.data_processor=GptTextDataProcessor"))
    assert "not supported" in message and "Did you mean" not in message and message.endswith("leave this key out.")
    assert not complaints("gpt2", tiny("gpt2"))


def test_schedulers_side_by_side_work_under_sequential():
    params, schedulers = to_trainer_dialect(tiny("gpt2")), [{"LinearLR": LINEAR}, {"CosineDecayLR": LINEAR}]
    put(params, "trainer.init.schedulers", schedulers)
    assert "put them under SequentialLR" in complaints("gpt2", params)[0]
    put(params, "trainer.init.schedulers", [{"SequentialLR": {"schedulers": schedulers}}])
    assert complaints("gpt2", params) == []


@pytest.mark.parametrize("name", [*FIVE, *HEADS, "llama", "gptj"])
@pytest.mark.parametrize("section", ["model", "train_input", "optimizer"])
def test_no_vendor_key_is_called_a_typo(name, section):
    params = tiny(name)
    params[section] = dict.fromkeys(vendor_keys.KEYS[section]) | params[section]
    found = complaints(name, params)
    assert any("not supported" in advice for advice in found)
    assert not [advice for advice in found if re.search("unknown key|Did you mean|belongs", advice)]


@needs_shared
def test_the_vendors_files_for_other_decoders_have_no_typos():
    folder = SHARED / "compat/configs"
    paths = [path for name in ("llama", "mistral", "gptj", "gpt-neox") for path in folder.glob(f"*/{name}/*.yaml")]
    assert len(paths) > 20
    found = [advice for path in paths for advice in complaints("gpt2", path)]
    assert any("not supported" in advice for advice in found)
    assert not [advice for advice in found if re.search("unknown key|Did you mean|has no key|belongs", advice)]


@pytest.mark.parametrize(
    "flags, advice, mended",
    [
        ({"execution_strategy": "pipeline", "weight_store": "store"}, "Leave one out", {"weight_store": None}),
        ({"execution_strategy": "pipeline", "num_csx": 2}, "Leave out num_csx", {"num_csx": 1}),
        (
            {"execution_strategy": "pipeline", "num_csx": 2},
            "stream the weights",
            {"execution_strategy": "weight_streaming"},
        ),
        ({"num_csx": 11}, "lower num_csx", {"num_csx": 10}),
        ({"system": "cs22"}, "Did you mean 'cs2'", {"system": "cs2"}),
        ({"target_device": "CPU", "compile_only": True}, "Leave one out", {"compile_only": False}),
    ],
)
def test_the_devices_advice(flags, advice, mended):
    flags = {"target_device": "CSX", "max_steps": 1} | flags
    with pytest.raises(ModelZooError, match=advice):
        fit(**flags)
    assert fit(**flags | mended).step == 1


def test_each_way_to_fit_a_batch_that_is_too_large():
    def compiles(micro_batch_size, **flags):
        params = tiny("gpt2", f"train_input.micro_batch_size={micro_batch_size}", "runconfig.mode=train")
        return train("gpt2", params, 1, "CSX", system="small.yaml", compile_only=True, **flags).report["ok"]

    Path("small.yaml").write_text("fabric_width: 10\nfabric_height: 10\ncore_memory_bytes: 20000\n")
    with pytest.raises(RunError) as caught:
        compiles("disable")
    rows, systems = re.search(r"to auto, or to (\d+) or less; or use --num_csx (\d+)", str(caught.value)).groups()
    assert compiles("auto") and compiles(rows) and compiles("disable", num_csx=int(systems))


def test_a_runs_params_read_back_with_their_strings():
    strings = {"a": "1e-4", "b": "3e5", "c": "none", "d": "None", "e": 1e-8}
    result = fit(Line, points, *(f"model.{key}={value!r}" for key, value in strings.items()))
    assert load_params(result.model_dir / "params.yaml")["model"] == strings


@given(st.one_of(st.text("0123456789eE+-._"), st.sampled_from(["none", "NONE", ".Inf", "~", "\u201ca"]), st.text()))
def test_any_string_round_trips(text):
    written = yaml_file.dump({"key": [text]})
    assert yaml_file.parse(written, "x", Problems()) == yaml.safe_load(written) == {"key": [text]}
