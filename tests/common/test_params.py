"""Dialects, and params files as people really write them."""

from collections import Counter
from pathlib import Path
from unittest import mock

import pytest
import yaml
from helpers import FIVE, HEADS, SHARED, Line, fit, needs_shared, points, tiny, train
from hypothesis import given
from hypothesis import strategies as st

from modelzoo.common.model_spec import ModelSpec
from modelzoo.common.params import Section, load, load_params, yaml_file
from modelzoo.common.params.problems import Origin, ParamsError, Problems
from modelzoo.common.params.runconfig import Batching
from modelzoo.common.params.writing import to_trainer_dialect
from modelzoo.common.run_utils import run
from modelzoo.common.trainer.run import without_weights
from modelzoo.common.trainer.run_spec import resolve, translate
from modelzoo.errors import InputError
from modelzoo.models.catalog import MODELS, model_folder, shipped_params

LEGACY = """\
model:
  depth: 1
  hidden_size: 8
train_input:
  data_dir: sample://digits
  batch_size: 4
optimizer:
  optimizer_type: SGD
  learning_rate: 1e-4
  momentum: 0.9
runconfig:
  max_steps: 1e3
"""


def run_spec(name, source, overrides=(), **flags):
    model = ModelSpec.of(*model_folder(name).code())
    return resolve(model, translate(model, source, overrides, flags))


def settings(content, *overrides, name="fc_mnist"):
    Path("p.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return run_spec(name, "p.yaml", overrides)


def test_numbers_in_a_file_and_in_set():
    read = settings(LEGACY, "optimizer.weight_decay=1e-08", "runconfig.log_steps=1_000", "runconfig.seed=010")
    assert (read.config.max_steps, read.config.log_steps, read.config.seed) == (1000, 1000, 10)
    assert (read.params["optimizer"]["learning_rate"], read.recipe.arguments["weight_decay"]) == (1e-4, 1e-8)


def test_all_mistakes_come_together_with_their_lines():
    text = LEGACY.replace("hidden_size", "hiden_size").replace("momentum", "momentun").replace("1e3", "yes")
    with pytest.raises(InputError) as caught:
        settings(text, "train_input.batch_size=-1")
    assert str(caught.value).splitlines()[1:] == [
        "  --set: train_input.batch_size: expected greater than 0, got -1.",
        "  p.yaml:3: model.hiden_size: unknown key. Did you mean 'hidden_size'?",
        "  p.yaml:10: optimizer.momentun: unknown key. Did you mean 'momentum'?",
        "  p.yaml:12: runconfig.max_steps: this is not a switch, so it cannot be true.",
    ]


@pytest.mark.parametrize(
    "content",
    [LEGACY.encode("utf-8-sig"), LEGACY.encode("utf-16"), LEGACY.encode("utf-32"), LEGACY.replace("\n", "\r\n"),
     LEGACY.replace("\n", "\r"), f"---\n{LEGACY}...\n", LEGACY + "  max_steps: 1000\n"],
)  # fmt: skip
def test_other_ways_to_save_the_same_file(content):
    assert settings(content).params == settings(LEGACY).params


@pytest.mark.parametrize(
    "content, message",
    [
        ("", "is empty"),
        ("# nothing\n", "is empty"),
        (LEGACY.replace("  ", "\t"), "p.yaml:2: a tab"),
        (LEGACY.replace("  ", ""), "indentation is lost"),
        (LEGACY.replace("  ", "\u00a0\u00a0"), "no-break"),
        (LEGACY.replace("depth: 1", "depth:1"), "p.yaml:2: the colon needs a space"),
        (LEGACY.replace("SGD", "\u201cSGD\u201d"), "p.yaml:8: .*curly quotes"),
        (LEGACY.replace("sample://digits", r'"C:\new\table"'), "p.yaml:5: a backslash"),
        (LEGACY.replace("1e-4", "0,001"), "p.yaml:9: .*expected a number"),
        (LEGACY.replace("1e3", "1,000"), "p.yaml:12: .*expected an integer"),
        (LEGACY.replace("1e3", "1:30"), "p.yaml:12: .*expected an integer"),
        (LEGACY.replace("0.9", ".nan"), "p.yaml:10: .*finite"),
        (LEGACY + "  max_steps: 5\n", "p.yaml:13: `max_steps` is also on line 12"),
        (LEGACY + "# caf\xe9\n", None),
        ((LEGACY + "# caf\xe9\n").encode("cp1252"), "p.yaml:13: byte 0xE9 is not UTF-8"),
        (LEGACY + "---\nmodel: {}\n", "second document"),
        (LEGACY + "sparcity: {sparsity: 0.5}\n", "p.yaml:13: There is no section `sparcity`. Did you mean 'sparsity'"),
        (LEGACY.replace("runconfig", "run_config"), "Did you mean 'runconfig'"),
        ("model: !!python/object/apply:os.getcwd []\n", "plain data"),
        ("trainer:\n  init:\n    loop: {max_step: 3}\n", "p.yaml:3: .*Did you mean 'max_steps'"),
        ("trainer:\n  init:\n    callbacks: [{SelectiveGrad: {}}]\n", "SelectiveGrad changes training"),
    ],
)
def test_a_mistake_names_its_cause(content, message):
    if message is None:
        assert settings(content).params == settings(LEGACY).params
    else:
        with pytest.raises(InputError, match=message):
            settings(content)


@pytest.mark.parametrize(
    "content",
    ["a: " + "[" * 50_000, "a: &a [*a]", "#" * 2_000_000,
     "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))],
    ids=["nesting", "cycle", "size", "aliases"],
)  # fmt: skip
def test_limits(content):
    with pytest.raises(InputError, match="limit"):
        settings(content)


values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(10**9), 10**9)
    | st.floats(allow_nan=False)
    | st.text("abc xyz/_-#:", min_size=1),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("abcd", min_size=1), inner, max_size=3),
)


