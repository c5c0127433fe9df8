"""`modelzoo convert SOURCE DESTINATION`."""

from collections.abc import Sequence
from pathlib import Path

from modelzoo.cli.sources import add_source_arguments, open_with_assets
from modelzoo.common.arguments import Parser
from modelzoo.console import log
from modelzoo.errors import InputError

EXAMPLES = "examples:\n  modelzoo convert model_dir exported\n  modelzoo convert openai-community/gpt2 gpt2.mdl"


def main(argv: Sequence[str]) -> None:
    parser = Parser("modelzoo convert", description="Convert a model's weights.", epilog=EXAMPLES)
    add_source_arguments(parser)
    parser.add_argument(
        "destination", metavar="DESTINATION", type=Path, help="a .mdl file of ours, or else a folder for transformers"
    )
    args = parser.parse_args(argv)
    destination = args.destination.expanduser().absolute()
    if destination.is_file() or (destination.is_dir() and any(destination.iterdir())):
        raise InputError(f"{args.destination} exists already. Choose another name, or delete it.")
    from modelzoo.models import saving

    write = saving.write_checkpoint if destination.suffix == ".mdl" else saving.write_hugging_face
    write(*open_with_assets(args), destination)
    log.info("Wrote %s", args.destination)
