"""The arguments of the commands that open a model's weights."""

from argparse import ArgumentParser, Namespace
from typing import Any

from modelzoo import compat
from modelzoo.common.arguments import LORA_BASE_HELP

SOURCE_HELP = (
    "a checkpoint, a model directory, MODEL_DIR/best, a Cerebras Model Zoo .mdl file, or a Hugging Face folder or name"
)


def add_source_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help=SOURCE_HELP)
    parser.add_argument("--model", metavar="PATH", help="your own model's folder, SCRIPT.py or SCRIPT.py:NAME")
    parser.add_argument("--params", metavar="FILE", help="the params, for a source that lacks them")
    parser.add_argument("--tokenizer", metavar="NAME", help="the tokenizer, for a source that lacks one")
    parser.add_argument("--lora_base", metavar="PATH", help=LORA_BASE_HELP)


def open_with_assets(args: Namespace) -> tuple[Any, dict[str, str]]:
    from modelzoo.common.data.tokenizer import load_tokenizer
    from modelzoo.models.loading import open_model

    if args.model:
        compat.install()  # the code may use the vendor's import paths
    opened = open_model(args.source, args.params, args.model or None, args.lora_base)
    return opened, opened.weights.assets | (load_tokenizer(args.tokenizer).assets if args.tokenizer else {})
