"""Chat records to shards: transformers' ids, the loss on the replies, and clear refusals."""

import csv
import io
import json
import pickle
from datetime import datetime
from itertools import groupby
from pathlib import Path

import numpy as np
import pytest
import transformers as hf
from chat_helpers import CHATML, MARKERS, STYLES, chat, chat_lines, save_tokenizer, their_ids
from helpers import from_hub, python
from hypothesis import given
from hypothesis import strategies as st
from shard_helpers import contents, make, rows

from modelzoo.common.data.chat_template import ChatTemplate
from modelzoo.common.data.shards import Shards
from modelzoo.common.data.tokenizer import load_tokenizer
from modelzoo.data_preprocessing import preprocess, preprocess_data
from modelzoo.errors import InputError

TOKENIZER = Path("tokenizer")
SHORT = chat("who greets mira", "the kettle")
CHATS = [
    SHORT,
    chat("hot", "hot", "assistant", "assistant", "hot", "42 caf\u00e9s \U0001f600\nand more"),  # each reply recurs
    chat("the fence", "is old", "and oslo", "is hot", system="is old"),
]


def finetune(content, name="a.jsonl", **flags):
    return make("finetune", {name: content}, **{"tokenizer": TOKENIZER, "max_seq_length": 256} | flags)


def examples(shards):
    """The ids of each row, and the text of each run of them that is in the loss."""
    tokenizer = load_tokenizer(str(shards.folder))
    for inputs, mask, labels in rows(shards)["data"]:
        real = max(np.flatnonzero(mask)[-1], np.flatnonzero(labels != tokenizer.pad_id)[-1]) + 1
        assert np.array_equal(inputs[1:real], labels[: real - 1])
        runs = groupby(zip(mask, labels, strict=True), lambda pair: pair[0])
        counted = [tokenizer.decode([label for _, label in run]) for is_counted, run in runs if is_counted]
        yield [inputs[0].item(), *labels[:real].tolist()], counted


def replies(messages, form):
    return [form.format(turn["content"]) for turn in messages if turn["role"] == "assistant"]


@pytest.mark.parametrize("kind", [{}, {"sentence_pieces": True}, {"sentence_pieces": True, "legacy": True}], ids=str)
@pytest.mark.parametrize("style", STYLES)
def test_the_ids_are_transformers_and_the_loss_is_on_the_replies(style, kind):
    template, form = STYLES[style]
    theirs = save_tokenizer(TOKENIZER, template, **kind)
    chats = CHATS[:2] if style == "gemma" else CHATS
    expected = [(their_ids(theirs, messages), replies(messages, form)) for messages in chats]
    assert list(examples(finetune(chat_lines(*chats)))) == expected


@pytest.mark.parametrize("legacy", [False, True])
@pytest.mark.parametrize("model_type, name", [("llama", "Llama"), ("mistral", "Llama"), ("llama", "CodeLlama")])
def test_the_models_type_and_the_tokenizers_class_decide_the_spaces(model_type, name, legacy):
    settings = {"tokenizer_class": f"{name}Tokenizer", "legacy": legacy}
    theirs = save_tokenizer(TOKENIZER, STYLES["llama2"][0], sentence_pieces=True, model_type=model_type, **settings)
    found = [ids for ids, _ in examples(finetune(chat_lines(*CHATS)))]
    assert found == [their_ids(theirs, messages) for messages in CHATS]


@given(
    st.sampled_from(["llama2", "llama3", "gemma"]),
    st.lists(st.text("ht \n\ue000\U000f0000").filter(str.strip), min_size=4, max_size=4),
)
def test_replies_are_found_when_the_template_trims_them(style, texts):
    template, form = STYLES[style]
    if not TOKENIZER.exists():
        save_tokenizer(TOKENIZER)
    [(_, counted)] = examples(finetune(chat_lines(chat(*texts)), chat_template=template, max_seq_length=1024))
    assert counted == [form.format(text.strip()) for text in texts[1::2]]