@given(values, st.booleans())
def test_the_reader_inverts_pyyamls_writer(value, flow):
    assert yaml_file.parse(yaml.safe_dump({"key": value}, default_flow_style=flow), "x", Problems()) == {"key": value}


@given(st.data())
def test_any_value_anywhere_is_accepted_or_refused_but_never_crashes(data):
    params = yaml.safe_load(data.draw(st.sampled_from([LEGACY, shipped_params("fc_mnist")["tiny"].read_text()])))
    parent, node = None, params
    while isinstance(node, dict | list) and node and (parent is None or data.draw(st.integers(0, 4))):
        parent, key = node, data.draw(st.sampled_from(list(node) if isinstance(node, dict) else range(len(node))))
        node = node[key]
    parent[key] = data.draw(values)
    try:
        assert settings(yaml.safe_dump(params)).mode.startswith("train")
    except InputError as error:
        assert "p.yaml" in str(error)


def test_the_dialects_mean_the_same():
    schedule = {"initial_learning_rate": 0, "end_learning_rate": 0.1}
    old = {"optimizer_type": "AdamW", "weight_decay_rate": 0.1, "beta2": 0.9, "max_gradient_norm": 1}
    old = {
        "model": {"use_bfloat16": False, "mixed_precision": True},
        "optimizer": old,
        "runconfig": {"keep_checkpoint_max": 2},
    }
    init = {
        "optimizer": {"AdamW": {"weight_decay": 0.1, "betas": [0.9, 0.9]}},
        "callbacks": [{"KeepNCheckpoints": {"n": 2}}],
    }
    init["precision"] = {"fp16_type": "float16", "max_gradient_norm": 1}
    assert load_params(old) == load_params({"trainer": {"init": init}})
    loose = {
        "trainer": {"init": {"schedulers": {"LinearLR": schedule}}},
        "fit": {"train_dataloader": {"batch_size": 2}},
    }
    read = load_params(loose, ["train_input.batch_size=3"])
    assert (read["optimizer"]["learning_rate"], read["train_input"]) == (
        {"scheduler": "LinearLR", **schedule},
        {"batch_size": 3},
    )


def test_a_users_keys_are_free_but_never_silently_ignored(capsys):
    fit(Line, points, "model.colour=red", "runconfig.num_wgt_servers=3")
    out = capsys.readouterr().out
    assert "Not read while the model and loaders were built: model.colour" in out
    assert "No effect here: runconfig.num_wgt_servers" in out
    with pytest.raises(InputError, match=r"model\.dropuot: .*Did you mean 'dropout'"):
        fit(Line, points, "model.dropuot=0.5")
    with pytest.raises(InputError, match=r"reads model\.width, which is not set\. There is a `widht`"):
        fit(lambda params: params["model"]["width"], points, "model.widht=3")


