"""The Cerebras Model Zoo's preprocessing settings, translated to ours."""

from pathlib import Path
from typing import Any

from modelzoo.common.params import yaml_file
from modelzoo.common.params.problems import Problems
from modelzoo.console import log
from modelzoo.data_preprocessing.options import Options
from modelzoo.data_preprocessing.packed_rows import row_features
from modelzoo.errors import suggest

_DIRECT = {
    "output_dir": ("output_dir", str),
    "processes": ("processes", int),
    "max_seq_length": ("max_seq_length", int),
    "min_sequence_len": ("min_seq_length", int),
    "use_ftfy": ("ftfy", bool),
    "wikitext_detokenize": ("wikitext_detokenize", bool),
    "jsonl_key": ("text_key", str),
    "text_key": ("text_key", str),
    "prompt_key": ("prompt_key", str),
    "completion_key": ("completion_key", str),
    "sep_token": ("separator", str),
    "shuffle": ("shuffle", bool),
    "seed": ("seed", int),
    "shuffle_seed": ("seed", int),
    "UNSAFE_skip_jsonl_decoding_errors": ("skip_bad_records", bool),
    "strip": ("strip", bool),
    "mlm_only": ("mlm_only", bool),
    "use_vsl": ("pack_documents", bool),
    "multi_turn_key": ("messages_key", str),
    "chat_template": ("chat_template", str),
    "end_of_turn_token": ("end_of_turn_token", str),
}
_READ_BELOW = """input_dir metadata_files tokenizer_type custom_tokenizer huggingface_tokenizer vocab_file encoder_file
    eos_id ftfy_normalizer pack_sequences files_per_record truncate_to_msl multi_turn_role_key
    multi_turn_content_key fold_long_doc"""
NO_EFFECT = """output_name write_remainder write_in_batch resume_from_checkpoint display_pbar split_text_to_tokenize
    chunk_len_to_split remove_bos_in_chunks input_ids_dtype input_mask_dtype read_chunk_size write_chunk_size pad_id
    dataset_processor module mlm_with_gather mlm_fraction vocab_size position_ids_dtype has_system_prompt"""
_FOR_CHATS = "multi_turn_key multi_turn_role_key multi_turn_content_key chat_template end_of_turn_token"
_CHANGE_THE_RESULT = ("short_seq_prob", "inverted_mask")
KEYS = [*_DIRECT, *_READ_BELOW.split(), *NO_EFFECT.split(), *_CHANGE_THE_RESULT]


def read_sections(path: str, problems: Problems) -> dict[str, Any]:
    """The keys of `setup`, `processing` and `dataset`, with those of their inner mappings, as one mapping."""
    flat: dict[str, Any] = {}

    def gather(mapping: dict[str, Any]) -> None:
        for key, value in mapping.items():
            if key in ("setup", "processing", "dataset", "tokenizer_params", "read_hook_kwargs", "data_keys", "data"):
                if not isinstance(value, dict | None):
                    problems.error(key, f"`{key}` must hold indented `key: value` lines.")
                gather(value if isinstance(value, dict) else {})
            else:
                flat[key] = value

    gather(yaml_file.read_file(Path(path), problems))
    return flat


def to_options(task: str, settings: dict[str, Any], problems: Problems, is_chat: bool = False) -> Options:
    """`is_chat` says that the records go through the chat template, which the vendor's read hook decides."""
    idle = [key for key in _idle_keys(task, settings, is_chat) if settings.get(key) is not None]
    settings = {key: value for key, value in settings.items() if key not in idle}
    chosen: dict[str, Any] = {"chat": True} if is_chat else {}
    for key, value in settings.items():
        if key not in KEYS:
            problems.error(key, f"unknown key `{key}`. {suggest(str(key), KEYS)}")
        elif key == "use_vsl" and value and task == "bert":
            problems.error(key, "`use_vsl` is for decoders, and BERT's rows cannot be packed. Remove it.")
        elif (key in _CHANGE_THE_RESULT and value) or (key == "fold_long_doc" and value is False):
            problems.error(key, f"`{key}` is not supported: it loses text, or changes what the rows mean. Remove it.")
        elif key in _DIRECT and value is not None:
            name, kind = _DIRECT[key]
            if kind is not str and type(value) is not kind:
                problems.error(
                    key, f"`{key}` must be {'true or false' if kind is bool else 'a whole number'}, not {value!r}."
                )
            elif name == "output_dir" or task in Options.__dataclass_fields__[name].metadata["tasks"]:
                chosen[name] = kind(value)
    lists = settings.get("metadata_files")
    source = "@" + (",".join(lists) if isinstance(lists, list) else lists) if lists else settings.get("input_dir")
    files = [str(settings[key]) for key in ("vocab_file", "encoder_file") if settings.get(key)]
    neox = "neox" in str(settings.get("tokenizer_type") or settings.get("custom_tokenizer")).lower()
    tokenizer = settings.get("huggingface_tokenizer") or ",".join(files[-1:] if neox else files)
    if not source or not tokenizer:
        problems.error(
            "",
            "Give the input (input_dir or metadata_files), and huggingface_tokenizer or vocab_file with encoder_file.",
        )
    problems.raise_errors()

    if chosen.get("ftfy"):
        chosen["normalize"] = settings.get("ftfy_normalizer") or "NFC"
    if task == "lm":
        chosen |= {"format": "samples", "no_pack": settings.get("pack_sequences") is False}
    if task == "finetune" and settings.get("truncate_to_msl"):
        chosen["too_long"] = "truncate"
    if settings.get("multi_turn_role_key") or settings.get("multi_turn_content_key"):
        keys = (settings.get("multi_turn_role_key") or "role", settings.get("multi_turn_content_key") or "content")
        chosen["turn_keys"] = ",".join(map(str, keys))
    if task != "bert" and settings.get("eos_id") is not None:
        from modelzoo.common.data.tokenizer import load_tokenizer

        chosen["eos_token"] = (
            load_tokenizer(tokenizer).backend.id_to_token(int(settings["eos_id"])) or f"id {settings['eos_id']}"
        )
    if rows := settings.get("files_per_record"):
        row_bytes = 4 * len(row_features(chosen.get("pack_documents", False))) * chosen["max_seq_length"]
        chosen["shard_mb"] = (int(rows) * row_bytes + 0.5) / 1e6
    if idle:
        log.info("No effect here: %s.", ", ".join(idle))
    return Options(task, str(source), tokenizer=tokenizer, **chosen)


def _idle_keys(task: str, settings: dict[str, Any], is_chat: bool) -> list[str]:
    idle = NO_EFFECT.split() + (["sep_token"] if is_chat else _FOR_CHATS.split())
    if task == "lm" and settings.get("use_vsl"):  # every token is kept, and documents are always apart
        idle += ["min_sequence_len", "pack_sequences"]
    return idle