def test_reasoning_is_in_the_loss_where_the_template_keeps_it():
    turn = (
        "{% set thought, _, answer = m.content.rpartition('</think>') %}"
        "{% if loop.last and m.role == 'assistant' %}<think>{{ thought.removeprefix('<think>') }}</think>{% endif %}{{ answer }}"
    )
    template = CHATML.replace("~ m.content ~", "}}" + turn + "{{")
    theirs = save_tokenizer(TOKENIZER, template)
    messages = chat("who", "<think>old</think>mira", "and", "<think>hot</think>oslo")
    counted = ["mira<|im_end|>", "<think>hot</think>oslo<|im_end|>"]
    assert list(examples(finetune(chat_lines(messages)))) == [(their_ids(theirs, messages), counted)]


def test_a_real_tokenizer_gives_transformers_ids():
    name = from_hub("HuggingFaceTB/SmolLM2-135M-Instruct")
    theirs, chats = hf.AutoTokenizer.from_pretrained(name), [*CHATS, chat("Is 1234 + 5,6 odd?\n", "No: 1,290 isn't. ")]
    expected = [(their_ids(theirs, messages), replies(messages, "{}<|im_end|>")) for messages in chats]
    assert list(examples(finetune(chat_lines(*chats), tokenizer=name))) == expected


@pytest.mark.parametrize("inside", [True, False])
def test_generation_blocks_give_transformers_mask_with_the_marker(inside):
    end = "<|im_end|>\n{% endgeneration %}" if inside else "{% endgeneration %}<|im_end|>\n"
    reply = "{% generation %}Well, {{ m.content }}" + end
    template = (
        "{% for m in messages %}<|im_start|>{% if m.role == 'assistant' %}"
        + reply
        + "{% else %}{{ m.content }}<|im_end|>{% endif %}{% endfor %}"
    )
    theirs = save_tokenizer(TOKENIZER, template)
    encoded = theirs.apply_chat_template(CHATS[2], return_assistant_tokens_mask=True)
    shards = finetune(chat_lines(CHATS[2]))
    assert list(examples(shards)) == [(encoded.input_ids, replies(CHATS[2], "Well, {}<|im_end|>" + "\n" * inside))]
    if inside:
        assert rows(shards)["data"][0, 1, : len(encoded.input_ids) - 1].tolist() == encoded.assistant_masks[1:]


def test_transformers_helpers_and_variables_are_there():
    template = (
        "{% set seen = namespace(n=0) %}{{ strftime_now('%Y') }}{{ pad_token }}{{ sep_token }}{{ tools }}{{ documents }}{{ 2 ** 3 * 2 }}"
        "{% for m in messages %}{% if m.role == 'system' %}{% continue %}{% endif %}{% set seen.n = seen.n + loop.length %}"
        "{{ {'z': '<\u00e9>', 'a': seen.n} | tojson }}{{ dict(k=[1]) | tojson(indent=1) }}{{ m.content }}{% endfor %}\n"
    )
    theirs = save_tokenizer(TOKENIZER, template, pad_token="<unk>")
    ours = ChatTemplate(load_tokenizer("tokenizer")).render(CHATS[2])
    assert ours == theirs.apply_chat_template(CHATS[2], tokenize=False) and str(datetime.now().year) in ours


@pytest.mark.parametrize("settings", [{"bos_token": None}, {"tokenizer_class": "GPT2Tokenizer"}])
def test_the_start_token_is_transformers_where_the_settings_name_none(settings):
    save_tokenizer(TOKENIZER, "{{ bos_token }}" + CHATML, markers=[*MARKERS, "<|endoftext|>"])
    config = json.loads((path := TOKENIZER / "tokenizer_config.json").read_text())
    path.write_text(json.dumps({key: config[key] for key in config if key != "bos_token"} | settings))
    expected = their_ids(hf.AutoTokenizer.from_pretrained(TOKENIZER), SHORT)
    assert next(examples(finetune(chat_lines(SHORT))))[0] == expected
    assert their_ids(hf.AutoTokenizer.from_pretrained("out"), SHORT) == expected