def test_default_params_fn_may_mutate_or_return():
    def mutate(params):
        params["runconfig"].setdefault("max_steps", 2)

    params = {"train_input": {"batch_size": 4}, "optimizer": {"optimizer_type": "SGD", "learning_rate": 0.1}}
    assert run(Line, points, None, mutate, params=params, model_dir="a").step == 2
    assert run(Line, points, None, lambda given: given | {"runconfig": {"max_steps": 3}}, params=params).step == 3


@pytest.mark.parametrize(
    "name, override, message",
    [
        ("bert", "model.vocab_size=100", "vocab_size is 100.*has 1024 ids"),
        ("bert", "model.max_position_embeddings=32", "have 64 tokens.*max_position_embeddings is 32"),
        ("bert", "train_input.data_dir=nowhere", "no data folder nowhere"),
        ("fc_mnist", "train_input.data_dir=nowhere", "data_dir: nowhere does not exist"),
        ("fc_mnist", "model.num_classes=5", "num_classes is 5, but the data needs 10"),
        ("gpt2", "model.num_heads=5", r"hidden_size \(64\) must be a multiple"),
        ("unet", "model.input_channels=3", "input_channels is 3.*needs 1"),
    ],
)
def test_params_that_do_not_fit_the_data_name_both_sides(name, override, message):
    with pytest.raises(InputError, match=message):
        train(name, tiny(name, override), 1)


def build_without_weights(name, path):
    return without_weights(run_spec(name, path, validate_only=True))


CEREBRAS_GPT = {"111m": 111_050_496, "256m": 255_977_024, "590m": 590_310_912, "1p3b": 1_315_723_264}
CEREBRAS_GPT |= {"2p7b": 2_651_553_280, "6p7b": 6_658_404_352, "13b": 12_853_386_240}
SIZES = {f"gpt3 cerebras_gpt_{size}": count for size, count in CEREBRAS_GPT.items()}
SIZES |= {"gpt2 small": 124_439_808, "gpt2 xl": 1_557_611_200, "bert base": 110_106_428, "t5 small": 60_506_624}
SIZES |= {"llama smollm2_135m": 134_515_008, "llama llama2_7b": 6_738_415_616, "llama llama2_70b": 68_976_648_192}
SIZES |= {"llama llama3p2_1b": 1_235_814_400, "llama llama3p1_8b": 8_030_261_248, "llama llama3p1_70b": 70_553_706_496}
SIZES |= {"mistral 7b": 7_241_732_096, "gptj 6b": 6_050_882_784}
SIZES |= {"gpt-neox pythia_160m": 162_322_944, "gpt-neox 20b": 20_554_567_680}


@pytest.mark.parametrize("name", MODELS)
def test_shipped_params_are_valid_and_have_the_published_sizes(name):
    for stem, path in shipped_params(name).items():
        assert "trainer" in yaml.safe_load(path.read_text())
        run_spec(name, path, validate_only=True)
        if size := SIZES.get(f"{name} {stem}"):
            assert sum(weight.numel() for weight in build_without_weights(name, path).parameters()) == size


def vendor_files(release):
    """Those for the models that we have, each with our name for it."""
    paths = sorted((SHARED / "compat/configs").glob(f"{release}/*/*.yaml"))
    named = [(path.parent.name.replace("bert_", "bert/"), path) for path in paths]
    return [(name, path) for name, path in named if name in MODELS]


@needs_shared
@pytest.mark.parametrize("release", ["1.7.1", "1.9.1", "2.2.1", "2.3.1", "2.4.3", "2.10.0"])
def test_every_vendor_file_builds_its_model(release):
    files = vendor_files(release)
    assert len(files) >= {"2.3.1": 6, "2.4.3": 2}.get(release, 26)
    for name, path in files:
        assert all(weight.is_meta for weight in build_without_weights(name, path).parameters())


