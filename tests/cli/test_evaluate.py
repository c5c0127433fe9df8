"""`modelzoo evaluate` against lm-eval's own Hugging Face back end, on local tasks of each request type."""

import json
import random
from pathlib import Path

import pytest
import torch
import transformers as hf
import yaml
from helpers import tiny, train
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from twins import WORDS, refusal, save_decoder, save_twin

from modelzoo.cli.main import main

lm_eval = pytest.importorskip("lm_eval")
from lm_eval.models.huggingface import HFLM  # noqa: E402
from lm_eval.tasks import TaskManager  # noqa: E402

GENERATION = {"until": [" is", "hot"], "max_gen_toks": 12}
TASKS = {
    "choice": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "label"},
    "cloze": {"output_type": "loglikelihood", "doc_to_target": " {{choices[label]}}"},
    "rolling": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "{{text * 3}}"},
    "writing": {"output_type": "generate_until", "doc_to_target": "{{choices[label]}}", "generation_kwargs": GENERATION},
}  # fmt: skip
TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    """Some of the texts are longer than the models' 32 positions."""
    folder, draw = tmp_path_factory.mktemp("tasks"), random.Random(0)
    with (folder / "data.jsonl").open("w") as file:
        for length in (1, 3, 4, 9, 14, 20, 40):
            choices = [draw.choice(WORDS), draw.choice(WORDS), " ".join(draw.choices(WORDS, k=3))]
            print(json.dumps({"text": " ".join(draw.choices(WORDS, k=length)), "choices": choices, "label": length % 3}), file=file)  # fmt: skip
    data = {"data_files": {"test": str(folder / "data.jsonl")}, "cache_dir": str(folder / "cache")}
    variants = {
        "beams": TASKS["writing"] | {"generation_kwargs": GENERATION | {"num_beams": 4}},
        "endless": TASKS["writing"] | {"generation_kwargs": {"until": ["."]}},
        "absent": TASKS["cloze"] | {"dataset_kwargs": {"data_files": {"test": "absent.jsonl"}}},
        "unsafe": TASKS["writing"] | {"unsafe_code": True},
        "prefilled": TASKS["choice"] | {"gen_prefix": "the kettle"},
    }
    for name, keys in (TASKS | variants).items():
        task = {"task": name, "dataset_path": "json", "dataset_kwargs": data, "test_split": "test", "doc_to_text": "{{text}}"}  # fmt: skip
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(task | keys))
    return folder


@pytest.fixture(autouse=True)
def without_slow_extras(monkeypatch):
    """Indexing lm-eval's own tasks, and describing the machine, take seconds each."""
    original = TaskManager.__init__
    monkeypatch.setattr(TaskManager, "__init__", lambda self, **keys: original(self, **keys, include_defaults=False))
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda results: None)
    monkeypatch.setattr("lm_eval.api.metrics.bootstrap_stderr", lambda *args, **keys: 0.0)


def save_model(name, adds_bos):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    text = [" ".join(WORDS), "user: assistant: system:\n"]
    backend.train_from_iterator(text, trainers.BpeTrainer(vocab_size=99, special_tokens=["<s>", "</s>"], show_progress=False))  # fmt: skip
    if adds_bos:
        backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    tokenizer.chat_template = TEMPLATE
    keys = {"vocab_size": len(tokenizer), "bos_token_id": 0, "eos_token_id": 1}
    if name == "gpt2":
        torch.manual_seed(0)
        config = hf.GPT2Config(**keys, n_positions=32, n_embd=32, n_layer=2, n_head=4, initializer_range=0.3)
        model = hf.GPT2LMHeadModel(config)
    else:
        model = save_decoder(name, **keys)
    model.generation_config.repetition_penalty = 1.3 if name == "gptj" else 1.0
    model.save_pretrained("twin")
    tokenizer.save_pretrained("twin")


