"""The arguments of the commands that open a model's weights."""

from argparse import ArgumentParser, Namespace
from typing import Any

from modelzoo.common.arguments import LORA_BASE_HELP

SOURCE_HELP = "a checkpoint, a model directory, a Cerebras Model Zoo .mdl file, or a Hugging Face folder or name"


def add_source_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help=SOURCE_HELP)
    parser.add_argument("--model", metavar="DIR", help="the folder of your own model's code")
    parser.add_argument("--params", metavar="FILE", help="the params, for a source that lacks them")
    parser.add_argument("--tokenizer", metavar="NAME", help="the tokenizer, for a source that lacks one")
    parser.add_argument("--lora_base", metavar="PATH", help=LORA_BASE_HELP)


def open_with_assets(args: Namespace) -> tuple[Any, dict[str, str]]:
    from modelzoo.common.data.tokenizer import load_tokenizer
    from modelzoo.common.model_folder import ModelFolder
    from modelzoo.models.loading import open_model

    model_fn = ModelFolder(args.model).module("model").build_model if args.model else None
    opened = open_model(args.source, args.params, model_fn, args.lora_base)
    return opened, opened.weights.assets | (load_tokenizer(args.tokenizer).assets if args.tokenizer else {})
