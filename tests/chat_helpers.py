"""Small chat templates in the styles of well-known models, and tokenizers that have their markers."""

import json
from functools import cache

import transformers as hf
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

MARKERS = [
    "<unk>",
    "<s>",
    "</s>",
    "<|im_start|>",
    "<|im_end|>",
    "<|head|>",
    "<|/head|>",
    "<|eot|>",
    "<|eom|>",
    "<turn>",
    "</turn>",
]

_TAKE_SYSTEM = "{% set system = messages[0].content if messages[0].role == 'system' else '' %}{% set turns = messages[1:] if system else messages %}"
_CHATML_PROMPT = "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"

# For each style: the template, and what the loss covers for a reply.
STYLES = {
    "chatml": (
        "{% for m in messages %}{{ '<|im_start|>' ~ m.role ~ '\\n' ~ m.content ~ '<|im_end|>\\n' }}{% endfor %}"
        + _CHATML_PROMPT,
        "{}<|im_end|>",
    ),
    "llama2": (
        _TAKE_SYSTEM + "{% for m in turns %}{% if m.role == 'user' %}{{ bos_token }}[INST] "
        "{% if loop.first and system %}{{ '<<SYS>>\\n' + system + '\\n<</SYS>>\\n\\n' }}{% endif %}{{ m.content.strip() }} [/INST]"
        "{% else %}{{ ' ' + m.content.strip() + ' ' + eos_token }}{% endif %}{% endfor %}",
        " {} </s>",
    ),
    "llama3": (  # it asks for a reply even after one
        "{{ bos_token }}{% for m in messages %}{{ '<|head|>' + m.role + '<|/head|>\\n\\n' + m.content | trim + '<|eot|>' }}{% endfor %}"
        "{{ '<|head|>assistant<|/head|>\\n\\n' }}",
        "{}<|eot|>",
    ),
    "mistral": (  # the system prompt moves to the last question, so a chat's start is not a prefix of it
        _TAKE_SYSTEM + "{{ bos_token }}{% for m in turns %}{% if m.role == 'user' %}[INST] "
        "{% if loop.revindex <= 2 and system %}{{ system + '\\n\\n' }}{% endif %}{{ m.content }}[/INST]"
        "{% else %}{{ ' ' + m.content | trim + eos_token }}{% endif %}{% endfor %}",
        " {}</s>",
    ),
    "zephyr": (  # it relies on trim_blocks and lstrip_blocks
        "{% for m in messages %}\n<|{{ m.role }}|>\n{{ m.content + eos_token }}\n  {% endfor %}\n{% if add_generation_prompt %}\n<|assistant|>\n{% endif %}\n",
        "{}</s>",
    ),
    "gemma": (
        "{{ bos_token }}{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('no system turns') }}{% endif %}"
        "{{ '<turn>' + m.role.replace('assistant', 'model') + '\\n' + m.content | trim + '</turn>\\n' }}{% endfor %}"
        "{% if add_generation_prompt %}{{ '<turn>model\\n' }}{% endif %}",
        "{}</turn>",
    ),
    "plain": (
        "{% for m in messages %}{{ m.role | upper + ':\\n' + m.content + '[end]\\n' }}{% endfor %}{% if add_generation_prompt %}{{ 'ASSISTANT:\\n' }}{% endif %}",
        "{}[end]",
    ),
}
CHATML = STYLES["chatml"][0]
_WORDS = "the kettle is hot and the fence is old who greets mira in oslo system user assistant model " * 3


def chat(*texts, system=None):
    """Turns of the user and the assistant in alternation."""
    turns = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
    return [{"role": "system", "content": system}] * (system is not None) + turns


def chat_lines(*chats):
    return "".join(json.dumps({"messages": messages}) + "\n" for messages in chats)


@cache
def _byte_level():
    built = Tokenizer(models.BPE())
    built.pre_tokenizer, built.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=300, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    built.train_from_iterator([_WORDS], trainer)
    return built.to_str()


def _sentence_pieces():
    """As the tokenizer.json of Llama 2 and its kin was first published."""
    pieces = [*MARKERS[:3], *(f"<0x{byte:02X}>" for byte in range(256)), "\u2581", "t", "h", "\u2581t", "\u2581h"]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    built = Tokenizer(models.BPE(vocabulary, [("\u2581", "t"), ("\u2581", "h")], unk_token="<unk>", byte_fallback=True))
    built.normalizer = normalizers.Sequence([normalizers.Prepend("\u2581"), normalizers.Replace(" ", "\u2581")])
    built.decoder = decoders.Sequence([decoders.Replace("\u2581", " "), decoders.ByteFallback(), decoders.Fuse()])
    return built


def save_tokenizer(folder, template=None, markers=MARKERS, sentence_pieces=False, model_type=None, **settings):
    """A tokenizer that puts a start token before a plain text. Returns it as transformers loads it."""
    built = _sentence_pieces() if sentence_pieces else Tokenizer.from_str(_byte_level())
    built.add_special_tokens([AddedToken(marker, normalized=False, special=True) for marker in markers])
    start = processors.TemplateProcessing("<s> $A", None, [("<s>", built.token_to_id("<s>"))])
    built.post_processor = (
        start if sentence_pieces else processors.Sequence([processors.ByteLevel(trim_offsets=True), start])
    )
    folder.mkdir(exist_ok=True)
    built.save(str(folder / "tokenizer.json"))
    name = "LlamaTokenizer" if sentence_pieces else "PreTrainedTokenizerFast"
    config = {"tokenizer_class": name, "bos_token": "<s>", "eos_token": "</s>", "chat_template": template} | settings
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    if model_type:
        (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    return hf.AutoTokenizer.from_pretrained(folder)


def their_ids(tokenizer, messages, **options):
    return tokenizer.apply_chat_template(messages, return_dict=False, **options)
