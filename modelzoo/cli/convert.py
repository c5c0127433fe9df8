"""`modelzoo convert SOURCE DESTINATION`."""

from collections.abc import Sequence
from pathlib import Path

from modelzoo.cli.sources import add_source_arguments, open_with_assets
from modelzoo.common.arguments import Parser
from modelzoo.console import log
from modelzoo.errors import InputError

EXAMPLES = """examples:
  modelzoo convert model_dir exported
  modelzoo convert model_dir adapter --format peft
  modelzoo convert openai-community/gpt2 gpt2.mdl"""


def main(argv: Sequence[str]) -> None:
    parser = Parser("modelzoo convert", description="Convert a model's weights.", epilog=EXAMPLES)
    add_source_arguments(parser)
    parser.add_argument("destination", metavar="DESTINATION", type=Path, help="a .mdl file of ours, or else a folder")
    parser.add_argument(
        "--format",
        choices=("huggingface", "peft", "cerebras"),
        help="of the folder: the whole model with any LoRA adapters merged (the default), only the adapters, or a "
        "job for the Cerebras Model Zoo",
    )
    parser.add_argument(
        "--dtype", choices=("float32", "bfloat16", "float16"), help="of a huggingface folder (default: float32)"
    )
    parser.add_argument(
        "--max_shard_gb", type=float, metavar="GB", help="the most in one file of a huggingface folder (default: 2)"
    )
    args = parser.parse_args(argv)
    destination = args.destination.expanduser().absolute()
    if destination.is_file() or (destination.is_dir() and any(destination.iterdir())):
        raise InputError(f"{args.destination} exists already. Choose another name.")
    is_ours = destination.suffix == ".mdl"
    if is_ours and args.format:
        raise InputError(f"--format {args.format} writes a folder. Give a DESTINATION that does not end in .mdl.")
    options = {name: value for name in ("dtype", "max_shard_gb") if (value := getattr(args, name)) is not None}
    if options and (is_ours or args.format in ("peft", "cerebras")):
        raise InputError(f"--{next(iter(options))} is only for a folder of --format huggingface. Leave it out.")
    if not options.get("max_shard_gb", 1) > 0:
        raise InputError(f"--max_shard_gb must be above 0, not {args.max_shard_gb}.")
    from modelzoo.models import cerebras_export, merging, peft_export, saving

    opened, assets = open_with_assets(args)
    if args.model and not is_ours:
        log.warning(
            "%s will run these weights with its own code. If %s computes something that the reference model "
            "does not, the export is another model: compare their outputs.",
            "The Cerebras Model Zoo" if args.format == "cerebras" else "transformers",
            args.model,
        )
    if args.format == "peft":
        peft_export.write_peft(opened, assets, destination)
    elif args.format == "cerebras":
        cerebras_export.write_cerebras(opened, destination, args.params)
    elif is_ours:
        saving.write_checkpoint(merging.merged(opened), assets, destination)
    else:
        saving.write_hugging_face(merging.merged(opened), assets, destination, **options)
    log.info("Wrote %s", args.destination)