@pytest.mark.parametrize("name", [*FIVE, *HEADS, "llama", "gptj"])
def test_params_are_translated_and_each_section_validated_once(name):
    params, validated = tiny(name), Counter()
    validate = Section.model_validate.__func__

    def counting(schema, given):
        validated[schema] += 1
        return validate(schema, given)

    with (
        mock.patch.object(Section, "model_validate", classmethod(counting)),
        mock.patch.object(load, "Problems", wraps=Problems) as translations,
    ):
        train(name, params, 1)
    spec = ModelSpec.of(*model_folder(name).code())
    assert translations.call_count == 1
    # The keys of a data section are validated for `train_input` and for `eval_input`.
    assert {schema for schema, times in validated.items() if times > 1} == {spec.train_data.config, Batching}
    assert max(validated.values()) == 2 and validated[spec.config] == 1


def test_a_section_that_the_users_code_edits_is_read_afresh():
    model_fn, *loaders = model_folder("fc_mnist").code()

    def wider(params):
        params["model"]["hidden_sizes"] = [7]
        return model_fn(params)

    assert run(wider, *loaders, params=tiny("fc_mnist"), max_steps=1).model.last_layer.in_features == 7


def test_a_model_takes_its_typed_config():
    model_fn = model_folder("gpt2").code()[0]
    config = model_fn.params_schema(vocab_size=11, hidden_size=8, num_heads=2, num_hidden_layers=1, filter_size=8)
    assert model_fn(config).config is config and model_fn(config).lm_head.weight.shape == (11, 8)


@pytest.mark.parametrize(
    "name, key, setting, norm",
    [("gpt2", "use_rms_norm", True, "rmsnorm"), ("gpt2", "use_rms_norm", False, "layernorm"),
     ("t5", "use_t5_layer_norm", False, "layernorm"), ("t5", "use_t5_layer_norm", True, "rmsnorm")],
)  # fmt: skip
def test_old_spellings_are_translated_before_a_model_sees_them(name, key, setting, norm):
    schema = model_folder(name).code()[0].params_schema
    assert schema.read({key: setting}, "model").norm_type == norm
    with pytest.raises(InputError, match=f"model.{key}: expected true or false"):
        schema.read({key: "rms"}, "model")


def test_mistakes_are_data():
    with pytest.raises(ParamsError) as caught:
        settings(LEGACY.replace("1e-4", "{scheduler: StepLR, initial_learning_rate: 1, step_size: 0, gamma: 1}"))
    (problem,) = caught.value.problems
    assert (problem.origin, problem.path) == (Origin("p.yaml", 9), ("optimizer", "learning_rate", "step_size"))


def test_a_schedule_from_python_may_be_a_function():
    params = tiny("fc_mnist", exact=True)
    schedule = {"scheduler": "LambdaLR", "initial_learning_rate": 0.08, "lr_lambda": lambda step: 0.5**step}
    params["optimizer"]["learning_rate"] = schedule
    results = train("fc_mnist", params, 3, mode="train")
    assert [record["lr"] for record in results.history] == [0.08, 0.04, 0.02]


def meaning(spec):
    rates = [[schedule.lr_at(step) for step in (0, 1, 99, 1499, 20_000, 10**6)] for schedule in spec.recipe.schedules]
    optimizer = spec.recipe.config.model_dump(exclude={"learning_rate", "tagged_schedulers"})
    sections = [(section.name, section.config, section.micro_batch_size) for section in spec.sections]
    model = spec.model.config.read(spec.params, "model")
    return rates, optimizer, sections, model.model_dump(), spec.config.model_dump(), spec.precision.model_dump()


def assert_written_back(name, path):
    spec = run_spec(name, path, validate_only=True)
    for written in (spec.resolved, to_trainer_dialect(spec.resolved)):
        Path("written.yaml").write_text(yaml.safe_dump(written))
        assert meaning(run_spec(name, "written.yaml")) == meaning(spec), path


@pytest.mark.parametrize("name", MODELS)
def test_resolved_params_are_written_back_in_either_dialect(name):
    for path in shipped_params(name).values():
        assert_written_back(name, path)


@needs_shared
def test_the_vendors_params_are_written_back_in_either_dialect():
    files = vendor_files("*")
    assert len(files) > 100
    for name, path in files:
        assert_written_back(name, path)
