"""The command line of `modelzoo preprocess`, and of the scripts beside this file."""

import argparse
from collections.abc import Sequence
from dataclasses import fields

from modelzoo.common.arguments import Parser, whole_number
from modelzoo.data_preprocessing.options import TASKS, Options
from modelzoo.errors import InputError, suggest

_EXAMPLES = {
    "lm": "--input_dir texts --output_dir shards --tokenizer openai-community/gpt2 --val_fraction 0.01",
    "finetune": "--input_dir pairs.jsonl --output_dir shards --tokenizer openai-community/gpt2",
    "t5": "--input_dir texts --output_dir shards --tokenizer google-t5/t5-small",
    "translation": "--input_dir corpus --output_dir shards --tokenizer google-t5/t5-small --source_lang en --target_lang de",
    "images": "--input_dir scans --output_dir shards --val_fraction 0.2",
    "tokenizer": "--input_dir texts --output_dir tokenizer --type bpe --vocab_size 8000",
}
_BERT_EXAMPLE = "--input_dir input --output_dir shards --tokenizer google-bert/bert-base-uncased --val_fraction 0.1"


def task_parser(task: str, prog: str) -> Parser:
    parser = Parser(
        prog,
        description=f"{TASKS[task][0].upper()}{TASKS[task][1:]}.",
        epilog=f"example:\n  {prog} {_EXAMPLES.get(task, _BERT_EXAMPLE)}",
    )
    parser.add_argument(
        "--input_dir", required=True, metavar="PATH", help="a file, a folder, or @FILE with one path per line"
    )
    parser.add_argument(
        "--output_dir", required=True, metavar="DIR", help="a new folder; an interrupted job resumes in it"
    )
    for item in fields(Options)[3:]:
        about = item.metadata
        if task not in about["tasks"]:
            continue
        text = about["help"] + (f" (default: {item.default})" if item.default else "")
        if about["kind"] is bool:
            parser.add_argument(f"--{item.name}", action="store_true", help=text)
        else:
            kind = whole_number if about["kind"] is int else about["kind"]
            metavar = None if about["choices"] else "TEXT" if kind is str else "N"
            parser.add_argument(
                f"--{item.name}",
                type=kind,
                choices=about["choices"] or None,
                metavar=metavar,
                default=argparse.SUPPRESS,
                help=text,
            )
    return parser


def main(argv: Sequence[str], prog: str = "modelzoo preprocess") -> None:
    if not argv or argv[0] in ("-h", "--help"):
        listing = "\n".join(f"  {name:<13}{about}" for name, about in TASKS.items())
        print(f"usage: {prog} TASK --input_dir PATH --output_dir DIR [flags]\n\ntasks:\n{listing}\n")
        print(f"example:\n  {prog} lm {_EXAMPLES['lm']}\n\n`{prog} TASK --help` lists a task's flags.")
    elif argv[0] not in TASKS:
        raise InputError(f"There is no task {argv[0]!r}. {suggest(argv[0], TASKS)}")
    else:
        run_task(argv[0], argv[1:], f"{prog} {argv[0]}")


def run_task(task: str, argv: Sequence[str], prog: str) -> None:
    options = Options(task, **vars(task_parser(task, prog).parse_args(argv)))
    from modelzoo.data_preprocessing.pipeline import run

    run(options)
