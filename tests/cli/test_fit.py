"""`modelzoo fit`, `validate` and `validate_all`."""

import json
from pathlib import Path

import pytest
import yaml
from helpers import SHARED, needs_shared, tiny, train

from modelzoo.cli.main import main
from modelzoo.common.params.load import read_params
from modelzoo.common.params.writing import to_trainer_dialect
from modelzoo.common.trainer import Results
from modelzoo.models.catalog import model_folder
from modelzoo.models.recognition import model_of_params

SITE_FLAGS = ["--job_labels", "name=gpt", "team=a", "--mount_dirs", "/home", "/software", "--python_paths", "/home/src"]


def written(params, name="params.yaml"):
    Path(name).write_text(yaml.safe_dump(params))
    return name


def test_a_site_guides_commands_run_with_their_first_word_changed(capsys):
    params = tiny("gpt2", "runconfig.max_steps=4", "runconfig.checkpoint_steps=2", "runconfig.target_device=CSX")
    file = written(to_trainer_dialect(params))
    main(["fit", file, "--model_dir", "out", "--num_csx", "2", *SITE_FLAGS, "--set", "runconfig.eval_steps=1"])
    shown = capsys.readouterr().out
    assert "on CSX" in shown and shown.count("runconfig.job_labels") == shown.count("runconfig.mount_dirs") == 1
    assert Results(Path("out")).losses == train("gpt2", params, steps=4, device="CSX").losses

    main(["validate", file, "--target_device", "cpu", "-o", "one", "--checkpoint_path", "out/checkpoint_2.mdl"])
    main(["validate_all", file, "--target_device", "CPU", "-o", "all", "--checkpoint_path", "out"])
    one, every = (Results(Path(folder)).history for folder in ("one", "all"))
    assert [(record["mode"], record["step"]) for record in every] == [("eval", 2), ("eval", 4)] and one == every[:1]


def test_the_command_decides_the_mode_and_a_folder_the_model():
    main(["new", "mine"])
    params = yaml.safe_load(Path("mine/params.yaml").read_text()) | {"runconfig": {"mode": "eval"}}
    main(["fit", written(params), "--model", "mine", "--max_steps", "2"])
    assert [record["mode"] for record in Results(Path("model_dir")).history] == ["train", "eval"]


@needs_shared
def test_each_vendor_file_gets_its_own_network():
    files = [path for path in (SHARED / "compat/configs").glob("*/*/*.yaml") if not path.parent.name.endswith("_tf")]
    assert len(files) > 170
    for path in files:
        expected = model_folder(path.parent.name.replace("bert_", "bert/"))
        assert model_folder(model_of_params(read_params(path))).path == expected.path, path


@needs_shared
@pytest.mark.parametrize(
    "file",
    ["1.9.1/bert_qa/*", "2.2.1/t5/*small*", "2.10.0/fc_mnist/params.yaml", "2.10.0/gpt3/sparsity*125m_rigl75.yaml"],
)
def test_a_vendor_file_validates_without_its_data(file):
    main(["fit", str(min((SHARED / "compat/configs").glob(file))), "--validate_only", "-o", "out"])
    assert json.loads(Path("out/compile/report.json").read_text())["ok"]


@pytest.mark.parametrize(
    "model, message",
    [
        ({"name": "vision_transformer"}, "params.yaml:2: model.name: modelzoo has no model 'vision_transformer'"),
        ({"patch_size": [16, 16], "nonlinearity": "gelu"}, "patch_size belongs to a model that modelzoo lacks"),
        ({"name": "esm2"}, "modelzoo new DIR --from NAME"),
        ({"name": "btlm"}, "--set model.name=gpt2"),
        ({"name": "lama"}, "Did you mean 'llama'"),
        ({"width": 3}, "its keys imply none"),
    ],
)
def test_a_model_that_we_lack_is_named_with_the_way_to_port_it(model, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["fit", written({"model": model})])
    assert message in capsys.readouterr().err