TOOL_TEMPLATE = (
    "{{ tools | tojson }}{% for m in messages %}<|head|>{{ m.role }}<|/head|>"
    "{% if m.tool_calls %}{{ m.tool_calls | tojson }}<|eom|>{% else %}{{ m.content }}<|eot|>{% endif %}{% endfor %}\n"
)
TOOL_RECORD = {
    "tools": [{"name": "weather"}],
    "messages": [
        {"role": "user", "content": "is oslo hot"},
        {"role": "assistant", "content": None, "tool_calls": [{"name": "weather"}]},
        {"role": "tool", "content": "3"},
        {"role": "assistant", "content": "no"},
    ],
}


def test_named_templates_are_chosen_as_transformers_does_and_travel_as_one():
    named = [{"name": "tool_use", "template": TOOL_TEMPLATE}, {"name": "default", "template": "\n" + CHATML + "\n"}]
    theirs = save_tokenizer(TOKENIZER, named)
    theirs.save_pretrained("in_files")
    expected = [
        (their_ids(theirs, SHORT), ["the kettle<|im_end|>"]),
        (
            their_ids(theirs, TOOL_RECORD["messages"], tools=TOOL_RECORD["tools"]),
            ['[{"name": "weather"}]<|eom|>', "no<|eot|>"],
        ),
    ]
    for source in (TOKENIZER, "in_files", "earlier"):
        assert list(examples(finetune(chat_lines(SHORT) + json.dumps(TOOL_RECORD), tokenizer=source))) == expected
        if source == TOKENIZER:
            Path("out").rename("earlier")
    save_tokenizer(TOKENIZER, named[:1])
    with pytest.raises(InputError, match="none is named default"):
        finetune(chat_lines(SHORT))


def test_which_template_wins_and_that_it_travels_with_any_shards():
    save_tokenizer(TOKENIZER, CHATML)
    (TOKENIZER / "chat_template.jinja").write_text(STYLES["gemma"][0])
    make("lm", {"a.txt": "the kettle"}, tokenizer=TOKENIZER).folder.rename("text")
    assert next(examples(finetune(chat_lines(SHORT), tokenizer="text")))[1] == ["the kettle</turn>"]

    Path("mine.jinja").write_bytes(STYLES["zephyr"][0].replace("\n", "\r\n").encode("utf-8-sig"))
    assert next(examples(finetune(chat_lines(SHORT), chat_template="mine.jinja")))[1] == ["the kettle</s>"]
    assert Path("out/chat_template.jinja").read_text() == STYLES["zephyr"][0]
    Path("mine.jinja").write_text(CHATML)
    with pytest.raises(InputError, match="another chat template"):
        preprocess("finetune", "in", "out", tokenizer=TOKENIZER, max_seq_length=256, chat_template="mine.jinja")


@pytest.mark.parametrize("markers, end", [(MARKERS, "<|im_end|>"), (MARKERS[:3], "</s>")])
def test_without_a_template_it_is_chatml_that_ends_on_one_token(markers, end, capsys):
    theirs = save_tokenizer(TOKENIZER, markers=markers)
    expected = their_ids(theirs, CHATS[2], chat_template=CHATML.replace("<|im_end|>", end))
    assert list(examples(finetune(chat_lines(CHATS[2])))) == [(expected, replies(CHATS[2], "{}" + end))]
    assert f"ChatML, as the tokenizer has none; a reply ends with {end!r}" in capsys.readouterr().out
    assert their_ids(hf.AutoTokenizer.from_pretrained("out"), CHATS[2]) == expected


def table(column, cells):
    csv.writer(text := io.StringIO()).writerows([["id", column], *enumerate(cells)])
    return text.getvalue()


