"""The product from the outside: scripts, forks and exit statuses."""

import gzip
import json
import re
import shutil
import textwrap
from pathlib import Path

import pytest
from helpers import FIVE, ROOT, SHARED, needs_shared, python

from modelzoo.cli.main import COMMANDS, main
from modelzoo.common.run_utils import ModelFolder, run
from modelzoo.common.trainer.results import Results
from modelzoo.data_preprocessing.samples import DIGITS
from modelzoo.models import load


def test_help_and_text_preprocessing_load_no_torch():
    Path("a.txt").write_text("some text")
    script = f"""
        import contextlib, sys
        from modelzoo.cli.main import main
        for command in {[[], *([name] for name in COMMANDS), ["preprocess", "lm"], ["run", "bert"]]}:
            with contextlib.suppress(SystemExit):
                main([*command, "--help"])
        main("preprocess tokenizer --input_dir a.txt --output_dir t".split())
        main("preprocess lm --input_dir a.txt --output_dir s --tokenizer t".split())
        main(["inspect", "s"])
        assert "torch" not in sys.modules
    """
    assert len(re.findall("^examples?:", python("-c", textwrap.dedent(script)), re.MULTILINE)) == len(COMMANDS) + 3


@pytest.mark.parametrize(
    "command, message",
    [
        ("run bret", "Did you mean 'bert'"),
        ("run bert --params tinny", "Did you mean 'tiny'"),
        ("run bert --max_step 3", "Did you mean --max_steps"),
        ("analyze-input bert --params tiny --seconds long", "--seconds: invalid float value"),
        ("run bert --set hidden_size=3", "SECTION.KEY=VALUE"),
        ("run bert CPU --compile_only", "emulated device"),
        ("run fc_mnist --checkpoint_path ./missing.mdl", "no file or folder"),
        ("preprocess lm --input_dir x --output_dir y", "--tokenizer"),
        ("inspect ./nothing", "no file or folder"),
    ],
)
def test_bad_input_is_one_line_and_status_2(command, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(command.split())
    err = capsys.readouterr().err
    assert message in err and err.count("\n") == 1


@pytest.mark.parametrize("source", [*FIVE, "blank"])
def test_a_fork_runs_its_own_edited_code(source):
    main(["new", "my_model", "--from", source])
    path = Path("my_model/model.py")
    name = re.search(r"build_model = (\w+)", path.read_text())[1]
    path.write_text(
        path.read_text() + f"\nplain = {name}.forward\n{name}.forward = lambda *args: plain(*args) + 1000\n"
    )
    folder = ModelFolder("my_model")
    results = run(*folder.code(), params="my_model/params.yaml", max_steps=1, mode="train")
    assert results.losses[0] > 100
    assert type(load(results.checkpoint, model_fn=folder.code()[0])).__module__.startswith("model_")


def test_a_forks_own_test_passes():
    main(["new", "my-model"])
    assert "2 passed" in python("-m", "pytest", "-q", cwd="my-model")


def test_a_hand_made_copy_runs_its_own_code_and_keeps_its_tracebacks():
    shutil.copytree(ROOT / "models/bert", "elsewhere")
    path = Path("elsewhere/model.py")
    path.write_text(path.read_text().replace("        segments = positions = None\n", "        1 / 0\n"))
    out = python("elsewhere/qa/run.py", "--params", ROOT / "configs/bert/qa/tiny.yaml", status=1)
    assert "Traceback" in out and "ZeroDivisionError" in out and "elsewhere/model.py" in out


def test_generate_and_inspect_a_trained_model(capsys):
    main(["run", "gpt2", "--max_steps", "2", "--mode", "train"])
    texts = []
    for seed in ("1", "1", "2"):
        capsys.readouterr()
        main(
            [
                "generate",
                "model_dir",
                "--prompt",
                "The loop",
                "--max_new_tokens",
                "80",
                "--seed",
                seed,
                "--top_p",
                "0.9",
            ]
        )
        texts.append(capsys.readouterr().out)
    assert texts[0].startswith("The loop") and texts[0] == texts[1] != texts[2]
    main(["inspect", "model_dir"])
    assert "step 2, 169,728 parameters" in capsys.readouterr().out


@needs_shared
@pytest.mark.parametrize("data, device", [("torchvision", "CSX"), ("random", "CPU"), ("random", "CSX")])
def test_the_porting_guide_runs_unchanged(data, device):
    guide = (SHARED / "guides/porting-guide.txt").read_text()
    blocks = [textwrap.dedent(block) for block in re.findall(r"```\w+[^\n]*\n(.*?)```", guide, re.DOTALL)]

    def block(marker):
        return next(text for text in blocks if marker in text)

    Path("model.py").write_text(block("class MNISTModel"))
    Path("data.py").write_text(block("datasets.MNIST" if data == "torchvision" else "def get_random_dataloader"))
    Path("run.py").write_text(block("def main"))
    Path("params.yaml").write_text(block("trainer:"))
    for split in ("train", "val"):
        (raw := Path(f"data/mnist/{split}/MNIST/raw")).mkdir(parents=True)
        for path in DIGITS.glob("*.gz"):
            (raw / path.stem).write_bytes(gzip.decompress(path.read_bytes()))
    own = [
        f"--set={section}_input.{key}"
        for section in ("train", "eval")
        for key in ("num_classes=10", "num_examples=300")
    ]
    # The guide's ten layers take thousands of steps to leave the untrained loss of 2.3. One layer takes a few dozen.
    faster = ["--set=model.depth=1", "--set=optimizer.learning_rate=0.03", "--max_steps=200"]
    python("run.py", device, "--params", "params.yaml", *faster, *own * (data == "random"))
    *_, trained, evaluated = Results(Path("model_dir")).history
    assert (trained["mode"], evaluated["mode"]) == ("train", "eval")
    assert trained["loss"] < 1.5 and evaluated["loss"] < 1.5


def test_the_vendors_imports_resolve_and_a_missing_tensorflow_is_explained():
    script = """
        import sys
        sys.modules["tensorflow"] = None
        from cerebras.modelzoo.common.run_utils import run
        from cerebras.pytorch.metrics import AccuracyMetric, DiceCoefficientMetric, MeanIOUMetric, PerplexityMetric
        import modelzoo.common.pytorch.metrics as ours
        assert AccuracyMetric is ours.AccuracyMetric and sys.argv[1:] == ["--flag"]
        from cerebras.models.common.estimator.tf.cs_estimator import CerebrasEstimator
    """
    Path("script.py").write_text(textwrap.dedent(script))
    output = python("-m", "modelzoo.compat", "script.py", "--flag", status=2)
    assert output == "Error: The estimator needs tensorflow-cpu. Install it with: pip install tensorflow-cpu\n"


def test_the_analyzer_flags_a_slow_loader_and_passes_a_fast_one(capsys):
    def verdict(*arguments):
        with pytest.raises(SystemExit, match="0"):
            main(["analyze-input", *arguments, "--seconds", "0.3", "--workers", "0,1"])
        return json.loads(Path("model_dir/input_analysis.json").read_text())

    assert not verdict("fc_mnist")["starves"] and "keeps up" in capsys.readouterr().out
    main(["new", "slow", "--from", "fc_mnist"])
    path = Path("slow/data.py")
    path.write_text(
        path.read_text().replace("        if margin :=", "        __import__('time').sleep(0.1)\n        if margin :=")
    )
    slow = verdict("slow")
    assert slow["starves"] and f"--cpus-per-task={slow['workers'] + 1}" in capsys.readouterr().out
