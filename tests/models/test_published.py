"""Published models, by name, through the commands that a user would give, against transformers."""

import json

import pytest
import torch
import transformers as hf
from helpers import from_hub
from twins import command, shards

from modelzoo.models import load

SENTENCES = ["Angela Merkel visited Microsoft in Redmond last week .", "The plot is thin , but I loved every minute ."]


def open_both(name, kind):
    from_hub(name)
    full = {"distilbert": "distilbert/", "roberta": "FacebookAI/"}.get(name.partition("-")[0], "") + name
    return getattr(hf, kind).from_pretrained(full).eval(), hf.AutoTokenizer.from_pretrained(full)


def predict(model, name, data):
    return command(model, "--mode", "predict", "--checkpoint_path", name, evaluate=data)


@torch.no_grad()
def test_a_tagger():
    name = "dslim/bert-base-NER"
    theirs, tokenizer = open_both(name, "AutoModelForTokenClassification")
    inputs = tokenizer(
        [text.split() for text in SENTENCES], is_split_into_words=True, padding=True, return_tensors="pt"
    )
    logits, real = theirs(**inputs).logits, inputs.attention_mask > 0
    torch.testing.assert_close(load(name).logits(dict(inputs))[real], logits[real], atol=1e-4, rtol=0)

    data = shards("tokens", "\n".join(SENTENCES), "data", "--no_labels", "--max_seq_length", "32", tokenizer=name)
    for row, found in enumerate(predict("bert/token_classifier", name, data)):
        firsts = [inputs.word_to_tokens(row, word).start for word in range(len(found["words"]))]
        assert found["tags"] == [theirs.config.id2label[index] for index in logits[row, firsts].argmax(-1).tolist()]
        assert row or [one["text"] for one in found["entities"]] == ["Angela Merkel", "Microsoft", "Redmond"]


@torch.no_grad()
def test_a_classifier():
    name = "distilbert-base-uncased-finetuned-sst-2-english"
    theirs, tokenizer = open_both(name, "AutoModelForSequenceClassification")
    chances = theirs(**tokenizer(SENTENCES, padding=True, return_tensors="pt")).logits.softmax(-1)
    text = "text\n" + "".join(f'"{sentence}"\n' for sentence in SENTENCES)
    found = predict("bert/classifier", name, shards("classify", text, "data", "--no_labels", tokenizer=name))
    assert [one["label"] for one in found] == [theirs.config.id2label[index] for index in chances.argmax(-1).tolist()]
    assert [one["probability"] for one in found] == pytest.approx(chances.max(-1).values.tolist(), abs=1e-4)


@torch.no_grad()
def test_question_answering():
    name, question = "distilbert-base-cased-distilled-squad", "Whom did Merkel visit?"
    theirs, tokenizer = open_both(name, "AutoModelForQuestionAnswering")
    output = theirs(**tokenizer(question, SENTENCES[0], return_tensors="pt"))
    asked = {"question": question, "answers": [{"text": "Microsoft", "answer_start": SENTENCES[0].index("Microsoft")}]}
    text = json.dumps({"data": [{"paragraphs": [{"context": SENTENCES[0], "qas": [asked]}]}]})
    (found,) = predict("bert/qa", name, shards("qa", text, "data", "--max_seq_length", "48", tokenizer=name))
    assert found["answer"] == "Microsoft"
    assert found["score"] == pytest.approx((output.start_logits.max() + output.end_logits.max()).item(), abs=1e-4)


@torch.no_grad()
def test_roberta():
    theirs, tokenizer = open_both("roberta-base", "AutoModelForMaskedLM")
    inputs = dict(tokenizer(["Paris is the <mask> of France.", SENTENCES[1]], padding=True, return_tensors="pt"))
    real = inputs["attention_mask"] > 0
    torch.testing.assert_close(
        load("roberta-base").logits(inputs)[real], theirs(**inputs).logits[real], atol=1e-4, rtol=0
    )