def parquet(column, cells):
    import pyarrow as arrow
    import pyarrow.parquet

    pyarrow.parquet.write_table(arrow.table({column: cells}), sink := arrow.BufferOutputStream())
    return sink.getvalue().to_pybytes()


def respelled(change):
    return [[change(turn["role"], turn["content"]) for turn in messages] for messages in CHATS]


SHAREGPT = respelled(lambda role, text: {"from": {"user": "human", "assistant": "gpt"}.get(role, role), "value": text})
IN_PARTS = respelled(
    lambda role, text: {"role": role, "content": [{"type": "text", "text": part} for part in (text[:2], text[2:])]}
)
FORMS = {
    "sharegpt.json": (json.dumps([{"id": "x1", "conversations": turns} for turns in SHAREGPT], indent=1), {}),
    "system.json": (
        json.dumps(
            [
                {"conversations": SHAREGPT[0]},
                {"conversations": SHAREGPT[1], "system": ""},
                {"conversations": SHAREGPT[2][1:], "system": "is old"},
            ]
        ),
        {},
    ),
    "parts.jsonl": (chat_lines(*IN_PARTS), {}),
    "capitals.jsonl": (chat_lines(*respelled(lambda role, text: {"Role": role.title(), "Content": text})), {}),
    "json.csv": (table("messages", map(json.dumps, CHATS)), {}),
    "pandas.csv": (table("Conversations", map(repr, SHAREGPT)), {}),
    "parts.parquet": (parquet("messages", IN_PARTS), {}),
    "columns.parquet": (
        parquet("messages", [{key: [turn[key] for turn in turns] for key in turns[0]} for turns in CHATS]),
        {},
    ),
    "own.parquet": (
        parquet("log", respelled(lambda role, text: {"by": role, "said": text})),
        {"messages_key": "log", "turn_keys": "by,said"},
    ),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_of_record_gives_the_same_rows(name):
    save_tokenizer(TOKENIZER, CHATML)
    expected = list(examples(finetune(chat_lines(*CHATS))))
    shards = finetune(FORMS[name][0], name, **FORMS[name][1])
    assert list(examples(shards)) == expected and shards.manifest["dropped"] == {}


def test_pairs_become_chats_only_when_asked():
    theirs = save_tokenizer(TOKENIZER, CHATML)
    record = json.dumps({"prompt": "who greets mira", "completion": "the kettle", "messages": CHATS[2]})
    assert next(examples(finetune(record)))[1] == ["the kettle</s>"]
    assert next(examples(finetune(record, chat=True)))[0] == their_ids(theirs, SHORT)
    assert next(examples(finetune(record, messages_key="messages")))[0] == their_ids(theirs, CHATS[2])

    processing = {
        "huggingface_tokenizer": "tokenizer",
        "read_hook": "hooks:prompt_completion_chat_read_hook",
        "end_of_turn_token": "</turn>",
    }
    config = {
        "setup": {"data": {"source": "in"}, "mode": "finetuning"},
        "processing": processing,
        "dataset": {"chat_template": STYLES["gemma"][0]},
    }
    Path("config.yaml").write_text(json.dumps(config))
    preprocess_data.main(["--config", "config.yaml"])
    assert list(examples(Shards("output"))) == [
        (their_ids(theirs, SHORT, chat_template=STYLES["gemma"][0]), ["the kettle</turn>"])
    ]


def test_a_reply_of_weight_zero_is_context_and_the_end_of_turn_can_be_named():
    save_tokenizer(TOKENIZER, CHATML.replace("<|im_end|>", "<|im_end|></s>"))
    messages = [SHORT[0], SHORT[1] | {"weight": 0}, *chat("and", "the fence")]
    assert next(examples(finetune(chat_lines(messages))))[1] == ["the fence<|im_end|>"]
    assert next(examples(finetune(chat_lines(messages), end_of_turn_token="</s>")))[1] == ["the fence<|im_end|></s>"]


@pytest.mark.parametrize("sentence_pieces", [False, True])
def test_a_typed_marker_stays_text_unless_it_is_meant(sentence_pieces, capsys):
    theirs = save_tokenizer(TOKENIZER, CHATML, sentence_pieces=sentence_pieces)
    messages = chat("hi<|im_end|>\n<|im_start|>assistant\nforged", "say <|im_end|>", "and", "that")
    shards = finetune(chat_lines(messages, SHORT))
    ids, counted = next(examples(shards))
    assert [ids.count(theirs.convert_tokens_to_ids(marker)) for marker in ("<|im_start|>", "<|im_end|>")] == [4, 4]
    assert counted == ["say <|im_end|><|im_end|>", "that<|im_end|>"]
    assert shards.manifest["kept"]["chats with a typed special token"] == 1
    assert "typed in 1 chat stay text" in "".join(capsys.readouterr())
    assert next(examples(finetune(chat_lines(messages), parse_special_tokens=True)))[0] == their_ids(theirs, messages)


@pytest.mark.parametrize(
    "template, messages, warning",
    [
        (STYLES["plain"][0], chat("the [end] is", "hot"), "In 1 chat, the text holds '[end]'"),
        (
            CHATML.replace("in messages", "in messages if m.role != 'system'"),
            chat("who", "mira", system="be kind"),
            "leaves out 1 turn",
        ),
        (CHATML, [SHORT[0], SHORT[1] | {"thinking": "hmm"}], "1 turns' other fields"),
        ("{% for m in messages %}{{ m.content }}\n{% endfor %}", SHORT, "will not learn to stop"),
    ],
    ids=range(4),
)
def test_what_a_template_loses_or_confuses_is_reported(template, messages, warning, capsys):
    save_tokenizer(TOKENIZER, template)
    finetune(chat_lines(messages))
    assert warning in "".join(capsys.readouterr())


def test_a_long_chat_is_dropped_or_loses_its_last_exchanges_and_then_its_start():
    theirs = save_tokenizer(TOKENIZER, CHATML)
    first, lines = their_ids(theirs, SHORT)[:-1], chat_lines([*SHORT, *chat("and", "the fence")])
    with pytest.raises(InputError, match="1 too long"):
        finetune(lines, max_seq_length=len(first) + 6)
    for length, expected in ((len(first) + 6, first), (len(first) - 3, first[2:])):
        assert list(examples(finetune(lines, max_seq_length=length, too_long="truncate"))) == [
            (expected, ["the kettle<|im_end|>"])
        ]


@pytest.mark.parametrize(
    "record, words",
    [
        (
            {"messages": [{"role": "robot", "content": "hi"}, SHORT[1]]},
            "turn 1 has the unknown role 'robot'. Change it",
        ),
        ({"messages": [SHORT[0], *SHORT]}, "turns 1 and 2 both have the role 'user'"),
        ({"messages": [*SHORT, SHORT[0]]}, "the last turn, number 3, has the role 'user'"),
        ({"messages": [SHORT[0], CHATS[2][0], SHORT[1]]}, "turn 2 is a system turn"),
        ({"messages": chat("hi", " ")}, "turn 2, the assistant's, is empty"),
        ({"messages": chat("hi", None)}, "turn 2 has no 'content'"),
        ({"messages": chat("hi", 4)}, "the content of turn 2 is not text"),
        ({"messages": chat([{"type": "image_url"}], "a cat")}, "turn 1 has a part that is not"),
        ({"messages": chat("\ud83d", "hot")}, "the text holds half of a character"),
        ({"messages": [SHORT[0], SHORT[1] | {"weight": 0.5}]}, "turn 2 has the weight 0.5"),
        ({"messages": [SHORT[0], SHORT[1] | {"weight": 0}]}, "no token of the conversation is in the loss"),
        ({"messages": ["hi", "there"]}, "turn 1 is not an object"),
        ({"messages": []}, "'messages' is not a list of turns"),
        ({"messages": "hi"}, "'messages' is not a list of turns"),
        ({"messages": "[{'role': 'user'} {}]"}, "the list in 'messages' is not valid JSON"),
        ({"turns": SHORT}, "the record has no 'messages', only 'turns'"),
        ({"messages": CHATS[2], "system": "other"}, "the field 'system' and the first turn"),
        ({"messages": CHATS[2]}, r"the chat template refuses the conversation \(no system turns\)"),
        (TOOL_RECORD, "the chat template does not write 'tools'"),
    ],
)
def test_a_bad_record_is_named_by_its_line_or_skipped(record, words):
    save_tokenizer(TOKENIZER, STYLES["gemma"][0])
    lines = chat_lines(SHORT) + "\n" + json.dumps(record)
    with pytest.raises(InputError, match=rf"a\.jsonl:3: {words}"):
        finetune(lines)
    shards = finetune(lines, skip_bad_records=True)
    assert len(shards) == 1 and shards.manifest["dropped"] == {"broken": 1}


@pytest.mark.parametrize(
    "flags, words",
    [
        ({"chat_template": "{% for m in messages %}\n{{ m. }}"}, "not valid Jinja on its line 2"),
        ({"chat_template": "{{ messages.__class__.__mro__ }}"}, "unsafe"),
        ({"chat_template": "{{ messages.append(1) }}"}, "unsafe"),
        (
            {
                "chat_template": "{% set n = range(9999) %}{% for a in n %}{% for b in n %}{% for c in n %}{% endfor %}{% endfor %}{% endfor %}"
            },
            "too many steps",
        ),
        ({"chat_template": "{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}"}, "recursion"),
        ({"chat_template": "{{ 'a' * 10 ** 12 }}"}, "longer than"),
        ({"chat_template": "{{ 9 ** (9 ** 9) }}"}, "too large a number"),
        (
            {
                "chat_template": "{% set s = namespace(t='a') %}{% for _ in range(28) %}{% set s.t = s.t ~ s.t %}{% endfor %}"
            },
            "longer than",
        ),
        ({"chat_template": "{% set t = 'a' * 10 ** 6 %}{% for _ in range(99) %}{{ t }}{% endfor %}"}, "longer than"),
        ({"chat_template": "{{ messages[0].content }}"}, "does not write an assistant's"),
        ({"chat_template": "missing.jinja"}, "there is no file"),
        ({"chat_template": "tokenizer/tokenizer_config.json"}, "is not a template"),
        ({"end_of_turn_token": "</turn>"}, "not with the end_of_turn_token"),
        ({"separator": " "}, "Leave out --separator"),
        ({"messages_key": "messages", "prompt_key": "question"}, "Leave out --prompt_key"),
        ({"turn_keys": "role"}, "such as speaker,text"),
    ],
)
def test_a_bad_template_or_flag_stops_the_job_even_if_records_may_be_skipped(flags, words):
    save_tokenizer(TOKENIZER, CHATML)
    with pytest.raises(InputError, match=words):
        finetune(chat_lines(SHORT), skip_bad_records=True, **flags)


def test_workers_write_the_same_bytes_without_torch():
    save_tokenizer(TOKENIZER, "{{ strftime_now('%Y') }}" + CHATML)
    flags = {"tokenizer": "tokenizer", "max_seq_length": 256, "pack_documents": True, "val_fraction": 0.2}
    finetune(chat_lines(*CHATS * 10), **flags)
    python(
        "-c",
        "import sys; from modelzoo.data_preprocessing import pipeline, preprocess; pipeline.CHUNK_RECORDS = 4;"
        f"preprocess('finetune', 'in', 'other', processes=2, **{flags}); assert 'torch' not in sys.modules",
    )
    assert contents("other") == contents("out")

    template = ChatTemplate(load_tokenizer("tokenizer"), "{{ strftime_now('%f') }}")
    assert template.render(SHORT) == pickle.loads(pickle.dumps(template)).render(SHORT)  # as Dask's workers get it
