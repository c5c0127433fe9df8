"""The Cerebras Model Zoo's `preprocess_data.py --config FILE`, on our pipeline."""

from collections.abc import Sequence
from typing import Any

from modelzoo.common.arguments import Parser
from modelzoo.common.params.problems import Problems, written
from modelzoo.console import command
from modelzoo.data_preprocessing.pipeline import run
from modelzoo.data_preprocessing.vendor_settings import read_sections, to_options

TASKS = {
    ("pretraining", None): "lm",
    ("pretraining", "mlm"): "bert",
    ("pretraining", "bert_pretraining"): "bert",
    ("finetuning", None): "finetune",
}
CHAT_HOOKS = (":chat_read_hook", ":prompt_completion_chat_read_hook")
HOOKS = (":text_read_hook", ":prompt_completion_text_read_hook", *CHAT_HOOKS)
DEFAULTS = {
    "output_dir": "./output/",
    "max_seq_length": 2048,
    "min_sequence_len": 10,
    "use_ftfy": True,
}
TEXT_DEFAULTS = {"sep_token": "<|sep|>"}
CHAT_DEFAULTS = {"UNSAFE_skip_jsonl_decoding_errors": True}  # as upstream, a chat with bad turns is left out


def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser(description=__doc__, epilog="example:\n  %(prog)s --config config.yaml")
    parser.add_argument(
        "--config", required=True, metavar="FILE", help="YAML with setup, processing and dataset sections"
    )
    path, problems = parser.parse_args(argv).config, Problems()
    settings = read_sections(path, problems)

    def refuse(key: str, message: str) -> None:
        problems.error(written(settings, key) if key in settings else "", message)

    kind: Any = (settings.get("mode"), settings.get("training_objective"))
    if kind not in TASKS:
        refuse(
            "mode",
            f"mode {kind[0]!r} with training_objective {kind[1]!r} is not supported. Use pretraining or finetuning.",
        )
    hook = str(settings.get("read_hook", HOOKS[0]))
    is_chat = hook.endswith(CHAT_HOOKS)
    if not hook.endswith(HOOKS):
        refuse("read_hook", "only the standard text and chat hooks are supported. Write the records as JSONL first.")
    if is_chat and kind[0] == "pretraining":
        refuse("read_hook", "a chat hook is for fine-tuning. Set `mode: finetuning`.")
    if settings.get("type", "local") != "local":
        refuse("type", "only local data is supported. Download it as JSONL or Parquet first.")
    settings = {
        key: value for key, value in settings.items() if key not in ("mode", "training_objective", "read_hook", "type")
    }
    settings |= {"input_dir": settings.pop("source", None), "strip": True, "mlm_only": kind[1] == "mlm"}
    defaults = DEFAULTS | (CHAT_DEFAULTS if is_chat else TEXT_DEFAULTS)
    settings |= {key: value for key, value in defaults.items() if key not in settings}
    run(to_options(TASKS.get(kind, "lm"), settings, problems, is_chat))


if __name__ == "__main__":
    with command():
        main()