def evaluate(source, tasks, names, *flags):
    main(["evaluate", source, "--tasks", names, "--include_path", str(tasks), "--model_dir", "scores", *flags])
    return json.loads(max(Path("scores/lm_eval").glob("results_*.json")).read_text())


def near(values, rel):
    return [pytest.approx(value, rel=rel) if isinstance(value, float) else value for value in values]


def flat(value):
    return [leaf for item in value for leaf in flat(item)] if isinstance(value, list | tuple) else [value]


@pytest.mark.parametrize(
    "name, names, flags, options",
    [
        *((name, list(TASKS), [], {}) for name in ("gpt2", "llama", "mistral", "gptj", "gpt-neox")),
        ("llama", ["choice", "writing"], ["--num_fewshot", "1", "--limit", "4"], {"num_fewshot": 1, "limit": 4}),
        ("llama", ["prefilled", "writing"], ["--chat", "--system", "note"], {"apply_chat_template": True, "system_instruction": "note"}),
    ],
)  # fmt: skip
def test_the_scores_and_every_answer_are_those_of_the_hugging_face_back_end(name, names, flags, options, tasks):
    save_model(name, adds_bos=name in ("llama", "mistral"))
    ours = evaluate("twin", tasks, ",".join(names), "--batch_size", "3", "--log_samples", *flags)
    theirs = lm_eval.simple_evaluate(
        HFLM("twin", device="cpu", batch_size=1), tasks=names, task_manager=TaskManager(include_path=tasks), **options
    )
    for task in names:
        assert list(ours["results"][task].values()) == near(theirs["results"][task].values(), 1e-3)
        (path,) = Path("scores/lm_eval").glob(f"samples_{task}_*.jsonl")
        answers = flat([json.loads(line)["resps"] for line in path.read_text().splitlines()])
        assert answers == near(flat([sample["resps"] for sample in theirs["samples"][task]]), 1e-5)
        assert len(set(answers)) > 2


def test_a_checkpoint_of_ours_scores_as_its_export_does_and_no_scores_are_replaced(tasks):
    run = str(train("llama", tiny("llama"), 5).model_dir)
    main(["convert", run, "exported"])
    ours = evaluate(run, tasks, "roll*")
    theirs = lm_eval.simple_evaluate(
        HFLM("exported", device="cpu"), tasks=["rolling"], task_manager=TaskManager(include_path=tasks)
    )
    assert list(ours["results"]["rolling"].values()) == near(theirs["results"]["rolling"].values(), 1e-4)
    assert evaluate(run, tasks, "rolling", "--max_length", "8")["results"] != ours["results"]
    assert len(list(Path("scores/lm_eval").iterdir())) == 2


@pytest.mark.parametrize(
    "names, flags, advice",
    [
        ("choise", [], "Did you mean 'choice'?"),
        ("beams", [], "num_beams: 4"),
        ("endless", [], "max_gen_toks"),
        ("absent", [], "absent.jsonl"),
        ("unsafe", [], "--confirm_run_unsafe_code"),
        ("choice", ["--max_length", "33"], "only 32 positions"),
        ("choice", ["--max_length", "2"], "must have from 1 to 2"),
        ("choice", ["--limit", "0"], "at least 1"),
        ("choice", ["--include_path", "nowhere"], "not a folder"),
    ],
)
def test_refusals(names, flags, advice, tasks, capsys):
    save_model("llama", adds_bos=False)
    assert advice in refusal(capsys, evaluate, "twin", tasks, names, *flags)


def test_chat_needs_a_template(tasks, capsys):
    save_model("llama", adds_bos=False)
    Path("twin/chat_template.jinja").unlink()
    assert "no chat template" in refusal(capsys, evaluate, "twin", tasks, "choice", "--chat")


def test_an_encoder_is_refused(tasks, capsys):
    save_twin("ForMaskedLM")
    assert "needs a decoder" in refusal(capsys, evaluate, "twin", tasks, "choice")
