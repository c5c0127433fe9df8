"""A head keeps its classes, data is matched to them by name, and the scores are scikit-learn's and SciPy's."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import stats
from sklearn import metrics
from twins import command, printed, refusal, save_twin, shards

from modelzoo.cli.main import main
from modelzoo.common.checkpoints.stored_model import StoredModel
from modelzoo.common.data.classes import MASK_VALUES, Classes
from modelzoo.common.pytorch.metrics import CorrelationMetric
from modelzoo.models import load
from modelzoo.models.bert.classifier.metrics import ClassScores, LabelSetScores
from modelzoo.models.bert.convert import CONVERSION
from modelzoo.models.bert.qa.metrics import best_spans
from modelzoo.models.bert.token_classifier.metrics import TagF1

FROM_TWIN = ["--checkpoint_path", "twin"]
ONE_STEP = [*FROM_TWIN, "--max_steps", "1"]
STILL = ["optimizer.learning_rate=0", "optimizer.weight_decay=0"]
TEXTS = ["warm note", "dull note", "the kettle is hot", "old fence", "mira visits oslo", "kind"]
MOODS = ["joy", "anger", "fear"]  # not in alphabetical order, as preprocessing would have them


def table(labels, texts=TEXTS):
    return "text,label\n" + "".join(f"{text},{label}\n" for text, label in zip(texts, labels, strict=False))


def their_logits(model, texts=TEXTS):
    inputs = hf.BertTokenizer.from_pretrained("twin")(texts, padding=True, return_tensors="pt")
    return model(**inputs).logits.detach()


@pytest.mark.parametrize("device", ["CPU", "CSX"])
@pytest.mark.parametrize(
    "labels, ids",
    [
        (["joy", "anger", "fear"] * 2, [0, 1, 2] * 2),
        (["joy", "fear"] * 3, [0, 2] * 3),
        (["JOY", "Anger", "fear"] * 2, [0, 1, 2] * 2),
        ([2, 1, 0] * 2, [2, 1, 0] * 2),
    ],
)
def test_an_imported_head_scores_data_by_name(labels, ids, device, capsys):
    theirs = save_twin("ForSequenceClassification", labels=MOODS)
    expected = torch.nn.functional.cross_entropy(their_logits(theirs), torch.tensor(ids)).item()
    data = shards("classify", table(labels), "data")
    evaluated = command("bert/classifier", device, *FROM_TWIN, "--mode", "eval", evaluate=data, folder="eval")
    assert ("only numbers its classes" in printed(capsys)) == isinstance(labels[0], int)
    trained = command("bert/classifier", device, *ONE_STEP, train=data, evaluate=data, sets=STILL)
    assert evaluated["loss"] == pytest.approx(expected, rel=1e-5) == trained["loss"]

    new = shards("classify", "text\n" + "\n".join(TEXTS), "new", "--no_labels")
    names = [MOODS[index] for index in their_logits(theirs).argmax(-1)]
    for flags, folder in ((FROM_TWIN, "eval"), ([], "run")):
        predictions = command("bert/classifier", *flags, "--mode", "predict", evaluate=new, folder=folder)
        assert [one["label"] for one in predictions] == names


def test_a_head_gains_the_classes_that_it_lacks_and_resumes(capsys):
    theirs = save_twin("ForSequenceClassification", labels=MOODS)
    data = shards("classify", table(["calm", "fear"] * 3), "data")
    command("bert/classifier", *ONE_STEP, train=data, sets=STILL)
    assert "lacks calm" in printed(capsys)
    command("bert/classifier", *FROM_TWIN, "--max_steps", "2", train=data, sets=STILL)
    main(["convert", "run", "out"])
    back = hf.AutoModelForSequenceClassification.from_pretrained("out")
    assert list(back.config.id2label.values()) == [*MOODS, "calm"]
    torch.testing.assert_close(back.classifier.weight[:3], theirs.classifier.weight)


def test_a_stated_size_keeps_the_rows_that_the_data_has_and_says_what_is_lost(capsys):
    theirs = save_twin("ForSequenceClassification", labels=MOODS)
    data = shards("classify", table(["joy", "fear"] * 3), "data")
    command("bert/classifier", *ONE_STEP, train=data, sets=[*STILL, "model.num_labels=2"])
    assert "loses anger" in printed(capsys)
    torch.testing.assert_close(load("run").classifier.weight, theirs.classifier.weight[[2, 0]])


@pytest.mark.parametrize(
    "task, labels, flags, words",
    [
        ("ForSequenceClassification", ["x", "y", "z"] * 2, [], "is for other classes ([joy, anger, fear])"),
        ("ForSequenceClassification", [0, 1] * 3, [], "is for other classes"),
        ("ForSequenceClassification", [0.5, 1.5] * 3, ["--regression"], "has another size"),
        ("ForTokenClassification", MOODS * 2, [], "is for another task"),
    ],
)
def test_a_trained_head_is_never_replaced_in_silence(task, labels, flags, words, capsys):
    theirs = save_twin(task, labels=MOODS)
    command("bert/classifier", *ONE_STEP, train=shards("classify", table(labels), "data", *flags), sets=STILL)
    assert any(words in line and line.startswith("Warning") for line in printed(capsys).splitlines())
    assert not torch.equal(load("run").classifier.weight[0], theirs.classifier.weight[0])
    main(["convert", "run", "out"])
    names = list(hf.AutoConfig.from_pretrained("out").id2label.values())
    assert names == (["LABEL_0"] if flags else sorted(map(str, set(labels))))


def test_scoring_without_a_head_is_said_and_an_unknown_label_is_refused(capsys):
    save_twin("ForMaskedLM")
    data = shards("classify", table(["joy", "calm"] * 3), "data")
    command("bert/classifier", *FROM_TWIN, "--mode", "eval", evaluate=data)
    assert "no head for this task" in printed(capsys)
    save_twin("ForSequenceClassification", labels=MOODS)
    assert "the label 'calm'" in refusal(
        capsys, command, "bert/classifier", *FROM_TWIN, "--mode", "eval", evaluate=data
    )
    sets = ["model.num_labels=4"]
    assert "contradict" in refusal(
        capsys, command, "bert/classifier", *FROM_TWIN, "--mode", "eval", evaluate=data, sets=sets
    )


def test_a_tagger_is_matched_by_name_through_workers_and_several_folders():
    tags = ["O", "B-PER", "I-PER", "B-LOC"]
    theirs = save_twin("ForTokenClassification", labels=tags)
    sentences = {"mira visits oslo": ["B-PER", "O", "B-LOC"], "old oslo fence": ["O", "B-LOC", "O"]}
    for index, (text, own) in enumerate(sentences.items()):
        shards(
            "tokens", "".join(f"{word} {tag}\n" for word, tag in zip(text.split(), own, strict=True)), f"data{index}"
        )
    logits = their_logits(theirs, list(sentences))[:, 1:-1]
    ids = torch.tensor([[tags.index(tag) for tag in own] for own in sentences.values()])
    expected = torch.nn.functional.cross_entropy(logits.flatten(0, 1), ids.flatten(), reduction="sum").item() / 2
    found = command(
        "bert/token_classifier",
        *FROM_TWIN,
        "--mode",
        "eval",
        evaluate="[data0,data1]",
        sets=["eval_input.num_workers=1"],
    )
    assert found["loss"] == pytest.approx(expected, rel=1e-5)


def test_folders_with_other_labels_train_as_one(capsys):
    save_twin("Model")
    shards("classify", table(["neg", "pos"] * 2, TEXTS[:2] * 2), "first")
    shards("classify", table(["mid", "pos"] * 2, TEXTS[2:4] * 2), "second")
    sets = ["optimizer.learning_rate=0.003", "model.dropout_rate=0", "model.task_dropout=0"]
    command("bert/classifier", "--max_steps", "60", train="[first,second]", sets=sets)
    predictions = command("bert/classifier", "--mode", "predict", evaluate="[first,second]")
    assert [one["label"] for one in predictions] == ["neg", "pos"] * 2 + ["mid", "pos"] * 2

    message = refusal(
        capsys, command, "bert/classifier", "--max_steps", "1", train="first", evaluate="second", folder="other"
    )
    assert message.strip().endswith("set model.num_labels to 3.")
    assert "eval/accuracy" in command(
        "bert/classifier",
        "--max_steps",
        "1",
        train="first",
        evaluate="second",
        sets=["model.num_labels=3"],
        folder="other",
    )
    numbered = shards("classify", table([0, 1] * 2), "numbered")
    assert "numbers its classes" in refusal(
        capsys, command, "bert/classifier", train=f"[first,{numbered}]", folder="third"
    )


@pytest.mark.parametrize("device", ["CPU", "CSX"])
def test_an_imported_head_of_several_labels_is_matched_by_name(device):
    theirs = save_twin("ForSequenceClassification", labels=MOODS, problem_type="multi_label_classification")
    sets = [["joy", "fear"], ["fear"], [], ["joy"], ["fear", "joy"], ["joy"]]
    Path("several.jsonl").write_text(
        "".join(json.dumps({"text": text, "labels": own}) + "\n" for text, own in zip(TEXTS, sets, strict=True))
    )
    main(
        [
            "preprocess",
            "classify",
            "--input_dir",
            "several.jsonl",
            "--output_dir",
            "several",
            "--tokenizer",
            "twin",
            "--max_seq_length",
            "16",
            "--processes",
            "1",
        ]
    )
    one_each = ["fear", "anger"] * 3
    logits = their_logits(theirs)
    for data, own in (
        ("several", sets),
        (shards("classify", table(one_each), "single"), [[name] for name in one_each]),
    ):
        truth = torch.tensor([[name in labels for name in MOODS] for labels in own])
        found = command(
            "bert/classifier", device, *ONE_STEP, train=data, evaluate=data, sets=STILL, folder=f"run_{data}"
        )
        assert found["loss"] == pytest.approx(
            torch.nn.functional.binary_cross_entropy_with_logits(logits, truth.float()).item(), rel=1e-5
        )
        assert found["eval/micro_f1"] == pytest.approx(metrics.f1_score(truth, logits > 0, average="micro"))


def test_several_labels_to_a_text_from_a_table_to_an_export():
    save_twin("Model")
    labels = ["anger,fear", "fear", "joy", "anger"]
    data = shards(
        "classify",
        "text,labels\n" + "".join(f'{text},"{own}"\n' for text, own in zip(TEXTS, labels, strict=False)),
        "data",
    )
    sets = ["optimizer.learning_rate=0.003", "model.dropout_rate=0", "model.task_dropout=0"]
    assert command("bert/classifier", "--max_steps", "80", train=data, evaluate=data, sets=sets)["eval/accuracy"] == 1
    new = shards("classify", "text\n" + "\n".join(TEXTS[:4]), "new", "--no_labels")
    assert [",".join(one["labels"]) for one in command("bert/classifier", "--mode", "predict", evaluate=new)] == labels
    main(["convert", "run", "out"])
    assert hf.AutoConfig.from_pretrained("out").problem_type == "multi_label_classification"


def test_a_model_learns_to_answer_nothing_and_its_checkpoint_remembers_that():
    save_twin("Model")
    context = "mira visits oslo"
    asked = [
        {"question": "who", "answers": [{"text": "mira", "answer_start": 0}]},
        {"question": "the kettle is hot", "answers": []},
    ]
    data = shards("qa", json.dumps({"data": [{"paragraphs": [{"context": context, "qas": asked}]}]}), "data")
    sets = ["optimizer.learning_rate=0.003", "model.dropout_rate=0"]
    assert command("bert/qa", "--max_steps", "60", train=data, evaluate=data, sets=sets)["eval/exact_match"] == 1
    bare = [{"question": one["question"]} for one in asked]
    new = shards(
        "qa", json.dumps({"data": [{"paragraphs": [{"context": context, "qas": bare}]}]}), "new", "--no_labels"
    )
    for sets, answers in (
        ([], ["mira", ""]),
        (["model.empty_answer_margin=1000"], None),
        (["model.allow_empty_answer=false"], None),
    ):
        found = [one["answer"] for one in command("bert/qa", "--mode", "predict", evaluate=new, sets=sets)]
        assert found == answers if answers else all(found)


def test_a_mask_colour_is_one_class_in_every_folder():
    for name, colours in (("both", [(0, 0, 255), (255, 0, 0)]), ("red", [None, (255, 0, 0)])):
        picture = np.zeros((32, 32, 3), np.uint8)
        for index, colour in enumerate(colours):
            picture[16 * index : 16 * index + 12, :20] = colour or 0
        for kind in ("images", "masks"):
            Path(f"raw_{name}", kind).mkdir(parents=True)
            for number in range(2):
                Image.fromarray(picture).save(f"raw_{name}/{kind}/{number}.png")
        main(["preprocess", "images", "--input_dir", f"raw_{name}", "--output_dir", name, "--processes", "1"])
    sets = ["train_input.crop_size=null"]
    command("unet", "--max_steps", "40", train="both", sets=sets)
    assert command("unet", "--mode", "eval", evaluate="red", sets=sets)["eval/accuracy"] > 0.97


@given(
    *[st.lists(st.sampled_from(["O", "a", "b", "c", "d"]), unique=True, min_size=1)] * 2, st.none() | st.integers(1, 5)
)
def test_a_row_is_only_ever_kept_for_its_own_name(head, data, most):
    classes, rows = Classes(tuple(head)).for_new_task(Classes(tuple(data)), most)
    assert [classes.names[index] for index in Classes(tuple(data)).ids_in(classes)] == data
    assert all(row is None or head[row] == name for name, row in zip(classes.names, rows, strict=True))
    if set(head) & set(data) - {"O"}:
        assert all(row is not None for name, row in zip(classes.names, rows, strict=True) if name in head)


def test_a_unet_sees_its_input_as_it_did_in_training(capsys):
    trained = command(
        "unet", "--max_steps", "3", sets=["train_input.normalize_data_method=zero_centered", "model.nonlinearity=tanh"]
    )
    assert command("unet", "--mode", "eval", "--checkpoint_path", "run", folder="other")["loss"] == trained["loss"]
    sets = ["eval_input.normalize_data_method=zero_one"]
    assert (
        command("unet", "--mode", "eval", "--checkpoint_path", "run", folder="other", sets=sets)["loss"]
        != trained["loss"]
    )
    assert "was trained with zero_centered" in printed(capsys)


def test_a_loaded_model_does_not_depend_on_what_its_data_folder_now_holds():
    save_twin("Model")
    command("bert/classifier", "--max_steps", "1", train=shards("classify", table(MOODS), "data"))
    shutil.rmtree("data")
    shards("classify", table(MOODS), "data", "--multi_label")
    assert load("run").problem_type == "single_label_classification"


def test_a_fork_that_does_not_declare_its_head_is_told_how_to_order_its_labels(capsys, monkeypatch):
    monkeypatch.setattr(CONVERSION, "architecture", None)
    theirs = save_twin("ForSequenceClassification", labels=MOODS)
    sets = [*STILL, "model.hidden_size=24", "model.num_hidden_layers=1", "model.num_heads=3", "model.filter_size=40"]
    sets += ["model.max_position_embeddings=34", "model.num_labels=3"]
    text = table(["joy", "fear"] * 3)
    message = refusal(capsys, command, "bert/classifier", *ONE_STEP, train=shards("classify", text, "data"), sets=sets)
    command("bert/classifier", *ONE_STEP, train=shards("classify", text, "again", *message.split()[-2:]), sets=sets)
    torch.testing.assert_close(load("run").classifier.weight, theirs.classifier.weight)


def test_the_first_releases_name_for_16_bit_white_is_todays():
    assert Classes((255,), MASK_VALUES).ids_in(Classes((0, 32896, 65535), MASK_VALUES)) == [2]


@pytest.mark.parametrize("head, flags", [(["1", "2", "3"], []), (MOODS, ["--labels", ",".join(MOODS)])])
def test_labels_that_count_from_one(head, flags):
    theirs = save_twin("ForSequenceClassification", labels=head)
    expected = torch.nn.functional.cross_entropy(their_logits(theirs), torch.tensor([0, 1, 2] * 2)).item()
    data = shards("classify", table([1, 2, 3] * 2), "data", *flags)
    assert command("bert/classifier", *ONE_STEP, train=data, evaluate=data, sets=STILL)["loss"] == pytest.approx(
        expected
    )
    assert load("run").config.num_labels == 3


def test_gaps_are_no_classes_of_another_list():
    sparse = Classes(tuple(range(11)), MASK_VALUES, gaps=frozenset(range(1, 10)))
    levels = Classes((0, 10, 20, 30), MASK_VALUES)
    assert sparse.merged(levels).names == levels.merged(sparse).names == levels.names
    assert sparse.ids_in(levels)[10] == 1
    assert Classes((0, 1, 2), MASK_VALUES).merged(sparse).gaps == frozenset(range(3, 10))


def test_the_vendors_mnli_folder_is_matched_by_name():
    names = ["contradiction", "neutral", "entailment"]
    save_twin("ForSequenceClassification", labels=names)
    Path("glue").mkdir()
    rows = "".join(f"{text}\t{name}\n" for text, name in zip(TEXTS, names * 2, strict=True))
    for name in ("train.tsv", "dev.tsv"):
        Path("glue", name).write_text("sentence\tgold_label\n" + rows)
    sets = [
        "eval_input.data_processor=MNLIDataProcessor",
        "eval_input.vocab_file=twin/vocab.txt",
        "eval_input.max_sequence_length=16",
    ]
    found = command("bert/classifier", *FROM_TWIN, "--mode", "eval", evaluate="glue", sets=sets)
    expected = command(
        "bert/classifier", *FROM_TWIN, "--mode", "eval", evaluate=shards("classify", table(names * 2), "data")
    )
    assert found["loss"] == pytest.approx(expected["loss"])


def test_a_unet_of_one_output_brings_its_loss():
    Path("raw/images").mkdir(parents=True), Path("raw/masks").mkdir()
    for kind in ("images", "masks"):
        Image.fromarray(np.tri(32, dtype=np.uint8) * 255).save(f"raw/{kind}/0.png")
    main(["preprocess", "images", "--input_dir", "raw", "--output_dir", "data", "--processes", "1"])
    sets = ["train_input.batch_size=1", "train_input.crop_size=null", "train_input.data_dir=data"]
    trained = command("unet", "--max_steps", "1", evaluate="data", sets=[*sets, "model.loss=bce"])
    flags = ["--checkpoint_path", "run", "--load_checkpoint_states", "model", "--max_steps", "1"]
    assert command("unet", *flags, evaluate="data", sets=[*sets, *STILL], folder="on")["loss"] == pytest.approx(
        trained["loss"], rel=0.05
    )
    torch.testing.assert_close(load("on").final_conv.weight, load("run").final_conv.weight)


def test_names_that_outnumber_a_stored_head_are_not_its_own():
    assert StoredModel("old.mdl", {}, Classes(("no", "yes"))).head_classes(1).names == ("0",)


def mask_shards(name, mask):
    for kind, picture in (("images", np.zeros((32, 32), np.uint8)), ("masks", mask)):
        Path(f"raw_{name}", kind).mkdir(parents=True)
        for number in range(2):
            Image.fromarray(picture).save(f"raw_{name}/{kind}/{number}.png")
    main(["preprocess", "images", "--input_dir", f"raw_{name}", "--output_dir", name, "--processes", "1"])
    return name


@pytest.mark.parametrize("train, evaluate", [("ids", "colours"), ("colours", "ids"), ("[ids,colours]", "colours")])
def test_numbered_masks_never_meet_coloured_ones_in_silence(train, evaluate, capsys):
    ids = (np.arange(32 * 32).reshape(32, 32) // 400).astype(np.uint8)
    mask_shards("ids", ids)
    mask_shards("colours", np.array([(0, 0, 0), (255, 0, 0), (0, 255, 0)], np.uint8)[ids])
    command("unet", "--max_steps", "1", train=train, evaluate=evaluate, sets=["train_input.crop_size=null"])
    assert printed(capsys).count("ids only numbers its classes") == 1


def test_labels_from_one_are_pointed_out_and_the_advice_works(capsys):
    save_twin("Model")
    shards("classify", table([1, 2] * 3), "data")
    advice = re.search(r"pass (--labels) (\S+)\.", printed(capsys)).groups()
    data = shards("classify", table([1, 2] * 3), "again", *advice)
    assert "eval/positive_f1" in command("bert/classifier", *ONE_STEP, train=data, evaluate=data)


def scored(metric, *columns):
    for part in zip(*(torch.tensor(column).chunk(3) for column in columns), strict=True):
        metric(*part)
    return metric.compute()


@pytest.mark.filterwarnings("ignore::UserWarning")
@given(st.integers(2, 4), st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3)), min_size=1, max_size=30))
def test_class_scores_are_scikit_learns(size, pairs):
    truth, guess = np.array(pairs).T % size
    expected = {
        "macro_f1": metrics.f1_score(truth, guess, average="macro"),
        "matthews_correlation": metrics.matthews_corrcoef(truth, guess),
    }
    if size == 2:
        expected["positive_f1"] = metrics.f1_score(truth, guess, zero_division=0)
    assert scored(ClassScores(size), truth, guess) == pytest.approx(expected, abs=1e-9)


def test_label_set_scores_are_scikit_learns():
    random = np.random.default_rng(0)
    truth, logits = random.random((40, 3)) < 0.4, random.normal(size=(40, 3))
    expected = {f"{kind}_f1": metrics.f1_score(truth, logits > 0, average=kind) for kind in ("micro", "macro")}
    assert scored(LabelSetScores(3), truth, logits) == pytest.approx(
        expected | {"accuracy": metrics.accuracy_score(truth, logits > 0)}
    )


def test_correlations_are_scipys_with_ties_and_over_ranks():
    random = np.random.default_rng(0)
    truth = random.integers(0, 6, 50).astype(float)
    guess = (truth + random.normal(size=50) * 2).round()
    expected = {"pearson": stats.pearsonr(truth, guess)[0], "spearman": stats.spearmanr(truth, guess)[0]}
    assert scored(CorrelationMetric(), truth, guess) == pytest.approx(expected)

    first, second, sent = CorrelationMetric(), CorrelationMetric(), []
    scored(first, truth[:20], guess[:20]), scored(second, truth[20:], guess[20:])
    second.gather(lambda data: sent.append(data) or [data])
    first.gather(lambda data: [data, sent.pop(0)])
    assert first.compute() == pytest.approx(expected)


def test_regression_reports_the_correlations_of_its_predictions():
    theirs = save_twin("ForSequenceClassification", num_labels=1)
    truth = [0.5, 1.5, 0.1, 4.0, 2.5, 2.5]
    found = command(
        "bert/classifier",
        *FROM_TWIN,
        "--mode",
        "eval",
        evaluate=shards("classify", table(truth), "data", "--regression"),
    )
    guess = their_logits(theirs)[:, 0].numpy()
    assert (found["eval/pearson"], found["eval/spearman"]) == pytest.approx(
        (stats.pearsonr(truth, guess)[0], stats.spearmanr(truth, guess)[0]), abs=1e-5
    )


@pytest.mark.parametrize(
    "names, sets, positive",
    [(["yes", "no"], [], 0), (["ham", "spam"], [], 1), (["ham", "spam"], ["model.positive_label=ham"], 0)],
)
def test_the_positive_class_goes_by_its_name(names, sets, positive):
    theirs = save_twin("ForSequenceClassification", labels=names)
    ids = [0, 0, 1, 0, 0, 0]
    found = command(
        "bert/classifier",
        *FROM_TWIN,
        "--mode",
        "eval",
        evaluate=shards("classify", table([names[i] for i in ids]), "data"),
        sets=sets,
    )
    scores = metrics.f1_score(ids, their_logits(theirs).argmax(-1), average=None, zero_division=0)
    assert scores[0] != scores[1]
    assert found["eval/positive_f1"] == pytest.approx(scores[positive])


def test_bioes_tags_count_in_both_scores():
    metric = TagF1(4)
    metric.tags[:] = ["O", "B-X", "E-X", "S-X"]
    truth, guess = [[1, 2, 0, 3, 3]], [[1, 2, 0, 3, 0]]
    found = scored(metric, truth, guess, [[1] * 5])
    tags_f1 = metrics.f1_score(truth[0], guess[0], labels=[1, 2, 3], average="macro")
    assert found == pytest.approx({"f1_score": tags_f1, "entity_f1": 2 * 2 / (3 + 2), "accuracy": 0.8})


def test_the_empty_answer_must_win_in_every_window():
    windows = [(0, 1.0, 3, 9, 5.0), (0, 4.0, 20, 25, 0.0), (1, 1.0, 3, 9, 5.0), (1, 2.0, 20, 25, 3.0)]
    assert best_spans(windows) == {0: (4.0, 20, 25), 1: (3.0, 0, 0)}
